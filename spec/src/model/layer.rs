//! A layer once its definitions are expanded: primitives, and formulas between them.
//!
//! Every value but a parameter has a row for each token. The tokens have no name, so only primitives can mix them.

use shardwright_formula::Formula;

use crate::{Balance, Init, Mixture, NormKind, Rope};

/// The first value is the input, and the last but for any `Share` the output. Each reads only values before it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layer {
    /// The first is `hidden`.
    pub dims: Vec<Dim>,
    pub values: Vec<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DimId(pub usize);

impl DimId {
    pub const HIDDEN: DimId = DimId(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ValueId(pub usize);

#[derive(Clone, Debug)]
pub struct Dim {
    /// For messages: that of the setting which gave its size.
    pub name: String,
    pub size: u64,
    pub split: Split,
    /// Whether a tuned kernel reads it in whole vectors.
    pub in_vectors: bool,
}

impl PartialEq for Dim {
    fn eq(&self, other: &Self) -> bool {
        (self.size, self.split, self.in_vectors) == (other.size, other.split, other.in_vectors)
    }
}

/// How tensor parallelism may divide a dimension. One that it divides comes first in any shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Whole,
    /// Into equal parts, padded to whole vectors.
    Width,
    /// Into equal parts, padded. Another dimension follows it.
    Runs,
    /// Attention's key heads, and its query heads where there are as many.
    KeyHeads,
    QueryHeads {
        kv_heads: u64,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Value {
    /// The module of one that owns parameters, such as `attention.q`; a parameter's own name; or else a label.
    pub name: String,
    /// At most two.
    pub dims: Vec<DimId>,
    pub node: Node,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    Input,
    /// Stored as one vector.
    Parameter {
        init: Init,
        /// Otherwise it is only stored.
        trains: bool,
    },
    /// The token's index in its document, which only formulas read.
    Position,
    Linear {
        x: ValueId,
        bias: bool,
        /// The model's, if there is none.
        init: Option<Init>,
        /// Otherwise it takes no adapter, and keeps its type.
        adapts: bool,
    },
    /// The token's row of a table that the layer owns.
    Lookup,
    /// Gives `x` to later layers. No value reads this one.
    Share {
        name: String,
        x: ValueId,
    },
    Shared {
        name: String,
    },
    /// Over the last `over` dimensions.
    Norm {
        kind: NormKind,
        /// It multiplies by 1 + its weight, which starts at 0.
        offset: bool,
        eps: f64,
        over: usize,
        /// Of all heads: those that share a key head are normed together, and apart from the others.
        by_key_head: bool,
        x: ValueId,
    },
    /// Turns each run of the last dimension by its token's position.
    Rotate {
        rope: Rope,
        /// Frequency `i` turns the pair `(2i, 2i + 1)`, and not `(i, i + half)`.
        interleaved: bool,
        x: ValueId,
    },
    /// Query head `h` reads key head `h / (heads / kv_heads)`.
    Attention {
        scores: Scores,
        q: ValueId,
        k: ValueId,
        v: ValueId,
        /// For each head, a score that joins the softmax and has no value.
        sinks: Option<ValueId>,
    },
    /// Each head of `q` ends with as many rotated elements as `shared` has, which end every head's key. Each head of
    /// `keys_values` is the start of its key, and then its value.
    LatentAttention {
        scores: Scores,
        rope: Rope,
        interleaved: bool,
        q: ValueId,
        keys_values: ValueId,
        shared: ValueId,
    },
    /// Each element by itself, over its token and those before it in the document.
    Convolve {
        taps: u64,
        bias: bool,
        activation: Formula,
        x: ValueId,
    },
    /// The gated delta rule of queries, keys, values, decays and betas. The values' heads share the key heads.
    Delta {
        /// Otherwise it is Mamba-2's scan.
        corrects: bool,
        operands: [ValueId; 5],
    },
    /// The elements from `first` on.
    Take {
        first: u64,
        x: ValueId,
    },
    Dropout {
        /// That of the model's residual stream, if there is none.
        rate: Option<f64>,
        x: ValueId,
    },
    Add([ValueId; 2]),
    /// Over each element of `space`. An input has those dimensions, the first of them, none, or (a parameter) the last.
    /// The result is summed over those of them that the value lacks, and is then FP32.
    Formula {
        formula: Formula,
        inputs: Vec<ValueId>,
        space: Vec<DimId>,
    },
    Mixture {
        mixture: Box<Mixture>,
        x: ValueId,
        /// What the router reads.
        routed: ValueId,
    },
}

/// How attention weighs its keys.
#[derive(Clone, Debug, PartialEq)]
pub struct Scores {
    /// The name by which a precision rule selects its two products, such as `attention.core`.
    pub core: String,
    /// How many keys a query sees, its own included: `i - window < j <= i`.
    pub window: Option<u64>,
    /// Multiplies Q·K before the softmax.
    pub scale: f64,
    /// A scaled score `s` becomes `cap tanh(s / cap)`.
    pub cap: Option<f64>,
    /// A query sees only its own run of this many of the document's tokens.
    pub chunk: Option<u64>,
}

/// The sizes of one attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads<'a> {
    pub heads: u64,
    pub kv_heads: u64,
    /// Of a query and a key.
    pub head_dim: u64,
    pub value_dim: u64,
    pub scores: &'a Scores,
}

impl Node {
    pub fn operands(&self) -> Vec<ValueId> {
        self.clone().operands_mut().into_iter().map(|operand| *operand).collect()
    }

    pub(crate) fn operands_mut(&mut self) -> Vec<&mut ValueId> {
        match self {
            Node::Input | Node::Position | Node::Parameter { .. } | Node::Lookup | Node::Shared { .. } => {
                vec![]
            }
            Node::Linear { x, .. }
            | Node::Norm { x, .. }
            | Node::Rotate { x, .. }
            | Node::Convolve { x, .. }
            | Node::Take { x, .. }
            | Node::Share { x, .. }
            | Node::Dropout { x, .. } => vec![x],
            Node::Mixture { x, routed, .. } => vec![x, routed],
            Node::Attention { q, k, v, sinks, .. } => [q, k, v].into_iter().chain(sinks).collect(),
            Node::LatentAttention { q, keys_values, shared, .. } => vec![q, keys_values, shared],
            Node::Delta { operands, .. } => operands.iter_mut().collect(),
            Node::Add(terms) => terms.iter_mut().collect(),
            Node::Formula { inputs, .. } => inputs.iter_mut().collect(),
        }
    }

    pub fn owns_parameters(&self) -> bool {
        matches!(
            self,
            Node::Parameter { .. }
                | Node::Linear { .. }
                | Node::Lookup
                | Node::Norm { .. }
                | Node::Convolve { .. }
                | Node::Mixture { .. }
        )
    }

    pub fn shared_name(&self) -> Option<&str> {
        if let Node::Share { name, .. } | Node::Shared { name } = self { Some(name) } else { None }
    }

    /// Of one whose heads ranks divide: an operand with all the heads, and one with the key heads that those share.
    pub fn headed(&self) -> Option<[ValueId; 2]> {
        match *self {
            Node::Attention { q: all, k, .. }
            | Node::LatentAttention { q: all, keys_values: k, .. }
            | Node::Delta { operands: [_, k, all, ..], .. } => Some([all, k]),
            _ => None,
        }
    }
}

impl Value {
    pub fn is_sum(&self) -> bool {
        matches!(&self.node, Node::Formula { space, .. } if *space != self.dims)
    }
}

impl Layer {
    pub fn value(&self, id: ValueId) -> &Value {
        &self.values[id.0]
    }

    pub fn output(&self) -> ValueId {
        ValueId(self.values.iter().rposition(|value| !matches!(value.node, Node::Share { .. })).unwrap_or(0))
    }

    pub fn dim(&self, id: DimId) -> &Dim {
        &self.dims[id.0]
    }

    pub fn size(&self, dims: &[DimId]) -> u64 {
        dims.iter().map(|&dim| self.dim(dim).size).product()
    }

    /// All of them have the same `heads` and `kv_heads`.
    pub fn attentions(&self) -> impl Iterator<Item = Heads<'_>> {
        self.values.iter().filter_map(|value| self.heads(value))
    }

    pub fn heads<'a>(&'a self, value: &'a Value) -> Option<Heads<'a>> {
        let (Node::Attention { scores, q, k, .. } | Node::LatentAttention { scores, q, keys_values: k, .. }) =
            &value.node
        else {
            return None;
        };
        let size = |of: &Value, at: usize| self.dim(of.dims[at]).size;
        let (q, k) = (self.value(*q), self.value(*k));
        let (heads, kv_heads, head_dim, value_dim) = (size(q, 0), size(k, 0), size(q, 1), size(value, 1));
        Some(Heads { heads, kv_heads, head_dim, value_dim, scores })
    }

    /// Each attention, with the module of the first `linear` after it.
    pub fn cores(&self) -> impl Iterator<Item = (Heads<'_>, &str)> {
        self.values.iter().enumerate().filter_map(|(at, value)| {
            let heads = self.heads(value)?;
            let next = self.values[at..].iter().find(|value| matches!(value.node, Node::Linear { .. }))?;
            Some((heads, next.name.as_str()))
        })
    }

    /// Whether the two give the same results from the same weights, as far as their graphs show. Labels, initial
    /// values, dropout and balancing do not count.
    pub fn computes_as(&self, other: &Layer) -> bool {
        let maths = |value: &Value| {
            let mut value = value.clone();
            let rounded = |real: &mut f64| *real = f64::from(*real as f32);
            match &mut value.node {
                Node::Parameter { init, .. } => *init = Init::Constant(0.0),
                Node::Linear { init, .. } => *init = None,
                Node::Dropout { rate, .. } => *rate = None,
                Node::Norm { eps, .. } => rounded(eps),
                Node::Rotate { rope, .. } => *rope = Rope::default(),
                Node::Attention { scores, .. } => rounded(&mut scores.scale),
                Node::LatentAttention { scores, rope, .. } => {
                    rounded(&mut scores.scale);
                    *rope = Rope::default();
                }
                Node::Mixture { mixture, .. } => {
                    rounded(&mut mixture.scale);
                    // A token that may choose from every group has no groups.
                    mixture.groups.take_if(|groups| groups.top == groups.count);
                    (mixture.balance, mixture.selection_bias) = (Balance::None, false);
                    (mixture.z_loss, mixture.capacity) = (0.0, 1.0);
                }
                Node::Input
                | Node::Position
                | Node::Lookup
                | Node::Share { .. }
                | Node::Shared { .. }
                | Node::Convolve { .. }
                | Node::Delta { .. }
                | Node::Take { .. }
                | Node::Add(_)
                | Node::Formula { .. } => {}
            }
            (value.node.owns_parameters().then_some(value.name), value.dims, value.node)
        };
        let sizes = |layer: &Layer| Vec::from_iter(layer.dims.iter().map(|dim| dim.size));
        let tables =
            |layer: &Layer| Vec::from_iter(layer.values.iter().filter_map(|value| layer.rope_table(value)));
        sizes(self) == sizes(other)
            && self.values.iter().map(maths).eq(other.values.iter().map(maths))
            && tables(self) == tables(other)
    }

    /// The RoPE of a value that has one, and the width that it turns.
    pub fn rope<'a>(&self, value: &'a Value) -> Option<(&'a Rope, u64)> {
        let (Node::Rotate { rope, x, .. } | Node::LatentAttention { rope, shared: x, .. }) = &value.node
        else {
            return None;
        };
        Some((rope, self.dim(*self.value(*x).dims.last()?).size))
    }

    pub fn rope_table(&self, value: &Value) -> Option<crate::RopeTable> {
        self.rope(value).map(|(rope, width)| rope.table(width))
    }

    /// A block has at most one.
    pub fn mixture(&self) -> Option<&Mixture> {
        self.values.iter().find_map(|value| match &value.node {
            Node::Mixture { mixture, .. } => Some(&**mixture),
            _ => None,
        })
    }
}

/// Two parts of a name, of which either may be empty.
pub fn path(prefix: &str, name: &str) -> String {
    let dot = if prefix.is_empty() || name.is_empty() { "" } else { "." };
    format!("{prefix}{dot}{name}")
}
