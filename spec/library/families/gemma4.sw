# Gemma 4 as it is published, with its towers.

family gemma4 : gemma4_text {
  architectures { lm = "Gemma4ForConditionalGeneration" }
  text_model = "gemma4_text"

  weights {
    trunk = "model.language_model."
    others = ["model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio."]
    embedding = "model.language_model.embed_tokens"
    norm = "model.language_model.norm"
    layers = "model.language_model.layers.{layer}"
    embedding.gain = "model.language_model.per_layer_projection_norm.weight"
    layers.third.table = by_layer("/model.language_model.embed_tokens_per_layer")
    layers.third.source = by_layer("/model.language_model.per_layer_model_projection")
  }
}
