//! Seeded properties: any valid spec prints and parses back, and damaged text never panics.

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use shardwright_spec::*;

/// A spec's later choices depend on its earlier ones, so they are drawn one by one.
struct Random(TestRng);

impl Random {
    fn new(seed: u16) -> Self {
        Random(TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(16)))
    }

    fn next(&mut self) -> u64 {
        self.0.next_u64()
    }

    fn upto(&mut self, most: u64) -> u64 {
        1 + self.next() % most
    }

    fn flag(&mut self) -> bool {
        self.upto(2) == 1
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.next() as usize % choices.len()].clone()
    }

    fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.flag().then(|| make(self))
    }

    fn several<T>(&mut self, least: u64, most: u64, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..least + self.next() % (most - least + 1)).map(|_| make(self)).collect()
    }

    /// Above 0 and below 1, with all 53 bits in use.
    fn fraction(&mut self) -> f64 {
        self.upto((1 << 53) - 1) as f64 / (1u64 << 53) as f64
    }

    fn positive(&mut self) -> f64 {
        let any = self.fraction() * self.pick(&[1e-12, 1.0, 1e6, 1e20]);
        self.pick(&[any, 1.0, 1e-5, 30.0])
    }

    fn choice<T: Clone>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Choice<T> {
        let fixed = Choice::Fixed(make(self));
        self.pick(&[Choice::Unnamed, Choice::Auto, fixed])
    }
}

fn positions(r: &mut Random) -> Positions {
    let (factor, original_positions) = (1.0 + r.positive(), r.upto(9000));
    let attention_factor = r.maybe(Random::positive);
    let mscale = r.maybe(|r| (r.positive(), r.positive())).filter(|_| attention_factor.is_none());
    let (beta_fast, beta_slow, truncate) = (r.pick(&[32.0, 7.5]), r.pick(&[1.0, 2.0]), r.flag());
    let yarn = Yarn { factor, original_positions, attention_factor, mscale, beta_fast, beta_slow, truncate };
    let (low_freq_factor, high_freq_factor) = (r.pick(&[1.0, 0.5]), r.pick(&[4.0, 2.5]));
    let llama3 = RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_positions };
    let rope = Positions::Rope(Rope {
        theta: 2.0 + r.positive(),
        rotary: r.pick(&[Rotary::Fraction(1.0), Rotary::Fraction(0.5), Rotary::Dims(2)]),
        scaling: r.pick(&[
            RopeScaling::None,
            RopeScaling::Linear { factor },
            llama3,
            RopeScaling::Yarn(yarn),
        ]),
    });
    r.pick(&[rope.clone(), rope, Positions::Learned { count: 512 }, Positions::None])
}

fn optional(value: Option<impl ToString>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}

fn real(r: &mut Random) -> String {
    format!("{:?}", r.positive())
}

/// Its call, still open.
fn attention(r: &mut Random, positions: &Positions) -> String {
    let (kv_heads, scale) = (r.upto(4), optional(r.maybe(real)));
    if matches!(positions, Positions::Rope(Rope { rotary: Rotary::Fraction(1.0), .. })) && r.flag() {
        let (q_rank, [kv_rank, nope_dim, value_dim]) =
            (optional(r.maybe(|r| r.upto(99))), [(); 3].map(|()| r.upto(99)));
        return format!(
            "mla({kv_heads}, q_rank = {q_rank}, kv_rank = {kv_rank}, nope_dim = {nope_dim}, rope_dim = {}, \
             value_dim = {value_dim}, interleaved = {}, scale = {scale}",
            2 * r.upto(8),
            r.flag()
        );
    }
    let flags =
        ["qk_norm", "qkv_bias", "output_bias"].map(|name| format!("{name} = {}", r.flag())).join(", ");
    format!(
        "gqa({}, kv_heads = {kv_heads}, head_dim = {}, {flags}, scale = {scale}",
        kv_heads * r.upto(2),
        8 * r.upto(4)
    )
}

fn moe(r: &mut Random) -> String {
    let aux = format!("balance = aux({}, per = {})", real(r), r.pick(&["sequence", "batch"]));
    let options = [
        r.pick(&[&aux, "balance = bias(0.01)", "selection_bias = true"]).into(),
        format!("router = {}", r.pick(&["softmax", "sigmoid", "softplus"])),
        format!("groups = 4, top_groups = {}, group_score = {}", r.upto(4), r.pick(&["max", "top_two"])),
        format!("normalize = true, scale = {}", real(r)),
        format!("shared_ffn = {}, shared_gate = {}", r.upto(99), r.flag()),
        "z_loss = 1e-3, capacity = 1.25".into(),
        "activation = gelu_gate(tanh = true), bias = true".into(),
    ];
    let options: String = options.iter().filter(|_| r.flag()).map(|option| format!(", {option}")).collect();
    format!("moe({}, top_k = {}, ffn = {}{options})", 8 * r.upto(4), r.upto(2), r.upto(99))
}

