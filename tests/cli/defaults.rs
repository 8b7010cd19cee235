//! What `train` does with a model and a file, and nothing else; and the runs that it refuses as useless.

use serde_json::{Value, json};
use shardwright::runtime::Checkpoint;

use crate::support::{Folder, QWEN, assert_close, chat};

const TRAIN: &str = "train base --data chats.jsonl";

fn layout(folder: &Folder, run: &str) -> Value {
    Checkpoint::open(folder.path(run)).unwrap().layout()
}

fn peak(folder: &Folder, flags: &str) -> f64 {
    folder.ok(&format!("{flags} --log log --force"));
    folder.column("log", "lr").into_iter().fold(0.0, f64::max)
}

fn mean_score(folder: &Folder, model: &str) -> f64 {
    let scores = folder.ok(&format!("score {model} --data chats.jsonl --seq 64")).logprobs().concat();
    scores.iter().sum::<f64>() / scores.len() as f64
}

#[test]
fn a_model_and_a_file_give_a_better_model_and_say_where_it_is() {
    let folder = Folder::with_model();
    for (flags, trained, rate) in [("", "all trained", "2.00e-5"), ("--lora 4", "4,096 trained", "2.00e-4")] {
        let outcome = folder.ok(&format!("{TRAIN} {flags}"));
        let header = outcome.stderr.split("\nstep 1/").next().unwrap();
        for said in
            ["model: base, ", trained, "on the CPU", "data: 64 examples of ", "steps: ", rate, "warm-up"]
        {
            assert!(header.contains(said), "no `{said}` in:\n{header}");
        }
        assert!(outcome.saved_in().starts_with("runs/base-"));
        assert!(mean_score(&folder, outcome.saved_in()) > mean_score(&folder, "base"), "{flags}");
    }
    assert_eq!(folder.entries("runs").len(), 2);
}

#[test]
fn the_rate_suits_the_weights_and_warms_up_and_decays() {
    let folder = Folder::with_model();
    folder.ok(&format!("{TRAIN} --steps 20 --log log"));
    let lr = folder.column("log", "lr");
    assert_close(&[lr[0], lr[1], lr[10], lr[19]], &[1e-5, 2e-5, 1.1e-5, 2e-6], 1e-9);
    assert_eq!(peak(&folder, &format!("{TRAIN} --steps 1")), 2e-5);
    assert_eq!(peak(&folder, &format!("{TRAIN} --steps 4 --lr 1e-4")), 1e-4);
    assert_eq!(peak(&folder, &format!("{TRAIN} --steps 2 --random-weights --seq 64")), 1e-3);
    assert_eq!(peak(&folder, "train m.sw --weights base --data d.jsonl --steps 2"), 1e-2);
    assert_eq!(folder.column("log", "lr"), [1e-2; 2]);

    for (flags, expected) in [
        ("--schedule constant", [1.0; 4]),
        ("--schedule linear --warmup 0 --floor 0.2", [0.8, 0.6, 0.4, 0.2]),
        ("--schedule linear --warmup 2 --decay-steps 12 --floor 0.5", [0.5, 1.0, 0.95, 0.9]),
        ("--schedule wsd --warmup 0 --cooldown 2 --floor 0.2", [1.0, 1.0, 0.6, 0.2]),
        ("--schedule wsd --warmup 2 --decay-steps 5 --floor 0", [0.5, 1.0, 1.0, 1.0]),
    ] {
        folder.ok(&format!("{TRAIN} --steps 4 --lr 1e-3 --log log --force {flags}"));
        assert_close(&folder.column("log", "lr"), &expected.map(|share| share * 1e-3), 1e-9);
    }
    folder.refused(&format!("{TRAIN} --schedule constant --floor 0.1"), "the rate is constant");
    folder.refused(&format!("{TRAIN} --cooldown 2"), "needs --schedule wsd");
    folder.refused(&format!("{TRAIN} --floor 2"), "from 0 to 1");
}

