# LayerNorm, GELU and biases, with RoPE and one sliding window in every layer.

family starcoder2 : mistral {
  architectures { lm = "Starcoder2ForCausalLM", value = "Starcoder2ForTokenClassification", trunk = "Starcoder2Model" }

  key vocab_size = size(49_152)
  key hidden_size = size(3072)
  key intermediate_size = size(12_288)
  key num_hidden_layers = size(30)
  key num_attention_heads = size(24)
  key num_key_value_heads = whole(2, least = 1)
  key max_position_embeddings = whole(4096, least = 1)
  key sliding_window = whole(none, least = 1, null = none)
  key initializer_range = number(0.018042)
  key tie_word_embeddings = flag(true)
  key norm_epsilon = number(1e-5)
  key norm_type = choice(["layer_norm"])
  key embedding_dropout = number(0)
  key residual_dropout = number(0)

  key use_bias = flag(true)
  let attention_bias = use_bias
  key hidden_act = choice(
    ["gelu_pytorch_tanh", "gelu_new", "gelu"],
    write = if(mlp.tanh, "gelu_pytorch_tanh", "gelu"),
  )
  let dense_mlp = gelu(intermediate_size, bias = use_bias, tanh = hidden_act != "gelu")

  model {
    norm = layer(eps = norm_epsilon)
    dropout { embedding = embedding_dropout, residual = residual_dropout }
  }

  weights {
    layers.mlp.up = "mlp.c_fc"
    layers.mlp.down = "mlp.c_proj"
  }
}
