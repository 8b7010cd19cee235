//! FP8's delayed scaling: each tensor's history of amaxes, which checkpoints keep.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// By tensor, the steps whose amax is above all later ones', with those amaxes: all that a window's maximum can be.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Amaxes(BTreeMap<String, Vec<(u64, f32)>>);

impl Amaxes {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// One that is not finite says nothing of the next step, and is left out.
    pub(crate) fn record(&mut self, name: &str, step: u64, amax: f32, history: u64) {
        let peaks = self.0.entry(name.into()).or_default();
        if amax.is_finite() {
            peaks.retain(|&(at, peak)| peak > amax && at.saturating_add(history) > step);
            peaks.push((step, amax));
        }
    }

    pub(crate) fn largest(&self, name: &str) -> f32 {
        self.0.get(name).and_then(|peaks| peaks.first()).map_or(0.0, |&(_, peak)| peak)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peak_counts_for_the_length_of_the_history() {
        let mut amaxes = Amaxes::default();
        let mut after = |(step, amax)| {
            amaxes.record("x", step, amax, 3);
            amaxes.largest("x")
        };
        let seen = [1.0, 9.0, 2.0, 4.0, 3.0, f32::INFINITY, 1.0];
        assert_eq!((1..).zip(seen).map(&mut after).collect::<Vec<_>>(), [1.0, 9.0, 9.0, 9.0, 4.0, 4.0, 3.0]);
    }
}
