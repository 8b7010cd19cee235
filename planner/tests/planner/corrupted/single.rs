//! The checks that a plan for one device can fail.

use shardwright_plan::cuda::{Arg, Blocks, Launch};

use super::*;
use crate::GPT2;

#[track_caller]
fn check<T>(damage: impl FnOnce(&mut Body) -> T, expected: &str) {
    refused(&plan(&qwen(""), &flags!(seq = 16)).body, damage, expected);
}

fn home(body: &mut Body, index: usize) -> &mut Home {
    &mut body.state.parameters[index].homes[0]
}

#[test]
fn sizes_and_ids() {
    check(|b| b.mesh.tp = 0, "the mesh has an axis of size 0");
    check(|b| b.mesh.pp = 2, "there are 1 stages, and pp is 2");
    check(|b| b.stages[0].slots = 0, "the schedule needs 1 slots");
    check(|b| b.batch.seq = u64::MAX, "tokens in a micro-batch");
    let endless = |b: &mut Body| (0..18).for_each(|_| calls(b, Program::Forward).extend_from_within(..));
    check(endless, "ops; they can run 4194304");
    check(|b| b.routines[1].labels.pop(), "ops and 0 labels");
    check(|b| calls(b, Program::Forward)[1].routine = RoutineId(99), "layers.0: routine 99 does not exist");
    check(|b| calls(b, Program::Forward)[1].bindings.pop(), "and the call binds");
    check(
        |b| b.stages[0].programs.push(Listing { program: Program::Score, chunk: 0, calls: Vec::new() }),
        "program score appears twice",
    );
    check(|b| calls(b, Program::Score).clear(), "program score runs the head 0 times, not 1");
    check(
        |b| edit(b, "b.forward", "mlp_norm", "x", |x| x.base = BaseId(40)),
        "base 40, which does not exist",
    );
}

#[test]
fn operands() {
    let norm = |field, change: fn(&mut Tensor)| {
        move |b: &mut Body| edit(b, "b.forward", "attention_norm", field, change)
    };
    check(
        norm("x", |x| x.offset = 16),
        "routine b.forward: attention_norm (norm): `x` ends at byte 1040 of a base of 1024",
    );
    check(norm("x", |x| x.stride = u64::MAX), "`x` is too large");
    check(norm("x", |x| x.stride = 8), "`x` has a stride below its width");
    check(norm("x", |x| x.rows = 0), "`x` is empty");
    check(norm("out", |out| out.offset += 2), "`out` is not aligned to 16 bytes");
    check(norm("out", |out| out.stride += 1), "`out` is not aligned to 16 bytes");
    check(norm("out", |out| out.dtype = DType::I32), "`out` is i32");
    check(norm("weight", |weight| weight.cols = 24), "`weight`'s 24 columns do not divide 32");
    check(|b| edit(b, "head.score", "lm", "scratch", |scratch| scratch.cols -= 1), "and a chunk needs");
    check(|b| edit(b, "b.input_gradient", "attention", "dq", |dq| dq.stride += 8), "`dq` is not dense");
}

/// Tables, and the head's scratch, may have any number of rows.
#[test]
fn every_operand_of_every_op_has_its_shape_and_type_checked() {
    let mut names = std::collections::BTreeSet::new();
    let biased =
        qwen("").replace("swiglu(64)", "swiglu(64, bias = true)").replace("tied = true", "bias = true");
    for source in [&qwen(""), &biased, GPT2] {
        let body = plan(source, &flags!(seq = 16)).body;
        let unfused = plan(source, &flags!(seq = 16, fusion = false)).body;
        for op in body.routines.iter().chain(&unfused.routines).flat_map(|routine| &routine.ops) {
            names.insert(op.name());
            assert_eq!(check_op(op), Ok(()));
            for (field, _, &old) in op.operands() {
                let refused = |new| {
                    check_op(&op.map(|name, _, &tensor| if name == field { new } else { tensor })).is_err()
                };
                let any_size = matches!(
                    (op.name(), field),
                    ("zero", _) | ("sum_squares", "x") | ("clip_scale", "partials")
                );
                let any_rows =
                    matches!((op.name(), field), (_, "table") | ("head", "scratch") | ("column_sum", "x"));
                let other = if old.dtype == DType::I32 { DType::F32 } else { DType::I32 };
                let place = format!("{} {field}", op.name());
                assert!(any_size || refused(Tensor { cols: old.cols - 1, ..old }), "{place}");
                assert!(any_size || any_rows || refused(Tensor { rows: old.rows + 1, ..old }), "{place}");
                assert!(op.name() == "zero" || refused(Tensor { dtype: other, ..old }), "{place}");
            }
        }
    }
    assert_eq!(names.len(), 20, "{names:?}");
}

