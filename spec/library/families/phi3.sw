# Phi-3 and Phi-4. Their files join Q, K and V, and the gate with the up projection. RoPE may turn part of a head.

family phi3 : mistral {
  architectures { lm = "Phi3ForCausalLM", value = "Phi3ForTokenClassification", trunk = "Phi3Model" }

  key vocab_size = size(32_064)
  key hidden_size = size(3072)
  key intermediate_size = size(8192)
  key num_key_value_heads = size(num_attention_heads)
  key rms_norm_eps = number(1e-5)
  key max_position_embeddings = whole(4096, least = 1)
  key rope_parameters = rope(theta = 10_000, positions = max_position_embeddings, fraction = 1)
  # Left out of an export, it would become transformers' default, which lies outside a small vocabulary.
  key pad_token_id = number(none, null = none, write = none)
  key sliding_window = whole(none, least = 1, null = none)
  key resid_pdrop = number(0)
  key embd_pdrop = number(0)
  notice embd_pdrop = when(embd_pdrop > 0, "is left out of training, as in transformers")

  # Such a model is nearer to Qwen, whose names its weights should go by.
  lacks extras = when(any(attention.qk_norm, attention.qkv_bias), "it has neither QK norm nor biases")

  model {
    dropout { residual = resid_pdrop }
  }

  weights {
    layers.attention.q = "self_attn.qkv_proj"
    layers.attention.k = "self_attn.qkv_proj"
    layers.attention.v = "self_attn.qkv_proj"
    layers.mlp.gate = "mlp.gate_up_proj"
    layers.mlp.up = "mlp.gate_up_proj"
  }
}
