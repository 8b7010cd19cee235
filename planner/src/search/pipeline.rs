//! The least that a pipeline takes, from the least that its chunks' passes do.

use shardwright_plan::Schedule;

use super::overlap::Seconds;

/// The passes of one stage's chunks, summed as the bound needs them.
#[derive(Default)]
pub struct Load {
    /// Before its first backward pass, and after its last forward pass.
    outside: [f64; 2],
    /// Between those, by each of the things that a pair lasts as long as.
    inside: [f64; 5],
    /// Whether a backward pass comes before a forward pass.
    alternates: bool,
    /// One micro-batch's forward and backward pass, of the first chunk; and, with a partner or without, of the last and of all.
    pub first: [f64; 2],
    last: [f64; 2],
    all: [f64; 2],
    /// Those forward passes by themselves.
    forwards: f64,
    /// How long its sums go on after its last pass.
    pub late: f64,
}

impl Load {
    /// `outside` is as in `Schedule`.
    pub fn add_chunk(&mut self, chunk: u32, passes: [Seconds; 2], outside: [u64; 2], count: u64) {
        for (pass, seconds) in passes.iter().enumerate() {
            self.outside[pass] += outside[pass] as f64 * seconds.alone;
            for (sum, share) in self.inside.iter_mut().zip(seconds.shares) {
                *sum += (count - outside[pass]) as f64 * share;
            }
            self.last[pass] = seconds.least;
            self.all[pass] += self.last[pass];
        }
        if chunk == 0 {
            self.first = passes.each_ref().map(|seconds| seconds.alone);
        }
        self.forwards += passes[0].alone;
        self.alternates |= outside[0] < count;
    }
}

/// The stage that seems the slowest.
#[derive(Clone, Copy, Default)]
pub struct Suspect {
    pub stage: u32,
    /// The least that the earlier stages take over its first activations, and over its last gradient.
    pub waits: [f64; 2],
}

/// A stage waits for the first activations, and does all its work. Unless weight gradients are put off, its first backward
/// pass also waits for a micro-batch to reach the head and return, and after its last forward pass one goes there and
/// back to the embedding.
pub fn least(schedule: Schedule, stages: &[Load]) -> (f64, Suspect) {
    let whole = f64::from(!schedule.zero_bubble);
    let all = [0, 1].map(|pass| stages.iter().map(|stage| stage.all[pass]).sum::<f64>());
    let mut later = [0, 1].map(|pass| stages.iter().map(|stage| stage.last[pass]).sum::<f64>());
    let [mut least, mut wait, mut tail] = [0.0f64; 3];
    let mut suspect = Suspect::default();
    for (index, stage) in (0..).zip(stages) {
        later = [0, 1].map(|pass| later[pass] - stage.last[pass]);
        let filling = (wait + stage.outside[0]).max(whole * (all[0] + later[1]));
        let draining = (stage.outside[1] + stage.late.max(tail))
            .max(whole * f64::from(stage.alternates) * (later[0] + all[1]));
        let seconds = filling + stage.inside.into_iter().fold(0.0, f64::max) + draining;
        if seconds > least {
            (least, suspect) = (seconds, Suspect { stage: index, waits: [wait, tail] });
        }
        (wait, tail) = (wait + stage.first[0], tail + whole * stage.first[1]);
    }
    (least, suspect)
}

/// Of the pass that counts the routers' load.
pub fn least_of_forwards(stages: &[Load], count: u64) -> f64 {
    let waits = stages.iter().scan(0.0, |wait, stage| Some(std::mem::replace(wait, *wait + stage.first[0])));
    waits.zip(stages).map(|(wait, stage)| wait + count as f64 * stage.forwards).fold(0.0, f64::max)
}
