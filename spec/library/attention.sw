# Causal attention within each document.

layer gqa(
  heads, kv_heads, head_dim = hidden / heads,
  qk_norm = false, qkv_bias = false, output_bias = false, window = none, scale = none,
  cap = none, interleaved = false,
) {
  dim h = split(heads)
  dim kv = split(kv_heads)
  dim d = head_dim
  let q = linear(x, [h, d], qkv_bias)
  let k = linear(x, [kv, d], qkv_bias)
  let v = linear(x, [kv, d], qkv_bias)
  let q_norm = if(qk_norm, rms(q, over = [d]), q)
  let k_norm = if(qk_norm, rms(k, over = [d]), k)
  let q_rope = rotate(q_norm, interleaved = interleaved)
  let k_rope = rotate(k_norm, interleaved = interleaved)
  let o = linear(attend(q_rope, k_rope, v, window, scale, cap), [hidden], output_bias)
  out = o
}

layer mha(
  heads, head_dim = hidden / heads,
  qk_norm = false, qkv_bias = false, output_bias = false, window = none, scale = none,
) {
  out = gqa(
    x, heads, kv_heads = heads, head_dim = head_dim,
    qk_norm = qk_norm, qkv_bias = qkv_bias, output_bias = output_bias, window = window, scale = scale,
  )
}

# Q and K are each normed over all their heads together. `theta` and `scaled` are those of `rotate`.
layer wide_norm_gqa(
  heads, kv_heads, head_dim = hidden / heads,
  bias = false, theta = none, scaled = true, window = none,
) {
  dim h = split(heads)
  dim kv = split(kv_heads)
  dim d = head_dim
  let q = linear(x, [h, d], bias)
  let k = linear(x, [kv, d], bias)
  let v = linear(x, [kv, d], bias)
  let q_norm = rms(q, over = [h, d])
  let k_norm = rms(k, over = [kv, d])
  let q_rope = rotate(q_norm, theta, scaled)
  let k_rope = rotate(k_norm, theta, scaled)
  let o = linear(attend(q_rope, k_rope, v, window), [hidden], bias)
  out = o
}

# Each head of Q and K goes through `offset_rms`. `theta` and `scaled` are those of `rotate`.
layer offset_norm_gqa(
  heads, kv_heads, head_dim = hidden / heads,
  eps = 1e-6, bias = false, theta = none, scaled = true, window = none, scale = none,
) {
  dim h = split(heads)
  dim kv = split(kv_heads)
  dim d = head_dim
  let q = linear(x, [h, d], bias)
  let k = linear(x, [kv, d], bias)
  let v = linear(x, [kv, d], bias)
  let q_norm = offset_rms(q, eps, over = d)
  let k_norm = offset_rms(k, eps, over = d)
  let q_rope = rotate(q_norm, theta, scaled)
  let k_rope = rotate(k_norm, theta, scaled)
  let o = linear(attend(q_rope, k_rope, v, window, scale), [hidden], bias)
  out = o
}

# As `offset_norm_gqa`, with a sigmoid gate on each element of the result.
layer gated_gqa(heads, kv_heads, head_dim = hidden / heads, eps = 1e-6, bias = false) {
  dim h = split(heads)
  dim kv = split(kv_heads)
  dim d = head_dim
  let q = linear(x, [h, d], bias)
  let gate = linear(x, [h, d], bias)
  let k = linear(x, [kv, d], bias)
  let v = linear(x, [kv, d], bias)
  let q_norm = offset_rms(q, eps, over = d)
  let k_norm = offset_rms(k, eps, over = d)
  let q_rope = rotate(q_norm)
  let k_rope = rotate(k_norm)
  let o = linear(attend(q_rope, k_rope, v) * sigmoid(gate), [hidden], bias)
  out = o
}

# Without RoPE, in a model whose other layers have it.
layer nope_gqa(
  heads, kv_heads, head_dim = hidden / heads,
  qk_norm = false, qkv_bias = false, output_bias = false, window = none, scale = none,
) {
  dim h = split(heads)
  dim kv = split(kv_heads)
  dim d = head_dim
  let q = linear(x, [h, d], qkv_bias)
  let k = linear(x, [kv, d], qkv_bias)
  let v = linear(x, [kv, d], qkv_bias)
  let q_norm = if(qk_norm, rms(q, over = [d]), q)
  let k_norm = if(qk_norm, rms(k, over = [d]), k)
  let o = linear(attend(q_norm, k_norm, v, window, scale), [hidden], output_bias)
  out = o
}

# Each head has a trained score that takes a part of the softmax, and has no value.
layer sink_gqa(heads, kv_heads, head_dim = hidden / heads, bias = false, window = none) {
  dim h = split(heads)
  dim kv = split(kv_heads)
  dim d = head_dim
  let q = linear(x, [h, d], bias)
  let k = linear(x, [kv, d], bias)
  let v = linear(x, [kv, d], bias)
  let q_rope = rotate(q)
  let k_rope = rotate(k)
  param sinks = tensor([h], init = normal(0.02))
  let o = linear(attend(q_rope, k_rope, v, window, sinks = sinks), [hidden], bias)
  out = o
}