#[test]
fn rows_and_steps_are_sized_for_the_data_unless_they_are_named() {
    let folder = Folder::with_model();
    let sizes = |flags: &str| {
        folder.ok(&format!("{flags} --steps 1 --out run --force"));
        ["seq", "global_batch"].map(|key| layout(&folder, "run")[key].as_u64().unwrap())
    };
    assert_eq!(sizes(TRAIN), [512, 1]);
    assert_eq!(sizes(&format!("{TRAIN} --seq 64")), [64, 8]);
    assert_eq!(sizes(&format!("{TRAIN} --seq 64 --global-batch 3")), [64, 3]);
    folder.ok("import base -o b.sw");
    folder.ok("compile b.sw --seq 64");
    assert_eq!(sizes("train b.plan --data chats.jsonl"), [64, 8]);

    folder.write_lines("long.jsonl", [chat("Well?", &"no ".repeat(800)), chat("Well?", &"no ".repeat(1500))]);
    let outcome = folder.ok("train base --data long.jsonl --out long");
    outcome.says("data: 1 example of").says("1 of 1 row of 4,096 tokens");
}

#[test]
fn a_plan_of_a_pretrained_model_has_its_weights_unless_random_ones_are_asked_for() {
    let folder = Folder::with_model();
    folder.ok("import base -o b.sw");
    folder.ok("compile b.sw --seq 64 --global-batch 2");
    let loss = |source: &str| {
        folder.ok(&format!("train {source} --data chats.jsonl --steps 1 --log log --force"));
        folder.column("log", "loss")
    };
    assert_eq!(loss("b.plan"), loss("b.plan --weights base"));
    assert_ne!(loss("b.plan"), loss("b.plan --random-weights"));
    assert_eq!(mean_score(&folder, "b.sw"), mean_score(&folder, "base"));

    std::fs::rename(folder.path("base"), folder.path("moved")).unwrap();
    folder.refused("train b.plan --data d.jsonl", "name them with --weights, or ask for --random-weights");
    folder
        .refused("train m.sw --lora 2 --tokenizer tok --data chats.jsonl", "LoRA adapts a pretrained model");
    folder.ok("train m.sw --lora 2 --data d.jsonl --steps 1 --random-weights");
}

#[test]
fn weights_are_held_against_their_config() {
    let folder = Folder::with_model();
    folder.write("other.sw", QWEN.replace("theta = 10000", "theta = 500"));
    for command in ["train other.sw --steps 1", "score other.sw"] {
        folder.refused(&format!("{command} --weights base --data d.jsonl"), "500");
        folder.ok(&format!("{command} --weights base --data d.jsonl --allow-model-change"));
    }
}

#[test]
fn a_checkpoint_or_an_adapter_is_enough_by_itself() {
    let folder = Folder::with_model();
    folder.ok(&format!("{TRAIN} --lora 4 --lora-alpha 8 --lr 1e-2 --steps 2 --out run"));
    folder.ok("export peft run -o adapter");
    let tuned = mean_score(&folder, "run");
    assert!(tuned > mean_score(&folder, "base") + 0.01);
    for source in ["adapter", "base --adapter adapter"] {
        assert_close(&[mean_score(&folder, source)], &[tuned], 1e-6);
    }

    folder.write("s.sw", QWEN.replace("seq = 16,", "seq = 16, schedule = linear(warmup = 4),"));
    folder.ok("train s.sw --data d.jsonl --steps 1 --out scheduled");
    folder.ok("train scheduled --data d.jsonl --steps 2 --log log");
    assert_eq!(folder.column("log", "lr"), [0.0025, 0.005]);
}

