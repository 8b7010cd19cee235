# Gated delta layers between layers of gated attention, norms that multiply by 1 + their weight, and a gated shared expert.

family qwen3_next : qwen2_moe {
  architectures { lm = "Qwen3NextForCausalLM", value = "Qwen3NextForTokenClassification", trunk = "Qwen3NextModel" }

  key num_hidden_layers = size(48)
  key num_key_value_heads = whole(2, least = 1)
  key head_dim = whole(256, least = 1)
  key attention_bias = flag(false)
  key rope_parameters = rope(theta = 10_000, positions = max_position_embeddings, fraction = 0.25)
  let window = none
  lacks heads = none
  lacks init_std = none

  key linear_num_key_heads = size(16)
  key linear_num_value_heads = size(32)
  key linear_key_head_dim = size(128)
  key linear_value_head_dim = size(128)
  key linear_conv_kernel_dim = size(4)
  key full_attention_interval = whole(4, least = 1)
  key layer_types = each(
    ["full_attention", "linear_attention"],
    default = if(divides(full_attention_interval, index + 1), "full_attention", "linear_attention"),
    write = if(attention.key_heads == none, "full_attention", "linear_attention"),
  )
  refuse layer_types = none
  let is_linear = layer_types == "linear_attention"
  let attention = if(
    is_linear,
    gated_delta(
      key_heads = linear_num_key_heads, value_heads = linear_num_value_heads,
      key_dim = linear_key_head_dim, value_dim = linear_value_head_dim,
      taps = linear_conv_kernel_dim, eps = rms_norm_eps,
    ),
    gated_gqa(
      heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
      eps = rms_norm_eps, bias = attention_bias,
    ),
  )

  key num_experts = size(512, also = num_local_experts)
  key num_experts_per_tok = size(10)
  key moe_intermediate_size = size(512)
  key shared_expert_intermediate_size = size(512)
  key norm_topk_prob = flag(true)

  key mtp_num_hidden_layers = whole(0)
  refuse mtp_num_hidden_layers = when(mtp_num_hidden_layers > 1, "is above 1, and the files have names for only one")

  model {
    norm = offset_rms(eps = rms_norm_eps)
    block { name = if(is_linear, delta, full) }
    head mtp { depth = mtp_num_hidden_layers }
  }

  weights {
    others = ["mtp."]
    layers.attention.q = by_head("self_attn.q_proj")
    layers.attention.gate = by_head("self_attn.q_proj")

    layers.attention.queries = by_key_head("linear_attn.in_proj_qkvz")
    layers.attention.keys = by_key_head("linear_attn.in_proj_qkvz")
    layers.attention.values = by_key_head("linear_attn.in_proj_qkvz")
    layers.attention.result_gate = by_key_head("linear_attn.in_proj_qkvz")
    layers.attention.strength = by_key_head("linear_attn.in_proj_ba")
    layers.attention.step = by_key_head("linear_attn.in_proj_ba")
    layers.attention.query_filter = "linear_attn.conv1d"
    layers.attention.key_filter = "linear_attn.conv1d"
    layers.attention.value_filter = "linear_attn.conv1d"
    layers.attention.step_bias = "linear_attn.dt_bias"
    layers.attention.log_rate = "linear_attn.A_log"
    layers.attention.result_norm = "linear_attn.norm"
    layers.attention.result = "linear_attn.out_proj"

    mtp = "mtp.layers.{depth}"
    mtp.embedding_norm = "/mtp.pre_fc_norm_embedding"
    mtp.hidden_norm = "/mtp.pre_fc_norm_hidden"
    mtp.merge = "/mtp.fc"
    mtp.norm = "/mtp.norm"
    mtp.embedding = none
    mtp.lm = none
  }
}
