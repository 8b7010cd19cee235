//! A round's steps in FP8. Rows are cast on their way to the experts, and activations as they are made.

use super::{Builder, Carver, Grouped, Held, RoundStep, Spare, by_choice, halves};
use crate::ops::op::{
    Cast, CollectiveKind, EXPERT_RUN, ExpertGradients, Experts, ExpertsFp8, Fp8Step, Quantized, Rows,
    Scaling, spread,
};
use crate::{DType, Tensor};

/// What a round casts, in the order of `InnerCasts::delayed`.
#[derive(Clone, Copy)]
enum Operand {
    Input,
    Activation,
    Gradient,
    GateUpGradient,
}

/// Room for a spread matrix of `cols` columns, or for its transpose.
fn room(
    memory: &mut Carver,
    op: &Experts,
    fp8: &ExpertsFp8,
    dtype: DType,
    cols: u64,
    transposed: bool,
) -> Quantized {
    let rows = spread(op.dispatch.rows(), op.dispatch.local());
    let (rows, cols) = if transposed { (cols, rows) } else { (rows, cols) };
    let (down, across) = fp8.recipe.scalings[0].factors(rows, cols);
    Quantized { values: memory.take(dtype, rows, cols), factors: memory.take(DType::F32, down, across) }
}

/// The bytes of a row in FP8, as it is sent: its values, and then their factors.
pub(super) fn packed_cols(cols: u64) -> u64 {
    cols + 4 * (cols / EXPERT_RUN).next_multiple_of(4)
}

/// Such rows in a wire's place, and their two parts.
pub(super) fn packed(wire: Tensor, dtype: DType) -> (Tensor, Quantized) {
    let whole = Tensor::dense(wire.base, wire.offset, dtype, wire.rows, packed_cols(wire.cols));
    let factors = Tensor {
        dtype: DType::F32,
        stride: whole.cols / 4,
        ..whole.columns(wire.cols, wire.cols / EXPERT_RUN)
    };
    (whole, Quantized { values: whole.columns(0, wire.cols), factors })
}

/// What a round holds in place of its rows.
#[derive(Clone, Copy)]
pub(super) struct HeldFp8 {
    picks: Tensor,
    x_transposed: Quantized,
}

impl HeldFp8 {
    pub(super) fn take(memory: &mut Carver, op: &Experts, fp8: &ExpertsFp8) -> Self {
        let picks = memory.take(DType::I32, op.dispatch.rows(), 1);
        HeldFp8 { picks, x_transposed: room(memory, op, fp8, DType::E4m3, op.x.cols, true) }
    }
}

pub(super) struct Fp8Builder<'a, 'b> {
    pub builder: &'b mut Builder<'a>,
    pub fp8: &'a ExpertsFp8,
    pub held: Held,
    pub own: HeldFp8,
    /// The scratch that is free while the round runs.
    pub memory: Carver,
}

impl Fp8Builder<'_, '_> {
    fn push(&mut self, step: Fp8Step) {
        self.builder.steps.push(RoundStep::Fp8(step));
    }

    /// With new room for the orientations that are asked for.
    fn cast(&mut self, operand: Operand, plain: bool, transposed: bool) -> Cast {
        let (op, fp8) = (self.builder.op, self.fp8);
        let (dtype, cols) = match operand {
            Operand::Input => (DType::E4m3, op.x.cols),
            Operand::Activation => (DType::E4m3, op.down.cols),
            Operand::Gradient => (fp8.recipe.gradient_format, op.x.cols),
            Operand::GateUpGradient => (fp8.recipe.gradient_format, 2 * op.down.cols),
        };
        let (amax, seen) = match fp8.recipe.delayed.get(operand as usize) {
            Some(&(amax, seen)) => (Some(amax), seen),
            None => (fp8.recipe.measures().then(|| self.memory.take(DType::F32, 1, 1)), None),
        };
        let [plain, transposed] = [(plain, false), (transposed, true)]
            .map(|(wanted, turned)| wanted.then(|| room(&mut self.memory, op, fp8, dtype, cols, turned)));
        Cast {
            scaling: fp8.recipe.scalings[0],
            power_of_two: fp8.recipe.power_of_two,
            amax,
            seen,
            plain,
            transposed,
        }
    }

    fn quantize(&mut self, rows: Rows, casts: Vec<Cast>) {
        let measures = self.fp8.recipe.measures();
        self.push(Fp8Step::Quantize { starts: self.held.starts, rows, measures, casts });
    }

    /// Nothing, if there is no `out`.
    fn product(&mut self, form: Grouped, a: Option<Quantized>, b: &[Quantized], out: Option<Tensor>) {
        let [of_rows, of_weights] = self.fp8.recipe.scalings;
        let scalings = [of_rows, if form == Grouped::Weight { of_rows } else { of_weights }];
        if let Some((a, out)) = a.zip(out) {
            self.push(Fp8Step::Product { form, starts: self.held.starts, scalings, a, b: b.into(), out });
        }
    }

