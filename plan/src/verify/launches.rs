//! The CUDA table: each op has its launches, whose kernels exist and whose tensors lie inside the routine's bases.

use super::{Checked, Within, ensure, ranks, routine, shapes};
use crate::ops::op::{Collective, CollectiveKind, LongAttention, Scales, Scaling};
use crate::ops::rounds::{Rounds, collectives};
use crate::program::cuda::{Arg, Blocks, Launch, Lowering};
use crate::{Body, HeadScratch, Op, Routine};

const MAX_THREADS: u32 = 1024;
const MAX_BOX: u32 = 256;

pub fn check(body: &Body) -> Checked {
    let table = &body.cuda;
    if table.routines.is_empty() && table.kernels.is_empty() {
        return Ok(());
    }
    for kernel in &table.kernels {
        ensure!(
            (1..=MAX_THREADS).contains(&kernel.threads),
            "kernel {} has {} threads",
            kernel.entry,
            kernel.threads
        );
    }
    let (has, needs) = (table.routines.len(), body.routines.len());
    ensure!(has == needs, "it covers {has} routines of {needs}");
    for (routine, lowerings) in body.routines.iter().zip(&table.routines) {
        let (has, needs) = (lowerings.len(), routine.ops.len());
        ensure!(has == needs, "it covers {has} ops of the {needs} in routine {}", routine.name);
        for ((op, label), lowering) in routine.ops.iter().zip(&routine.labels).zip(lowerings) {
            check_lowering(body, routine, op, lowering)
                .within(format_args!("routine {}: {label}", routine.name))?;
        }
    }
    Ok(())
}

fn check_lowering(body: &Body, routine: &Routine, op: &Op, lowering: &Lowering) -> Checked {
    ensure!(!lowering.launches.is_empty() || !lowering.per_chunk.is_empty(), "nothing is launched");
    let rounds = op.rounds();
    let repeats = rounds.as_ref().is_some_and(|rounds| rounds.later.is_some());
    ensure!(!repeats || !lowering.per_chunk.is_empty(), "it lacks its later rounds");
    ensure!(
        lowering.per_chunk.is_empty() || repeats || matches!(op, Op::Head(_)),
        "only the head has chunks"
    );
    check_collectives(op, rounds, lowering)?;
    for launch in &lowering.launches {
        ensure!(!needs_chunk(launch), "a launch outside the chunks depends on one");
    }
    lowering
        .launches
        .iter()
        .chain(&lowering.per_chunk)
        .try_for_each(|launch| check_launch(body, routine, op, launch))
}

/// What is proved of the ops' collectives must hold for the launches.
fn check_collectives(op: &Op, rounds: Option<Rounds>, lowering: &Lowering) -> Checked {
    let (mut once, mut per_chunk) = (Vec::new(), Vec::new());
    if let Op::Collective(op) = op {
        once.extend(op.each_chunk());
    } else if let Op::Head(op) = op {
        let gather = |out| Collective::new(CollectiveKind::AllGather, op.ranks.into(), None, out);
        per_chunk.extend(HeadScratch::of(op).exchange.map(gather));
    } else if let Some(Rounds { first, later, .. }) = rounds {
        once.extend(collectives(&first).cloned());
        per_chunk.extend(later.iter().flat_map(|steps| collectives(steps)).cloned());
    }
    for (launches, due) in [(&lowering.launches, once), (&lowering.per_chunk, per_chunk)] {
        let launched = launches.iter().filter(|launch| matches!(launch, Launch::Collective(_)));
        ensure!(
            launched.cloned().eq(due.into_iter().map(Launch::Collective)),
            "its collectives are not those of the op"
        );
    }
    Ok(())
}

fn needs_chunk(launch: &Launch) -> bool {
    match launch {
        Launch::Kernel { blocks, args, .. } => {
            matches!(blocks, Blocks::PerChunkRows(_))
                || args.iter().any(|arg| matches!(arg, Arg::ChunkStart | Arg::ChunkRows))
        }
        Launch::Gemm { chunked, .. } => chunked.is_some(),
        Launch::Attention(_) | Launch::Zero(_) | Launch::Collective(_) => false,
    }
}

fn check_launch(body: &Body, routine: &Routine, of: &Op, launch: &Launch) -> Checked {
    let op = match launch {
        Launch::Attention(own) => return check_long(of, own, body.batch.seq),
        Launch::Gemm { matmul, lending, .. } => {
            lending.iter().try_for_each(|own| check_launch(body, routine, of, own))?;
            ensure!(
                lending.iter().all(|own| matches!(**own, Launch::Kernel { .. })),
                "only a kernel can stand for a GEMM"
            );
            let is_read = |own: &Scales| own.scalings[0] != Scaling::Runs32 || own.packed.is_some();
            ensure!(matmul.scales.iter().all(is_read), "the library reads only packed factors of runs of 32");
            Op::Matmul((**matmul).clone())
        }
        // It is one of its op's, and has an all-to-all's operands.
        Launch::Collective(op) if op.kind.is_routed() => {
            Op::Collective(Collective { kind: CollectiveKind::AllToAll, ..op.clone() })
        }
        Launch::Collective(op) => Op::Collective(op.clone()),
        Launch::Zero(out) => Op::Zero { out: *out },
        Launch::Kernel { kernel, blocks, args } => {
            ensure!((kernel.0 as usize) < body.cuda.kernels.len(), "kernel {} does not exist", kernel.0);
            ensure!(!matches!(blocks, Blocks::Fixed(0) | Blocks::PerChunkRows(0)), "a kernel has no blocks");
            return args.iter().try_for_each(|arg| check_argument(body, routine, arg));
        }
    };
    shapes::check(&op)?;
    op.operands()
        .into_iter()
        .try_for_each(|(name, _, tensor)| routine::base_of(routine, name, tensor).map(drop))
}

/// It must be what follows from its op, whose operands have passed.
fn check_long(op: &Op, own: &LongAttention, seq: u64) -> Checked {
    let room = op.operands().into_iter().find(|(name, ..)| *name == "long").map(|(.., room)| *room);
    let room = room
        .filter(|room| room.is_dense() && room.extent_bytes() >= own.bytes && LongAttention::suits(op, seq));
    ensure!(
        room.and_then(|room| LongAttention::of(op, room, seq)).as_ref() == Some(own),
        "the library's part is not that of the op"
    );
    Ok(())
}

fn check_argument(body: &Body, routine: &Routine, arg: &Arg) -> Checked {
    match arg {
        Arg::Pointer(None) | Arg::ChunkStart | Arg::ChunkRows | Arg::Residents => {}
        Arg::Index(span) => ranks::inside_stage(&body.mesh, *span)?,
        Arg::Pointer(Some(tensor)) => _ = routine::base_of(routine, "argument", tensor)?,
        Arg::TensorMap(map) => {
            routine::base_of(routine, "tensor map", &map.tensor)?;
            ensure!(
                map.tensor.cols.is_multiple_of(map.group_cols),
                "a tensor map's groups do not divide its columns"
            );
            let sides = [map.box_rows, map.box_cols];
            ensure!(sides.iter().all(|side| (1..=MAX_BOX).contains(side)), "a tensor map's box is {sides:?}");
        }
    }
    Ok(())
}
