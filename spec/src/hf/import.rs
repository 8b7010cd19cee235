//! The text of a `config.json` to a spec with the same maths as transformers' model.

use serde_json::Value;

use super::config::{Config, brief, shown};
use super::{experts, export, keys, latent, quantized, rope, windows};
use crate::diagnostic::one_of;
use crate::{
    Attention, Block, BlockId, Dropout, Family, Head, LmHead, Mlp, Model, Norm, NormKind, Positions, Role,
    Spec, limits,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Imported {
    pub spec: Spec,
    /// One line for each way in which the spec departs from the config. Show them to the user.
    pub notices: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("the config is {0} bytes long, and the limit is {limit}", limit = limits::SOURCE_BYTES)]
    TooLong(usize),
    #[error("the config is not valid JSON: {0}")]
    Json(serde_json::Error),
    #[error("the config is not a JSON object")]
    NotAnObject,
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))]
    Refused(Vec<Problem>),
    #[error("the config describes no valid model: {0}")]
    Invalid(String),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{key}` {reason}")]
pub struct Problem {
    pub key: String,
    pub reason: String,
}

/// The spec's model is called `name`. Its roles are `actor` and `critic`, and `mtp` if the config has an MTP head;
/// those of a token classifier are `critic` alone.
pub fn import(name: &str, config_json: &str) -> Result<Imported, ImportError> {
    if config_json.len() > limits::SOURCE_BYTES {
        return Err(ImportError::TooLong(config_json.len()));
    }
    let value =
        serde_json::from_str(config_json.trim_start_matches('\u{feff}')).map_err(ImportError::Json)?;
    let Value::Object(entries) = value else { return Err(ImportError::NotAnObject) };
    let mut config = Config::new(entries, "");
    let Some((family, classifier)) = family(&mut config) else {
        return Err(ImportError::Refused(config.problems));
    };
    let mut model = match family {
        Family::Gpt2 => gpt2(&mut config),
        _ => llama_like(&mut config, family),
    };
    if classifier {
        one_label(&mut config);
        model.dropout.value = dropout(&mut config, "classifier_dropout", 0.1);
    }
    quantized::import(&mut config);
    let printable = name.chars().map(|c| if c == '"' || c == '\\' || c.is_control() { '_' } else { c });
    model.name = printable.take(limits::NAME_BYTES / 4).collect();
    model.init_std = config.positive("initializer_range").unwrap_or(Model::DEFAULT_INIT_STD);
    model.lm_head.tied = config.flag("tie_word_embeddings", family == Family::Gpt2);
    padding(&mut config, family);
    keys::judge_unread(&mut config, family);
    if !config.problems.is_empty() {
        return Err(ImportError::Refused(config.problems));
    }
    let mtp =
        model.mtp.map(|_| Role { name: "mtp".into(), heads: vec![Head::Lm, Head::Mtp], ..Role::actor() });
    let roles = match classifier {
        true => vec![Role::critic()],
        false => [Role::actor(), Role::critic()].into_iter().chain(mtp).collect(),
    };
    let spec = Spec { roles, ..Spec::new(model) };
    // The checker has the last word, so an imported spec meets every rule that a written one does.
    let spec = crate::parse(name, &crate::print(&spec)).map_err(|found| {
        ImportError::Invalid(
            found.errors().iter().map(|error| error.message.as_str()).collect::<Vec<_>>().join("; "),
        )
    })?;
    Ok(Imported { spec, notices: config.notices })
}

/// The family, and whether the model is its token classifier.
fn family(config: &mut Config) -> Option<(Family, bool)> {
    let supported = one_of(&Family::ALL.map(Family::name));
    let written = config.take("model_type");
    let Some(family) =
        Family::ALL.into_iter().find(|family| written.as_ref().is_some_and(|name| name == family.name()))
    else {
        let found = written
            .as_ref()
            .map_or("is missing".into(), |name| format!("is {}, which is not supported", brief(name)));
        config.refuse("model_type", format!("{found}; it can be {supported}"));
        keys::name_unbuilt(config, written.as_ref().and_then(Value::as_str));
        return None;
    };
    let (prefix, class) = export::class(family);
    // Early Llama configs say `LLaMAForCausalLM`.
    let classifier = export::classifier(family);
    let is_classifier = |name: &str| classifier.as_deref() == Some(name);
    let known = |name: &str| {
        is_classifier(name) || name.eq_ignore_ascii_case(class) || name == format!("{prefix}Model")
    };
    let names = config.read("architectures", "a list", |value| value.as_array().cloned()).unwrap_or_default();
    if let Some(other) = names.iter().find(|name| !name.as_str().is_some_and(known)) {
        config.refuse(
            "architectures",
            format!("has {}, which is not supported; {} imports as {class}", brief(other), family.name()),
        );
    }
    Some((family, names.iter().filter_map(Value::as_str).any(is_classifier)))
}

/// A critic is a token classifier with one label.
fn one_label(config: &mut Config) {
    let named =
        config.read("id2label", "an object", |value| value.as_object().map(|labels| labels.len() as u64));
    let labels = config.size("num_labels").or(named).unwrap_or(2);
    if labels != 1 {
        config.refuse("num_labels", format!("comes to {labels}, and a critic has one label"));
    }
    if !config.flag("token_classification_bias", true) {
        config.refuse("token_classification_bias", "is false, and the value head always has a bias");
    }
}

/// A model of one block, without the settings that all families spell alike.
fn model(
    family: Family,
    vocab: u64,
    hidden: u64,
    layers: u64,
    norm: Norm,
    attention: Attention,
    mlp: Mlp,
) -> Model {
    Model {
        name: String::new(),
        family: Some(family),
        pretrained: Default::default(),
        vocab,
        hidden,
        init_std: Model::DEFAULT_INIT_STD,
        positions: Positions::None,
        max_positions: None,
        norm,
        dropout: Dropout::default(),
        blocks: vec![Block { name: "dense".into(), attention, mlp }],
        layers: vec![BlockId(0); layers as usize],
        lm_head: LmHead::default(),
        value_head: true,
        mtp: None,
        lora: None,
    }
}

fn llama_like(config: &mut Config, family: Family) -> Model {
    // What transformers' config classes assume for a key that is absent.
    let (vocab, hidden, ffn, layers, heads, kv_heads, max_positions, eps) = match family {
        Family::Llama | Family::Gpt2 => (32_000, 4096, 11_008, 32, 32, None, 2_048, 1e-6),
        Family::Mistral => (32_000, 4096, 14_336, 32, 32, Some(8), 131_072, 1e-6),
        Family::Qwen2 | Family::Qwen3 => (151_936, 4096, 22_016, 32, 32, Some(32), 32_768, 1e-6),
        Family::Mixtral => (32_000, 4096, 14_336, 32, 32, Some(8), 131_072, 1e-5),
        Family::Qwen2Moe => (151_936, 2048, 5632, 24, 16, Some(16), 32_768, 1e-6),
        Family::Qwen3Moe => (151_936, 2048, 6144, 24, 32, Some(4), 32_768, 1e-6),
        Family::DeepseekV2 => (102_400, 4096, 11_008, 32, 32, None, 2_048, 1e-6),
        Family::DeepseekV3 => (129_280, 7168, 18_432, 61, 128, Some(128), 4_096, 1e-6),
        Family::Glm4Moe => (151_552, 4096, 10_944, 46, 96, Some(8), 131_072, 1e-5),
    };
    let vocab = config.main_size("vocab_size", limits::SIZE, vocab);
    let hidden = config.main_size("hidden_size", limits::SIZE, hidden);
    let ffn = config.main_size("intermediate_size", limits::SIZE, ffn);
    let layers = config.main_size("num_hidden_layers", limits::LAYERS as u64, layers);
    let heads = config.main_size("num_attention_heads", limits::SIZE, heads);
    let kv_heads = kv_heads.filter(|_| !config.is_null("num_key_value_heads"));
    let kv_heads = config.size("num_key_value_heads").or(kv_heads).unwrap_or(heads);
    let max_positions = config.size("max_position_embeddings").unwrap_or(max_positions);
    let rope = rope::import(config, family, max_positions);
    let attention = match family.has_latent_attention() {
        true => latent::import(config, family, heads, kv_heads, &rope),
        false => grouped_attention(config, family, hidden, heads, kv_heads),
    };
    if let Some(other) = config.text("hidden_act").filter(|name| name != "silu" && name != "swish") {
        config.refuse(
            "hidden_act",
            format!("is \"{}\", which is not supported; it can be silu", shown(&other)),
        );
    }
    let mlp = Mlp::Swiglu { ffn, bias: family == Family::Llama && config.flag("mlp_bias", false) };
    let norm = Norm { kind: NormKind::Rms, eps: config.positive("rms_norm_eps").unwrap_or(eps) };
    let mut model = model(family, vocab, hidden, layers, norm, attention, mlp);
    model.dropout.attention = dropout(config, "attention_dropout", 0.0);
    model.positions = Positions::Rope(rope);
    model.max_positions = Some(max_positions);
    windows::import(config, family, &mut model);
    if family.has_experts() {
        experts::import(config, family, &mut model);
    }
    model
}

fn grouped_attention(
    config: &mut Config,
    family: Family,
    hidden: u64,
    heads: u64,
    kv_heads: u64,
) -> Attention {
    let head_dim = config.whole("head_dim", 1, limits::HEAD_DIM);
    let head_dim = head_dim.unwrap_or(if family == Family::Qwen3 { 128 } else { hidden / heads });
    if config.problems.is_empty() && !heads.is_multiple_of(kv_heads) {
        config.refuse(
            "num_key_value_heads",
            format!("is {kv_heads}, which does not divide num_attention_heads = {heads}"),
        );
    }
    if config.problems.is_empty() && (head_dim == 0 || head_dim % 2 == 1) {
        config.refuse("head_dim", format!("comes to {head_dim}, and RoPE needs an even number above 0"));
    }
    let (qkv_bias, output_bias) = match family {
        Family::Llama | Family::Qwen3 | Family::Qwen3Moe => [config.flag("attention_bias", false); 2].into(),
        Family::Qwen2 => (true, false),
        Family::Qwen2Moe => (config.flag("qkv_bias", true), false),
        Family::Glm4Moe => (config.flag("attention_bias", false), false),
        Family::Mistral | Family::Mixtral | Family::DeepseekV2 | Family::DeepseekV3 | Family::Gpt2 => {
            (false, false)
        }
    };
    // Some Qwen2 configs spell out the bias that the family always has.
    if family == Family::Qwen2 && !config.flag("attention_bias", true) {
        config.notices.push(
            "`attention_bias` is false, but Q, K and V always have a bias in qwen2, as in transformers"
                .into(),
        );
    }
    let qk_norm = matches!(family, Family::Qwen3 | Family::Qwen3Moe)
        || (family == Family::Glm4Moe && config.flag("use_qk_norm", false));
    Attention {
        heads,
        kv_heads,
        head_dim,
        qk_norm,
        qkv_bias,
        output_bias,
        window: None,
        scale: None,
        latent: None,
    }
}

fn gpt2(config: &mut Config) -> Model {
    // transformers lets the common spelling of a size replace GPT-2's own.
    let mut size = |own: &str, common: &str, most: u64, default: u64| match config.whole(common, 1, most) {
        Some(size) => {
            config.take(own);
            size
        }
        None => config.main_size(own, most, default),
    };
    let hidden = size("n_embd", "hidden_size", limits::SIZE, 768);
    let layers = size("n_layer", "num_hidden_layers", limits::LAYERS as u64, 12);
    let heads = size("n_head", "num_attention_heads", limits::SIZE, 12);
    let count = size("n_positions", "max_position_embeddings", limits::SIZE, 1024);
    let vocab = config.main_size("vocab_size", limits::SIZE, 50_257);
    if config.problems.is_empty() && !hidden.is_multiple_of(heads) {
        config.refuse("n_head", format!("is {heads}, which does not divide n_embd = {hidden}"));
    }
    let tanh = match config.text("activation_function").as_deref() {
        None
        | Some("gelu_new" | "gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_fast" | "gelu_accurate") => true,
        Some("gelu" | "gelu_python") => false,
        Some(other) => {
            let reason =
                format!("is \"{}\", which is not supported; it can be gelu or gelu_new", shown(other));
            config.refuse("activation_function", reason);
            true
        }
    };
    let [embedding, on_attention, residual] =
        ["embd_pdrop", "attn_pdrop", "resid_pdrop"].map(|key| dropout(config, key, 0.1));
    let dropout = Dropout { embedding, attention: on_attention, residual, value: 0.0 };
    let attention = Attention {
        heads,
        kv_heads: heads,
        head_dim: hidden / heads,
        qk_norm: false,
        qkv_bias: true,
        output_bias: true,
        window: None,
        scale: (!config.flag("scale_attn_weights", true)).then_some(1.0),
        latent: None,
    };
    let mlp = Mlp::Gelu { ffn: config.size("n_inner").unwrap_or(4 * hidden), bias: true, tanh };
    let norm = Norm { kind: NormKind::Layer, eps: config.positive("layer_norm_epsilon").unwrap_or(1e-5) };
    let model = model(Family::Gpt2, vocab, hidden, layers, norm, attention, mlp);
    Model { positions: Positions::Learned { count }, max_positions: Some(count), dropout, ..model }
}

fn dropout(config: &mut Config, key: &str, default: f64) -> f64 {
    config.real(key, "from 0 to below 1", |rate| (0.0..1.0).contains(&rate)).unwrap_or(default)
}

/// transformers keeps lookups of the padding token from training its embedding. Packed rows hold no
/// padding, so wherever that id occurs it is a real token, often the end of a turn, and should train.
fn padding(config: &mut Config, family: Family) {
    if let Some(id) = config.take("pad_token_id").filter(|_| family != Family::Gpt2) {
        config.notices.push(format!(
            "`pad_token_id` = {}: where the data holds this token, its embedding trains like any other; \
             transformers gives it no gradient as an input",
            brief(&id)
        ));
    }
}
