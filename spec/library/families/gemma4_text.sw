# Gemma 3 with plain norms, a norm on V, wider heads in global layers, and perhaps experts beside each MLP.
# In the small models each layer also has an embedding of its own, and the last ones reuse earlier keys and values.

family gemma4_text : gemma3_text {
  architectures { lm = "Gemma4ForCausalLM", trunk = "Gemma4TextModel" }

  key vocab_size = size(262_144)
  key num_hidden_layers = size(30)
  key sliding_window = whole(512, least = 1)
  key use_bidirectional_attention = choice(["vision"], write = none)
  key rope_parameters = rope(theta = 1_000_000, positions = max_position_embeddings, needs_scaling = true, by_kind = true)
  lacks heads = none

  let is_last = index + 1 == num_hidden_layers
  let is_global = any(divides(6, index + 1), is_last)
  refuse layer_types = when(all(is_last, window != none), "ends with a window, which transformers removes from the last layer")

  key hidden_size_per_layer_input = whole(256, write = if(third.width == none, 0, third.width))
  let has_tables = hidden_size_per_layer_input > 0
  key vocab_size_per_layer_input = whole(262_144, write = vocab_size)
  refuse vocab_size_per_layer_input = when(all(has_tables, vocab_size_per_layer_input != vocab_size), "differs from `vocab_size`")
  key num_kv_shared_layers = whole(0, write = count(attention.reuses))
  let reuses = index >= num_hidden_layers - num_kv_shared_layers
  key intermediate_size = size(9216, write = first(mlp.ffn))
  key use_double_wide_mlp = flag(false, write = count(mlp.ffn != intermediate_size) > 0)
  let dense_mlp = geglu(if(all(reuses, use_double_wide_mlp), 2, 1) * intermediate_size, tanh = hidden_act != "gelu")

  let is_local = attention.window != none
  key head_dim = whole(256, least = 1, write = first(when(is_local, attention.head_dim)))
  key global_head_dim = whole(512, least = 1, write = first(when(not(is_local), attention.head_dim)))
  key attention_k_eq_v = flag(false, write = count(attention.keys_as_values) > 0)
  key num_key_value_heads = whole(
    4, least = 1,
    write = first(when(any(is_local, not(attention_k_eq_v)), attention.kv_heads)),
  )
  key num_global_key_value_heads = whole(none, least = 1, write = first(when(attention.keys_as_values, attention.kv_heads)))
  let keys_as_values = all(attention_k_eq_v, window == none)
  key layer_head_dim = layered(head_dim, default = if(window == none, global_head_dim, head_dim))
  key layer_kv_heads = layered(
    num_key_value_heads,
    default = if(all(keys_as_values, num_global_key_value_heads != none), num_global_key_value_heads, num_key_value_heads),
  )
  let attention = value_norm_gqa(
    heads = num_attention_heads, kv_heads = layer_kv_heads, head_dim = layer_head_dim, keys_as_values = keys_as_values,
    eps = rms_norm_eps, bias = attention_bias, theta = when(window != none, rope_local_base_freq), scaled = window == none,
    window = window, shares = all(num_kv_shared_layers > 0, not(reuses)), reuses = reuses,
  )

  key enable_moe_block = flag(false, write = sparse.experts != none)
  key num_experts = size
  key top_k_experts = size
  key moe_intermediate_size = size
  let sparse_mlp = normed_moe(
    experts = num_experts, top_k = top_k_experts, ffn = moe_intermediate_size, tanh = hidden_act != "gelu",
  )

  model {
    norm = rms(eps = rms_norm_eps)
    embedding = if(
      has_tables,
      shared_embedding(by = hidden_size ^ 0.5, width = hidden_size_per_layer_input),
      scaled_embedding(by = hidden_size ^ 0.5),
    )
    block {
      wiring = scaled_sandwich
      sparse = when(enable_moe_block, sparse_mlp)
      third = when(has_tables, token_gate(width = hidden_size_per_layer_input, tanh = hidden_act != "gelu", eps = rms_norm_eps))
    }
  }

  weights {
    ignore = [".rotary_emb.inv_freq", ".self_attn.k_proj.weight", ".self_attn.v_proj.weight", ".self_attn.k_norm.weight"]
    embedding.gain = "model.per_layer_projection_norm.weight"
    layers.third.table = by_layer("/model.embed_tokens_per_layer")
    layers.third.source = by_layer("/model.per_layer_model_projection")
    layers.third.gate = "per_layer_input_gate"
    layers.third.up = "per_layer_projection"
    layers.third_out_norm = "post_per_layer_input_norm"
    layers.gain = "layer_scalar"
    layers.dense_out_norm = "post_feedforward_layernorm_1"
    layers.sparse_out_norm = "post_feedforward_layernorm_2"
    layers.sparse.input_norm = "pre_feedforward_layernorm_2"
    layers.sparse.router_norm.weight = "router.scale"
    layers.sparse.router = "router.proj"
    layers.sparse.router.scales = "router.per_expert_scale"
    layers.sparse.experts = "experts"
    layers.sparse.experts.gate.weight = "experts.gate_up_proj"
    layers.sparse.experts.up.weight = "experts.gate_up_proj"
    layers.sparse.experts.down.weight = "experts.down_proj"
  }
}
