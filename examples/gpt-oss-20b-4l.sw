# gpt-oss-20b's widths with 4 of its 24 layers, so that it trains on one GPU, at 65,536 tokens a step.
model "gpt-oss-20b-4l" {
  family = gpt_oss
  vocab = 201088
  hidden = 2880
  positions = rope(
    theta = 150000,
    scaling = yarn(factor = 32, original_positions = 4096, truncate = false),
  )
  max_positions = 131072
  norm = rms(eps = 1e-5)
  block sliding {
    attention = sink_gqa(heads = 64, kv_heads = 8, head_dim = 64, bias = true, window = 128)
    mlp = moe(
      experts = 32,
      top_k = 4,
      ffn = 2880,
      activation = clamped_gate,
      bias = true,
      router_bias = true,
      normalize = true,
    )
  }
  block full : sliding {
    attention = sink_gqa(heads = 64, kv_heads = 8, head_dim = 64, bias = true)
  }
  layers = [[sliding, full] * 2]
  head lm { tied = false }
}

precision { state = bf16 }
train { seq = 4096, micro_batch = 2, global_batch = 16, head_scratch = 4 GiB, optimizer = adamw(lr = 1e-5) }
