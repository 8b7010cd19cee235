# GLM-4-0414: GLM with a norm after each part too.

family glm4 : glm {
  architectures { lm = "Glm4ForCausalLM", value = "Glm4ForTokenClassification", trunk = "Glm4Model" }

  model {
    block { wiring = sandwich_norm }
  }

  weights {
    layers.attention_out_norm = "post_self_attn_layernorm"
    layers.mlp_out_norm = "post_mlp_layernorm"
  }
}
