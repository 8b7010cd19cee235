//! The checks that only a plan for several ranks can fail.

use shardwright_plan::Program::*;
use shardwright_plan::op::{Collective, CollectiveKind, Shuffle};
use shardwright_planner::Overrides;

use super::*;

/// Four layers and a tied head.
fn sound(flags: Overrides) -> Body {
    plan(&qwen("").replace("b * 2", "b * 4"), &Overrides { seq: Some(16), ..flags }).body
}

/// The index of a unit's first call of a routine whose name holds `name`.
fn position(body: &Body, stage: usize, program: Program, unit: &str, name: &str) -> usize {
    let is = |call: &Call| call.unit == unit && body.routines[call.routine.0 as usize].name.contains(name);
    body.stages[stage].calls(program, 0).iter().position(is).expect(name)
}

fn call<'a>(body: &'a mut Body, program: Program, unit: &str, name: &str) -> &'a mut Call {
    let at = position(body, 0, program, unit, name);
    &mut calls(body, program)[at]
}

/// Every op of this name.
fn each(body: &mut Body, name: &str, change: impl Fn(&mut Op)) {
    body.routines
        .iter_mut()
        .flat_map(|routine| &mut routine.ops)
        .filter(|op| op.name() == name)
        .for_each(change);
}

/// Every collective in the routines whose name holds `name`.
fn collectives(body: &mut Body, name: &str, change: impl Fn(&mut Collective)) {
    let routines = body.routines.iter_mut().filter(|routine| routine.name.contains(name));
    for op in routines.flat_map(|routine| &mut routine.ops) {
        if let Op::Collective(op) = op {
            change(op);
        }
    }
}

/// On one stream calls can be moved and dropped, with no `after` to mend.
fn serial(mut body: Body) -> Body {
    for listing in body.stages.iter_mut().flat_map(|stage| &mut stage.programs) {
        listing.calls.iter_mut().for_each(|call| (call.stream, call.after) = (Stream::Compute, None));
    }
    assert_eq!(verify(&body), Ok(()));
    body
}

fn without(program: Program, unit: &'static str, name: &'static str) -> impl Fn(&mut Body) -> Call {
    move |b| {
        let at = position(b, 0, program, unit, name);
        calls(b, program).remove(at)
    }
}

fn twice(program: Program, unit: &'static str, name: &'static str) -> impl Fn(&mut Body) {
    move |b| {
        let (at, again) = (position(b, 0, program, unit, name), call(b, program, unit, name).clone());
        calls(b, program).insert(at, again);
    }
}

#[test]
fn spans_groups_and_slices() {
    let body = &sound(flags!(tp = 2, sp = true, cp = 2, dp = 2));
    let regroup = |spans: &'static [(u32, u32)]| {
        let group = Group(spans.iter().map(|&(stride, size)| Span { stride, size }).collect());
        move |b: &mut Body| collectives(b, "gradients", |op| op.group = group.clone())
    };
    refused(body, |b| b.mesh.dp = 1 << 20, "the mesh has over 1048576 ranks");
    refused(body, regroup(&[(0, 2)]), "2 ranks, 0 apart, are not a span");
    refused(body, regroup(&[(2, 2), (1, 2)]), "the spans of group 2@2x2@1 are not separate digits in order");
    refused(body, regroup(&[(1, 3)]), "span 3@1 does not divide a stage's 8 ranks");
    refused(body, regroup(&[(3, 4)]), "group 4@3 does not divide a stage's 8 ranks");
    refused(body, regroup(&[(1, 16)]), "group 16@1 reaches stage 1, which does not exist");
    refused(body, regroup(&[]), "the group has one member");
    let head = |span| {
        move |b: &mut Body| {
            each(b, "head", |op| {
                if let Op::Head(op) = op {
                    op.ranks = span
                }
            })
        }
    };
    refused(body, head(Span::new(8, 2)), "span 2@8 does not divide a stage's 8 ranks");
    refused(body, head(body.mesh.context()), "its ranks have different targets");
    refused(body, head(body.mesh.data()), "its ranks have different targets");
    refused(
        body,
        |b| b.state.parameters[0].slice.0[0].local = 48,
        "embedding.weight: 2 slices of 48 do not cover 100",
    );
    refused(body, |b| b.state.parameters[0].slice.0[1].ranks = b.mesh.tensor(), "are not separate digits");
    refused(body, |b| b.stages[0].buckets[0].shards = Span::new(1, 3), "bucket 0: span 3@1 does not divide");
    refused(
        body,
        |b| {
            b.stages[0].columns[0].share =
                Share { folded: b.mesh.context(), parts: b.mesh.context(), ..Share::ALL }
        },
        "are not separate digits",
    );
    refused(body, |b| b.batch.seq = 17, "shares do not divide 17 tokens");
    let other_places = |b: &mut Body| {
        let place = b.stages[0].columns.iter_mut().find(|place| place.column == Column::Target).unwrap();
        place.share.parts = b.mesh.data();
    };
    refused(body, other_places, "column target is that of other places");
}

