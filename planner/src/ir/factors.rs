//! The mesh as one kind of unit sees it. Attention's heads are `kv_heads x group`, so the tensor and context axes each
//! factor into a factor that splits key heads and one that splits the queries of a key head.

use shardwright_plan::{Mesh, Span};
use shardwright_spec::{Block, Model};

use super::Axis;
use crate::layout::heads::{folded_ranks, heads, split};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// What is left of `cp` when heads run out: attention's queries stay split by token, and its keys are gathered.
    Folded,
    /// Splits tokens, but for attention and the delta rule, where it splits this dimension.
    Context(Axis),
    /// Splits the weights that have this dimension, and those of the MLP and the vocabulary.
    Tensor(Axis),
}

#[derive(Clone, Copy, Debug)]
pub struct Factor {
    pub role: Role,
    pub ranks: Span,
}

/// Those of more than one rank, the slowest first, which is also the order in which they split tokens.
pub fn of(model: &Model, block: Option<&Block>, mesh: Mesh) -> Vec<Factor> {
    let (folded, context) = mesh.context().factor(mesh.cp / folded_ranks(model, mesh.tp, mesh.cp));
    let sharing = block.and_then(heads).and_then(|heads| {
        let (tensor, left) = split(heads, mesh.tp)?;
        Some((tensor, split(left, context.size)?.0))
    });
    let (tensor_sharing, context_sharing) = sharing.unwrap_or((1, 1));
    let (context, tensor) = (context.factor(context_sharing), mesh.tensor().factor(tensor_sharing));
    let factors = [
        (Role::Folded, folded),
        (Role::Context(Axis::KvHeads), context.0),
        (Role::Context(Axis::Group), context.1),
        (Role::Tensor(Axis::KvHeads), tensor.0),
        (Role::Tensor(Axis::Group), tensor.1),
    ];
    factors
        .into_iter()
        .filter(|(_, ranks)| !ranks.is_one())
        .map(|(role, ranks)| Factor { role, ranks })
        .collect()
}
