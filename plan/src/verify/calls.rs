//! The programs: each call binds its routine's bases to fitting memory, and each index that an op follows comes from
//! the batch column that keeps it in range.

use std::collections::{BTreeMap, BTreeSet};

use super::stage::{check_binding, check_buffers, disjoint, region_of};
use super::{Checked, Within, ensure};
use crate::ops::op::Routing;
use crate::{
    BaseRole, Body, Call, Category, Column, ColumnPlace, Constant, Counting, Listing, Op, Phase, Program,
    Routine, Share, Span, Stage, Tensor,
};

/// Where a base may lie.
pub fn categories(role: BaseRole) -> &'static [Category] {
    match role {
        BaseRole::Weights => &[Category::Weights],
        BaseRole::ComputeWeights => &[Category::ComputeWeights],
        BaseRole::Gradients => &[Category::Gradients],
        BaseRole::FirstMoments | BaseRole::SecondMoments => &[Category::Moments],
        BaseRole::GatheredWeights | BaseRole::LocalGradients => &[Category::Gathered],
        BaseRole::Saved | BaseRole::Cache => &[Category::Activations],
        BaseRole::Input | BaseRole::Output => &[Category::Activations, Category::Scratch],
        BaseRole::InputGradient | BaseRole::OutputGradient | BaseRole::Deferred | BaseRole::Scratch => {
            &[Category::Scratch, Category::Activations]
        }
        BaseRole::Batch => &[Category::Batch],
        BaseRole::Constants => &[Category::Constants],
        BaseRole::Quantized => &[Category::Quantized],
        BaseRole::Scales => &[Category::Scales],
        BaseRole::Statistics => &[Category::Statistics],
        BaseRole::Control => &[Category::Control],
    }
}

/// Of a call that has passed `check`.
pub fn routine<'a>(body: &'a Body, call: &Call) -> &'a Routine {
    &body.routines[call.routine.0 as usize]
}

/// In the first slot, for a call that has passed `check`.
pub fn address(call: &Call, tensor: &Tensor) -> u64 {
    call.bindings[usize::from(tensor.base.0)].offset + tensor.offset
}

/// Every op of a program, with its call.
pub fn ops<'a>(
    body: &'a Body,
    stage: &'a Stage,
    program: Program,
    chunk: u32,
) -> impl Iterator<Item = (&'a Call, &'a Op)> {
    stage
        .calls(program, chunk)
        .iter()
        .flat_map(|call| routine(body, call).ops.iter().map(move |op| (call, op)))
}

/// What the host fills, by its first byte.
struct Tables<'a> {
    columns: BTreeMap<u64, &'a ColumnPlace>,
    /// With their rows and columns.
    ropes: BTreeSet<(u64, u64, u64)>,
    dropout_keys: BTreeSet<u64>,
}

impl<'a> Tables<'a> {
    fn of(stage: &'a Stage) -> Self {
        let rope = |table @ Constant::RopeTable { offset, frequencies, .. }: &Constant| {
            (*offset, table.rows(), 2 * frequencies.len() as u64)
        };
        Tables {
            columns: stage.columns.iter().map(|place| (place.at.offset, place)).collect(),
            ropes: stage.constants.iter().map(rope).collect(),
            dropout_keys: stage.dropout_keys.iter().map(|key| key.offset).collect(),
        }
    }
}

pub fn check(body: &Body, index: u32, stage: &Stage) -> Checked {
    let (chunks, split) = (body.schedule.chunks, body.schedule.delay(index) > 0);
    let (mut seen, tables) = (BTreeSet::new(), Tables::of(stage));
    for key in &stage.dropout_keys {
        region_of(stage, key.offset, 4, &[Category::Statistics]).within("a key of dropout")?;
    }
    for Listing { program, chunk, calls } in &stage.programs {
        ensure!(seen.insert((program, chunk)), "program {program} appears twice");
        let runs = match program {
            Program::Prepare | Program::Reduce | Program::Update => *chunk == 0,
            Program::Forward | Program::Score => *chunk < chunks,
            Program::Decode => false,
            Program::Backward | Program::LastBackward => *chunk < chunks && !split,
            Program::InputGradient | Program::WeightGradient | Program::LastWeightGradient => {
                *chunk < chunks && split
            }
        };
        ensure!(runs || calls.is_empty(), "the schedule never runs program {program} of chunk {chunk}");
        for call in calls {
            check_call(body, stage, &tables, *program, call)
                .within(format_args!("program {program}: {}", call.unit))?;
        }
    }
    let backward = if split { Program::InputGradient } else { Program::Backward };
    for (chunk, program) in (0..chunks).flat_map(|chunk| Program::ALL.map(|program| (chunk, program))) {
        let depth = |(_, op): (_, &Op)| if let Op::Head(head) = op { Some(head.depth) } else { None };
        let depths: Vec<_> = ops(body, stage, program, chunk).filter_map(depth).collect();
        let heads = depths.len();
        let last = (index + 1, chunk + 1) == (body.mesh.pp, chunks);
        let due = body.task.heads()
            * usize::from(
                last && [Program::Score, backward, stage.closing(backward, chunk)].contains(&program),
            );
        ensure!(heads == due, "program {program} runs the head {heads} times, not {due}");
        ensure!(BTreeSet::from_iter(depths).len() == due, "program {program} runs one head twice");
    }
    Ok(())
}

