//! What the loss is divided by, and what masks and weights do to it.

use serde_json::json;
use shardwright::runtime::{Example, IGNORE, Notice};

use crate::support::{Folder, QWEN, assert_close};

#[test]
fn the_loss_is_the_mean_over_targets_not_over_micro_batches() {
    let folder = Folder::new();
    folder.write("m.sw", QWEN.replace("tied = true", "tied = false, bias = true"));
    folder.ok("compile m.sw --precision fp32 --seq 3 --micro-batch 1");
    // With no weight in the head, its bias is the logits: token 0 costs 4, and token 1 costs 2.
    let mut bias = vec![((1.0 - (-4f32).exp() - (-2f32).exp()) / 128.0).ln(); 130];
    bias[..2].copy_from_slice(&[-4.0, -2.0]);
    let mut trainer = folder.trainer("m.plan");
    trainer.set_parameter("lm.weight", &[0.0; 130 * 32]).unwrap();
    trainer.set_parameter("lm.bias", &bias).unwrap();
    trainer.save(folder.path("start"), None).unwrap();

    folder.write_lines("d.jsonl", [json!({"input_ids": [9, 0]}), json!({"input_ids": [9, 1, 1, 1]})]);
    folder.ok("train m.plan --weights start --data d.jsonl --log log");
    assert_close(&folder.column("log", "loss"), &[2.5], 1e-6);
}

#[test]
fn labels_are_unshifted_and_masked_ones_do_not_count() {
    let folder = Folder::with_plan();
    folder.write_lines("d.jsonl", [json!({"input_ids": [5, 6, 7, 8, 9], "labels": [5, -100, 7, -100, 9]})]);
    let scores = &folder.ok("score m.plan --data d.jsonl").logprobs()[0];
    folder.ok("train m.plan --data d.jsonl --log log");
    assert_close(&folder.column("log", "loss"), &[-(scores[1] + scores[3]) / 2.0], 1e-6);
}

#[test]
fn a_step_with_every_token_masked_is_zero_with_a_notice() {
    let step = Folder::with_plan()
        .trainer("m.plan")
        .step(&[Example::new([5, 6, 7]).with_labels([IGNORE; 3])])
        .unwrap();
    assert_eq!(step.pass.notices, [Notice::NoTargets]);
    assert_eq!(
        [step.pass.loss, step.update.grad_norm, step.pass.accuracy, step.pass.targets as f64],
        [0.0; 4]
    );
}

#[test]
fn a_fully_masked_micro_batch_changes_nothing() {
    let folder = Folder::new();
    folder.ok("compile m.sw --precision fp32 --micro-batch 1");
    let (kept, masked) =
        (json!({"input_ids": [5, 6, 7]}), json!({"input_ids": vec![3; 17], "labels": vec![-100; 17]}));
    folder.write_lines("alone.jsonl", [kept.clone()]);
    folder.write_lines("among.jsonl", [masked.clone(), kept, masked]);
    for name in ["alone", "among"] {
        folder.ok(&format!("train m.plan --data {name}.jsonl --steps 3 --log {name}"));
    }
    for key in ["loss", "grad_norm"] {
        assert_close(&folder.column("among", key), &folder.column("alone", key), 1e-6);
    }
}

#[test]
fn token_weights_give_the_gradient_of_weighted_cross_entropy() {
    let (tokens, weights) = ([5, 6, 7, 8, 9], [0.0, 1.0, 2.0, 0.5]);
    let mut trainer = Folder::with_plan().trainer("m.plan");
    let mut gradient = |example: Example| {
        trainer.discard_gradients();
        trainer.forward_backward(&[example]).unwrap();
        trainer.gradient("embedding.weight").unwrap()
    };
    let mut expected = vec![0.0; 130 * 32];
    for (at, weight) in (1..).zip(weights) {
        let mut labels = [-100; 5];
        labels[at] = tokens[at] as i32;
        let alone = gradient(Example::new(tokens).with_labels(labels));
        expected.iter_mut().zip(alone).for_each(|(sum, part)| *sum += weight * part / 4.0);
    }
    assert_close(&gradient(Example::new(tokens).with_weights(weights)), &expected, 1e-5);
}
