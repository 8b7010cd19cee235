# Norms after attention and the MLP, and over all the heads of Q and of K.

family olmo2 : llama {
  architectures { lm = "Olmo2ForCausalLM", trunk = "Olmo2Model" }

  key vocab_size = size(50_304)
  key rms_norm_eps = number(1e-5)
  let mlp_bias = false
  lacks heads = none
  lacks init_std = none

  let attention = wide_norm_gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim, bias = attention_bias,
  )

  model {
    block { wiring = post_norm }
  }

  weights {
    layers.attention_out_norm = "post_attention_layernorm"
    layers.mlp_out_norm = "post_feedforward_layernorm"
  }
}
