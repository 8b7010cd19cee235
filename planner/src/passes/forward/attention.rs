//! Attention, and the rotations before it.

use shardwright_plan::op::{self, AttentionShape, LatentHeads};
use shardwright_plan::{Column, Counting, Op, Share, Span};
use shardwright_spec::Rope;
use shardwright_spec::layer::{Layer, Value, path};

use super::Builder;
use super::layer::dims;
use crate::ir::{Axis, Dim, Home, Purpose, Shape, ValueId};
use crate::layout::WIDTH_MULTIPLE;

impl Builder<'_> {
    pub(super) fn attention(
        &mut self,
        layer: &Layer,
        value: &Value,
        operands: [ValueId; 3],
        sinks: Option<ValueId>,
    ) -> ValueId {
        let heads = layer.heads(value).expect("the value is attention's");
        let [q, k, v] =
            operands.map(|x| self.with_head(&value.name, x, |size| size.next_multiple_of(WIDTH_MULTIPLE)));
        let shape = AttentionShape {
            heads: heads.heads,
            kv_heads: heads.kv_heads,
            head_dim: heads.head_dim.next_multiple_of(WIDTH_MULTIPLE),
            cap: heads.scores.cap.map(|cap| cap as f32),
            scale: heads.scores.scale as f32,
            window: heads.scores.window,
            folded: Span::ONE,
        };
        let chunk = heads.scores.chunk.filter(|&chunk| chunk < self.seq);
        let (positions, stats) = (self.positions(chunk.map(Counting::Chunks)), self.graph.fresh("stats"));
        let mut nexts = layer.cores().filter(|(own, _)| own.scores.core == heads.scores.core);
        let is_fp8 = nexts.any(|(_, next)| {
            let next = self.qualified(&path(next, "weight"));
            self.graph.slots.iter().any(|slot| slot.after_fp8_core && slot.name == next)
        });
        let label = if is_fp8 { &heads.scores.core } else { &value.name };
        let dropout = self.mask(self.model.dropout.attention);
        let mut result = dims(layer, &value.dims);
        result.last_mut().expect("a head has elements").size =
            heads.value_dim.next_multiple_of(WIDTH_MULTIPLE);
        let out = self.per_token(super::leaf(label), &result);
        let op = op::Attention { long: None, shape, dropout, positions, q, k, v, sinks, out, stats };
        self.graph.add(label, Purpose::Forward, Op::Attention(op));
        self.with_head(&value.name, out, |_| heads.value_dim)
    }

    /// Each head of `x` cut to another size, or padded with zeros. The kernels read heads in whole vectors.
    fn with_head(&mut self, module: &str, x: ValueId, size: impl Fn(u64) -> u64) -> ValueId {
        let mut cols = self.graph.shape(x).cols.clone();
        let head = cols.last_mut().expect("a head has elements");
        let (from, to) = (head.size, size(head.size));
        if from == to {
            return x;
        }
        head.size = to;
        let name = format!("{}_{}", self.graph.value(x).name, if to > from { "padded" } else { "cut" });
        let out = self.per_token(&name, &cols);
        self.graph.add(
            path(module, &name),
            Purpose::Forward,
            Op::Columns { first: 0, spread: to > from, heads: None, x, out },
        );
        out
    }

    fn positions(&mut self, counting: Option<Counting>) -> ValueId {
        let share = Share { depth: self.depth, counting: counting.unwrap_or_default(), ..Share::ALL };
        super::column(&mut self.graph, Column::Position, share, Shape::new(&[self.tokens], &[]))
    }

    pub(super) fn rotate(&mut self, label: &str, rope: &Rope, interleaved: bool, x: ValueId) -> ValueId {
        let head_dim = self.graph.shape(x).cols.last().map_or(1, |dim| dim.size);
        let (positions, table) = self.rope_table(rope, head_dim);
        self.apply(label, |out| {
            Op::Rope(op::Rope { head_dim, interleaved, norm: None, positions, table, x, out })
        })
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
        let (positions, table) = self.rope_table(rope, rope_dim);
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

    /// Each token's row, and the table.
    fn rope_table(&mut self, rope: &Rope, head_dim: u64) -> (ValueId, ValueId) {
        let index = self.model.rope_tables().iter().position(|&known| known == (rope, head_dim));
        let home = Home::RopeTable(index.expect("the model lists each of its tables"));
        let beyond = rope.long().map(|own| own.original_positions).filter(|&most| self.seq > most);
        let rows = Axis::Positions.of(self.seq << u32::from(beyond.is_some()));
        let shape = Shape::new(&[rows], &[Axis::Rotary.of(rope.rotary_dims(head_dim))]);
        let positions = self.positions(beyond.map(Counting::Beyond));
        (positions, self.graph.find(&home).unwrap_or_else(|| self.graph.source("rope_table", home, shape)))
    }
}
