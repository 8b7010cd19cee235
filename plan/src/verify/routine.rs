//! A routine by itself: operands lie inside their bases, alias only as allowed, and are written only when due.

use super::shapes::{self, MAX_BYTES};
use super::{Checked, VIEW_ALIGNMENT, Within, ensure, ranks};
use crate::base::footprint::Footprint;
use crate::ops::op::CollectiveKind::{AllGather, AllReduce, ReduceScatter};
use crate::{ALIGNMENT, Access, Base, BaseRole, Mesh, Op, Phase, Routine, Tensor};

pub fn check(mesh: &Mesh, routine: &Routine) -> Checked {
    let (ops, labels) = (routine.ops.len(), routine.labels.len());
    ensure!(ops == labels, "it has {ops} ops and {labels} labels");
    ensure!(routine.bases.len() <= u16::MAX.into(), "it has too many bases");
    ensure!(routine.bases.iter().all(|base| base.bytes <= MAX_BYTES), "a base is too large");
    for (op, label) in routine.ops.iter().zip(&routine.labels) {
        check_op(mesh, routine, op).within(format_args!("{label} ({})", op.name()))?;
    }
    Ok(())
}

/// The base that holds all of a tensor.
pub fn base_of<'a>(routine: &'a Routine, name: &str, tensor: &Tensor) -> Checked<&'a Base> {
    shapes::well_formed(name, tensor)?;
    let base = routine.bases.get(usize::from(tensor.base.0));
    let base = base.ok_or_else(|| format!("`{name}` is in base {}, which does not exist", tensor.base.0))?;
    let end = tensor.offset + tensor.extent_bytes();
    ensure!(end <= base.bytes, "`{name}` ends at byte {end} of a base of {}", base.bytes);
    Ok(base)
}

fn check_op(mesh: &Mesh, routine: &Routine, op: &Op) -> Checked {
    shapes::check(op)?;
    ranks::spans(op).into_iter().try_for_each(|span| ranks::inside_stage(mesh, span))?;
    if let Op::Collective(op) = op {
        ranks::across_stages(mesh, &op.group)?;
        let in_pass = matches!(routine.phase, Phase::Forward | Phase::InputGradient | Phase::WeightGradient);
        ensure!(op.chunks == 1 || in_pass, "it has chunks in the {} phase", routine.phase);
    }
    let operands = op.operands();
    for (index, &(name, access, tensor)) in operands.iter().enumerate() {
        let role = base_of(routine, name, tensor)?.role;
        let alignment = if access == Access::Scratch { ALIGNMENT } else { VIEW_ALIGNMENT };
        let pitch = if tensor.is_dense() { 0 } else { tensor.stride * tensor.dtype.bytes() };
        ensure!(
            tensor.offset.is_multiple_of(alignment) && pitch.is_multiple_of(VIEW_ALIGNMENT),
            "`{name}` is not aligned to {alignment} bytes"
        );
        let verb = if access == Access::Read { "read" } else { "written" };
        ensure!(
            is_due(op, name, access, role, routine.phase),
            "`{name}`: {role} cannot be {verb} so in the {} phase",
            routine.phase
        );

        for &(other, other_access, other_tensor) in &operands[..index] {
            let overlap = tensor.base == other_tensor.base
                && Footprint::of(0, tensor).overlaps(&Footprint::of(0, other_tensor));
            let in_place = tensor == other_tensor
                && op.may_alias().iter().any(|&pair| pair == (name, other) || pair == (other, name));
            let both_read = access == Access::Read && other_access == Access::Read;
            ensure!(!overlap || both_read || in_place, "`{name}` overlaps `{other}`");
        }
    }
    Ok(())
}

fn is_due(op: &Op, field: &str, access: Access, role: BaseRole, phase: Phase) -> bool {
    let read = access == Access::Read;
    let backward = matches!(phase, Phase::InputGradient | Phase::WeightGradient);
    let optimizer = phase == Phase::Update && matches!(op, Op::AdamW(_) | Op::Muon(_));
    // Moves between ranks have routines of their own, but `Update` may hold them too.
    let moves = matches!(phase, Phase::Exchange | Phase::Update);
    let exchange = |kind| moves && matches!(op, Op::Collective(op) if op.kind == kind);
    let adds = access == Access::Update && !matches!(op, Op::Collective(_));
    match role {
        BaseRole::Weights | BaseRole::ComputeWeights => read || optimizer || exchange(AllGather),
        BaseRole::GatheredWeights => {
            read || exchange(AllGather) || (moves && matches!(op, Op::Dequantize { .. }))
        }
        BaseRole::LocalGradients => match phase {
            Phase::Prepare | Phase::Forward | Phase::Update => false,
            Phase::InputGradient | Phase::WeightGradient => adds,
            Phase::Exchange => read || matches!(op, Op::Zero { .. }) || exchange(ReduceScatter),
        },
        BaseRole::FirstMoments | BaseRole::SecondMoments => optimizer,
        BaseRole::Gradients => match phase {
            Phase::Prepare => matches!(op, Op::Zero { .. }),
            Phase::Forward => false,
            Phase::InputGradient | Phase::WeightGradient => adds,
            Phase::Exchange => matches!(op, Op::Add { .. }) || exchange(ReduceScatter) || exchange(AllReduce),
            Phase::Update => read || exchange(AllReduce),
        },
        BaseRole::Input => read && (backward || phase == Phase::Forward),
        BaseRole::Output => phase == Phase::Forward,
        BaseRole::OutputGradient => read && backward,
        BaseRole::InputGradient => phase == Phase::InputGradient,
        BaseRole::Saved => backward || phase == Phase::Forward,
        BaseRole::Deferred => backward,
        BaseRole::Scratch => true,
        BaseRole::Cache => matches!(op, Op::Decode(_)),
        BaseRole::Batch => {
            read || matches!(field, "logprobs" | "losses" | "correct" | "drawn")
                || crate::ops::operands::EXTRAS.contains(&field)
        }
        BaseRole::Constants => read,
        BaseRole::Quantized => read || phase == Phase::Prepare,
        BaseRole::Scales => read || (adds && matches!(op, Op::Fp8(_) | Op::Experts(_) | Op::Head(_))),
        BaseRole::Statistics => read || (phase == Phase::Forward && matches!(op, Op::ColumnSum { .. })),
        BaseRole::Control => phase == Phase::Update && (read || !optimizer),
    }
}
