//! Plans for several ranks: what the sharding pass derives, the order of calls, stages, and refusals.

use shardwright_plan::{Category, Plan, Program, Stream};
use shardwright_planner::{Overrides, compile, explain};
use shardwright_spec::Recompute;

use crate::refusals::check as refused;
use crate::routines::{check, printed};
use crate::{example, flags, llama, parse, plan, qwen};

#[test]
fn collectives_come_from_changes_of_layout() {
    let text = printed(&llama(""), flags!(tp = 2, sp = true, cp = 2), "b", "schedule");
    check(
        text.split("input_gradient").next().unwrap(),
        "
        forward:
          attention_norm = norm(x, attention_norm.weight)
          attention_norm.all_gather = all_gather(attention_norm)
          qkv = matmul(attention_norm.all_gather, qkv.weight')
          v_dense = copy(v)
          q_rope = rope(Position, rope_table, q)
          k_rope = rope(Position, rope_table, k)
          q_rope.stack = shuffle(q_rope)
          q_rope.all_to_all = all_to_all(q_rope.stack)
          k_rope.all_gather = all_gather(k_rope)
          v.all_gather = all_gather(v_dense)
          attention, stats = attention(Position, q_rope.all_to_all, k_rope.all_gather, v.all_gather)
          attention.all_to_all = all_to_all(attention)
          attention.unstack = shuffle(attention.all_to_all)
          o = matmul(attention.unstack, o.weight')
          o.reduce_scatter = reduce_scatter(o)
          h = add(o.reduce_scatter, x)
          mlp_norm = norm(h, mlp_norm.weight)
          mlp_norm.all_gather = all_gather(mlp_norm)
          gate_up, silu_gate = gated_matmul(mlp_norm.all_gather, gate_up.weight)
          down = matmul(silu_gate, down.weight')
          down.reduce_scatter = reduce_scatter(down)
          y = add(down.reduce_scatter, h)
        ",
    );
}

/// A call on the communication stream is in brackets, and `<n` waits for call `n`.
fn calls(plan: &Plan, stage: usize, program: Program) -> String {
    let calls = plan.body.stages[stage].calls(program, 0).iter().map(|call| {
        let routine = plan.body.routines[call.routine.0 as usize].name.rsplit('.').next().unwrap();
        let text =
            format!("{}:{routine}{}", call.unit, call.after.map_or(String::new(), |at| format!("<{at}")));
        if call.stream == Stream::Communication { format!("[{text}]") } else { text }
    });
    calls.collect::<Vec<_>>().join(" ")
}

#[test]
fn sharded_weights_are_fetched_one_unit_ahead() {
    assert_eq!(
        calls(&plan(&llama(""), &flags!(dp = 2, zero = 3)), 0, Program::Forward),
        "[embedding:gather] [layers.0:gather] embedding:forward<0 [layers.1:gather<2] layers.0:forward<1 \
         [head:gather<4] layers.1:forward<3 head:forward<5"
    );
}

#[test]
fn gradients_leave_under_the_last_backward_pass_and_tied_ones_after_it() {
    let plan = plan(&qwen(""), &flags!(dp = 2, pp = 2, stage_layers = vec![1, 1]));
    assert_eq!(
        calls(&plan, 1, Program::LastBackward),
        "head:input_gradient head:weight_gradient [head:sum<1] layers.1:input_gradient layers.1:weight_gradient \
         [layers.1:sum<4]"
    );
    assert!(calls(&plan, 0, Program::Update).starts_with("[embedding:sum] embedding:squares<0"));
    assert!(calls(&plan, 1, Program::Update).starts_with("[head:sum] layers.1:squares"));
}

#[test]
fn the_head_counts_towards_its_stage() {
    let layers = |flags| plan(&example("qwen3-0.6b"), &flags).envelope.layout.stage_layers;
    assert_eq!(layers(flags!(pp = 2)), [16, 12]);
    assert_eq!(layers(flags!(pp = 4, vpp = 2)), [4, 4, 4, 4, 4, 4, 4, 0]);
    assert_eq!(layers(flags!(pp = 2, stage_layers = vec![28, 0])), [28, 0]);
}

#[test]
fn zero_divides_the_state_stage_by_stage() {
    let source = example("llama3-8b-8l");
    let per_parameter = |zero| {
        let report = explain(&plan(
            &source,
            &flags!(dp = 8, zero = zero, micro_batch = 1, state = shardwright_plan::Precision::Fp32),
        ));
        let kept = [Category::Weights, Category::ComputeWeights, Category::Gradients, Category::Moments];
        let bytes: u64 =
            report.memory.iter().filter(|part| kept.contains(&part.category)).map(|part| part.bytes).sum();
        bytes as f64 / report.parameters as f64
    };
    assert_eq!([0, 1, 2, 3].map(per_parameter), [18.0, 6.0 + 12.0 / 8.0, 2.0 + 16.0 / 8.0, 18.0 / 8.0]);
}

#[test]
fn more_ranks_and_micro_batches_add_no_calls() {
    let size = |dp: u32, global_batch| {
        let body =
            plan(&qwen(""), &flags!(tp = 2, pp = 2, zero = 3, dp = dp, global_batch = global_batch)).body;
        body.stages.iter().flat_map(|stage| &stage.programs).map(|listing| listing.calls.len()).sum::<usize>()
    };
    assert_eq!(size(4096, 1 << 20), size(2, 2));
}

#[test]
fn an_impossible_layout_names_the_nearest_that_work() {
    let source = qwen("");
    refused(&source, flags!(tp = 3), "tp = 3 does not divide heads = 4 in block `b`; tp can be 1, 2 or 4");
    let six = source.replace("heads = 4, kv_heads = 2", "heads = 6, kv_heads = 2, head_dim = 8");
    refused(
        &six,
        flags!(tp = 3),
        "neither divides nor is a multiple of kv_heads = 2 in block `b`; tp can be 1, 2 or 6",
    );
    refused(&source, flags!(pp = 5), "make 5 parts of 2 layers, an embedding and a head; pp can be up to 4");
    refused(&source, flags!(pp = 2, vpp = 3), "at this pp, vpp can be up to 2");
    refused(&source, flags!(vpp = 2), "raise pp, or set vpp = 1");
    refused(&source, flags!(zero_bubble = true), "raise pp, or turn it off");
    refused(
        &source,
        flags!(pp = 2, stage_layers = vec![2, 1]),
        "it needs 2 numbers (pp * vpp) that add up to 2",
    );
    refused(&source, flags!(pp = 3, stage_layers = vec![1, 0, 1]), "only the first and the last");
    refused(&source, flags!(gpus = 8, tp = 2, dp = 2), "take 4 GPUs, and gpus = 8; use gpus = 4, or dp = 4");
    refused(&source, flags!(gpus = 6, tp = 4), "use gpus = 4, or sizes whose product divides 6");
    refused(&source, flags!(dp = 6, zero = 1, replicas = 4), "replicas can be 1, 2, 3 or 6");
    refused(&source, flags!(dp = 2, replicas = 2), "set zero to 1, 2 or 3");
    refused(
        &source,
        flags!(cp = 3, seq = 16),
        "cp = 3 cuts a row into 6 equal parts, and seq = 16 does not divide; seq can be 12 or 18",
    );
    refused(&source, flags!(tp = 4, sp = true, seq = 2), "seq can be 4");
    refused(&source, flags!(dp = 1 << 21), "a plan has at most 1048576 ranks");
}

#[test]
fn a_layout_over_the_memory_names_those_that_fit() {
    let source = example("llama3-8b-8l").replace("* 8]", "* 32]");
    let asked = Overrides {
        state: Some(shardwright_plan::Precision::Fp32),
        ..flags!(gpus = 8, micro_batch = 1, recompute = Recompute::None)
    };
    refused(
        &source,
        asked.clone(),
        "it fits with zero = 1, or with tp = 4 and dp = 2, or with pp = 4 and dp = 2",
    );
    for nearest in [
        Overrides { zero: Some(1), ..asked.clone() },
        Overrides { tp: Some(4), ..asked.clone() },
        Overrides { pp: Some(4), ..asked.clone() },
    ] {
        plan(&source, &nearest);
    }
    let large = source.replace("* 32]", "* 320]");
    let message = compile(&parse(&large), &Overrides { pp: Some(2), ..asked }).unwrap_err().to_string();
    assert!(message.starts_with("stage 0 needs"), "{message}");
}
