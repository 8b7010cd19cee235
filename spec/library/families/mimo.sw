# Qwen2 under another `model_type`, with an MTP layer that is carried through an export and not trained.

family mimo : qwen2 {
  architectures { lm = "MiMoForCausalLM" }

  key num_nextn_predict_layers = any
  notice unknown = "transformers does not know `mimo`; for an export that it loads, write `family = qwen2` in the spec"

  weights {
    others = ["model.mtp_layers."]
  }
}
