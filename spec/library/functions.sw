# Activations and other functions of single numbers.

fn relu(x) = max(x, 0)
fn relu_squared(x) = max(x, 0) ^ 2
fn silu(x) = x * sigmoid(x)
fn softplus(x) = if(x > 20, x, log1p(exp(x)))
fn clamp(x, low, high) = min(max(x, low), high)
fn soft_cap(x, cap) = cap * tanh(x / cap)
fn divided(x, by) = x / by
fn gelu_exact(x) = x * normal_cdf(x)

# GPT-2's approximation. (1 + tanh(u)) / 2 is sigmoid(2 u).
fn gelu_tanh(x) = x * sigmoid(x * (1.5957691216 + 0.0713548163 * x ^ 2))

# Gated activations, for `glu` and `moe`.
fn silu_gate(gate, up) = silu(gate) * up
fn gelu_gate(gate, up, tanh = false) = if(tanh, gelu_tanh(gate), gelu_exact(gate)) * up

# gpt-oss's. The gate has no lower limit.
fn clamped_gate(gate, up, limit = 7) = min(gate, limit) * sigmoid(1.702 * min(gate, limit)) * (clamp(up, -limit, limit) + 1)
