//! Decides from the ranks' heartbeats whether a job hangs, and because of whom.

use std::time::Duration;

use super::inbox::Wait;

/// What is known of a rank that is in the job.
#[derive(Clone, Copy)]
pub(super) struct Pulse {
    pub(super) rank: u32,
    /// Since anything came from its process.
    pub(super) silent: Duration,
    pub(super) wait: Option<Wait>,
}

/// Such as `rank 3` or `ranks 1, 2`.
pub(super) fn listed(ranks: &[u32]) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<_> = ranks.iter().take(SHOWN).map(u32::to_string).collect();
    let more =
        ranks.get(SHOWN..).filter(|rest| !rest.is_empty()).map(|rest| format!(" and {} more", rest.len()));
    format!(
        "rank{} {}{}",
        if ranks.len() == 1 { "" } else { "s" },
        shown.join(", "),
        more.unwrap_or_default()
    )
}

pub(super) fn blame(pulses: &[Pulse], timeout: Duration) -> Option<String> {
    let those = |is: &dyn Fn(&Pulse) -> bool| {
        let ranks: Vec<_> = pulses.iter().filter(|pulse| is(pulse)).map(|pulse| pulse.rank).collect();
        (!ranks.is_empty()).then(|| listed(&ranks))
    };
    let overdue = pulses.iter().find(|pulse| pulse.wait.is_some_and(|wait| wait.lasted >= timeout));
    // The others start to wait as soon as a rank stops, so its silence may be the shorter of the two.
    let quiet = if overdue.is_some() { timeout / 2 } else { timeout };
    if let Some(ranks) = those(&|pulse| pulse.silent >= quiet) {
        return Some(format!(
            "{ranks} stopped responding, as a process does that is suspended or cut off (timeout {timeout:?})"
        ));
    }
    let hangs = |ranks: String| {
        format!(
            "{ranks} kept the others waiting for {timeout:?} while still running; if that is no hang, raise the timeout"
        )
    };
    let mut last = overdue?;
    for _ in pulses {
        let Some(Wait { on, .. }) = last.wait else { return Some(hangs(listed(&[last.rank]))) };
        let Some(rank) = on else { break };
        let Some(next) = pulses.iter().find(|pulse| pulse.rank == rank) else {
            return Some(format!("rank {rank} left the job while rank {} waited for it", last.rank));
        };
        last = next;
    }
    // Whom a GPU waits for is not known here.
    let on_gpu = those(&|pulse| pulse.wait.is_some_and(|wait| wait.on.is_none()));
    Some(match (those(&|pulse| pulse.wait.is_none()), on_gpu) {
        (Some(ranks), _) => hangs(ranks),
        (None, Some(ranks)) => format!(
            "the GPU work of {ranks} did not end within {timeout:?}, though all ranks have queued theirs; a GPU or its \
             network may have failed (NCCL_DEBUG=WARN tells more), or a step needs a longer timeout"
        ),
        (None, None) => {
            format!("the ranks have waited for each other for {timeout:?}; all must make the same calls")
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each rank: its seconds of silence, whom it waits for (`g` is its GPU, `-` no one), and for how long.
    fn check(ranks: &[(u64, char, u64)], expected: &str) {
        let pulse = |(rank, &(silent, on, lasted)): (u32, &(u64, char, u64))| Pulse {
            rank,
            silent: Duration::from_secs(silent),
            wait: (on != '-').then(|| Wait { on: on.to_digit(10), lasted: Duration::from_secs(lasted) }),
        };
        let pulses: Vec<_> = (0..).zip(ranks).map(pulse).collect();
        let cause = blame(&pulses, Duration::from_secs(10)).unwrap_or("none".into());
        assert!(cause.starts_with(expected), "{cause}");
    }

    #[test]
    fn the_rank_at_the_end_of_the_waits_is_named() {
        check(&[(0, '1', 9), (9, '-', 0)], "none");
        check(&[(0, '-', 0), (10, '-', 0)], "rank 1 stopped responding");
        check(&[(0, '1', 10), (8, '2', 1), (0, '-', 0)], "rank 1 stopped responding");
        check(&[(0, '3', 10), (0, '-', 0), (0, '-', 0), (0, '2', 4)], "rank 2 kept the others waiting");
        check(&[(0, 'g', 10), (0, '-', 0), (0, 'g', 10)], "rank 1 kept the others waiting");
        check(&[(0, '2', 10), (0, '0', 10), (0, 'g', 10)], "the GPU work of rank 2");
        check(&[(0, '1', 10), (0, '0', 10)], "the ranks have waited for each other");
        check(&[(0, '1', 10), (0, '5', 10)], "rank 5 left the job");
    }
}
