//! Several ranks through the library: logical tensors in and out, explicit rendezvous, and a simulated rank that breaks.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::panic::{AssertUnwindSafe, catch_unwind};

use shardwright::runtime::{Device, Error, Example, Plan, Rendezvous, Trainer};
use shardwright_plan::op::CollectiveKind;
use shardwright_plan::{Call, Lane, Program, Span};
use shardwright_planner::{ComputeChoice, Overrides, gpu};
use shardwright_runtime::PlanInternals;

use crate::support::{Folder, QWEN, assert_close};

fn compile([tp, pp, dp]: [u32; 3], zero: u8) -> shardwright_plan::Plan {
    let [tp, pp, dp] = [tp, pp, dp].map(Some);
    let overrides = Overrides {
        tp,
        pp,
        dp,
        zero: Some(zero),
        precision: Some(ComputeChoice::Fp32),
        ..Overrides::default()
    };
    shardwright_driver::compile(&shardwright_spec::parse("m.sw", QWEN).unwrap(), &overrides).unwrap()
}

fn simulated(plan: shardwright_plan::Plan) -> Trainer {
    let mut trainer = Trainer::simulated(&Plan::unverified(plan), Device::Cpu).unwrap();
    trainer.init_weights().unwrap();
    trainer
}

fn examples(first: u32) -> Vec<Example> {
    (first..first + 7).map(|start| Example::new((start..2 * start + 8).collect::<Vec<_>>())).collect()
}

/// Every gradient after two passes and again after their update, and then the scores.
fn work(trainer: &mut Trainer) -> Vec<Vec<f32>> {
    let parameters: Vec<_> = trainer.plan().parameters().collect();
    let values: Vec<_> =
        (0..parameters[0].shape.iter().product()).map(|at: usize| (at as f32).sin() / 10.0).collect();
    trainer.set_parameter(&parameters[0].name, &values).unwrap();
    assert_eq!(trainer.parameter(&parameters[0].name).unwrap(), values);

    trainer.forward_backward(&examples(0)).unwrap();
    let scores = trainer.score(&examples(2)).unwrap();
    trainer.backward(&examples(2), &scores).unwrap();
    let gradients = |trainer: &mut Trainer| {
        parameters.iter().map(|p| trainer.gradient(&p.name).unwrap()).collect::<Vec<_>>()
    };
    let before = gradients(trainer);
    trainer.optimizer_step().unwrap();
    let after = gradients(trainer);
    assert_eq!(trainer.step(&[]).unwrap().update.grad_norm, 0.0);
    [before, after, scores].concat()
}

#[test]
fn tensors_are_whole_under_any_layout_also_before_gradients_are_summed() {
    let expected = work(&mut simulated(compile([1, 1, 1], 0)));
    // From the pool's own threads, all at once: the ranks' kernels need those threads.
    let plans: Vec<_> = (0..4).map(|zero| compile([2, 2, 2], zero)).collect();
    rayon::scope(|scope| {
        for plan in plans {
            scope.spawn(|_| {
                let actual = work(&mut simulated(plan));
                actual
                    .iter()
                    .zip(&expected)
                    .for_each(|(actual, expected)| assert_close(actual, expected, 1e-4));
            });
        }
    });
}