#[test]
fn shapes_of_collectives_and_shuffles() {
    let body = &sound(flags!(tp = 2, sp = true, cp = 2));
    let edit = |name, change: fn(&mut Collective)| {
        move |b: &mut Body| {
            each(b, name, |op| {
                if let Op::Collective(op) = op {
                    change(op)
                }
            })
        }
    };
    refused(body, edit("all_gather", |op| op.kind = CollectiveKind::AllReduce), "elements, not");
    refused(body, edit("reduce_scatter", |op| op.group = Span::new(1, 4).into()), "elements, not");
    refused(body, edit("all_to_all", |op| op.x = None), "it cannot run in place");
    refused(body, edit("all_to_all", |op| op.x = Some(op.out)), "`out` overlaps `x`");
    refused(body, edit("all_to_all", |op| op.group = Span::new(1, 3).into()), "3 members do not divide");
    let shuffle = |new| {
        move |b: &mut Body| {
            each(b, "shuffle", |op| {
                if let Op::Shuffle { how, parts, .. } = op {
                    (*how, *parts) = new
                }
            })
        }
    };
    refused(body, shuffle((Shuffle::Fold, 0)), "`parts` is 0");
    refused(body, shuffle((Shuffle::Fold, 3)), "6 blocks do not divide");
    refused(body, shuffle((Shuffle::Fold, 2)), "(shuffle): `out` is");
    let fold = |op: &mut Op| {
        if let Op::Attention(op) = op {
            op.shape.folded = Span::new(2, 2)
        }
    };
    refused(body, |b| each(b, "attention", fold), "`k` is 16 x 8, not 32 x 8");
    let shift = |op: &mut Op| {
        if let Op::AdamW(op) = op {
            op.part.iter_mut().for_each(|part| part.first += 1 << 20)
        }
    };
    refused(body, |b| each(b, "adamw", shift), "`part` ends past its bucket's");
}

#[test]
fn transfers_and_their_ports() {
    let body = &sound(flags!(pp = 2, vpp = 2));
    fn input(b: &mut Body) -> &mut Port {
        b.stages[1].ports[0].input.as_mut().unwrap()
    }
    refused(body, |b| b.schedule.chunks = 1000, "the pipeline has 2000 parts");
    refused(body, |b| b.stages[1].ports.pop(), "it has ports for 1 chunks of 2");
    refused(body, |b| b.stages[0].slots -= 1, "the schedule needs 6 slots, and has 5");
    refused(
        body,
        |b| input(b).bytes -= 16,
        "below part 1, 1024 bytes of activations are sent and 1008 received",
    );
    refused(
        body,
        |b| b.stages[0].ports[1].input_gradient = None,
        "below part 2, 0 bytes of gradients are sent",
    );
    refused(
        body,
        |b| input(b).at = Binding::fixed(0),
        "a port of chunk 0: bytes 0..1024 are not inside a region of activations",
    );
    refused(
        body,
        |b| b.stages[1].ports[1].input_gradient = b.stages[1].ports[0].input,
        "the port of an input overlaps",
    );
    refused(
        body,
        |b| b.stages[1].ports[0].input = b.stages[1].ports[0].output,
        "stage 1: chunk 0: program forward: layers.",
    );
    refused(
        body,
        |b| b.stages[1].ports[0].output = b.stages[1].ports[0].input,
        "is sent, and does not hold the chunk's output",
    );
    refused(
        body,
        |b| b.stages[1].ports[0].input_gradient = b.stages[1].ports[0].output,
        "does not hold the chunk's input_gradient",
    );
    refused(
        body,
        |b| b.stages[1].ports[0].output_gradient = b.stages[1].ports[0].input_gradient,
        "chunk 0: program backward: layers.",
    );
    refused(
        body,
        |b| b.stages[0].programs[0].chunk = 1,
        "the schedule never runs program prepare of chunk 1",
    );

    let body = &sound(flags!(pp = 2, zero_bubble = true));
    refused(
        body,
        |b| b.schedule.zero_bubble = false,
        "stage 1: the schedule never runs program input_gradient",
    );
    let early = |b: &mut Body| {
        let call = calls_on(b, 1, InputGradient).pop().unwrap();
        calls_on(b, 1, WeightGradient).insert(0, call);
    };
    refused(body, early, "is of the input_gradient phase");
    let lost = |b: &mut Body| {
        let call = calls_on(b, 1, WeightGradient).last_mut().unwrap().clone();
        let saved = base(&b.routines[call.routine.0 as usize], BaseRole::Saved);
        calls_on(b, 1, WeightGradient).last_mut().unwrap().bindings[saved].offset += 256;
    };
    refused(body, lost, "stage 1: program weight_gradient: layers.");
}

