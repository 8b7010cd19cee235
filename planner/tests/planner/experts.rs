//! Plans with experts: their rounds, what they send, and the layouts that are refused.

use shardwright_plan::op::Experts;
use shardwright_plan::rounds::{Rounds, collectives};
use shardwright_plan::{Category, Op, Phase, Precision, hoists};
use shardwright_planner::{ComputeChoice, Overrides, explain, sent_bytes};
use shardwright_spec::Recompute;

use crate::refusals::check as refused;
use crate::{flags, llama, plan};

fn sparse(options: &str) -> String {
    llama("train { seq = 64 }").replace("swiglu(64)", &format!("moe(8, top_k = 2, ffn = 32{options})"))
}

fn experts(source: &str, overrides: Overrides) -> Vec<Experts> {
    let ops = plan(source, &overrides).body.routines.into_iter().flat_map(|routine| routine.ops);
    ops.filter_map(|op| if let Op::Experts(op) = op { Some(op) } else { None }).collect()
}

#[test]
fn a_round_holds_the_stated_imbalance_and_no_more_than_can_happen() {
    let rounds = |options, overrides| {
        let op = experts(&sparse(options), overrides).remove(0);
        (op.dispatch.capacity, op.dispatch.most_rounds(op.x.rows), Rounds::of(&op).later.is_some())
    };
    assert_eq!(rounds("", flags!()), (128, 1, false));
    assert_eq!(rounds("", flags!(dp = 2, ep = 2)), (128, 1, false));
    assert_eq!(rounds(", capacity = 1.25", flags!(dp = 4, ep = 4)), (40, 4, true));
    // With one expert on a rank, a token can go there only once.
    assert_eq!(rounds(", capacity = 100", flags!(dp = 8, ep = 8)), (64, 1, false));
}

#[test]
fn each_pass_sends_the_routed_tokens_out_and_back() {
    let sent = |op: &Experts| {
        let steps = Rounds::of(op).first;
        collectives(&steps).map(|op| (op.kind.name(), sent_bytes(op))).collect::<Vec<_>>()
    };
    let ops = experts(&sparse(", capacity = 1"), flags!(dp = 4, ep = 4));
    // Three quarters of 64 tokens' two choices leave the rank, each as 32 BF16 numbers and an FP32 weight.
    let (rows, weights) = (("all_to_all", 96 * 64), ("all_to_all", 96 * 4));
    assert_eq!(sent(&ops[0]), [("all_gather", 3 * 8 * 4), rows, weights, rows]);
    assert_eq!(sent(&ops[1]), [rows, rows, weights]);
}

#[test]
fn rows_go_to_fp8_experts_in_fp8() {
    let source = crate::example("qwen3-30b-a3b-4l");
    let row_bytes = |precision| {
        let ops = experts(&source, flags!(dp = 4, ep = 4, precision = precision));
        let steps = Vec::from_iter(ops[..2].iter().flat_map(|op| Rounds::of(op).first));
        let rows = collectives(&steps).filter(|op| op.kind.is_routed() && op.out.cols > 1);
        Vec::from_iter(rows.map(|op| op.out.cols * op.out.dtype.bytes()))
    };
    assert_eq!(row_bytes(ComputeChoice::Bf16), [4096; 4]);
    // A factor for each 128. The results, and the rows' gradients, come back in BF16.
    assert_eq!(row_bytes(ComputeChoice::Fp8), [2048 + 64, 4096, 2048 + 64, 4096]);
}

#[test]
fn room_for_imbalance_costs_no_traffic() {
    let exposed = |options| {
        let report = shardwright_planner::explain(&plan(&sparse(options), &flags!(dp = 4, ep = 4)));
        report.estimate.exposed_communication_seconds
    };
    assert!((exposed(", capacity = 3") / exposed(", capacity = 1") - 1.0).abs() < 1e-3);
}

#[test]
fn a_token_goes_once_to_each_of_a_few_nodes() {
    let ways = |ep| {
        let flags = flags!(gpus = 64, ep = ep, zero = 1, seq = 512, micro_batch = 1, global_batch = 64);
        let op = experts(&crate::example("qwen3-30b-a3b-4l"), flags).remove(0);
        (op.dispatch.nodes.size, op.dispatch.ranks.size, op.x.rows)
    };
    assert_eq!([8, 16, 32, 64].map(ways), [(1, 8, 512), (2, 8, 1024), (4, 8, 2048), (8, 8, 4096)]);
}