fn check_call(body: &Body, stage: &Stage, tables: &Tables, program: Program, call: &Call) -> Checked {
    let routine = body.routines.get(call.routine.0 as usize);
    let routine = routine.ok_or_else(|| format!("routine {} does not exist", call.routine.0))?;
    let phases: &[Phase] = match program {
        Program::Prepare => &[Phase::Prepare],
        Program::Forward | Program::Score | Program::Decode => &[Phase::Forward, Phase::Exchange],
        Program::Backward | Program::LastBackward | Program::InputGradient => {
            &[Phase::Forward, Phase::InputGradient, Phase::WeightGradient, Phase::Exchange]
        }
        Program::WeightGradient | Program::LastWeightGradient => &[Phase::WeightGradient, Phase::Exchange],
        Program::Reduce => &[Phase::Exchange],
        Program::Update => &[Phase::Update, Phase::Exchange],
    };
    ensure!(phases.contains(&routine.phase), "{} is of the {} phase", routine.name, routine.phase);
    let (has, needs) = (call.bindings.len(), routine.bases.len());
    ensure!(has == needs, "{} has {needs} bases, and the call binds {has}", routine.name);

    let mut taken = Vec::new();
    for (base, &binding) in routine.bases.iter().zip(&call.bindings) {
        let range = check_binding(body, stage, binding, base.bytes, categories(base.role))
            .within(format_args!("base {}", base.role))?;
        let is_bucket = matches!(
            base.role,
            BaseRole::Weights
                | BaseRole::ComputeWeights
                | BaseRole::Gradients
                | BaseRole::GatheredWeights
                | BaseRole::LocalGradients
                | BaseRole::FirstMoments
                | BaseRole::SecondMoments
        );
        let takes_pieces = is_bucket && matches!(routine.phase, Phase::Exchange | Phase::Update);
        ensure!(binding.piece.is_none() || takes_pieces, "base {} cannot be a piece here", base.role);
        taken.push((range, base.role));
    }
    // So that operands in different bases never alias.
    disjoint(taken).and_then(|()| check_buffers(stage, routine, call))?;
    for (op, label) in routine.ops.iter().zip(&routine.labels) {
        check_indices(body, tables, call, op).within(label)?;
    }
    Ok(())
}

