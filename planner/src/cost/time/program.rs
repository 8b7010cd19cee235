//! Plays one program's calls on its two streams, beside its moves to and from host memory.

use std::iter::Sum;
use std::ops::{Add, Mul};

use shardwright_plan::{Call, Paging, Stream, spared_by_calls};

use super::Prices;

/// What the host's link carries both ways at once, over its rate one way: in copies, and for kernels that work in host
/// memory. They are from offloaded steps on H100s.
const COPIES_BOTH_WAYS: f64 = 1.15;
const KERNELS_BOTH_WAYS: f64 = 1.5;
/// The least that a kernel is slowed by while a collective runs beside it. It is assumed.
pub const OVERLAP_SLOWDOWN: f64 = 0.1;

/// Seconds of the compute stream.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Spent {
    pub compute: f64,
    /// In collectives, waiting for them or for host memory, or slowed by them.
    pub communication: f64,
    /// The part of `compute` that cannot use the multiprocessors which it leaves to NCCL, even while those are idle.
    pub narrow: f64,
}

impl Spent {
    pub fn total(self) -> f64 {
        self.compute + self.communication
    }

    /// Of its kernels, those that lose multiprocessors only while a collective runs.
    pub fn lent_share(self) -> f64 {
        if self.compute > 0.0 { 1.0 - self.narrow / self.compute } else { 0.0 }
    }
}

impl Add for Spent {
    type Output = Spent;

    fn add(self, other: Spent) -> Spent {
        Spent {
            compute: self.compute + other.compute,
            communication: self.communication + other.communication,
            narrow: self.narrow + other.narrow,
        }
    }
}

impl Mul<f64> for Spent {
    type Output = Spent;

    fn mul(self, times: f64) -> Spent {
        Spent {
            compute: self.compute * times,
            communication: self.communication * times,
            narrow: self.narrow * times,
        }
    }
}

impl Sum for Spent {
    fn sum<I: Iterator<Item = Spent>>(parts: I) -> Spent {
        parts.fold(Spent::default(), Spent::add)
    }
}

impl Prices<'_> {
    /// The program's time, and when each call starts and ends. `routines` has the time of each routine by itself.
    pub fn play(&self, calls: &[Call], paging: &Paging, routines: &[Spent]) -> (Spent, Vec<(f64, f64)>) {
        let mut spans: Vec<(f64, f64)> = Vec::with_capacity(calls.len());
        let ([mut computing, mut communicating], mut kernels) = ([0.0f64; 2], Spent::default());
        // NCCL starts collectives in the order of the calls. A routine's own are taken to span all of it.
        let mut launched = 0.0f64;
        let (mut moved, mut queues, rate) = (Vec::new(), [0.0f64; 2], self.gpu.host_rate());
        let mut link = 0.0f64;
        let mut issue = |before: usize, spans: &[(f64, f64)]| {
            for one in &paging.moves[paging.before(before)] {
                let ends =
                    one.calls.iter().map(|&call| spans[call].1).chain(one.moves.iter().map(|&at| moved[at]));
                let queue = &mut queues[one.way.queue()];
                *queue = ends.fold(*queue, f64::max);
                if one.ends(0).is_some() {
                    let alone = one.bytes as f64 / rate;
                    link = link.max(*queue) + alone / COPIES_BOTH_WAYS;
                    *queue = link.max(*queue + alone);
                }
                moved.push(*queue);
            }
            paging.awaited(before).iter().map(|&at| moved[at]).fold(0.0, f64::max)
        };
        for (index, (call, spared)) in calls.iter().zip(spared_by_calls(&self.mesh, calls)).enumerate() {
            let mut alone = routines[call.routine.0 as usize];
            let in_order = alone.communication > 0.0 && self.keeps_order();
            let [read, written] = paging.in_place(index);
            let bytes = (read.max(written) as f64).max((read + written) as f64 / KERNELS_BOTH_WAYS);
            alone.communication += (bytes / rate - alone.compute).max(0.0);
            let ready = call.after.map_or(0.0, |earlier| spans[earlier as usize].1).max(issue(index, &spans));
            let ready = if in_order { ready.max(launched) } else { ready };
            let (start, end) = match call.stream {
                Stream::Compute => {
                    let start = computing.max(ready);
                    let overlap = (communicating - start).clamp(0.0, alone.total());
                    let (beside, narrowed) =
                        (OVERLAP_SLOWDOWN * overlap, self.narrowed(alone, spared + self.paired_lanes));
                    let slowed = beside.max(narrowed + beside * alone.lent_share());
                    computing = start + alone.total() + slowed;
                    kernels = kernels + alone;
                    (start, computing)
                }
                Stream::Communication => {
                    let start = communicating.max(ready);
                    communicating = start + alone.total();
                    (start, communicating)
                }
            };
            if in_order {
                launched = if call.stream == Stream::Compute { end } else { start };
            }
            spans.push((start, end));
        }
        issue(calls.len(), &spans);
        let end = queues.into_iter().fold(computing.max(communicating), f64::max);
        (Spent { communication: (end - kernels.compute).max(0.0), ..kernels }, spans)
    }
}

#[cfg(test)]
mod tests {
    use shardwright_plan::{Batch, Mesh, RoutineId};

    use super::*;

    /// Three gathers, a layer of 29 s that waits for the first, and one that waits for the last.
    fn exposed(pp: u32, library_kernels: bool, gather: f64, own: f64) -> f64 {
        let call = |routine, stream, after| Call {
            routine: RoutineId(routine),
            unit: String::new(),
            bindings: Vec::new(),
            stream,
            after,
        };
        let calls = [
            call(0, Stream::Communication, None),
            call(0, Stream::Communication, None),
            call(0, Stream::Communication, None),
            call(1, Stream::Compute, Some(0)),
            call(1, Stream::Compute, Some(2)),
        ];
        let routines = [(0.0, gather), (29.0, own)].map(|(compute, communication)| Spent {
            compute,
            communication,
            narrow: compute,
        });
        let prices = Prices {
            gpu: &crate::target::gpu::find("h100-80gb").unwrap(),
            mesh: Mesh { pp, ..Mesh::SINGLE },
            batch: Batch { seq: 1, micro_batch: 1, global_batch: 1, vocab: 1 },
            deterministic: false,
            library_kernels,
            paired_lanes: 0,
        };
        (prices.play(&calls, &Paging::default(), &routines).0.communication * 1e3).round() / 1e3
    }

    #[test]
    fn a_gather_is_hidden_only_as_far_as_there_is_computing_beside_it() {
        assert_eq!(exposed(1, true, 10.0, 0.0), 10.0 + 2.0);
        assert_eq!(exposed(1, false, 50.0, 0.0), 50.0 + 71.0);
    }

    #[test]
    fn a_layer_pays_for_the_room_that_it_leaves_however_short_the_collective() {
        // It has 116 of 132 multiprocessors; in a pipeline 112, and the next has 128.
        assert_eq!(exposed(1, false, 1.0, 0.0), 1.0 + 4.0);
        assert_eq!(exposed(2, false, 1.0, 0.0), 7.085);
    }

    #[test]
    fn a_layers_own_collectives_start_after_those_called_before() {
        assert_eq!(exposed(1, false, 10.0, 1.0), 20.0 + 4.0 + 2.0);
    }
}
