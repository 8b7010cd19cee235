//! Finds the first op whose result is not finite, by reading each op's operands before and after it runs.

use shardwright_plan::op::CollectiveKind;
use shardwright_plan::{Access, BaseRole, DType, Op, Tensor};

use super::Site;
use crate::device::backend::{Backend, DeviceError};

/// The search of one rank.
#[derive(Debug, Default)]
pub struct FaultSearch {
    /// How many ops ran before the fault.
    pub(crate) ops: u64,
    pub(crate) fault: Option<Fault>,
}

#[derive(Debug)]
pub(crate) struct Fault {
    /// The op only passed on what may have come from another rank.
    pub(crate) inherited: bool,
    pub(crate) description: String,
}

impl FaultSearch {
    pub(super) fn around<B: Backend>(
        &mut self,
        device: &mut B,
        site @ Site { body, call, index, .. }: Site,
        run: impl FnOnce(&mut B) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let routine = &body.routines[call.routine.0 as usize];
        let op = &routine.ops[index];
        let read = |device: &mut B, tensor: &Tensor| site.read(device, tensor);

        // A gather only moves values. Passing it over leaves a bad weight to the op that reads it.
        let gathers = matches!(op, Op::Collective(op) if op.kind == CollectiveKind::AllGather);
        let searching = self.fault.is_none() && !gathers && !matches!(op, Op::AdamW(_) | Op::Muon(_));
        // Between the tokens that a ferry brings lie rows that mean nothing. It would itself have been found for a bad token.
        let is_ferried = matches!(op, Op::Experts(op) if !op.dispatch.nodes.is_one());
        let mut operands = op.operands();
        operands.retain(|&(name, access, tensor)| {
            // What the experts keep for their backward pass is a buffer of several types.
            let is_opaque =
                access == Access::Scratch || name == "saved" || is_ferried && matches!(name, "x" | "dy");
            searching && !is_opaque && tensor.dtype != DType::I32 && tensor.elements() > 0
        });
        let before =
            operands.iter().map(|(.., tensor)| read(device, tensor)).collect::<Result<Vec<_>, _>>()?;
        run(device)?;

        let is_weight = |tensor: &Tensor| {
            let role = routine.bases[usize::from(tensor.base.0)].role;
            matches!(role, BaseRole::Weights | BaseRole::ComputeWeights | BaseRole::GatheredWeights)
        };
        for (&(name, access, tensor), old) in operands.iter().zip(&before) {
            if access == Access::Read {
                continue;
            }
            // An op may leave part of a result as it was, so only what it changed counts. A query with no key
            // has a log-sum of minus infinity.
            let new = read(device, tensor)?;
            let changed =
                values(tensor, &new).zip(values(tensor, old)).filter(|(a, b)| a.to_bits() != b.to_bits());
            let is_wrong =
                |value: &f32| !value.is_finite() && (name != "stats" || *value != f32::NEG_INFINITY);
            let Some(value) = changed.map(|(new, _)| new).find(is_wrong) else { continue };

            let mut inputs =
                operands.iter().zip(&before).filter(|((_, access, _), _)| *access == Access::Read);
            let spoiled = inputs.find(|((.., tensor), bytes)| values(tensor, bytes).any(|x| !x.is_finite()));
            let (cause, received) = match spoiled {
                Some(((name, _, tensor), _)) if is_weight(tensor) => {
                    (format!("; the parameter that it reads as `{name}` is not finite"), false)
                }
                Some(((name, ..), _)) => (format!("; its `{name}` was not finite already"), true),
                None => (String::new(), false),
            };
            let label = routine.labels.get(index).map_or("", String::as_str);
            let description =
                format!("{} ({label}) of {}, which wrote {value} to `{name}`{cause}", op.name(), call.unit);
            self.fault = Some(Fault { inherited: received || matches!(op, Op::Collective(_)), description });
            break;
        }
        self.ops += u64::from(self.fault.is_none());
        match op {
            // With this for a norm, a watched step changes no state, even if all goes well in it.
            Op::ClipScale { out, .. } => device.write(site.offset(out), &f32::NAN.to_le_bytes()),
            _ => Ok(()),
        }
    }
}

/// The elements of a float tensor, given its extent.
fn values<'a>(tensor: &Tensor, bytes: &'a [u8]) -> impl Iterator<Item = f32> + 'a {
    let size = tensor.dtype.bytes() as usize;
    let row = tensor.cols as usize * size;
    let rows = bytes.chunks((tensor.stride as usize * size).max(row));
    rows.flat_map(move |bytes| bytes[..row].chunks_exact(size)).map(move |element| {
        // BF16 is the upper half of FP32.
        let mut word = [0; 4];
        word[4 - size..].copy_from_slice(element);
        f32::from_le_bytes(word)
    })
}
