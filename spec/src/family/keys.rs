//! What becomes of the keys that a family's importer did not read: refused if they ask for other maths,
//! passed over if they are known not to, and named in a notice otherwise.

use serde_json::Value;

use super::config::{Config, brief, shown};

/// Keys that change nothing while they are null, false, zero or empty, and the feature that they ask for.
const FEATURES: &[(&str, &str)] = &[
    ("quantized weights", "compression_config quantization"),
    (
        "a mixture of experts",
        "num_local_experts num_experts n_routed_experts n_shared_experts num_experts_per_tok moe_intermediate_size",
    ),
    ("latent attention", "kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim"),
    ("multi-token prediction", "num_nextn_predict_layers mtp_num_layers num_mtp_layers"),
    ("an encoder", "add_cross_attention is_encoder_decoder audio_config"),
    ("a vision tower", "vision_config"),
    ("linear attention", "linear_attn_config linear_conv_kernel_dim linear_num_key_heads"),
    ("attention sinks", "attention_sinks add_swa_attention_sink_bias add_full_attention_sink_bias"),
    ("attention that is not causal", "use_bidirectional_attention"),
    ("pruned heads", "pruned_heads"),
    (
        "settings for single layers",
        "per_layer_config no_rope_layers no_rope_layer_interval sliding_window_pattern",
    ),
    (
        "another kind of position",
        "alibi use_alibi rope_interleaved rope_interleave rope_traditional use_mrope rope_local_base_freq",
    ),
    ("chunked attention", "attention_chunk_size dual_chunk_attention_config"),
    ("capped or clipped values", "attn_logit_softcapping final_logit_softcapping clip_qkv"),
    ("another attention scale", "query_pre_attn_scalar attention_multiplier scale_attn_by_inverse_layer_idx"),
    ("parallel attention and MLP", "parallel_attn use_parallel_residual"),
    ("QK norm", "use_qk_norm qk_norm qk_layernorm"),
    ("a sliding window", "sliding_window use_sliding_window"),
    ("a bias", "attention_bias mlp_bias qkv_bias use_bias lm_head_bias"),
    ("RoPE", "rope_scaling rope_parameters rope_theta"),
];

/// Keys that change nothing while they are 1.
const MULTIPLIERS: &str =
    "embedding_multiplier residual_multiplier logits_scaling logit_scale scale_emb scale_depth";

/// Bookkeeping, generation settings, the heads of other tasks, and choices between equal computations.
const HARMLESS: &str = "
    transformers_version transformers.js_config dtype torch_dtype use_cache pretraining_tp
    bos_token_id eos_token_id sep_token_id unk_token_id decoder_start_token_id tokenizer_class prefix
    return_dict output_hidden_states output_attentions output_past torchscript use_bfloat16 tf_legacy_loss
    gradient_checkpointing chunk_size_feed_forward attn_implementation reorder_and_upcast_attn is_decoder
    cross_attention_hidden_size tie_encoder_decoder finetuning_task id2label label2id num_labels problem_type
    task_specific_params n_ctx n_special predict_special_tokens max_window_layers unsloth_version unsloth_fixed
    summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature
    top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    bad_words_ids num_return_sequences output_scores return_dict_in_generate forced_bos_token_id
    forced_eos_token_id remove_invalid_values exponential_decay_length_penalty suppress_tokens
    begin_suppress_tokens cache_implementation ep_size";

fn among(key: &str, words: &str) -> bool {
    words.split_whitespace().any(|word| word == key)
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(on) => !on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(elements) => elements.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}

pub(super) fn judge_unread(config: &mut Config, family: &str) {
    let mut unknown = Vec::new();
    for (key, value) in std::mem::take(&mut config.unread) {
        let feature = match FEATURES.iter().find(|(_, keys)| among(&key, keys)) {
            _ if value.is_null() => continue,
            Some(&(feature, _)) => (!is_off(&value)).then_some(feature),
            None if among(&key, MULTIPLIERS) => (value.as_f64() != Some(1.0)).then_some("scaled activations"),
            None if key == "is_causal" => is_off(&value).then_some("attention that is not causal"),
            None if key.starts_with('_') || among(&key, HARMLESS) => None,
            None if key == "auto_map" => {
                let notice = format!(
                    "`auto_map` names the model's own code, which is not read: the spec is transformers' {family}"
                );
                config.notices.push(notice);
                None
            }
            None => {
                unknown.push(format!("`{}`", shown(&key)));
                None
            }
        };
        if let Some(feature) = feature {
            config.refuse(
                &key,
                format!("is {}, which asks for {feature}; that is not supported for {family}", brief(&value)),
            );
        }
    }
    if !unknown.is_empty() {
        config.notices.push(format!(
            "left out, since transformers' {family} does not read them: {}",
            unknown.join(", ")
        ));
    }
}