#[test]
fn joined_ranks_all_get_the_same_results_and_outlive_a_refusal() {
    let plan = compile([1, 2, 2], 2);
    let (expected, plan) = (work(&mut simulated(plan.clone())), Plan::from_compiled(plan).unwrap());
    assert!(Trainer::new(&plan, Device::Cpu).unwrap_err().to_string().contains("Trainer::join"));
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let rank = |rank: u32| {
        let mut trainer =
            Trainer::join(&plan, Device::Cpu, Rendezvous::new(rank, 4, &address).unwrap()).unwrap();
        trainer.init_weights().unwrap();
        let refusal = trainer.step(&[Example::new([1, if rank == 3 { 999 } else { 2 }])]).unwrap_err();
        assert!(
            refusal.to_string().starts_with(if rank == 3 { "example 0" } else { "rank 3: example 0" }),
            "{refusal}"
        );
        assert_eq!(work(&mut trainer), expected);
        assert_eq!(trainer.highest((rank * 200).into()).unwrap(), 600);
        let parted = if rank == 1 { trainer.score(&[]).map(drop) } else { trainer.step(&[]).map(drop) };
        assert!(matches!(parted, Err(Error::Job(cause)) if cause.starts_with("rank 1 is at `score`")));
    };
    std::thread::scope(|scope| (0..4).for_each(|number| drop(scope.spawn(move || rank(number)))));
}

#[test]
fn a_simulated_rank_that_fails_or_panics_ends_all() {
    let broken = |spoil: fn(&mut Call)| {
        let mut plan = compile([1, 2, 1], 0);
        let listing =
            plan.body.stages[1].programs.iter_mut().find(|listing| listing.program == Program::Forward);
        spoil(&mut listing.unwrap().calls[0]);
        simulated(plan)
    };
    let mut trainer = broken(|call| call.bindings.iter_mut().for_each(|binding| binding.offset = 1 << 40));
    for _ in 0..2 {
        let error = trainer.step(&examples(0)).unwrap_err().to_string();
        assert!(error.starts_with("rank 1 failed") && error.contains("outside the arena"), "{error}");
    }
    let mut trainer = broken(|call| call.bindings.clear());
    assert!(catch_unwind(AssertUnwindSafe(|| trainer.step(&examples(0)))).is_err());
    assert_eq!(trainer.step(&examples(0)).unwrap_err().to_string(), "rank 1 failed: it panicked");
}

/// Has every kind of collective, and heads for 16 ranks.
const WIDE: &str = "
model wide {
  vocab = 1024
  hidden = 256
  block dense { attention = gqa(heads = 16, kv_heads = 4, head_dim = 16, qk_norm = true), mlp = swiglu(512) }
  block sparse { attention = gqa(heads = 16, kv_heads = 4, head_dim = 16), mlp = moe(experts = 16, top_k = 2, ffn = 128) }
  layers = [dense, sparse, dense, sparse]
  head lm { tied = true }
}
train { seq = 256, micro_batch = 1, global_batch = 64 }
";

fn wide(layout: &str) -> shardwright_runtime::Plan {
    let folder = Folder::new();
    folder.write("wide.sw", WIDE);
    folder.ok(&format!("compile wide.sw {layout}"));
    Plan::load(folder.path("wide.plan")).unwrap().as_ref().clone()
}

#[test]
fn tokens_that_go_through_nodes_give_one_devices_gradients() {
    let folder = Folder::new();
    folder.write(
        "m.sw",
        "model m { vocab = 64, hidden = 32, layers = [b * 2]
           block b { attention = gqa(heads = 4, kv_heads = 2), mlp = moe(32, top_k = 8, ffn = 16, shared_ffn = 16, capacity = 1) } }
         train { seq = 16 }",
    );
    for layout in
        ["--dp 16 --ep 16", "--tp 2 --sp --dp 16 --ep 16 --etp 2 --zero 3 --overlap --global-batch 48"]
    {
        folder.ok(&format!("compile m.sw --force --precision fp32 {layout}"));
        let plan = Plan::load(folder.path("m.plan")).unwrap();
        let mut ops = plan.body().routines.iter().flat_map(|routine| &routine.ops);
        assert!(ops.any(|op| matches!(op, shardwright_plan::Op::Experts(op) if op.dispatch.ranks.size == 8)));
        folder.ok("verify m.plan --simulate --device cpu");
    }
}

