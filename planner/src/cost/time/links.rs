//! A collective's or a transfer's time, by its size and the links that its group crosses. Each GPU has a network
//! adapter of its own, and the network is as fast between any two nodes.

use shardwright_plan::op::{Collective, CollectiveKind};
use shardwright_plan::{Group, Lane};

use super::Prices;
use crate::cost::op::sent_bytes;
use crate::target::nodes::{Reach, links, reach};

/// What one of NCCL's blocks moves in a second. It is assumed.
const BLOCK_RATE: f64 = 20e9;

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
            // All wait for the ranks whose neighbour is in another node.
            CollectiveKind::Shift { .. } => {
                let (rate, hop) = if nodes > 1.0 { (far, far_hop) } else { (near, near_hop) };
                return self.gpu.collective_start() + hop + (sent / rate).max(self.through(lane, sent));
            }
            CollectiveKind::AllToAll | CollectiveKind::Dispatch { .. } | CollectiveKind::Combine { .. } => {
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
