//! Saving, resuming and exporting.

use std::fs;
use std::path::Path;

use safetensors::SafeTensors;
use serde_json::{Value, json};
use shardwright_runtime::{
    Checkpoint, DataOptions, Dataset, Example, ExportOptions, ExportType, ModelFolder,
};
use tempfile::tempdir;

use crate::support::*;

fn names(folder: &Path) -> String {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names.join(" ")
}

#[test]
fn a_resumed_run_has_the_bits_of_an_unbroken_one() {
    let out = tempdir().unwrap();
    let file = out.path().join("data.jsonl");
    fs::write(
        &file,
        (0..9).map(|id| format!("{}\n", json!({"input_ids": vec![id; id + 2]}))).collect::<String>(),
    )
    .unwrap();
    let data = || Dataset::open(&file, &wrap(body(2)), DataOptions::new().shuffle(3).epochs(2)).unwrap();

    let (mut unbroken, first) = ready();
    unbroken.set_seed(3);
    unbroken.set_lr(0.1).unwrap();
    for batch in data().batches(None).unwrap().map(Result::unwrap) {
        if unbroken.step(&batch.examples).unwrap().update.step == 3 {
            unbroken.save(out.path(), Some(&batch.position)).unwrap();
        }
    }

    let checkpoint = Checkpoint::open(out.path()).unwrap();
    assert_eq!((checkpoint.step(), checkpoint.seed()), (3, 3));
    let (mut resumed, second) = bare(body(2));
    resumed.resume(&checkpoint).unwrap();
    for batch in data().batches(checkpoint.data_position()).unwrap() {
        resumed.step(&batch.unwrap().examples).unwrap();
    }
    assert!(unbroken.steps() > 6 && resumed.steps() == unbroken.steps());
    let state = body(2).stages[0].buckets[0].weight.offset as usize;
    let compute = body(2).stages[0].buckets.iter().map(|p| p.compute.unwrap().offset).min().unwrap() as usize;
    let moments = body(2).stages[0].buckets[0].training.unwrap().gradient.offset as usize;
    for range in
        [HYPERS as usize..ROPE as usize, state..compute, moments..body(2).stages[0].arena_bytes as usize]
    {
        assert_eq!(first.machine().arena[range.clone()], second.machine().arena[range]);
    }
    let steps = resumed.steps();
    resumed.save(out.path(), None).unwrap();
    assert!(resumed.prove_checkpoint(&[]).unwrap());
    drop((unbroken, resumed));
    assert_eq!(names(out.path()), format!("data.jsonl step-{:08}", steps));
}

#[test]
fn only_this_runs_checkpoint_is_replaced() {
    let out = tempdir().unwrap();
    fs::create_dir(out.path().join("step-00000001")).unwrap();
    fs::create_dir(out.path().join(".shardwright-partial-killed")).unwrap();
    let (mut trainer, _) = ready();
    trainer.save(out.path(), None).unwrap();
    fs::write(out.path().join("step-00000000/notes.txt"), "mine").unwrap();
    trainer.step(&[]).unwrap();
    trainer.save(out.path(), None).unwrap();
    assert!(trainer.prove_checkpoint(&[]).unwrap());
    assert_eq!(names(out.path()), ".shardwright-lock step-00000000 step-00000001 step-00000001.1");
    assert_eq!(names(&out.path().join("step-00000000")), "notes.txt");
    refused(trainer.save(out.path().join("step-00000001.1"), None), "a checkpoint itself");

    let (mut other, _) = ready();
    refused(other.prepare_output(out.path(), false), "another run's checkpoint");
    refused(other.save(out.path(), None), "another run's checkpoint");
    other.prepare_output(out.path(), true).unwrap();
    assert_eq!(Checkpoint::open(out.path()).unwrap().step(), 1);
    other.save(out.path(), None).unwrap();
    assert_eq!(Checkpoint::open(out.path()).unwrap().step(), 0);

    other.forward_backward(&[]).unwrap();
    refused(other.save(out.path(), None), "holds no gradients");
}

