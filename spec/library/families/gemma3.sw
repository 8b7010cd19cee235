# Gemma 3 from 4B up, with a vision tower. An export has the names of transformers' modules, which PEFT needs.

family gemma3 : gemma3_text {
  architectures { lm = "Gemma3ForConditionalGeneration" }
  text_model = "gemma3_text"

  weights {
    trunk = ["model.language_model.", "language_model.model."]
    others = ["vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."]
    embedding = "model.language_model.embed_tokens"
    norm = "model.language_model.norm"
    layers = "model.language_model.layers.{layer}"
    lm = ["lm_head", "language_model.lm_head"]
  }
}
