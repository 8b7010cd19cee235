model released {
  vocab = 24
  hidden = 8
  init_std = 0.3
  block dense { attention = gqa(heads = 2, kv_heads = 1, head_dim = 8), mlp = swiglu(16) }
  layers = [dense]
  head value {}
}

role critic { heads = [value], loss = value_mse(clip = 0.2) }
precision { default = fp32 }
train { seq = 8, global_batch = 2, schedule = linear(warmup = 2, steps = 10) }
