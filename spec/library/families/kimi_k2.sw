# DeepSeek-V3 under another `model_type`.

family kimi_k2 : deepseek_v3 {
  architectures {
    lm = "DeepseekV3ForCausalLM"
    value = "DeepseekV3ForTokenClassification"
    trunk = "DeepseekV3Model"
  }

  notice unknown = "transformers does not know `kimi_k2`; for an export that it loads, write `family = deepseek_v3` in the spec"
}
