//! What valid specs mean.

use shardwright_spec::*;

use crate::{model_with, parse, spec_with};

const MIXED: &str = "
model m {
  vocab = 10, hidden = 8, positions = learned(16), norm = layer
  block a { attention = gqa(2, kv_heads = 1, qkv_bias = true), mlp = gelu(12) }
  block b : a { attention = mha(2, head_dim = 6, qk_norm = true), mlp = swiglu(12, bias = true) }
  layers = [a, b, a]
  head lm { tied = true, bias = true }
  head value {}
}
";

#[test]
fn defaults() {
    let spec = parse(&spec_with(""));
    assert_eq!(spec.roles, [Role::actor()]);
    assert_eq!(
        spec.precision,
        Precision { default: Compute::Bf16, state: State::Fp32, ..Precision::default() }
    );
    assert_eq!(
        spec.train.optimizer,
        AdamW { lr: None, betas: (0.9, 0.999), eps: 1e-8, weight_decay: 0.01, eight_bit: false }
    );
    assert_eq!((spec.train.clip, spec.train.head_scratch_bytes, spec.train.seq), (Some(1.0), 1 << 30, None));
    assert_eq!(crate::attention(&spec.model, 0).scores.scale, 0.25);
    assert_eq!(spec, parse(&spec_with("role actor {}\nprecision {}\ntrain {}\ncluster {}\nparallel {}")));
}

#[test]
fn settings_are_read() {
    let spec = parse(&spec_with(
        "train { clip = none, head_scratch = 1.5 MiB, schedule = linear(5, steps = 50, floor = 1 / 4) }
         parallel { tp = 2, sp = true, pp = auto, zero = 0 }
         role first { loss = cross_entropy(z_loss = 0.5) }
         role actor {}",
    ));
    assert_eq!((spec.train.clip, spec.train.head_scratch_bytes), (None, 1_572_864));
    assert_eq!(
        spec.train.schedule.unwrap(),
        Schedule { curve: Curve::Linear, warmup: 5, steps: Some(50), floor: 0.25 }
    );
    let (tp, sp, zero) = (Choice::Fixed(2), Choice::Fixed(true), Choice::Fixed(0));
    assert_eq!(spec.parallel, Parallel { tp, sp, pp: Choice::Auto, zero, ..Parallel::default() });
    assert_eq!(spec.roles[0].loss, Loss::CrossEntropy { z_loss: 0.5, label_smoothing: 0.0 });
    assert_eq!(spec.default_role().name, "actor");
}

#[test]
fn arithmetic() {
    let cases = [
        ("2 + 3 * 4", 14),
        ("(2 + 3) * 4", 20),
        ("20 - 5 - 3", 12),
        ("64 / 4 / 2", 8),
        ("-a * -b", 18),
        ("1_000 +\n hidden", 1064),
    ];
    for (text, value) in cases {
        let spec = parse(&spec_with(&format!("train {{ seq = {text} }}\nconst a = 3\nconst b = 2 * a")));
        assert_eq!(spec.train.seq, Some(value), "{text}");
    }
}

#[test]
fn files_as_people_save_them() {
    let clean = spec_with("train { optimizer = adamw(lr = 1e-4) }\n");
    let variants = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', " # note\r"),
        clean.replace(' ', "\t"),
        clean.replace('\n', "\n\n# ünïcode {\n").trim_end().into(),
        clean.replace('(', "(\n # why\n").replace(')', ",\n)").replace(" {", "\n{"),
    ];
    for variant in variants {
        assert_eq!(parse(&variant), parse(&clean), "{variant}");
    }
}

#[test]
fn layer_lists_repeat_and_nest() {
    let source = MIXED.replace("[a, b, a]", "[b, [a * 2, b] * 2, a * 0, [[a]] * (1 + 1)]");
    let model = parse(&source).model;
    assert_eq!(
        model.layers.iter().map(|&block| model.block(block).name.as_str()).collect::<String>(),
        "baabaabaa"
    );
}

#[test]
fn a_default_follows_an_override_in_a_derived_block() {
    let model =
        parse(&model_with("block b : dense { attention.heads = 2 }\nblock c : b { attention.window = 3 }"))
            .model;
    let layer::Heads { heads, kv_heads, head_dim, scores, .. } =
        model.blocks[2].layer().attentions().next().unwrap();
    assert_eq!((heads, kv_heads, head_dim, scores.window), (2, 2, 32, Some(3)));
    assert_eq!(model.blocks[2].part.call.get("mlp"), model.blocks[0].part.call.get("mlp"));
}

