# Qwen3.5-35B-A3B's widths with 4 of its 40 layers, so that it trains on one GPU, at 65,536 tokens a step.
model "qwen3.5-35b-a3b-4l" {
  family = qwen3_5_moe
  vocab = 248320
  hidden = 2048
  positions = rope(theta = 10000000, fraction = 0.25)
  max_positions = 262144
  norm = offset_rms
  block delta {
    attention = gated_delta(key_heads = 16, value_heads = 32)
    mlp = moe(
      experts = 256,
      top_k = 8,
      ffn = 512,
      normalize = true,
      shared_ffn = 512,
      shared_gate = true,
    )
  }
  block full : delta {
    attention = gated_gqa(heads = 16, kv_heads = 2, head_dim = 256)
  }
  layers = [delta * 3, full]
  head lm { tied = false }
}

precision { state = bf16 }
train { seq = 4096, micro_batch = 4, global_batch = 16, head_scratch = 4 GiB, optimizer = adamw(lr = 1e-5) }