#[test]
fn collectives_across_stages() {
    let body = &serial(sound(flags!(pp = 3, dp = 2)));
    refused(body, |b| calls_on(b, 2, Update).remove(0), "it waits for ever for the rest of group");
    refused(body, |b| calls_on(b, 1, Update).clear(), "it waits for ever for the rest of group 6@1");
    refused(body, |b| calls(b, Update).rotate_left(1), "it waits for ever for the rest of group");
    refused(body, restream, "differs from that of stage 0");
    fn restream(b: &mut Body) {
        calls_on(b, 2, Update)[0].stream = Stream::Communication;
        calls_on(b, 2, Update)[1].after = Some(0);
    }
    let early = |b: &mut Body| {
        let tied = calls(b, Update).remove(0);
        calls(b, Reduce).push(tied);
    };
    refused(body, early, "program reduce: embedding: group 2@1x2@4 crosses stages");
    let launched = |b: &mut Body| {
        with_kernels(b);
        assert_eq!(verify(b), Ok(()));
        let at = calls(b, Update)[0].routine.0 as usize;
        b.cuda.routines[at][0].launches.extend_from_within(..);
    };
    refused(body, launched, "its collectives are not those of the op");
    refused(&sound(flags!(tp = 2)), |b| with_kernels(b).len(), "lm: its collectives are not those of the op");
}

#[test]
fn every_wait_between_streams_is_checked() {
    let body = &sound(flags!(dp = 2, zero = 3));
    let wait = |b: &mut Body, after| call(b, Forward, "layers.1", "b.forward").after = after;
    refused(body, |b| wait(b, None), "program forward: layers.1: it races for bytes");
    refused(body, |b| wait(b, Some(99)), "call 99 is not an earlier one on the other stream");
    refused(
        body,
        |b| calls(b, Forward)[1].after = Some(0),
        "call 0 is not an earlier one on the other stream",
    );
    let moved = |b: &mut Body| {
        wait(b, None);
        call(b, Forward, "layers.1", "b.forward").stream = Stream::Communication;
    };
    refused(body, moved, "a GEMM is on the communication stream");
    // A buffer is overwritten while it is read, or read before it has been written.
    for (program, unit, name) in
        [(Forward, "layers.2", "gather"), (Backward, "layers.2", "scatter"), (Backward, "layers.0", "clear")]
    {
        refused(body, |b| call(b, program, unit, name).after.take().expect(name), "it races for bytes");
    }
    let body = &sound(flags!(dp = 2, zero = 1));
    refused(body, |b| call(b, Update, "layers.2", "publish").after = None, "it races for bytes");
}

#[test]
fn gathered_weights_and_local_gradients() {
    let body = &serial(sound(flags!(dp = 4, zero = 3)));
    let from_other = |program, name| {
        move |b: &mut Body| {
            call(b, program, "layers.1", name).bindings[0] = call(b, program, "layers.3", name).bindings[0]
        }
    };
    refused(
        body,
        without(Forward, "layers.2", "gather"),
        "layers.2: attention_norm: `weight`: it is not in weights that were gathered",
    );
    refused(body, from_other(Forward, "gather"), "it gathers bucket 2 where the unit has had bucket 4");
    refused(
        body,
        from_other(Backward, "accumulate"),
        "layers.1 adds to the gradient of bucket 4, which it never reads",
    );
    refused(
        body,
        without(Backward, "layers.1", "clear"),
        "it is not in gradients that were cleared for the unit",
    );
    refused(
        body,
        without(Backward, "layers.1", "scatter"),
        "it adds local gradients that were not scattered",
    );
    refused(body, twice(Backward, "layers.1", "scatter"), "local gradients that have yet to be scattered");
    refused(body, twice(Backward, "layers.1", "accumulate"), "or were added before");
    refused(
        body,
        without(Backward, "layers.1", "accumulate"),
        "the local gradients of layers.1 are never accumulated",
    );
    refused(
        body,
        without(Backward, "embedding", "accumulate"),
        "the local gradients of embedding are never accumulated",
    );
    refused(
        body,
        |b| collectives(b, "scatter", |op| op.group = Span::new(1, 2).into()),
        "scattered over group 2@1, not the shards",
    );
    refused(
        body,
        |b| call(b, Backward, "layers.1", "accumulate").bindings[1].piece = None,
        "does not add the rank's piece",
    );
    refused(
        body,
        |b| call(b, Backward, "layers.1", "accumulate").bindings[1].piece = Some((Span::new(1, 4), 16)),
        "do not fit aligned pieces of 16",
    );
    refused(body, |b| b.stages[0].buckets[1].elements += 128, "elements are not 4 aligned pieces");
}

