# LayerNorm, learned positions and biases everywhere. Its files hold matrices as [in, out], with Q, K and V joined.

family gpt2 {
  implied = true
  architectures { lm = "GPT2LMHeadModel", value = "GPT2ForTokenClassification", trunk = "GPT2Model" }

  key vocab_size = size(50_257)
  key n_embd = size(768, also = hidden_size)
  key n_layer = size(12, also = num_hidden_layers)
  key n_head = size(12, also = num_attention_heads)
  key n_positions = size(1024, also = max_position_embeddings)
  key n_inner = size(4 * n_embd)
  key activation_function = choice(
    ["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate", "gelu", "gelu_python"],
    write = if(mlp.tanh, "gelu_new", "gelu"),
  )
  key scale_attn_weights = flag(true, write = attention.scale != 1)
  key layer_norm_epsilon = number(1e-5)
  key embd_pdrop = number(0.1)
  key attn_pdrop = number(0.1)
  key resid_pdrop = number(0.1)
  key initializer_range = number(0.02)
  key tie_word_embeddings = flag(true)
  key pad_token_id = any
  refuse n_head = when(not(divides(n_head, n_embd)), "does not divide `n_embd`")

  let is_exact = any(activation_function == "gelu", activation_function == "gelu_python")

  model {
    vocab = vocab_size
    hidden = n_embd
    layers = n_layer
    init_std = initializer_range
    positions = learned(n_positions)
    norm = layer(eps = layer_norm_epsilon)
    dropout { embedding = embd_pdrop, attention = attn_pdrop, residual = resid_pdrop }
    block {
      name = dense
      attention = mha(heads = n_head, qkv_bias = true, output_bias = true, scale = when(not(scale_attn_weights), 1))
      mlp = gelu(n_inner, bias = true, tanh = not(is_exact))
    }
    head lm { tied = tie_word_embeddings }
  }

  weights {
    trunk = "transformer."
    ignore = [".attn.bias", ".attn.masked_bias"]
    embedding = "transformer.wte"
    positions = "transformer.wpe"
    norm = "transformer.ln_f"
    lm = "lm_head"
    value = "classifier"

    layers = "transformer.h.{layer}"
    layers.attention_norm = "ln_1"
    layers.attention.q = transposed("attn.c_attn")
    layers.attention.k = transposed("attn.c_attn")
    layers.attention.v = transposed("attn.c_attn")
    layers.attention.o = transposed("attn.c_proj")
    layers.mlp_norm = "ln_2"
    layers.mlp.up = transposed("mlp.c_fc")
    layers.mlp.down = transposed("mlp.c_proj")
  }
}
