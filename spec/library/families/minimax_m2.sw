# Experts in every layer, chosen by a sigmoid and a selection bias. Q and K are normed over all their heads.

family minimax_m2 : mixtral {
  architectures { lm = "MiniMaxM2ForCausalLM", trunk = "MiniMaxM2Model" }

  key vocab_size = size(200_064)
  key hidden_size = size(3072)
  key intermediate_size = size(1536)
  key num_hidden_layers = size(62)
  key num_attention_heads = size(48)
  key head_dim = whole(128, least = 1)
  key rms_norm_eps = number(1e-6)
  key max_position_embeddings = whole(196_608, least = 1)
  let window = none

  key partial_rotary_factor = number(if(rotary_dim == none, 1, rotary_dim / head_dim))
  key rope_parameters = rope(theta = 5_000_000, positions = max_position_embeddings, fraction = partial_rotary_factor)
  key rotary_dim = whole(none, least = 1)
  refuse rotary_dim = when(
    all(rotary_dim != none, rotary_dim != floor(partial_rotary_factor * head_dim)),
    "disagrees with `partial_rotary_factor`; keep one of the two",
  )
  notice rotary_dim = when(
    all(rotary_dim != none, rotary_dim != head_dim),
    "is applied, as the model was trained; transformers ignores it unless `partial_rotary_factor` says the same",
  )

  key use_qk_norm = flag(true)
  refuse use_qk_norm = when(not(use_qk_norm), "is false, and transformers always norms Q and K in this family")
  key qk_norm_type = choice(["per_layer"])
  let attention = wide_norm_gqa(heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim)

  key num_local_experts = size(256, also = num_experts)
  key num_experts_per_tok = size(8)
  key scoring_func = choice(["sigmoid"])
  let balance = none
  refuse output_router_logits = when(
    all(output_router_logits, router_aux_loss_coef > 0),
    "asks for a loss on a softmax of the router's logits, which is not supported; `balance` in `moe` has others",
  )
  let sparse_mlp = moe(
    experts = num_local_experts, top_k = num_experts_per_tok, ffn = intermediate_size, router = sigmoid,
    normalize = true, selection_bias = true,
  )

  weights {
    layers.mlp.router.balance = ["block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"]
  }
}
