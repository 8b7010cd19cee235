//! Shapes as named, factored dimensions, and each op's einsum-like signature over them.
//! Two dimensions are the same only if their names are: equal sizes prove nothing.

use std::collections::BTreeMap;
use std::fmt;

use shardwright_plan::Op;
use shardwright_plan::op::{Routing, partial_rows, stats_cols};

use super::{Graph, ValueId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    Tokens,
    Hidden,
    KvHeads,
    /// The query heads that share a key head.
    Group,
    /// Any other that no rank has only a part of, such as a head's elements.
    Whole,
    /// An adapter's rank.
    Adapter,
    /// What tensor parallelism splits besides heads: the last dimension of a shape, or one that another follows.
    Width,
    Runs,
    /// Of size 1. It marks the result of a sum, which is FP32.
    Sum,
    Experts,
    ExpertFfn,
    /// A router's logits.
    Routes,
    /// What it counts for each expert.
    Load,
    /// The experts that a token chose.
    Choices,
    /// One number, padded to a vector.
    Scalar,
    /// What a head reads or writes for each target, beyond one number.
    Fields,
    /// With its padding.
    Vocab,
    Positions,
    Rotary,
    /// Which of several equal matrices that lie side by side.
    Stack,
    /// Unequal matrices side by side.
    Joined,
    /// What an FP8 GEMM sums over, with its padding.
    Packed,
    Partials,
    PaddedTokens,
    Scratch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dim {
    pub axis: Axis,
    pub size: u64,
}

impl Axis {
    /// Whether tensor parallelism splits it.
    pub fn is_split(self) -> bool {
        matches!(self, Axis::KvHeads | Axis::Group | Axis::Width | Axis::Runs | Axis::Vocab)
    }

    pub fn of(self, size: u64) -> Dim {
        Dim { axis: self, size }
    }
}

/// A matrix whose rows and columns are each a product of dimensions, the slowest first. An empty product is 1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub rows: Vec<Dim>,
    pub cols: Vec<Dim>,
}

impl Shape {
    pub fn new(rows: &[Dim], cols: &[Dim]) -> Self {
        Shape { rows: rows.to_vec(), cols: cols.to_vec() }
    }

    pub fn has(&self, axis: Axis) -> bool {
        self.rows.iter().chain(&self.cols).any(|dim| dim.axis == axis)
    }

    pub fn is_split(&self) -> bool {
        self.rows.iter().chain(&self.cols).any(|dim| dim.axis.is_split())
    }

    pub fn row_count(&self) -> u64 {
        product(&self.rows)
    }

    pub fn col_count(&self) -> u64 {
        product(&self.cols)
    }

    pub fn elements(&self) -> u64 {
        self.row_count().saturating_mul(self.col_count())
    }
}

fn product(dims: &[Dim]) -> u64 {
    dims.iter().fold(1, |count, dim| count.saturating_mul(dim.size))
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = |dims: &[Dim]| match dims {
            [] => "1".to_string(),
            _ => dims.iter().map(|dim| format!("{:?}={}", dim.axis, dim.size)).collect::<Vec<_>>().join(" "),
        };
        write!(f, "[{}, {}]", side(&self.rows), side(&self.cols))
    }
}

