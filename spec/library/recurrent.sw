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

# Mamba-2. The heads share `groups` of keys and queries, which the paper calls B and C.
layer mamba2(
  heads, head_dim = 64, groups = 1, state = 128, taps = 4,
  filter_bias = true, bias = false, least_step = 0, norm_by_group = true, eps = 1e-5,
) {
  least_step >= 0
  dim kv = split(groups)
  dim h = split(heads)
  dim d = state
  dim e = head_dim
  let result_gate = linear(x, [h, e], bias)
  let values = linear(x, [h, e], bias)
  let keys = linear(x, [kv, d], bias)
  let queries = linear(x, [kv, d], bias)
  let step = linear(x, [h], bias)
  let value_filter = convolve(values, taps, activation = silu, bias = filter_bias)
  let key_filter = convolve(keys, taps, activation = silu, bias = filter_bias)
  let query_filter = convolve(queries, taps, activation = silu, bias = filter_bias)
  param step_bias = tensor([h], init = -4)
  param log_rate = tensor([h], init = uniform(2.8))
  param skip = tensor([h], init = 1)
  let beta = max(softplus(step + step_bias), least_step)
  let decay = -exp(log_rate) * beta
  let recalled = scan(query_filter, key_filter, value_filter, decay, beta)
  let gated = (recalled + skip * value_filter) * silu(result_gate)
  let result_norm = rms(gated, over = [h, e], eps = eps, by_key_head = norm_by_group)
  let result = linear(result_norm, [hidden], bias)
  out = result
}

# LFM2's: a short convolution between two gates.
layer short_conv(taps = 3, bias = false) {
  dim c = split(hidden)
  let value_gate = linear(x, [c], bias)
  let result_gate = linear(x, [c], bias)
  let values = linear(x, [c], bias)
  let value_filter = convolve(value_gate * values, taps, bias = bias)
  let result = linear(result_gate * value_filter, [hidden], bias)
  out = result
}
