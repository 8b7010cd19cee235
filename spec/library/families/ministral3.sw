# Mistral whose queries grow with their position.

family ministral3 : mistral {
  architectures { lm = "Ministral3ForCausalLM", value = "Ministral3ForTokenClassification", trunk = "Ministral3Model" }

  key vocab_size = size(131_072)
  key num_hidden_layers = size(34)
  key head_dim = whole(128, least = 1)
  key rms_norm_eps = number(1e-5)
  key max_position_embeddings = whole(262_144, least = 1)
  key sliding_window = whole(none, least = 1, null = none)
  key rope_parameters = rope(theta = 1_000_000, positions = max_position_embeddings, needs_scaling = true)
  key llama_4_scaling_beta = number(in_rope = true)
  key original_max_position_embeddings = whole(least = 1, in_rope = true)
  let attention = tempered_gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
    growth = llama_4_scaling_beta, period = original_max_position_embeddings, window = window,
  )
}
