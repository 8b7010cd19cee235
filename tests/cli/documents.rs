//! The manual's examples run. A tiny local model stands in for the hub's, on the CPU, for a few short steps.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::support::{Folder, GPT2, chat};

fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
    let blocks = text.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| Some(block.strip_prefix(language)?.strip_prefix('\n')?.into())).collect()
}

fn folder() -> Folder {
    let folder = Folder::new();
    folder.write("c.json", GPT2.replace("\"n_positions\": 16", "\"n_positions\": 1024"));
    folder.ok("train c.json --seq 16 --data d.jsonl --tokenizer tok --steps 1 --out start");
    folder.ok("export hf start -o openai-community/gpt2");
    folder.ok("export hf start -o HuggingFaceTB/SmolLM2-135M-Instruct");
    folder.write_lines("chats.jsonl", [chat("One?", "Two.")]);
    for name in ["train.jsonl", "held-out.jsonl", "general/a.jsonl"] {
        folder.write_lines(name, [json!({"text": "one"}), json!({"prompt": "two", "completion": "three"})]);
    }
    folder
}

#[test]
fn every_command_of_these_pages_runs() {
    let pages =
        ["cli", "data", "fine-tuning", "generation", "training"].map(|name| format!("docs/{name}.md"));
    for page in pages.iter().map(String::as_str).chain(["README.md"]) {
        let (folder, script) = (folder(), blocks(page, "sh").concat().replace("\\\n", " "));
        let commands: Vec<_> = script.lines().filter_map(|line| line.strip_prefix("shardwright ")).collect();
        assert!(!commands.is_empty(), "{page}");
        for command in commands {
            let mut words: Vec<_> = command.split(['#', '>']).next().unwrap().split_whitespace().collect();
            for at in 1..words.len() {
                words[at] = match words[at - 1] {
                    "--steps" => "3",
                    "--seq" => "32",
                    "--tokens" => "100",
                    "--device" => "cpu",
                    _ => words[at],
                };
            }
            folder.ok(&words.join(" "));
        }
    }
}

#[test]
fn every_whole_spec_of_the_manual_checks() {
    let pages = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs")).unwrap();
    let pages =
        pages.map(|entry| entry.unwrap().path().display().to_string()).filter(|page| page.ends_with(".md"));
    let specs = pages.chain(["README.md".into()]).flat_map(|page| blocks(&page, "sw"));
    let whole = specs.filter(|spec| spec.lines().any(|line| line.starts_with("model ")));
    assert!(
        whole.map(|spec| shardwright_spec::parse("the manual", &spec).unwrap()).collect::<Vec<_>>().len()
            >= 2
    );
}
