# Qwen3-Next with experts in every layer, and the delta layers' projections stored apart.

family qwen3_5_moe_text : qwen3_next {
  architectures { lm = "Qwen3_5MoeForCausalLM", trunk = "Qwen3_5MoeTextModel" }

  key vocab_size = size(248_320)
  key num_hidden_layers = size(40)
  key num_experts = size(256, also = num_local_experts)
  key num_experts_per_tok = size(8)
  key rope_parameters = rope(theta = 10_000, positions = max_position_embeddings, fraction = 0.25, axes = true)
  let norm_topk_prob = true
  let is_sparse = true
  key mlp_only_layers = any
  key mamba_ssm_dtype = any
  key attn_output_gate = flag(true)
  refuse attn_output_gate = when(not(attn_output_gate), "is false, and transformers always gates attention's output")
  key mtp_use_dedicated_embeddings = flag(false)
  refuse mtp_use_dedicated_embeddings = when(mtp_use_dedicated_embeddings, "is true, and an MTP head shares the model's")

  model {
    block { mlp = sparse_mlp }
  }

  weights {
    trunk = ["model.", "model.language_model."]
    layers.attention.queries = "linear_attn.in_proj_qkv"
    layers.attention.keys = "linear_attn.in_proj_qkv"
    layers.attention.values = "linear_attn.in_proj_qkv"
    layers.attention.result_gate = "linear_attn.in_proj_z"
    layers.attention.strength = "linear_attn.in_proj_b"
    layers.attention.step = "linear_attn.in_proj_a"
  }
}
