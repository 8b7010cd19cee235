//! A mixture's routed experts as one op, from sending the tokens to adding up their results. `rounds` has its steps.

use serde::{Deserialize, Serialize};

use crate::formula::Formula;
use crate::ops::op::ExpertsFp8;
use crate::{Access, Span, Tensor};

/// Member `i` of `ranks` holds run `i / sharing` of the experts, and part `i % sharing` of each one's width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dispatch {
    pub experts: u64,
    pub top_k: u64,
    pub ranks: Span,
    pub sharing: u32,
    /// Where `ranks` are those of one node: the nodes, which all get the same tokens. Node `n` has the model's experts from
    /// `n experts` on, and passes over a choice of any other. The tokens' rows, in and out, lie as a `Ferry` has them.
    pub nodes: Span,
    /// The most rows that one rank sends to another in a round.
    pub capacity: u64,
    /// Whether it always sends so many, so that the host need not read the counts first.
    pub pads: bool,
}

/// NCCL's host and kernel spend some microseconds on each message.
const MOST_MESSAGES: u64 = 64;

impl Dispatch {
    /// Whether a rank sends each of a peer's experts a message of its own, which then needs no copy into its place.
    pub fn arrives_grouped(&self) -> bool {
        !self.pads
            && !self.ranks.is_one()
            && self.experts.saturating_mul(self.sharing.into()) <= MOST_MESSAGES
    }

    /// The experts of one rank.
    pub fn local(&self) -> u64 {
        self.experts / u64::from(self.ranks.size / self.sharing)
    }

    /// The rows that a rank would send to another if all its tokens chose that one's experts.
    pub fn worst(&self, tokens: u64) -> u64 {
        tokens.saturating_mul(self.top_k.min(self.local()))
    }

    pub fn most_rounds(&self, tokens: u64) -> u64 {
        self.worst(tokens).div_ceil(self.capacity)
    }

    /// What a rank sends to each under even routing.
    pub fn even(&self, tokens: u64) -> f64 {
        (tokens * self.top_k * self.local()) as f64 / self.all() as f64
    }

    /// The rows that a rank gets under even routing.
    pub fn routed(&self, tokens: u64) -> u64 {
        tokens * self.top_k * u64::from(self.sharing) / u64::from(self.nodes.size)
    }

    /// The model's experts.
    pub fn all(&self) -> u64 {
        self.experts.saturating_mul(self.nodes.size.into())
    }

    /// The rows of a round's buffers.
    pub fn rows(&self) -> u64 {
        self.capacity.saturating_mul(self.ranks.size.into())
    }
}

/// `out[t] = Σ_j down_e(weights[t, j] activation(gate_e x[t], up_e x[t]))` with `e = choices[t, j]`, as `Routing::Route` wrote them.
/// `gate` and `up` are `[local * width, hidden]`, and `down` is `[local * hidden, width]`. Without `gate`, the
/// activation takes `up_e x[t]` alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experts<T = Tensor> {
    pub dispatch: Dispatch,
    /// With `gradients`, it also takes the result's gradient, and gives gate's, up's and the result.
    pub activation: Formula,
    pub x: T,
    pub choices: T,
    pub weights: T,
    pub gate: Option<T>,
    pub up: T,
    pub down: T,
    /// Of gate and of up, each `[local, width]`.
    pub biases: Option<[T; 2]>,
    pub adapters: Option<ExpertAdapters<T>>,
    /// Dense F32, from the forward op to its gradient.
    pub saved: T,
    pub scratch: T,
    /// With `gradients`, this is `dx`.
    pub out: T,
    pub gradients: Option<ExpertGradients<T>>,
    pub fp8: Option<Box<ExpertsFp8<T>>>,
    /// The gradient copies the experts' rows from `x` again, so that they are not saved. Only where `can_regather`.
    pub regathers: bool,
}

/// Each matrix acts as itself plus `scale B_e A_e`, where a product with `A_e` is scaled and then rounded. Gate and up share
/// their `A`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpertAdapters<T = Tensor> {
    pub scale: f32,
    /// In the order of `ADAPTERS`, and as the experts' own matrices, one after another. Gate's comes exactly with `gate`.
    pub matrices: [Option<T>; 5],
    /// Added to.
    pub gradients: [Option<T>; 5],
}

/// The names of `ExpertAdapters::matrices`, and of their gradients.
pub const ADAPTERS: [[&str; 2]; 5] = [
    ["up_a", "dup_a"],
    ["gate_b", "dgate_b"],
    ["up_b", "dup_b"],
    ["down_a", "ddown_a"],
    ["down_b", "ddown_b"],
];

impl ExpertAdapters {
    pub fn rank(&self) -> u64 {
        self.matrices[4].map_or(0, |down_b| down_b.cols)
    }
}

/// The parameters' gradients are added to. They cannot be put off, since only the first round's operands are kept.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpertGradients<T = Tensor> {
    pub dy: T,
    pub dweights: T,
    pub dgate: Option<T>,
    pub dup: Option<T>,
    pub ddown: Option<T>,
    pub dbiases: [Option<T>; 2],
}

impl<T: Copy> Experts<T> {
    /// Any gate, up and down.
    pub fn matrices(&self) -> Vec<T> {
        self.gate.into_iter().chain([self.up, self.down]).collect()
    }
}

impl<T> Experts<T> {
    pub fn can_regather(&self) -> bool {
        self.dispatch.ranks.is_one() && self.fp8.is_none() && self.adapters.is_none()
    }

    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Experts<U> {
        use Access::*;
        Experts {
            dispatch: self.dispatch,
            regathers: self.regathers,
            activation: self.activation.clone(),
            x: f("x", Read, &self.x),
            choices: f("choices", Read, &self.choices),
            weights: f("weights", Read, &self.weights),
            gate: self.gate.as_ref().map(|t| f("gate", Read, t)),
            up: f("up", Read, &self.up),
            down: f("down", Read, &self.down),
            biases: self
                .biases
                .as_ref()
                .map(|[gate, up]| [f("gate_bias", Read, gate), f("up_bias", Read, up)]),
            adapters: self.adapters.as_ref().map(|own| {
                let [matrices, gradients] =
                    [(0, &own.matrices, Read), (1, &own.gradients, Update)].map(|(side, all, access)| {
                        std::array::from_fn(|at| all[at].as_ref().map(|t| f(ADAPTERS[at][side], access, t)))
                    });
                ExpertAdapters { scale: own.scale, matrices, gradients }
            }),
            out: f("out", Write, &self.out),
            saved: f("saved", if self.gradients.is_some() { Read } else { Write }, &self.saved),
            scratch: f("scratch", Scratch, &self.scratch),
            gradients: self.gradients.as_ref().map(|g| ExpertGradients {
                dy: f("dy", Read, &g.dy),
                dweights: f("dweights", Write, &g.dweights),
                dgate: g.dgate.as_ref().map(|t| f("dgate", Update, t)),
                dup: g.dup.as_ref().map(|t| f("dup", Update, t)),
                ddown: g.ddown.as_ref().map(|t| f("ddown", Update, t)),
                dbiases: [0, 1]
                    .map(|at| g.dbiases[at].as_ref().map(|t| f(["dgate_bias", "dup_bias"][at], Update, t))),
            }),
            fp8: self.fp8.as_ref().map(|fp8| Box::new(fp8.map(f))),
        }
    }
}
