# Gemma with norms around each part, a window in every other layer, and soft caps on scores and logits.

family gemma2 : gemma {
  architectures { lm = "Gemma2ForCausalLM", value = "Gemma2ForTokenClassification", trunk = "Gemma2Model" }

  key hidden_size = size(2304)
  key intermediate_size = size(9216)
  key num_hidden_layers = size(26)
  key num_attention_heads = size(8)
  key num_key_value_heads = whole(4, least = 1)
  key hidden_activation = choice(["gelu_pytorch_tanh", "gelu"], write = if(mlp.tanh, "gelu_pytorch_tanh", "gelu"))
  let hidden_act = hidden_activation
  notice hidden_act = none
  key final_logit_softcapping = number(30, null = none)
  key attn_logit_softcapping = number(50, null = none)
  notice attn_logit_softcapping = when(
    attn_logit_softcapping != none,
    "is applied, as the model was trained; transformers leaves it out under SDPA, its default attention",
  )
  key query_pre_attn_scalar = whole(
    256, least = 1,
    write = if(attention.scale == none, head_dim, floor(1 / attention.scale ^ 2 + 0.5)),
  )
  let scale = when(query_pre_attn_scalar != head_dim, 1 / query_pre_attn_scalar ^ 0.5)
  lacks heads = when(
    not(divides(num_attention_heads, hidden_size)),
    "transformers needs the number of heads to divide `hidden`",
  )

  key sliding_window = whole(4096, least = 1, null = none)
  let is_global = divides(2, index + 1)
  key layer_types = each(
    ["full_attention", "sliding_attention"],
    default = if(is_global, "full_attention", "sliding_attention"),
    write = if(attention.window == none, "full_attention", "sliding_attention"),
  )
  let window = when(layer_types == "sliding_attention", sliding_window)
  lacks window = when(sliding_window == none, "transformers needs a window in this family")
  let attention = gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
    qkv_bias = attention_bias, output_bias = attention_bias, window = window, scale = scale, cap = attn_logit_softcapping,
  )

  model {
    block { name = if(window == none, dense, sliding), wiring = sandwich_norm }
    head lm { logits = when(final_logit_softcapping != none, soft_cap(cap = final_logit_softcapping)) }
  }

  weights {
    layers.attention_out_norm = "post_attention_layernorm"
    layers.mlp_norm = "pre_feedforward_layernorm"
    layers.mlp_out_norm = "post_feedforward_layernorm"
  }
}
