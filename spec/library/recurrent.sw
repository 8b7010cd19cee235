# Token mixers with a state of fixed size.

# Gated DeltaNet, as Qwen3-Next and Qwen3.5 have it. It takes attention's place in a block.
layer gated_delta(key_heads, value_heads = key_heads, key_dim = 128, value_dim = 128, taps = 4, eps = 1e-6) {
  dim kv = split(key_heads)
  dim h = split(value_heads)
  dim d = key_dim
  dim e = value_dim
  let queries = linear(x, [kv, d])
  let keys = linear(x, [kv, d])
  let values = linear(x, [h, e])
  let result_gate = linear(x, [h, e])
  let strength = linear(x, [h])
  let step = linear(x, [h])
  let query_filter = convolve(queries, taps, activation = silu)
  let key_filter = convolve(keys, taps, activation = silu)
  let value_filter = convolve(values, taps, activation = silu)
  param step_bias = tensor([h], init = 1)
  param log_rate = tensor([h], init = uniform(2.8))
  let decay = -exp(log_rate) * softplus(step + step_bias)
  let beta = sigmoid(strength)
  let recalled = delta_rule(query_filter, key_filter, value_filter, decay, beta)
  let result_norm = rms(recalled, over = [e], eps = eps)
  let result = linear(result_norm * silu(result_gate), [hidden])
  out = result
}
