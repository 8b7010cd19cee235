//! DPO's loss over pairs of whole examples, and its gradient by each log-probability.

use crate::Example;
use crate::{Pass, Scores};

pub(super) struct Preferences {
    pub(super) scores: Vec<Scores>,
    pub(super) gradients: Vec<Vec<f32>>,
    loss: f64,
    /// The share of the pairs whose chosen example has the larger margin.
    accuracy: f64,
    targets: u64,
}

impl Preferences {
    /// Of examples that have been checked: they come in pairs, and have `ref_logprobs`.
    pub(super) fn of(beta: f64, examples: &[Example], scores: Vec<Scores>) -> Self {
        let unmasked = |at: usize| {
            (0..examples[at].places()).filter(move |&index| examples[at].label(index + 1, false).is_some())
        };
        let margin = |at: usize| -> f64 {
            let reference = examples[at].column("ref_logprobs").unwrap_or_default();
            unmasked(at).map(|index| f64::from(scores[at].scores[index]) - f64::from(reference[index])).sum()
        };
        let mut gradients: Vec<_> = examples.iter().map(|example| vec![0.0; example.places()]).collect();
        let (pairs, mut loss, mut accuracy, mut targets) = ((examples.len() / 2) as f64, 0.0, 0.0, 0);
        for chosen in (0..examples.len()).step_by(2) {
            let lead = beta * (margin(chosen) - margin(chosen + 1));
            loss += ((-lead).max(0.0) + (-lead.abs()).exp().ln_1p()) / pairs;
            accuracy += f64::from(lead > 0.0) / pairs;
            let pull = (beta / (1.0 + lead.exp()) / pairs) as f32;
            for (at, gradient) in [(chosen, -pull), (chosen + 1, pull)] {
                unmasked(at).for_each(|index| (gradients[at][index], targets) = (gradient, targets + 1));
            }
        }
        Preferences { scores, gradients, loss, accuracy, targets }
    }

    pub(super) fn pairs(&self) -> u64 {
        self.gradients.len() as u64 / 2
    }

    /// Completes the report of the pass that took these gradients.
    pub(super) fn report(&self, pass: &mut Pass) {
        (pass.loss, pass.accuracy, pass.targets) = (pass.loss + self.loss, self.accuracy, self.targets);
        pass.count = self.pairs();
        if self.targets > 0 {
            pass.notices.clear();
        }
    }
}