#[test]
fn aliasing_and_writes_out_of_turn() {
    let onto = |name, label, moved, other, shift: u64| {
        move |b: &mut Body| {
            let other = operand(b, name, label, other);
            edit(b, name, label, moved, |tensor| *tensor = Tensor { offset: other.offset + shift, ..other });
        }
    };
    check(onto("b.forward", "mlp_norm", "out", "x", 0), "`out` overlaps `x`");
    // In place is allowed here, but only on the very same view.
    check(onto("b.forward", "attention.q_rope", "out", "x", 16), "`out` overlaps `x`");
    let recast = |name, from, to| {
        move |b: &mut Body| {
            let base = base(routine(b, name), from);
            routine(b, name).bases[base].role = to;
        }
    };
    check(
        recast("b.forward", BaseRole::Saved, BaseRole::Weights),
        "weights cannot be written so in the forward phase",
    );
    check(recast("b.forward", BaseRole::Output, BaseRole::Input), "input cannot be written");
    check(recast("b.input_gradient", BaseRole::Scratch, BaseRole::Gradients), "gradients cannot be written");
    check(
        recast("b.update", BaseRole::Weights, BaseRole::Gradients),
        "gradients cannot be written so in the update",
    );
    check(
        |b| routine(b, "b.update").phase = Phase::WeightGradient,
        "cannot be read so in the weight_gradient phase",
    );
    check(
        |b| {
            if let Op::Matmul(op) = op(b, "b.weight_gradient", "mlp.down") {
                op.accumulate = false;
            }
        },
        "gradients cannot be written so in the weight_gradient phase",
    );
    check(
        |b| {
            let update = calls(b, Program::Update).pop().unwrap();
            calls(b, Program::Forward).push(update);
        },
        "program forward: head: head.update is of the update phase",
    );
}

#[test]
fn the_arena() {
    use {BaseRole::*, Program::Forward};
    check(|b| b.stages[0].arena_bytes -= 256, "and the arena at");
    check(|b| b.stages[0].regions[1].offset += 256, "and the one before ends at");
    check(|b| b.stages[0].regions[0].category = Category::Workspace, "there are several workspaces");
    check(
        |b| rebind(b, (Forward, 1, Saved), (Forward, 1, ComputeWeights)),
        "not inside a region of activations",
    );
    check(|b| binding(b, Forward, 1, Saved).offset = u64::MAX, "not inside a region of activations");
    check(|b| binding(b, Forward, 1, Saved).offset += 16, "is not aligned");
    check(|b| rebind(b, (Forward, 1, Output), (Forward, 1, Input)), "input overlaps output");
    check(|b| binding(b, Forward, 1, Scratch).slot_stride = 256, "all slots share scratch");
    check(|b| b.stages[0].slots = 2, "the slots do not fit their region");
    check(
        |b| b.stages[0].columns[0].at.offset = 0,
        "column token: bytes 0..64 are not inside a region of batch",
    );
    check(|b| b.stages[0].columns[1].at = b.stages[0].columns[0].at, "column token overlaps column position");
    check(|b| b.stages[0].max_norm = 0, "max_norm: bytes 0..8 are not inside a region of control");
    check(
        |b| {
            let Constant::RopeTable { positions, .. } = &mut b.stages[0].constants[0];
            *positions = u64::MAX;
        },
        "a RoPE table: bytes",
    );
}

#[test]
fn indices_come_from_the_right_columns() {
    check(|b| b.stages[0].columns.remove(0), "embedding: an operand is not the whole of column token");
    check(|b| b.batch.micro_batch = 2, "an operand is not the whole of column token");
    check(|b| b.batch.vocab = 129, "`table` has 128 rows, and the ids run to 129");
    check(|b| b.batch.vocab = 101, "`vocab` is 100, and the targets run to 101");
    check(|b| b.stages[0].constants.clear(), "`table` is not a RoPE table of 16 positions");
    check(
        |b| {
            let remaining = operand(b, "b.input_gradient", "attention", "remaining");
            edit(b, "b.input_gradient", "attention", "positions", |positions| *positions = remaining);
        },
        "an operand is not the whole of column position",
    );
}

