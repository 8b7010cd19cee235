//! A spec's parameters have exactly the names and shapes of the files that PyTorch wrote for tests/fixtures.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;
use shardwright_spec::hf;

use crate::parse;

type Shapes = BTreeMap<String, Vec<u64>>;

fn path(case: &str, file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(case).join(file)
}

/// From a safetensors file's header.
fn stored(case: &str, file: &str) -> Shapes {
    let bytes = std::fs::read(path(case, file)).unwrap();
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let header: BTreeMap<String, Value> =
        serde_json::from_slice(&rest[..u64::from_le_bytes(*length) as usize]).unwrap();
    let shape = |(name, entry): (String, Value)| {
        Some((name, serde_json::from_value(entry.get("shape")?.clone()).unwrap()))
    };
    header.into_iter().filter_map(shape).collect()
}

fn gradients(case: &str) -> Shapes {
    let all = stored(case, "expected.safetensors").into_iter();
    all.filter_map(|(name, shape)| Some((name.strip_prefix("gradient/")?.into(), shape))).collect()
}

#[test]
fn families_with_experts() {
    for case in ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3", "glm4_moe"] {
        let spec =
            hf::import(case, &std::fs::read_to_string(path(case, "config.json")).unwrap()).unwrap().spec;
        let (mut all, mut trained) = (Shapes::new(), Shapes::new());
        for parameter in spec.model.parameters() {
            let tensor = hf::tensor(&hf::naming(&spec.model), &spec.model, &parameter).unwrap();
            let shape = &parameter.shape[tensor.experts.iter().len()..];
            let each = (0..tensor.experts.unwrap_or(1))
                .map(|at| (tensor.name.replace(hf::EXPERT, &at.to_string()), shape.to_vec()));
            trained.extend(each.clone().filter(|_| !spec.treatment(&parameter).frozen));
            all.extend(each);
        }
        assert_eq!((all, trained), (stored(case, "model.safetensors"), gradients(case)), "{case}");
    }
}

#[test]
fn variants_of_the_plain_model() {
    for case in ["mtp", "mtp_detached", "critic", "lora", "aux_sequence", "aux_batch", "expert_bias"] {
        let spec = parse(&std::fs::read_to_string(path(case, "model.sw")).unwrap());
        let shapes = |frozen_too: bool| -> Shapes {
            let all = spec.model.parameters_with(&spec.default_role().heads).into_iter();
            all.filter(|one| frozen_too || !spec.treatment(one).frozen)
                .map(|one| (one.name, one.shape))
                .collect()
        };
        assert_eq!(
            (shapes(true), shapes(false)),
            (stored(case, "weights.safetensors"), gradients(case)),
            "{case}"
        );
    }
}
