# LoRA on Qwen3.5-35B-A3B over 8 GPUs. Each holds an eighth of the experts and of the other weights.
model "qwen3.5-35b-a3b" {
  family = qwen3_5_moe
  vocab = 248320
  hidden = 2048
  positions = rope(theta = 10000000, fraction = 0.25)
  max_positions = 262144
  norm = offset_rms
  block delta {
    attention = gated_delta(key_heads = 16, value_heads = 32)
    mlp = moe(
      experts = 256,
      top_k = 8,
      ffn = 512,
      normalize = true,
      shared_ffn = 512,
      shared_gate = true,
    )
  }
  block full : delta {
    attention = gated_gqa(heads = 16, kv_heads = 2, head_dim = 256)
  }
  layers = [[delta * 3, full] * 10]
  head lm { tied = false }
}

lora { rank = 16, alpha = 32, targets = [attention, mlp.shared, mlp.experts] }
train { seq = 4096, micro_batch = 2, global_batch = 16, optimizer = adamw(lr = 2e-4) }
parallel { dp = 8, ep = 8, zero = 3 }
