# Qwen3.5 as it is published, with a vision tower.

family qwen3_5 : qwen3_5_text {
  architectures { lm = "Qwen3_5ForConditionalGeneration", value = "Qwen3_5ForTokenClassification" }
  text_model = "qwen3_5_text"

  weights {
    trunk = "model.language_model."
    others = ["model.visual.", "mtp."]
    embedding = "model.language_model.embed_tokens"
    norm = "model.language_model.norm"
    layers = "model.language_model.layers.{layer}"
  }
}
