//! The host's part of the update: the learning-rate schedule, a run's overrides, and each parameter's numbers for an update.

use serde::{Deserialize, Serialize};
use shardwright_plan::{Body, Decay, HYPER_WIDTH, Hyper, Optimizer, RateSchedule, is_adapter};

use crate::base::random::Key;
use crate::{Error, Result};

/// What a run has set in place of the plan's defaults. Checkpoints keep it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Overrides {
    pub(crate) lr: Option<f64>,
    pub(crate) weight_decay: Option<f64>,
    /// Zero turns clipping off.
    pub(crate) clip: Option<f64>,
    pub(crate) run_length: Option<u64>,
    /// How many checkpoints stay in a folder.
    pub(crate) keep: Option<u64>,
    pub(crate) schedule: Option<RateSchedule>,
    pub(crate) dropout: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) betas: Option<[f64; 2]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) eps: Option<f64>,
    /// Whether the run started from loaded weights, which decides the rate that nobody named.
    #[serde(default)]
    pub(crate) pretrained: bool,
    /// Runs that were stored without this key give the last step of a decay to zero no rate.
    #[serde(default = "absent")]
    pub(crate) ends_at_zero: bool,
}

fn absent() -> bool {
    true
}

impl Overrides {
    /// On resuming the run that has `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            lr: self.lr.or(other.lr),
            weight_decay: self.weight_decay.or(other.weight_decay),
            clip: self.clip.or(other.clip),
            run_length: self.run_length.or(other.run_length),
            keep: self.keep.or(other.keep),
            schedule: self.schedule.or(other.schedule),
            dropout: self.dropout.or(other.dropout),
            betas: self.betas.or(other.betas),
            eps: self.eps.or(other.eps),
            ..other
        }
    }

    pub(crate) fn peak_rate(&self, body: &Body) -> f64 {
        self.lr.or(body.optimizer.lr).unwrap_or_else(|| match self.pretrained {
            false => Optimizer::NEW_WEIGHTS_LR,
            true if body.state.parameters.iter().any(|own| is_adapter(&own.name)) => Optimizer::ADAPTER_LR,
            true => Optimizer::FINE_TUNING_LR,
        })
    }

    /// With the run's length, where that ends its decay.
    pub(crate) fn schedule(&self, body: &Body) -> RateSchedule {
        let schedule = self.schedule.unwrap_or(body.optimizer.schedule);
        RateSchedule { total_steps: schedule.total_steps.or(self.run_length), ..schedule }
    }

    /// The learning rate of update `step`, counted from 1.
    pub(crate) fn rate(&self, body: &Body, step: u64) -> Result<f64> {
        let factor = rate_factor(&self.schedule(body), step, self.ends_at_zero).ok_or_else(|| {
            let cause = "the learning rate decays over the length of the run, which is not known; \
                         give the spec's schedule its steps, or call `set_run_length`";
            Error::Request(cause.into())
        })?;
        Ok(self.peak_rate(body) * factor)
    }

    pub(crate) fn max_norm(&self, body: &Body) -> f32 {
        self.clip.or(body.optimizer.clip).filter(|&norm| norm > 0.0).map_or(f32::INFINITY, |norm| norm as f32)
    }

    /// A stage's every `Hyper` of update `step` as one run of words, and the arena's offset of the first.
    pub(crate) fn hypers(&self, body: &Body, stage: u32, rate: f64, step: u64, seed: u64) -> (u64, Vec<u32>) {
        let optimizer = &body.optimizer;
        let trained = || {
            body.state.parameters.iter().filter_map(|parameter| {
                let at = parameter.homes.iter().find(|home| home.stage == stage)?.hyper?;
                Some((parameter, parameter.training?, at))
            })
        };
        let first = trained().map(|(.., at)| at).min().unwrap_or(0);
        let [beta1, beta2] = self.betas.unwrap_or([optimizer.beta1, optimizer.beta2]);
        let first_correction = 1.0 - libm::pow(beta1, step as f64);
        let second_scale = (1.0 / (1.0 - libm::pow(beta2, step as f64)).sqrt()) as f32;

        let mut words = Vec::new();
        for (parameter, training, at) in trained() {
            let lr = rate * training.lr_scale;
            let weight_decay = training.weight_decay.or(self.weight_decay).unwrap_or(optimizer.weight_decay);
            // An orthogonal matrix's elements have a mean square of one over its longer side, and AdamW's steps of about 0.04.
            let longer = parameter.slice.0.iter().rev().take(2).map(|side| side.size).max().unwrap_or(1);
            let (beta1, step_size) = match training.muon {
                Some(momentum) => (momentum, lr * 0.2 * (longer as f64).sqrt()),
                None => (beta1, lr / first_correction),
            };
            let hyper = Hyper {
                step_size: step_size as f32,
                decay: (lr * weight_decay) as f32,
                second_scale,
                key: Key::new(seed, &parameter.name).child(step).bits(0) as u32,
                first: [beta1 as f32, (1.0 - beta1) as f32],
                second: [beta2 as f32, (1.0 - beta2) as f32],
                eps: self.eps.unwrap_or(optimizer.eps) as f32,
            };
            let start = (at - first) as usize / size_of::<u32>();
            let end = start + HYPER_WIDTH as usize;
            words.resize(words.len().max(end), 0);
            words[start..end].copy_from_slice(&hyper.words().map(f32::to_bits));
        }
        (first, words)
    }
}

