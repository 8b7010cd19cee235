# Qwen3-0.6B with a gate whose slope and shift are trained, for each feature. It starts as SwiGLU.
fn swish(x, slope, shift) = x * sigmoid(slope * x + shift)

layer trained_glu(ffn) {
  dim f = split(ffn)
  param slope = tensor([f], init = 1)
  param shift = tensor([f], init = 0)
  let gate = linear(x, [f])
  let up = linear(x, [f])
  let down = linear(swish(gate, slope, shift) * up, [hidden])
  out = down
}

model "trained-activation" {
  vocab = 151936
  hidden = 1024
  positions = rope(theta = 1_000_000)
  norm = rms(eps = 1e-6)
  block dense {
    attention = gqa(heads = 16, kv_heads = 8, head_dim = 128, qk_norm = true)
    mlp = trained_glu(3072)
  }
  layers = [dense * 28]
  head lm { tied = true }
}

train { seq = 4096, micro_batch = 4, global_batch = 16, optimizer = adamw(lr = 1e-5), head_scratch = 1280 MiB }
