model released {
  vocab = 24
  hidden = 16
  init_std = 0.3
  block dense { attention = gqa(heads = 1, kv_heads = 1), mlp = swiglu(16) }
  layers = [dense]
}

precision { default = fp8(delayed, history = 4) }
train { seq = 16, global_batch = 2, schedule = linear(warmup = 2, steps = 10) }
