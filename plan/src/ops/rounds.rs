//! The steps that an `Experts` op stands for, which both back ends follow.
//!
//! Each rank sorts its tokens' choices by expert, and all learn each other's counts. A *round* then sends each rank up to
//! `capacity` rows, runs the experts on what arrived, and brings the results back. The first round always runs,
//! and keeps what its gradient needs. A greater imbalance takes more, whose gradients compute their forward again.

mod adapters;
mod ferry;
mod fp8;

pub use self::ferry::Ferry;
use self::fp8::{Fp8Builder, HeldFp8};
use crate::ops::op::{
    Collective, CollectiveKind, Dispatch, ExpertGradients, Experts, Fp8Step, choice_cols, expert_cols,
};
use crate::{ALIGNMENT, BaseId, DType, Op, Tensor};

/// In a grouped step, expert `e` has rows `starts[e]..starts[e + 1]`, and no other row is touched. An index of -1 is none.
#[derive(Clone, Debug, PartialEq)]
pub enum RoundStep {
    /// `order[t, j]` counts the choices of the same expert before it. The rank's own row of `counts` (F32) gets the totals.
    Sort {
        choices: Tensor,
        order: Tensor,
        counts: Tensor,
    },
    /// Where rows go in this round. What a rank sends to one run of experts is in order of expert and then of `order`, and
    /// round `r` takes its entries from `r capacity` on. `slots[t, j]` is a choice's row among those sent, for the first rank
    /// that shares its expert. `rows` takes each row that arrives to its place among those grouped by expert and then by
    /// sender; one rank by itself sends nothing, and its slots are those places.
    Assign {
        choices: Tensor,
        order: Tensor,
        counts: Tensor,
        slots: Tensor,
        rows: Option<Tensor>,
        starts: Tensor,
    },
    /// For a `Ferry`, whose nodes have so many `experts` each. `counts[s, n]` is how many of member `s`'s tokens go to node `n`,
    /// which they do in their order. `slots[t, n]` is the row of the rank's own token among those that it sends.
    Board {
        choices: Tensor,
        experts: u64,
        counts: Tensor,
        slots: Tensor,
    },
    /// For the tokens of several nodes: `seats` has the rows of `slots` where a `Ferry` puts their tokens, and none elsewhere.
    Seat {
        choices: Tensor,
        slots: Tensor,
        seats: Tensor,
    },
    /// `out[index[i, j] + c capacity] = x[i]`, for each `j`, and each `c` below `copies`.
    Scatter {
        index: Tensor,
        copies: u32,
        x: Tensor,
        out: Tensor,
    },
    /// `out[i] = ` the sum of those rows of `x`, plus `out[i]` with `add`.
    Collect {
        index: Tensor,
        copies: u32,
        add: bool,
        x: Tensor,
        out: Tensor,
    },
    Grouped {
        form: Grouped,
        starts: Tensor,
        a: Tensor,
        b: Tensor,
        /// A row for each expert, which is added before the product is rounded.
        bias: Option<Tensor>,
        out: Tensor,
    },
    /// A product with one of the adapters' matrices, or for its gradient: `factor` times the product, plus `out` with `add`.
    /// `form` gives only the operands' order.
    Adapt {
        form: Grouped,
        add: bool,
        factor: f32,
        starts: Tensor,
        a: Tensor,
        b: Tensor,
        out: Tensor,
    },
    /// Adds row `e` of `bias` to each of expert `e`'s `rows`, after an FP8 product. With `gradient`, it adds their sum to
    /// that row of `bias` instead.
    Bias {
        gradient: bool,
        starts: Tensor,
        bias: Tensor,
        rows: Tensor,
    },
    /// `out = weights activation(gate, up)`, where `gate` and `up` are the halves of `gate_up`. Without a gate, it is all `up`.
    Activate {
        starts: Tensor,
        gate_up: Tensor,
        weights: Tensor,
        out: Tensor,
    },
    /// Its gradients. `dy` is then overwritten with `Activate`'s result.
    ActivateGrad {
        starts: Tensor,
        gate_up: Tensor,
        weights: Tensor,
        dy: Tensor,
        dgate_up: Tensor,
        dweights: Tensor,
        /// F32 scratch for the terms of `dweights`: a row for each 64 of `dy`'s columns.
        terms: Tensor,
    },
    Fp8(Fp8Step),
    Collective(Collective),
    /// Ends a turn of a pair. With `beside`, the steps since the last collective touch none of its memory, and need not wait for it.
    Pause {
        beside: bool,
    },
}

