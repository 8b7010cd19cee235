//! Dropout in whole steps.

use shardwright::runtime::{Example, Trainer};

use crate::support::{Folder, GPT2};

const DROPOUT: &str = "dropout { embedding = 0.1, attention = 0.3, residual = 0.2 }";

fn examples() -> Vec<Example> {
    (0..4).map(|n| Example::new((0..9 + 2 * n).map(|at| (n + at * at) % 130).collect::<Vec<_>>())).collect()
}

/// The step stays the same, and so do its masks.
fn loss(trainer: &mut Trainer) -> f64 {
    trainer.discard_gradients();
    trainer.forward_backward(&examples()).unwrap().loss
}

#[test]
fn gradients_are_those_of_the_masked_loss() {
    let folder = Folder::new();
    let lora = "lora { rank = 4, dropout = 0.2, targets = [attention.o], train = [all] }";
    folder.compile_with("drops", DROPOUT, lora);
    let mut trainer = folder.trainer("drops.plan");
    let b = "layers.0.attention.o.lora_b.weight";
    trainer.set_parameter(b, &(0..128).map(|at| 0.3 * (at as f32).sin()).collect::<Vec<_>>()).unwrap();
    for name in [
        "embedding",
        "layers.0.attention.q",
        "layers.0.attention.k",
        "layers.1.attention.v",
        "layers.0.attention.o.lora_a",
    ] {
        let name = &format!("{name}.weight");
        loss(&mut trainer);
        let (weights, gradient) = (trainer.parameter(name).unwrap(), trainer.gradient(name).unwrap());
        let norm = gradient.iter().map(|x| x * x).sum::<f32>().sqrt();
        let [above, below, _] = [4e-3, -4e-3, 0.0].map(|step| {
            let moved: Vec<_> = weights.iter().zip(&gradient).map(|(w, g)| w + step * g / norm).collect();
            trainer.set_parameter(name, &moved).unwrap();
            loss(&mut trainer)
        });
        let slope = (above - below) / 8e-3;
        assert!((slope / f64::from(norm) - 1.0).abs() < 3e-3, "{name}: {slope} against {norm}");
    }
}

#[test]
fn masks_follow_the_seed_and_the_step_and_scoring_has_none() {
    let folder = Folder::with_plan();
    folder.compile_with("drops", DROPOUT, "");
    let (mut plain, mut trainer) = (folder.trainer("m.plan"), folder.trainer("drops.plan"));
    let (whole, first) = (loss(&mut plain), loss(&mut trainer));
    assert_eq!(trainer.score(&examples()).unwrap(), plain.score(&examples()).unwrap());
    assert_eq!(trainer.evaluate(&examples()).unwrap().loss, whole);
    assert_eq!(loss(&mut trainer), first);
    trainer.set_lr(0.0).unwrap();
    trainer.optimizer_step().unwrap();
    let next_step = loss(&mut trainer);
    trainer.set_seed(1);
    let mut losses = [whole, first, next_step, loss(&mut trainer)];
    losses.sort_by(f64::total_cmp);
    assert!(losses.windows(2).all(|pair| pair[1] - pair[0] > 1e-4), "{losses:?}");
    trainer.set_dropout(false);
    assert_eq!(loss(&mut trainer), whole);
}

#[test]
fn a_config_gets_its_dropout_unless_the_loss_compares_with_earlier_scores() {
    let folder = Folder::new();
    folder.write("config.json", GPT2);
    folder.ok("import config.json -o g.sw");
    folder.write("g.sw", folder.text("g.sw") + "role policy { loss = grpo }");
    for (role, drops) in [("actor", true), ("policy", false)] {
        folder.ok(&format!("compile g.sw --role {role} --force"));
        assert_eq!(folder.ok("explain g.plan --instructions").stdout.contains("dropout"), drops);
    }
    let wide = folder.text("g.sw").replace("hidden = 32", "hidden = 128");
    folder.write("eight.sw", wide + "\nprecision { attention.core = fp8 }");
    folder.refused("compile eight.sw", "has no dropout");
}