/// `None` if the rate decays and no length is known, even during the warm-up: a run should fail at its start.
fn rate_factor(schedule: &RateSchedule, step: u64, ends_at_zero: bool) -> Option<f64> {
    let warmup = schedule.warmup_steps;
    // A decay to zero gets there just after its last step, which would otherwise change nothing.
    let beyond = u64::from(schedule.floor == 0.0 && !ends_at_zero);
    let progress = schedule.total_steps.map(|total| {
        let start = match schedule.decay {
            Decay::Wsd { cooldown } => {
                warmup.max(total.saturating_sub(cooldown.unwrap_or(total.div_ceil(5))))
            }
            Decay::Constant | Decay::Linear | Decay::Cosine => warmup,
        };
        let length = total.saturating_sub(start).max(1).saturating_add(beyond);
        (step.saturating_sub(start) as f64 / length as f64).min(1.0)
    });
    let height = match schedule.decay {
        Decay::Constant => 1.0,
        Decay::Linear | Decay::Wsd { .. } => 1.0 - progress?,
        Decay::Cosine => 0.5 * (1.0 + libm::cos(std::f64::consts::PI * progress?)),
    };
    Some(if step < warmup {
        step as f64 / warmup as f64
    } else {
        1.0 - (1.0 - schedule.floor) * (1.0 - height)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(decay: Decay, total_steps: Option<u64>, floor: f64, ends_at_zero: bool, expected: &str) {
        let schedule = RateSchedule { decay, warmup_steps: 2, total_steps, floor };
        let factor =
            |step| rate_factor(&schedule, step, ends_at_zero).map_or("?".into(), |x| format!("{x:.3}"));
        assert_eq!((1..=7).map(factor).collect::<Vec<_>>().join(" "), expected);
    }

    #[test]
    fn the_rate_warms_up_and_decays_to_its_floor() {
        check(Decay::Constant, None, 0.2, false, "0.500 1.000 1.000 1.000 1.000 1.000 1.000");
        check(Decay::Linear, Some(6), 0.2, false, "0.500 1.000 0.800 0.600 0.400 0.200 0.200");
        check(Decay::Cosine, Some(6), 0.2, false, "0.500 1.000 0.883 0.600 0.317 0.200 0.200");
        check(Decay::Linear, Some(1), 0.2, false, "0.500 1.000 0.200 0.200 0.200 0.200 0.200");
        let wsd = |cooldown| Decay::Wsd { cooldown };
        check(wsd(None), Some(6), 0.2, false, "0.500 1.000 1.000 1.000 0.600 0.200 0.200");
        check(wsd(Some(1)), Some(6), 0.0, false, "0.500 1.000 1.000 1.000 1.000 0.500 0.000");
        check(wsd(Some(9)), Some(6), 0.2, false, "0.500 1.000 0.800 0.600 0.400 0.200 0.200");
        check(Decay::Cosine, None, 0.2, false, "? ? ? ? ? ? ?");
    }

    #[test]
    fn the_last_step_of_a_decay_to_zero_has_a_rate_unless_the_stored_run_gave_it_none() {
        check(Decay::Linear, Some(6), 0.0, false, "0.500 1.000 0.800 0.600 0.400 0.200 0.000");
        let stored: Overrides = serde_json::from_str(r#"{"run_length": 6}"#).unwrap();
        let resumed = Overrides::default().or(stored);
        check(Decay::Linear, Some(6), 0.0, resumed.ends_at_zero, "0.500 1.000 0.750 0.500 0.250 0.000 0.000");
    }
}
