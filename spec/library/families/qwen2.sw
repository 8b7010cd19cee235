# Biases on Q, K and V, and a sliding window in any layers.

family qwen2 : mistral {
  implied = true
  architectures { lm = "Qwen2ForCausalLM", value = "Qwen2ForTokenClassification", trunk = "Qwen2Model" }

  key vocab_size = size(151_936)
  key intermediate_size = size(22_016)
  key num_key_value_heads = whole(32, least = 1, null = num_attention_heads)
  key max_position_embeddings = whole(32_768, least = 1)

  key attention_bias = flag(true)
  let qkv_bias = true
  let output_bias = false
  notice attention_bias = when(
    not(attention_bias),
    "is false, but Q, K and V always have a bias in this family, as in transformers",
  )

  key use_sliding_window = flag(false, write = attention.window != none)
  key max_window_layers = whole(28, write = leading(attention.window == none))
  let slides = index >= max_window_layers
  key layer_types = each(
    ["full_attention", "sliding_attention"],
    default = if(all(use_sliding_window, sliding_window != none, slides), "sliding_attention", "full_attention"),
    write = if(attention.window == none, "full_attention", "sliding_attention"),
  )
  let window = when(all(use_sliding_window, layer_types == "sliding_attention"), sliding_window)

  model {
    block { name = if(window == none, dense, sliding) }
  }
}