/// A product for each expert, whose matrix is an equal range of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouped {
    /// `out = a b_eᵀ`.
    Forward,
    /// `out = a b_e`, or `out += a b_e`. A back end may sum two in a row before it rounds.
    Input { add: bool },
    /// `out_e += aᵀ b`. A back end may round the term to `out`'s type first.
    Weight,
}

/// An `Experts` or a `Ferry` as steps.
pub struct Rounds {
    pub first: Vec<RoundStep>,
    /// The steps of each later round. None if one round always holds everything.
    pub later: Option<Vec<RoundStep>>,
    pub saved_bytes: u64,
    pub scratch_bytes: u64,
}

/// Hands out the parts of a dense operand.
#[derive(Clone, Copy)]
struct Carver {
    base: BaseId,
    start: u64,
    bytes: u64,
    /// The most that was ever taken.
    peak: u64,
}

impl Carver {
    fn of(whole: &Tensor) -> Self {
        Carver { base: whole.base, start: whole.offset, bytes: 0, peak: 0 }
    }

    fn take(&mut self, dtype: DType, rows: u64, cols: u64) -> Tensor {
        let part = Tensor::dense(self.base, self.start.saturating_add(self.bytes), dtype, rows, cols);
        self.bytes =
            self.bytes.saturating_add(part.extent_bytes().div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT));
        self.peak = self.peak.max(self.bytes);
        part
    }

    fn counts(&mut self, dispatch: Dispatch) -> Tensor {
        self.take(DType::F32, dispatch.ranks.size.into(), expert_cols(dispatch.experts))
    }

    /// Takes back all that it has handed out since it was `earlier`.
    fn release(&mut self, earlier: Carver) {
        self.bytes = earlier.bytes;
    }
}

/// What a round's forward leaves for its gradient.
#[derive(Clone, Copy)]
struct Held {
    slots: Tensor,
    /// Those for each of the op's rows, which are the tokens unless they came by ferry.
    seats: Tensor,
    rows: Option<Tensor>,
    starts: Tensor,
    /// Empty with `fp8`.
    x: Tensor,
    fp8: Option<HeldFp8>,
    weights: Tensor,
    gate_up: Tensor,
    /// `x` times the adapters' first matrix.
    low: Tensor,
}

/// A gradient's scratch.
#[derive(Clone, Copy)]
struct Spare {
    /// Gets the activation's gradient.
    narrow: Tensor,
    /// Holds the experts' `dy`, and then their `dx`.
    wide: Tensor,
    /// Empty in FP8.
    dgate_up: Tensor,
    dweights: Tensor,
    terms: Tensor,
}

struct Builder<'a> {
    op: &'a Experts,
    /// The rows as the tokens' rank has them, and as the experts' rank has them unless they arrive grouped. Weights travel
    /// through both. None for one rank.
    wires: Option<[Tensor; 2]>,
    /// Rows of the adapters' rank.
    low: Tensor,
    steps: Vec<RoundStep>,
}

/// What decides how many rows the routed collectives of an op carry.
#[derive(Clone, Copy)]
pub struct Routes {
    pub dispatch: Dispatch,
    /// With a row for each sender.
    pub counts: Tensor,
    /// Whether the op itself makes them.
    pub is_fresh: bool,
    /// The rows that a rank sends to each under even routing.
    pub even: f64,
}

impl Op {
    pub fn rounds(&self) -> Option<Rounds> {
        match self {
            Op::Experts(op) => Some(Rounds::of(op)),
            Op::Ferry(op) => Some(op.rounds()),
            _ => None,
        }
    }

    /// Of an op that has `rounds`.
    pub fn routes(&self) -> Option<Routes> {
        let (dispatch, saved, is_fresh, even) = match self {
            Op::Experts(op) => (op.dispatch, &op.saved, op.gradients.is_none(), op.dispatch.even(op.x.rows)),
            Op::Ferry(op) => {
                (op.dispatch(), &op.saved, op.choices.is_some(), op.tokens() as f64 * f64::from(op.share))
            }
            _ => return None,
        };
        Some(Routes { dispatch, counts: Carver::of(saved).counts(dispatch), is_fresh, even })
    }
}

