# Sinks, a window in every other layer, and clamped experts. Their files take turns between gate and up, column by column.

family gpt_oss : mixtral {
  architectures { lm = "GptOssForCausalLM", value = "GptOssForTokenClassification", trunk = "GptOssModel" }

  key vocab_size = size(201_088)
  key hidden_size = size(2880)
  key intermediate_size = size(2880)
  key num_hidden_layers = size(36)
  key num_attention_heads = size(64)
  key head_dim = whole(64, least = 1)
  key attention_bias = flag(true)
  key rope_parameters = rope(theta = 150_000, positions = max_position_embeddings, needs_scaling = true)
  key initial_context_length = any

  key sliding_window = whole(128, least = 1, null = none)
  key layer_types = each(
    ["full_attention", "sliding_attention"],
    default = if(divides(2, index + 1), "full_attention", "sliding_attention"),
    write = if(attention.window == none, "full_attention", "sliding_attention"),
  )
  let window = when(layer_types == "sliding_attention", sliding_window)
  lacks window = when(sliding_window == none, "transformers needs a window in this family")
  let attention = sink_gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim, bias = attention_bias, window = window,
  )

  key num_local_experts = size(128, also = num_experts)
  key num_experts_per_tok = size(4)
  key experts_per_token = any
  key swiglu_limit = number(7)
  refuse swiglu_limit = when(swiglu_limit != 7, "is not 7, which transformers uses whatever this says")
  let router_jitter_noise = 0
  let sparse_mlp = moe(
    experts = num_local_experts, top_k = num_experts_per_tok, ffn = intermediate_size, activation = clamped_gate,
    bias = true, router_bias = true, normalize = true, balance = balance,
  )

  model {
    block { name = if(window == none, full, sliding) }
  }

  weights {
    layers.attention.sinks = "self_attn.sinks"
    layers.mlp.router = "mlp.router"
    layers.mlp.experts.gate.weight = transposed(by_row("mlp.experts.gate_up_proj"))
    layers.mlp.experts.up.weight = transposed(by_row("mlp.experts.gate_up_proj"))
    layers.mlp.experts.down.weight = transposed("mlp.experts.down_proj")
    layers.mlp.experts.gate.bias = by_row("mlp.experts.gate_up_proj_bias")
    layers.mlp.experts.up.bias = by_row("mlp.experts.gate_up_proj_bias")
    layers.mlp.experts.down.bias = "mlp.experts.down_proj_bias"
  }
}
