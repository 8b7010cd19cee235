# Layers with RoPE see one chunk of tokens, and the others all. The one chosen expert's weight multiplies its input.

family llama4_text : mistral {
  architectures { lm = "Llama4ForCausalLM", trunk = "Llama4TextModel" }

  key vocab_size = size(202_048)
  key hidden_size = size(5120)
  key intermediate_size = size(8192)
  key intermediate_size_mlp = size(16_384)
  key num_hidden_layers = size(48)
  key num_attention_heads = size(40)
  key head_dim = whole(128, least = 1, null = floor(hidden_size / num_attention_heads))
  key rms_norm_eps = number(1e-5)
  key attention_bias = flag(false)
  key rope_parameters = rope(theta = 500_000, positions = max_position_embeddings)
  let window = none

  # Despite its name, 1 stands for a layer with RoPE.
  key no_rope_layers = each(
    [1, 0],
    default = if(divides(no_rope_layer_interval, index + 1), 0, 1),
    write = if(block.attention == chunked_gqa, 1, 0),
  )
  key no_rope_layer_interval = whole(4, least = 1)
  let has_rope = no_rope_layers == 1
  key layer_types = each(
    ["full_attention", "chunked_attention"],
    default = if(has_rope, "chunked_attention", "full_attention"),
    write = if(attention.chunk == none, "full_attention", "chunked_attention"),
  )
  let is_chunked = layer_types == "chunked_attention"
  refuse layer_types = when(all(is_chunked, not(has_rope)), "has chunks in a layer without RoPE, which is not supported")
  key attention_chunk_size = whole(8192, least = 1, null = none)
  key use_qk_norm = flag(true)
  key attn_temperature_tuning = flag(true, write = attention.growth != 0)
  key attn_scale = number(0.1)
  key floor_scale = whole(8192, least = 1)
  let attention = if(
    has_rope,
    chunked_gqa(
      heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
      chunk = when(is_chunked, attention_chunk_size), qk_norm = use_qk_norm,
      eps = when(use_qk_norm, rms_norm_eps), bias = attention_bias,
    ),
    tempered_gqa(
      heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
      growth = if(attn_temperature_tuning, attn_scale, 0), period = floor_scale, first = 1, rope = false,
      bias = attention_bias,
    ),
  )

  key num_local_experts = size(16)
  key num_experts_per_tok = size(1)
  key interleave_moe_layer_step = whole(1, least = 1)
  key moe_layers = indices(default = divides(interleave_moe_layer_step, index + 1), write = mlp.experts != none)
  key output_router_logits = any
  key router_aux_loss_coef = any
  key router_jitter_noise = any
  notice unbalanced = when(moe_layers, "the experts train without balancing, as in transformers; `balance` in `moe` turns it on")
  let sparse_mlp = moe(
    experts = num_local_experts, top_k = num_experts_per_tok, ffn = intermediate_size, router = sigmoid,
    shared_ffn = intermediate_size, weighs_input = true,
  )

  model {
    block {
      name = if(has_rope, if(moe_layers, sparse, dense), if(moe_layers, sparse_nope, dense_nope))
      mlp = if(moe_layers, sparse_mlp, swiglu(intermediate_size_mlp))
    }
  }

  weights {
    layers.mlp.gate = "feed_forward.gate_proj"
    layers.mlp.up = "feed_forward.up_proj"
    layers.mlp.down = "feed_forward.down_proj"
    layers.mlp.router = "feed_forward.router"
    layers.mlp.experts = none
    layers.mlp.experts.gate.weight = transposed("feed_forward.experts.gate_up_proj")
    layers.mlp.experts.up.weight = transposed("feed_forward.experts.gate_up_proj")
    layers.mlp.experts.down.weight = transposed("feed_forward.experts.down_proj")
    layers.mlp.shared.gate = "feed_forward.shared_expert.gate_proj"
    layers.mlp.shared.up = "feed_forward.shared_expert.up_proj"
    layers.mlp.shared.down = "feed_forward.shared_expert.down_proj"
  }
}
