# A norm over each head of Q and K, and heads whose size does not follow from `hidden_size`.

family qwen3 : qwen2 {
  implied = true
  architectures { lm = "Qwen3ForCausalLM", value = "Qwen3ForTokenClassification", trunk = "Qwen3Model" }

  key head_dim = whole(128, least = 1)
  key attention_bias = flag(false)
  let qk_norm = true
  let qkv_bias = attention_bias
  let output_bias = attention_bias
  notice attention_bias = none
}
