# Qwen3-0.6B with a norm after attention and after the MLP, as well as before each.
layer sandwich(attention, mlp) {
  let attention_norm = norm(x)
  let attention_out_norm = norm(attention(attention_norm))
  let h = x + attention_out_norm
  let mlp_norm = norm(h)
  let mlp_out_norm = norm(mlp(mlp_norm))
  out = h + mlp_out_norm
}

model "sandwich" {
  vocab = 151936
  hidden = 1024
  positions = rope(theta = 1_000_000)
  norm = rms(eps = 1e-6)
  block dense {
    wiring = sandwich
    attention = gqa(heads = 16, kv_heads = 8, head_dim = 128, qk_norm = true)
    mlp = swiglu(3072)
  }
  layers = [dense * 28]
  head lm { tied = true }
}

train { seq = 4096, micro_batch = 4, global_batch = 16, optimizer = adamw(lr = 1e-5), head_scratch = 1280 MiB }
