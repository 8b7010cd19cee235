# Granite 4: Mamba-2 or attention, and then an MLP, with or without routed experts beside it.

family granitemoehybrid : granitemoeshared {
  architectures { lm = "GraniteMoeHybridForCausalLM", trunk = "GraniteMoeHybridModel" }

  key layer_types = each(
    ["full_attention", "linear_attention", "attention", "mamba"],
    default = "mamba",
    write = if(attention.state == none, "attention", "mamba"),
  )
  refuse layer_types = none
  let is_mamba = any(layer_types == "linear_attention", layer_types == "mamba")

  key mamba_n_heads = size(128, write = first(when(attention.state != none, attention.heads)))
  key mamba_d_head = size(
    floor(mamba_expand * hidden_size / mamba_n_heads),
    write = first(when(attention.state != none, attention.head_dim)),
  )
  key mamba_expand = size(2, write = floor(mamba_n_heads * mamba_d_head / hidden_size))
  refuse mamba_expand = when(
    all(is_mamba, mamba_expand * hidden_size != mamba_n_heads * mamba_d_head),
    "times `hidden_size` is not the width of all Mamba heads",
  )
  key mamba_n_groups = size(1)
  key mamba_d_state = size(256)
  key mamba_d_conv = size(4)
  key mamba_conv_bias = flag(true)
  key mamba_proj_bias = flag(false)
  key mamba_chunk_size = any
  key time_step_limit = lower_limit(0)
  key position_embedding_type = choice(["nope", "rope"], write = if(count(block.attention == gqa) > 0, "rope", "nope"))
  let attention = if(
    is_mamba,
    mamba2(
      heads = mamba_n_heads, head_dim = mamba_d_head, groups = mamba_n_groups, state = mamba_d_state, taps = mamba_d_conv,
      filter_bias = mamba_conv_bias, bias = mamba_proj_bias, least_step = time_step_limit,
      eps = rms_norm_eps,
    ),
    if(
      position_embedding_type == "rope",
      rope_attention,
      nope_gqa(
        heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
        qkv_bias = attention_bias, output_bias = attention_bias, scale = attention_multiplier,
      ),
    ),
  )

  key num_local_experts = whole(8, write = if(mlp.experts == none, 0, mlp.experts))
  key num_experts_per_tok = whole(2)
  key shared_intermediate_size = size(1024, write = if(mlp.experts == none, mlp.ffn, mlp.shared_ffn))
  let is_sparse = num_local_experts > 0
  notice unbalanced = when(
    all(is_sparse, balance == none),
    "the experts train without balancing, as in transformers; `balance` in `moe` turns it on",
  )

  model {
    block { name = if(is_mamba, mamba, full), mlp = if(is_sparse, sparse_mlp, swiglu(shared_intermediate_size)) }
  }

  weights {
    layers.attention.result_gate = "mamba.in_proj"
    layers.attention.values = "mamba.in_proj"
    layers.attention.keys = "mamba.in_proj"
    layers.attention.queries = "mamba.in_proj"
    layers.attention.step = "mamba.in_proj"
    layers.attention.value_filter = "mamba.conv1d"
    layers.attention.key_filter = "mamba.conv1d"
    layers.attention.query_filter = "mamba.conv1d"
    layers.attention.step_bias = "mamba.dt_bias"
    layers.attention.log_rate = "mamba.A_log"
    layers.attention.skip = "mamba.D"
    layers.attention.result_norm = "mamba.norm"
    layers.attention.result = "mamba.out_proj"
    layers.mlp.gate = "shared_mlp.input_linear"
    layers.mlp.up = "shared_mlp.input_linear"
    layers.mlp.down = "shared_mlp.output_linear"
  }
}
