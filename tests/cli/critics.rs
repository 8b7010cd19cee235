//! Critics, forward-only roles, and bounds on metrics.

use serde_json::{Value, json};
use shardwright::runtime::Plan;
use shardwright_plan::Category;
use shardwright_runtime::PlanInternals;

use crate::support::{Folder, QWEN, assert_close, lines};

const CRITIC: &str = "role critic { heads = [value] }";

fn values(folder: &Folder, weights: &str) -> (Vec<f64>, bool) {
    let outcome = folder.ok(&format!("score critic.plan --data d.jsonl --weights {weights}"));
    let values = |line: Value| serde_json::from_value::<Vec<f64>>(line["values"].clone()).unwrap();
    (lines(&outcome.stdout).into_iter().flat_map(values).collect(), outcome.stderr.contains("no value head"))
}

#[test]
fn a_critic_starts_from_any_actor_with_a_new_head_and_keeps_a_saved_one() {
    for tied in [true, false] {
        let folder = Folder::new();
        let model = QWEN.replace("tied = true", &format!("tied = {tied}")).replacen(
            "vocab = 130",
            "vocab = 130, head value {}",
            1,
        );
        folder.write("m.sw", model + "role actor {}\n" + CRITIC);
        folder.ok("compile m.sw --precision fp32");
        folder.ok("compile m.sw --precision fp32 --role critic -o critic.plan");
        folder.ok("train m.plan --data d.jsonl --steps 1 --out actor");
        folder.ok("export hf actor -o actor-hf");
        let (start, is_new) = values(&folder, "actor");
        assert!(is_new);
        assert_eq!(values(&folder, "actor-hf"), (start.clone(), true));

        folder.write_lines("r.jsonl", [json!({"input_ids": [0, 1, 2], "returns": [1, -2]})]);
        folder
            .ok("train critic.plan --weights actor-hf --data r.jsonl --out critic --log log")
            .says("no value head");
        assert_close(
            &folder.column("log", "loss"),
            &[((start[0] - 1.0).powi(2) + (start[1] + 2.0).powi(2)) / 4.0],
            1e-5,
        );
        folder.ok("export hf critic -o critic-hf");
        let (trained, is_new) = values(&folder, "critic");
        assert!(!is_new && trained != start);
        assert_eq!(values(&folder, "critic-hf"), (trained, false));
        let tensors = folder.tensors("critic-hf/model.safetensors");
        assert!(tensors["score.weight"].0 == [1, 32] && !tensors.contains_key("lm_head.weight"));
        assert!(folder.text("critic-hf/config.json").contains("ForTokenClassification"));
    }
}

#[test]
fn a_column_that_is_missing_misshapen_or_not_finite_is_refused_with_its_line() {
    let folder = Folder::new();
    folder.compile_with("critic", "head value {}", CRITIC);
    for (line, message) in [
        (r#"{"input_ids": [1, 2, 3]}"#, "r.jsonl:1: the loss needs the column `returns`"),
        (r#"{"input_ids": [1, 2, 3], "returns": [1, 2, 3]}"#, "`returns`: 3 values for 3 tokens"),
        (r#"{"input_ids": [1, 2, 3], "returns": [1, 1e99]}"#, "`returns[1]` is"),
        (r#"{"input_ids": [1, 2, 3], "returns": 1}"#, "must be a list of numbers"),
        (r#"{"text": "abc"}"#, "text has no columns"),
    ] {
        folder.write("r.jsonl", line);
        folder.refused("train critic.plan --data r.jsonl --tokenizer tok", message);
    }
}

#[test]
fn a_forward_only_plan_scores_alike_with_no_training_state() {
    let folder = Folder::with_plan();
    folder.compile_with("reference", "", "role reference { loss = none }");
    let [actor, reference] = ["m", "reference"]
        .map(|plan| folder.ok(&format!("score {plan}.plan --data d.jsonl")).logprobs().concat());
    assert_close(&reference, &actor, 1e-6);
    folder.refused("train reference.plan --data d.jsonl", "only scores");

    let plan = Plan::load(folder.path("reference.plan")).unwrap();
    let bytes = |category| plan.body().stages[0].regions_of(category).map(|region| region.bytes).sum::<u64>();
    assert_eq!([Category::Gradients, Category::Moments, Category::ComputeWeights].map(bytes), [0; 3]);
    // Only the head's input waits in the slot.
    assert_eq!(bytes(Category::Activations), plan.body().batch.tokens() * 32 * 4);
}

#[test]
fn a_broken_bound_ends_the_run_after_its_step_is_logged_and_saved() {
    let folder = Folder::new();
    folder.compile_with("kept", "", "assert { loss < 9, grad_norm > 0 }");
    folder.ok("train kept.plan --data d.jsonl --steps 2");
    folder.compile_with("broken", "", "assert { loss <= 1.5 }");
    folder.refused(
        "train broken.plan --data d.jsonl --steps 2 --log log --out run",
        "the spec asserts `loss <= 1.5`",
    );
    assert_eq!((folder.lines("log").len(), folder.entries("run")), (1, vec!["step-00000001".into()]));
}
