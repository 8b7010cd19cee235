//! Attention: grouped queries, or keys and values from a latent vector.

use shardwright_plan::op::{self, AttentionShape, LatentHeads, NormKind};
use shardwright_plan::{Column, Op, Span};
use shardwright_spec::{Attention, Latent, Positions};

use super::Builder;
use crate::graph::{Axis, Dim, Home, Purpose, Shape, ValueId};

impl Builder<'_> {
    pub(super) fn attention(&mut self, spec: &Attention, x: ValueId) -> ValueId {
        let heads = [
            Axis::KvHeads.of(spec.kv_heads),
            Axis::Group.of(spec.heads / spec.kv_heads),
            Axis::HeadDim.of(spec.head_dim),
        ];
        let [q, k, v] = match spec.latent {
            None => self.projected_heads(spec, heads, x),
            Some(latent) => self.latent_heads(latent, heads, x),
        };
        let shape = AttentionShape {
            heads: spec.heads,
            kv_heads: spec.kv_heads,
            head_dim: spec.head_dim,
            scale: spec.softmax_scale() as f32,
            window: spec.window,
            folded: Span::ONE,
        };
        let (positions, stats) = (self.column(Column::Position), self.graph.fresh("stats"));
        let next = self.qualified("attention.o.weight");
        let fp8 = self.graph.slots.iter().any(|slot| slot.after_fp8_core && slot.name == next);
        let label = if fp8 { crate::fp8::CORE } else { "attention" };
        let dropout = self.mask(self.model.dropout.attention);
        let out = self.apply(label, |out| {
            Op::Attention(op::Attention { shape, dropout, positions, q, k, v, out, stats })
        });
        self.linear("attention.o", out, &[self.hidden])
    }

    fn projected_heads(
        &mut self,
        spec: &Attention,
        heads @ [kv_heads, _, head_dim]: [Dim; 3],
        x: ValueId,
    ) -> [ValueId; 3] {
        let mut q = self.linear("attention.q", x, &heads);
        let mut k = self.linear("attention.k", x, &[kv_heads, head_dim]);
        let v = self.linear("attention.v", x, &[kv_heads, head_dim]);
        if spec.qk_norm {
            q = self.norm("attention.q_norm", q, head_dim, NormKind::Rms);
            k = self.norm("attention.k_norm", k, head_dim, NormKind::Rms);
        }
        if let Positions::Rope(rope) = &self.model.positions {
            let (head_dim, positions) = (spec.head_dim, self.column(Column::Position));
            let table = self.rope_table(head_dim, rope.rotary_dims(head_dim));
            let rotate = |x| move |out| Op::Rope(op::Rope { head_dim, norm: None, positions, table, x, out });
            q = self.apply("attention.q_rope", rotate(q));
            k = self.apply("attention.k_rope", rotate(k));
        }
        [q, k, v]
    }

    fn latent_heads(
        &mut self,
        latent: Latent,
        heads @ [kv_heads, _, head_dim]: [Dim; 3],
        x: ValueId,
    ) -> [ValueId; 3] {
        let Latent { kv_rank, rope_dim, value_dim, interleaved, eps, .. } = latent;
        let queries = match latent.q_rank.map(|rank| Axis::Latent.of(rank)) {
            None => self.linear("attention.q", x, &heads),
            Some(rank) => {
                let compressed = self.linear("attention.q_down", x, &[rank]);
                let normed = self.norm_with("attention.q_norm", compressed, rank, NormKind::Rms, eps);
                self.linear("attention.q_up", normed, &heads)
            }
        };
        let (both, rank) = (
            self.linear("attention.kv_down", x, &[Axis::Latent.of(kv_rank + rope_dim)]),
            Axis::Latent.of(kv_rank),
        );
        let [compressed, shared] = [("kv_latent", 0, rank), ("k_shared", kv_rank, Axis::Rotary.of(rope_dim))]
            .map(|(name, first, cols)| {
                let out = self.per_token(name, &[cols]);
                self.graph.add(
                    "attention.kv_down",
                    Purpose::Forward,
                    Op::Columns { first, spread: false, x: both, out },
                );
                out
            });
        let normed = self.norm_with("attention.kv_norm", compressed, rank, NormKind::Rms, eps);
        let keys_values = self.linear(
            "attention.kv_up",
            normed,
            &[kv_heads, Axis::Joined.of(head_dim.size - rope_dim + value_dim)],
        );

        let (positions, table) = (self.column(Column::Position), self.rope_table(rope_dim, rope_dim));
        let shapes = [
            ("q_heads", &heads[..]),
            ("k", &[kv_heads, head_dim]),
            ("v", &[kv_heads, Axis::ValueDim.of(value_dim)]),
        ];
        let made @ [q, k, v] = shapes.map(|(name, cols)| self.per_token(name, cols));
        let (head_dim, transposed) = (head_dim.size, false);
        let op = LatentHeads {
            head_dim,
            interleaved,
            transposed,
            positions,
            table,
            queries,
            keys_values,
            shared,
            q,
            k,
            v,
        };
        self.graph.add("attention.heads", Purpose::Forward, Op::LatentHeads(op));
        made
    }

    fn rope_table(&mut self, head_dim: u64, turned: u64) -> ValueId {
        let shape = Shape::new(&[Axis::Positions.of(self.seq)], &[Axis::Rotary.of(turned)]);
        self.graph.source("rope_table", Home::RopeTable { head_dim }, shape)
    }
}
