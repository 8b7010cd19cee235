//! Every example, and every code block of the language reference, is a valid spec.

use std::path::Path;

use shardwright_spec::{Spec, print};

use crate::{model_with, parse};

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

#[track_caller]
fn check(source: &str) -> Spec {
    let spec = parse(source);
    assert_eq!(parse(&print(&spec)), spec);
    spec
}

#[test]
fn every_example_checks_and_prints() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples");
    let paths = [root.join("layers"), root]
        .into_iter()
        .flat_map(|folder| std::fs::read_dir(folder).unwrap())
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|end| end == "sw"));
    assert!(paths.map(|path| check(&read(path))).collect::<Vec<_>>().len() >= 5);
}

#[test]
fn examples_have_the_published_sizes() {
    for (name, parameters) in [
        ("smollm2-135m", 134_515_008),
        ("qwen3-0.6b", 596_049_920),
        ("llama3.2-1b", 1_235_814_400),
        ("mixtral-8x7b", 46_702_792_704),
        ("qwen1.5-moe-a2.7b", 14_315_784_192),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("deepseek-v2-lite", 15_706_484_224),
        ("deepseek-v3", 671_026_404_352),
        ("glm-4.5-air", 106_852_245_504),
    ] {
        assert_eq!(
            check(&read(format!("examples/{name}.sw"))).model.parameter_count(),
            Some(parameters),
            "{name}"
        );
    }
    let mut llama = check(&read("examples/llama3-8b-8l.sw")).model;
    llama.layers = llama.layers.repeat(4);
    assert_eq!(llama.parameter_count(), Some(8_030_261_248));
}

#[test]
fn every_block_of_the_reference_checks() {
    let reference =
        ["language", "definitions", "families"].map(|page| read(format!("docs/{page}.md"))).concat();
    let blocks: Vec<_> = reference.split("```").skip(1).step_by(2).collect();
    assert!(blocks.len() >= 7);
    let model = model_with("head value {}").replace("dense * 4", "dense * 12");
    for block in blocks {
        let source = block.strip_prefix("sw").expect("every block is marked `sw`");
        check(&if source.contains("\nmodel ") { source.into() } else { model.clone() + source });
    }
}
