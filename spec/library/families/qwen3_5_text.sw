# Qwen3.5 without experts.

family qwen3_5_text : qwen3_5_moe_text {
  architectures { lm = "Qwen3_5ForCausalLM", trunk = "Qwen3_5TextModel" }

  key hidden_size = size(4096)
  key intermediate_size = size(12_288)
  key num_hidden_layers = size(32)
  key num_key_value_heads = whole(4, least = 1)
  let balance = none
  notice unbalanced = none
  lacks experts = none

  model {
    block { mlp = dense_mlp }
  }
}