/// Blocks have a meaning only in a model.
fn written(hidden: u64, positions: &Positions, norm: Norm, blocks: &str) -> Spec {
    let mut plain = crate::parse(&crate::model_with("head value {}"));
    (plain.model.hidden, plain.model.positions, plain.model.norm) = (hidden, positions.clone(), norm);
    let text = print(&plain);
    let start = &text[..text.find("  block ").unwrap()];
    crate::parse(&format!("{start}{blocks}\nlayers = [dense] }}"))
}

fn loss(text: &str, head: &str) -> Loss {
    let role = format!("role r {{ heads = [{head}], loss = {text} }}");
    crate::parse(&(crate::model_with("head value {}") + &role)).roles.remove(0).loss
}

fn model(r: &mut Random) -> Model {
    let (hidden, positions) = (32 * r.upto(3), positions(r));
    let norm = Norm { kind: r.pick(&[NormKind::Rms, NormKind::Layer]), eps: r.positive() };
    let attentions = [attention(r, &positions), attention(r, &positions)];
    let mlps = [
        format!("swiglu({}, bias = {})", 8 * r.upto(12), r.flag()),
        format!("gelu({}, bias = {}, tanh = {})", 8 * r.upto(12), r.flag(), r.flag()),
        moe(r),
    ];
    let names = &["dense", "layers", "hidden", "none"][..r.upto(4) as usize];
    let block = |name: &&str| {
        let window = optional(r.maybe(|r| r.upto(2)));
        format!(
            "block {name} {{ attention = {}, window = {window}), mlp = {} }}
",
            r.pick(&attentions),
            r.pick(&mlps)
        )
    };
    let blocks = written(hidden, &positions, norm, &names.iter().map(block).collect::<String>()).model.blocks;
    let pattern = |r: &mut Random| {
        r.several(1, 5, |r| BlockId(r.next() as usize % names.len())).repeat(r.upto(4) as usize)
    };
    let [embedding, attention, residual, value] = [(); 4].map(|()| r.pick(&[0.0, 0.0, 0.1]));
    Model {
        pretrained: r.pick(&[
            Pretrained::No,
            Pretrained::Yes,
            Pretrained::of("owner/name"),
            Pretrained::of("a\"b"),
        ]),
        dropout: Dropout { embedding, attention, residual, value },
        name: r.pick(&["m", "model", "", "Qwen/Qwen3-0.6B", "{ # ü"]).into(),
        family: r.maybe(|r| r.pick(hf::families())),
        vocab: r.upto(200_000),
        hidden,
        init_std: r.positive(),
        max_positions: if let Positions::Learned { count } = positions {
            Some(count)
        } else {
            r.maybe(|r| r.upto(9000))
        },
        positions,
        norm,
        own_norm: None,
        embedding: None,
        blocks,
        layers: r.several(1, 3, pattern).concat(),
        lm_head: LmHead {
            tied: r.flag(),
            bias: r.flag(),
            logits: r.maybe(Random::positive).map(soft_cap),
            pad_multiple: r.maybe(|r| r.upto(256)),
        },
        value_head: r.flag(),
        mtp: r.maybe(|r| Mtp {
            depth: r.upto(3) as usize,
            block: BlockId(r.next() as usize % names.len()),
            weight: r.positive(),
            detach: r.flag(),
            own_mask: r.flag(),
        }),
        lora: None,
    }
}

/// Layers that include `layer`.
fn layers(r: &mut Random, model: &Model, layer: usize) -> Layers {
    let (at, count) = (layer as i64, model.layers.len() as i64);
    let index = r.pick(&[at, at - count]);
    let range = Layers::Range {
        start: r.maybe(|_| index),
        end: r.maybe(|r| at + r.upto((count - at) as u64) as i64),
    };
    r.pick(&[Layers::Index(index), range, Layers::Block(model.layers[layer])])
}

/// A selector that matches some parameter.
fn selector(r: &mut Random, model: &Model) -> Selector {
    let parameter = r.pick(&model.parameters_with(&model.heads()));
    selector_of(r, model, &parameter)
}

