# Llama 3 8B's widths with 8 of its 32 layers, so that it trains on one GPU, at 65,536 tokens a step.
model "llama3-8b-8l" {
  family = llama
  vocab = 128256
  hidden = 4096
  positions = rope(theta = 500_000)
  max_positions = 8192
  norm = rms(eps = 1e-5)
  block dense { attention = gqa(heads = 32, kv_heads = 8), mlp = swiglu(14336) }
  layers = [dense * 8]
  head lm { tied = false }
}

precision { state = bf16 }
train {
  seq = 4096
  micro_batch = 4
  global_batch = 16
  optimizer = adamw(lr = 1e-5)
  head_scratch = 1280 MiB # room for chunks of 4,096 targets
}
