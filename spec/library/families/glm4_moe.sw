# Dense layers and then experts, chosen within groups by a sigmoid and a selection bias; shared experts; an MTP head.

family glm4_moe : llama {
  implied = true
  architectures { lm = "Glm4MoeForCausalLM", trunk = "Glm4MoeModel" }

  key vocab_size = size(151_552)
  key intermediate_size = size(10_944)
  key num_hidden_layers = size(46)
  key num_attention_heads = size(96)
  key num_key_value_heads = whole(8, least = 1, null = num_attention_heads)
  key rms_norm_eps = number(1e-5)
  key max_position_embeddings = whole(131_072, least = 1)
  key rope_parameters = rope(theta = 10_000, positions = max_position_embeddings, fraction = 0.5)
  key use_qk_norm = flag(false)
  let qk_norm = use_qk_norm
  let output_bias = false
  let mlp_bias = false
  lacks heads = none
  lacks init_std = none

  key first_k_dense_replace = whole(1, write = leading(mlp.experts == none))
  key moe_layer_freq = choice([1])
  key n_routed_experts = size(128, also = num_local_experts)
  key num_experts_per_tok = size(8)
  key moe_intermediate_size = size(1408)
  key n_shared_experts = whole(1, write = shared_experts)
  key n_group = whole(1, least = 1, write = if(mlp.groups == none, 1, mlp.groups))
  key topk_group = whole(1, least = 1, write = if(mlp.groups == none, 1, mlp.top_groups))
  key norm_topk_prob = flag(true, null = false)
  key routed_scaling_factor = number(1)
  key scoring_func = choice(["sigmoid"])
  key topk_method = choice(["noaux_tc"])
  key aux_loss_alpha = any
  key seq_aux = any
  key output_router_logits = any
  notice unbalanced = "the experts train without balancing, as in transformers; `balance` in `moe` turns it on"
  lacks experts = when(first_k_dense_replace >= num_hidden_layers, "the model has no experts")
  lacks group = when(n_routed_experts < 2, "transformers scores a group by its best two experts")

  let shared_experts = if(mlp.shared_ffn == none, 0, floor(mlp.shared_ffn / moe_intermediate_size))
  let shared_ffn = when(n_shared_experts > 0, n_shared_experts * moe_intermediate_size)
  let has_groups = topk_group != n_group
  let is_sparse = index >= first_k_dense_replace
  let sparse_mlp = moe(
    experts = n_routed_experts, top_k = num_experts_per_tok, ffn = moe_intermediate_size, router = sigmoid,
    groups = when(has_groups, n_group), top_groups = when(has_groups, topk_group),
    group_score = when(has_groups, top_two), normalize = norm_topk_prob, scale = routed_scaling_factor,
    shared_ffn = shared_ffn, selection_bias = true,
  )

  key num_nextn_predict_layers = whole(0, also = num_mtp_layers)

  model {
    block { name = if(is_sparse, sparse, dense), mlp = if(is_sparse, sparse_mlp, dense_mlp) }
    head mtp { depth = num_nextn_predict_layers }
  }
}
