//! The routines that move a bucket between ranks. Each is one op on a flat run.

use shardwright_plan::op::{Collective, CollectiveKind};
use shardwright_plan::{BaseRole, Group, Op};

use crate::passes::lower::Unbound;
use crate::passes::schedule::Section;
use crate::passes::storage::Bucket;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Exchange {
    /// All that the rank has of quantised weights, before a unit reads them.
    Dequantize,
    /// ZeRO 3: the weights, before a unit reads them.
    Gather,
    /// ZeRO 2 and 3: the buffer for one micro-batch's gradient.
    Clear,
    /// The gradient, to the ranks that update each piece.
    Scatter,
    /// ZeRO 2 and 3: the rank's piece of what was scattered, to the step's.
    Accumulate,
    /// The rank's piece of the gradient, over all who hold it.
    Sum,
    /// ZeRO 1 and 2: the updated pieces.
    Publish,
}

impl Exchange {
    pub fn name(self) -> &'static str {
        match self {
            Exchange::Dequantize => "dequantize",
            Exchange::Gather => "gather",
            Exchange::Clear => "clear",
            Exchange::Scatter => "scatter",
            Exchange::Accumulate => "accumulate",
            Exchange::Sum => "sum",
            Exchange::Publish => "publish",
        }
    }

    /// For bucket `index` of a kind of unit.
    pub fn routine(self, owner: &str, index: usize, bucket: &Bucket, copies: &Group) -> Unbound {
        let mut routine = Unbound::new(owner, Section::Exchange(self));
        let shards = Group::from(bucket.shards);
        let collective = |kind, group, x, out| Op::Collective(Collective::new(kind, group, x, out));
        let (label, op) = match self {
            Exchange::Dequantize => {
                let codec = bucket.codec.expect("only a quantised bucket is decoded");
                let x = routine.piece(index, bucket, BaseRole::Weights);
                (
                    "weights",
                    Op::Dequantize { codec, x, out: routine.piece(index, bucket, BaseRole::GatheredWeights) },
                )
            }
            Exchange::Gather => {
                let x = bucket.codec.is_none().then(|| routine.piece(index, bucket, bucket.operand));
                let out = routine.whole(index, bucket, BaseRole::GatheredWeights);
                ("weights", collective(CollectiveKind::AllGather, shards, x, out))
            }
            Exchange::Clear => {
                ("gradients", Op::Zero { out: routine.whole(index, bucket, bucket.added_role()) })
            }
            Exchange::Scatter => {
                let out = routine.whole(index, bucket, bucket.added_role());
                ("gradients", collective(CollectiveKind::ReduceScatter, shards, None, out))
            }
            Exchange::Accumulate => {
                let out = routine.piece(index, bucket, BaseRole::Gradients);
                (
                    "gradients",
                    Op::Add { a: out, b: routine.piece(index, bucket, BaseRole::LocalGradients), out },
                )
            }
            Exchange::Sum => {
                let out = routine.piece(index, bucket, BaseRole::Gradients);
                ("gradients", collective(CollectiveKind::AllReduce, copies.clone(), None, out))
            }
            Exchange::Publish => {
                let out = routine.whole(index, bucket, bucket.operand);
                ("weights", collective(CollectiveKind::AllGather, shards, None, out))
            }
        };
        routine.push(label, op);
        routine
    }
}
