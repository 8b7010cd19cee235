# OLMo 2 with a window in three layers of four. Their RoPE is not scaled, and transformers fixes its base.

family olmo3 : olmo2 {
  architectures { lm = "Olmo3ForCausalLM", trunk = "Olmo3Model" }

  key rope_parameters = rope(theta = 500_000, positions = max_position_embeddings)
  key rope_local_base_freq = choice([500_000])
  key sliding_window = whole(4096, least = 1, null = none)
  key layer_types = each(
    ["full_attention", "sliding_attention"],
    default = if(divides(4, index + 1), "full_attention", "sliding_attention"),
    write = if(attention.window == none, "full_attention", "sliding_attention"),
  )
  let window = when(layer_types == "sliding_attention", sliding_window)
  lacks window = when(sliding_window == none, "transformers needs a window in this family")
  let attention = wide_norm_gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim, bias = attention_bias,
    theta = when(window != none, 500_000), scaled = window == none, window = window,
  )

  model {
    block { name = if(window == none, dense, sliding) }
  }
}
