# Qwen3-0.6B with attention and the MLP side by side, behind one norm.
layer parallel(attention, mlp) {
  let input_norm = norm(x)
  out = x + attention(input_norm) + mlp(input_norm)
}

model "parallel" {
  vocab = 151936
  hidden = 1024
  positions = rope(theta = 1_000_000)
  norm = rms(eps = 1e-6)
  block dense {
    wiring = parallel
    attention = gqa(heads = 16, kv_heads = 8, head_dim = 128, qk_norm = true)
    mlp = swiglu(3072)
  }
  layers = [dense * 28]
  head lm { tied = true }
}

train { seq = 4096, micro_batch = 4, global_batch = 16, optimizer = adamw(lr = 1e-5), head_scratch = 1280 MiB }