#[test]
fn a_run_that_cannot_learn_is_refused_or_put_right() {
    let folder = Folder::with_model();
    folder.write_lines("masked.jsonl", [json!({"input_ids": [1, 2, 3], "labels": [-100, -100, -100]})]);
    for command in ["train", "verify"] {
        folder.refused(&format!("{command} m.sw --data masked.jsonl"), "every target masked");
    }
    folder.exits(1, &format!("{TRAIN} --seq 8"));
    folder.exits(1, &format!("{TRAIN} --seq 8 --overlong cut"));
    folder.write("frozen.sw", QWEN.replace("seq = 16,", "seq = 16, freeze = [embedding, layers, norm],"));
    folder.refused("train frozen.sw --data d.jsonl", "frozen");
    folder.write("short.sw", QWEN.replace("seq = 16,", "seq = 16, schedule = cosine(steps = 2),"));
    folder.refused("train short.sw --data d.jsonl --steps 5", "would learn nothing");
    folder.refused(&format!("{TRAIN} --seq 8192"), "longer than the model's 4096 positions");
    assert!(!folder.path("runs").exists() || folder.entries("runs").is_empty());

    folder.ok("train m.sw --data d.jsonl --micro-batch 8 --global-batch 2 --out run").says("so it is 2");
    assert_eq!(layout(&folder, "run")["micro_batch"], 2);
    assert_eq!(peak(&folder, "train m.sw --data d.jsonl --steps 1 --schedule cosine --floor 0"), 0.005);
}

#[test]
fn no_output_goes_into_an_input() {
    let folder = Folder::with_model();
    let before = folder.entries("base");
    for flags in ["--out base", "--out base/run", "--log base/config.json", "--tensorboard base/events"] {
        folder.refused(&format!("{TRAIN} --force {flags}"), "input");
    }
    folder.refused("train base-run --data d.jsonl --out base-run --force", "input");
    assert_eq!(folder.entries("base"), before);
}

#[test]
fn the_best_checkpoint_is_kept_and_the_first_loss_is_the_untrained_models() {
    let folder = Folder::with_plan();
    // Training on rising ids helps these at first, and then harms them.
    folder.write_lines("e.jsonl", [json!({"input_ids": [9, 10, 11, 12, 20, 7, 15, 9, 18]})]);
    let outcome = folder
        .ok("train m.plan --data d.jsonl --steps 30 --eval-data e.jsonl --eval-every 1 --out run --log log");
    let losses = folder.column("log", "eval_loss");
    let best = 1 + (0..30).min_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap();
    assert!(best < 30, "{losses:?}");
    assert_eq!(folder.entries("run"), [format!("step-{best:08}"), "step-00000030".into()]);
    outcome.says(&format!("is that of run/step-{best:08}")).says("step 0/30: eval_loss");

    let scores = folder.ok("score m.plan --data e.jsonl").logprobs().concat();
    let initial = folder.lines("log")[0]["initial_eval_loss"].as_f64().unwrap();
    assert_close(&[initial], &[-scores.iter().sum::<f64>() / 8.0], 1e-6);
}

#[test]
fn a_base_model_learns_the_template_and_the_tokens_that_it_is_given_and_stops_at_them() {
    let folder = Folder::with_model();
    let template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}\
                    {% if add_generation_prompt %}<|assistant|>{% endif %}";
    folder.write("t.jinja", template);
    let flags = "--chat-template t.jinja --add-tokens <|user|>,<|assistant|>,<|end|>";
    let expected = folder.ok(&format!("data base --data chats.jsonl --json {flags}")).stdout;
    for (name, lora) in [("whole", ""), ("adapted", "--lora 2")] {
        let outcome = folder.ok(&format!("{TRAIN} {flags} {lora} --steps 2 --out {name}"));
        assert_eq!(outcome.stderr.contains("`embedding` trains beside the adapters"), !lora.is_empty());
        folder.ok(&format!("{TRAIN} {flags} {lora} --steps 3 --out {name} --resume"));
        folder.ok(&format!("{TRAIN} --steps 4 --out {name} --resume"));
        folder.ok(&format!("export hf {name} -o {name}-hf"));
        let config = |file: &str| {
            serde_json::from_str::<Value>(&folder.text(&format!("{name}-hf/{file}.json"))).unwrap()
        };
        assert_eq!(config("config")["vocab_size"], 133);
        assert!(config("generation_config")["eos_token_id"].as_array().unwrap().contains(&json!(132)));
        assert_eq!(folder.ok(&format!("data {name}-hf --data chats.jsonl --json")).stdout, expected);
    }
}