fn check_indices(body: &Body, tables: &Tables, call: &Call, op: &Op) -> Checked {
    use Column::*;
    let batch = &body.batch;
    let column = |tensor: &Tensor, allowed: &[Column]| {
        let place = tables.columns.get(&address(call, tensor));
        match place {
            Some(place)
                if allowed.contains(&place.column) && tensor.rows == place.share.count(batch.tokens()) =>
            {
                Ok(place)
            }
            _ => Err(format!("an operand is not the whole of column {}", allowed[0])),
        }
    };
    let shared = |tensor: &Tensor, due: Column, share: Share| {
        ensure!(column(tensor, &[due])?.share == share, "column {due} is that of other places");
        Ok(())
    };
    // An op that sees only `reach` places, its own included, may have a rank's own with a halo in place of all.
    let near = |positions: &Tensor, remaining: Option<&Tensor>, reach: Option<u64>| {
        let own @ Share { depth, counting, halo, .. } = column(positions, &[Position])?.share;
        ensure!(!matches!(counting, Counting::Beyond(_)), "`positions` are those of a RoPE table");
        let has_halo =
            reach.is_some_and(|reach| halo >= counting.longest().unwrap_or(u64::MAX).min(reach).max(2) - 1);
        let share = if has_halo { own } else { Share { depth, counting, ..Share::ALL } };
        shared(positions, Position, share)?;
        remaining.map_or(Ok(()), |remaining| shared(remaining, Remaining, share))
    };
    let whole = |positions, remaining| near(positions, remaining, None);
    let lookup = |ranks: Span, ids, table: &Tensor| {
        let place = column(ids, &[Token, Position])?;
        ensure!(place.share.counting.is_plain(), "`ids` do not count within documents");
        let (bound, order) =
            if place.column == Token { (batch.vocab, TokenOrder) } else { (batch.seq, PositionOrder) };
        let rows = table.rows.saturating_mul(ranks.size.into());
        ensure!(rows >= bound, "`table` has {rows} rows, and the ids run to {bound}");
        Ok((order, place.share))
    };
    let rope = |positions, table: &Tensor| {
        let is_doubled = matches!(column(positions, &[Position])?.share.counting, Counting::Beyond(_));
        let rows = batch.seq << u32::from(is_doubled);
        let is_constant = tables.ropes.contains(&(address(call, table), table.rows, table.cols));
        ensure!(is_constant && table.rows >= rows, "`table` is not a RoPE table of {rows} positions");
        Ok(())
    };
    if let Some(mask) = op.mask() {
        column(&mask.noise, &[Noise])?;
        ensure!(tables.dropout_keys.contains(&address(call, &mask.key)), "`key` is not a key of dropout");
    }
    match op {
        Op::Embed { ranks, ids, table, .. } => lookup(*ranks, ids, table).map(drop),
        Op::EmbedGrad { ranks, ids, order, table, .. } => {
            let (due, share) = lookup(*ranks, ids, table)?;
            shared(order, due, share)
        }
        Op::Rope(op) => rope(&op.positions, &op.table),
        Op::RopeGrad(op) => rope(&op.positions, &op.table),
        Op::Attention(op) => near(&op.positions, None, Some(op.shape.window.unwrap_or(u64::MAX))),
        Op::Fp8(crate::ops::op::Fp8::Attention(op)) => whole(&op.positions, None),
        Op::AttentionGrad(op) => {
            near(&op.positions, Some(&op.remaining), Some(op.shape.window.unwrap_or(u64::MAX)))
        }
        Op::Convolve(op) => near(&op.positions, None, Some(op.weight.cols)),
        Op::Delta(op) => match column(&op.positions, &[Position])?.share {
            own if own.margin == op.key_dim && own.counting.is_plain() => {
                shared(&op.remaining, Remaining, own)
            }
            _ => whole(&op.positions, Some(&op.remaining)),
        },
        Op::Head(op) => {
            ensure!(
                op.vocab == batch.vocab || op.rule.is_value(),
                "`vocab` is {}, and the targets run to {}",
                op.vocab,
                batch.vocab
            );
            let weights = op.gradients.as_ref().map(|gradients| (&gradients.weights, TargetWeight));
            let inputs = [(&op.rows, TargetPlace), (&op.targets, Target)].into_iter().chain(weights);
            let results = [(&op.logprobs, LogProb), (&op.losses, Loss), (&op.correct, Correct)];
            let share = column(&op.rows, &[TargetPlace])?.share;
            ensure!(
                [share.folded, share.parts, body.mesh.data()].iter().all(|span| !op.ranks.meets(*span)),
                "its ranks have different targets"
            );
            let rule = if op.depth == 0 { body.task.rule } else { crate::ops::task::Rule::CrossEntropy };
            ensure!(
                op.rule == rule && op.depth == share.depth,
                "its rule or its depth is not that of its columns"
            );
            let extras = op.extras.iter().flatten().zip(rule.columns().iter().copied());
            inputs.chain(results).chain(extras).try_for_each(|(tensor, due)| shared(tensor, due, share))
        }
        Op::Decode(_) => Err("it is an op of generation".into()),
        Op::LatentHeads(op) => rope(&op.positions, &op.table),
        Op::Routing(Routing::DocumentLoad { positions, remaining, .. }) => whole(positions, Some(remaining)),
        Op::Routing(_)
        | Op::Fp8(_)
        | Op::Scale { .. }
        | Op::Dropout { .. }
        | Op::Columns { .. }
        | Op::Experts(_)
        | Op::Piece { .. }
        | Op::Splice(_)
        | Op::Frame(_)
        | Op::Relay(_)
        | Op::Ferry(_)
        | Op::Zero { .. }
        | Op::Copy { .. }
        | Op::Add { .. }
        | Op::ColumnSum { .. }
        | Op::Matmul(_)
        | Op::Norm(_)
        | Op::NormGrad(_)
        | Op::Map(_)
        | Op::GatedMatmul { .. }
        | Op::GatedMatmulGrad { .. }
        | Op::Dequantize { .. }
        | Op::SumSquares { .. }
        | Op::ClipScale { .. }
        | Op::Collective(_)
        | Op::Shuffle { .. }
        | Op::Muon(_)
        | Op::AdamW(_) => Ok(()),
    }
}