/// Each operand as `field:rows,columns`. A small letter is one dimension and a capital a run of any length. `?` marks
/// a side that the operand may lack, to be repeated. A letter that a result lacks is summed over. `p` and `s` follow
/// from the tokens `T`: the rows of a norm's partial sums, and the columns of attention's statistics. `U` is
/// the tokens as keys, which no layout splits.
fn signature<T>(op: &Op<T>) -> &'static str {
    match op {
        Op::Zero { .. } => "out:R,C",
        Op::Copy { .. } | Op::Scale { .. } => "x:T,N out:T,N",
        Op::Dropout { .. } => "x:T,N noise:T, key:, out:T,N",
        Op::Add { .. } => "a:T,N b:T?,N out:T,N",
        Op::ColumnSum { .. } => "x:R,N out:,N",
        Op::Embed { .. } => "ids:T, table:V,N out:T,N",
        Op::EmbedGrad { .. } => "ids:T, order:T, dy:T,N table:V,N",
        Op::Matmul(op) => match (op.transpose_a, op.transpose_b) {
            (false, false) => "a:M,K b:K,N bias:,N addend:M,N out:M,N",
            (false, true) => "a:M,K b:N,K bias:,N addend:M,N out:M,N a_factors:A,B b_factors:C,D packed:y,z",
            (true, false) => "a:K,M b:K,N bias:,N addend:M,N out:M,N",
            // The two are padded along different sides.
            (true, true) if op.scales.is_some() => "",
            (true, true) => "a:K,M b:N,K bias:,N addend:M,N out:M,N",
        },
        Op::Norm(_) => "weight:,D bias:,D x:T,N addend:T,N gate:T,N out:T,N",
        Op::NormGrad(_) => "weight:,D x:T,N dy:T,N addend:T,N gate:T,N dgate:T,N out:T,N dx:T,N partials:p,D",
        Op::Rope(_) => "positions:T, table:q,r weight:,d x:T,Hd out:T,Hd",
        Op::RopeGrad(_) => "positions:T, table:q,r weight:,d x:T,Hd dy:T,Hd dx:T,Hd partials:p,d",
        // These come after sharding, with every shape given. The plan's verifier checks them.
        Op::Fp8(_) => "",
        Op::Head(op) if op.fp8.is_some() => "",
        Op::Experts(op) if op.fp8.is_some() => "",
        // The spec has checked a formula's shapes, and gives that of its result.
        Op::Map(_) => "",
        Op::Columns { .. } => "x:T,N out:T,M",
        Op::LatentHeads(_) => {
            "positions:T, table:q,r queries:T,hd keys_values:T,hj shared:T,S q:T,hd k:T,hd v:T,he"
        }
        Op::Attention(_) => {
            "noise:U, key:, positions:U, q:T,Gd k:U,hd v:U,he sinks:T,G out:T,Ge stats:G,s long:l,m"
        }
        Op::AttentionGrad(_) => {
            "noise:U, key:, positions:U, remaining:U, q:T,Gd k:U,hd v:U,he out:T,Ge stats:G,s \
             dy:T,Ge dq:T,Gd dk:U,hd dv:U,he sinks:T,G dsinks:T,G scratch:G,s partial_kv:U,w pairs:y,z long:l,m"
        }
        // A sampler's ops come last, with every shape given.
        Op::Decode(_) => "",
        Op::Convolve(_) => {
            "positions:T, x:T,N weight:N,k out:T,N dy:T,N bias:,N dweight:N,k dbias:,N scratch:,w"
        }
        Op::Delta(_) => {
            "positions:T, remaining:T, q:T,hd k:T,hd v:T,Ge decay:T,G beta:T,G out:T,Ge saved:,k scratch:,w \
             dy:T,Ge dqueries:T,hd dkeys:T,hd ddecay:T,G dbeta:T,G"
        }
        Op::GatedMatmul { .. } => "x:T,K weight:jF,K gate_up:T,jF out:T,F",
        Op::GatedMatmulGrad { .. } => "dy:T,K weight:K,F gate_up:T,jF dgate_up:T,jF out:T,F",
        Op::Head(_) => {
            "x:T,K weight:v,K bias:,v rows:T, targets:T, logprobs:T, losses:T, correct:T, scratch:,w \
             weights:T, dx:T,K dweight:v,L dbias:,v extra0:T,A extra1:T,B extra2:T,C extra3:T,D \
             narrow:T,r adapter:v,r dnarrow:T,r"
        }
        Op::SumSquares { .. } => "x:R,C partials:,q",
        Op::ClipScale { .. } => "partials:,Q max_norm:,c out:,c",
        Op::Muon(_) => "",
        Op::AdamW(_) => {
            "hyper:,h clip:,c gradient:R,C weight:R,C first_moment:R,C second_moment:R,C compute:R,C"
        }
        Op::Routing(Routing::DocumentLoad { .. }) => "choices:U,c positions:U, remaining:U, out:U,l",
        Op::Routing(Routing::Spread { .. }) => "choices:T,c narrow:T,c wide:T,e",
        Op::Routing(_) => {
            "logits:T,e balance:,l live:T, choices:T,c weights:T,c dweights:T,c dlogits:T,e load:T?,l out:T,w \
             routing:T,R first:,"
        }
        Op::Experts(_) => {
            "x:T,h choices:T,c weights:T,c gate:ef,h up:ef,h down:eh,f out:T,h saved:,k scratch:,w \
             dy:T,h dweights:T,c dgate:ef,h dup:ef,h ddown:eh,f \
             gate_bias:e,f up_bias:e,f dgate_bias:e,f dup_bias:e,f \
             up_a:er,h gate_b:ef,r up_b:ef,r down_a:er,f down_b:eh,r \
             dup_a:er,h dgate_b:ef,r dup_b:ef,r ddown_a:er,f ddown_b:eh,r"
        }
        Op::Ferry(_) => "choices:A,c saved:,k scratch:,w x:R,h out:S,h",
        Op::Frame(_) => "before:B,C own:R,D after:A,E whole:S,F",
        Op::Relay(_) => "ends:R,C out:S,D states:S,V dstates:R,V",
        Op::Splice(_) => "head:H,C tail:R,C whole:S,C",
        Op::Collective(_) | Op::Shuffle { .. } | Op::Piece { .. } | Op::Dequantize { .. } => "x:R,C out:S,D",
    }
}

