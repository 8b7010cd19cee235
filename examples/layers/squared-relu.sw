# Qwen3-0.6B with a squared ReLU and no gate in its MLP.
fn relu2(x) = max(x, 0) ^ 2

layer squared_mlp(ffn) {
  dim f = split(ffn) # tensor parallelism may divide it
  let up = linear(x, [f])
  let down = linear(relu2(up), [hidden])
  out = down
}

model "squared-relu" {
  vocab = 151936
  hidden = 1024
  positions = rope(theta = 1_000_000)
  norm = rms(eps = 1e-6)
  block dense {
    attention = gqa(heads = 16, kv_heads = 8, head_dim = 128, qk_norm = true)
    mlp = squared_mlp(3072)
  }
  layers = [dense * 28]
  head lm { tied = true }
}

train { seq = 4096, micro_batch = 4, global_batch = 16, optimizer = adamw(lr = 1e-5), head_scratch = 1280 MiB }
