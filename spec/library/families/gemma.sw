# Norms that multiply by 1 + their weight, a scaled embedding, and GeGLU.

family gemma : llama {
  architectures { lm = "GemmaForCausalLM", value = "GemmaForTokenClassification", trunk = "GemmaModel" }

  key vocab_size = size(256_000)
  key hidden_size = size(3072)
  key intermediate_size = size(24_576)
  key num_hidden_layers = size(28)
  key num_attention_heads = size(16)
  key num_key_value_heads = whole(16, least = 1)
  key head_dim = whole(256, least = 1)
  key max_position_embeddings = whole(8192, least = 1)
  key tie_word_embeddings = flag(true)
  lacks heads = none
  lacks init_std = none

  key hidden_act = choice(["gelu_pytorch_tanh", "gelu"], write = if(mlp.tanh, "gelu_pytorch_tanh", "gelu"))
  notice hidden_act = when(
    hidden_act == "gelu",
    "is the exact GELU, as in transformers; for the approximation that Gemma was trained with, write `tanh = true` in `geglu`",
  )
  let dense_mlp = geglu(intermediate_size, tanh = hidden_act != "gelu")

  model {
    embedding = scaled_embedding(by = hidden_size ^ 0.5)
    norm = offset_rms(eps = rms_norm_eps)
  }
}
