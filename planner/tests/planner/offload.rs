//! Host memory and chunks of tokens: what they free, when they are chosen, and that no order of the streams shows.

use std::collections::BTreeMap;

use shardwright_plan::{BaseRole, Body, Category, Listing, Offload, Paging, Precision, Stage, Stream};
use shardwright_planner::{Field, Overrides, compile, explain, gpu};
use shardwright_spec::{Base, Recompute};

use crate::random::Random;
use crate::{example, flags, llama, parse, plan, qwen};

/// By first byte, which write each range holds. A range that nothing has written holds its own address.
#[derive(Default)]
struct Versions(BTreeMap<u64, (u64, usize)>);

impl Versions {
    fn get(&self, at: u64) -> (u64, usize) {
        self.0.get(&at).copied().unwrap_or((at, usize::MAX))
    }

    /// Runs a call, and returns what it finds of host memory. What it makes has no contents before.
    fn call(
        &mut self,
        body: &Body,
        stage: &Stage,
        listing: &Listing,
        index: usize,
        staged: bool,
    ) -> Vec<(u64, usize)> {
        let (call, mut found) = (&listing.calls[index], Vec::new());
        let routine = &body.routines[call.routine.0 as usize];
        for ((binding, base), usage) in call.bindings.iter().zip(&routine.bases).zip(routine.usage()) {
            if binding.offset >= stage.arena_bytes {
                let at = binding.staged.filter(|_| staged).unwrap_or(binding.offset);
                let is_made = match base.role {
                    BaseRole::Output | BaseRole::InputGradient => true,
                    BaseRole::Saved => routine.phase == shardwright_plan::Phase::Forward,
                    _ => false,
                };
                found.extend((!is_made).then(|| self.get(at)));
                if let Some(buffer) = binding.staged.filter(|_| staged && usage.writes) {
                    self.0.retain(|at, _| !(buffer..buffer + binding.span(base.bytes)).contains(at));
                }
                self.0.extend(usage.writes.then_some((at, (binding.offset, index))));
            }
        }
        found
    }
}

/// Runs a program's four streams in a random order that keeps to their waits, and holds what each call finds, and what
/// the host has at the end, against a run with no buffers.
fn shuffle(body: &Body, stage: &Stage, listing: &Listing, random: &mut Random) {
    let (calls, paging) =
        (&listing.calls, Paging::of(&body.routines, stage, listing.program, &listing.calls));
    let (mut plain, mut paged) = (Versions::default(), Versions::default());
    let expected: Vec<_> = (0..calls.len()).map(|at| plain.call(body, stage, listing, at, false)).collect();
    let (mut called, mut moved) = (vec![false; calls.len()], vec![false; paging.moves.len()]);
    // One stream lags as far as it can.
    let lagging = random.below(4);
    while called.contains(&false) || moved.contains(&false) {
        let next_call = |stream| {
            let at = (0..calls.len()).find(|&at| !called[at] && calls[at].stream == stream)?;
            let is_ready = calls[at].after.is_none_or(|after| called[after as usize]);
            (is_ready && paging.awaited(at).iter().all(|&one| moved[one])).then_some(at)
        };
        let next_move = |queue| {
            let (at, one) =
                paging.moves.iter().enumerate().find(|(at, one)| !moved[*at] && one.way.queue() == queue)?;
            assert!(
                one.calls.iter().all(|&call| call < one.before) && one.moves.iter().all(|&other| other < at)
            );
            (one.calls.iter().all(|&call| called[call]) && one.moves.iter().all(|&other| moved[other]))
                .then_some(at)
        };
        let heads =
            [next_call(Stream::Compute), next_call(Stream::Communication), next_move(0), next_move(1)];
        let ready: Vec<_> = (0..4).filter(|&lane| heads[lane].is_some() && lane != lagging).collect();
        let lane = if ready.is_empty() { lagging } else { ready[random.below(ready.len())] };
        let at = heads[lane].expect("some stream can go on");
        if lane < 2 {
            assert!(paging.awaited(at).iter().all(|&one| paging.moves[one].before <= at));
            assert_eq!(paged.call(body, stage, listing, at, true), expected[at], "{} {at}", listing.program);
            called[at] = true;
        } else {
            if let Some((from, to)) = paging.moves[at].ends(0) {
                let version = paged.get(from);
                paged.0.retain(|offset, _| !(to..to + paging.moves[at].bytes).contains(offset));
                paged.0.insert(to, version);
            }
            moved[at] = true;
        }
    }
    let slots = stage.regions_of(Category::Activations).last().unwrap().offset;
    let keeps_slot = listing.program == shardwright_plan::Program::Forward;
    for (&at, &version) in plain.0.iter().filter(|(at, _)| keeps_slot || **at < slots) {
        assert_eq!(paged.get(at), version, "{} loses a write", listing.program);
    }
}