impl Rounds {
    /// Of an op whose dispatch and shapes are valid, whatever the size of `saved` and `scratch`.
    pub fn of(op: &Experts) -> Self {
        let (dispatch, Tensor { dtype, rows: tokens, cols: hidden, .. }) = (op.dispatch, op.x);
        let (rows, width, several) = (dispatch.rows(), op.down.cols, !dispatch.ranks.is_one());
        // In FP8 these never reach memory.
        let unless_fp8 = if op.fp8.is_some() { 0 } else { rows };
        let (both, rank) =
            ((op.matrices().len() as u64 - 1) * width, op.adapters.as_ref().map_or(0, |own| own.rank()));
        let index = |memory: &mut Carver| memory.take(DType::I32, tokens, choice_cols(dispatch.top_k));
        let held = |memory: &mut Carver| {
            let slots = index(memory);
            Held {
                slots,
                seats: if dispatch.nodes.is_one() { slots } else { index(memory) },
                rows: several.then(|| memory.take(DType::I32, rows, 1)),
                starts: memory.take(DType::I32, dispatch.local() + 1, 1),
                x: memory.take(dtype, if op.regathers { 0 } else { unless_fp8 }, hidden),
                fp8: op.fp8.as_ref().map(|fp8| HeldFp8::take(memory, op, fp8)),
                weights: memory.take(DType::F32, rows, 1),
                gate_up: memory.take(dtype, rows, both),
                low: memory.take(dtype, rows * u64::from(rank > 0), rank),
            }
        };
        let (mut saved, mut scratch) = (Carver::of(&op.saved), Carver::of(&op.scratch));
        let counts = saved.counts(dispatch);
        let order = index(&mut saved);
        let mut first_held = held(&mut saved);
        let wires = several.then(|| {
            let is_spared = dispatch.arrives_grouped() && op.fp8.is_none();
            let (far_type, far_cols) = if is_spared { (DType::F32, 1) } else { (dtype, hidden) };
            [scratch.take(dtype, rows, hidden), scratch.take(far_type, rows, far_cols)]
        });
        let (narrow, wide) = (scratch.take(dtype, rows, width), scratch.take(dtype, rows, hidden));
        if op.regathers {
            // The forward pass has read them before it writes the results.
            first_held.x = if op.gradients.is_some() { scratch.take(dtype, rows, hidden) } else { wide };
        }
        let spare = op.gradients.as_ref().map(|_| Spare {
            narrow,
            wide,
            dgate_up: scratch.take(dtype, unless_fp8, both),
            dweights: scratch.take(DType::F32, rows, 1),
            terms: scratch.take(DType::F32, width.div_ceil(64), rows),
        });
        let low = scratch.take(dtype, rows * u64::from(rank > 0), rank);

        let later_held = (dispatch.most_rounds(tokens) > 1).then(|| held(&mut scratch));
        let mut scratch_bytes = scratch.bytes;

        let mut round = |held: Held, later: bool| {
            let mut builder = Builder { op, wires, low, steps: Vec::new() };
            if op.gradients.is_none() && !later {
                builder.steps.push(RoundStep::Sort { choices: op.choices, order, counts });
                builder.exchange(CollectiveKind::AllGather, None, counts);
            }
            let expands = op.gradients.is_none() || later;
            if expands {
                let Held { slots, seats, rows, starts, .. } = held;
                builder.steps.push(RoundStep::Assign {
                    choices: op.choices,
                    order,
                    counts,
                    slots,
                    rows,
                    starts,
                });
                builder.steps.extend((!dispatch.nodes.is_one()).then_some(RoundStep::Seat {
                    choices: op.choices,
                    slots,
                    seats,
                }));
            }
            let gradients = op.gradients.as_ref().zip(spare);
            if let Some((fp8, own)) = op.fp8.as_deref().zip(held.fp8) {
                let mut fp8 = Fp8Builder { builder: &mut builder, fp8, held, own, memory: scratch };
                expands.then(|| fp8.expand());
                match gradients {
                    None => fp8.contract(wide, later),
                    Some((gradients, spare)) => fp8.gradient(gradients, spare, later),
                }
                scratch_bytes = scratch_bytes.max(fp8.memory.peak);
                return builder.steps;
            }
            expands.then(|| builder.expand(held));
            match gradients {
                None => builder.contract(held, narrow, wide, later),
                Some((gradients, spare)) => builder.gradient(gradients, held, spare, later),
            }
            builder.steps
        };
        let (first, later) = (round(first_held, false), later_held.map(|held| round(held, true)));
        Rounds { first, later, saved_bytes: saved.bytes, scratch_bytes }
    }
}

