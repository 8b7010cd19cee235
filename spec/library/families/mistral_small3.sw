# Mistral Small 3.1 and later, with a vision tower.

family mistral_small3 : mistral {
  architectures { lm = "Mistral3ForConditionalGeneration" }
  model_type = "mistral3"
  text_model = "mistral"

  weights {
    trunk = ["model.language_model.", "language_model.model."]
    others = ["vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."]
    embedding = "model.language_model.embed_tokens"
    norm = "model.language_model.norm"
    layers = "model.language_model.layers.{layer}"
    lm = ["lm_head", "language_model.lm_head"]
  }
}
