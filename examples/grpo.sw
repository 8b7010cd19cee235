# The policy of grpo.py: HuggingFaceTB/SmolLM2-135M-Instruct.
model "smollm2-135m" {
  family = llama
  pretrained = "HuggingFaceTB/SmolLM2-135M-Instruct"
  vocab = 49152
  hidden = 576
  init_std = 1 / 24
  positions = rope(theta = 100_000)
  max_positions = 8192
  norm = rms(eps = 1e-5)
  block dense { attention = gqa(heads = 9, kv_heads = 3), mlp = swiglu(1536) }
  layers = [dense * 30]
  head lm { tied = true }
}

role actor { loss = grpo }

train { seq = 256, optimizer = adamw(lr = 1e-5, weight_decay = 0) }
