//! The causal convolution, and the gated delta rule.

use shardwright_plan::formula::Formula;
use shardwright_plan::op::{Convolve, Delta};
use shardwright_plan::{Column, Op};

use super::Builder;
use crate::ir::{Axis, Home, Shape, ValueId};

impl Builder<'_> {
    pub(super) fn convolve(&mut self, module: &str, taps: u64, activation: &Formula, x: ValueId) -> ValueId {
        let channels = self.graph.shape(x).cols.clone();
        let weight = self.weight(&format!("{module}.weight"), &channels, &[Axis::Whole.of(taps)]);
        let bias = self.optional_weight(&format!("{module}.bias"), &[], &channels);
        let (activation, positions) = (activation.with_slopes(1), self.column(Column::Position));
        self.apply(module, |out| {
            Op::Convolve(Convolve {
                activation,
                positions,
                x,
                weight,
                bias,
                out,
                dy: None,
                dweight: None,
                dbias: None,
                scratch: None,
            })
        })
    }

    /// `recurrent::size` sizes what it saves later.
    pub(super) fn delta(
        &mut self,
        label: &str,
        corrects: bool,
        [q, k, v, decay, beta]: [ValueId; 5],
    ) -> ValueId {
        let key_dim = self.graph.shape(k).cols.last().map_or(1, |dim| dim.size);
        let [positions, remaining] = [Column::Position, Column::Remaining].map(|name| self.column(name));
        let saved = self.graph.source("chunks", Home::Temporary, Shape::new(&[], &[Axis::Scratch.of(0)]));
        self.apply(label, |out| {
            Op::Delta(Delta {
                key_dim,
                corrects,
                keeps_states: false,
                positions,
                remaining,
                q,
                k,
                v,
                decay,
                beta,
                out,
                saved,
                gradients: None,
            })
        })
    }
}