# Q is multiplied by 1 + `growth` ln(1 + the whole periods so far), where the first token counts as `first`.
layer tempered_gqa(
  heads, kv_heads, head_dim = hidden / heads,
  growth, period, first = 0, rope = true, bias = false, window = none,
) {
  period >= 1
  first >= 0
  dim h = split(heads)
  dim kv = split(kv_heads)
  dim d = head_dim
  let q = linear(x, [h, d], bias)
  let k = linear(x, [kv, d], bias)
  let v = linear(x, [kv, d], bias)
  let q_rope = if(rope, rotate(q), q)
  let k_rope = if(rope, rotate(k), k)
  # The half keeps a rounded quotient on the right side of a whole number.
  let periods = floor((position(x) + first + 0.5) / period)
  let tempered = if(growth == 0, q_rope, q_rope * (1 + growth * log1p(periods)))
  let o = linear(attend(tempered, k_rope, v, window), [hidden], bias)
  out = o
}

# A token sees only its own run of `chunk` tokens. RoPE pairs neighbours, and the norms come after it.
layer chunked_gqa(heads, kv_heads, head_dim = hidden / heads, chunk = none, qk_norm = false, eps = 1e-5, bias = false) {
  dim h = split(heads)
  dim kv = split(kv_heads)
  dim d = head_dim
  let q = linear(x, [h, d], bias)
  let k = linear(x, [kv, d], bias)
  let v = linear(x, [kv, d], bias)
  let q_rope = rotate(q, interleaved = true)
  let k_rope = rotate(k, interleaved = true)
  let q_norm = if(qk_norm, unit_rms(q_rope, eps, over = d), q_rope)
  let k_norm = if(qk_norm, unit_rms(k_rope, eps, over = d), k_rope)
  let o = linear(attend(q_norm, k_norm, v, chunk = chunk), [hidden], bias)
  out = o
}

# Each head of Q, K and V is normed, V's without a weight, and the scores are not scaled.
# A layer that `reuses` has the keys and values of the last one that `shares` them and, like it, has a window or has none.
layer value_norm_gqa(
  heads, kv_heads, head_dim = hidden / heads,
  keys_as_values = false, eps = 1e-6, bias = false, theta = none, scaled = true, window = none,
  shares = false, reuses = false,
) {
  dim h = split(heads)
  dim kv = split(kv_heads)
  dim d = head_dim
  let q = linear(x, [h, d], bias)
  let k = if(reuses, none, linear(x, [kv, d], bias))
  let v = if(reuses, none, if(keys_as_values, k, linear(x, [kv, d], bias)))
  let q_norm = rms(q, over = [d], eps = eps)
  let k_norm = if(reuses, none, rms(k, over = [d], eps = eps))
  let v_norm = if(reuses, none, unit_rms(v, eps, over = d))
  let q_rope = rotate(q_norm, theta, scaled)
  let k_rope = if(reuses, none, rotate(k_norm, theta, scaled))
  let keys_name = if(window == none, full_keys, window_keys)
  let values_name = if(window == none, full_values, window_values)
  let keys = if(reuses, shared(x, keys_name, [kv, d]), if(shares, share(k_rope, keys_name), k_rope))
  let values = if(reuses, shared(x, values_name, [kv, d]), if(shares, share(v_norm, values_name), v_norm))
  let o = linear(attend(q_rope, keys, values, window, scale = 1), [hidden], bias)
  out = o
}

# DeepSeek's multi-head latent attention.
layer mla(
  heads, q_rank = none, kv_rank, nope_dim = 128, rope_dim = 64, value_dim = 128,
  interleaved = true, eps = 1e-6, window = none, scale = none,
) {
  nope_dim >= 1
  dim h = split(heads)
  dim r = rope_dim
  dim v = value_dim
  dim c = kv_rank
  dim head_dim = nope_dim + r
  let q = if(q_rank == none, linear(x, [h, head_dim]), none)
  let q_down = if(q_rank == none, none, linear(x, [q_rank]))
  let q_norm = if(q_rank == none, none, rms(q_down, eps = eps))
  let q_up = if(q_rank == none, q, linear(q_norm, [h, head_dim]))
  let kv_down = linear(x, [c + r])
  let kv_latent = take(kv_down, c)
  let k_shared = take(kv_down, r, first = c)
  let kv_norm = rms(kv_latent, eps = eps)
  let kv_up = linear(kv_norm, [h, nope_dim + v])
  let o = linear(attend_latent(q_up, kv_up, k_shared, v, interleaved, window, scale), [hidden])
  out = o
}
