//! Policy losses and DPO at their edges. tests/parity holds their values against PyTorch.

use serde_json::json;
use shardwright::runtime::{Example, IGNORE};

use crate::support::{Folder, assert_close, lines};

#[test]
fn masked_samples_and_zero_probabilities_stay_finite() {
    let folder = Folder::new();
    folder.compile_with("m", "", "role actor { loss = grpo(kl = 0.1, entropy = 0.1, temperature = 0.001) }");
    let mut trainer = folder.trainer("m.plan");
    let example = Example::new([1, 2, 3, 4])
        .with_column("old_logprobs", [-1e30, f32::NEG_INFINITY, 0.0])
        .with_column("ref_logprobs", [0.0, f32::NEG_INFINITY, 0.0])
        .with_column("advantages", [0.0, -1.0, 1.0]);
    let masked = example.clone().with_labels([IGNORE; 4]);
    let (pass, scores) = trainer.forward_backward_scored(&[example, masked.clone()]).unwrap();
    assert!(scores[0].scores.iter().all(|logprob| logprob.exp() == 0.0 && logprob.is_finite()));
    assert!(pass.loss.is_finite() && pass.metrics.values().all(|value| value.is_finite()));
    assert!(trainer.optimizer_step().unwrap().grad_norm.is_finite());

    let step = trainer.step(&[masked]).unwrap();
    assert_eq!((step.pass.loss, step.update.grad_norm, step.pass.notices.len()), (0.0, 0.0, 1));
    let refusal = trainer.step(&[Example::new([1, 2]).with_column("advantage", [1.0])]).unwrap_err();
    assert!(refusal.to_string().contains("there is no column `advantage`"));
    assert!(
        trainer
            .backward(&[Example::new([1, 2])], &[[1.0]])
            .unwrap_err()
            .to_string()
            .contains("`loss = custom`")
    );
}

#[test]
fn dpo_keeps_pairs_together_and_starts_at_log_two_against_its_own_scores() {
    let folder = Folder::new();
    folder.compile_with("m", "", "role actor { loss = dpo }");
    let side = |first: u32| json!({ "input_ids": (first..first + 5 + first % 11).collect::<Vec<_>>() });
    let mut pairs: Vec<_> =
        (0..12).map(|n| json!({ "chosen": side(n), "rejected": side(50 + 3 * n) })).collect();
    folder.write_lines("p.jsonl", pairs.clone());
    folder.refused("train m.plan --data d.jsonl", "lines of `chosen` and `rejected`");
    for (pair, scores) in pairs.iter_mut().zip(lines(&folder.ok("score m.plan --data p.jsonl").stdout)) {
        for key in ["chosen", "rejected"] {
            pair[key]["ref_logprobs"] = scores[key]["logprobs"].clone();
        }
    }
    folder.write_lines("p.jsonl", pairs);
    folder.ok("train m.plan --data p.jsonl --lr 0 --log log");
    let losses = folder.column("log", "loss");
    assert!(losses.len() > 1);
    assert_close(&losses, &vec![2f64.ln(); losses.len()], 1e-5);
    folder.ok("verify m.plan");
}
