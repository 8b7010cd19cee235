model released {
  vocab = 4096
  hidden = 2048
  block gated { attention = gqa(heads = 16, kv_heads = 4), mlp = swiglu(8192) }
  block plain : gated { mlp = gelu(8192) }
  block sparse : gated { mlp = moe(experts = 8, top_k = 2, ffn = 512, shared_ffn = 2048, shared_gate = true) }
  layers = [gated, plain, sparse]
}

train { seq = 2048, micro_batch = 4, global_batch = 4 }
