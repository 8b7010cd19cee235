//! The steps that low-rank adapters add to a round. Each method adds none where the op has no adapters.

use super::{Builder, Grouped, Held, RoundStep};
use crate::Tensor;

const INPUT: Grouped = Grouped::Input { add: false };

/// What becomes of a product.
#[derive(Clone, Copy, PartialEq)]
enum Kept {
    Scaled,
    ScaledAndAdded,
    Added,
}

impl Builder<'_> {
    fn adapt(
        &mut self,
        held: Held,
        form: Grouped,
        [a, b, out]: [Option<Tensor>; 3],
        kept: Kept,
    ) -> Option<()> {
        let factor = if kept == Kept::Added { 1.0 } else { self.op.adapters.as_ref()?.scale };
        let (add, starts) = (kept != Kept::Scaled, held.starts);
        self.steps.push(RoundStep::Adapt { form, add, factor, starts, a: a?, b: b?, out: out? });
        Some(())
    }

    /// The matrices, and their gradients.
    fn adapters(&self) -> [[Option<Tensor>; 5]; 2] {
        self.op.adapters.as_ref().map_or([[None; 5]; 2], |own| [own.matrices, own.gradients])
    }

    /// Each side of `both` with the index of its `B`.
    fn with_sides(&self, both: Tensor) -> Vec<(Tensor, usize)> {
        let sides = self.sides(both);
        let first = 3 - sides.len();
        sides.into_iter().zip(first..).collect()
    }

    pub(super) fn adapt_input(&mut self, held: Held) {
        let ([matrices, _], low) = (self.adapters(), Some(held.low));
        self.adapt(held, Grouped::Forward, [Some(held.x), matrices[0], low], Kept::Scaled);
        for (side, at) in self.with_sides(held.gate_up) {
            self.adapt(held, Grouped::Forward, [low, matrices[at], Some(side)], Kept::Added);
        }
    }

    pub(super) fn adapt_output(&mut self, held: Held, activated: Tensor, y: Tensor) {
        let ([[.., a, b], _], low) = (self.adapters(), Some(self.low));
        self.adapt(held, Grouped::Forward, [Some(activated), a, low], Kept::Scaled);
        self.adapt(held, Grouped::Forward, [low, b, Some(y)], Kept::Added);
    }

    /// Adds to the activation's gradient, and leaves that of the narrow product.
    pub(super) fn output_adapter_passes(&mut self, held: Held, dy: Tensor, dactivated: Tensor) {
        let ([[.., a, b], _], low) = (self.adapters(), Some(self.low));
        self.adapt(held, INPUT, [Some(dy), b, low], Kept::Scaled);
        self.adapt(held, INPUT, [low, a, Some(dactivated)], Kept::Added);
    }

    /// Once the activation has been computed again.
    pub(super) fn output_adapter_trains(&mut self, held: Held, dy: Tensor, activated: Tensor) {
        let ([[.., a, _], [.., da, db]], low) = (self.adapters(), Some(self.low));
        self.adapt(held, Grouped::Weight, [low, Some(activated), da], Kept::Added);
        self.adapt(held, Grouped::Forward, [Some(activated), db.and(a), low], Kept::Scaled);
        self.adapt(held, Grouped::Weight, [Some(dy), low, db], Kept::Added);
    }

    pub(super) fn input_adapter_gradients(&mut self, held: Held, dgate_up: Tensor, dx: Tensor) {
        let ([matrices, gradients], low) = (self.adapters(), Some(self.low));
        for (count, (dy, at)) in self.with_sides(dgate_up).into_iter().enumerate() {
            let kept = if count == 0 { Kept::Scaled } else { Kept::ScaledAndAdded };
            self.adapt(held, INPUT, [Some(dy), matrices[at], low], kept);
            self.adapt(held, Grouped::Weight, [Some(dy), Some(held.low), gradients[at]], Kept::Added);
        }
        self.adapt(held, INPUT, [low, matrices[0], Some(dx)], Kept::Added);
        self.adapt(held, Grouped::Weight, [low, Some(held.x), gradients[0]], Kept::Added);
    }
}
