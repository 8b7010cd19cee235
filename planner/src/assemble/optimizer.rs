//! The routines that run once a step: zeroing the gradients, taking their norm, and AdamW.

use shardwright_plan::op::{AdamW, Collective, CollectiveKind, SQUARE_PARTIALS, ShardedSlice};
use shardwright_plan::{BaseRole, DType, Decay, HYPER_WIDTH, Op, Optimizer, RateSchedule, Span, Tensor};
use shardwright_spec::{Curve, Train};

use crate::passes::lower::{Key, Unbound};
use crate::passes::schedule::Section;
use crate::passes::storage::{Bucket, Storage};

const WORD_BYTES: u64 = 4;
pub const HYPER_BYTES: u64 = HYPER_WIDTH * WORD_BYTES;

/// The gradients lie in one region, and zero has the same bits in every type, so one op clears them all.
pub fn prepare(gradient_bytes: u64) -> Unbound {
    let mut routine = Unbound::new("gradients", Section::Prepare);
    let out = routine.dense(Key::AllGradients, 0, DType::F32, 1, gradient_bytes / WORD_BYTES);
    routine.push("gradients", Op::Zero { out });
    routine
}

pub fn squares(owner: &str, index: usize, bucket: &Bucket, copies: u32) -> Unbound {
    let mut routine = Unbound::new(owner, Section::Squares);
    let x = routine.piece(index, bucket, BaseRole::Gradients);
    let partials = routine.dense(Key::Squares(index), 0, DType::F32, 1, SQUARE_PARTIALS);
    routine.push("gradients", Op::SumSquares { copies, x, partials });
    routine
}

/// For a stage that trains `buckets`. Stages differ in that count, so each adds its rows up before they meet.
pub fn clip(buckets: u64, world: Span) -> Unbound {
    let mut routine = Unbound::new("gradients", Section::Clip);
    let partials = if world.is_one() {
        routine.dense(Key::AllSquares, 0, DType::F32, 1, buckets * SQUARE_PARTIALS)
    } else {
        let out = routine.dense(Key::SquareSum, 0, DType::F32, 1, SQUARE_PARTIALS);
        routine.push("gradient_norm", Op::Zero { out });
        if buckets > 0 {
            let x = routine.dense(Key::AllSquares, 0, DType::F32, buckets, SQUARE_PARTIALS);
            routine.push("gradient_norm", Op::ColumnSum { x, out });
        }
        let sum = Collective::new(CollectiveKind::AllReduce, world.into(), None, out);
        routine.push("gradient_norm", Op::Collective(sum));
        out
    };
    let (max_norm, out) = (routine.dense(Key::MaxNorm, 0, DType::F32, 1, 2), clip_result(&mut routine));
    routine.push("gradient_norm", Op::ClipScale { partials, max_norm, out });
    routine
}

pub fn clip_result(routine: &mut Unbound) -> Tensor {
    routine.dense(Key::Clip, 0, DType::F32, 1, 2)
}

/// The bucket's parameters have a row of `Hyper` each, in order.
pub fn update(owner: &str, index: usize, storage: &Storage) -> Unbound {
    let (mut routine, bucket) = (Unbound::new(owner, Section::Update), &storage.buckets[index]);
    for (row, (slot, first)) in (0..).zip(storage.members(index)) {
        let slot = &storage.slots[slot];
        // Then an element's index in the arena is its index in the tensor.
        let unpadded = slot.slice.0[1..].iter().all(|extent| extent.local == extent.size);
        let whole = unpadded
            && !slot.short_moments
            && bucket.shards.is_one()
            && slot.slice.0.iter().all(|extent| extent.ranks.is_one());
        let mut state = |role| {
            let (dtype, (rows, cols)) = (*bucket.types.get(&role)?, slot.matrix());
            Some(match whole {
                true => routine.dense(Key::State(role, index), first * dtype.bytes(), dtype, rows, cols),
                false => routine.piece(index, bucket, role),
            })
        };
        let [gradient, weight, first_moment, second_moment] =
            [BaseRole::Gradients, BaseRole::Weights, BaseRole::FirstMoments, BaseRole::SecondMoments]
                .map(|role| state(role).expect("a trainable parameter has all its state"));
        let op = AdamW {
            part: (!whole).then(|| ShardedSlice { shards: bucket.shards, first, slice: slot.slice.clone() }),
            compute: state(BaseRole::ComputeWeights),
            hyper: routine.dense(Key::Hyper(index), row * HYPER_BYTES, DType::F32, 1, HYPER_WIDTH),
            clip: clip_result(&mut routine),
            gradient,
            weight,
            first_moment,
            second_moment,
        };
        routine.push(&slot.name, Op::AdamW(op));
    }
    routine
}

pub fn settings(train: &Train) -> Optimizer {
    let (adamw, schedule) = (train.optimizer, train.schedule.unwrap_or_default());
    let decay = match schedule.curve {
        Curve::Constant => Decay::Constant,
        Curve::Linear => Decay::Linear,
        Curve::Cosine => Decay::Cosine,
        Curve::Wsd { cooldown } => Decay::Wsd { cooldown },
    };
    Optimizer {
        lr: adamw.lr,
        weight_decay: adamw.weight_decay,
        beta1: adamw.betas.0,
        beta2: adamw.betas.1,
        eps: adamw.eps,
        clip: train.clip,
        schedule: RateSchedule {
            decay,
            warmup_steps: schedule.warmup,
            total_steps: schedule.steps,
            floor: schedule.floor,
        },
    }
}
