# GLM-4-9B. RoPE pairs neighbours in half of each head, and the files join the gate with the up projection.

family glm : mistral {
  architectures { lm = "GlmForCausalLM", value = "GlmForTokenClassification", trunk = "GlmModel" }

  key vocab_size = size(151_552)
  key intermediate_size = size(13_696)
  key num_hidden_layers = size(40)
  key num_key_value_heads = whole(2, least = 1)
  key head_dim = whole(128, least = 1)
  key rms_norm_eps = number(1.5625e-7)
  key attention_bias = flag(true)
  key rope_parameters = rope(theta = 10_000, positions = max_position_embeddings, fraction = 0.5)
  # Left out of an export, it would become transformers' default, which lies outside a small vocabulary.
  key pad_token_id = number(none, null = none, write = none)
  let window = none
  let attention = gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
    qkv_bias = attention_bias, interleaved = true,
  )

  weights {
    layers.mlp.gate = "mlp.gate_up_proj"
    layers.mlp.up = "mlp.gate_up_proj"
  }
}
