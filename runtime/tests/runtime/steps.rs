//! What the executor asks of a device, and what it makes of the answers.

use shardwright_plan::Decay;
use shardwright_runtime::{Example, IGNORE, Notice};

use crate::support::*;

fn one_target_and_three() -> [Example; 2] {
    [Example::new([1, 1, 4]).with_labels([IGNORE, IGNORE, 4]), Example::new([1, 2, 2, 2])]
}

#[test]
fn the_loss_is_over_all_the_steps_targets_and_the_device_is_awaited_once() {
    let (mut trainer, recorder) = ready();
    let step = trainer.step(&one_target_and_three()).unwrap();
    assert_eq!(recorder.take_log(), "Prepare0 Forward1 Backward1 Forward3 Backward3 Update0 wait");
    assert_eq!((step.pass.loss, step.pass.accuracy, step.pass.tokens, step.pass.targets), (2.5, 0.5, 5, 4));
    assert_eq!((step.update.step, step.update.lr, step.update.grad_norm as f32), (1, 0.25, 0.625f32.sqrt()));
    assert_eq!(trainer.gradient("embed").unwrap()[..5], [0.0, 0.0, 0.75, 0.0, 0.25]);

    recorder.take_log();
    trainer.step(&[Example::new([1, 2]), Example::new([3, 4, 5])]).unwrap();
    assert_eq!(recorder.take_log(), "Prepare0 Forward3 Backward3 Update0 wait");
}

#[test]
fn the_halves_give_the_step_and_scoring_between_them_keeps_the_gradients() {
    let ((mut whole, _), (mut halves, _)) = (ready(), ready());
    let step = whole.step(&one_target_and_three()).unwrap();
    halves.forward_backward(&[Example::new([5, 6])]).unwrap();
    halves.discard_gradients();
    assert_eq!(halves.forward_backward(&one_target_and_three()).unwrap(), step.pass);
    halves.score(&[Example::new([5, 6])]).unwrap();
    assert_eq!(halves.optimizer_step().unwrap(), step.update);
    assert_eq!(halves.parameter("embed").unwrap(), whole.parameter("embed").unwrap());
    refused(halves.optimizer_step(), "no new gradients");
}

#[test]
fn a_fully_masked_step_gives_zeros_and_a_notice() {
    for examples in [vec![Example::new([1, 2, 3]).with_labels([IGNORE; 3])], vec![]] {
        let (mut trainer, _) = ready();
        trainer.step(&one_target_and_three()).unwrap();
        let step = trainer.step(&examples).unwrap();
        assert_eq!((step.pass.loss, step.pass.accuracy, step.update.grad_norm), (0.0, 0.0, 0.0));
        assert_eq!(step.pass.notices, [Notice::NoTargets]);
    }
}

#[test]
fn scores_come_back_in_the_callers_order() {
    let examples = [
        Example::new([1, 9, 2, 8]),
        Example::new([3, 7, 4]).with_labels([IGNORE, IGNORE, 5]),
        Example::new([6]),
        Example::new([5, 1]),
    ];
    let scores = ready().0.score(&examples).unwrap();
    assert_eq!(scores, [vec![-19.0, -92.0, -28.0], vec![-37.0, -75.0], vec![], vec![-51.0]]);
}

#[test]
fn weights_are_divided_by_the_count_and_upstream_gradients_are_not() {
    let (mut trainer, recorder) = ready();
    let example = Example::new([0, 1, 2, 3, 4]);
    let pass = trainer.forward_backward(&[example.clone().with_weights([0.0, 1.0, 2.0, 0.5])]).unwrap();
    assert_eq!(pass.loss, (2.0 + 6.0 + 2.0) / 4.0);
    assert_eq!(trainer.gradient("embed").unwrap()[1..5], [0.0, 0.25, 0.5, 0.125]);

    let (examples, upstream) = ([example], [[3.0, 0.0, 0.0, -1.0]]);
    trainer.backward(&examples, &upstream).unwrap();
    assert_eq!(trainer.gradient("embed").unwrap()[1..5], [-3.0, 0.25, 0.5, 1.125]);

    trainer.discard_gradients();
    trainer.backward(&examples, &upstream).unwrap();
    recorder.take_log();
    trainer.backward(&examples, &upstream).unwrap();
    assert_eq!(recorder.take_log(), "Forward2 Backward2 wait");
    assert_eq!(trainer.gradient("embed").unwrap()[1..5], [-6.0, 0.0, 0.0, 2.0]);
}

