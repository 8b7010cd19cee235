# Gemma with norms around each part and on each head of Q and K. Layers with a window have an unscaled RoPE of their own.

family gemma3_text : gemma {
  architectures { lm = "Gemma3ForCausalLM", trunk = "Gemma3TextModel" }

  key vocab_size = size(262_208)
  key hidden_size = size(2304)
  key intermediate_size = size(9216)
  key num_hidden_layers = size(26)
  key num_attention_heads = size(8)
  key num_key_value_heads = whole(4, least = 1)
  key max_position_embeddings = whole(131_072, least = 1)
  key hidden_activation = choice(["gelu_pytorch_tanh", "gelu"], write = if(mlp.tanh, "gelu_pytorch_tanh", "gelu"))
  let hidden_act = hidden_activation
  notice hidden_act = none
  key final_logit_softcapping = number(none)
  key query_pre_attn_scalar = whole(
    256, least = 1,
    write = if(attention.scale == none, head_dim, floor(1 / attention.scale ^ 2 + 0.5)),
  )
  lacks heads = when(
    not(divides(num_attention_heads, hidden_size)),
    "transformers needs the number of heads to divide `hidden`",
  )

  key rope_parameters = rope(theta = 1_000_000, positions = max_position_embeddings)
  key rope_local_base_freq = number(10_000)

  key sliding_window = whole(4096, least = 1, null = none)
  key sliding_window_pattern = whole(6, least = 1)
  key layer_types = each(
    ["full_attention", "sliding_attention"],
    default = if(divides(sliding_window_pattern, index + 1), "full_attention", "sliding_attention"),
    write = if(attention.window == none, "full_attention", "sliding_attention"),
  )
  let window = when(layer_types == "sliding_attention", sliding_window)
  lacks window = when(sliding_window == none, "transformers needs a window in this family")
  let attention = offset_norm_gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
    eps = rms_norm_eps, bias = attention_bias, theta = when(window != none, rope_local_base_freq), scaled = window == none,
    window = window, scale = when(query_pre_attn_scalar != head_dim, 1 / query_pre_attn_scalar ^ 0.5),
  )

  model {
    block { name = if(window == none, dense, sliding), wiring = sandwich_norm }
    head lm { logits = when(final_logit_softcapping != none, soft_cap(cap = final_logit_softcapping)) }
  }

  weights {
    layers.attention_out_norm = "post_attention_layernorm"
    layers.mlp_norm = "pre_feedforward_layernorm"
    layers.mlp_out_norm = "post_feedforward_layernorm"
  }
}