#[test]
fn parameter_names_and_shapes() {
    let model = parse(&MIXED.replace("[a, b, a]", "[a, b]")).model;
    let listed: Vec<_> = model
        .parameters()
        .iter()
        .map(|parameter| format!("{}{:?}", parameter.name, parameter.shape).replace(' ', ""))
        .collect();
    let expected = "
        embedding.weight[10,8] positions.weight[16,8]
        layers.0.attention_norm.weight[8] layers.0.attention_norm.bias[8]
        layers.0.attention.q.weight[8,8] layers.0.attention.q.bias[8]
        layers.0.attention.k.weight[4,8] layers.0.attention.k.bias[4]
        layers.0.attention.v.weight[4,8] layers.0.attention.v.bias[4] layers.0.attention.o.weight[8,8]
        layers.0.mlp_norm.weight[8] layers.0.mlp_norm.bias[8]
        layers.0.mlp.up.weight[12,8] layers.0.mlp.down.weight[8,12]
        layers.1.attention_norm.weight[8] layers.1.attention_norm.bias[8]
        layers.1.attention.q.weight[12,8] layers.1.attention.k.weight[12,8] layers.1.attention.v.weight[12,8]
        layers.1.attention.q_norm.weight[6] layers.1.attention.k_norm.weight[6] layers.1.attention.o.weight[8,12]
        layers.1.mlp_norm.weight[8] layers.1.mlp_norm.bias[8]
        layers.1.mlp.gate.weight[12,8] layers.1.mlp.gate.bias[12] layers.1.mlp.up.weight[12,8] layers.1.mlp.up.bias[12]
        layers.1.mlp.down.weight[8,12] layers.1.mlp.down.bias[8]
        norm.weight[8] norm.bias[8] lm.bias[10]";
    assert_eq!(listed, expected.split_whitespace().collect::<Vec<_>>());
    // The critic loses the 10 biases of `lm`, and gains 8 weights and a bias.
    assert_eq!(
        (model.parameter_count(), model.parameter_count_with(&[Head::Value])),
        (Some(1414), Some(1413))
    );
}

#[track_caller]
fn selected(selector: &str) -> Vec<String> {
    let spec = parse(&format!("{MIXED}train {{ freeze = [{selector}] }}"));
    let all = spec.model.parameters_with(&[Head::Lm, Head::Value]);
    all.into_iter()
        .filter(|parameter| spec.treatment(parameter).frozen)
        .map(|parameter| parameter.name)
        .collect()
}

#[test]
fn selectors() {
    assert_eq!(selected("embeddings"), ["embedding.weight", "positions.weight"]);
    assert_eq!(selected("norm, value.bias"), ["norm.weight", "norm.bias", "value.bias"]);
    assert_eq!(
        selected("layers[-1].attention.q"),
        ["layers.2.attention.q.weight", "layers.2.attention.q.bias"]
    );
    assert_eq!(selected("layers[b].attention.q"), ["layers.1.attention.q.weight"]);
    assert_eq!(
        selected("layers[..-1].mlp.up.matrices"),
        ["layers.0.mlp.up.weight", "layers.1.mlp.up.weight"]
    );
    assert_eq!(
        selected("layers[1..].mlp_norm.norms"),
        ["layers.1.mlp_norm.weight", "layers.2.mlp_norm.weight"]
    );
    assert_eq!(selected("attention.k.biases"), ["layers.0.attention.k.bias", "layers.2.attention.k.bias"]);
    for name in selected("all") {
        assert_eq!(selected(&name), [name.as_str()]);
    }
}

#[test]
fn later_groups_override_earlier_ones_setting_by_setting() {
    let spec = parse(&spec_with(
        "train {
           group layers[..2], embedding { lr_scale = 0.5 }
           group layers[1] { weight_decay = 0.2 }
           group layers[1].mlp { lr_scale = 2 }
           group norm { weight_decay = default }
         }",
    ));
    let of = |name: &str| {
        let treatment =
            spec.treatment(spec.model.parameters().iter().find(|parameter| parameter.name == name).unwrap());
        (treatment.lr_scale, treatment.decay)
    };
    assert_eq!(of("embedding.weight"), (0.5, Decay::Default));
    assert_eq!(of("layers.0.mlp_norm.weight"), (0.5, Decay::Fixed(0.0)));
    assert_eq!(of("layers.1.mlp_norm.weight"), (0.5, Decay::Fixed(0.2)));
    assert_eq!(of("layers.1.mlp.up.weight"), (2.0, Decay::Fixed(0.2)));
    assert_eq!(of("layers.2.mlp.up.weight"), (1.0, Decay::Default));
    assert_eq!(of("norm.weight"), (1.0, Decay::Default));
}

#[test]
fn recompute_by_layer() {
    let spec = parse(&spec_with(
        "train { recompute layers[..3] = full, recompute layers[1] = none, recompute = auto }",
    ));
    assert_eq!([0, 1, 2, 3].map(|layer| spec.recompute(layer).name()), ["full", "none", "full", "auto"]);
}

#[test]
fn the_printer_finds_derived_blocks_and_repeats() {
    let source = r#"model "my-model" {
  vocab = 100
  hidden = 64
  positions = rope(theta = 10000)
  norm = rms(eps = 1e-5)
  block full { attention = mha(heads = 4), mlp = swiglu(128) }
  block local : full { attention.window = 8 }
  layers = [full * 2, [local * 3, full] * 4]
  head lm { tied = true }
}

train { seq = 64, head_scratch = 256 MiB }
"#;
    assert_eq!(print(&parse(source)), source);
}