fn selector_of(r: &mut Random, model: &Model, parameter: &Parameter) -> Selector {
    let mtp = parameter.depth.map(|depth| Layers::Mtp(r.maybe(|_| depth)));
    Selector {
        layers: mtp.or(parameter.layer.and_then(|layer| r.maybe(|r| layers(r, model, layer)))),
        path: parameter.local_name().split('.').take(r.next() as usize % 4).map(String::from).collect(),
        kind: r.maybe(|_| parameter.kind),
    }
}

fn train(r: &mut Random, model: &Model) -> Train {
    let warmup = r.pick(&[0, 10]);
    let curve = r.pick(&[
        Curve::Linear,
        Curve::Cosine,
        Curve::Wsd { cooldown: None },
        Curve::Wsd { cooldown: Some(1) },
    ]);
    let decaying =
        Schedule { curve, warmup, steps: r.maybe(|r| 10 + r.upto(999)), floor: r.pick(&[0.0, 0.1]) };
    let adamw = |r: &mut Random| AdamW {
        lr: r.maybe(Random::positive),
        betas: (r.fraction(), 0.999),
        eps: r.positive(),
        weight_decay: r.positive(),
        eight_bit: r.flag(),
    };
    let group = |r: &mut Random| {
        let decay = r.maybe(|r| r.pick(&[Decay::Default, Decay::Fixed(0.0), Decay::Fixed(0.3)]));
        let lr_scale = r.maybe(Random::positive).or(decay.is_none().then_some(0.0));
        Group { selectors: r.several(1, 3, |r| selector(r, model)), lr_scale, decay }
    };
    Train {
        seq: r.maybe(|r| r.upto(512)),
        micro_batch: r.maybe(|r| r.upto(4)).map_or(Choice::Auto, Choice::Fixed),
        global_batch: r.maybe(|r| 4 * r.upto(64)),
        optimizer: r.maybe(adamw).unwrap_or_default(),
        muon: r.pick(&[None, Some(0.95), Some(0.5)]),
        clip: r.maybe(Random::positive),
        schedule: r.pick(&[Some(decaying), Some(Schedule { warmup, ..Schedule::default() }), None]),
        recompute: r.maybe(|r| r.pick(&Recompute::ALL)),
        recompute_rules: r
            .several(0, 2, |r| (layers(r, model, model.layers.len() / 2), r.pick(&Recompute::ALL))),
        head_scratch_bytes: r.upto(1024) << r.pick(&[0, 10, 20, 30]),
        groups: r.several(0, 3, group),
        freeze: r.several(0, 6, |r| selector(r, model)),
    }
}

fn lora(r: &mut Random, model: &Model) -> Lora {
    let adaptable: Vec<_> = model.parameters().into_iter().filter(Parameter::adaptable).collect();
    let target = |r: &mut Random| {
        let parameter = r.pick(&adaptable);
        selector_of(r, model, &parameter)
    };
    Lora {
        dropout: r.pick(&[0.0, 0.05]),
        rank: r.upto(64),
        alpha: r.positive(),
        targets: r.several(1, 2, target),
        train: r.several(0, 2, |r| selector(r, model)),
    }
}

fn precision(r: &mut Random, model: &Model) -> Precision {
    if r.upto(4) == 1 {
        return Precision { default: Compute::Fp32, ..Precision::default() };
    }
    let compute = |r: &mut Random| {
        let delayed = Recipe::Delayed { history: r.upto(2000), margin: r.next() % 3 };
        let blockwise = Recipe::Blockwise { power_of_two: r.flag() };
        let recipe = r.pick(&[Recipe::Tensorwise, delayed, blockwise, Recipe::Mxfp8]);
        r.maybe(|r| Fp8 { recipe, gradients: r.pick(&[Fp8Format::E4m3, Fp8Format::E5m2]) })
            .map_or(Compute::Bf16, Compute::Fp8)
    };
    let modules: Vec<_> = model
        .modules(&model.heads())
        .into_iter()
        .filter(|one| one.adaptable() && one.shape.iter().all(|side| side % 8 == 0))
        .collect();
    let rule = |r: &mut Random| {
        let module = r.pick(&modules);
        let path = module.local_name().split('.').map(String::from).collect();
        (Selector { path, ..selector_of(r, model, &module) }, compute(r))
    };
    let precision = Precision {
        default: compute(r),
        rules: r.several(0, 3.min(modules.len() as u64), rule),
        state: r.pick(&[State::Fp32, State::Bf16]),
        fp8_gather: false,
        base: r.maybe(|r| r.pick(&Base::ALL).1),
        mxfp4_experts: r.flag(),
    };
    Precision { fp8_gather: r.flag() && precision.names_fp8(), ..precision }
}

