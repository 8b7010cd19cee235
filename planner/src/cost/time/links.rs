//! A collective's or a transfer's time, by its size and the links that its group crosses. Each GPU has a network
//! adapter of its own, and the network is as fast between any two nodes.

use shardwright_plan::op::{Collective, CollectiveKind};
use shardwright_plan::{Group, Lane, Mesh, Span};

use super::Prices;
use crate::cost::op::sent_bytes;
use crate::target::gpu::{Gpu, Link};

/// What NCCL is reported to reach of a data sheet's bandwidth.
const NODE_SHARE: f64 = 0.8;
const NETWORK_SHARE: f64 = 0.92;
/// What one of NCCL's blocks moves in a second. It is assumed.
const BLOCK_RATE: f64 = 20e9;
/// The most of the direct way's time that a way through nodes may take.
const RELAY_SHARE: f64 = 0.85;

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
        true => gcd(span.size, node_gpus / span.stride),
        false => 1,
    });
    let local = inside.fold(1u32, u32::saturating_mul).max(1);
    Reach { local, nodes: group.size() / local }
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Bytes a second and seconds a hop: within a node, then between nodes.
fn links(gpu: &Gpu) -> [(f64, f64); 2] {
    let held = |link: Link, share| (1e9 * link.gb_per_s.held(share), 1e-6 * link.latency_us.held(1.0));
    [held(gpu.node_link, NODE_SHARE), held(gpu.network, NETWORK_SHARE)]
}

/// The nodes that get each of a mixture's tokens once, to pass them on among their own ranks. It is one where sending
/// each choice by itself is about as quick, since that saves less for the backward pass.
pub fn expert_nodes(gpu: &Gpu, mesh: Mesh, ranks: Span, sharing: u32, top_k: u64) -> Span {
    let Reach { local, nodes } = reach(&ranks.into(), mesh.ranks(), gpu.node_gpus);
    let [(near, _), (far, _)] = links(gpu);
    // Rows for each token.
    let (routed, inside, others) =
        (top_k as f64 * f64::from(sharing), f64::from(local - 1), f64::from(nodes - 1));
    let direct = routed / f64::from(nodes) * (others / far).max(inside / f64::from(local) / near);
    let relayed = others / far + routed * inside / f64::from(local) / near;
    let pays = local > 1 && local.is_multiple_of(sharing) && relayed < RELAY_SHARE * direct;
    if pays { ranks.factor(local).0 } else { Span::ONE }
}

impl Prices<'_> {
    pub fn reach(&self, group: &Group) -> Reach {
        reach(group, self.mesh.ranks(), self.gpu.node_gpus)
    }

    /// What a lane's blocks need for so many bytes, however fast the link.
    fn through(&self, lane: Lane, bytes: f64) -> f64 {
        let blocks = lane.blocks().filter(|_| !self.library_kernels);
        blocks.map_or(0.0, |blocks| bytes / (f64::from(blocks) * BLOCK_RATE))
    }

    /// With as many blocks as NCCL likes.
    pub fn collective(&self, op: &Collective) -> f64 {
        self.collective_on(op, Lane::Compute)
    }

    pub fn collective_on(&self, op: &Collective, lane: Lane) -> f64 {
        let (Reach { local, nodes }, sent) = (self.reach(&op.group), sent_bytes(op) as f64);
        let (local, nodes, members) = (f64::from(local), f64::from(nodes), f64::from(op.group.size()));
        let [(near, near_hop), (far, far_hop)] = links(self.gpu);
        // A ring leaves a node once, and there is one for each member in it.
        let ring = if nodes == 1.0 {
            near
        } else if local == 1.0 {
            far
        } else {
            near.min(local * far)
        };
        let hops = match op.kind {
            // Up a tree and down again.
            CollectiveKind::AllReduce => 2.0 * ((local - 1.0) * near_hop + nodes.log2().ceil() * far_hop),
            CollectiveKind::AllGather | CollectiveKind::ReduceScatter => {
                (members - nodes) * near_hop + (nodes - 1.0) * far_hop
            }
            CollectiveKind::AllToAll | CollectiveKind::Dispatch | CollectiveKind::Combine => {
                let each = sent / (members - 1.0).max(1.0);
                let (inside, outside) = (each * (local - 1.0) / near, each * (members - local) / far);
                let moving = inside.max(outside).max(self.through(lane, sent));
                return self.gpu.collective_start() + moving + if nodes > 1.0 { far_hop } else { near_hop };
            }
        };
        self.gpu.collective_start() + hops + (sent / ring).max(self.through(lane, sent))
    }

    /// Whether each rank of a stage shares a node with its peer on another.
    pub fn stages_share_a_node(&self, a: u32, b: u32) -> bool {
        let (ranks, node) = (u64::from(self.mesh.stage_ranks()), u64::from(self.gpu.node_gpus));
        u64::from(a.min(b)) * ranks / node == (u64::from(a.max(b) + 1) * ranks - 1) / node
    }

    pub fn transfer(&self, from: u32, to: u32, bytes: u64) -> f64 {
        let (rate, hop) = links(self.gpu)[usize::from(!self.stages_share_a_node(from, to))];
        self.gpu.collective_start()
            + hop
            + (bytes as f64 / rate).max(self.through(Lane::Pipeline, bytes as f64))
    }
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
