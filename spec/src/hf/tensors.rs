//! Where each logical parameter lies in a Hugging Face checkpoint.

use crate::{Family, Head, Model, Parameter, ParameterKind};

/// Endings of the names of tensors that files may hold and that are not weights: rotary frequencies
/// and GPT-2's masks. The leading dots matter, since `c_attn.bias` is a weight.
pub const IGNORED_SUFFIXES: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// The name to write, and the first to look for.
    pub name: String,
    /// Other names of the same tensor. A file may hold more than one of them: a tied embedding is
    /// often saved as `lm_head.weight` too.
    pub alternatives: Vec<String>,
    /// The file holds `[in, out]`, as GPT-2's `Conv1D` does.
    pub transposed: bool,
    /// The parameter is rows `row_offset..row_offset + shape[0]` of a tensor of `total_rows`. Rows run
    /// along the parameter's first dimension, so they are columns of a transposed tensor.
    pub row_offset: u64,
    pub total_rows: u64,
    /// The parameter is `[experts, out, in]`, and the file has one matrix for each expert. The names then hold
    /// [`EXPERT`] in place of its index, and the rows are those of one expert.
    pub experts: Option<u64>,
}

pub const EXPERT: &str = "{expert}";

/// The starts of the names of tensors that files may hold and that a role with `heads` has no use for: those of
/// the other heads.
pub fn unused_prefixes(family: Family, model: &Model, heads: &[Head]) -> Vec<String> {
    let unused = model.heads().into_iter().filter(|head| !heads.contains(head));
    let prefixes = unused.flat_map(|head| match head {
        Head::Lm => vec!["lm_head.".into()],
        Head::Value => vec![if family == Family::Gpt2 { "classifier." } else { "score." }.into()],
        Head::Mtp => mtp_layers(model).map(|layer| format!("model.layers.{layer}.")).collect(),
    });
    prefixes.collect()
}

/// Files repeat the embedding and the output layer in each MTP module: each copy's name, and its parameter's.
pub fn mtp_copies(model: &Model) -> Vec<(String, &'static str)> {
    let output = if model.lm_head.tied { "embedding.weight" } else { "lm.weight" };
    let copies = [("embed_tokens", "embedding.weight"), ("shared_head.head", output)];
    mtp_layers(model)
        .flat_map(|layer| {
            copies.map(|(place, parameter)| (format!("model.layers.{layer}.{place}.weight"), parameter))
        })
        .collect()
}

/// Files number the MTP modules as further layers.
fn mtp_layers(model: &Model) -> std::ops::Range<usize> {
    model.layers.len()..model.layers.len() + model.mtp.map_or(0, |mtp| mtp.depth)
}

/// The family whose names the model's weights go by: the one it names, or else the nearest. Unlike
/// [`super::family`] this cannot fail, so a model with a feature added still loads its weights.
pub fn naming(model: &Model) -> Family {
    model.family.unwrap_or_else(|| super::export::nearest(model).0)
}

/// `None` if the family's checkpoints have no place for the parameter, as for an adapter.
pub fn tensor(family: Family, model: &Model, parameter: &Parameter) -> Option<Tensor> {
    let (module, leaf) = parameter.local_name().rsplit_once('.')?;
    let gpt2 = family == Family::Gpt2;
    let layer = parameter.layer.or(parameter.depth.map(|depth| model.layers.len() + depth));
    let latent = || {
        let block = parameter.layer.map(|layer| model.layers[layer]).or(model.mtp.map(|mtp| mtp.block));
        block.and_then(|block| model.block(block).attention.latent).and(latent_module(module))
    };
    let (prefix, layers, place) = if gpt2 {
        ("transformer.", "h", gpt2_module(module).filter(|_| parameter.depth.is_none())?)
    } else {
        let mtp = parameter.depth.and(mtp_module(module));
        ("model.", "layers", mtp.or_else(latent).or(expert_module(family, module)).or(llama_module(module))?)
    };
    let leaf = if parameter.kind == ParameterKind::Balance { "e_score_correction_bias" } else { leaf };
    let bare = match layer {
        Some(layer) => format!("{layers}.{layer}.{place}.{leaf}"),
        None => format!("{place}.{leaf}"),
    };
    // Checkpoints of the trunk alone, as GPT-2's own are, have no prefix.
    let (name, mut alternatives) = if matches!(module, "lm" | "value") {
        (bare, vec![])
    } else {
        (format!("{prefix}{bare}"), vec![bare])
    };
    // transformers 5 names Mixtral's experts as the other families' unless it converts them back on saving.
    if let Some(place) =
        expert_module(Family::Qwen3Moe, module).filter(|_| place.starts_with("block_sparse_moe."))
    {
        alternatives.extend(layer.map(|layer| format!("{prefix}{layers}.{layer}.{place}.{leaf}")));
    }
    if module == "embedding" && model.lm_head.tied {
        alternatives.push("lm_head.weight".into());
    }
    let (experts, rows) = match parameter.shape[..] {
        [experts, rows, _] => (Some(experts), rows),
        _ => (None, *parameter.shape.first()?),
    };
    let (mut row_offset, mut total_rows) = (0, rows);
    if let (Some(layer), "attn.c_attn") = (parameter.layer, place) {
        let attention = &model.layer(layer).attention;
        let (q, kv) = (attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim);
        total_rows = q + 2 * kv;
        row_offset = match module {
            "attention.q" => 0,
            "attention.k" => q,
            _ => q + kv,
        };
    }
    let transposed = gpt2 && parameter.layer.is_some() && parameter.kind == ParameterKind::Matrix;
    Some(Tensor { name, alternatives, transposed, row_offset, total_rows, experts })
}