#[test]
fn the_reserve_holds_the_communicators_that_a_plan_has() {
    // NCCL's users report 3.3 GB for this one.
    let all_to_all = gpu::communicator_bytes(&(Span::new(1, 8).into(), Lane::Compute), true, 8, 8);
    assert_eq!(all_to_all / 100_000_000, 33);

    let base = wide("").body().cuda.reserve_bytes;
    for layout in [
        "--dp 8",
        "--dp 16 --zero 3 --replicas 2",
        "--tp 4 --sp",
        "--tp 8 --dp 2 --zero 1",
        "--cp 4",
        "--cp 8",
        "--tp 2 --cp 4 --dp 2 --zero 2",
        "--pp 4",
        "--dp 8 --ep 8",
        "--dp 16 --ep 8 --etp 2",
        "--tp 2 --sp --dp 4 --ep 8 --overlap",
        "--dp 16 --ep 4 --etp 2 --zero 1 --replicas 2",
        "--tp 2 --sp --cp 2 --dp 4 --ep 8 --pp 2 --zero 1",
    ] {
        let plan = wide(layout);
        let body = plan.body();
        let needs = body.stages.iter().map(|stage| {
            let collectives = body.collectives(stage);
            let bytes = body.channels(stage).into_iter().map(|channel| {
                let all_to_all = collectives.contains(&(channel.clone(), CollectiveKind::AllToAll));
                gpu::communicator_bytes(&channel, all_to_all, body.mesh.ranks(), 8)
            });
            bytes.sum::<u64>()
        });
        let (needed, reserved) = (needs.max().unwrap(), body.cuda.reserve_bytes - base);
        assert!((needed..=needed * 5 / 4).contains(&reserved), "{layout}: {reserved} for {needed}");
    }
}

#[test]
fn kernels_leave_room_for_what_can_run_beside_them() {
    let spared = |layout: &str, program| {
        let plan = wide(layout);
        let each = plan.body().spared(plan.body().stages[0].calls(program, 0));
        each.into_iter().flatten().collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>()
    };
    assert_eq!(spared("", Program::Backward), [0]);
    assert_eq!(spared("--dp 2", Program::Backward), [0]);
    assert_eq!(spared("--dp 2", Program::LastBackward), [0, 16]);
    assert_eq!(spared("--tp 2", Program::Forward), [0]);
    assert_eq!(spared("--tp 2", Program::Backward), [0, 16]);
    assert_eq!(spared("--pp 2", Program::Forward), [4]);
    assert_eq!(spared("--tp 2 --pp 2 --dp 2 --zero 3", Program::Backward), [4, 20, 36]);
}

#[test]
fn a_window_and_a_convolution_send_only_their_halos() {
    let sent = |mixer: &str, cp| {
        let source = format!(
            "model m {{ vocab = 512, hidden = 256, layers = [b], block b {{ attention = {mixer}, mlp = gelu(64) }} }}
             train {{ seq = 8192 }}"
        );
        let flags = shardwright_planner::Overrides { cp: Some(cp), ..Default::default() };
        let plan =
            shardwright_driver::compile(&shardwright_spec::parse("m.sw", &source).unwrap(), &flags).unwrap();
        let forward = plan.body.routines.iter().filter(|routine| routine.name == "b.forward");
        let collectives = forward.flat_map(|routine| &routine.ops).filter_map(|op| match op {
            shardwright_plan::Op::Collective(op) => Some((op.kind.name(), op.out.rows)),
            _ => None,
        });
        Vec::from_iter(collectives)
    };
    let window = |size| format!("gqa(heads = 4, kv_heads = 4, window = {size})");
    assert_eq!(sent(&window(500), 4), [("shift", 512); 2]);
    // A fold has two runs.
    assert_eq!(sent("gqa(heads = 1, kv_heads = 1, window = 100)", 8), [("shift", 2 * 128); 2]);
    assert_eq!(sent("short_conv(4)", 4), [("shift", 3)]);
    assert_eq!(sent(&window(2000), 4), [("all_to_all", 8192); 4]);
}
