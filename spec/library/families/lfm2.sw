# Short convolutions between layers of attention.

family lfm2 : mistral {
  architectures { lm = "Lfm2ForCausalLM", trunk = "Lfm2Model" }

  key vocab_size = size(65_536)
  key hidden_size = size(2560)
  key max_position_embeddings = whole(128_000, least = 1)
  key rope_parameters = rope(theta = 1_000_000, positions = max_position_embeddings)
  key tie_word_embeddings = flag(true, also = tie_embedding)
  key norm_eps = number(1e-5)
  let rms_norm_eps = norm_eps
  let hidden_act = none
  let window = none
  let qk_norm = true

  key full_attn_idxs = indices(default = true)
  key layer_types = each(
    ["full_attention", "conv"],
    default = if(full_attn_idxs, "full_attention", "conv"),
    write = if(attention.taps == none, "full_attention", "conv"),
  )
  refuse layer_types = none
  key conv_L_cache = size(3)
  key conv_bias = flag(false)
  let is_conv = layer_types == "conv"

  key intermediate_size = size(12_288, write = mlp.ffn)
  key block_ff_dim = size(intermediate_size, write = mlp.ffn)
  key block_auto_adjust_ff_dim = flag(true, write = false)
  key block_ffn_dim_multiplier = number(1, null = none, write = 1)
  key block_multiple_of = size(256)
  let two_thirds = floor(2 * block_ff_dim / 3)
  let multiples = floor((floor(block_ffn_dim_multiplier * two_thirds) + block_multiple_of - 1) / block_multiple_of)
  let adjusted = if(block_ffn_dim_multiplier == none, two_thirds, multiples * block_multiple_of)
  let dense_mlp = swiglu(if(block_auto_adjust_ff_dim, adjusted, block_ff_dim))

  model {
    block {
      name = if(is_conv, conv, full)
      attention = if(is_conv, short_conv(taps = conv_L_cache, bias = conv_bias), attention)
    }
  }

  weights {
    norm = "model.embedding_norm"
    layers.attention_norm = "operator_norm"
    layers.attention.o = "self_attn.out_proj"
    layers.attention.q_norm = "self_attn.q_layernorm"
    layers.attention.k_norm = "self_attn.k_layernorm"
    layers.attention.value_gate = "conv.in_proj"
    layers.attention.result_gate = "conv.in_proj"
    layers.attention.values = "conv.in_proj"
    layers.attention.value_filter = "conv.conv"
    layers.attention.result = "conv.out_proj"
    layers.mlp_norm = "ffn_norm"
    layers.mlp.gate = "feed_forward.w1"
    layers.mlp.up = "feed_forward.w3"
    layers.mlp.down = "feed_forward.w2"
  }
}