/// The rows and the columns of one operand.
pub fn pattern<T>(op: &Op<T>, field: &str) -> Option<(&'static str, &'static str)> {
    signature(op).split(' ').find_map(|entry| entry.strip_prefix(field)?.strip_prefix(':'))?.split_once(',')
}

#[derive(Default)]
struct Letters(BTreeMap<char, Vec<Dim>>);

impl Letters {
    /// Binds the letters of one side. It holds at most one capital, which takes what the others leave.
    fn unify(&mut self, pattern: &str, mut dims: &[Dim]) -> Option<()> {
        if pattern.ends_with('?') && dims.is_empty() {
            return Some(());
        }
        let pattern = pattern.trim_end_matches('?');
        let run = dims.len().checked_sub(pattern.chars().filter(char::is_ascii_lowercase).count())?;
        for letter in pattern.chars() {
            let (taken, rest) = dims.split_at_checked(if letter.is_ascii_lowercase() { 1 } else { run })?;
            dims = rest;
            if letter == 'T' {
                let tokens = product(taken);
                self.0.entry('p').or_insert(vec![Axis::Partials.of(partial_rows(tokens))]);
                self.0.entry('s').or_insert(vec![Axis::PaddedTokens.of(stats_cols(tokens))]);
            }
            (self.0.entry(letter).or_insert_with(|| taken.to_vec()) == taken).then_some(())?;
        }
        dims.is_empty().then_some(())
    }

    fn expand(&self, pattern: &str) -> Option<Vec<Dim>> {
        let runs: Option<Vec<_>> = pattern.chars().map(|letter| self.0.get(&letter).cloned()).collect();
        Some(runs?.concat())
    }
}

/// Checks the shapes that an op's operands have against its signature, and returns those that they lack.
pub(super) fn infer(graph: &Graph, op: &Op<ValueId>) -> Result<Vec<(ValueId, Shape)>, String> {
    if signature(op).is_empty() {
        return Ok(Vec::new());
    }
    let mut letters = Letters::default();
    let mut unknown = Vec::new();
    for (field, _, &value) in op.operands() {
        let (rows, cols) = pattern(op, field).ok_or_else(|| format!("the signature lacks `{field}`"))?;
        match &graph.value(value).shape {
            Some(shape) => {
                letters
                    .unify(rows, &shape.rows)
                    .and_then(|()| letters.unify(cols, &shape.cols))
                    .ok_or_else(|| format!("`{field}` is {shape}, which does not fit `{}`", signature(op)))?
            }
            None => unknown.push((field, value, rows, cols)),
        }
    }
    let complete = |(field, value, rows, cols)| match (letters.expand(rows), letters.expand(cols)) {
        (Some(rows), Some(cols)) => Ok((value, Shape { rows, cols })),
        _ => Err(format!("nothing gives `{field}` its shape")),
    };
    unknown.into_iter().map(complete).collect()
}
