# Llama whose RoPE pairs neighbours.

family ernie4_5 : mistral {
  architectures { lm = "Ernie4_5ForCausalLM", trunk = "Ernie4_5Model" }

  key vocab_size = size(103_424)
  key hidden_size = size(1024)
  key intermediate_size = size(3072)
  key num_hidden_layers = size(18)
  key num_attention_heads = size(16)
  key num_key_value_heads = whole(2, least = 1, null = num_attention_heads)
  key head_dim = whole(128, least = 1, null = floor(hidden_size / num_attention_heads))
  key rms_norm_eps = number(1e-5)
  key rope_parameters = rope(theta = 500_000, positions = max_position_embeddings)
  key tie_word_embeddings = flag(true)
  key use_bias = flag(false)
  let mlp_bias = use_bias
  let window = none
  let attention = gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
    qkv_bias = use_bias, output_bias = use_bias, interleaved = true,
  )
}
