//! Seeded random documents that reach what a plain batch misses: packing, masks, padding and accumulation.

use shardwright_driver::Plan;
use shardwright_runtime::random::Key;
use shardwright_runtime::synthetic::with_inputs;
use shardwright_runtime::{Example, IGNORE, PlanInternals};

/// One more row than it takes to give each data-parallel rank a micro-batch for each stage.
/// The first row is one whole document; each other is up to three, and
/// the last is not full. Every second document starts with a masked prompt.
pub fn random(plan: &Plan, seed: u64) -> Vec<Example> {
    let (key, mut draws) = (Key::new(seed, "verify"), 0);
    let mut below = |limit: usize| {
        draws += 1;
        (key.bits(draws) % limit as u64) as usize
    };
    let (seq, body) = (plan.seq(), plan.body());
    let rows = body.batch.micro_batch * u64::from(body.mesh.dp * body.mesh.pp);
    let mut lengths = vec![seq];
    for row in 1..=rows {
        let room = if row == rows { seq - seq / 8 } else { seq };
        let (a, b) = (below(room + 1), below(room + 1));
        lengths.extend([a.min(b), a.abs_diff(b), room - a.max(b)].into_iter().filter(|&places| places > 0));
    }
    let document = |(number, places): (usize, usize)| {
        let tokens: Vec<_> = (0..=places).map(|_| below(plan.vocab()) as u32).collect();
        let mut labels: Vec<_> = tokens.iter().map(|&id| id as i32).collect();
        if number % 2 == 1 {
            labels[..=below(places)].fill(IGNORE);
        }
        Example::new(tokens).with_labels(labels)
    };
    with_inputs(plan, lengths.into_iter().enumerate().map(document).collect(), seed)
}
