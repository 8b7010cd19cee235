# Ministral 3 as it is published, with a vision tower.

family mistral3 : ministral3 {
  architectures { lm = "Mistral3ForConditionalGeneration" }
  text_model = "ministral3"

  weights {
    trunk = ["model.language_model.", "language_model.model."]
    others = ["vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."]
    embedding = "model.language_model.embed_tokens"
    norm = "model.language_model.norm"
    layers = "model.language_model.layers.{layer}"
    lm = ["lm_head", "language_model.lm_head"]
  }
}
