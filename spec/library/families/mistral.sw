# One sliding window in every layer, and no biases.

family mistral : llama {
  implied = true
  architectures { lm = "MistralForCausalLM", value = "MistralForTokenClassification", trunk = "MistralModel" }

  key intermediate_size = size(14_336)
  key num_key_value_heads = whole(8, least = 1, null = num_attention_heads)
  key max_position_embeddings = whole(131_072, least = 1)
  key sliding_window = whole(4096, least = 1, null = none)
  let window = sliding_window
  let attention_bias = false
  let mlp_bias = false
  lacks heads = none
  lacks init_std = none
}
