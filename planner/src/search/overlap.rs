//! The least that a chunk's passes take beside ZeRO's exchanges, which `assemble::link` orders and `cost::time` plays.

use shardwright_plan::Lane;

use super::figures::{Figures, Pass};
use super::shards::Sharded;
use crate::cost::time::{OVERLAP_SLOWDOWN, Prices, Spent};

/// Less is what rounding leaves of a difference of figures.
const LEAST_COLLECTIVE_SECONDS: f64 = 1e-9;

/// A collective is either exposed, or slows the kernels beside it.
fn beside(work: f64, exchanges: f64) -> f64 {
    exchanges.max(work + exchanges * OVERLAP_SLOWDOWN / (1.0 + OVERLAP_SLOWDOWN))
}

/// A unit in a pass, and whether it may be recomputed.
pub type Turn<'a> = (&'a Figures, &'a Sharded, bool);

/// Of a chunk's pass.
pub struct Seconds {
    pub alone: f64,
    /// With a partner or without.
    pub least: f64,
    /// Its share of each thing that a pair lasts at least as long as: the kernels, their collectives, ZeRO's exchanges, the
    /// forward pass and the backward pass. Where nothing is paired, each is all of it.
    pub shares: [f64; 5],
}

impl Seconds {
    fn unpaired(alone: f64) -> Self {
        Seconds { alone, least: alone, shares: [alone; 5] }
    }
}

pub struct Overlap {
    /// What all kernels lose by the room that they leave to a pipeline.
    held: f64,
    /// And what the narrow ones lose besides: by themselves, and beside an exchange.
    narrowing: [f64; 2],
    keeps_order: bool,
    paired: bool,
}

impl Overlap {
    pub fn of(prices: &Prices) -> Self {
        let pipeline = Lane::Pipeline.spared(prices.mesh.pp > 1);
        let (held, always) = (prices.narrowing(pipeline), pipeline + prices.paired_lanes);
        let narrowing =
            [false, true].map(|runs| prices.narrowing(always + Lane::Communication.spared(runs)) - held);
        Overlap { held, narrowing, keeps_order: prices.keeps_order(), paired: prices.paired_lanes > 0 }
    }

    fn narrowed(&self, work: Spent, narrowing: f64) -> f64 {
        work.compute * self.held + work.narrow * narrowing
    }

    /// In any order.
    pub fn of_sums(&self, work: Spent, exchanges: f64) -> f64 {
        beside(work.total(), exchanges).max(work.total() + self.narrowed(work, self.narrowing[0]))
    }

    /// Of `turns` in the order in which they run, with `repeated` for recompute. Nothing hides the first gather or the
    /// last gradients. A pass that is not `whole` has its weight gradients and their exchanges in a program of their own.
    pub fn of_turns(&self, pass: usize, turns: &[Turn], repeated: Pass, whole: bool) -> Seconds {
        let scatter = |at: usize| if pass == 1 { turns[at].1.scatter } else { 0.0 };
        let ends = turns[0].1.gathers[pass] + scatter(turns.len() - 1);
        let Pass { spent: work, sending, blocking, handing, hidden, .. } =
            turns.iter().map(|turn| turn.0.passes[pass]).sum::<Pass>() + repeated;
        let slowing: f64 = turns.iter().map(|turn| turn.0.passes[pass].slowing).sum();
        let exchanges: f64 = turns.iter().map(|turn| turn.1.exchanges(pass)).sum();
        let loose = ends + self.of_sums(work, exchanges - ends);
        if !whole {
            return Seconds::unpaired(loose);
        }
        let talks =
            |at: usize| self.keeps_order && turns[at].0.passes[pass].opening > LEAST_COLLECTIVE_SECONDS;
        let (mut seconds, mut of_repeated) = (work.total(), self.narrowing[1]);
        for (at, (figures, _, may_repeat)) in turns.iter().enumerate() {
            // The next unit's weights and then the last one's gradients are called just before this one.
            let next =
                turns.get(at + 1).map_or((0.0, 0.0), |next| (next.1.gathers[pass], next.1.longest[pass]));
            let leaving = at.checked_sub(1).map_or(0.0, scatter);
            let narrowing = self.narrowing[usize::from(next.0 + leaving > 0.0)];
            seconds += self.narrowed(figures.passes[pass].spent, narrowing);
            of_repeated = if *may_repeat { of_repeated.min(narrowing) } else { of_repeated };
            // Between the collectives of two units, only the last of those calls runs beside anything but weight gradients.
            if talks(at) && (at == 0 || talks(at - 1)) {
                let last = if leaving > 0.0 { turns[at - 1].1.longest[2] } else { next.1 };
                let trailing = at.checked_sub(1).map_or(0.0, |at| turns[at].0.passes[pass].trailing);
                seconds += (next.0 + leaving
                    - last
                    - trailing * (1.0 + self.held + self.narrowing[1].max(OVERLAP_SLOWDOWN)))
                .max(0.0);
            }
        }
        let kernels = ends + seconds + self.narrowed(repeated.spent, of_repeated);
        let alone = loose.max(kernels + blocking);
        if !self.paired {
            return Seconds::unpaired(alone);
        }
        // What binds a pair is longer by what the collectives cost the kernels, but for those that run while no kernel does.
        let slowed = |binding: f64| binding + slowing - OVERLAP_SLOWDOWN * (binding - kernels);
        let chain = |of| slowed(f64::from(of == pass) * (kernels + blocking + handing - hidden));
        let shares = [slowed(kernels), slowed(ends + sending), exchanges, chain(0), chain(1)];
        // A short last group of micro-batches leaves some passes without a partner.
        Seconds { alone, least: kernels + blocking - hidden, shares: shares.map(|share| share.min(alone)) }
    }
}
