# Qwen3-0.6B under CISPO: a policy gradient whose importance ratio is capped, so no token loses its gradient.
loss cispo(high = 4) {
  input advantages = per_token
  input old_logprobs = per_token
  let ratio = exp(logprob - old_logprobs)
  metric clipped = ratio > high
  out = -detach(min(ratio, high)) * advantages * logprob
}

model "cispo" {
  vocab = 151936
  hidden = 1024
  positions = rope(theta = 1_000_000)
  norm = rms(eps = 1e-6)
  block dense {
    attention = gqa(heads = 16, kv_heads = 8, head_dim = 128, qk_norm = true)
    mlp = swiglu(3072)
  }
  layers = [dense * 28]
  head lm { tied = true }
}

role actor { loss = cispo }
train { seq = 4096, micro_batch = 4, global_batch = 16, optimizer = adamw(lr = 1e-5), head_scratch = 1280 MiB }
