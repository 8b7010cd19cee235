# Granite's mixture with a shared expert.

family granitemoeshared : granitemoe {
  architectures { lm = "GraniteMoeSharedForCausalLM", trunk = "GraniteMoeSharedModel" }

  key shared_intermediate_size = whole(0, write = if(mlp.shared_ffn == none, 0, mlp.shared_ffn))
  let sparse_mlp = moe(
    experts = num_local_experts, top_k = num_experts_per_tok, ffn = intermediate_size, normalize = true,
    shared_ffn = when(shared_intermediate_size > 0, shared_intermediate_size), balance = balance,
  )

  weights {
    layers.mlp.shared.gate = "shared_mlp.input_linear"
    layers.mlp.shared.up = "shared_mlp.input_linear"
    layers.mlp.shared.down = "shared_mlp.output_linear"
  }
}