#[test]
fn a_save_that_fails_leaves_the_last_checkpoint() {
    let out = tempdir().unwrap();
    let (mut trainer, recorder) = ready();
    trainer.save(out.path(), None).unwrap();
    trainer.step(&[Example::new([1, 2])]).unwrap();
    recorder.machine().fetches_left = Some(5);
    refused(trainer.save(out.path(), None), "unplugged");
    recorder.machine().fetches_left = None;
    refused(trainer.save(out.path(), None), "the device failed earlier");
    drop(trainer);
    assert_eq!(names(out.path()), "step-00000000");
    bare(body(2)).0.resume(&Checkpoint::open(out.path()).unwrap()).unwrap();
}

#[test]
fn a_checkpoint_that_is_newer_damaged_or_of_another_model_is_refused() {
    let out = tempdir().unwrap();
    refused(Checkpoint::open(out.path()), "no checkpoint here");
    ready().0.save(out.path(), None).unwrap();
    let checkpoint = Checkpoint::open(out.path()).unwrap();
    refused(bare(body(3)).0.resume(&checkpoint), "`embed` has shape [10, 2], but the plan needs [10, 3]");

    fs::write(checkpoint.path().join("optimizer.safetensors"), "").unwrap();
    refused(bare(body(2)).0.resume(&checkpoint), "optimizer.safetensors: the checkpoint is damaged");
    let manifest = checkpoint.path().join("checkpoint.json");
    fs::write(&manifest, fs::read_to_string(&manifest).unwrap().replace("\"version\": 3", "\"version\": 4"))
        .unwrap();
    refused(Checkpoint::open(out.path()), "a newer Shardwright");
}

#[test]
fn an_export_is_the_folder_that_was_loaded() {
    let (source, out) = (model(&TENSORS), tempdir().unwrap());
    fs::write(source.path().join("config.json"), r#"{"eos_token_id": [3, 4], "other": 1}"#).unwrap();
    fs::write(source.path().join("chat_template.jinja"), "template").unwrap();
    fs::write(source.path().join("tokenizer.json"), "tokenizer").unwrap();
    let (mut trainer, _) = bare(body(2));
    trainer.load_weights(&ModelFolder::open(source.path()).unwrap()).unwrap();
    trainer.save(out.path().join("first"), None).unwrap();
    drop(source);

    // A checkpoint also serves as the weights of a new run, and hands on its tokenizer.
    let (mut trainer, _) = bare(body(2));
    trainer.load_weights(&ModelFolder::open(out.path().join("first")).unwrap()).unwrap();
    trainer.save(out.path().join("second"), None).unwrap();
    let (checkpoint, export) =
        (Checkpoint::open(out.path().join("second")).unwrap(), out.path().join("a/hf"));
    checkpoint.export(&export, &ExportOptions::hf().dtype(ExportType::Fp32)).unwrap();

    assert_eq!(names(&export), "chat_template.jinja config.json model.safetensors tokenizer.json");
    assert_eq!(fs::read_to_string(export.join("chat_template.jinja")).unwrap(), "template");
    let config: Value = serde_json::from_slice(&fs::read(export.join("config.json")).unwrap()).unwrap();
    let expected = json!({"model_type": "tiny", "eos_token_id": [3, 4], "torch_dtype": "float32", "dtype": "float32",
        "transformers_version": "5.0.0", "max_position_embeddings": body(2).batch.seq});
    assert_eq!(config, expected);
    let bytes = fs::read(export.join("model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(tensors.len(), TENSORS.len());
    for (name, _, shape, first) in TENSORS {
        let tensor = tensors.tensor(name).unwrap();
        let values = counting(first, shape.iter().product());
        assert_eq!((tensor.shape(), tensor.data()), (shape, bytemuck::cast_slice(&values)));
    }
    refused(checkpoint.export_hf(&export), "not empty");
    assert_eq!(names(&out.path().join("a")), "hf");
}
