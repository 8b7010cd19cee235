//! What a plan sends between ranks in a step, counted from its own calls.

use std::collections::BTreeMap;

use serde::Serialize;
use shardwright_plan::op::{Collective, CollectiveKind};
use shardwright_plan::rounds::collectives;
use shardwright_plan::{
    Body, Call, Flow, HeadScratch, Lane, Op, Phase, Program, Routine, Stream, Tensor, Work, forks,
};

use crate::cost::op::sent_bytes;
use crate::cost::time::Prices;

/// Like collectives or transfers of one rank, over a step.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Traffic {
    /// A collective's name, or `send`.
    pub kind: &'static str,
    /// The axes of the mesh that it crosses, such as `tp` or `cp+dp`.
    pub axes: String,
    pub ranks: u32,
    /// Whether it has a stream of its own, beside the computing.
    pub overlapped: bool,
    pub count: u64,
    pub sent_bytes: u64,
    /// The slowest that it takes: `node` or `network`.
    pub link: &'static str,
    /// An estimate, hidden or not.
    pub seconds: f64,
}

/// Two, if a balancing loss needs the whole step's load before the first gradient.
pub fn forward_passes(body: &Body) -> u64 {
    1 + u64::from(body.routers.iter().any(|router| router.load.is_some()))
}

/// The calls of one stage in a step, each with how often it runs.
pub fn step_calls(body: &Body, stage: usize, micro_batches: u64) -> Vec<(&Call, u64)> {
    let (stage, passes) = (&body.stages[stage], forward_passes(body));
    let mut calls = Vec::new();
    for listing in &stage.programs {
        let closes = stage.closing(listing.program, listing.chunk) != listing.program;
        let runs = match listing.program {
            Program::Prepare => passes,
            Program::Forward => passes * micro_batches,
            Program::Update | Program::LastBackward | Program::LastWeightGradient => 1,
            Program::Backward | Program::InputGradient | Program::WeightGradient => {
                micro_batches - u64::from(closes)
            }
            Program::Score | Program::Reduce | Program::Decode => 0,
        };
        calls.extend(listing.calls.iter().map(|call| (call, runs)));
    }
    calls
}

/// The collectives in an op, and how often it issues each when every token has a target and routing is even.
pub fn collective(op: &Op) -> Vec<(Collective, u64)> {
    match op {
        Op::Collective(op) => op.each_chunk().take(1).map(|chunk| (chunk, op.chunks.into())).collect(),
        Op::Head(head) => {
            let gather = |out| Collective::new(CollectiveKind::AllGather, head.ranks.into(), None, out);
            let chunks = head.x.rows.div_ceil(head.chunk_rows);
            HeadScratch::of(head).exchange.map(|out| (gather(out), chunks)).into_iter().collect()
        }
        _ => op
            .rounds()
            .map_or(Vec::new(), |own| collectives(&own.first).map(|one| (as_sent(op, one), 1)).collect()),
    }
}

/// One of an op's collectives, cut to the rows that even routing fills.
pub fn as_sent(of: &Op, op: &Collective) -> Collective {
    let rows = (of.routes().map_or(0.0, |routes| routes.even) * f64::from(op.group.size())).ceil() as u64;
    let cut = |whole: Tensor| Tensor { rows: if op.kind.is_routed() { rows } else { whole.rows }, ..whole };
    Collective { x: op.x.map(cut), out: cut(op.out), ..op.clone() }
}

/// Each with its count, and whether it runs beside the ops that follow it.
fn in_routine(Routine { ops, phase, .. }: &Routine, paired: bool) -> Vec<(Collective, u64, bool)> {
    let mut beside: Vec<_> = forks(ops).map(|window| window.start).collect();
    let takes_turns = paired && !matches!(phase, Phase::Prepare | Phase::Update);
    beside.extend((0..ops.len()).filter(|&at| takes_turns && ops[at].sends()));
    let all =
        ops.iter().enumerate().flat_map(|(at, op)| collective(op).into_iter().map(move |one| (at, one)));
    all.map(|(at, (op, count))| (op, count, beside.contains(&at))).collect()
}

/// The most bytes first.
pub fn of(body: &Body, prices: Option<&Prices>, stage: usize, micro_batches: u64) -> Vec<Traffic> {
    let mut totals = BTreeMap::<_, (u64, u64, f64)>::new();
    let mut add = |key, count: u64, bytes: u64, seconds: Option<f64>| {
        let total = totals.entry(key).or_default();
        total.0 += count;
        total.1 = total.1.saturating_add(count.saturating_mul(bytes));
        total.2 += count as f64 * seconds.unwrap_or(0.0);
    };
    let mut known = BTreeMap::new();
    for (call, runs) in step_calls(body, stage, micro_batches).into_iter().filter(|(_, runs)| *runs > 0) {
        let index = call.routine.0 as usize;
        for &(ref op, count, beside) in
            &*known.entry(index).or_insert_with(|| in_routine(&body.routines[index], body.schedule.paired))
        {
            let key = (
                op.kind.name(),
                body.mesh.axes(&op.group),
                op.group.size(),
                beside || call.stream == Stream::Communication,
                prices.map_or("unknown", |prices| prices.reach(&op.group).link()),
            );
            let lane = match call.stream {
                Stream::Communication => Lane::Communication,
                Stream::Compute if beside => Lane::Side,
                Stream::Compute => Lane::Compute,
            };
            add(key, runs * count, sent_bytes(op), prices.map(|prices| prices.collective_on(op, lane)));
        }
    }
    for (flow, passes) in [(Flow::Activations, forward_passes(body)), (Flow::Gradients, 1)] {
        let (send, count) = (Work::Send(flow), passes * micro_batches);
        let (from, to) = (stage as u32, send.peer(stage as u32, body.mesh.pp).expect("a send has a peer"));
        let link = |prices: &Prices| if prices.stages_share_a_node(from, to) { "node" } else { "network" };
        for port in body.stages[stage].ports.iter().filter_map(|ports| ports.of(send)) {
            let key = ("send", "pp".into(), 2, true, prices.map_or("unknown", link));
            add(key, count, port.bytes, prices.map(|prices| prices.transfer(from, to, port.bytes)));
        }
    }
    let row = |((kind, axes, ranks, overlapped, link), (count, sent_bytes, seconds))| Traffic {
        kind,
        axes,
        ranks,
        overlapped,
        count,
        sent_bytes,
        link,
        seconds,
    };
    let mut traffic: Vec<_> = totals.into_iter().map(row).collect();
    traffic.sort_by_key(|row| std::cmp::Reverse(row.sent_bytes));
    traffic
}
