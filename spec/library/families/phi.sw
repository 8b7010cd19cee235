# Phi-1 and Phi-2: attention and the MLP side by side, LayerNorm, biases everywhere, and RoPE on part of a head.

family phi : llama {
  architectures { lm = "PhiForCausalLM", value = "PhiForTokenClassification", trunk = "PhiModel" }

  key vocab_size = size(51_200)
  key hidden_size = size(2048)
  key intermediate_size = size(8192)
  key num_hidden_layers = size(24)
  key rope_parameters = rope(theta = 10_000, positions = max_position_embeddings, fraction = 0.5)
  key layer_norm_eps = number(1e-5)
  key embd_pdrop = number(0)
  key resid_pdrop = number(0)
  let attention_bias = true
  lacks heads = none
  lacks init_std = none

  key hidden_act = choice(["gelu_new", "gelu_pytorch_tanh", "gelu"], write = if(mlp.tanh, "gelu_new", "gelu"))
  let dense_mlp = gelu(intermediate_size, bias = true, tanh = hidden_act != "gelu")

  model {
    norm = layer(eps = layer_norm_eps)
    dropout { embedding = embd_pdrop, residual = resid_pdrop }
    block { wiring = side_by_side }
    head lm { bias = true }
  }

  weights {
    norm = "model.final_layernorm"
    layers.attention.o = "self_attn.dense"
    layers.mlp.up = "mlp.fc1"
    layers.mlp.down = "mlp.fc2"
  }
}
