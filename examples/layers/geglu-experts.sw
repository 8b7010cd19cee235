# Qwen3-0.6B with experts that have GeGLU and biases. A token's four are as wide as the dense MLP.
fn gated_gelu(gate, up) = gelu_tanh(gate) * up

model "geglu-experts" {
  vocab = 151936
  hidden = 1024
  positions = rope(theta = 1_000_000)
  norm = rms(eps = 1e-6)
  block sparse {
    attention = gqa(heads = 16, kv_heads = 8, head_dim = 128, qk_norm = true)
    mlp = moe(experts = 16, top_k = 4, ffn = 768, activation = gated_gelu, bias = true, normalize = true)
  }
  layers = [sparse * 28]
  head lm { tied = true }
}

precision { state = bf16 }
train { seq = 4096, micro_batch = 4, global_batch = 16, optimizer = adamw(lr = 1e-5), head_scratch = 1280 MiB }
