# Llama, and the base of most other families. Defaults are those of transformers.

family llama {
  implied = true
  architectures { lm = "LlamaForCausalLM", value = "LlamaForTokenClassification", trunk = "LlamaModel" }

  key vocab_size = size(32_000)
  key hidden_size = size(4096)
  key intermediate_size = size(11_008)
  key num_hidden_layers = size(32)
  key num_attention_heads = size(32)
  key num_key_value_heads = size(num_attention_heads)
  key head_dim = size(floor(hidden_size / num_attention_heads))
  key hidden_act = choice(["silu", "swish"])
  key attention_bias = flag(false)
  key mlp_bias = flag(false)
  key rms_norm_eps = number(1e-6)
  key max_position_embeddings = whole(2048, least = 1)
  key rope_parameters = rope(theta = 10_000, positions = max_position_embeddings)
  key attention_dropout = number(0)
  key initializer_range = number(0.02)
  key tie_word_embeddings = flag(false)
  key pad_token_id = any
  key is_llama_config = any

  let window = none
  key layer_types = each(
    ["full_attention", "sliding_attention"],
    default = if(window == none, "full_attention", "sliding_attention"),
  )
  refuse layer_types = when(
    (layer_types == "sliding_attention") != (window != none),
    "does not agree with the sliding window that is in use",
  )

  notice pad_token_id = when(
    pad_token_id != none,
    "names a token whose embedding trains like any other where the data holds it; transformers gives it no gradient as an input",
  )
  lacks heads = when(
    not(divides(num_attention_heads, hidden_size)),
    "transformers needs the number of heads to divide `hidden`",
  )
  lacks init_std = when(initializer_range > 1, "transformers takes no `init_std` above 1")

  let attention = gqa(
    heads = num_attention_heads, kv_heads = num_key_value_heads, head_dim = head_dim,
    qk_norm = qk_norm, qkv_bias = qkv_bias, output_bias = output_bias, window = window,
  )
  let qk_norm = false
  let qkv_bias = attention_bias
  let output_bias = attention_bias
  let dense_mlp = swiglu(intermediate_size, bias = mlp_bias)

  model {
    vocab = vocab_size
    hidden = hidden_size
    layers = num_hidden_layers
    init_std = initializer_range
    max_positions = max_position_embeddings
    positions = rope_parameters
    norm = rms(eps = rms_norm_eps)
    dropout { attention = attention_dropout }
    block { name = dense, attention = attention, mlp = dense_mlp }
    head lm { tied = tie_word_embeddings }
  }

  weights {
    trunk = "model."
    ignore = [".rotary_emb.inv_freq"]
    embedding = "model.embed_tokens"
    norm = "model.norm"
    lm = "lm_head"
    value = "score"

    layers = "model.layers.{layer}"
    layers.attention_norm = "input_layernorm"
    layers.attention.q = "self_attn.q_proj"
    layers.attention.k = "self_attn.k_proj"
    layers.attention.v = "self_attn.v_proj"
    layers.attention.o = "self_attn.o_proj"
    layers.attention.q_norm = "self_attn.q_norm"
    layers.attention.k_norm = "self_attn.k_norm"
    layers.mlp_norm = "post_attention_layernorm"
    layers.mlp.gate = "mlp.gate_proj"
    layers.mlp.up = "mlp.up_proj"
    layers.mlp.down = "mlp.down_proj"

    # Not every family has these, but a spec that adds them still has a name for each weight.
    layers.mlp.router = "mlp.gate"
    layers.mlp.router.balance = "mlp.gate.e_score_correction_bias"
    layers.mlp.experts = "mlp.experts"
    layers.mlp.experts.gate = "mlp.experts.{expert}.gate_proj"
    layers.mlp.experts.up = "mlp.experts.{expert}.up_proj"
    layers.mlp.experts.down = "mlp.experts.{expert}.down_proj"
    layers.mlp.shared.gate = "mlp.shared_experts.gate_proj"
    layers.mlp.shared.up = "mlp.shared_experts.up_proj"
    layers.mlp.shared.down = "mlp.shared_experts.down_proj"
    layers.mlp.shared_gate = "mlp.shared_expert_gate"
    mtp = "model.layers.{layer}"
    mtp.embedding_norm = "enorm"
    mtp.hidden_norm = "hnorm"
    mtp.merge = "eh_proj"
    mtp.norm = "shared_head.norm"
    mtp.embedding = "embed_tokens"
    mtp.lm = "shared_head.head"
  }
}