/// The collectives among some steps.
pub fn collectives(steps: &[RoundStep]) -> impl Iterator<Item = &Collective> {
    steps.iter().filter_map(|step| if let RoundStep::Collective(op) = step { Some(op) } else { None })
}

/// A dense matrix over a token's choices, as a row for each choice.
fn by_choice(matrix: Tensor) -> Tensor {
    Tensor::dense(matrix.base, matrix.offset, matrix.dtype, matrix.elements(), 1)
}

impl Builder<'_> {
    fn exchange(&mut self, kind: CollectiveKind, x: Option<Tensor>, out: Tensor) {
        let Dispatch { ranks, pads, .. } = self.op.dispatch;
        let kind = kind.padded_if(pads);
        self.steps.extend(
            (!ranks.is_one()).then(|| RoundStep::Collective(Collective::new(kind, ranks.into(), x, out))),
        );
    }

    fn pause(&mut self) {
        self.steps.extend(self.wires.map(|_| RoundStep::Pause { beside: false }));
    }

    /// The wires in the shape of `grouped`, with the round's places for what the second carries. Weights are too small to be
    /// worth a message for each expert.
    fn route(&self, held: Held, grouped: Tensor) -> Option<(Tensor, Option<(Tensor, Tensor)>)> {
        let [near, far] = self.wires?.map(|wire| Tensor { base: wire.base, offset: wire.offset, ..grouped });
        let is_direct = self.op.dispatch.arrives_grouped() && grouped.cols > 1;
        Some((near, held.rows.filter(|_| !is_direct).map(|rows| (far, rows))))
    }

    /// From the tokens' rows to the experts'.
    fn send(&mut self, held: Held, index: Tensor, x: Tensor, out: Tensor) {
        let copies = self.op.dispatch.sharing;
        let Some((near, far)) = self.route(held, out) else {
            return self.steps.push(RoundStep::Scatter { index, copies, x, out });
        };
        self.steps.push(RoundStep::Scatter { index, copies, x, out: near });
        self.exchange(
            CollectiveKind::Dispatch { grouped: far.is_none() },
            Some(near),
            far.map_or(out, |far| far.0),
        );
        self.steps.extend(far.map(|(x, index)| RoundStep::Scatter { index, copies: 1, x, out }));
    }

    /// The transpose of `send`. The steps of `beside` may run while the rows travel, and must leave `x` and the wires alone.
    fn bring(&mut self, held: Held, index: Tensor, [x, out]: [Tensor; 2], add: bool, beside: Vec<RoundStep>) {
        let route = self.route(held, x);
        if let Some((near, far)) = route {
            self.steps.extend(far.map(|(out, index)| RoundStep::Collect {
                index,
                copies: 1,
                add: false,
                x,
                out,
            }));
            self.exchange(
                CollectiveKind::Combine { grouped: far.is_none() },
                Some(far.map_or(x, |far| far.0)),
                near,
            );
        }
        let joins = route.is_some() && !beside.is_empty();
        self.steps.extend(beside.into_iter().chain(joins.then_some(RoundStep::Pause { beside: true })));
        let (x, copies) = (route.map_or(x, |route| route.0), self.op.dispatch.sharing);
        self.steps.push(RoundStep::Collect { index, copies, add, x, out });
    }

    /// The ends of both gradients: the steps from `first` on, which make weights' gradients, run while `dx` travels.
    fn bring_gradients(
        &mut self,
        held: Held,
        gradients: &ExpertGradients,
        spare: Spare,
        first: usize,
        add: bool,
    ) {
        let beside = self.steps.split_off(first);
        self.bring(held, held.seats, [spare.wide, self.op.out], add, beside);
        self.bring(
            held,
            by_choice(held.slots),
            [spare.dweights, by_choice(gradients.dweights)],
            add,
            Vec::new(),
        );
    }

    fn product(&mut self, held: Held, form: Grouped, a: Tensor, b: Tensor, out: Option<Tensor>) {
        let starts = held.starts;
        self.steps.extend(out.map(|out| RoundStep::Grouped { form, starts, a, b, bias: None, out }));
    }

    /// Up to the input of the activation.
    fn expand(&mut self, held: Held) {
        let op = self.op;
        self.send(held, held.seats, op.x, held.x);
        self.send(held, by_choice(held.slots), by_choice(op.weights), held.weights);
        for (at, (b, out)) in op.matrices().into_iter().zip(self.sides(held.gate_up)).enumerate() {
            let (form, bias) = (Grouped::Forward, op.biases.map(|both| both[at]));
            self.steps.push(RoundStep::Grouped { form, starts: held.starts, a: held.x, b, bias, out });
        }
        self.adapt_input(held);
    }

    /// The columns of any gate, and those of up.
    fn sides(&self, both: Tensor) -> Vec<Tensor> {
        if self.op.gate.is_some() { halves(both).into() } else { vec![both] }
    }

    fn biases(
        &mut self,
        Held { starts, .. }: Held,
        gradient: bool,
        biases: [Option<Tensor>; 2],
        both: Tensor,
    ) {
        let step =
            |(bias, rows): (Option<Tensor>, _)| Some(RoundStep::Bias { gradient, starts, bias: bias?, rows });
        self.steps.extend(biases.into_iter().zip(halves(both)).filter_map(step));
    }

    fn contract(&mut self, held: Held, activated: Tensor, y: Tensor, add: bool) {
        let Held { starts, gate_up, weights, .. } = held;
        self.steps.push(RoundStep::Activate { starts, gate_up, weights, out: activated });
        self.pause();
        self.product(held, Grouped::Forward, activated, self.op.down, Some(y));
        self.adapt_output(held, activated, y);
        self.bring(held, held.seats, [y, self.op.out], add, Vec::new());
    }

    fn gradient(&mut self, gradients: &ExpertGradients, held: Held, spare: Spare, add: bool) {
        let (op, Held { starts, gate_up, weights, .. }) = (self.op, held);
        let Spare { narrow, wide, dgate_up, dweights, terms } = spare;
        self.send(held, held.seats, gradients.dy, wide);
        self.product(held, Grouped::Input { add: false }, wide, op.down, Some(narrow));
        self.output_adapter_passes(held, wide, narrow);
        self.steps.push(RoundStep::ActivateGrad {
            starts,
            gate_up,
            weights,
            dy: narrow,
            dgate_up,
            dweights,
            terms,
        });
        self.pause();
        self.output_adapter_trains(held, wide, narrow);
        self.product(held, Grouped::Weight, wide, narrow, gradients.ddown);
        self.pause();
        let sides = self.sides(dgate_up);
        for (at, (&dy, weight)) in sides.iter().zip(op.matrices()).enumerate() {
            self.product(held, Grouped::Input { add: at > 0 }, dy, weight, Some(wide));
        }
        self.input_adapter_gradients(held, dgate_up, wide);
        if op.regathers && gradients.dgate.or(gradients.dup).is_some() {
            self.send(held, held.seats, op.x, held.x);
        }
        let first = self.steps.len();
        self.biases(held, true, gradients.dbiases, dgate_up);
        for (&dy, sum) in sides.iter().zip(&[gradients.dgate, gradients.dup][2 - sides.len()..]) {
            self.product(held, Grouped::Weight, dy, held.x, *sum);
        }
        self.bring_gradients(held, gradients, spare, first, add);
    }
}

fn halves(both: Tensor) -> [Tensor; 2] {
    let half = both.cols / 2;
    [0, half].map(|start| Tensor {
        offset: both.offset.saturating_add(start * both.dtype.bytes()),
        cols: half,
        ..both
    })
}
