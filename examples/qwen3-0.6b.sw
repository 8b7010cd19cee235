# Qwen/Qwen3-0.6B on one GPU, at 65,536 tokens a step.
model "qwen3-0.6b" {
  family = qwen3
  vocab = 151936
  hidden = 1024
  positions = rope(theta = 1_000_000)
  max_positions = 40960
  norm = rms(eps = 1e-6)
  block dense {
    attention = gqa(heads = 16, kv_heads = 8, head_dim = 128, qk_norm = true)
    mlp = swiglu(3072)
  }
  layers = [dense * 28]
  head lm { tied = true }
}

train {
  seq = 4096
  micro_batch = 4
  global_batch = 16
  optimizer = adamw(lr = 1e-5)
  head_scratch = 1280 MiB # room for chunks of 4,096 targets
}
