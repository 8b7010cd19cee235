# Norms after attention and the MLP, and on each head of Q and K. Beside windows, the other layers have no RoPE.

family exaone4 : smollm3 {
  architectures { lm = "Exaone4ForCausalLM", value = "Exaone4ForTokenClassification", trunk = "Exaone4Model" }

  key vocab_size = size(102_400)
  key hidden_size = size(4096)
  key intermediate_size = size(16_384)
  key num_hidden_layers = size(32)
  key num_attention_heads = size(32)
  key num_key_value_heads = whole(32, least = 1)
  key rms_norm_eps = number(1e-5)
  key max_position_embeddings = whole(2048, least = 1)
  key rope_parameters = rope(theta = 10_000, positions = max_position_embeddings)
  key tie_word_embeddings = flag(false)
  let attention_bias = false
  let mlp_bias = false
  let qk_norm = true

  key sliding_window = whole(4096, least = 1, null = none)
  let use_sliding_window = true
  let has_rope = any(sliding_window == none, window != none)
  key sliding_window_pattern = any
  key layer_types = each(
    ["full_attention", "sliding_attention"],
    default = when(
      sliding_window_pattern == none,
      if(any(sliding_window == none, divides(4, index + 1)), "full_attention", "sliding_attention"),
    ),
    write = if(attention.window == none, "full_attention", "sliding_attention"),
  )
  refuse sliding_window_pattern = when(layer_types == none, "is not read; list the layers in `layer_types`")

  model {
    block { wiring = post_norm }
  }

  weights {
    layers.attention_out_norm = "post_attention_layernorm"
    layers.mlp_out_norm = "post_feedforward_layernorm"
  }
}