#[test]
fn no_order_of_the_streams_changes_what_a_call_finds() {
    let (mut random, mut moves) = (Random::new(1), 0);
    let layouts = [
        flags!(gpus = 1),
        flags!(gpus = 2),
        flags!(gpus = 2, zero = 1),
        flags!(gpus = 2, zero = 2),
        flags!(gpus = 4, zero = 3, replicas = 2),
        flags!(gpus = 4, pp = 2, zero = 3, zero_bubble = true),
        flags!(pp = 2, vpp = 2, recompute = Recompute::Full),
    ];
    for (source, layout) in
        [qwen(""), llama("")].iter().flat_map(|source| layouts.iter().map(move |one| (source, one)))
    {
        let flags = Overrides { seq: Some(16), offload: Some(Offload::ALL), ..layout.clone() };
        let body = plan(&source.replace("b * 2", "b * 8"), &flags).body;
        for (stage, listing) in
            body.stages.iter().flat_map(|stage| stage.programs.iter().map(move |one| (stage, one)))
        {
            (0..12).for_each(|_| shuffle(&body, stage, listing, &mut random));
            moves += Paging::of(&body.routines, stage, listing.program, &listing.calls).moves.len();
        }
    }
    assert!(moves > 1000, "{moves}");
}

fn capped(gib: u64) -> Overrides {
    let mut profile = (*gpu::find("h100-80gb").unwrap()).clone();
    profile.memory_bytes = gib << 30;
    let auto = vec![Field::MicroBatch, Field::Recompute, Field::ChunkTokens, Field::Offload];
    Overrides { gpu_profile: Some(profile), auto, gpus: Some(1), ..flags!(seq = 4096, global_batch = 16) }
}

#[test]
fn each_part_moves_its_own_bytes() {
    let report = |offload| explain(&plan(&example("qwen3-0.6b"), &flags!(seq = 1024, offload = offload)));
    let plain = report(Offload::default());
    let of = |category| plain.memory.iter().find(|part| part.category == category).unwrap().bytes;
    let alone = |part| report(Offload::of([0, 1, 2, 3].map(|own| own == part)));
    assert_eq!(alone(3).host_bytes, of(Category::Gradients));
    let optimizer = alone(0);
    assert_eq!(optimizer.peak_bytes + optimizer.host_bytes, plain.peak_bytes, "the update needs no buffer");
    assert_eq!(
        optimizer.host_bytes + alone(2).host_bytes,
        [Category::Weights, Category::ComputeWeights, Category::Moments].map(of).iter().sum::<u64>()
    );
    let all = report(Offload::ALL);
    assert_eq!(all.host_bytes, (0..4).map(|part| alone(part).host_bytes).sum::<u64>());
    assert!(all.peak_bytes < plain.peak_bytes / 4 && all.estimate.step_seconds > plain.estimate.step_seconds);
}

#[test]
fn host_memory_is_chosen_only_where_nothing_else_fits() {
    let mut spec = parse(&example("qwen3-8b-lora"));
    spec.model.lora = None;
    spec.train.micro_batch = shardwright_spec::Choice::Unnamed;
    let chosen = |spec: &_, flags: Overrides| compile(spec, &flags).map(|plan| plan.envelope.layout);
    let lean = |gib| Overrides { state: Some(Precision::Bf16), ..capped(gib) };
    assert!(chosen(&spec, lean(79)).unwrap().offload.is_none());
    let whole = chosen(&spec, lean(22)).unwrap();
    assert!(whole.offload.optimizer && whole.chunk_tokens.is_none());
    // The weights leave the link no time for more activations.
    assert_eq!(whole.recompute, [shardwright_plan::Recompute::Full; 36]);
    let refusal =
        chosen(&spec, Overrides { host_bytes: Some(16 << 30), ..lean(22) }).unwrap_err().to_string();
    assert!(refusal.starts_with("no layout fits"), "{refusal}");
    let named = Overrides { host_bytes: Some(16 << 30), ..flags!(gpus = 1, offload = Offload::ALL) };
    assert!(chosen(&spec, named).unwrap_err().to_string().contains("in host memory, of 16.0"));

    spec = parse(&example("qwen3-8b-lora"));
    spec.precision.base = Some(Base::Nf4);
    spec.train.micro_batch = shardwright_spec::Choice::Unnamed;
    assert_eq!(chosen(&spec, capped(8)).unwrap().recompute, [shardwright_plan::Recompute::Most; 36]);
    let less_host = chosen(&spec, Overrides { host_bytes: Some(12 << 30), ..capped(8) }).unwrap();
    assert!(!less_host.recompute.contains(&shardwright_plan::Recompute::Most));
}

#[test]
fn chunks_shrink_the_scratch_and_leave_the_work() {
    let whole = flags!(gpus = 1, seq = 32768, micro_batch = 1, recompute = Recompute::Full);
    let source = qwen("").replace("swiglu(64)", "swiglu(1024)");
    let [whole, chunked] = [None, Some(4096)]
        .map(|chunk_tokens| explain(&plan(&source, &Overrides { chunk_tokens, ..whole.clone() })));
    let scratch = |report: &shardwright_planner::Report| {
        report.memory.iter().find(|part| part.category == Category::Scratch).unwrap().bytes
    };
    assert!(scratch(&chunked) < scratch(&whole) / 4, "{} of {}", scratch(&chunked), scratch(&whole));
    let flops = |report: &shardwright_planner::Report| report.time.iter().map(|kind| kind.flops).sum::<f64>();
    assert_eq!(flops(&chunked), flops(&whole));

    let refusal = |flags| compile(&parse(&source), &flags).unwrap_err().to_string();
    assert!(
        refusal(flags!(chunk_tokens = 0, recompute = Recompute::Full)).contains("a multiple of 8, from 8")
    );
}