#[test]
fn only_the_nodes_that_a_token_chose_get_it() {
    // What crosses the network for each token, on the way there and on the way back, in rows of BF16.
    let crossing = |source: &str, precision| {
        let flags = flags!(
            gpus = 64,
            ep = 64,
            zero = 1,
            seq = 512,
            micro_batch = 1,
            global_batch = 64,
            precision = precision
        );
        let ops = plan(source, &flags).body.routines.into_iter().flat_map(|own| own.ops);
        let ferries = ops.filter_map(|op| if let Op::Ferry(op) = op { Some(op) } else { None });
        Vec::from_iter(ferries.take(2).map(|op| {
            let room: u64 = collectives(&op.rounds().first).map(sent_bytes).sum();
            (100.0 * f64::from(op.share) * room as f64 / (512 * 2 * op.x.cols) as f64).round() / 100.0
        }))
    };
    // 7 (1 - C(112, 8) / C(128, 8)).
    assert_eq!(crossing(&crate::example("qwen3-30b-a3b-4l"), ComputeChoice::Bf16), [4.67; 2]);
    // Four groups of eight are open to a token: 7 (1 - C(96, 8) / C(128, 8)) / 2.
    let grouped =
        crate::example("deepseek-v3-4l").replace("experts = 16", "experts = 256, groups = 8, top_groups = 4");
    assert_eq!(crossing(&grouped, ComputeChoice::Fp8), [1.64, 3.18]);
}

#[test]
fn expert_ranks_divide_the_experts_state() {
    let source = sparse("").replace("ffn = 32", "ffn = 1024");
    let moments = |overrides: Overrides| {
        let report =
            explain(&plan(&source, &Overrides { dp: Some(8), state: Some(Precision::Fp32), ..overrides }));
        report.memory.iter().find(|part| part.category == Category::Moments).unwrap().bytes
    };
    let (whole, routed) = (moments(flags!()), 8 * (2 * 8 * 3 * 1024 * 32));
    assert_eq!([moments(flags!(ep = 4)), moments(flags!(ep = 2, etp = 2))], [whole - routed / 4 * 3; 2]);
}

#[test]
fn expert_sizes_that_do_not_divide_name_those_that_do() {
    refused(&sparse(""), flags!(dp = 6, ep = 3), "ep = 3 does not divide experts = 8; ep can be 1 or 2");
    refused(
        &sparse(""),
        flags!(dp = 4, ep = 4, etp = 2),
        "times etp = 2 does not divide tp * cp * dp = 4; ep can be 1 or 2",
    );
    refused(&sparse(""), flags!(dp = 4, etp = 3), "etp can be 1, 2 or 4");
    refused(&sparse(""), flags!(dp = 4, ep = 4, zero = 1, replicas = 2), "tp * cp * dp / replicas = 2");
    refused(&sparse(""), flags!(tp = 2, seq = 63), "seq can be 62 or 64");
    refused(&llama(""), flags!(dp = 2, ep = 2), "the model has none; leave both at 1");
}

#[test]
fn a_shared_expert_runs_while_the_rows_travel_in_both_passes() {
    let body = plan(&sparse(", shared_ffn = 32"), &flags!(dp = 4, ep = 4, overlap = true)).body;
    let hoisted = body
        .routines
        .iter()
        .flat_map(|one| hoists(&one.ops).flatten().map(|at| (one.phase, one.ops[at].name())));
    let hoisted = Vec::from_iter(hoisted.filter(|(_, name)| name.starts_with("gated")));
    assert_eq!(hoisted, [(Phase::Forward, "gated_matmul"), (Phase::InputGradient, "gated_matmul_grad")]);
}

#[test]
fn under_recompute_one_rank_saves_no_copy_of_the_rows() {
    let saved = |recompute| experts(&sparse(""), flags!(recompute = recompute))[0].saved.extent_bytes();
    // 64 tokens, two choices each, and 32 BF16 values.
    assert_eq!(saved(Recompute::None) - saved(Recompute::Selective), 64 * 2 * 32 * 2);
}
