//! The delta rule and its scan run on a context-parallel rank's own tokens, twice, and ranks exchange only states. The
//! method is that of `shardwright_plan::op::Frame`'s module.

use shardwright_plan::op::{Collective, CollectiveKind, Delta, Fill, Frame, Relay};
use shardwright_plan::{Op, Share};

use super::Pass;
use crate::ir::{Axis, Home, Purpose, Shape, ValueId};
use crate::passes::forward;
use crate::target::nodes::{Recurrence, relays_states};

/// The length of the margins' keys and queries where the rule divides by it, beside which `Delta::EPS` is nothing.
const LONG: f32 = 1024.0;

impl Pass<'_> {
    pub(super) fn relays(&self, op: &Op<ValueId>) -> bool {
        let Op::Delta(op) = op else { return false };
        let (share, cols) = (self.context_share(), |value| self.old.shape(value).col_count());
        let sizes = Recurrence {
            tokens: share.count(self.context.tokens()),
            margins: op.key_dim * u64::from(share.run_count()),
            keys: cols(op.k),
            values: cols(op.v),
            widened: cols(op.v) + cols(op.beta) * op.key_dim,
            folded: share.folded.size,
        };
        self.context.layout.cp > 1
            && !self.context.megatron
            && relays_states(&self.context.gpu, self.context.mesh(), sizes)
    }

    /// `op` is over the rank's own tokens.
    pub(super) fn add_relayed(&mut self, label: &str, op: Delta<ValueId>) {
        let (share, ranks, graph) = (self.context_share(), self.context.mesh().context(), &mut self.new);
        let (runs, margin, heads) = (share.run_count(), op.key_dim, graph.shape(op.beta).col_count());
        let (margins, key_heads) = (margin * u64::from(runs), graph.shape(op.k).col_count() / margin);
        let framed_rows = [Axis::Tokens.of(graph.shape(op.v).row_count() + 2 * margins)];
        let [positions, remaining] = [op.positions, op.remaining].map(|value| {
            let Home::Column(column, share) = graph.value(value).home else {
                unreachable!("the host counts places")
            };
            let shape = Shape::new(&framed_rows, &graph.shape(value).cols);
            forward::column(graph, column, Share { margin, ..share }, shape)
        });
        let mut made = |of: ValueId, name: &str, rows: &[_], more: u64| {
            let mut shape = Shape::new(rows, &graph.shape(of).cols);
            shape.cols.last_mut().into_iter().for_each(|last| last.size += more);
            graph.source(format!("{}.{name}", graph.value(of).name), Home::Temporary, shape)
        };
        let [q, k, v, decay, beta, out] =
            [op.q, op.k, op.v, op.decay, op.beta, op.out].map(|own| made(own, "framed", &framed_rows, 0));
        let [wide, wide_out] = [op.v, op.out].map(|own| made(own, "widened", &framed_rows, margin));
        let [own_rows, all_rows] = [1, ranks.size].map(|count| [Axis::Whole.of(margins * u64::from(count))]);
        let (own_ends, ends) =
            (made(op.out, "own_ends", &own_rows, margin), made(op.out, "ends", &all_rows, margin));
        let states = made(op.out, "states", &own_rows, 0);
        let saved = graph.like(op.saved, "widened_chunks");

        let frame = |splits, heads, fill, parts, whole| {
            Op::Frame(Frame { runs, margin, heads, splits, fill, parts, whole })
        };
        let around = |own, heads, fill, whole| frame(false, heads, fill, [None, Some(own), None], whole);
        let (value, scale) = if op.corrects { (LONG, (margin as f32).sqrt()) } else { (1.0, 1.0) };
        let framed = Delta { positions, remaining, q, k, v, decay, beta, out, ..op.clone() };
        let gather = Collective::new(CollectiveKind::AllGather, ranks.into(), Some(own_ends), ends);
        let folded = share.folded.size;
        for op in [
            around(op.q, key_heads, Fill::Diagonal { after: true, value }, q),
            around(op.k, key_heads, Fill::Diagonal { after: false, value }, k),
            around(op.decay, 1, Fill::Zeros, decay),
            around(op.beta, 1, Fill::Ones, beta),
            around(op.v, heads, Fill::Diagonal { after: false, value: 1.0 }, wide),
            Op::Delta(Delta { v: wide, out: wide_out, saved, ..framed.clone() }),
            frame(true, heads, Fill::Zeros, [None, None, Some(own_ends)], wide_out),
            Op::Collective(gather),
            Op::Relay(Relay {
                ranks,
                folded,
                key_dim: margin,
                heads,
                scale,
                ends,
                out: states,
                gradients: None,
            }),
            frame(false, heads, Fill::Zeros, [Some(states), Some(op.v), None], v),
            Op::Delta(framed),
            frame(true, heads, Fill::Zeros, [None, Some(op.out), None], out),
        ] {
            graph.add(label, Purpose::Forward, op);
        }
    }
}
