# Llama 4 as it is published, with a vision tower.

family llama4 : llama4_text {
  architectures { lm = "Llama4ForConditionalGeneration" }
  text_model = "llama4_text"

  weights {
    trunk = "language_model.model."
    others = ["vision_model.", "multi_modal_projector."]
    embedding = "language_model.model.embed_tokens"
    norm = "language_model.model.norm"
    layers = "language_model.model.layers.{layer}"
    lm = "language_model.lm_head"
  }
}
