# Qwen3-0.6B with one norm over all heads of Q. K keeps a norm over each head.
layer full_q_attention(heads, kv_heads, head_dim) {
  dim h = split(heads)
  dim kv = split(kv_heads)
  dim d = head_dim
  let q = linear(x, [h, d])
  let k = linear(x, [kv, d])
  let v = linear(x, [kv, d])
  let q_norm = rms(q, over = [h, d])
  let k_norm = rms(k, over = [d])
  let o = linear(attend(rotate(q_norm), rotate(k_norm), v), [hidden])
  out = o
}

model "full-q-norm" {
  vocab = 151936
  hidden = 1024
  positions = rope(theta = 1_000_000)
  norm = rms(eps = 1e-6)
  block dense {
    attention = full_q_attention(heads = 16, kv_heads = 8, head_dim = 128)
    mlp = swiglu(3072)
  }
  layers = [dense * 28]
  head lm { tied = true }
}

train { seq = 4096, micro_batch = 4, global_batch = 16, optimizer = adamw(lr = 1e-5), head_scratch = 1280 MiB }
