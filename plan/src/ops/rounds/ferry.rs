//! Tokens on their way to the nodes whose experts they chose, and the sums on their way back.

use serde::{Deserialize, Serialize};

use super::fp8::{packed, packed_cols};
use super::{Carver, RoundStep, Rounds};
use crate::ops::op::{Collective, CollectiveKind, Dispatch, Fp8Step};
use crate::{Access, DType, Span, Tensor};

/// An all-gather of rows among `nodes`, in which node `n` gets only those of the tokens that chose one of its experts. They lie in their
/// order at the start of the sender's piece, whose other rows mean nothing. With `back` it is the transpose: a reduce-scatter that
/// reads only those rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ferry<T = Tensor> {
    pub nodes: Span,
    /// Of one node, as in `Dispatch`.
    pub experts: u64,
    /// Of a rank's tokens, those that go to one node under even routing. Only estimates read it.
    pub share: f32,
    /// As in `Dispatch`.
    pub pads: bool,
    pub back: bool,
    /// The rows travel in this FP8 type, as `Fp8Step::Send` casts them. Never with `back`.
    pub format: Option<DType>,
    /// Those of all the nodes' tokens. The op that has them writes `saved`, and the others read it.
    pub choices: Option<T>,
    /// Dense F32, as is `scratch`.
    pub saved: T,
    pub scratch: T,
    pub x: T,
    pub out: T,
}

impl<T> Ferry<T> {
    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Ferry<U> {
        let &Ferry { nodes, experts, share, pads, back, format, .. } = self;
        let choices = self.choices.as_ref().map(|own| f("choices", Access::Read, own));
        let saved = f("saved", if choices.is_some() { Access::Write } else { Access::Read }, &self.saved);
        let scratch = f("scratch", Access::Scratch, &self.scratch);
        let (x, out) = (f("x", Access::Read, &self.x), f("out", Access::Write, &self.out));
        Ferry { nodes, experts, share, pads, back, format, choices, saved, scratch, x, out }
    }
}

impl Ferry {
    /// A rank's own.
    pub fn tokens(&self) -> u64 {
        if self.back { self.out.rows } else { self.x.rows }
    }

    /// Each node counts as one expert, and a round holds all.
    pub fn dispatch(&self) -> Dispatch {
        let (nodes, pads) = (u64::from(self.nodes.size), self.pads);
        Dispatch {
            experts: nodes,
            top_k: nodes,
            ranks: self.nodes,
            sharing: 1,
            nodes: Span::ONE,
            capacity: self.tokens(),
            pads,
        }
    }

    /// Of an op whose shapes are valid, whatever the size of `saved` and `scratch`.
    pub fn rounds(&self) -> Rounds {
        let (dispatch, &Ferry { experts, x, out, .. }) = (self.dispatch(), self);
        let (mut saved, mut scratch) = (Carver::of(&self.saved), Carver::of(&self.scratch));
        let counts = saved.counts(dispatch);
        let slots = saved.take(DType::I32, self.tokens(), dispatch.experts);
        let board = self.choices.map(|choices| RoundStep::Board { choices, experts, counts, slots });

        let cols = self.format.map_or(x.cols, |_| packed_cols(x.cols));
        let mut wire = || scratch.take(self.format.unwrap_or(x.dtype), dispatch.rows(), cols);
        let exchange = |kind: CollectiveKind, x, out| {
            RoundStep::Collective(Collective::new(kind.padded_if(self.pads), self.nodes.into(), Some(x), out))
        };
        let (own, there) = (wire(), CollectiveKind::Dispatch { grouped: false });
        let steps = match (self.back, self.format) {
            (true, _) => vec![
                exchange(CollectiveKind::Combine { grouped: false }, x, own),
                RoundStep::Collect { index: slots, copies: 1, add: false, x: own, out },
            ],
            (false, None) => {
                vec![RoundStep::Scatter { index: slots, copies: 1, x, out: own }, exchange(there, own, out)]
            }
            (false, Some(format)) => {
                let arriving = wire();
                let [sent, arrived] =
                    [own, arriving].map(|wire| packed(Tensor { cols: x.cols, ..wire }, format).1);
                vec![
                    RoundStep::Fp8(Fp8Step::Send { index: slots, copies: 1, x, out: sent }),
                    exchange(there, own, arriving),
                    RoundStep::Fp8(Fp8Step::Receive { counts, x: arrived, out }),
                ]
            }
        };
        let first = board.into_iter().chain(steps).collect();
        Rounds { first, later: None, saved_bytes: saved.bytes, scratch_bytes: scratch.bytes }
    }
}
