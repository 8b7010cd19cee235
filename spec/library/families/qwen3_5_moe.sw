# Qwen3.5 with experts as it is published, with a vision tower.

family qwen3_5_moe : qwen3_5_moe_text {
  architectures { lm = "Qwen3_5MoeForConditionalGeneration" }
  text_model = "qwen3_5_moe_text"

  weights {
    trunk = "model.language_model."
    others = ["model.visual.", "mtp."]
    embedding = "model.language_model.embed_tokens"
    norm = "model.language_model.norm"
    layers = "model.language_model.layers.{layer}"
  }
}
