//! Decides when each FP8 operand is made. Those of one value that are due at the same time come from one pass over it.

use std::collections::BTreeMap;

use shardwright_plan::op::{Cast, Fp8, InnerCasts, Quantized, Scaling, Source};
use shardwright_plan::{DType, Op};
use shardwright_spec::{self as spec, Fp8Format, Recipe};

use super::gather::Gathered;
use super::{TensorRole, producers};
use crate::ir::{Axis, Graph, Home, OpId, Purpose, Shape, Value, ValueId};
use crate::passes::storage::{fp8_shards, weights_stay};
use crate::{Context, Error};

/// An operand of one of a module's GEMMs.
#[derive(Clone, Copy)]
pub struct Use {
    pub gemm: OpId,
    pub slot: usize,
    pub fp8: spec::Fp8,
    pub part: TensorRole,
}

impl Use {
    /// With whether scales are powers of two.
    pub fn scaling(self) -> (Scaling, bool) {
        match self.fp8.recipe {
            Recipe::Tensorwise | Recipe::Delayed { .. } => (Scaling::Tensor, false),
            Recipe::Blockwise { power_of_two } if self.part == TensorRole::Weight => {
                (Scaling::Tiles, power_of_two)
            }
            Recipe::Blockwise { power_of_two } => (Scaling::Runs128, power_of_two),
            Recipe::Mxfp8 => (Scaling::Runs32, true),
        }
    }

    fn dtype(self) -> DType {
        let wide = self.part == TensorRole::Gradient && self.fp8.gradients == Fp8Format::E5m2;
        if wide { DType::E5m2 } else { DType::E4m3 }
    }

    pub fn is_delayed(self) -> bool {
        matches!(self.fp8.recipe, Recipe::Delayed { .. })
    }
}

/// Uses that agree in this share a cast: the value, the time, the recipe, and under delayed scaling the module's slot.
type Sharing = (ValueId, Purpose, spec::Fp8, Option<usize>);

pub struct Casts<'a> {
    pub graph: &'a mut Graph,
    /// The GEMMs that become FP8.
    gemms: Vec<OpId>,
    weights_stay: bool,
    context: &'a Context<'a>,
    pub gathered: BTreeMap<ValueId, Gathered>,
    made: Vec<(Sharing, OpId)>,
    /// Under current scaling a value is measured once, whenever it is cast.
    amaxes: BTreeMap<ValueId, ValueId>,
    pub delayed: Vec<(usize, TensorRole)>,
}

impl<'a> Casts<'a> {
    pub fn new(context: &'a Context, graph: &'a mut Graph, gemms: Vec<OpId>) -> Self {
        let (made, amaxes, delayed, gathered) = Default::default();
        Casts { graph, gemms, weights_stay: weights_stay(context), context, gathered, made, amaxes, delayed }
    }

    /// Forward GEMMs must come first.
    pub fn operand(&mut self, by: Use, x: ValueId, transpose: bool) -> Result<Quantized<ValueId>, Error> {
        let (scaling, power_of_two) = by.scaling();
        let (beside, purpose) = self.when(by, x);
        let shards =
            fp8_shards(self.context, &self.graph.slots[by.slot]).filter(|_| by.part == TensorRole::Weight);
        if let (Some(shards), false) = (shards, transpose) {
            return self.gather(by, x, shards, purpose);
        }
        let kept = by.part == TensorRole::Weight && purpose != Purpose::Recompute;
        // Keeping both orientations of every weight would take as much memory again as its BF16 copy.
        let widest = self.is_widest(by, x);
        if transpose && (shards.is_some() || widest || (kept && scaling != Scaling::Runs32)) {
            let (x, out) = (self.operand(by, x, false)?, self.result(by, x, true)?);
            self.add(beside, Purpose::Recompute, Fp8::Transpose { scaling, x, out });
            return Ok(out);
        }

        let sharing = (x, purpose, by.fp8, by.is_delayed().then_some(by.slot));
        let known = self.made.iter().find(|(other, _)| *other == sharing).map(|&(_, id)| id);
        let mut cast = match known.map(|id| self.graph.op(id)) {
            Some(Op::Fp8(Fp8::Quantize { cast, .. })) => cast,
            _ => {
                let (amax, seen) = self.amax(by, x, beside, purpose);
                Cast { scaling, power_of_two, amax, seen, plain: None, transposed: None }
            }
        };
        let side = if transpose { &mut cast.transposed } else { &mut cast.plain };
        let out = match *side {
            Some(out) => out,
            None => *side.insert(self.result(by, x, transpose)?),
        };
        let op = Fp8::Quantize { source: Source::Matrix { x }, cast, recomputed: None };
        match known {
            Some(id) => self.graph.replace(id, Op::Fp8(op)),
            None => {
                let id = self.add(beside, purpose, op);
                self.made.push((sharing, id));
            }
        }
        Ok(out)
    }

