model released {
  vocab = 24
  hidden = 8
  init_std = 0.3
  family = glm4_moe
  block sparse { attention = gqa(heads = 2, kv_heads = 1, head_dim = 8), mlp = moe(experts = 2, top_k = 1, ffn = 8, shared_ffn = 8, router = sigmoid, selection_bias = true) }
  layers = [sparse]
  head mtp { depth = 1, weight = 0.3 }
}

role actor { heads = [lm, mtp] }
precision { default = fp32 }
train { seq = 8, global_batch = 2, schedule = linear(warmup = 2, steps = 10) }
