# GLM-4.7-Flash: DeepSeek-V3 with experts in any layers.

family glm4_moe_lite : deepseek_v3 {
  architectures { lm = "Glm4MoeLiteForCausalLM", trunk = "Glm4MoeLiteModel" }

  key vocab_size = size(154_880)
  key hidden_size = size(2048)
  key intermediate_size = size(10_240)
  key num_hidden_layers = size(47)
  key num_attention_heads = size(20)
  key num_key_value_heads = whole(20, least = 1, write = num_attention_heads)
  key rms_norm_eps = number(1e-5)
  key max_position_embeddings = whole(202_752, least = 1)
  key q_lora_rank = whole(768, least = 1, null = none)
  key qk_nope_head_dim = size(192)
  key v_head_dim = size(256)

  key n_routed_experts = size(64, also = num_local_experts)
  key num_experts_per_tok = size(4)
  key moe_intermediate_size = size(1536)
  key n_group = whole(1, least = 1, write = if(mlp.groups == none, 1, mlp.groups))
  key topk_group = whole(1, least = 1, write = if(mlp.groups == none, 1, mlp.top_groups))
  key routed_scaling_factor = number(1.8)
  key mlp_layer_types = each(
    ["dense", "sparse"],
    default = if(index == 0, "dense", "sparse"),
    write = if(mlp.experts == none, "dense", "sparse"),
  )
  let is_sparse = mlp_layer_types == "sparse"
  lacks experts = when(count(is_sparse) == 0, "the model has no experts")
}