#[test]
fn each_parameter_gets_its_own_numbers_and_overrides_apply() {
    let (mut trainer, recorder) = ready();
    let numbers = |at: u64| [0, 1, 2].map(|word| recorder.machine().get::<f32>(HYPERS + 16 * at, word));
    let key = |at: u64| recorder.machine().get::<u32>(HYPERS + 16 * at, 3);
    trainer.step(&[]).unwrap();
    assert_eq!([numbers(0), numbers(1)], [[0.5, 0.125, 2.0], [1.0, 0.0, 2.0]]);
    assert_eq!(recorder.machine().get::<f32>(MAX_NORM, 0), 1.0);
    let first_key = key(0);
    assert_ne!(first_key, key(1));

    trainer.set_lr(0.75).unwrap();
    trainer.set_weight_decay(2.0).unwrap();
    trainer.set_clip(0.0).unwrap();
    trainer.step(&[]).unwrap();
    let scale = (1.0 / 0.4375f64.sqrt()) as f32;
    assert_eq!([numbers(0), numbers(1)], [[1.0, 1.5, scale], [2.0, 0.0, scale]]);
    assert_eq!(recorder.machine().get::<f32>(MAX_NORM, 0), f32::INFINITY);
    assert_ne!(first_key, key(0));
    refused(trainer.set_lr(f64::NAN), "must be finite");
    refused(trainer.set_clip(-1.0), "not negative");
}

#[test]
fn a_decay_needs_the_length_of_the_run() {
    let mut body = body(2);
    body.optimizer.schedule.decay = Decay::Linear;
    let (mut trainer, _) = bare(body);
    trainer.init_weights().unwrap();
    refused(trainer.step(&[]), "set_run_length");
    trainer.set_run_length(4);
    assert_eq!(trainer.step(&[]).unwrap().update.lr, 0.2);
}

#[test]
fn bad_examples_never_reach_the_device() {
    refused(bare(body(2)).0.step(&[]), "has no weights");
    let (mut trainer, recorder) = ready();
    let mut check = |bad, expected| refused(trainer.step(&[Example::new([1, 2]), bad]), expected);
    check(Example::new([1, 10]), "example 1: token 1 has id 10");
    check(Example::new([1; 6]), "example 1: 6 tokens, but seq = 4 holds 5");
    check(Example::new([1, 2]).with_labels([1, 10]), "label 1 is 10");
    check(Example::new([1, 2]).with_weights([1.0, 1.0]), "2 weights for 2 tokens");
    check(Example::new([1, 2]).with_weights([f32::NAN]), "weight 0 is NaN");
    refused(trainer.backward(&[Example::new([1, 2])], &[[1.0, 2.0]]), "2 gradients for 2 tokens");
    refused(trainer.backward(&[], &[[1.0]]), "1 lists of gradients for 0 examples");
    refused(trainer.gradient("embed"), "no gradients");
    refused(trainer.gradient("norm"), "frozen");
    refused(trainer.parameter("nope"), "no parameter `nope`");
    assert_eq!((recorder.take_log().as_str(), trainer.steps()), ("", 0));
}

#[test]
fn poison_spares_the_activations_between_forward_and_backward() {
    let (mut trainer, recorder) = ready();
    trainer.set_poison(true);
    trainer.forward_backward(&[Example::new([1, 2])]).unwrap();
    let expected = "nan-scratch Prepare0 nan-activations nan-scratch Forward1 nan-scratch Backward1 wait";
    assert_eq!(recorder.take_log(), expected);
}

#[test]
fn the_rope_table_holds_cosines_then_sines() {
    let (_, recorder) = ready();
    let row = [0, 1, 2, 3].map(|at| format!("{:.4}", recorder.machine().get::<f32>(ROPE, 2 * 4 + at)));
    assert_eq!(row, ["-0.8323", "1.0806", "1.8186", "1.6829"]);
}
