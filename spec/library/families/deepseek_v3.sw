# Latent attention, with the experts and the MTP head of the base.

family deepseek_v3 : glm4_moe {
  implied = true
  architectures {
    lm = "DeepseekV3ForCausalLM"
    value = "DeepseekV3ForTokenClassification"
    trunk = "DeepseekV3Model"
  }

  key vocab_size = size(129_280)
  key hidden_size = size(7168)
  key intermediate_size = size(18_432)
  key num_hidden_layers = size(61)
  key num_attention_heads = size(128)
  key rms_norm_eps = number(1e-6)
  key max_position_embeddings = whole(4096, least = 1)
  key rope_parameters = rope(theta = 10_000, positions = max_position_embeddings, scales_scores = true)

  key num_key_value_heads = whole(128, least = 1, null = num_attention_heads, write = num_attention_heads)
  refuse num_key_value_heads = when(
    num_key_value_heads != num_attention_heads,
    "must be `num_attention_heads` in latent attention",
  )
  key q_lora_rank = whole(1536, least = 1, null = none)
  key kv_lora_rank = size(512)
  key qk_nope_head_dim = size(128)
  key qk_rope_head_dim = size(64)
  key v_head_dim = size(128)
  key rope_interleave = flag(true, null = false)
  # transformers saves these two, and works them out again on loading.
  key head_dim = any(write = qk_rope_head_dim)
  key qk_head_dim = any
  let attention = mla(
    heads = num_attention_heads, q_rank = q_lora_rank, kv_rank = kv_lora_rank,
    nope_dim = qk_nope_head_dim, rope_dim = qk_rope_head_dim, value_dim = v_head_dim, interleaved = rope_interleave,
  )

  key first_k_dense_replace = whole(3, write = leading(mlp.experts == none))
  key n_routed_experts = size(256, also = num_local_experts)
  key moe_intermediate_size = size(2048)
  key n_group = whole(8, least = 1, write = if(mlp.groups == none, 1, mlp.groups))
  key topk_group = whole(4, least = 1, write = if(mlp.groups == none, 1, mlp.top_groups))
  key routed_scaling_factor = number(2.5)

  weights {
    layers.attention.q_down = "self_attn.q_a_proj"
    layers.attention.q_norm = "self_attn.q_a_layernorm"
    layers.attention.q_up = "self_attn.q_b_proj"
    layers.attention.kv_down = "self_attn.kv_a_proj_with_mqa"
    layers.attention.kv_norm = "self_attn.kv_a_layernorm"
    layers.attention.kv_up = "self_attn.kv_b_proj"
  }
}
