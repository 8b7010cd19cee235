# A shared expert behind a gate, biases on Q, K and V, and a sliding window in any layers.

family qwen2_moe : qwen3_moe {
  implied = true
  architectures { lm = "Qwen2MoeForCausalLM", value = "Qwen2MoeForTokenClassification", trunk = "Qwen2MoeModel" }

  key intermediate_size = size(5632)
  key num_attention_heads = size(16)
  key num_key_value_heads = whole(16, least = 1, null = num_attention_heads)
  key qkv_bias = flag(true)
  let attention_bias = false
  let qk_norm = false

  key max_window_layers = whole(28, write = leading(attention.window == none))
  let slides = all(use_sliding_window, sliding_window != none, divides(2, index), index < max_window_layers)
  key layer_types = each(
    ["full_attention", "sliding_attention"],
    default = if(slides, "sliding_attention", "full_attention"),
    write = if(attention.window == none, "full_attention", "sliding_attention"),
  )
  let window = when(all(use_sliding_window, layer_types == "sliding_attention"), sliding_window)

  key num_experts = size(60, also = num_local_experts)
  key num_experts_per_tok = size(4)
  key moe_intermediate_size = size(1408)
  key shared_expert_intermediate_size = size(5632)
  let sparse_mlp = moe(
    experts = num_experts, top_k = num_experts_per_tok, ffn = moe_intermediate_size, normalize = norm_topk_prob,
    shared_ffn = shared_expert_intermediate_size, shared_gate = true, balance = balance,
  )

  model {
    block { name = if(window == none, if(is_sparse, sparse, dense), if(is_sparse, sliding_sparse, sliding)) }
  }

  weights {
    layers.mlp.shared.gate = "mlp.shared_expert.gate_proj"
    layers.mlp.shared.up = "mlp.shared_expert.up_proj"
    layers.mlp.shared.down = "mlp.shared_expert.down_proj"
  }
}
