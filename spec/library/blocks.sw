# How a block wires its parts. A block's settings are the arguments of its `wiring`.

layer pre_norm(attention, mlp) {
  let attention_norm = norm(x)
  let h = dropout(attention(attention_norm)) + x
  let mlp_norm = norm(h)
  out = dropout(mlp(mlp_norm)) + h
}

# Each part's result is multiplied by `branch_scale`.
layer scaled_pre_norm(attention, mlp, branch_scale) {
  let attention_norm = norm(x)
  let h = branch_scale * dropout(attention(attention_norm)) + x
  let mlp_norm = norm(h)
  out = branch_scale * dropout(mlp(mlp_norm)) + h
}

# A norm after each part, and none before.
layer post_norm(attention, mlp) {
  let attention_out_norm = norm(attention(x))
  let h = dropout(attention_out_norm) + x
  let mlp_out_norm = norm(mlp(h))
  out = dropout(mlp_out_norm) + h
}

# A norm before and after each part.
layer sandwich_norm(attention, mlp) {
  let attention_norm = norm(x)
  let attention_out_norm = norm(attention(attention_norm))
  let h = dropout(attention_out_norm) + x
  let mlp_norm = norm(h)
  let mlp_out_norm = norm(mlp(mlp_norm))
  out = dropout(mlp_out_norm) + h
}

# Both parts read the same normed input.
layer side_by_side(attention, mlp) {
  let attention_norm = norm(x)
  let h = dropout(attention(attention_norm)) + x
  out = dropout(mlp(attention_norm)) + h
}

# As `sandwich_norm`, times a stored number. `sparse` reads the residual stream, and its result joins the MLP's.
# `third` is one more part, with a norm after it.
layer scaled_sandwich(attention, mlp, sparse = none, third = none) {
  let attention_norm = norm(x)
  let attention_out_norm = norm(attention(attention_norm))
  let h = dropout(attention_out_norm) + x
  let mlp_norm = norm(h)
  let dense_out_norm = if(sparse == none, none, norm(mlp(mlp_norm)))
  let sparse_out_norm = if(sparse == none, none, norm(sparse(h)))
  let mlp_out_norm = norm(if(sparse == none, mlp(mlp_norm), dense_out_norm + sparse_out_norm))
  param gain = tensor([], init = 1, trains = false)
  let y = dropout(mlp_out_norm) + h
  let third_out_norm = if(third == none, none, norm(third(y)))
  out = gain * if(third == none, y, third_out_norm + y)
}

# Gates the layer's own embedding of the token: a row of its table, and a projection of the model's `shared_embedding`.
layer token_gate(width, tanh = true, eps = 1e-6) {
  dim p = width
  let table = lookup(x, [p])
  let source = linear(shared(x, embedded, [hidden]), [p], adapts = false)
  let normed = unit_rms(source / hidden ^ 0.5, eps, over = p) * shared(x, embedded_gain, [p])
  let gate = linear(x, [p])
  let up = linear(gelu_gate(gate, (normed + width ^ 0.5 * table) / 2 ^ 0.5, tanh = tanh), [hidden])
  out = up
}

layer attention_only(attention) {
  let attention_norm = norm(x)
  out = dropout(attention(attention_norm)) + x
}

layer mlp_only(mlp) {
  let mlp_norm = norm(x)
  out = dropout(mlp(mlp_norm)) + x
}

# RMSNorm without a weight.
layer unit_rms(eps = 1e-6, over = hidden) {
  eps > 0
  out = x / sqrt(mean(x ^ 2, [over]) + eps)
}

# For the model's `norm`: RMSNorm that multiplies by 1 + its weight.
layer offset_rms(eps = 1e-6, over = hidden) {
  eps > 0
  out = rms(x, [over], eps, offset = true)
}

# For the model's `embedding`.
layer scaled_embedding(by) {
  out = by * x
}

# As `scaled_embedding`, for layers with a `token_gate`. Their norms have one weight, which reaches them with each token.
layer shared_embedding(by, width) {
  dim p = width
  param gain = tensor([p], init = 1)
  let gains = share(gain * (position(x) >= 0), embedded_gain)
  out = share(by * x, embedded)
}
