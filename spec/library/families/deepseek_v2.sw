# A softmax router, whose groups are scored by their best expert. It has no MTP head.

family deepseek_v2 : deepseek_v3 {
  implied = true
  architectures { lm = "DeepseekV2ForCausalLM", trunk = "DeepseekV2Model" }

  key vocab_size = size(102_400)
  key hidden_size = size(4096)
  key intermediate_size = size(11_008)
  key num_hidden_layers = size(32)
  key num_attention_heads = size(32)
  key num_key_value_heads = size(num_attention_heads, write = num_attention_heads)
  key max_position_embeddings = whole(2048, least = 1)
  let rope_interleave = true
  let num_nextn_predict_layers = 0
  lacks heads = when(
    not(divides(num_attention_heads, hidden_size)),
    "transformers needs the number of heads to divide `hidden`",
  )

  key first_k_dense_replace = whole(0, write = leading(mlp.experts == none))
  key n_routed_experts = size(64, also = num_experts)
  key num_experts_per_tok = size
  key moe_intermediate_size = size(1407)
  key n_shared_experts = whole(2, write = shared_experts)
  key n_group = whole(1, least = 1, write = if(mlp.groups == none, 1, mlp.groups))
  key topk_group = whole(1, least = 1, write = if(mlp.groups == none, 1, mlp.top_groups))
  key routed_scaling_factor = number(1)
  key scoring_func = choice(["softmax"])
  key topk_method = choice(
    ["greedy", "group_limited_greedy"],
    write = if(mlp.groups == none, "greedy", "group_limited_greedy"),
  )
  key norm_topk_prob = flag(false, write = false)
  refuse norm_topk_prob = when(
    norm_topk_prob,
    "is true, which transformers ignores in this family; remove the key, and if it is meant, write `normalize = true` in the spec",
  )
  lacks group = none

  let has_groups = all(topk_method != "greedy", topk_group != n_group)
  let sparse_mlp = moe(
    experts = n_routed_experts, top_k = num_experts_per_tok, ffn = moe_intermediate_size,
    groups = when(has_groups, n_group), top_groups = when(has_groups, topk_group),
    scale = routed_scaling_factor, shared_ffn = shared_ffn,
  )
}