fn mtp_module(module: &str) -> Option<&'static str> {
    Some(match module {
        "embedding_norm" => "enorm",
        "hidden_norm" => "hnorm",
        "merge" => "eh_proj",
        "norm" => "shared_head.norm",
        _ => return None,
    })
}

fn latent_module(module: &str) -> Option<&'static str> {
    Some(match module {
        "attention.q_down" => "self_attn.q_a_proj",
        "attention.q_norm" => "self_attn.q_a_layernorm",
        "attention.q_up" => "self_attn.q_b_proj",
        "attention.kv_down" => "self_attn.kv_a_proj_with_mqa",
        "attention.kv_norm" => "self_attn.kv_a_layernorm",
        "attention.kv_up" => "self_attn.kv_b_proj",
        _ => return None,
    })
}

fn expert_module(family: Family, module: &str) -> Option<&'static str> {
    Some(match (family, module) {
        (Family::Mixtral, "mlp.router") => "block_sparse_moe.gate",
        (Family::Mixtral, "mlp.experts.gate") => "block_sparse_moe.experts.{expert}.w1",
        (Family::Mixtral, "mlp.experts.up") => "block_sparse_moe.experts.{expert}.w3",
        (Family::Mixtral, "mlp.experts.down") => "block_sparse_moe.experts.{expert}.w2",
        (Family::Qwen2Moe, "mlp.shared.gate") => "mlp.shared_expert.gate_proj",
        (Family::Qwen2Moe, "mlp.shared.up") => "mlp.shared_expert.up_proj",
        (Family::Qwen2Moe, "mlp.shared.down") => "mlp.shared_expert.down_proj",
        (_, "mlp.router") => "mlp.gate",
        (_, "mlp.experts.gate") => "mlp.experts.{expert}.gate_proj",
        (_, "mlp.experts.up") => "mlp.experts.{expert}.up_proj",
        (_, "mlp.experts.down") => "mlp.experts.{expert}.down_proj",
        (_, "mlp.shared.gate") => "mlp.shared_experts.gate_proj",
        (_, "mlp.shared.up") => "mlp.shared_experts.up_proj",
        (_, "mlp.shared.down") => "mlp.shared_experts.down_proj",
        (_, "mlp.shared_gate") => "mlp.shared_expert_gate",
        _ => return None,
    })
}

fn llama_module(module: &str) -> Option<&'static str> {
    Some(match module {
        "embedding" => "embed_tokens",
        "attention_norm" => "input_layernorm",
        "attention.q" => "self_attn.q_proj",
        "attention.k" => "self_attn.k_proj",
        "attention.v" => "self_attn.v_proj",
        "attention.o" => "self_attn.o_proj",
        "attention.q_norm" => "self_attn.q_norm",
        "attention.k_norm" => "self_attn.k_norm",
        "mlp_norm" => "post_attention_layernorm",
        "mlp.gate" => "mlp.gate_proj",
        "mlp.up" => "mlp.up_proj",
        "mlp.down" => "mlp.down_proj",
        "norm" => "norm",
        "lm" => "lm_head",
        "value" => "score",
        _ => return None,
    })
}

fn gpt2_module(module: &str) -> Option<&'static str> {
    Some(match module {
        "embedding" => "wte",
        "positions" => "wpe",
        "attention_norm" => "ln_1",
        "attention.q" | "attention.k" | "attention.v" => "attn.c_attn",
        "attention.o" => "attn.c_proj",
        "mlp_norm" => "ln_2",
        "mlp.up" => "mlp.c_fc",
        "mlp.down" => "mlp.c_proj",
        "norm" => "ln_f",
        "lm" => "lm_head",
        "value" => "classifier",
        _ => return None,
    })
}
