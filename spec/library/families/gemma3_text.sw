# Gemma 2 with a norm on each head of Q and K in place of the cap. Layers with a window have an unscaled RoPE of their own.

family gemma3_text : gemma2 {
  architectures { lm = "Gemma3ForCausalLM", trunk = "Gemma3TextModel" }

  key vocab_size = size(262_208)
  key max_position_embeddings = whole(131_072, least = 1)
  key final_logit_softcapping = number(none)
  notice attn_logit_softcapping = none

  key rope_parameters = rope(theta = 1_000_000, positions = max_position_embeddings)
  key rope_local_base_freq = number(10_000)
  key sliding_window_pattern = whole(6, least = 1)
  let is_global = divides(sliding_window_pattern, index + 1)
  let attention = offset_norm_gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
    eps = rms_norm_eps, bias = attention_bias, theta = when(window != none, rope_local_base_freq), scaled = window == none,
    window = window, scale = scale,
  )
}
