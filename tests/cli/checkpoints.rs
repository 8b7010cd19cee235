//! Which checkpoints stay in an output folder, and who may write there.

use std::fs;

use serde_json::json;
use shardwright::runtime::{Checkpoint, Example, ModelFolder, OutputLock, Trainer};

use crate::support::{Folder, refused};

fn examples() -> [Example; 1] {
    [Example::new([1, 2, 3, 4])]
}

/// Takes a step and saves it, `times` over.
fn advance(folder: &Folder, trainer: &mut Trainer, times: u64) {
    for _ in 0..times {
        assert!(!trainer.step(&examples()).unwrap().update.skipped);
        trainer.save(folder.path("run"), None).unwrap();
    }
}

/// The names in `run`, without the zeros that a save pads them with.
#[track_caller]
fn check(folder: &Folder, expected: &str) {
    let names = folder.entries("run").into_iter().filter(|name| !name.starts_with('.'));
    assert_eq!(names.collect::<Vec<_>>().join(" ").replace("step-0000000", ""), expected);
}

fn prove(trainer: &mut Trainer) -> bool {
    trainer.prove_checkpoint(&examples()).unwrap()
}

fn resumed(folder: &Folder, checkpoint: &str) -> Trainer {
    let mut trainer = folder.trainer("m.plan");
    trainer.resume(&Checkpoint::open(folder.path(checkpoint)).unwrap()).unwrap();
    trainer
}

#[test]
fn a_folder_is_locked_against_other_processes_for_the_runs_life() {
    let folder = Folder::with_plan();
    let line = "train m.plan --data d.jsonl --steps 1 --out run --force";
    let lock = OutputLock::take(folder.path("run")).unwrap();
    assert!(lock.is_enforced());
    folder.refused(line, "another run is saving into this folder");

    let (mut trainer, mut neighbour) = (folder.trainer("m.plan"), folder.trainer("m.plan"));
    trainer.prepare_output(&lock, false).unwrap();
    drop(lock);
    trainer.save_in_background(folder.path("run"), None).unwrap();
    folder.refused(line, "another run is saving into this folder");
    neighbour.prepare_output(folder.path("run"), false).unwrap();
    trainer.finish_save().unwrap();
    check(&folder, "0");
    drop((trainer, neighbour));
    assert_eq!(folder.entries("run"), ["step-00000000"]);
    folder.ok(line);

    drop(OutputLock::take(folder.path("unused")).unwrap());
    assert!(!folder.path("unused").exists());
}

#[test]
fn an_old_checkpoint_stays_until_the_new_one_has_given_a_finite_step() {
    let folder = Folder::with_plan();
    let mut trainer = folder.trainer("m.plan");
    advance(&folder, &mut trainer, 3);
    check(&folder, "2 3");
    let before = trainer.parameter("norm.weight").unwrap();
    assert!(prove(&mut trainer));
    check(&folder, "3");
    assert_eq!((trainer.steps(), trainer.parameter("norm.weight").unwrap()), (3, before));

    // Finite weights, whose logits are not.
    trainer.step(&examples()).unwrap();
    trainer.set_parameter("norm.weight", &[3e38; 32]).unwrap();
    trainer.save(folder.path("run"), None).unwrap();
    assert!(trainer.step(&examples()).unwrap().update.skipped);
    assert!(!prove(&mut trainer));
    check(&folder, "3 4");

    trainer.set_parameter("norm.weight", &[f32::NAN; 32]).unwrap();
    refused(trainer.save(folder.path("run"), None), "not finite");
    trainer.save_in_background(folder.path("run"), None).unwrap();
    refused(trainer.finish_save(), "not finite");
    check(&folder, "3 4");
}

#[test]
fn proving_a_checkpoint_changes_no_later_step_under_any_layout() {
    let folder = Folder::with_plan();
    folder.ok("compile m.sw -o split.plan --tp 2 --pp 2 --dp 2 --zero 3");
    let (mut proved, mut plain) = (folder.trainer("split.plan"), folder.trainer("split.plan"));
    advance(&folder, &mut proved, 2);
    assert!(prove(&mut proved));
    check(&folder, "2");
    let steps: Vec<_> = (0..4).map(|_| plain.step(&examples()).unwrap()).collect();
    assert_eq!([(); 2].map(|()| proved.step(&examples()).unwrap()), steps[2..]);
}

#[test]
fn a_forced_run_replaces_all_of_the_other_run_and_no_copy() {
    let folder = Folder::with_plan();
    let mut other = folder.trainer("m.plan");
    other.set_keep(3.try_into().unwrap());
    advance(&folder, &mut other, 4);
    for copy in ["step-4", "step-00000009"] {
        for file in folder.entries("run/step-00000004") {
            folder.write(&format!("run/{copy}/{file}"), folder.bytes(&format!("run/step-00000004/{file}")));
        }
    }

    let mut forced = folder.trainer("m.plan");
    forced.set_keep(3.try_into().unwrap());
    refused(forced.prepare_output(folder.path("run"), false), "another run's checkpoint");
    forced.prepare_output(folder.path("run"), true).unwrap();
    advance(&folder, &mut forced, 1);
    check(&folder, "1 1.1 2 3 4 9 step-4");
    // Killed here, it finishes the replacing when it is resumed.
    drop(forced);
    advance(&folder, &mut resumed(&folder, "run"), 2);
    check(&folder, "1.1 2.1 3 9 step-4");
}

