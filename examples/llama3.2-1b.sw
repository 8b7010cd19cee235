# meta-llama/Llama-3.2-1B on one GPU, at 65,536 tokens a step.
model "llama3.2-1b" {
  family = llama
  vocab = 128256
  hidden = 2048
  positions = rope(theta = 500_000, scaling = llama3(factor = 32, original_positions = 8192))
  max_positions = 131072
  norm = rms(eps = 1e-5)
  block dense { attention = gqa(heads = 32, kv_heads = 8), mlp = swiglu(8192) }
  layers = [dense * 16]
  head lm { tied = true }
}

train {
  seq = 4096
  micro_batch = 4
  global_batch = 16
  optimizer = adamw(lr = 1e-5)
  head_scratch = 1280 MiB # room for chunks of 4,096 targets
}
