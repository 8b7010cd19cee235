//! A model to a `config.json`, in the family that has exactly its maths.

use serde_json::{Value, json};

use super::{latent, rope, routing};
use crate::{Attention, Block, Family, Head, Latent, Mlp, Model, NormKind, Positions};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExportError {
    #[error("the spec says `family = {}`, which has no {}{}", .family.name(), .lacks.join(" and no "), instead(.fits))]
    NotItsFamily { family: Family, lacks: Vec<&'static str>, fits: Option<Family> },
    #[error("no Hugging Face family fits the model: the nearest, {}, has no {}", .nearest.name(), .lacks.join(" and no "))]
    NoFamily { nearest: Family, lacks: Vec<&'static str> },
    #[error("transformers' {} has no {what}", .family.name())]
    NoHead { family: Family, what: &'static str },
    #[error("PEFT has no place for {0}; export the adapters merged")]
    NoAdapter(String),
}

fn instead(fits: &Option<Family>) -> String {
    fits.map_or("; no other family fits either".into(), |family| {
        format!("; `family = {}` fits", family.name())
    })
}

/// The family that the model exports as: the one it names, or else the first that fits.
pub fn family(model: &Model) -> Result<Family, ExportError> {
    let (nearest, missing) = nearest(model);
    match model.family.map(|family| (family, lacks(family, model))) {
        Some((family, lacks)) if lacks.is_empty() => Ok(family),
        Some((family, lacks)) => {
            Err(ExportError::NotItsFamily { family, lacks, fits: missing.is_empty().then_some(nearest) })
        }
        None if missing.is_empty() => Ok(nearest),
        None => Err(ExportError::NoFamily { nearest, lacks: missing }),
    }
}

pub(super) fn nearest(model: &Model) -> (Family, Vec<&'static str>) {
    // Only the families with experts have names for experts and for latent attention.
    let sparse =
        model.blocks_with(&[]).any(|block| block.mlp.moe().is_some() || block.attention.latent.is_some());
    let [first, others @ ..] = Family::ALL.map(|family| (family, lacks(family, model)));
    let distance = |(family, lacks): &(Family, Vec<_>)| (family.has_experts() != sparse, lacks.len());
    others.into_iter().fold(first, |best, next| if distance(&next) < distance(&best) { next } else { best })
}

/// The prefix of the family's classes in transformers, and its language model's class.
pub(super) fn class(family: Family) -> (&'static str, &'static str) {
    match family {
        Family::Llama => ("Llama", "LlamaForCausalLM"),
        Family::Mistral => ("Mistral", "MistralForCausalLM"),
        Family::Qwen2 => ("Qwen2", "Qwen2ForCausalLM"),
        Family::Qwen3 => ("Qwen3", "Qwen3ForCausalLM"),
        Family::Gpt2 => ("GPT2", "GPT2LMHeadModel"),
        Family::Mixtral => ("Mixtral", "MixtralForCausalLM"),
        Family::Qwen2Moe => ("Qwen2Moe", "Qwen2MoeForCausalLM"),
        Family::Qwen3Moe => ("Qwen3Moe", "Qwen3MoeForCausalLM"),
        Family::DeepseekV2 => ("DeepseekV2", "DeepseekV2ForCausalLM"),
        Family::DeepseekV3 => ("DeepseekV3", "DeepseekV3ForCausalLM"),
        Family::Glm4Moe => ("Glm4Moe", "Glm4MoeForCausalLM"),
    }
}

/// The class that holds a critic, if transformers has one for the family.
pub(super) fn classifier(family: Family) -> Option<String> {
    (!matches!(family, Family::DeepseekV2 | Family::Glm4Moe))
        .then(|| format!("{}ForTokenClassification", class(family).0))
}

/// That of the first dense layer, or else the experts.
fn main_mlp(model: &Model) -> Mlp {
    model
        .blocks_with(&[])
        .map(|block| block.mlp)
        .find(|mlp| mlp.moe().is_none())
        .unwrap_or(model.layer(0).mlp)
}

fn windows(model: &Model) -> impl Iterator<Item = Option<u64>> {
    model.layers.iter().map(|&block| model.block(block).attention.window)
}

/// The model's features that `family` does not have.
fn lacks(family: Family, model: &Model) -> Vec<&'static str> {
    let (attention, mlp) = (&model.layer(0).attention, main_mlp(model));
    let alike = |block: &Block| {
        (block.mlp == mlp || block.mlp.moe().is_some())
            && Attention { window: attention.window, ..block.attention } == *attention
    };
    let window = windows(model).flatten().next();
    let usual_scale = attention.softmax_scale() == Attention { scale: None, ..*attention }.softmax_scale();
    let gpt2 = family == Family::Gpt2;
    let (qwen3, glm) = (matches!(family, Family::Qwen3 | Family::Qwen3Moe), family == Family::Glm4Moe);
    let mut features = vec![
        (!model.layers.iter().all(|&block| alike(model.block(block))), "layers of different shapes"),
        (model.lm_head.bias, "bias in the output layer"),
        (model.lm_head.soft_cap.is_some(), "soft cap on the logits"),
        (!(usual_scale || (gpt2 && attention.scale == Some(1.0))), "softmax scale of this value"),
        (attention.qk_norm && !qwen3 && !glm, "QK norm"),
        (!attention.qk_norm && qwen3, "attention without QK norm"),
        match attention.latent {
            None => (family.has_latent_attention(), "attention that is not latent"),
            Some(_) if !family.has_latent_attention() => (true, "latent attention"),
            Some(latent) if latent.eps != Latent::DEFAULT_EPS => {
                (true, "`eps` of this value in latent attention")
            }
            Some(latent) => {
                (!latent.interleaved && family == Family::DeepseekV2, "RoPE without interleaving")
            }
        },
        match &model.positions {
            Positions::Rope(_) if gpt2 => (true, "RoPE"),
            Positions::Rope(_) if glm || attention.latent.is_some() => (false, "partial RoPE"),
            Positions::Rope(rope) => {
                (rope.rotary_dims(attention.head_dim) != attention.head_dim, "partial RoPE")
            }
            Positions::Learned { .. } => (!gpt2, "learned positions"),
            Positions::None => (true, "attention without positions"),
        },
        match model.norm.kind {
            NormKind::Rms => (gpt2, "RMSNorm"),
            NormKind::Layer => (!gpt2, "LayerNorm"),
        },
        match mlp {
            Mlp::Swiglu { .. } | Mlp::Moe(_) => (gpt2, "SwiGLU"),
            Mlp::Gelu { .. } => (!gpt2, "GELU"),
        },
        match mlp.bias() {
            true => (!matches!(family, Family::Llama | Family::Gpt2), "MLP bias"),
            false => (gpt2, "MLP without a bias"),
        },
        match (attention.qkv_bias, attention.output_bias) {
            (false, false) => (matches!(family, Family::Qwen2 | Family::Gpt2), "attention without a bias"),
            (true, false) => (
                !matches!(family, Family::Qwen2 | Family::Qwen2Moe | Family::Glm4Moe),
                "QKV bias without an output bias",
            ),
            (false, true) => (true, "output bias without a QKV bias"),
            (true, true) => (!(gpt2 || qwen3 || family == Family::Llama), "attention output bias"),
        },
    ];
    features.extend(match family {
        Family::Llama => vec![
            (window.is_some(), "sliding window"),
            (!model.hidden.is_multiple_of(attention.heads), "number of heads that does not divide `hidden`"),
            (model.init_std > 1.0, "`init_std` above 1"),
        ],
        Family::DeepseekV2 => vec![
            (window.is_some(), "sliding window"),
            (!model.hidden.is_multiple_of(attention.heads), "number of heads that does not divide `hidden`"),
        ],
        Family::DeepseekV3 | Family::Glm4Moe => vec![(window.is_some(), "sliding window")],
        Family::Mistral | Family::Mixtral | Family::Qwen3Moe => {
            vec![(windows(model).any(|other| other != window), "window that differs between layers")]
        }
        Family::Qwen2 | Family::Qwen3 | Family::Qwen2Moe => {
            vec![(windows(model).flatten().any(|other| Some(other) != window), "windows of several sizes")]
        }
        Family::Gpt2 => vec![
            (window.is_some(), "sliding window"),
            (attention.kv_heads != attention.heads, "grouped-query attention"),
            (
                attention.heads.checked_mul(attention.head_dim) != Some(model.hidden),
                "`head_dim` other than hidden / heads",
            ),
        ],
    });
    features.extend(routing::lacks(family, model));
    features.into_iter().filter(|&(lacking, _)| lacking).map(|(_, feature)| feature).collect()
}

/// The config of the model's language-model head. A spec knows neither the tokenizer nor the type in
/// which weights are saved, so the caller adds `bos_token_id`, `eos_token_id` and `dtype`.
pub fn config(model: &Model) -> Result<Value, ExportError> {
    config_with(model, &[Head::Lm])
}

/// As [`config`], for a role's heads. A critic is a token classifier with one label.
pub fn config_with(model: &Model, heads: &[Head]) -> Result<Value, ExportError> {
    let family = family(model)?;
    let (attention, mlp) = (&model.layer(0).attention, main_mlp(model));
    let window = windows(model).flatten().next();
    let mut parts = vec![json!({
        "architectures": [class(family).1],
        "model_type": family.name(),
        "vocab_size": model.vocab,
        "initializer_range": model.init_std,
        "tie_word_embeddings": model.lm_head.tied,
    })];
    match &model.positions {
        Positions::Rope(settings) => parts.push(json!({
            "hidden_size": model.hidden,
            "intermediate_size": mlp.ffn(),
            "num_hidden_layers": model.layers.len(),
            "num_attention_heads": attention.heads,
            "num_key_value_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "hidden_act": "silu",
            "attention_dropout": model.dropout.attention,
            "rms_norm_eps": model.norm.eps,
            "rope_theta": settings.theta,
            "rope_scaling": rope::export(settings.scaling),
        })),
        Positions::Learned { count } => parts.push(json!({ "n_positions": count })),
        Positions::None => {}
    }
    parts.extend(
        model
            .max_positions
            .filter(|_| family != Family::Gpt2)
            .map(|most| json!({ "max_position_embeddings": most })),
    );
    let qwen_windows = || {
        let types = windows(model)
            .map(|window| if window.is_some() { "sliding_attention" } else { "full_attention" });
        json!({
            "use_sliding_window": window.is_some(),
            "sliding_window": window,
            "max_window_layers": windows(model).take_while(Option::is_none).count(),
            "layer_types": types.collect::<Vec<_>>(),
        })
    };
    match family {
        Family::Llama => parts.push(json!({ "attention_bias": attention.qkv_bias, "mlp_bias": mlp.bias() })),
        Family::Mistral => parts.push(json!({ "sliding_window": window })),
        Family::Qwen2 => parts.push(qwen_windows()),
        Family::Qwen3 => parts.extend([json!({ "attention_bias": attention.qkv_bias }), qwen_windows()]),
        Family::Mixtral => parts.push(json!({ "sliding_window": window })),
        Family::Qwen2Moe => parts.extend([json!({ "qkv_bias": attention.qkv_bias }), qwen_windows()]),
        Family::Qwen3Moe => parts.push(json!({
            "attention_bias": attention.qkv_bias,
            "use_sliding_window": window.is_some(),
            "sliding_window": window,
        })),
        Family::DeepseekV2 | Family::DeepseekV3 => {
            parts.extend(attention.latent.map(|settings| latent::export(family, attention, settings)))
        }
        Family::Glm4Moe => parts.push(json!({
            "attention_bias": attention.qkv_bias,
            "use_qk_norm": attention.qk_norm,
            "partial_rotary_factor": rope::fraction(&model.positions, attention.head_dim),
        })),
        Family::Gpt2 => parts.push(json!({
            "n_embd": model.hidden,
            "n_inner": mlp.ffn(),
            "n_layer": model.layers.len(),
            "n_head": attention.heads,
            "activation_function": if matches!(mlp, Mlp::Gelu { tanh: true, .. }) { "gelu_new" } else { "gelu" },
            "layer_norm_epsilon": model.norm.eps,
            "scale_attn_weights": attention.scale != Some(1.0),
            "embd_pdrop": model.dropout.embedding,
            "attn_pdrop": model.dropout.attention,
            "resid_pdrop": model.dropout.residual,
        })),
    }
    parts.extend(routing::export(family, model));
    parts.extend(head_keys(family, model, heads)?);
    Ok(Value::Object(parts.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect()))
}

fn head_keys(family: Family, model: &Model, heads: &[Head]) -> Result<Vec<Value>, ExportError> {
    let lacking = |what| ExportError::NoHead { family, what };
    let mtp = model.mtp.filter(|_| heads.contains(&Head::Mtp));
    let like_last = |block: &Block| {
        let last = model.layer(model.layers.len() - 1);
        block.attention == last.attention
            && block.mlp.moe().map(routing::inference) == last.mlp.moe().map(routing::inference)
    };
    let mut parts = Vec::new();
    match mtp {
        Some(_) if !family.has_mtp() => return Err(lacking("MTP head")),
        Some(mtp) if !like_last(model.block(mtp.block)) => {
            return Err(lacking("MTP block unlike the last layer"));
        }
        _ if family.has_mtp() => {
            parts.push(json!({ "num_nextn_predict_layers": mtp.map_or(0, |mtp| mtp.depth) }))
        }
        _ => {}
    }
    if heads.contains(&Head::Value) {
        parts.push(json!({
            "architectures": [classifier(family).ok_or(lacking("token classifier to hold a critic"))?],
            "id2label": { "0": "LABEL_0" },
            "label2id": { "LABEL_0": 0 },
            "classifier_dropout": model.dropout.value,
        }));
    }
    Ok(parts)
}
