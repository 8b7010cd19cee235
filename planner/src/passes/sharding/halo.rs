//! A convolution, or attention with a short window, runs on a context-parallel rank's own tokens. Each run of those starts
//! with a halo from the rank that has the run before, whose results are dropped.

use shardwright_plan::op::{Collective, CollectiveKind, Splice};
use shardwright_plan::{Op, Share, Span};

use super::{Pass, Role, span};
use crate::ir::{Home, Purpose, Shape, ValueId};
use crate::passes::forward;

/// Attention's kernels count on whole tiles wherever rows are made of them.
const TILE: u64 = 128;

impl Pass<'_> {
    /// The places of a context-parallel rank.
    pub(super) fn context_share(&self) -> Share {
        let of = |wanted: fn(Role) -> bool| span(self.factors.iter().filter(|factor| wanted(factor.role)));
        Share {
            folded: of(|role| role == Role::Folded),
            parts: of(|role| matches!(role, Role::Context(_))),
            ..Share::ALL
        }
    }

    /// The rows of an op's halo. It has none where that would be over half of a run, since its results are work wasted.
    pub(super) fn halo(&self, op: &Op<ValueId>) -> Option<u64> {
        let layout = self.context.layout;
        let rows = match op {
            _ if layout.cp == 1 || self.context.megatron => return None,
            Op::Convolve(op) => self.old.shape(op.weight).col_count().max(2) - 1,
            // Dropout's mask goes by a key's place in its document, and FP8's factors by all of a head.
            Op::Attention(op)
                if op.dropout.is_none() && !self.old.slots.iter().any(|slot| slot.after_fp8_core) =>
            {
                let Home::Column(_, Share { counting, .. }) = self.old.value(op.positions).home else {
                    return None;
                };
                let reach = op.shape.window.into_iter().chain(counting.longest()).min()?;
                (reach.max(2) - 1).next_multiple_of(if layout.seq.is_multiple_of(TILE) { TILE } else { 1 })
            }
            _ => return None,
        };
        let share = self.context_share();
        let run = share.count(self.context.tokens()) / u64::from(share.run_count());
        (rows <= run.min(layout.seq) / 2).then_some(rows)
    }

    /// `op` is over the rank's own tokens.
    pub(super) fn add_with_halo(&mut self, label: &str, op: Op<ValueId>, halo: u64) {
        let share = self.context_share();
        let (folded, runs) = (share.folded, share.run_count());
        let (group, rows) = (self.context.mesh().context(), halo * u64::from(runs));
        let with_rows = |shape: &Shape, rows: u64| Shape::new(&[shape.rows[0].axis.of(rows)], &shape.cols);
        let (graph, mut result) = (&mut self.new, None);
        let mut op = op.map(|field, _, &value| {
            if !matches!(field, "positions" | "q" | "k" | "v" | "sinks" | "x" | "out") {
                return value;
            }
            let (name, shape) = (graph.value(value).name.clone(), graph.shape(value).clone());
            let longer = with_rows(&shape, shape.row_count() + rows);
            if let Home::Column(column, share) = graph.value(value).home {
                return forward::column(graph, column, Share { halo, ..share }, longer);
            }
            let whole = graph.source(format!("{name}.with_halo"), Home::Temporary, longer);
            if field == "out" {
                result = Some(Splice { runs, splits: true, head: None, tail: value, whole });
                return whole;
            }
            // No result of the halo's queries is read, so zeros do for them.
            let head = matches!(field, "k" | "v" | "x").then(|| {
                let [edge, out] = ["edge", "halo"].map(|part| {
                    graph.source(format!("{name}.{part}"), Home::Temporary, with_rows(&shape, rows))
                });
                let kind = CollectiveKind::Shift { folded: folded.size, back: false };
                graph.add(
                    label,
                    Purpose::Forward,
                    Op::Splice(Splice { runs, splits: true, head: None, tail: edge, whole: value }),
                );
                graph.add(
                    label,
                    Purpose::Forward,
                    Op::Collective(Collective::new(kind, group.into(), Some(edge), out)),
                );
                out
            });
            graph.add(
                label,
                Purpose::Forward,
                Op::Splice(Splice { runs, splits: false, head, tail: value, whole }),
            );
            whole
        });
        if let Op::Attention(op) = &mut op {
            op.shape.folded = Span::ONE;
        }
        graph.add(label, Purpose::Forward, op);
        graph.add(label, Purpose::Forward, Op::Splice(result.expect("the op has a result")));
    }
}
