model released {
  vocab = 24
  hidden = 8
  init_std = 0.3
  family = deepseek_v3
  block sparse {
    attention = mla(heads = 2, q_rank = 8, kv_rank = 8, nope_dim = 8, rope_dim = 8, value_dim = 8)
    mlp = moe(experts = 4, top_k = 2, ffn = 8, shared_ffn = 8, router = sigmoid, normalize = true, balance = bias(0.05))
  }
  layers = [sparse]
}

precision { default = fp32 }
train { seq = 8, global_batch = 2, schedule = linear(warmup = 2, steps = 10) }
