# A family that the library lacks: `shardwright train MODEL --family post-norm.sw --data ...`.
# It normalises what attention and the MLP give, and Q and K over all their heads.

layer norm_after(attention, mlp) {
  let attention_norm = norm(attention(x))
  let h = x + attention_norm
  let mlp_norm = norm(mlp(h))
  out = h + mlp_norm
}

layer normed_attention(heads, kv_heads, bias = false) {
  dim h = split(heads)
  dim kv = split(kv_heads)
  dim d = hidden / heads
  let q = linear(x, [h, d], bias)
  let k = linear(x, [kv, d], bias)
  let v = linear(x, [kv, d], bias)
  let q_norm = rms(q, over = [h, d])
  let k_norm = rms(k, over = [kv, d])
  let o = linear(attend(rotate(q_norm), rotate(k_norm), v), [hidden], bias)
  out = o
}

family post_norm_lm : llama {
  architectures { lm = "PostNormLmForCausalLM" }
  key vocab_size = size(50_304)
  key rms_norm_eps = number(1e-5)
  let mlp_bias = false

  model {
    block {
      wiring = norm_after
      attention = normed_attention(heads = num_attention_heads, kv_heads = num_key_value_heads, bias = attention_bias)
    }
  }

  weights {
    layers.attention_norm = "post_attention_layernorm"
    layers.mlp_norm = "post_feedforward_layernorm"
  }
}
