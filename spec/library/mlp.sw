# MLPs, and the mixture of experts.

layer glu(ffn, activation, bias = false) {
  dim f = split(ffn)
  let gate = linear(x, [f], bias)
  let up = linear(x, [f], bias)
  let down = linear(activation(gate, up), [hidden], bias)
  out = down
}

layer swiglu(ffn, bias = false) {
  out = glu(x, ffn, activation = silu_gate, bias = bias)
}

layer geglu(ffn, bias = false, tanh = false) {
  out = glu(x, ffn, activation = gelu_gate(tanh = tanh), bias = bias)
}

layer gelu(ffn, bias = false, tanh = false) {
  dim f = split(ffn)
  let up = linear(x, [f], bias)
  let down = linear(if(tanh, gelu_tanh(up), gelu_exact(up)), [hidden], bias)
  out = down
}

layer ungated(ffn, activation, bias = false) {
  dim f = split(ffn)
  let up = linear(x, [f], bias)
  let down = linear(activation(up), [hidden], bias)
  out = down
}

layer moe(
  experts, top_k, ffn, activation = silu_gate, bias = false,
  router = softmax, router_bias = false, groups = none, top_groups = none, group_score = none,
  normalize = false, scale = 1, shared_ffn = none, shared_gate = false,
  selection_bias = none, balance = none, z_loss = 0, capacity = 2, gated = true, weighs_input = false,
  latent = none,
) {
  let narrow = if(latent == none, none, linear(x, [latent]))
  let experts = mixture(
    if(latent == none, x, narrow), experts, top_k, ffn, activation, bias, router, router_bias, groups, top_groups, group_score,
    normalize, scale, selection_bias, balance, z_loss, capacity, gated, route_by = x, weighs_input = weighs_input,
  )
  let widen = if(latent == none, experts, linear(experts, [hidden]))
  let shared = if(
    shared_ffn == none,
    none,
    if(gated, glu(x, shared_ffn, activation = activation, bias = bias), ungated(x, shared_ffn, activation = activation)),
  )
  let shared_gate = if(shared == none, none, if(shared_gate, linear(x, []), none))
  let gated = if(shared_gate == none, shared, shared * sigmoid(shared_gate))
  let mixed = if(shared == none, widen, gated + widen)
  out = mixed
}

# Gemma 4's. The experts and the router each have a norm of their own, and each expert has a trained factor.
layer normed_moe(experts, top_k, ffn, tanh = true, balance = none, z_loss = 0, capacity = 2) {
  let input_norm = norm(x)
  let router_norm = norm(x)
  let experts = mixture(
    input_norm, experts, top_k, ffn, gelu_gate(tanh = tanh), normalize = true, expert_scales = true,
    route_by = router_norm / hidden ^ 0.5, balance = balance, z_loss = z_loss, capacity = capacity,
  )
  out = experts
}
