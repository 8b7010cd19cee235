# Llama with a squared ReLU in place of the gate.

family arcee : llama {
  architectures { lm = "ArceeForCausalLM", value = "ArceeForTokenClassification", trunk = "ArceeModel" }

  key hidden_size = size(2560)
  key intermediate_size = size(18_432)
  key rms_norm_eps = number(1e-5)
  key max_position_embeddings = whole(4096, least = 1)
  key hidden_act = choice(["relu2"])
  let dense_mlp = ungated(intermediate_size, activation = relu_squared, bias = mlp_bias)
  lacks init_std = none
}
