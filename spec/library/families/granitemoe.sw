# Mixtral with Granite's four factors. Its files stack the experts.

family granitemoe : mixtral {
  architectures { lm = "GraniteMoeForCausalLM", trunk = "GraniteMoeModel" }

  key intermediate_size = size(11_008)
  key num_key_value_heads = size(num_attention_heads)
  key rms_norm_eps = number(1e-6)
  key max_position_embeddings = whole(2048, least = 1)
  key rope_parameters = rope(theta = 10_000, positions = max_position_embeddings)
  key attention_bias = flag(false)
  let window = none
  let router_jitter_noise = 0

  key embedding_multiplier = number(1)
  key attention_multiplier = number(1, write = if(attention.scale == none, 1 / head_dim ^ 0.5, attention.scale))
  key residual_multiplier = number(1)
  key logits_scaling = number(1)
  refuse logits_scaling = when(logits_scaling == 0, "is 0, and the logits are divided by it")
  let rope_attention = gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
    qkv_bias = attention_bias, output_bias = attention_bias, scale = attention_multiplier,
  )
  let attention = rope_attention

  model {
    embedding = scaled_embedding(by = embedding_multiplier)
    block { wiring = scaled_pre_norm, branch_scale = residual_multiplier }
    head lm { logits = when(logits_scaling != 1, divided(by = logits_scaling)) }
  }

  weights {
    layers.mlp.router = ["block_sparse_moe.router.layer", "block_sparse_moe.router"]
    layers.mlp.experts = "block_sparse_moe.experts"
    layers.mlp.experts.gate.weight = ["block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"]
    layers.mlp.experts.up.weight = ["block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"]
    layers.mlp.experts.down.weight = ["block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"]
  }
}