fn roles(r: &mut Random, model: &Model) -> Vec<Role> {
    let temperature = r.positive();
    let policy = format!(
        "{}(clip_low = {:?}, kl = {}, entropy = {}, importance_weights = {}, temperature = {temperature:?})",
        r.pick(&["ppo", "grpo"]),
        r.fraction(),
        r.pick(&[0.0, 0.04]),
        r.pick(&[0.0, 0.01]),
        r.flag()
    );
    let losses = [
        Loss::CrossEntropy { z_loss: r.positive(), label_smoothing: r.fraction() },
        loss(&policy, "lm"),
        Loss::Dpo { beta: r.positive() },
        Loss::Distill(Distill { top_k: r.upto(model.vocab), temperature, cross_entropy: r.fraction() }),
        Loss::Custom { temperature },
    ];
    let replay_routing = model.blocks_with(&[]).any(|block| block.mixture().is_some());
    let policy =
        Role { name: "policy".into(), loss: r.pick(&losses), replay_routing, ..model.implied_role() };
    let mut roles = vec![r.pick(&[Role::actor(), model.implied_role(), policy.clone(), policy])];
    let critic = |r: &mut Random| Role {
        loss: loss(&format!("value_mse({})", optional(r.maybe(real))), "value"),
        ..Role::critic()
    };
    roles.extend(r.maybe(critic).filter(|_| model.value_head));
    roles.extend(r.maybe(|_| Role {
        name: "teacher".into(),
        loss: Loss::None { temperature, top_k: 0 },
        ..Role::actor()
    }));
    roles
}

fn spec(r: &mut Random) -> Spec {
    let mut model = model(r);
    model.lora = r.maybe(|r| lora(r, &model));
    let roles = roles(r, &model);
    let (terms, metrics) = (roles[0].terms(&model), roles[0].metrics(&model));
    let assertions = Assertions {
        reaches: r.several(0, 1, |r| Reach {
            term: r.pick(&terms),
            within: r.several(0, 2, |r| selector(r, &model)),
        }),
        bounds: r.several(0, 2, |r| Bound {
            metric: r.pick(&metrics),
            comparison: r.pick(&Comparison::ALL),
            limit: r.positive() - 1.0,
        }),
    };
    let [tp, pp, vpp, cp, ep, etp, dp] = [(); 7].map(|()| r.choice(|r| r.upto(64)));
    Spec {
        definitions: Vec::new(),
        roles,
        precision: precision(r, &model),
        assertions,
        train: train(r, &model),
        cluster: Cluster { gpus: r.maybe(|r| r.upto(16_384)), gpu: r.maybe(|_| "h100-80gb".into()) },
        parallel: Parallel {
            tp,
            sp: r.choice(Random::flag),
            pp,
            vpp,
            cp,
            ep,
            etp,
            dp,
            zero: r.choice(|r| r.next() % 4),
            replicas: r.choice(|r| r.upto(8)),
            zero_bubble: r.choice(Random::flag),
            stage_layers: r.maybe(|_| vec![1, 0, model.layers.len() as u64 - 1]),
        },
        model,
    }
}

#[test]
fn printing_round_trips() {
    for seed in 0..500 {
        let spec = spec(&mut Random::new(seed));
        let text = print(&spec);
        assert_eq!(parse("printed.sw", &text), Ok(spec), "seed {seed}:\n{text}");
    }
}

#[test]
fn damaged_text_is_refused_with_a_message_or_round_trips() {
    let pieces = [
        "", "{", "}", "(", ")", "[", "]", ",", "=", ":", ".", "..", "*", "-", "\"", "#", "\n", "\r", "\t",
        "0", "1e99", "é", "\0", " none ",
    ];
    let (mut accepted, mut refused) = (0, 0);
    for seed in 0..3000 {
        let r = &mut Random::new(seed);
        let mut text: Vec<char> = print(&spec(r)).chars().collect();
        for _ in 0..r.pick(&[1, 1, 1, 3]) {
            let start = r.next() as usize % text.len();
            let end = text.len().min(start + r.pick(&[0, 1, 5, 30]));
            text.splice(start..end, r.pick(&pieces).chars());
        }
        text.truncate(if r.upto(10) == 1 { r.upto(text.len() as u64) as usize } else { text.len() });
        match parse("damaged.sw", &String::from_iter(text)) {
            Ok(spec) => {
                assert_eq!(parse("printed.sw", &print(&spec)), Ok(spec), "seed {seed}");
                accepted += 1;
            }
            Err(errors) => {
                assert!(errors.to_string().starts_with("error: "), "seed {seed}");
                refused += 1;
            }
        }
    }
    assert!(accepted > 50 && refused > 1500, "{accepted} accepted and {refused} refused");
}
