# Each layer is one part: Mamba-2, attention without positions, an MLP or experts. No MLP has a gate.

family nemotron_h : glm4_moe {
  architectures { lm = "NemotronHForCausalLM", trunk = "NemotronHModel" }

  key vocab_size = size(131_072)
  key intermediate_size = size(21_504)
  key num_attention_heads = size(32)
  key head_dim = whole(128, least = 1)
  key max_position_embeddings = whole(4096, least = 1)
  key layer_norm_epsilon = number(1e-5)
  let rms_norm_eps = layer_norm_epsilon
  let hidden_act = none
  key mlp_hidden_act = choice(["relu2"])
  key mlp_bias = flag(false)
  let attention_bias = false
  let use_qk_norm = false
  key rope_theta = any
  key partial_rotary_factor = any

  key num_hidden_layers = size(4, counts = layers_block_type)
  key hybrid_override_pattern = each(
    ["M", "E", "*", "-"],
    default = if(index == 0, "M", if(index == 1, "E", if(index == 2, "*", "-"))),
  )
  let letter = hybrid_override_pattern
  key layers_block_type = each(
    ["linear_attention", "moe", "full_attention", "mlp", "mamba", "attention"],
    default = if(letter == "M", "mamba", if(letter == "E", "moe", if(letter == "*", "attention", "mlp"))),
    write = if(
      mlp.ffn != none,
      if(mlp.experts == none, "mlp", "moe"),
      if(attention.state == none, "attention", "mamba"),
    ),
  )
  refuse layer_types = none
  let is_mamba = any(layers_block_type == "linear_attention", layers_block_type == "mamba")
  let is_sparse = layers_block_type == "moe"
  let is_mlp = any(is_sparse, layers_block_type == "mlp")

  key mamba_num_heads = size(128)
  key mamba_head_dim = size(64)
  key n_groups = size(8, also = mamba_n_groups)
  key ssm_state_size = size(128)
  key conv_kernel = size(4, also = mamba_d_conv)
  key use_conv_bias = flag(true, also = mamba_conv_bias)
  key use_bias = flag(false)
  key time_step_min = number(0.001, least = 0, also = mamba_dt_min)
  notice time_step_min = when(
    time_step_min > 0,
    "is the least step, as in transformers; the model's own code has no such floor, and nor has `least_step = 0`",
  )
  key mamba_hidden_act = choice(["silu", "swish"])
  let mamba_mixer = mamba2(
    heads = mamba_num_heads, head_dim = mamba_head_dim, groups = n_groups, state = ssm_state_size, taps = conv_kernel,
    filter_bias = use_conv_bias, bias = use_bias, least_step = time_step_min, eps = layer_norm_epsilon,
  )

  key n_routed_experts = size(8, also = num_local_experts)
  key num_experts_per_tok = size(2)
  key moe_intermediate_size = size(7688)
  key moe_shared_expert_intermediate_size = size(7688)
  key n_shared_experts = any
  key moe_latent_size = whole(none, least = 1)
  refuse mlp_bias = when(all(mlp_bias, is_sparse), "gives the shared expert a bias and the routed ones none, which is not supported")
  notice unbalanced = when(is_sparse, "the experts train without balancing, as in transformers; `balance` in `moe` turns it on")
  lacks experts = none
  let sparse_mlp = moe(
    experts = n_routed_experts, top_k = num_experts_per_tok, ffn = moe_intermediate_size,
    activation = relu_squared, gated = false, router = sigmoid,
    groups = when(has_groups, n_group), top_groups = when(has_groups, topk_group), group_score = when(has_groups, top_two),
    normalize = norm_topk_prob, scale = routed_scaling_factor,
    shared_ffn = moe_shared_expert_intermediate_size, selection_bias = true, latent = moe_latent_size,
  )
  let dense_mlp = ungated(intermediate_size, activation = relu_squared, bias = mlp_bias)
  key num_nextn_predict_layers = any

  model {
    positions = none
    block {
      name = if(is_mlp, if(is_sparse, sparse, dense), if(is_mamba, mamba, full))
      wiring = if(is_mlp, mlp_only, attention_only)
      attention = when(not(is_mlp), if(is_mamba, mamba_mixer, attention))
      mlp = when(is_mlp, if(is_sparse, sparse_mlp, dense_mlp))
    }
    head mtp { depth = 0 }
  }

  weights {
    trunk = ["model.", "backbone."]
    others = ["mtp."]
    not_in_peft = ["mixer.out_proj"]
    embedding = "model.embeddings"
    norm = "model.norm_f"
    layers.attention_norm = "norm"
    layers.mlp_norm = "norm"
    layers.attention.q = "mixer.q_proj"
    layers.attention.k = "mixer.k_proj"
    layers.attention.v = "mixer.v_proj"
    layers.attention.o = "mixer.o_proj"
    layers.attention.result_gate = "mixer.in_proj"
    layers.attention.values = "mixer.in_proj"
    layers.attention.keys = "mixer.in_proj"
    layers.attention.queries = "mixer.in_proj"
    layers.attention.step = "mixer.in_proj"
    layers.attention.value_filter = "mixer.conv1d"
    layers.attention.key_filter = "mixer.conv1d"
    layers.attention.query_filter = "mixer.conv1d"
    layers.attention.step_bias = "mixer.dt_bias"
    layers.attention.log_rate = "mixer.A_log"
    layers.attention.skip = "mixer.D"
    layers.attention.result_norm = "mixer.norm"
    layers.attention.result = "mixer.out_proj"
    layers.mlp.up = "mixer.up_proj"
    layers.mlp.down = "mixer.down_proj"
    layers.mlp.router = "mixer.gate"
    layers.mlp.router.balance = "mixer.gate.e_score_correction_bias"
    layers.mlp.experts = "mixer.experts"
    layers.mlp.experts.up = "mixer.experts.{expert}.up_proj"
    layers.mlp.experts.down = "mixer.experts.{expert}.down_proj"
    layers.mlp.narrow = "mixer.fc1_latent_proj"
    layers.mlp.widen = "mixer.fc2_latent_proj"
    layers.mlp.shared.up = "mixer.shared_experts.up_proj"
    layers.mlp.shared.down = "mixer.shared_experts.down_proj"
  }
}
