# Experts in every layer, with normalised weights.

family mixtral : mistral {
  implied = true
  architectures { lm = "MixtralForCausalLM", value = "MixtralForTokenClassification", trunk = "MixtralModel" }

  key rms_norm_eps = number(1e-5)
  key rope_parameters = rope(theta = 1_000_000, positions = max_position_embeddings)
  key sliding_window = whole(none, least = 1, null = none)
  key num_local_experts = size(8, also = num_experts)
  key num_experts_per_tok = size(2)
  key router_jitter_noise = number(0, least = 0)
  notice router_jitter_noise = when(router_jitter_noise > 0, "is left out of training")

  # transformers pools the layers' counts. Under even routing, a loss for each layer has the same total.
  key output_router_logits = flag(false)
  key router_aux_loss_coef = number(0.001, least = 0)
  key seq_aux = any
  let balance = when(
    all(output_router_logits, router_aux_loss_coef > 0),
    aux(router_aux_loss_coef * num_experts_per_tok / max(sparse_layers, 1), per = batch),
  )
  notice router_aux_loss_coef = when(
    balance != none,
    "becomes a loss for each layer, of the same total under even routing; transformers pools the layers' counts",
  )
  notice unbalanced = when(
    balance == none,
    "the experts train without balancing, as in transformers; `balance` in `moe` turns it on",
  )

  let is_sparse = true
  let sparse_layers = count(is_sparse)
  let sparse_mlp = moe(
    experts = num_local_experts, top_k = num_experts_per_tok, ffn = intermediate_size,
    normalize = true, balance = balance,
  )

  model {
    block { name = sparse, mlp = sparse_mlp }
  }

  # transformers 5 saves the second names, unless it converts them back.
  weights {
    layers.mlp.router = ["block_sparse_moe.gate", "mlp.gate"]
    layers.mlp.experts.gate = ["block_sparse_moe.experts.{expert}.w1", "mlp.experts.{expert}.gate_proj"]
    layers.mlp.experts.up = ["block_sparse_moe.experts.{expert}.w3", "mlp.experts.{expert}.up_proj"]
    layers.mlp.experts.down = ["block_sparse_moe.experts.{expert}.w2", "mlp.experts.{expert}.down_proj"]
  }
}
