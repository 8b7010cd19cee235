# Experts in every layer. Q and K are normed over all their heads.

family olmoe : qwen3_moe {
  architectures { lm = "OlmoeForCausalLM", trunk = "OlmoeModel" }

  key vocab_size = size(50_304)
  key intermediate_size = size(2048)
  key num_hidden_layers = size(16)
  key num_attention_heads = size(16)
  key num_key_value_heads = size(num_attention_heads)
  key rms_norm_eps = number(1e-5)
  key max_position_embeddings = whole(4096, least = 1)
  let window = none

  refuse head_dim = when(
    head_dim * num_attention_heads != hidden_size,
    "must be `hidden_size` / `num_attention_heads` in this family",
  )
  let attention = wide_norm_gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim, bias = attention_bias,
  )

  key num_experts = size(64, also = num_local_experts)
  key router_aux_loss_coef = number(0.01, least = 0)
  let moe_intermediate_size = intermediate_size
  let is_sparse = true

  model {
    block { mlp = sparse_mlp }
  }
}
