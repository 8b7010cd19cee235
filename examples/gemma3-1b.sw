# Gemma 3 1B, at 65,536 tokens a step.
model "gemma3-1b" {
  family = gemma3_text
  vocab = 262144
  hidden = 1152
  positions = rope(theta = 1000000)
  max_positions = 32768
  norm = offset_rms
  embedding = scaled_embedding(by = 33.94112549695428)
  block sliding {
    wiring = sandwich_norm
    attention = offset_norm_gqa(
      heads = 4,
      kv_heads = 1,
      head_dim = 256,
      theta = 10000,
      scaled = false,
      window = 512,
    )
    mlp = geglu(6912, tanh = true)
  }
  block dense : sliding {
    attention = offset_norm_gqa(heads = 4, kv_heads = 1, head_dim = 256)
  }
  layers = [[sliding * 5, dense] * 4, sliding * 2]
  head lm { tied = true }
}

precision { state = bf16 }
train { seq = 4096, micro_batch = 4, global_batch = 16, head_scratch = 4 GiB, optimizer = adamw(lr = 1e-5) }
