//! What the passes make of small models, printed so that the wiring can be checked by eye.
//! A prime marks a transposed operand, and a star a value that is computed again.

use shardwright_planner::{ComputeChoice, Overrides, print_passes};
use shardwright_spec::Recompute;

use crate::{GPT2, flags, llama, parse, qwen};

pub fn printed(source: &str, overrides: Overrides, kind: &str, pass: &str) -> String {
    let passes = print_passes(&parse(source), &Overrides { seq: Some(16), ..overrides }).unwrap();
    passes.into_iter().find(|printed| printed.kind == kind && printed.pass == pass).expect(kind).text
}

#[track_caller]
pub fn check(text: &str, expected: &str) {
    let lines = |text: &str| text.trim().lines().map(|line| line.trim().to_string()).collect::<Vec<_>>();
    assert!(lines(text) == lines(expected), "got:\n{text}");
}

#[test]
fn an_unfused_layer_has_only_plain_ops() {
    check(
        &printed(&qwen(""), flags!(fusion = false), "b", "schedule"),
        "
        forward:
          attention_norm = norm(x, attention_norm.weight)
          q = matmul(attention_norm, q.weight')
          k = matmul(attention_norm, k.weight')
          v = matmul(attention_norm, v.weight')
          q_norm = norm(q, q_norm.weight)
          k_norm = norm(k, k_norm.weight)
          q_rope = rope(Position, rope_table, q_norm)
          k_rope = rope(Position, rope_table, k_norm)
          attention, stats = attention(Position, q_rope, k_rope, v)
          o = matmul(attention, o.weight')
          h = add(o, x)
          mlp_norm = norm(h, mlp_norm.weight)
          gate = matmul(mlp_norm, gate.weight')
          up = matmul(mlp_norm, up.weight')
          silu_gate = formula(gate, up)
          down = matmul(silu_gate, down.weight')
          y = add(down, h)
        input_gradient:
          dsilu_gate = matmul(dy, down.weight)
          dgate, dup = formula(gate, up, dsilu_gate)
          dmlp_norm.1 = matmul(dup, up.weight)
          dmlp_norm.2 = matmul(dgate, gate.weight)
          dmlp_norm = add(dmlp_norm.1, dmlp_norm.2)
          dh.2, mlp_norm_partials = norm_grad(h, mlp_norm.weight, dmlp_norm)
          dh = add(dy, dh.2)
          dattention = matmul(dh, o.weight)
          dq_rope_f32, dk_rope, dv = attention_grad(Position, Remaining, q_rope, k_rope, v, attention, stats, dattention)
          dq_rope = copy(dq_rope_f32)
          dk_norm = rope_grad(Position, rope_table, dk_rope)
          dq_norm = rope_grad(Position, rope_table, dq_rope)
          dk, k_norm_partials = norm_grad(k, k_norm.weight, dk_norm)
          dq, q_norm_partials = norm_grad(q, q_norm.weight, dq_norm)
          dattention_norm.1 = matmul(dv, v.weight)
          dattention_norm.2 = matmul(dk, k.weight)
          dattention_norm.4 = matmul(dq, q.weight)
          dattention_norm.3 = add(dattention_norm.1, dattention_norm.2)
          dattention_norm = add(dattention_norm.3, dattention_norm.4)
          dx.2, attention_norm_partials = norm_grad(x, attention_norm.weight, dattention_norm)
          dx = add(dh, dx.2)
        weight_gradient:
          ddown.weight += matmul(dy', silu_gate)
          dup.weight += matmul(dup', mlp_norm)
          dgate.weight += matmul(dgate', mlp_norm)
          dmlp_norm.weight += column_sum(mlp_norm_partials)
          do.weight += matmul(dh', attention)
          dk_norm.weight += column_sum(k_norm_partials)
          dq_norm.weight += column_sum(q_norm_partials)
          dv.weight += matmul(dv', attention_norm)
          dk.weight += matmul(dk', attention_norm)
          dq.weight += matmul(dq', attention_norm)
          dattention_norm.weight += column_sum(attention_norm_partials)",
    );
}

#[test]
fn a_fused_layer_has_no_copy_and_no_sum() {
    check(
        &printed(&qwen(""), flags!(), "b", "schedule"),
        "
        forward:
          attention_norm = norm(x, attention_norm.weight)
          qkv = matmul(attention_norm, qkv.weight')
          q_rope = rope(Position, rope_table, q, q_norm.weight)
          k_rope = rope(Position, rope_table, k, k_norm.weight)
          attention, stats = attention(Position, q_rope, k_rope, v)
          h = matmul(attention, o.weight', x)
          mlp_norm = norm(h, mlp_norm.weight)
          gate_up, silu_gate = gated_matmul(mlp_norm, gate_up.weight)
          y = matmul(silu_gate, down.weight', h)
        input_gradient:
          dgate_up, silu_gate* = gated_matmul_grad(dy, down.weight, gate_up)
          dmlp_norm = matmul(dgate_up, gate_up.weight)
          dh, mlp_norm_partials = norm_grad(h, mlp_norm.weight, dmlp_norm, dy)
          dattention = matmul(dh, o.weight)
          dq_rope_f32, dk_rope, dv = attention_grad(Position, Remaining, q_rope, k_rope, v, attention, stats, dattention)
          dk, k_norm_partials = rope_grad(Position, rope_table, k, dk_rope, k_norm.weight)
          dq, q_norm_partials = rope_grad(Position, rope_table, q, dq_rope_f32, q_norm.weight)
          dattention_norm = matmul(dqkv, qkv.weight)
          dx, attention_norm_partials = norm_grad(x, attention_norm.weight, dattention_norm, dh)
        weight_gradient:
          ddown.weight += matmul(dy', silu_gate*)
          dgate_up.weight += matmul(dgate_up', mlp_norm)
          dmlp_norm.weight += column_sum(mlp_norm_partials)
          do.weight += matmul(dh', attention)
          dk_norm.weight += column_sum(k_norm_partials)
          dq_norm.weight += column_sum(q_norm_partials)
          dqkv.weight += matmul(dqkv', attention_norm)
          dattention_norm.weight += column_sum(attention_norm_partials)",
    );
}

#[test]
fn rope_and_the_gradients_of_a_llama_layer_run_in_place() {
    check(
        &printed(&llama(""), flags!(), "b", "memory"),
        "
        forward:
          attention_norm@saved+8192 = norm(x, attention_norm.weight)
          qkv@saved+6144 = matmul(attention_norm, qkv.weight')
          q_rope@saved+6144 = rope(Position, rope_table, q)
          k_rope@saved+6208 = rope(Position, rope_table, k)
          attention@saved+9216, stats@saved+4096 = attention(Position, q_rope, k_rope, v)
          h@saved+10240 = matmul(attention, o.weight', x)
          mlp_norm@saved+11264 = norm(h, mlp_norm.weight)
          gate_up@saved+0, silu_gate@scratch+0 = gated_matmul(mlp_norm, gate_up.weight)
          y = matmul(silu_gate, down.weight', h)
        input_gradient:
          dgate_up@saved+0, silu_gate*@deferred+2048 = gated_matmul_grad(dy, down.weight, gate_up)
          dmlp_norm@deferred+4096 = matmul(dgate_up, gate_up.weight)
          dh@deferred+4096, mlp_norm_partials@deferred+5120 = norm_grad(h, mlp_norm.weight, dmlp_norm, dy)
          dattention@scratch+6144 = matmul(dh, o.weight)
          dq_rope_f32@scratch+4096, dk_rope@deferred+64, dv@deferred+96 = attention_grad(Position, Remaining, q_rope, k_rope, v, attention, stats, dattention)
          dk@deferred+64 = rope_grad(Position, rope_table, dk_rope)
          dq@deferred+0 = rope_grad(Position, rope_table, dq_rope_f32)
          dattention_norm@scratch+0 = matmul(dqkv, qkv.weight)
          dx, attention_norm_partials@deferred+5376 = norm_grad(x, attention_norm.weight, dattention_norm, dh)
        weight_gradient:
          ddown.weight += matmul(dy', silu_gate*)
          dgate_up.weight += matmul(dgate_up', mlp_norm)
          dmlp_norm.weight += column_sum(mlp_norm_partials)
          do.weight += matmul(dh', attention)
          dqkv.weight += matmul(dqkv', attention_norm)
          dattention_norm.weight += column_sum(attention_norm_partials)",
    );
}

#[test]
fn without_rope_a_copy_moves_dq_into_the_joined_gradient_even_in_fp32() {
    check(
        &printed(GPT2, flags!(precision = ComputeChoice::Fp32), "b", "schedule"),
        "
        forward:
          attention_norm = norm(x, attention_norm.weight, attention_norm.bias)
          qkv = matmul(attention_norm, qkv.weight', qkv.bias)
          attention, stats = attention(Position, q, k, v)
          h = matmul(attention, o.weight', o.bias, x)
          mlp_norm = norm(h, mlp_norm.weight, mlp_norm.bias)
          up = matmul(mlp_norm, up.weight', up.bias)
          gelu_exact = formula(up)
          y = matmul(gelu_exact, down.weight', down.bias, h)
        input_gradient:
          dgelu_exact = matmul(dy, down.weight)
          dup, gelu_exact* = formula(up, dgelu_exact)
          dmlp_norm = matmul(dup, up.weight)
          dh, mlp_norm_partials = norm_grad(h, mlp_norm.weight, dmlp_norm, dy)
          dattention = matmul(dh, o.weight)
          dq_dense, dk, dv = attention_grad(Position, Remaining, q, k, v, attention, stats, dattention)
          dq = copy(dq_dense)
          dattention_norm = matmul(dqkv, qkv.weight)
          dx, attention_norm_partials = norm_grad(x, attention_norm.weight, dattention_norm, dh)
        weight_gradient:
          ddown.bias += column_sum(dy)
          ddown.weight += matmul(dy', gelu_exact*)
          dup.bias += column_sum(dup)
          dup.weight += matmul(dup', mlp_norm)
          dmlp_norm.weight += column_sum(mlp_norm_partials)
          dmlp_norm.bias += column_sum(dmlp_norm)
          do.bias += column_sum(dh)
          do.weight += matmul(dh', attention)
          dqkv.bias += column_sum(dqkv)
          dqkv.weight += matmul(dqkv', attention_norm)
          dattention_norm.weight += column_sum(attention_norm_partials)
          dattention_norm.bias += column_sum(dattention_norm)",
    );
}

#[test]
fn learned_positions_are_a_second_table() {
    check(
        &printed(GPT2, flags!(), "embedding", "schedule"),
        "
        forward:
          embedding = embed(Token, embedding.weight)
          positions = embed(Position, positions.weight)
          y = add(embedding, positions)
        weight_gradient:
          dpositions.weight += embed_grad(Position, PositionOrder, dy)
          dembedding.weight += embed_grad(Token, TokenOrder, dy)",
    );
}

#[test]
fn a_frozen_weight_is_not_joined_and_nothing_runs_below_the_lowest_that_trains() {
    let source =
        llama("train { freeze = [embedding, layers[0], attention_norm, attention.q, mlp_norm, mlp.gate] }");
    let source = source.replace("b * 2", "b, c").replace("layers = ", "block c : b {}\nlayers = ");
    assert!(!printed(&source, flags!(), "b/frozen", "schedule").contains("gradient"));
    check(
        printed(&source, flags!(), "c", "schedule").split_once("input_gradient:").unwrap().1,
        "
          dsilu_gate = matmul(dy, down.weight)
          dgate, dup, silu_gate* = formula(gate, up, dsilu_gate)
          dmlp_norm.2 = matmul(dgate, gate.weight)
          dmlp_norm = matmul(dup, up.weight, dmlp_norm.2)
          dh = norm_grad(h, mlp_norm.weight, dmlp_norm, dy)
          dattention = matmul(dh, o.weight)
          dq_rope_f32, dk_rope, dv = attention_grad(Position, Remaining, q_rope, k_rope, v, attention, stats, dattention)
          dk = rope_grad(Position, rope_table, dk_rope)
        weight_gradient:
          ddown.weight += matmul(dy', silu_gate*)
          dup.weight += matmul(dup', mlp_norm)
          do.weight += matmul(dh', attention)
          dkv.weight += matmul(dkv', attention_norm)",
    );
}

#[test]
fn recompute_saves_less_and_less() {
    let saved = |source: &str, recompute, kind| {
        let text = printed(source, flags!(recompute = recompute), kind, "memory");
        let forward = text.split_once("input_gradient:").unwrap().0.split([' ', ',']);
        forward.filter_map(|word| Some(word.split_once("@saved")?.0)).collect::<Vec<_>>().join(" ")
    };
    let (qwen, llama) = (qwen(""), llama(""));
    assert_eq!(
        saved(&qwen, Recompute::None, "b"),
        "attention_norm qkv q_rope k_rope attention stats h mlp_norm gate_up"
    );
    assert_eq!(saved(&qwen, Recompute::Selective, "b/selective"), "qkv attention stats h gate_up");
    for source in [&qwen, &llama, GPT2] {
        assert_eq!(saved(source, Recompute::Most, "b/most"), "attention stats h");
    }
    // The last three are one sum, in one place.
    let adapted = format!("{qwen}\nlora {{ rank = 8, targets = [layers] }}");
    assert_eq!(saved(&adapted, Recompute::Most, "b/most"), "attention stats o_b o_adapted h");
    assert_eq!(saved(&qwen, Recompute::Full, "b/full"), "");
    // Here the rotated Q and K take the place of the plain ones.
    assert_eq!(
        saved(&llama, Recompute::Selective, "b/selective"),
        "qkv q_rope k_rope attention stats h gate_up"
    );
    assert_eq!(saved(GPT2, Recompute::Selective, "b/selective"), "qkv attention stats h up");
}

#[test]
fn a_graph_prints_its_named_dimensions_and_a_routine_its_bases() {
    let graph = printed(&qwen(""), flags!(), "b", "precision");
    assert!(graph.contains("q: bf16[Tokens=16, KvHeads=2 Group=2 Whole=8] = matmul("), "{graph}");
    check(
        &printed(&qwen(""), flags!(), "embedding", "lowering"),
        "
        routine embedding.forward [forward] (batch 64, compute_weights 8192, output 1024)
          embedding: embed ids=batch:i32[16x1] table=compute_weights:bf16[128x32] -> out=output:bf16[16x32]
        routine embedding.weight_gradient [weight_gradient] (batch0 64, batch1 64, output_gradient 1024, gradients 16384)
          embedding: embed_grad ids=batch0:i32[16x1] order=batch1:i32[16x1] dy=output_gradient:bf16[16x32] -> table+=gradients:f32[128x32]",
    );
}
