//! The MTP head: what detaching keeps from the trunk, and its weights in Hugging Face's files.

use shardwright::runtime::{Example, IGNORE};

use crate::support::{Folder, QWEN};

#[test]
fn with_the_main_loss_masked_a_detached_head_trains_only_itself() {
    let folder = Folder::new();
    folder.compile_with("m", "head mtp { depth = 2, detach = true, own_mask = true }", "");
    folder.ok("compile m.sw -o ranks.plan --precision fp32 --tp 2 --pp 2 --cp 2");
    let example = Example::new([1, 2, 3, 4, 5, 6, 7]).with_labels([IGNORE; 7]);
    for mut trainer in ["m.plan", "ranks.plan"].map(|plan| folder.trainer(plan)) {
        let refusal = trainer.forward_backward(std::slice::from_ref(&example)).unwrap_err();
        assert!(refusal.to_string().contains("needs `mtp_labels`"));
        let pass =
            trainer.forward_backward(&[example.clone().with_mtp_labels([1, 2, 3, 4, 5, 6, 7])]).unwrap();
        assert!(pass.notices.is_empty() && pass.loss == 0.1 * pass.metrics["mtp_loss"]);
        for parameter in trainer.plan().clone().parameters() {
            let moves = trainer.gradient(&parameter.name).unwrap().iter().any(|&value| value != 0.0);
            assert_eq!(moves, parameter.name.starts_with("mtp."), "{}", parameter.name);
        }
    }
}

#[test]
fn its_weights_are_exported_with_their_copies_and_loaded_again() {
    let folder = Folder::new();
    let fixture = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/glm4_moe");
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(fixture.join("config.json")).unwrap()).unwrap();
    config["num_nextn_predict_layers"] = 1.into();
    folder.write("glm/config.json", config.to_string());
    folder.write("glm/model.safetensors", std::fs::read(fixture.join("model.safetensors")).unwrap());
    folder.write_lines("d.jsonl", [serde_json::json!({"input_ids": [1, 2, 3, 4, 5, 6]})]);
    folder.ok("import glm -o m.sw --force");
    folder
        .write("m.sw", folder.text("m.sw") + "role both { heads = [lm, mtp] }\nrole trunk { heads = [lm] }");
    for role in ["both", "trunk"] {
        folder.ok(&format!(
            "compile m.sw -o {role}.plan --role {role} --precision fp32 --seq 16 --global-batch 32"
        ));
    }
    folder.ok("train both.plan --weights glm --data d.jsonl --steps 1 --out run").says("no mtp head");
    folder.ok("export hf run -o hf --dtype fp32");
    let (tensors, layer) = (folder.tensors("hf/model.safetensors"), &config["num_hidden_layers"]);
    assert_eq!(
        tensors[&format!("model.layers.{layer}.embed_tokens.weight")],
        tensors["model.embed_tokens.weight"]
    );
    assert_eq!(tensors[&format!("model.layers.{layer}.eh_proj.weight")].0, [16, 32]);

    let losses = ["run", "hf"].map(|weights| {
        let outcome = folder
            .ok(&format!("train both.plan --weights {weights} --data d.jsonl --steps 1 --log {weights}.log"));
        assert!(!outcome.stderr.contains("no mtp head"));
        folder.ok(&format!("score trunk.plan --weights {weights} --data d.jsonl"));
        folder.column(&format!("{weights}.log"), "mtp_loss_0")
    });
    assert_eq!(losses[0], losses[1]);
}

#[test]
fn a_head_with_nothing_to_train_still_reports_its_loss() {
    let folder = Folder::new();
    let passes = ["", "embedding, layers, norm", "mtp"].map(|frozen| {
        let source = QWEN.replace("layers = [", "head mtp { detach = true }, layers = [");
        folder.write("m.sw", source.replace("train {", &format!("train {{ freeze = [{frozen}],")));
        folder.ok("compile m.sw --precision fp32 --force");
        folder.trainer("m.plan").forward_backward(&[Example::new([1, 2, 3, 4, 5])]).unwrap()
    });
    assert_eq!([&passes[1], &passes[2]], [&passes[0]; 2]);
}