    /// A layer's memory peaks where a gated activation's gradient is made. With one scale, that comes in one orientation too.
    pub fn is_widest(&self, by: Use, x: ValueId) -> bool {
        by.scaling().0 == Scaling::Tensor
            && by.part == TensorRole::Gradient
            && self.graph.origins(x).iter().any(|&id| matches!(self.graph.op(id), Op::Map(op) if op.inputs.len() == 3 && op.outputs.len() > 1))
    }

    /// Whether a weight's gradient of this size can take its `gradient` as the input's does. That is slower, and pays only
    /// where a transpose would cost a pass of its own, or the head half its chunk.
    pub fn reads_untransposed(&self, gradient: Use, rows: u64, cols: u64) -> bool {
        gradient.scaling().0 == Scaling::Tensor && self.context.gpu.target().fp8_fill(rows, cols) >= 0.9
    }

    /// For an op that casts these operands itself. The first is an input.
    pub fn inner(&mut self, operands: &[Use]) -> InnerCasts<ValueId> {
        let (first, as_part) = (operands[0], |part| Use { part, ..operands[0] });
        InnerCasts {
            scalings: [first.scaling().0, as_part(TensorRole::Weight).scaling().0],
            power_of_two: first.scaling().1,
            gradient_format: as_part(TensorRole::Gradient).dtype(),
            delayed: operands.iter().filter_map(|&by| self.host_amax(by, "amax")).collect(),
        }
    }

    pub fn slot_of(&self, weight: ValueId) -> usize {
        let Home::Weight(slots) = &self.graph.value(weight).home else { unreachable!("it is a weight") };
        slots[0]
    }

    fn result(&mut self, by: Use, x: ValueId, transpose: bool) -> Result<Quantized<ValueId>, Error> {
        let (scaling, shape) = (by.scaling().0, self.graph.shape(x));
        let count = if transpose { shape.col_count() } else { shape.row_count() };
        if scaling == Scaling::Runs128 && !count.is_multiple_of(4) {
            let why = format!(
                "blockwise FP8 needs a multiple of 4 tokens in each GEMM, and a rank has {count}; change seq or micro_batch"
            );
            return Err(Error::Invalid(why));
        }
        Ok(self.room(x, scaling, by.dtype(), transpose))
    }

    /// For a cast of `x`.
    pub fn room(
        &mut self,
        x: ValueId,
        scaling: Scaling,
        dtype: DType,
        transpose: bool,
    ) -> Quantized<ValueId> {
        let Shape { rows, cols } = self.graph.shape(x).clone();
        let shape = if transpose { Shape { rows: cols, cols: rows } } else { Shape { rows, cols } };
        let (count, padded) = (shape.row_count(), shape.col_count().next_multiple_of(scaling.run()));
        let name = format!("{}{}", self.graph.value(x).name, if transpose { ".t" } else { "" });
        let shape = Shape::new(&shape.rows, &[Axis::Packed.of(padded)]);
        let values = self.value(format!("{name}.fp8"), Home::Temporary, shape, dtype);
        let (down, across) = scaling.factors(count, padded);
        let shape = Shape::new(&[Axis::Scratch.of(down)], &[Axis::Scratch.of(across)]);
        Quantized {
            values,
            factors: self.value(format!("{name}.factors"), Home::Temporary, shape, DType::F32),
        }
    }