    fn weights(&self) -> [Quantized; 3] {
        let op = self.builder.op;
        [0, 1, 2].map(|at| Quantized { values: op.matrices()[at], factors: self.fp8.factors[at] })
    }

    /// From the tokens' rows to the experts'. Between ranks they are FP8, and both casts scale by powers of two, so that
    /// the second rounds only what underflows.
    fn send(&mut self, x: Tensor, cast: Cast) {
        let picks = self.own.picks;
        let Some(wires) = self.builder.wires else {
            return self.quantize(Rows::Picked { x, factors: None, picks }, vec![cast]);
        };
        let dtype = cast.plain.expect("a product reads the rows").values.dtype;
        let [(leaving, out), (arriving, arrived)] = wires.map(|wire| packed(wire, dtype));
        self.push(Fp8Step::Send { index: self.held.seats, copies: self.builder.op.dispatch.sharing, x, out });
        self.builder.exchange(CollectiveKind::Dispatch { grouped: false }, Some(leaving), arriving);
        let rows = Rows::Picked { x: arrived.values, factors: Some(arrived.factors), picks };
        self.quantize(rows, vec![Cast { power_of_two: true, ..cast }]);
    }

    /// Up to the input of the activation.
    pub fn expand(&mut self) {
        let (op, held, free) = (self.builder.op, self.held, self.memory);
        self.push(Fp8Step::Invert { index: held.rows.unwrap_or(held.seats), picks: self.own.picks });
        let x = Cast { transposed: Some(self.own.x_transposed), ..self.cast(Operand::Input, true, false) };
        self.send(op.x, x.clone());
        self.builder.send(held, by_choice(held.slots), by_choice(op.weights), held.weights);
        for (weight, out) in self.weights().into_iter().zip(halves(held.gate_up)) {
            self.product(Grouped::Forward, x.plain, &[weight], Some(out));
        }
        self.builder.biases(held, false, op.biases.map_or([None; 2], |both| both.map(Some)), held.gate_up);
        self.memory.release(free);
    }

    pub fn contract(&mut self, y: Tensor, add: bool) {
        let (held @ Held { gate_up, weights, .. }, [_, _, down]) = (self.held, self.weights());
        let activated = self.cast(Operand::Activation, true, false);
        self.quantize(Rows::Activate { gate_up, weights }, vec![activated.clone()]);
        self.builder.pause();
        self.product(Grouped::Forward, activated.plain, &[down], Some(y));
        self.builder.bring(held, held.seats, [y, self.builder.op.out], add, Vec::new());
    }

    pub fn gradient(&mut self, gradients: &ExpertGradients, spare: Spare, add: bool) {
        let Spare { narrow, wide, dweights, terms, .. } = spare;
        let held @ Held { gate_up, weights, .. } = self.held;
        let [gate, up, down] = self.fp8.transposed.expect("a gradient has the transposed weights");
        let (input, trains_down) = (Grouped::Input { add: false }, gradients.ddown.is_some());
        let dy = self.cast(Operand::Gradient, true, trains_down);
        self.send(gradients.dy, dy.clone());
        self.product(input, dy.plain, &[down], Some(narrow));

        let both = self.cast(Operand::GateUpGradient, true, gradients.dgate.or(gradients.dup).is_some());
        let recomputed = trains_down.then(|| self.cast(Operand::Activation, false, true));
        let casts = [both.clone()].into_iter().chain(recomputed.clone()).collect();
        self.quantize(Rows::ActivateGrad { gate_up, weights, dy: narrow, dweights }, casts);
        if gradients.dbiases.iter().any(Option::is_some) {
            // The casts leave no gradient in BF16 to add up, so it is made once more.
            let (starts, dgate_up) =
                (held.starts, self.memory.take(gate_up.dtype, gate_up.rows, gate_up.cols));
            self.builder.steps.push(RoundStep::ActivateGrad {
                starts,
                gate_up,
                weights,
                dy: narrow,
                dgate_up,
                dweights,
                terms,
            });
            self.builder.biases(held, true, gradients.dbiases, dgate_up);
        }
        self.builder.pause();
        self.product(input, both.plain, &[gate, up], Some(wide));
        let (first, activated) = (self.builder.steps.len(), recomputed.and_then(|cast| cast.transposed));
        self.product(Grouped::Weight, dy.transposed, activated.as_slice(), gradients.ddown);
        for (half, out) in (0..).zip([gradients.dgate, gradients.dup]) {
            let (first, count) = (half * narrow.cols, narrow.cols);
            let own = both.transposed.map(|Quantized { values, factors }| Quantized {
                values: values.row_range(first, count),
                factors: if both.scaling == Scaling::Tensor {
                    factors
                } else {
                    factors.columns(first, count)
                },
            });
            self.product(Grouped::Weight, own, &[self.own.x_transposed], out);
        }
        self.builder.bring_gradients(held, gradients, spare, first, add);
    }
}