#[test]
fn state_and_its_update() {
    check(
        |b| b.state.parameters[1].name = "embedding.weight".into(),
        "two parameters are named embedding.weight",
    );
    check(|b| b.state.parameters[0].homes[0].stage = 1, "is on stage 1, which does not exist");
    check(|b| home(b, 0).bucket = 9, "embedding.weight: it is in bucket 9, which does not exist");
    check(|b| home(b, 0).first = 8, "embedding.weight: it ends at element 4104 of a bucket of 4096");
    check(|b| b.stages[0].buckets[0].elements = u64::MAX, "weights of bucket 0: bytes 0..");
    check(|b| b.stages[0].buckets[1].weight.offset = 0, "bucket 0 overlaps bucket 1");
    check(|b| home(b, 2).first = 0, "state: layers.0.attention_norm.weight overlaps layers.0.");
    check(
        |b| home(b, 0).hyper = Some(0),
        "hyper of embedding.weight: bytes 0..48 are not inside a region of control",
    );
    check(|b| home(b, 1).hyper = Some(b.stages[0].max_norm), "is not in the region of the others");
    check(
        |b| b.hugging_face.as_mut().unwrap().tensors.pop(),
        "Hugging Face names: there are 23 for 24 parameters",
    );
    check(
        |b| b.hugging_face.as_mut().unwrap().tensors[0].first_row = 1,
        "embedding.weight is not inside its tensor",
    );
    check(|b| calls(b, Program::Prepare).clear(), "the gradient of embedding.weight is not zeroed");
    check(|b| calls(b, Program::Backward).remove(1), "nothing adds to the gradient of norm.weight");
    check(|b| calls(b, Program::Update).remove(3), "the gradient of norm.weight is not in the norm");
    check(|b| calls(b, Program::Update).remove(4), "embedding is updated unclipped");
    check(|b| calls(b, Program::Update).pop(), "norm.weight is not updated");
    check(
        |b| calls(b, Program::Update).extend_from_within(..1),
        "the gradient norm: embedding overwrites squares",
    );
    check(|b| calls(b, Program::Update).extend_from_within(8..), "a weight of head is updated twice");
    check(|b| b.state.parameters[0].training = None, "it and its home disagree on whether it trains");
    check(
        |b| (b.state.parameters.remove(1), b.hugging_face = Err(String::new())),
        "layers.0 updates a weight that is not a trainable parameter",
    );
    check(|b| b.optimizer.beta1 = 1.5, "a beta is outside [0, 1)");
    check(|b| b.stages[0].gradient_norm += 16, "clipping is not where the host looks for it");
}

#[test]
fn reads_find_what_was_written_for_them() {
    use BaseRole::*;
    use Program::{Backward, Forward};
    let drop_op = |name, index| {
        move |b: &mut Body| {
            routine(b, name).ops.remove(index);
            routine(b, name).labels.remove(index)
        }
    };
    check(drop_op("b.forward", 0), "program forward: layers.0: attention.qkv: `a`: byte");
    // Without it, only Q's columns of the joined gradient are missing.
    check(drop_op("b.input_gradient", 6), "program backward: layers.1: attention.qkv: `a`: byte");
    check(|b| calls(b, Backward).swap(2, 3), "was never written in this shape, or has been overwritten");
    // One layer's deferred values are overwritten by the next one's.
    check(|b| calls(b, Backward).swap(3, 4), "program backward: layers.1: mlp.down:");
    check(
        |b| {
            [(Forward, 2), (Backward, 2), (Backward, 3)]
                .map(|(p, call)| rebind(b, (p, call, Saved), (Forward, 1, Saved)))
        },
        "layers.0: mlp.down: `gate_up`: it is read as saved, but holds what layers.1 wrote as saved",
    );
    check(
        |b| rebind(b, (Forward, 3, Input), (Forward, 2, Input)),
        "it is read as input, but holds what layers.0 wrote",
    );
    // Scratch does not outlive a program.
    check(
        |b| {
            let offset =
                b.stages[0].regions_of(Category::Scratch).map(|r| r.offset + r.bytes - 1024).sum::<u64>();
            *binding(b, Forward, 2, Output) = Binding::fixed(offset / 256 * 256);
            rebind(b, (Forward, 3, Input), (Forward, 2, Output));
        },
        "program backward: head: norm: `x`: byte",
    );
}

#[test]
fn the_cuda_table() {
    let mut sound = plan(&qwen(""), &flags!(seq = 16)).body;
    with_kernels(&mut sound);
    assert_eq!(verify(&sound), Ok(()));
    let launch = |kernel, blocks, arg| {
        move |b: &mut Body| {
            with_kernels(b)[0].launches[0] =
                Launch::Kernel { kernel: KernelId(kernel), blocks, args: vec![arg] }
        }
    };
    let outside = Tensor::dense(BaseId(0), 1 << 30, DType::F32, 1, 1);
    check(|b| with_kernels(b).pop(), "CUDA table: it covers 0 ops of the 1 in routine gradients.prepare");
    check(|b| (with_kernels(b).len(), b.cuda.routines.pop()), "routines of");
    check(|b| (with_kernels(b).len(), b.cuda.kernels[0].threads = 2048), "kernel any has 2048 threads");
    check(|b| with_kernels(b)[0].launches.clear(), "nothing is launched");
    check(|b| with_kernels(b)[0].per_chunk.push(Launch::Zero(outside)), "only the head has chunks");
    check(|b| with_kernels(b)[0].launches.push(Launch::Zero(outside)), "`out` ends at byte 1073741828");
    check(launch(1, Blocks::Fixed(1), Arg::Pointer(None)), "kernel 1 does not exist");
    check(launch(0, Blocks::Fixed(0), Arg::Pointer(None)), "a kernel has no blocks");
    check(launch(0, Blocks::Fixed(1), Arg::ChunkRows), "a launch outside the chunks depends on one");
    check(launch(0, Blocks::Fixed(1), Arg::Pointer(Some(outside))), "`argument` ends at byte 1073741828");
}
