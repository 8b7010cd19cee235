//! Attention, and the rotations before it.

use shardwright_plan::op::{self, AttentionShape, LatentHeads};
use shardwright_plan::{Column, Op, Span};
use shardwright_spec::Rope;
use shardwright_spec::layer::{Layer, Value, path};

use super::Builder;
use super::layer::dims;
use crate::ir::{Axis, Dim, Home, Purpose, Shape, ValueId};

impl Builder<'_> {
    pub(super) fn attention(&mut self, layer: &Layer, value: &Value, [q, k, v]: [ValueId; 3]) -> ValueId {
        let heads = layer.heads(value).expect("the value is attention's");
        let shape = AttentionShape {
            heads: heads.heads,
            kv_heads: heads.kv_heads,
            head_dim: heads.head_dim,
            scale: heads.scores.scale as f32,
            window: heads.scores.window,
            folded: Span::ONE,
        };
        let (positions, stats) = (self.column(Column::Position), self.graph.fresh("stats"));
        let mut nexts = layer.cores().filter(|(own, _)| own.scores.core == heads.scores.core);
        let is_fp8 = nexts.any(|(_, next)| {
            let next = self.qualified(&path(next, "weight"));
            self.graph.slots.iter().any(|slot| slot.after_fp8_core && slot.name == next)
        });
        let label = if is_fp8 { &heads.scores.core } else { &value.name };
        let dropout = self.mask(self.model.dropout.attention);
        let out = self.per_token(super::leaf(label), &dims(layer, &value.dims));
        let op = op::Attention { shape, dropout, positions, q, k, v, out, stats };
        self.graph.add(label, Purpose::Forward, Op::Attention(op));
        out
    }

    pub(super) fn rotate(&mut self, label: &str, rope: &Rope, x: ValueId) -> ValueId {
        let head_dim = self.graph.shape(x).cols.last().map_or(1, |dim| dim.size);
        let (positions, table) = (self.column(Column::Position), self.rope_table(rope, head_dim));
        self.apply(label, |out| Op::Rope(op::Rope { head_dim, norm: None, positions, table, x, out }))
    }

    /// Queries, keys and values of plain heads. `result` is the shape of the values.
    pub(super) fn latent_heads(
        &mut self,
        module: &str,
        (rope, interleaved): (&Rope, bool),
        [queries, keys_values, shared]: [ValueId; 3],
        result: &[Dim],
    ) -> [ValueId; 3] {
        let (heads, rope_dim) =
            (self.graph.shape(queries).cols.clone(), self.graph.shape(shared).col_count());
        let (positions, table) = (self.column(Column::Position), self.rope_table(rope, rope_dim));
        let made @ [q, k, v] = [("q_heads", &heads[..]), ("k", &heads), ("v", result)]
            .map(|(name, cols)| self.per_token(name, cols));
        let (head_dim, transposed) = (heads[heads.len() - 1].size, false);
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
        self.graph.add(path(module, "heads"), Purpose::Forward, Op::LatentHeads(op));
        made
    }

    fn rope_table(&mut self, rope: &Rope, head_dim: u64) -> ValueId {
        let index = self.model.rope_tables().iter().position(|&known| known == (rope, head_dim));
        let home = Home::RopeTable(index.expect("the model lists each of its tables"));
        let shape =
            Shape::new(&[Axis::Positions.of(self.seq)], &[Axis::Rotary.of(rope.rotary_dims(head_dim))]);
        self.graph.find(&home).unwrap_or_else(|| self.graph.source("rope_table", home, shape))
    }
}
