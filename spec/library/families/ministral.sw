# Mistral with its sliding window in any layers.

family ministral : mistral {
  architectures { lm = "MinistralForCausalLM", value = "MinistralForTokenClassification", trunk = "MinistralModel" }

  key layer_types = each(
    ["full_attention", "sliding_attention"],
    default = if(sliding_window == none, "full_attention", "sliding_attention"),
    write = if(attention.window == none, "full_attention", "sliding_attention"),
  )
  let window = when(layer_types == "sliding_attention", sliding_window)
  lacks window = when(sliding_window == none, "transformers needs a window in this family")

  model {
    block { name = if(window == none, dense, sliding) }
  }
}
