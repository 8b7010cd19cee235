//! How a group of ranks lies over a cluster's nodes, and what their links carry.

use shardwright_plan::{Group, Mesh, Span};
use shardwright_spec::Mixture;

use crate::base::bytes::gcd;
use crate::target::gpu::{Gpu, Link};

/// What NCCL is reported to reach of a data sheet's bandwidth.
const NODE_SHARE: f64 = 0.8;
const NETWORK_SHARE: f64 = 0.92;
/// The most of the direct way's time that a way through nodes may take.
const RELAY_SHARE: f64 = 0.85;
/// As passes over their operands: the delta rule's time on Hopper, and that of the copies around it.
const DELTA_PASSES: f64 = 8.0;
const COPY_PASSES: f64 = 2.0;

/// How a group lies over nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    /// The members that share a node. If groups straddle nodes unevenly, the fewest.
    pub local: u32,
    pub nodes: u32,
}

impl Reach {
    pub fn link(self) -> &'static str {
        if self.nodes > 1 { "network" } else { "node" }
    }
}

pub fn reach(group: &Group, ranks: u64, node_gpus: u32) -> Reach {
    let inside = group.0.iter().map(|span| match node_gpus.is_multiple_of(span.stride) {
        _ if ranks <= node_gpus.into() => span.size,
        true => gcd(span.size.into(), (node_gpus / span.stride).into()) as u32,
        false => 1,
    });
    let local = inside.fold(1u32, u32::saturating_mul).max(1);
    Reach { local, nodes: group.size() / local }
}

/// Bytes a second and seconds a hop: within a node, then between nodes.
pub fn links(gpu: &Gpu) -> [(f64, f64); 2] {
    let held = |link: Link, share| (1e9 * link.gb_per_s.held(share), 1e-6 * link.latency_us.held(1.0));
    [held(gpu.node_link, NODE_SHARE), held(gpu.network, NETWORK_SHARE)]
}

/// The chance that a token chooses an expert of one of so many nodes, under even routing. Where a router has groups, only its
/// best few are open to a token.
pub fn visited_share(moe: &Mixture, nodes: u32) -> f64 {
    // The chance that some of `drawn` of `all` things is among `own` of them.
    let meets = |all: f64, own: f64, drawn: u64| {
        1.0 - (0..drawn).map(|at| (1.0 - own / (all - at as f64)).max(0.0)).product::<f64>()
    };
    let ((groups, top), nodes) = (moe.groups.map_or((1, 1), |own| (own.count, own.top)), f64::from(nodes));
    let is_open = meets(groups as f64, (groups as f64 / nodes).max(1.0), top);
    let open_experts = (moe.experts / groups * top) as f64;
    is_open * meets(open_experts, open_experts / nodes / is_open, moe.top_k)
}

/// The nodes that get a mixture's tokens at most once each, to pass them on among their own ranks. It is one where sending
/// each choice by itself is about as quick, since that saves less for the backward pass.
pub fn expert_nodes(gpu: &Gpu, mesh: Mesh, ranks: Span, sharing: u32, moe: &Mixture) -> Span {
    let Reach { local, nodes } = reach(&ranks.into(), mesh.ranks(), gpu.node_gpus);
    let [(near, _), (far, _)] = links(gpu);
    // Rows for each token.
    let (routed, inside, others) =
        (moe.top_k as f64 * f64::from(sharing), f64::from(local - 1), f64::from(nodes - 1));
    let direct = routed / f64::from(nodes) * (others / far).max(inside / f64::from(local) / near);
    let relayed = visited_share(moe, nodes) * others / far + routed * inside / f64::from(local) / near;
    let pays = local > 1 && local.is_multiple_of(sharing) && relayed < RELAY_SHARE * direct;
    if pays { ranks.factor(local).0 } else { Span::ONE }
}

/// A context-parallel rank's part of a delta rule or a scan: its rows, and the columns of its operands.
pub struct Recurrence {
    pub tokens: u64,
    /// The rows of its runs' states.
    pub margins: u64,
    pub keys: u64,
    pub values: u64,
    /// The values, with the keys' width more for each head.
    pub widened: u64,
    /// The ranks that would each compute all of it, once heads run out.
    pub folded: u32,
}

/// Whether it is quicker to run the rule twice and gather the states than to exchange tokens for heads.
pub fn relays_states(gpu: &Gpu, mesh: Mesh, of: Recurrence) -> bool {
    let Reach { local, nodes } = reach(&mesh.context().into(), mesh.ranks(), gpu.node_gpus);
    let ([(near, _), (far, _)], members, folded) = (links(gpu), f64::from(mesh.cp), f64::from(of.folded));
    let ring = if nodes > 1 { near.min(f64::from(local) * far) } else { near };
    let to_peers = (f64::from(local - 1) / near).max(f64::from(mesh.cp - local) / far) / members;
    // Elements of both passes.
    let of_rows = |rows: u64, values: u64| 4.0 * rows as f64 * (of.keys + values) as f64;
    let computed = |elements: f64| (DELTA_PASSES + COPY_PASSES) * elements / gpu.byte_rate();
    let (own, framed) = (of_rows(of.tokens, of.values), of.tokens + 2 * of.margins);
    let exchanged = folded * (computed(own) + own * to_peers);
    let gathered = (members - 1.0) * of.margins as f64 * (2 * of.widened + of.values) as f64;
    computed(of_rows(framed, of.values) + of_rows(framed, of.widened)) + gathered / ring < exchanged
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each axis as (members in a node, nodes).
    fn check(mesh: Mesh, expected: [(u32, u32); 3]) {
        let axes = [mesh.tensor(), mesh.data(), mesh.pipeline()];
        let found = axes.map(|axis| reach(&axis.into(), mesh.ranks(), 8));
        assert_eq!(found.map(|reach| (reach.local, reach.nodes)), expected);
    }

    #[test]
    fn an_axis_is_inside_a_node_only_if_all_its_groups_are() {
        check(Mesh { tp: 2, dp: 16, pp: 4, ..Mesh::SINGLE }, [(2, 1), (4, 4), (1, 4)]);
        check(Mesh { tp: 16, dp: 2, ..Mesh::SINGLE }, [(8, 2), (1, 2), (1, 1)]);
        check(Mesh { tp: 3, pp: 2, ..Mesh::SINGLE }, [(3, 1), (1, 1), (2, 1)]);
        check(Mesh { tp: 3, dp: 8, ..Mesh::SINGLE }, [(1, 3), (1, 8), (1, 1)]);
    }
}
