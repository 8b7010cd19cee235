//! Collectives against the textbook, for one layer and one micro-batch. A rank's bytes are those of a ring: with `n`
//! ranks, it sends `(n - 1) / n` of a tensor to gather or scatter it, and twice that to all-reduce it.

use std::collections::BTreeMap;

use shardwright_plan::{Op, overlaps};
use shardwright_planner::{Overrides, explain};
use shardwright_spec::Recompute;

use crate::{flags, plan};

const TOKENS: u64 = 256;
const HIDDEN: u64 = 512;
/// The BF16 bytes of the residual stream, which are also those of the queries, and of the keys of one head.
const X: u64 = 2 * TOKENS * HIDDEN;
const KEY_HEAD: u64 = X / 8;
/// A layer's elements: its two norms, and the matrices with four key heads.
const NORMS: u64 = 2 * HIDDEN;
const MATRICES: u64 = HIDDEN * (3 * HIDDEN + 3 * 1024);
const LAYER: u64 = NORMS + MATRICES;

/// (kind, axes) to (count, bytes).
type Table = BTreeMap<(&'static str, String), (u64, u64)>;

fn step(layers: u32, micro_batches: u64, overrides: &Overrides) -> Vec<Table> {
    let source = format!(
        "model m {{ vocab = 1024, hidden = {HIDDEN}, layers = [b * {layers}], head lm {{ tied = false }}
           block b {{ attention = gqa(heads = 8, kv_heads = 4), mlp = swiglu(1024) }} }}"
    );
    let global_batch = Some(micro_batches * u64::from(overrides.dp.unwrap_or(1)));
    let report = explain(&plan(&source, &Overrides { seq: Some(TOKENS), global_batch, ..overrides.clone() }));
    let table = |rows: &Vec<shardwright_planner::Traffic>| {
        let mut table = Table::new();
        for row in rows {
            let total = table.entry((row.kind, row.axes.clone())).or_default();
            *total = (total.0 + row.count, total.1 + row.sent_bytes);
        }
        table
    };
    report.traffic.iter().map(table).collect()
}

