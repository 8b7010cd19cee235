//! The order in which the two passes of a pair take their turns.

use std::hash::{Hash, Hasher};

use foldhash::HashMap;

/// How many turns one pass may be ahead of an even pace.
const MOST_LEAD: usize = 20;

/// Seconds of computing, and then of any collective.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Turn<T = f64> {
    pub work: T,
    /// It does not wait for its pass's last collective.
    pub is_beside: bool,
    pub sending: f64,
    pub on_ferry: bool,
}

impl<T> Turn<T> {
    pub fn of(work: T, is_beside: bool) -> Self {
        Turn { work, is_beside, sending: 0.0, on_ferry: false }
    }
}

impl Hash for Turn {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.work.to_bits(), self.is_beside, self.sending.to_bits(), self.on_ferry).hash(state);
    }
}

/// When the compute stream and the two lanes are next free, when the last collective started, and when each pass can go on.
#[derive(Clone, Copy, Default)]
struct Clock {
    computing: f64,
    lanes: [f64; 2],
    started: f64,
    ready: [f64; 2],
}

/// One instruction, where `f64::max` takes several to look for NaN.
fn later(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}

impl Clock {
    fn after(mut self, side: usize, turn: &Turn) -> Self {
        self.computing =
            later(self.computing, if turn.is_beside { 0.0 } else { self.ready[side] }) + turn.work;
        if turn.sending > 0.0 {
            let lane = &mut self.lanes[usize::from(turn.on_ferry)];
            self.started = later(later(*lane, self.started), self.computing);
            *lane = self.started + turn.sending;
            self.ready[side] = *lane;
        }
        self
    }

    /// Of two that have done the same turns, the lower has mostly waited less. A wait that is still to come can often be filled.
    fn lateness(&self) -> f64 {
        self.computing + 0.1 * self.ready.iter().map(|&ready| later(ready - self.computing, 0.0)).sum::<f64>()
    }
}

/// When the last turn ends. Of the ways to each count of turns of the two, only the best is followed, and `note` is told those
/// counts and the side whose turn came last. All counts of one sum go together, since none of them needs another.
fn race([forward, backward]: [&[Turn]; 2], mut note: impl FnMut([usize; 2], usize)) -> f64 {
    let paced = |done: usize| done * backward.len() / forward.len();
    let never = Clock { computing: f64::INFINITY, ..Clock::default() };
    // One more than the count of forward turns is the index. Those from `least` to `most` keep the pace.
    let (mut clocks, mut least, mut most) = (vec![never; forward.len() + 2], 0, 0);
    clocks[1] = Clock::default();
    for sum in 1..=forward.len() + backward.len() {
        least += usize::from(sum > least + backward.len().min(paced(least) + MOST_LEAD));
        most += usize::from(most < forward.len() && sum > most + paced(most).saturating_sub(MOST_LEAD));
        for done in (least..=most).rev() {
            let first = clocks[done].after(0, &forward[done.saturating_sub(1)]);
            let second = clocks[done + 1].after(1, &backward[(sum - done).saturating_sub(1)]);
            let is_second = second.lateness() < first.lateness();
            clocks[done + 1] = if is_second { second } else { first };
            note([done, sum - done], is_second.into());
        }
        clocks[least] = never;
    }
    clocks[forward.len() + 1].computing
}

pub fn seconds(passes: [&[Turn]; 2]) -> f64 {
    race(passes, |_, _| ())
}

/// The `Pair::turns` that take those.
pub fn order(passes: [&[Turn]; 2]) -> String {
    let mut sides = HashMap::default();
    race(passes, |done, side| _ = sides.insert(done, side));
    let (mut done, mut turns) = (passes.map(<[_]>::len), Vec::new());
    while done != [0, 0] {
        let side = sides[&done];
        turns.push(['f', 'b'][side]);
        done[side] -= 1;
    }
    turns.into_iter().rev().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each turn's kernels, and its collective unless it runs beside the last.
    fn pair(forward: &[(f64, Option<f64>)], backward: &[(f64, Option<f64>)]) -> (f64, String) {
        let turn = |&(work, sending): &(f64, Option<f64>)| Turn {
            sending: sending.unwrap_or(0.0),
            ..Turn::of(work, sending.is_none())
        };
        let [forward, backward] = [forward, backward].map(|turns| Vec::from_iter(turns.iter().map(turn)));
        (seconds([&forward, &backward]), order([&forward, &backward]))
    }

    #[test]
    fn each_pass_computes_while_the_other_sends() {
        let turn = |compute, collective| (compute, Some(collective));
        let even = [turn(2.0, 1.0), turn(2.0, 1.0), turn(2.0, 0.0)];
        assert!(matches!(pair(&even, &even), (12.0, turns) if ["fbfbfb", "bfbfbf"].contains(&&*turns)));
        // The link binds: all but the first and the last kernels hide under it.
        let slow = [turn(1.0, 5.0), turn(1.0, 5.0), turn(1.0, 0.0)];
        assert_eq!(pair(&slow, &slow).0, 22.0);
        // A pass's own kernels hide its fork.
        assert_eq!(pair(&[turn(0.0, 0.0)], &[turn(1.0, 3.0), (3.0, None), turn(1.0, 0.0)]).0, 5.0);
        assert_eq!(pair(&[turn(1.0, 0.0)], &[turn(1.0, 1.0); 500]).1.len(), 501);
        assert_eq!(pair(&[turn(1.0, 1.0); 700], &[turn(1.0, 1.0); 300]).1.matches('b').count(), 300);
    }
}
