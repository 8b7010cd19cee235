# Llama with no RoPE in some layers, and a sliding window in any.

family smollm3 : qwen2 {
  architectures { lm = "SmolLM3ForCausalLM", value = "SmolLM3ForTokenClassification", trunk = "SmolLM3Model" }

  key vocab_size = size(128_256)
  key hidden_size = size(2048)
  key intermediate_size = size(11_008)
  key num_hidden_layers = size(36)
  key num_attention_heads = size(16)
  key num_key_value_heads = whole(4, least = 1, null = num_attention_heads)
  key rope_parameters = rope(theta = 2_000_000, positions = max_position_embeddings)
  key tie_word_embeddings = flag(true)
  key mlp_bias = flag(false)
  key attention_bias = flag(false)
  let qkv_bias = attention_bias
  let output_bias = attention_bias
  notice attention_bias = none

  # Despite its name, 1 stands for a layer with RoPE.
  key no_rope_layers = each(
    [1, 0],
    default = if(divides(no_rope_layer_interval, index + 1), 0, 1),
    write = if(block.attention == nope_gqa, 0, 1),
  )
  key no_rope_layer_interval = whole(4, least = 1)
  let has_rope = no_rope_layers == 1
  # Left out of an export, it would become transformers' default, which lies outside a small vocabulary.
  key pad_token_id = number(none, null = none, write = none)
  key sliding_window = whole(none, least = 1, null = none)
  let slides = not(has_rope)
  let nope_attention = nope_gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
    qk_norm = qk_norm, qkv_bias = qkv_bias, output_bias = output_bias, window = window,
  )

  model {
    block {
      name = if(has_rope, if(window == none, dense, sliding), nope)
      attention = if(has_rope, attention, nope_attention)
    }
  }
}
