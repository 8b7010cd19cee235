//! Gives each value and each kind of state its type, and makes an op of every cast.

use shardwright_plan::op::{Collective, Frame, Routing};
use shardwright_plan::{Access, BaseRole, DType, Layout, Op, Precision};

use crate::ir::{Axis, Graph, Home, Purpose, ValueId};
use crate::model::units::Slot;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub compute: DType,
    pub state: DType,
}

impl Policy {
    pub fn of(layout: &Layout) -> Self {
        let dtype = |precision| match precision {
            Precision::Fp32 => DType::F32,
            Precision::Bf16 => DType::Bf16,
        };
        Policy { compute: dtype(layout.precision), state: dtype(layout.state) }
    }

    /// The tensors that a parameter keeps, and their types.
    pub fn state(&self, slot: &Slot) -> Vec<(BaseRole, DType)> {
        if !slot.trainable {
            return vec![(BaseRole::Weights, if slot.always_fp32 { DType::F32 } else { self.compute })];
        }
        let moments = if slot.short_moments { DType::I32 } else { self.state };
        let mut state = vec![
            (BaseRole::Weights, self.state),
            (BaseRole::Gradients, self.gradient(slot)),
            (BaseRole::FirstMoments, moments),
        ];
        state.extend((!slot.muon).then_some((BaseRole::SecondMoments, moments)));
        if self.operand_role(slot) == BaseRole::ComputeWeights {
            state.push((BaseRole::ComputeWeights, self.compute));
        }
        state
    }

    /// Which of a parameter's tensors the forward and backward ops read.
    pub fn operand_role(&self, slot: &Slot) -> BaseRole {
        if slot.trainable && self.state != self.compute {
            BaseRole::ComputeWeights
        } else {
            BaseRole::Weights
        }
    }

    /// The head adds once for each chunk, and a BF16 sum of that many terms would stall.
    fn gradient(&self, slot: &Slot) -> DType {
        if slot.in_head { DType::F32 } else { self.state }
    }
}

/// `router` is the type of a router's logits. All else that it computes is FP32.
pub fn assign(graph: &mut Graph, policy: Policy, router: DType) {
    for id in graph.values().collect::<Vec<_>>() {
        let is_wide = [Axis::Load, Axis::Choices, Axis::Sum, Axis::Partials]
            .into_iter()
            .any(|axis| graph.shape(id).has(axis));
        let dtype = match &graph.value(id).home {
            _ if is_wide => DType::F32,
            Home::Temporary | Home::Boundary(..) | Home::Weight(_) => policy.compute,
            Home::Column(column, _) => column.dtype(),
            Home::DropoutKey => DType::I32,
            Home::RopeTable(_)
            | Home::Statistics(_)
            | Home::StepLoad(_)
            | Home::Replay(_)
            | Home::Amax { .. } => DType::F32,
            Home::Gradient(slots) => policy.gradient(&graph.slots[slots[0]]),
        };
        graph.value_mut(id).dtype = Some(dtype);
    }
    for id in graph.ops() {
        if let Op::Routing(Routing::Route { logits, .. }) = *graph.peek(id) {
            let unbiased = graph.writers(logits).into_iter().find_map(|id| match graph.op(id) {
                Op::Map(op) => Some(op.inputs[0].x),
                _ => None,
            });
            [logits]
                .into_iter()
                .chain(unbiased)
                .for_each(|value| graph.value_mut(value).dtype = Some(router));
        }
        if let Op::Delta(op) = graph.peek(id) {
            widen_decay(graph, op.decay);
        }
        for (field, access, &value) in graph.op(id).operands() {
            if access == Access::Read {
                continue;
            }
            match field {
                "stats" | "scratch" | "saved" => graph.value_mut(value).dtype = Some(DType::F32),
                // Attention sums this result in FP32, and its readers expect the compute type.
                "dq" if policy.compute != DType::F32 => {
                    let wide = graph.like(value, format!("{}_f32", graph.value(value).name));
                    graph.value_mut(wide).dtype = Some(DType::F32);
                    graph.substitute(id, value, wide);
                    if !graph.readers(value).is_empty() {
                        let cast = graph.add(
                            format!("{}.dq", graph.step(id).label),
                            Purpose::Backward,
                            Op::Copy { x: wide, out: value },
                        );
                        graph.step_mut(cast).rank = graph.step(id).rank;
                    }
                }
                _ => {}
            }
        }
    }
    graph.sweep();
}

/// Decays add up over many tokens, so they stay FP32 from their formula on, and through any moves between ranks.
fn widen_decay(graph: &mut Graph, decay: ValueId) -> Option<()> {
    let (mut chain, mut moves) = (vec![decay], Vec::new());
    loop {
        let &writer = graph.writers(*chain.last()?).first()?;
        match graph.op(writer) {
            Op::Collective(Collective { x: Some(x), .. })
            | Op::Shuffle { x, .. }
            | Op::Piece { x, .. }
            | Op::Frame(Frame { parts: [_, Some(x), _], .. }) => chain.push(x),
            Op::Map(_) => break,
            _ => return None,
        }
        moves.push(writer);
    }
    let takes_any_type = |id| moves.contains(&id) || matches!(graph.op(id), Op::Delta(_) | Op::Map(_));
    chain.iter().flat_map(|&value| graph.readers(value)).all(takes_any_type).then_some(())?;
    chain.into_iter().for_each(|value| graph.value_mut(value).dtype = Some(DType::F32));
    Some(())
}
