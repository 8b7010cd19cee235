# Llama with separate choices of bias for Q, K and V and for attention's output, and with dropout.

family seed_oss : mistral {
  architectures { lm = "SeedOssForCausalLM", value = "SeedOssForTokenClassification", trunk = "SeedOssModel" }

  key vocab_size = size(155_136)
  key intermediate_size = size(27_648)
  key num_hidden_layers = size(64)
  key num_attention_heads = size(80)
  key head_dim = whole(128, least = 1, null = floor(hidden_size / num_attention_heads))
  key max_position_embeddings = whole(524_288, least = 1)
  key attention_bias = flag(true)
  key attention_out_bias = flag(false)
  key mlp_bias = flag(false)
  key attention_dropout = number(0.1)
  key residual_dropout = number(0.1)
  let output_bias = attention_out_bias
  let window = none

  model {
    dropout { residual = residual_dropout }
  }
}
