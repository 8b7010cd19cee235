//! An estimate of the device memory outside the arena. NCCL's part follows from how it connects H100s, and has not been
//! measured. It goes by the model and the layout, since a search needs it before there is a plan.

use std::collections::BTreeMap;

use shardwright_plan::{Channel, Group, Lane, Layout, Mesh, Span};
use shardwright_spec::Mixture;
use shardwright_spec::Spec;
use shardwright_spec::layer::{Node, Value};

use crate::ir::Axis;
use crate::ir::factors::{self, Role};
use crate::layout::heads::blocks;
use crate::target::nodes::{Reach, expert_nodes, reach};

/// The CUDA context, the libraries' code, and graphs.
const BASE_BYTES: u64 = 1280 << 20;
/// Both directions between two ranks, for one of NCCL's blocks.
const CONNECTION_BYTES: u64 = 12 << 20;
/// For each member in a node, where NVSwitch does the sums.
const SWITCH_BYTES: u64 = 32 << 20;
/// The blocks that NCCL takes when it is not bounded: for a ring, and for each peer of an all-to-all in a node and across nodes.
const RING_BLOCKS: u32 = 24;
const PEER_BLOCKS: [u32; 2] = [32, 4];

/// What one communicator holds, in a job of `ranks`.
pub fn communicator_bytes((group, lane): &Channel, all_to_all: bool, ranks: u64, node_gpus: u32) -> u64 {
    let Reach { local, nodes } = reach(group, ranks, node_gpus);
    let blocks = |free: u32| u64::from(lane.blocks().map_or(free, |bound| bound.min(free)));
    if group.size() == 1 {
        return 0;
    } else if *lane == Lane::Pipeline {
        return 2 * blocks(PEER_BLOCKS[0]) * CONNECTION_BYTES;
    }
    // Across nodes there are trees besides the rings. Peers in other nodes share their buffers.
    let rings = blocks(RING_BLOCKS) * u64::from(nodes.min(2));
    let peers = u64::from(all_to_all) * u64::from(local - 1) * blocks(PEER_BLOCKS[usize::from(nodes > 1)]);
    (rings + peers) * CONNECTION_BYTES + if local > 2 { u64::from(local) * SWITCH_BYTES } else { 0 }
}

/// Those that the busiest stage may have, each with whether it has an all-to-all.
fn channels(
    Spec { model, train, .. }: &Spec,
    layout: &Layout,
    mesh: Mesh,
    shards: bool,
    nodes: impl Fn(Span, &Mixture) -> Span,
) -> BTreeMap<Channel, bool> {
    use Lane::*;
    let mut all = BTreeMap::new();
    let mut add = |spans: &[Span], lanes: &[Lane], all_to_all: bool| {
        lanes
            .iter()
            .for_each(|&lane| *all.entry((Group::of(spans.to_vec()), lane)).or_default() |= all_to_all);
    };
    let (stage, experts) = (mesh.stage_ranks(), layout.ep * layout.etp);
    let holders = |split: u32| Span::new(split, stage / split);
    add(&[mesh.world()], &[Compute], false);
    let turns: &[_] = if layout.overlap { &[Compute, Side] } else { &[Compute] };
    add(&[mesh.tensor()], &[Compute, Side, Communication], false);
    for split in [1, mesh.tp, experts] {
        let whole = holders(split);
        let (copies, pieces) = whole.factor(if shards { (whole.size / layout.replicas).max(1) } else { 1 });
        [copies, pieces].into_iter().for_each(|span| add(&[span], &[Communication], false));
    }
    if train.muon.is_some() {
        for all in [vec![holders(1)], vec![Span::new(1, layout.etp), holders(experts)]] {
            crate::layout::owners::split(all).iter().for_each(|group| add(&group.0, &[Compute], false));
        }
    }
    for block in blocks(model) {
        if let Some(moe) = block.mixture() {
            let through = nodes(Span::new(1, experts), moe);
            add(&[Span::new(1, experts / through.size)], turns, true);
            add(&[through], &[Compute, Side, if layout.overlap { Ferry } else { Side }], true);
        }
        let looks_back = |value: &Value| match &value.node {
            Node::Attention { scores, .. } | Node::LatentAttention { scores, .. } => {
                scores.window.or(scores.chunk).is_some()
            }
            node => matches!(node, Node::Convolve { .. } | Node::Delta { .. }),
        };
        if mesh.cp > 1 && block.layer().values.iter().any(looks_back) {
            add(&[mesh.context()], &[Compute, Side], false);
        }
        let mut by_heads = Vec::new();
        for factor in factors::of(model, Some(block), mesh) {
            by_heads.extend(matches!(factor.role, Role::Context(_)).then_some(factor.ranks));
            match factor.role {
                Role::Folded => add(&[factor.ranks], &[Compute, Side], false),
                Role::Context(Axis::KvHeads) => add(&[factor.ranks], &[Compute, Side], true),
                Role::Context(_) => add(&[factor.ranks], turns, false),
                Role::Tensor(Axis::KvHeads) => {}
                // They hold copies of one key head's weights.
                Role::Tensor(_) => {
                    let others = if shards { Span::ONE } else { holders(mesh.tp) };
                    add(&[factor.ranks, others], &[Communication], false);
                }
            }
        }
        add(&by_heads, &[Compute, Side], true);
    }
    if mesh.pp > 1 {
        add(&[mesh.pipeline()], &[Pipeline], false);
    }
    // The embedding is on the first stage and the last.
    if mesh.pp > 1 && (model.lm_head.tied || model.mtp.is_some()) {
        let others = if shards { Span::ONE } else { holders(mesh.tp) };
        add(&[Span::new(stage * (mesh.pp - 1), 2), others], &[Communication], false);
    }
    all
}

/// ZeRO never lowers it, as the search's bounds assume.
pub fn reserve_bytes(spec: &Spec, layout: &Layout) -> u64 {
    let mesh = Mesh { tp: layout.tp, cp: layout.cp, dp: layout.dp, pp: layout.pp };
    if mesh.ranks() == 1 {
        return BASE_BYTES;
    }
    let gpu = crate::target::gpu::of(layout).ok();
    let node_gpus = gpu.as_ref().map_or(1, |gpu| gpu.node_gpus);
    let nodes = |ranks, moe: &Mixture| {
        gpu.as_ref().map_or(Span::ONE, |gpu| expert_nodes(gpu, mesh, ranks, layout.etp, moe))
    };
    let total = |shards| {
        let channels = channels(spec, layout, mesh, shards, nodes).into_iter();
        channels
            .map(|(channel, all_to_all)| communicator_bytes(&channel, all_to_all, mesh.ranks(), node_gpus))
            .sum::<u64>()
    };
    BASE_BYTES + total(false).max(if layout.zero > 0 { total(true) } else { 0 })
}
