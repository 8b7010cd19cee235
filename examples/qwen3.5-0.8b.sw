# Qwen3.5-0.8B's language model, at 65,536 tokens a step.
model "qwen3.5-0.8b" {
  family = qwen3_5
  vocab = 248320
  hidden = 1024
  positions = rope(theta = 10000000, fraction = 0.25)
  max_positions = 262144
  norm = offset_rms
  block delta {
    attention = gated_delta(key_heads = 16)
    mlp = swiglu(3584)
  }
  block full : delta {
    attention = gated_gqa(heads = 8, kv_heads = 2, head_dim = 256)
  }
  layers = [[delta * 3, full] * 6]
  head lm { tied = true }
}

precision { state = bf16 }
train { seq = 4096, micro_batch = 4, global_batch = 16, head_scratch = 4 GiB, optimizer = adamw(lr = 1e-5) }
