use super::*;

#[test]
fn host_memory() {
    use {BaseRole::*, Program::*};
    let sound = plan(&qwen(""), &flags!(seq = 16, offload = Offload::ALL)).body;
    let check = |damage: &dyn Fn(&mut Body), expected| refused(&sound, damage, expected);
    check(&|b| binding(b, Forward, 1, ComputeWeights).staged = None, "is in host memory, and has no buffer");
    check(&|b| binding(b, Forward, 1, Saved).staged = Some(0), "not inside a region of staging");
    check(&|b| binding(b, Forward, 1, Scratch).staged = Some(0), "has a buffer, and is not in host memory");
    check(
        &|b| binding(b, Forward, 1, Saved).staged = binding(b, Forward, 1, ComputeWeights).staged,
        "overlaps",
    );
    check(&|b| b.stages[0].regions.last_mut().unwrap().category = Category::Scratch, "lies in host memory");
}

#[test]
fn chunks_of_tokens() {
    let full = shardwright_spec::Recompute::Full;
    let sound = plan(&qwen(""), &flags!(seq = 24, recompute = full, chunk_tokens = 8)).body;
    let skip_a_chunk = |body: &mut Body| {
        let routine = routine(body, "b/full.forward");
        routine.ops.pop().zip(routine.labels.pop())
    };
    refused(&sound, skip_a_chunk, "was never written in this shape");
    refused(&sound, |body| body.chunk_rows = None, "was never written in this shape");
    refused(&sound, |body| body.chunk_rows = Some(0), "0 rows in a chunk");
}

#[test]
fn collectives_in_chunks() {
    let sound = plan(&qwen(""), &flags!(seq = 24, tp = 2, sp = true, tp_chunks = 2)).body;
    let recount = |chunks: u32| {
        move |body: &mut Body| {
            for op in body.routines.iter_mut().flat_map(|routine| &mut routine.ops) {
                if let shardwright_plan::Op::Collective(op) = op {
                    op.chunks = if op.chunks > 1 { chunks } else { 1 };
                }
            }
        }
    };
    refused(&sound, recount(0), "do not make 0 chunks");
    refused(&sound, recount(5), "do not make 5 chunks");
    let skip_a_chunk = |body: &mut Body| {
        let routine = routine(body, "b.forward");
        let last = routine.ops.iter().rposition(shardwright_plan::Op::sends).unwrap();
        (routine.ops.remove(last), routine.labels.remove(last))
    };
    refused(&sound, skip_a_chunk, "was never written in this shape");
}

#[test]
fn paired_passes() {
    use {BaseRole::*, Program::*};
    let sound = plan(&qwen(""), &flags!(seq = 16, tp = 2, dp = 2, zero = 3, overlap = true)).body;
    refused(
        &sound,
        |b| rebind(b, (Backward, 0, GatheredWeights), (Forward, 0, GatheredWeights)),
        "both use byte",
    );
    let unpaired = plan(&qwen(""), &flags!(seq = 16, tp = 2, pp = 2, vpp = 2)).body;
    let pair = |body: &mut Body| {
        (body.schedule.paired, body.schedule.zero_bubble) = (true, false);
    };
    refused(&unpaired, pair, "slots");
}
