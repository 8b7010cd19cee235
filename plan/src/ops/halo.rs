//! What lets an op that looks only a few tokens back run on a context-parallel rank's own tokens: each run of those gets a
//! *halo*, the last rows of the run before it.

use serde::{Deserialize, Serialize};

use crate::{Access, Share, Span, Tensor};

/// The ranks of a `Share`, numbered with its `parts` fastest. The first run of places follows the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ring {
    pub folded: u32,
    pub parts: u32,
}

/// A member, and one of the asking rank's own runs.
pub type Route = (u32, u32);

impl Ring {
    /// Of each member.
    pub fn runs(self) -> u32 {
        Share { folded: Span::new(self.parts, self.folded), parts: Span::new(1, self.parts), ..Share::ALL }
            .run_count()
    }

    /// The member and the run whose places follow those of this one, or with `back` come before them.
    fn next(self, member: u32, run: u32, back: bool) -> (u32, u32) {
        let (runs, all) = (self.runs(), self.runs() * self.folded * self.parts);
        let step = |at: u32| (at + if back { all - 1 } else { 1 }) % all;
        if self.folded == 1 {
            return (step(member), 0);
        }
        // The runs of a block.
        let (half, last) = (self.parts * runs / 2, 2 * self.folded - 1);
        let (fold, own) = (member / self.parts, member % self.parts * runs + run);
        let at = step(if own < half { fold } else { last - fold } * half + own % half);
        let (block, within) = (at / half, at % half);
        let (fold, own) = if block < self.folded { (block, within) } else { (last - block, half + within) };
        (fold * self.parts + own / runs, own % runs)
    }

    /// All runs in the order of their places, each as its index among the members' runs.
    pub fn order(self) -> Vec<u32> {
        let all = std::iter::successors(Some((0, 0)), |&(member, run)| Some(self.next(member, run, false)));
        let runs = self.runs();
        all.take((runs * self.folded * self.parts) as usize)
            .map(|(member, run)| member * runs + run)
            .collect()
    }

    /// What a member sends, and what it receives. Two members list what passes between them in one order.
    pub fn routes(self, member: u32, back: bool) -> [Vec<Route>; 2] {
        let sends = (0..self.runs()).map(|run| (self.next(member, run, back).0, run));
        let mut receives = Vec::from_iter((0..self.runs()).map(|run| (self.next(member, run, !back), run)));
        receives.sort();
        [sends.collect(), receives.into_iter().map(|((peer, _), run)| (peer, run)).collect()]
    }
}

/// Each of `runs` equal row ranges of `whole` is that range of `head` and then that of `tail`. Without a `head`, zeros take its
/// place, and `whole` is dense. With `splits`, the two are written from `whole` instead.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Splice<T = Tensor> {
    pub runs: u32,
    pub splits: bool,
    pub head: Option<T>,
    pub tail: T,
    pub whole: T,
}

impl<T> Splice<T> {
    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Splice<U> {
        let (parts, whole) =
            if self.splits { (Access::Write, Access::Read) } else { (Access::Read, Access::Write) };
        Splice {
            runs: self.runs,
            splits: self.splits,
            head: self.head.as_ref().map(|head| f("head", parts, head)),
            tail: f("tail", parts, &self.tail),
            whole: f("whole", whole, &self.whole),
        }
    }
}

impl Splice {
    /// The op as plain copies, each with where it is from and where it goes. One from nowhere writes zeros.
    pub fn copies(&self) -> Vec<(Option<Tensor>, Tensor)> {
        let [all, tail] = [self.whole, self.tail].map(|one| one.rows / u64::from(self.runs));
        let of_run = |run: u64| {
            let head = self.head.map(|head| head.row_range(run * (all - tail), all - tail));
            [
                (head, self.whole.row_range(run * all, all - tail)),
                (
                    Some(self.tail.row_range(run * tail, tail)),
                    self.whole.row_range((run + 1) * all - tail, tail),
                ),
            ]
        };
        let joins = (0..self.runs.into()).flat_map(of_run);
        match self.splits {
            true => joins.filter_map(|(part, whole)| Some((Some(whole), part?))).collect(),
            false => joins.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_run_hears_from_the_one_before_it() {
        for (folded, parts) in (0..20).map(|at| (1 + at % 4, 1 + at / 4)) {
            let (ring, tokens) = (Ring { folded, parts }, u64::from(6 * folded * parts));
            let share = Share { folded: Span::new(parts, folded), parts: Span::new(1, parts), ..Share::ALL };
            let run = |(member, run): (u32, u32)| share.runs(tokens, member).nth(run as usize).unwrap();
            for own in (0..folded * parts * ring.runs()).map(|at| (at / ring.runs(), at % ring.runs())) {
                let after = ring.next(own.0, own.1, false);
                assert_eq!(run(after).start, run(own).end % tokens, "{ring:?}, {own:?}");
                assert_eq!(ring.next(after.0, after.1, true), own);
            }
        }
    }
}