    /// The op that a cast runs beside, and its purpose.
    fn when(&self, by: Use, x: ValueId) -> (OpId, Purpose) {
        let purpose = |id: &OpId| self.graph.step(*id).purpose;
        let (forward, later): (Vec<_>, Vec<_>) =
            self.graph.readers(x).into_iter().partition(|id| purpose(id) == Purpose::Forward);
        let is_fp8 = |id: &OpId| self.gemms.contains(id) || matches!(self.graph.op(*id), Op::Fp8(_));
        // A norm's gradient saves its input, from which a cast makes the result again for the same traffic.
        let remade = self.context.layout.fusion
            && self.weights_stay
            && forward.iter().all(is_fp8)
            && self
                .graph
                .writers(x)
                .first()
                .and_then(|&id| producers::whole_norm(self.graph, id))
                .is_some_and(|norm| {
                    self.graph.readers(norm.x).iter().any(|id| purpose(id) == Purpose::Backward)
                });
        match (by.part, forward.first(), purpose(&by.gemm)) {
            (TensorRole::Weight, ..) if self.weights_stay => (by.gemm, Purpose::Prepare),
            // A head's forward pass is followed either by its score or by its gradient.
            (TensorRole::Weight, ..) if matches!(self.graph.op(by.gemm), Op::Head(_)) => {
                (by.gemm, Purpose::Forward)
            }
            (TensorRole::Input, Some(&first), Purpose::Backward) if later.iter().all(is_fp8) && !remade => {
                (first, Purpose::Forward)
            }
            (.., Purpose::Forward) => (by.gemm, Purpose::Forward),
            _ => (by.gemm, Purpose::Recompute),
        }
    }

    /// The amax that scales a tensor: its own, or under delayed scaling the host's, and then where its own is recorded.
    fn amax(
        &mut self,
        by: Use,
        x: ValueId,
        beside: OpId,
        purpose: Purpose,
    ) -> (Option<ValueId>, Option<ValueId>) {
        let name = format!("{}.amax", self.graph.value(x).name);
        if let Some((given, seen)) = self.host_amax(by, &name) {
            return (Some(given), seen);
        }
        ((by.scaling().0 == Scaling::Tensor).then(|| self.measured(x, beside, purpose)), None)
    }

    /// A value's own amax.
    pub fn measured(&mut self, x: ValueId, beside: OpId, purpose: Purpose) -> ValueId {
        if !self.amaxes.contains_key(&x) {
            let amax = self.scalar(format!("{}.amax", self.graph.value(x).name), Home::Temporary);
            self.add(
                beside,
                purpose,
                Fp8::Measure { source: Source::Matrix { x }, amax: Some(amax), recomputed: None },
            );
            self.amaxes.insert(x, amax);
        }
        self.amaxes[&x]
    }

    /// None unless scaling is delayed.
    pub fn host_amax(&mut self, by: Use, name: &str) -> Option<(ValueId, Option<ValueId>)> {
        by.is_delayed().then_some(())?;
        let known = self.delayed.iter().position(|&tensor| tensor == (by.slot, by.part));
        let index = known.unwrap_or(self.delayed.len());
        self.delayed.extend(known.is_none().then_some((by.slot, by.part)));
        // Its first use is the forward pass's, or the one that makes a gradient. Nothing that is computed again records. Heads
        // share their weight, and each has its own chunks.
        let records = known.is_none() || matches!(self.graph.op(by.gemm), Op::Head(_));
        let seen = records.then(|| self.scalar(format!("{name}_seen"), Home::Amax { index, given: false }));
        Some((self.scalar(name.into(), Home::Amax { index, given: true }), seen))
    }

    pub fn scalar(&mut self, name: String, home: Home) -> ValueId {
        self.value(name, home, Shape::new(&[], &[]), DType::F32)
    }

    pub fn value(&mut self, name: String, home: Home, shape: Shape, dtype: DType) -> ValueId {
        self.graph.add_value(Value { name, home, shape: Some(shape), dtype: Some(dtype) })
    }

    pub fn add(&mut self, beside: OpId, purpose: Purpose, op: Fp8<ValueId>) -> OpId {
        let id = self.graph.add_beside(beside, Op::Fp8(op));
        self.graph.step_mut(id).purpose = purpose;
        id
    }
}
