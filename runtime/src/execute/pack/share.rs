//! The part of a micro-batch that one rank takes, with its halos or its margins.

use shardwright_plan::Share;

use super::{MicroBatch, Target};

impl MicroBatch<'_> {
    /// A rank's places alone. They keep their order, and so the targets keep theirs.
    pub(crate) fn share(&self, share: Share, rank: u32) -> Self {
        let [low, high] =
            share.places(self.token.len() as u64, rank).map(|run| run.start as usize..run.end as usize);
        let cut = |column: &[u32]| [&column[low.clone()], &column[high.clone()]].concat();
        let local = |target: &Target| {
            let place = match target.place as usize {
                place if low.contains(&place) => place - low.start,
                place if high.contains(&place) => place - high.start + low.len(),
                _ => return None,
            };
            Some(Target { place: place as u32, ..*target })
        };
        let counted = |(before, after)| share.counting.apply(before, after, self.packing.seq as u64);
        let tokens = self.token.len() as u64;
        let with_halo = |run: std::ops::Range<u64>| {
            let last = (share.halo + run.end - run.start - 1) as u32;
            (0..=last).map(move |at| {
                let place = ((run.start + tokens - share.halo + u64::from(at)) % tokens) as usize;
                let (before, after) = counted((self.position[place], self.remaining[place]));
                (before.min(at), after.min(last - at))
            })
        };
        let framed = |run: std::ops::Range<u64>| {
            let run = run.start as usize..run.end as usize;
            with_margins(&self.position[run.clone()], &self.remaining[run], share.margin as u32)
        };
        let (position, remaining) = match (share.halo, share.margin) {
            (0, 0) => cut(&self.position).into_iter().zip(cut(&self.remaining)).map(counted).unzip(),
            (0, _) => share.runs(tokens, rank).flat_map(framed).unzip(),
            _ => share.runs(tokens, rank).flat_map(with_halo).unzip(),
        };
        MicroBatch {
            token: cut(&self.token),
            position,
            remaining,
            live: cut(&self.live),
            noise: cut(&self.noise),
            routing: [&self.routing[low.clone()], &self.routing[high.clone()]].concat(),
            targets: self.targets.iter().filter_map(local).collect(),
            ..*self
        }
    }
}

/// A run's positions and what remains after each, as `Share::margin` has them.
fn with_margins(position: &[u32], remaining: &[u32], margin: u32) -> Vec<(u32, u32)> {
    let last = position.len() as u32 - 1;
    let own = |at: u32| {
        let (before, after) = (position[at as usize], remaining[at as usize]);
        (
            if before > at { margin + at } else { before },
            if after >= last - at { last - at + margin } else { after },
        )
    };
    let joined = if position[0] > 0 { 1 + own(0).1 } else { 0 };
    let before = (0..margin).map(|at| (at, margin - 1 - at + joined));
    let after = (0..margin).map(|at| (own(last).0 + 1 + at, margin - 1 - at));
    before.chain((0..=last).map(own)).chain(after).collect()
}