fn table(rows: &[(&'static str, &str, u64, u64)]) -> Table {
    rows.iter().map(|&(kind, axes, count, bytes)| ((kind, axes.into()), (count, bytes))).collect()
}

fn minus(mut more: Table, less: &Table) -> Table {
    more.retain(|key, total| {
        let (count, bytes) = less.get(key).copied().unwrap_or_default();
        *total = (total.0 - count, total.1 - bytes);
        *total != (0, 0)
    });
    more
}

/// What one more layer adds to each micro-batch, and besides that to each step.
#[track_caller]
fn check(
    overrides: Overrides,
    each: &[(&'static str, &str, u64, u64)],
    once: &[(&'static str, &str, u64, u64)],
) {
    let layer = |micro_batches| {
        minus(step(3, micro_batches, &overrides).remove(0), &step(2, micro_batches, &overrides)[0])
    };
    let per_micro_batch = minus(layer(2), &layer(1));
    assert_eq!(per_micro_batch, table(each));
    assert_eq!(minus(layer(1), &per_micro_batch), table(once));
}

/// The norms' FP32 gradients, which each of four tensor-parallel ranks has a part of.
const NORM_SUM: (&str, &str, u64, u64) = ("all_reduce", "tp", 1, 2 * 4 * NORMS * 3 / 4);

#[test]
fn tensor_parallelism_all_reduces_twice_in_each_pass() {
    check(flags!(tp = 4), &[("all_reduce", "tp", 4, 4 * 2 * X * 3 / 4)], &[NORM_SUM]);
    // Repeating the layer repeats the sum after attention, and not the one that only the next layer reads.
    check(
        flags!(tp = 4, recompute = Recompute::Full),
        &[("all_reduce", "tp", 5, 5 * 2 * X * 3 / 4)],
        &[NORM_SUM],
    );
}

#[test]
fn sequence_parallelism_halves_each_all_reduce_and_gathers_again_for_the_weights() {
    let each = [("all_gather", "tp", 4 + 2, 6 * X * 3 / 4), ("reduce_scatter", "tp", 4, 4 * X * 3 / 4)];
    check(flags!(tp = 4, sp = true), &each, &[NORM_SUM]);
}

#[test]
fn a_key_head_on_two_ranks_costs_one_sum_a_step() {
    let (norms, keys_and_values) = (2 * 4 * NORMS * 7 / 8, 2 * 4 * (2 * 64 * HIDDEN) / 2);
    check(
        flags!(tp = 8),
        &[("all_reduce", "tp", 4, 4 * 2 * X * 7 / 8)],
        &[("all_reduce", "tp", 2, norms + keys_and_values)],
    );
}

#[test]
fn context_parallelism_exchanges_queries_keys_values_and_output() {
    let local = (2 * X + 2 * 4 * KEY_HEAD) / 4;
    check(
        flags!(cp = 4),
        &[("all_to_all", "cp", 8, 2 * local * 3 / 4)],
        &[("all_reduce", "cp", 1, 2 * 4 * LAYER * 3 / 4)],
    );
}

#[test]
fn keys_and_values_are_gathered_where_heads_run_out() {
    // Eight tensor-parallel ranks leave one head each. The gather is repeated for the backward pass.
    let each = minus(step(3, 2, &flags!(tp = 8, cp = 2)).remove(0), &step(3, 1, &flags!(tp = 8, cp = 2))[0]);
    let over_cp: Table = each.into_iter().filter(|(key, _)| key.1 == "cp").collect();
    let expected = [
        ("all_gather", "cp", 3 * 4, 3 * 4 * KEY_HEAD / 2),
        ("reduce_scatter", "cp", 3 * 2, 3 * 2 * KEY_HEAD / 2),
    ];
    assert_eq!(over_cp, table(&expected));
}

#[test]
fn each_zero_stage_moves_a_layer_as_one_bucket() {
    let (weights, gradients) = (2 * LAYER * 3 / 4, 4 * LAYER * 3 / 4);
    let (gather, scatter) = (("all_gather", "dp", 1, weights), ("reduce_scatter", "dp", 1, gradients));
    check(flags!(dp = 4), &[], &[("all_reduce", "dp", 1, 2 * gradients)]);
    check(flags!(dp = 4, zero = 1), &[], &[gather, scatter]);
    check(flags!(dp = 4, zero = 2), &[scatter], &[gather]);
    let each = [("all_gather", "dp", 2, 2 * weights), scatter];
    check(flags!(dp = 4, zero = 3), &each, &[]);
    // Between two replicas, a rank sums only its own quarter.
    check(flags!(dp = 8, zero = 3, replicas = 2), &each, &[("all_reduce", "dp", 1, 2 * (4 * LAYER / 4) / 2)]);
}

#[test]
fn a_stage_sends_one_tensor_each_way_for_each_chunk() {
    let sends = |overrides: Overrides| {
        let stages = step(8, 5, &overrides).into_iter();
        stages.map(|stage| stage[&("send", "pp".into())]).collect::<Vec<_>>()
    };
    assert_eq!(sends(flags!(pp = 3)), [(5, 5 * X), (10, 10 * X), (5, 5 * X)]);
    assert_eq!(sends(flags!(pp = 3, zero_bubble = true)), sends(flags!(pp = 3)));
    assert_eq!(sends(flags!(pp = 2, vpp = 2, tp = 2, sp = true)), [(15, 15 * X / 2); 2]);
}

#[test]
fn the_head_exchanges_four_numbers_a_token() {
    let each = minus(step(1, 2, &flags!(tp = 4)).remove(0), &step(1, 1, &flags!(tp = 4))[0]);
    // Beside the layer's four sums, the embedding has one in each pass.
    let expected = [("all_gather", "tp", 1, 3 * 4 * 4 * TOKENS), ("all_reduce", "tp", 6, 6 * 2 * X * 3 / 4)];
    assert_eq!(each, table(&expected));
}

/// For each collective of a layer's backward pass, how many GEMMs run beside it.
fn hidden_under(overrides: Overrides) -> Vec<usize> {
    let body = plan(&crate::llama(""), &Overrides { seq: Some(TOKENS), ..overrides }).body;
    let is_layers = |name: &str| name.starts_with('b') && name.ends_with(".input_gradient");
    let ops = &body.routines.iter().find(|routine| is_layers(&routine.name)).unwrap().ops;
    let gemms = |at| {
        let window = overlaps(ops).find(|window| window.start == at).unwrap_or_default();
        ops[window].iter().filter(|op| matches!(op, Op::Matmul(_))).count()
    };
    (0..ops.len()).filter(|&at| matches!(ops[at], Op::Collective(_))).map(gemms).collect()
}

#[test]
fn all_chunks_of_a_collective_but_one_run_beside_a_chunk_of_its_gemm() {
    let beside = |overrides: Overrides| {
        let body =
            plan(&crate::llama(""), &Overrides { seq: Some(TOKENS), tp_chunks: Some(4), ..overrides }).body;
        let ops = &body.routines.iter().find(|routine| routine.name == "b.forward").unwrap().ops;
        let is_hidden = |at| overlaps(ops).any(|window| window.start == at);
        let collectives = (0..ops.len()).filter(|&at| matches!(ops[at], Op::Collective(_)));
        String::from_iter(collectives.map(|at| if is_hidden(at) { 'h' } else { '-' }))
    };
    assert_eq!(beside(flags!(tp = 2)), "hhh-hhh-");
    // Attention needs its tokens in order.
    assert_eq!(beside(flags!(tp = 2, sp = true)), "---hhhhhh-");

    let bytes = |count| {
        let rows = step(1, 1, &flags!(tp = 4, sp = true, tp_chunks = count)).remove(0);
        Vec::from_iter(rows.into_iter().map(|(key, (_, bytes))| (key, bytes)))
    };
    assert_eq!(bytes(4), bytes(1));
}

#[test]
fn chunks_that_cannot_be_had_are_refused() {
    let refused = |source: &str, overrides: Overrides, expected: &str| {
        let spec = shardwright_spec::parse("m.sw", source).unwrap();
        let why = shardwright_planner::compile(&spec, &Overrides { seq: Some(TOKENS), ..overrides });
        let why = why.map(drop).unwrap_err().to_string();
        assert!(why.contains(expected), "{why}");
    };
    let llama = &crate::llama("");
    refused(llama, flags!(tp_chunks = 2), "tp = 1; leave it out");
    refused(llama, flags!(tp = 2, tp_chunks = 0), "from 1 to 16");
    refused(llama, flags!(tp = 2, tp_chunks = 2, overlap = true), "leave one out");
    refused(llama, flags!(tp = 2, sp = true, tp_chunks = 3), "into 6 equal parts, and it has 256 tokens");
    let wide = &llama.replace("hidden = 32", "hidden = 16384");
    refused(wide, flags!(tp = 2, sp = true, tp_chunks = 16), "parts of 8 tokens, and they need at least 16");
    let blockwise = &format!("{llama}\nprecision {{ default = fp8(blockwise) }}");
    refused(blockwise, flags!(tp = 2, tp_chunks = 2), "no GEMM of this plan");
}

#[test]
fn backward_collectives_run_beside_gemms() {
    // Nothing is ready when the output's gradient is summed or gathered. The MLP's two are when attention's is.
    assert_eq!(hidden_under(flags!(tp = 2)), [0, 2]);
    assert_eq!(hidden_under(flags!(tp = 2, sp = true)), [0, 1, 1, 1, 1, 2]);
    assert_eq!(hidden_under(flags!(tp = 2, sp = true, recompute = Recompute::Selective)), [0, 1, 1, 1, 1, 2]);
}

#[test]
fn across_nodes_a_delta_layer_sends_its_states_at_any_length() {
    let source = "model m { vocab = 64, hidden = 1024, max_positions = 1048576, layers = [b]
                    block b { attention = gated_delta(key_heads = 16, value_heads = 32), mlp = swiglu(64) } }";
    let sent = |cp, seq| {
        let body = plan(source, &flags!(cp = cp, seq = seq, micro_batch = 1)).body;
        let passes = body
            .routines
            .iter()
            .filter(|own| own.name.starts_with("b.") && own.phase != shardwright_plan::Phase::Exchange);
        let all = passes.flat_map(|routine| &routine.ops).filter_map(|op| match op {
            Op::Collective(op) if op.kind.name() != "shift" => {
                Some((op.kind.name(), shardwright_planner::sent_bytes(op)))
            }
            _ => None,
        });
        Vec::from_iter(all)
    };
    // `[E | M]` in each pass, and the states' gradients.
    let state = 15 * 32 * 128 * 128 * 2;
    for seq in [1 << 16, 1 << 18] {
        let mut sent = sent(16, seq);
        sent.sort();
        assert_eq!(sent, [state, 2 * state, 2 * state].map(|bytes| ("all_gather", bytes)));
    }
    assert!(
        sent(8, 1 << 16).iter().all(|(kind, _)| *kind == "all_to_all"),
        "within a node, one pass is quicker"
    );
}
