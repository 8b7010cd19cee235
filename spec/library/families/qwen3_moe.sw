# Experts in any layers, and a norm over each head of Q and K.

family qwen3_moe : mixtral {
  implied = true
  architectures { lm = "Qwen3MoeForCausalLM", value = "Qwen3MoeForTokenClassification", trunk = "Qwen3MoeModel" }

  key vocab_size = size(151_936)
  key hidden_size = size(2048)
  key intermediate_size = size(6144)
  key num_hidden_layers = size(24)
  key num_key_value_heads = whole(4, least = 1, null = num_attention_heads)
  key attention_bias = flag(false)
  key rms_norm_eps = number(1e-6)
  key max_position_embeddings = whole(32_768, least = 1)
  key rope_parameters = rope(theta = 10_000, positions = max_position_embeddings)
  let qk_norm = true

  key use_sliding_window = flag(false, write = attention.window != none)
  key sliding_window = whole(4096, least = 1, null = none)
  let window = when(use_sliding_window, sliding_window)

  key num_experts = size(128, also = num_local_experts)
  key num_experts_per_tok = size(8)
  key moe_intermediate_size = size(768)
  key norm_topk_prob = flag(false)
  key decoder_sparse_step = whole(1, least = 1, write = 1)
  key mlp_only_layers = indices(write = mlp.experts == none)
  let router_jitter_noise = 0
  let is_sparse = all(not(mlp_only_layers), divides(decoder_sparse_step, index + 1))
  let sparse_mlp = moe(
    experts = num_experts, top_k = num_experts_per_tok, ffn = moe_intermediate_size,
    normalize = norm_topk_prob, balance = balance,
  )
  lacks experts = when(sparse_layers == 0, "the model has no experts")

  model {
    block { name = if(is_sparse, sparse, dense), mlp = if(is_sparse, sparse_mlp, dense_mlp) }
  }

  weights {
    layers.mlp.router = "mlp.gate"
    layers.mlp.experts.gate = "mlp.experts.{expert}.gate_proj"
    layers.mlp.experts.up = "mlp.experts.{expert}.up_proj"
    layers.mlp.experts.down = "mlp.experts.{expert}.down_proj"
  }
}
