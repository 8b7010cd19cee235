# Llama with factors on the embedding, on attention's scores, on each part's result and on the logits.

family granite : llama {
  architectures { lm = "GraniteForCausalLM", trunk = "GraniteModel" }

  key embedding_multiplier = number(1)
  key attention_multiplier = number(1, write = if(attention.scale == none, 1 / head_dim ^ 0.5, attention.scale))
  key residual_multiplier = number(1)
  key logits_scaling = number(1)
  refuse logits_scaling = when(logits_scaling == 0, "is 0, and the logits are divided by it")
  lacks heads = none
  lacks init_std = none

  model {
    embedding = scaled_embedding(by = embedding_multiplier)
    block { wiring = scaled_pre_norm, branch_scale = residual_multiplier, attention.scale = attention_multiplier }
    head lm { logits = when(logits_scaling != 1, divided(by = logits_scaling)) }
  }
}
