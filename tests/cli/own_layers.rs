//! A user's own layers and families, through the commands.

use std::path::Path;

use serde_json::json;

use crate::support::{Folder, QWEN, assert_close};

fn with_family() -> Folder {
    let folder = Folder::new();
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/families/post-norm.sw");
    folder.write("post.sw", std::fs::read(example).unwrap());
    let config = json!({
        "model_type": "post_norm_lm", "vocab_size": 130, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16, "use_cache": false,
    });
    folder.write("config.json", config.to_string());
    folder
}

#[test]
fn a_family_of_the_users_imports_trains_exports_and_loads() {
    let folder = with_family();
    folder.refused("import config.json", "a family of your own with --family");
    folder.refused("import config.json --family m.sw", "defines no family");
    folder.refused("import config.json --family config.json", "this is JSON");
    folder.refused("import config.json --family post.sw -o post.sw --force", "would be overwritten");
    let flags = "--data d.jsonl --precision fp32";
    folder.ok(&format!("train config.json --family post.sw {flags} --tokenizer tok --steps 2 --out run"));
    folder.ok("export hf run -o hf");
    assert!(
        folder
            .tensors("hf/model.safetensors")
            .contains_key("model.layers.1.post_feedforward_layernorm.weight")
    );

    folder.refused(&format!("score hf {flags}"), "--family");
    folder.ok("import hf --family post.sw -o own.sw");
    let expected = folder.ok(&format!("score run {flags}")).logprobs().concat();
    for model in ["hf --family post.sw", "own.sw", "own.sw --family post.sw", "run --family post.sw"] {
        assert_close(&folder.ok(&format!("score {model} {flags}")).logprobs().concat(), &expected, 1e-6);
    }
    folder.write("other.sw", folder.text("own.sw").replace("out = h + mlp_norm", "out = h - mlp_norm"));
    folder.ok("compile own.sw -o own.plan");
    folder.refused("score own.plan --data d.jsonl --family post.sw", "give those flags to `compile`");
    folder.refused(&format!("score other.sw --weights run {flags}"), "defined otherwise");
}

#[test]
fn an_included_file_is_part_of_the_plan_and_of_the_run() {
    let folder = Folder::new();
    let write = |slope: u32| {
        folder.write(
            "parts/gate.sw",
            format!("fn own(gate, up) = tanh({slope} * gate) * up\nfn spare(x) = x\n"),
        )
    };
    write(2);
    folder.write(
        "own.sw",
        format!(
            "include \"parts/gate.sw\"\nfn idle(x) = x\n{}",
            QWEN.replace("swiglu(64)", "glu(64, activation = own)")
        ),
    );
    let compiled = folder.ok("compile own.sw");
    assert!(!compiled.says("nothing names `fn idle`").stderr.contains("spare"));
    assert!(folder.ok("explain own.plan --instructions").stdout.contains("tanh("));

    let train = "train own.sw --data d.jsonl --steps 2 --out run";
    folder.ok(train);
    write(3);
    folder.refused(train, "another command's run");
    folder.refused(&format!("{train} --resume"), "defined otherwise");
    std::fs::remove_dir_all(folder.path("parts")).unwrap();
    folder.refused("check own.sw", "cannot include `parts/gate.sw`");
    folder.ok("score own.plan --weights run --data d.jsonl");
}

#[test]
fn the_library_lists_and_prints_what_a_spec_can_copy() {
    let folder = Folder::new();
    let listing = folder.ok("library").stdout;
    assert!(
        ["swiglu", "grpo", "qwen3_moe", "normal_cdf", "attend"].iter().all(|name| listing.contains(name)),
        "{listing}"
    );
    folder.refused("library swigloo", "the library has no `swigloo`");
    let copied = folder.ok("library glu").stdout.replace("activation(gate, up)", "2 * activation(gate, up)");
    folder.write("own.sw", copied + QWEN);
    let loss = |spec: &str| folder.ok(&format!("score {spec} --data d.jsonl --random-weights")).logprobs();
    assert_ne!(loss("own.sw"), loss("m.sw"));
    folder.write("mine.sw", folder.ok("library qwen3").stdout.replace("family qwen3 ", "family mine "));
    folder.ok("compile m.sw --family mine.sw");
}