#[test]
fn any_kept_checkpoint_resumes_and_a_damaged_one_names_the_others() {
    for file in ["checkpoint.json", "weights.safetensors"] {
        let folder = Folder::with_plan();
        let mut trainer = folder.trainer("m.plan");
        trainer.set_keep(3.try_into().unwrap());
        advance(&folder, &mut trainer, 3);
        let expected = trainer.step(&examples()).unwrap();
        folder.write(&format!("run/step-00000003/{file}"), "damaged");

        let latest = Checkpoint::open(folder.path("run"));
        let advice = format!("go back to an older one: {}", folder.path("run/step-00000002").display());
        refused(latest.and_then(|latest| folder.trainer("m.plan").resume(&latest)), &advice);
        let whole = Checkpoint::list(folder.path("run")).unwrap();
        assert_eq!(whole.iter().map(Checkpoint::step).collect::<Vec<_>>(), [2, 1]);

        let mut back = resumed(&folder, "run/step-00000002");
        advance(&folder, &mut back, 1);
        assert!(prove(&mut back));
        // Without its manifest, nothing shows that the damaged one is ours to remove.
        check(&folder, if file == "checkpoint.json" { "1 2 3 3.1" } else { "1 2 3.1" });
        assert_eq!(resumed(&folder, "run").step(&examples()).unwrap(), expected);
    }
}

#[test]
fn the_best_is_kept_besides_the_latest_and_settings_are_carried_on() {
    let folder = Folder::with_plan();
    let mut trainer = folder.trainer("m.plan");
    trainer.set_run_settings(json!({ "epochs": 3 }));
    trainer.set_eval_loss(0.5);
    advance(&folder, &mut trainer, 1);
    assert!(Checkpoint::best(folder.path("run")).unwrap().is_none());
    for loss in [3.0, 2.0, f64::NAN, 2.5] {
        trainer = resumed(&folder, "run");
        trainer.step(&examples()).unwrap();
        trainer.set_eval_loss(loss);
        trainer.save(folder.path("run"), None).unwrap();
    }
    assert!(prove(&mut trainer));
    check(&folder, "3 5");
    let best = Checkpoint::best(folder.path("run")).unwrap().unwrap();
    assert_eq!((best.step(), best.eval_loss()), (3, Some(2.0)));
    assert_eq!(best.run_settings(), Some(&json!({ "epochs": 3 })));
    assert!(best.spec().contains("model tiny") && best.layout()["seq"] == 16);
    folder.ok("export hf run -o hf --best").says("from step 3");
}

#[test]
fn a_run_of_an_earlier_version_is_pruned_like_its_own() {
    let folder = Folder::new();
    let release = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/0.1.0");
    for entry in fs::read_dir(format!("{release}/run/step-00000002")).unwrap().map(Result::unwrap) {
        let name = format!("run/step-00000002/{}", entry.file_name().display());
        folder.write(&name, fs::read(entry.path()).unwrap());
    }
    folder.write("m.plan", fs::read(format!("{release}/m.plan")).unwrap());
    let mut trainer = resumed(&folder, "run");
    trainer.set_keep(2.try_into().unwrap());
    advance(&folder, &mut trainer, 2);
    check(&folder, "2 3 4");
    assert!(prove(&mut trainer));
    check(&folder, "3 4");
}

#[test]
fn a_save_never_goes_where_the_weights_came_from() {
    let folder = Folder::with_plan();
    let mut trainer = folder.trainer("m.plan");
    advance(&folder, &mut trainer, 1);
    folder.ok("export hf run -o models/base");
    trainer.load_weights(&ModelFolder::open(folder.path("run")).unwrap()).unwrap();
    refused(trainer.prepare_output(folder.path("run"), true), "holds the input");

    trainer.load_weights(&ModelFolder::open(folder.path("models/base")).unwrap()).unwrap();
    trainer.save(folder.path("tuned"), None).unwrap();
    for mut trainer in [trainer, resumed(&folder, "tuned")] {
        refused(trainer.save(folder.path("models/base"), None), "this is an input");
        refused(trainer.save(folder.path("models/base/run"), None), "lies inside the input");
        refused(trainer.save(folder.path("models"), None), "holds the input");
    }
    assert_eq!(folder.entries("models/base"), ["config.json", "model.safetensors"]);
}

#[cfg(unix)]
#[test]
fn no_output_reaches_an_input_by_any_path() {
    use std::os::unix::fs::symlink;
    let folder = Folder::new();
    folder.write("blobs/1", crate::support::GPT2);
    folder.write("model/notes", "");
    symlink("../blobs/1", folder.path("model/config.json")).unwrap();
    symlink("model", folder.path("alias")).unwrap();
    symlink("model/new.sw", folder.path("dangling")).unwrap();
    fs::hard_link(folder.path("m.sw"), folder.path("hard")).unwrap();
    for output in ["model/config.json", "alias/a/b.sw", "none/../model/b.sw", "dangling", "blobs/1", "."] {
        folder.refused(&format!("import model -o {output} --force"), "input");
    }
    folder.refused("compile m.sw -o hard --force", "this is an input");
    assert_eq!(folder.entries("model"), ["config.json", "notes"]);
    folder.ok("import model -o model.sw");
}