#[test]
fn each_gradient_is_summed_once_over_all_who_hold_it() {
    let body = &serial(sound(flags!(dp = 4, zero = 1, replicas = 2)));
    refused(
        body,
        without(Reduce, "layers.1", "scatter"),
        "with reduce: bucket 2 is summed when it is to be scattered",
    );
    refused(
        body,
        without(Reduce, "layers.1", "sum"),
        "with reduce: bucket 2 is updated when it is to be summed",
    );
    refused(
        body,
        twice(Reduce, "layers.1", "sum"),
        "with reduce: bucket 2 is summed when it is to be updated",
    );
    refused(
        body,
        without(LastBackward, "layers.1", "sum"),
        "with the closing programs: bucket 2 is updated when",
    );
    refused(
        body,
        without(LastBackward, "layers.1", "weight_gradient"),
        "program last_backward is not program backward with sums",
    );
    let early = |b: &mut Body| {
        let scatter = without(LastBackward, "layers.1", "scatter")(b);
        calls(b, LastBackward).insert(0, scatter);
    };
    refused(body, early, "bucket 2 is added to when it is to be summed");
    refused(body, |b| *calls(b, Backward) = calls(b, LastBackward).clone(), "program backward moves bucket");
    refused(
        body,
        |b| collectives(b, "sum", |op| op.group = Span::new(1, 4).into()),
        "its group is 4@1, and that of bucket",
    );
    refused(
        body,
        |b| call(b, Reduce, "layers.1", "sum").bindings[0].piece = None,
        "it is not on the rank's piece of bucket 2",
    );
    refused(body, without(Update, "layers.1", "publish"), "bucket 2 is never gathered");
    refused(
        body,
        |b| collectives(b, "publish", |op| op.group = Span::new(2, 2).into()),
        "its group is 2@2, and that of bucket",
    );
    let in_unit = |b: &mut Body| {
        let out = operand(b, "b.weight_gradient", "mlp.down", "out");
        let (kind, group) = (CollectiveKind::AllReduce, b.mesh.data().into());
        *op(b, "b.weight_gradient", "mlp.down") = Op::Collective(Collective::new(kind, group, None, out));
    };
    refused(body, in_unit, "gradients cannot be written so in the weight_gradient phase");
    // Everything agrees with the table, and the table leaves half of the ranks out.
    let more_ranks = |b: &mut Body| {
        b.mesh.dp = 8;
        collectives(b, "gradients", |op| op.group = Span::new(1, 8).into());
    };
    refused(
        body,
        more_ranks,
        "embedding.weight: its slices, shards and copies are 4 ranks of the 8 that hold it",
    );
}

#[test]
fn the_norm_counts_each_element_once_and_each_piece_is_updated() {
    let body = &serial(sound(flags!(dp = 4, zero = 1, replicas = 2)));
    let once = |op: &mut Op| {
        if let Op::SumSquares { copies, .. } = op {
            *copies = 1
        }
    };
    refused(body, |b| each(b, "sum_squares", once), "2 ranks hold bucket 0, and each counts 1/1 of it");
    refused(
        body,
        |b| call(b, Update, "layers.1", "squares").bindings[0].piece = None,
        "does not square the rank's piece",
    );
    refused(
        body,
        |b| collectives(b, "gradients", |op| op.group = Span::new(1, 2).into()),
        "it is not summed in place over all ranks",
    );
    let clip = |change: fn(&mut Vec<Op>)| {
        move |b: &mut Body| {
            let at = call(b, Update, "model", "").routine.0 as usize;
            let Routine { ops, labels, .. } = &mut b.routines[at];
            change(ops);
            labels.resize(ops.len(), String::new());
        }
    };
    refused(body, clip(|ops| drop(ops.remove(1))), "some squares are left out");
    refused(body, clip(|ops| drop(ops.remove(2))), "are of other ranks than due");
    refused(body, clip(|ops| ops.insert(1, ops[1].clone())), "takes squares that were counted already");
    refused(body, clip(|ops| ops.insert(2, ops[2].clone())), "takes squares that were counted already");
    refused(body, clip(|ops| drop(ops.remove(0))), "was never written in this shape");
    let other_piece = |op: &mut Op| {
        if let Op::AdamW(op) = op {
            op.part.iter_mut().for_each(|part| part.shards = Span::new(2, 2))
        }
    };
    refused(
        body,
        |b| each(b, "adamw", other_piece),
        "the update of embedding.weight differs from the table of state",
    );
}
