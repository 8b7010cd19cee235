//! Seeded models, layouts and data. Sizes are often equal, so that one dimension or axis mistaken for another shows.

use shardwright::runtime::{Example, IGNORE};
use shardwright_plan::Offload;
use shardwright_planner::{ComputeChoice, Overrides, gpu};
use shardwright_runtime::random::Key;
use shardwright_spec::Recompute;

const MAX_RANKS: u32 = 16;

pub struct Random {
    key: Key,
    drawn: u64,
    /// Whether its models have layers of their own.
    has_layers: bool,
    /// Whether their loss is a smooth function of the weights, whose slope is the gradient.
    pub is_smooth: bool,
    /// Whether it has the mixers and experts of today's families.
    is_hybrid: bool,
    /// Context parallelism, with rows so long that windows and convolutions take a halo.
    has_halos: bool,
    /// With those, recurrent layers on links so slow that they send their states.
    has_states: bool,
    /// Tensor parallelism, with rows that its collectives can take in chunks.
    has_tp_chunks: bool,
    /// Whether its experts' widths may be padded, which needs an activation that keeps zeros.
    pads_experts: bool,
}

/// Convolutions over a dimension that no rank splits, and over one that is split and padded.
const FILTERED: &str = "
layer filtered(ffn) {
  dim f = split(ffn)
  let mixed = convolve(x, taps = 3)
  let up = linear(x + mixed, [f])
  let filter = convolve(up, taps = 2, activation = silu)
  let down = linear(up + filter, [hidden])
  out = down
}
";

pub struct Case {
    pub source: String,
    pub single: Overrides,
    pub parallel: Overrides,
    /// The examples of each step.
    pub steps: Vec<Vec<Example>>,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Random {
            key: Key::new(seed, "layouts"),
            drawn: 0,
            has_layers: false,
            is_smooth: false,
            is_hybrid: false,
            has_halos: false,
            has_states: false,
            has_tp_chunks: false,
            pads_experts: false,
        }
    }

    pub fn with_layers(seed: u64) -> Self {
        Random { key: Key::new(seed, "layers"), has_layers: true, ..Random::new(seed) }
    }

    pub fn hybrid(seed: u64) -> Self {
        Random { key: Key::new(seed, "hybrids"), is_hybrid: true, ..Random::new(seed) }
    }

    pub fn with_halos(seed: u64) -> Self {
        Random { key: Key::new(seed, "halos"), has_halos: true, ..Random::hybrid(seed) }
    }

    pub fn with_states(seed: u64) -> Self {
        Random { key: Key::new(seed, "states"), has_states: true, ..Random::with_halos(seed) }
    }

    pub fn with_tp_chunks(seed: u64) -> Self {
        let models = [Random::new, Random::with_layers, Random::hybrid][seed as usize % 3];
        Random { key: Key::new(seed, "chunks"), has_tp_chunks: true, ..models(seed) }
    }

    pub fn smooth(seed: u64) -> Self {
        Random { is_smooth: true, ..Random::with_layers(seed) }
    }

    /// Whether a part is to be the spec's own.
    fn own(&mut self) -> bool {
        self.has_layers && self.flag()
    }

    pub fn below(&mut self, bound: u32) -> u32 {
        self.drawn += 1;
        (self.key.bits(self.drawn) % u64::from(bound)) as u32
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u32) as usize]
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 0
    }

    fn divisor(&mut self, number: u32) -> u32 {
        self.pick(&(1..=number).filter(|&by| number.is_multiple_of(by)).collect::<Vec<_>>())
    }

    pub fn case(&mut self) -> Case {
        let [tp, cp, pp, dp] = loop {
            let mut sizes = [(); 4].map(|()| self.pick(&[1, 1, 2, 2, 3, 4]));
            if self.has_halos {
                sizes[1] = self.pick(&[2, 3, 4, 6, 8]);
            }
            if (2..=MAX_RANKS).contains(&sizes.iter().product()) && (sizes[0] > 1 || !self.has_tp_chunks) {
                break sizes;
            }
        };
        let vpp = if pp > 1 { self.pick(&[1, 1, 2, 3]) } else { 1 };
        let (sp, zero) = (tp > 1 && self.flag(), self.below(4) as u8);
        let layers = (pp * vpp).saturating_sub(2).max(1) + self.below(4);
        let layers = if self.is_smooth { 2 } else { layers };
        let replicas = if zero > 0 && dp.is_multiple_of(2) { self.pick(&[1, 2]) } else { 1 };
        let experts = self.flag().then(|| {
            let etp = self.divisor(tp * cp * dp / replicas);
            [self.divisor(tp * cp * dp / replicas / etp), etp]
        });
        self.pads_experts = experts.is_some_and(|[_, etp]| etp > 1);
        let chunks = if self.has_tp_chunks { self.pick(&[2, 3, 4]) } else { 1 };
        let unit = 2 * chunks * cp * if sp || experts.is_some() { tp } else { 1 };
        let least = if self.has_halos { cp * if self.has_states { 32 } else { 10 } } else { 6 };
        let seq = unit * (least + self.below(12)).div_ceil(unit);
        let vocab = self.pick(&[16, 67, 128, 301]);
        let single =
            Overrides { seq: Some(seq.into()), precision: Some(ComputeChoice::Fp32), ..Overrides::default() };
        let micro_batch = self.pick(&[1, 1, 2, 3]);
        let mut parallel = Overrides {
            tp: Some(tp),
            sp: Some(sp),
            cp: Some(cp),
            pp: Some(pp),
            vpp: Some(vpp),
            dp: Some(dp),
            zero: Some(zero),
            replicas: Some(replicas),
            ep: experts.map(|[ep, _]| ep),
            etp: experts.map(|[_, etp]| etp),
            zero_bubble: Some(pp > 1 && self.flag()),
            stage_layers: (pp > 1 && !self.is_smooth && self.flag())
                .then(|| self.stage_layers(layers, pp * vpp)),
            micro_batch: Some(micro_batch.into()),
            recompute: Some(self.pick(&[
                Recompute::None,
                Recompute::Most,
                Recompute::Selective,
                Recompute::Full,
            ])),
            fusion: Some(self.below(4) > 0),
            ..single.clone()
        };
        // The first step leaves ranks without a row, and the others overfill the pipeline by differing amounts.
        let rows = [
            1 + self.below(dp),
            dp * micro_batch * (pp + 1) + self.below(3),
            1 + self.below(dp * micro_batch * 2 * pp),
        ];
        let steps = rows.map(|rows| self.examples(rows, seq, vocab)).into();
        let mut source = self.spec(vocab, layers, tp, experts.map(|[ep, _]| ep), seq);
        if self.flag() && (!self.has_halos || self.flag()) {
            let rates = "dropout { embedding = 0.1, attention = 0.2, residual = 0.1, value = 0.1 }";
            source = source.replace("head value {}", &format!("head value {{}}\n {rates}"));
            source = source.replace("alpha = 5", "alpha = 5, dropout = 0.2");
        }
        if self.flag() {
            parallel.offload = Some(Offload::of([(); 4].map(|()| self.below(3) > 0)));
        }
        if parallel.recompute == Some(Recompute::Full) || self.below(6) == 0 {
            (parallel.recompute, parallel.chunk_tokens) =
                (Some(Recompute::Full), self.pick(&[None, Some(8), Some(8)]));
        }
        // Nodes so small that the experts span two of them, or four.
        if let Some([ep, etp]) = experts.filter(|[ep, _]| ep.is_multiple_of(2)) {
            let mut profile = (*gpu::find(gpu::DEFAULT).expect("it is built in")).clone();
            profile.node_gpus = ep * etp / if ep.is_multiple_of(4) && etp > 1 { 4 } else { 2 };
            parallel.gpu_profile = Some(profile);
        }
        if self.has_states {
            let profile = parallel
                .gpu_profile
                .get_or_insert_with(|| (*gpu::find(gpu::DEFAULT).expect("it is built in")).clone());
            profile.node_gpus = profile.node_gpus.min(tp);
        }
        let talks = tp * cp > 1 || experts.is_some_and(|sizes| sizes != [1, 1]);
        if talks && parallel.offload.is_none() && self.below(3) > 0 && !self.has_tp_chunks {
            (parallel.overlap, parallel.zero_bubble) = (Some(true), None);
        }
        if self.has_tp_chunks {
            (parallel.tp_chunks, parallel.chunk_tokens) = (Some(chunks), None);
            let spec = shardwright_spec::parse("random.sw", &source).expect("it is valid");
            if shardwright_planner::compile(&spec, &parallel)
                .is_err_and(|why| why.to_string().contains("no GEMM"))
            {
                return self.case();
            }
        }
        Case { source, single, parallel, steps }
    }

    fn stage_layers(&mut self, layers: u32, parts: u32) -> Vec<u32> {
        let mut counts: Vec<_> = (0..parts).map(|part| u32::from(part > 0 && part < parts - 1)).collect();
        (parts - 2..layers).for_each(|_| counts[self.below(parts) as usize] += 1);
        counts
    }

    fn attention(&mut self, tp: u32, may_be_latent: bool) -> String {
        if may_be_latent && self.flag() {
            return format!(
                "mla(heads = {}, q_rank = {}, kv_rank = 16, nope_dim = 8, rope_dim = 8, value_dim = {}, interleaved = {})",
                tp * self.pick(&[1, 2, 3]),
                self.pick(&["none", "16", "24"]),
                self.pick(&[8, 16, 24]),
                self.flag(),
            );
        }
        // Key heads that the ranks divide, or that several of them share.
        let kv_heads = self.pick(&[tp, 2 * tp, 3 * tp, 1, if tp.is_multiple_of(2) { tp / 2 } else { tp }]);
        let heads = kv_heads.max(tp) * self.pick(&[1, 2, 3]);
        if self.is_hybrid {
            return self.mixer(heads, kv_heads);
        }
        if self.own() {
            return format!("own_attention(heads = {heads}, kv_heads = {kv_heads})");
        }
        format!(
            "gqa(heads = {heads}, kv_heads = {kv_heads}, head_dim = 8, qk_norm = {}, qkv_bias = {}, output_bias = {}, window = {})",
            self.flag(),
            self.flag(),
            self.flag(),
            self.pick(&["none", "none", "5"]),
        )
    }

    /// One of those that today's families have.
    fn mixer(&mut self, heads: u32, kv_heads: u32) -> String {
        let (value_dim, taps, flag) = (self.pick(&[8, 16]), self.pick(&[2, 4]), self.flag());
        let (sizes, window) = (
            format!("{heads}, kv_heads = {kv_heads}, head_dim = {}", self.pick(&[8, 8, 6, 12])),
            if self.has_halos { self.pick(&["2", "3", "5"]) } else { self.pick(&["none", "5"]) },
        );
        match self.below(if self.has_states { 5 } else { 11 }) {
            0..3 => format!(
                "gated_delta(key_heads = {kv_heads}, value_heads = {heads}, key_dim = 8, value_dim = {value_dim}, taps = {taps}, eps = 0.01)"
            ),
            3..5 => format!(
                "mamba2({heads}, head_dim = {value_dim}, groups = {kv_heads}, state = 8, taps = {taps}, bias = {}, norm_by_group = {flag}, eps = 0.01)",
                self.flag()
            ),
            5 => format!("short_conv({taps}, bias = {flag})"),
            6 => format!("sink_gqa({sizes}, bias = {flag}, window = {window})"),
            7 => format!("gqa({sizes}, window = {window}, cap = 0.5, interleaved = {flag})"),
            8 => {
                format!(
                    "chunked_gqa({sizes}, chunk = {}, {})",
                    self.pick(&[3, 5]),
                    if flag { "qk_norm = true, eps = 0.01" } else { "bias = true" }
                )
            }
            9 => format!("tempered_gqa({sizes}, growth = 0.5, period = 3, window = {window})"),
            _ => format!("value_norm_gqa({sizes}, keys_as_values = {flag}, eps = 0.3, window = {window})"),
        }
    }

    /// A mixture if `ep` is given.
    fn mlp(&mut self, ep: Option<u32>) -> String {
        let ffn = self.pick(&[16, 24, 96]);
        let Some(ep) = ep else {
            if self.is_hybrid && self.flag() {
                return format!("filtered({ffn})");
            }
            if self.has_layers {
                return self
                    .pick(&["own_mlp(F)", "own_mlp(F)", "glu(F, activation = own_gate)"])
                    .replace('F', &ffn.to_string());
            }
            return format!("{}({ffn}, bias = {})", self.pick(&["swiglu", "swiglu", "gelu"]), self.flag());
        };
        let experts = ep * (4u32.div_ceil(ep) + self.below(3));
        // So many get no message each.
        let experts = if !self.is_smooth && ep > 1 && (ffn, experts) == (16, 4) { 68 } else { experts };
        // A choice among experts is no smooth function.
        let top_k = if self.is_smooth { experts } else { 1 + self.below(3) };
        let own = [
            if self.pads_experts { ", activation = own_padded_gate" } else { ", activation = own_gate" },
            ", bias = true",
            ", router_bias = true",
        ]
        .map(|own| if self.own() { own } else { "" })
        .concat();
        if self.is_hybrid && self.below(4) == 0 {
            return format!("normed_moe({experts}, top_k = {}, ffn = {ffn})", top_k + 1);
        }
        let kinds = [
            "",
            ", gated = false, activation = relu_squared",
            ", bias = true",
            ["", ", weighs_input = true"][usize::from(top_k == 1)],
        ];
        let own = own + if self.is_hybrid { self.pick(&kinds) } else { "" };
        let groups = if !self.is_smooth && experts.is_multiple_of(2) && experts >= 6 && self.flag() {
            ", groups = 2, top_groups = 1, group_score = top_two"
        } else {
            ""
        };
        format!(
            "moe({experts}, top_k = {top_k}, ffn = {ffn}, router = {}, normalize = {}, scale = 1.5, balance = {}, z_loss = {}, \
             capacity = {}{groups}{own}{})",
            if self.own() { "own_score" } else { self.pick(&["softmax", "sigmoid"]) },
            top_k > 1 && self.flag(),
            self.pick(&[
                "none",
                "aux(0.1, per = sequence)",
                "aux(0.1, per = batch)",
                "bias(0.01)",
                "bias(0.01)"
            ]),
            self.pick(&[0.0, 0.01]),
            self.pick(&[1.0, 1.25, 4.0]),
            self.pick(&["", ", shared_ffn = 24", ", shared_ffn = 16, shared_gate = true"]),
        )
    }

    /// The role's settings, and the MTP head if it has one.
    fn role(&mut self) -> (String, String) {
        let entropy = format!(
            "cross_entropy(z_loss = {}, label_smoothing = {})",
            self.pick(&[0.0, 0.0, 0.01]),
            self.pick(&[0.0, 0.0, 0.1])
        );
        let others = [
            "ppo(kl = 0.1, entropy = 0.05, importance_weights = true, temperature = 0.8)",
            "grpo",
            "dpo",
            "distill(top_k = 7, temperature = 2, cross_entropy = 0.3)",
            "custom(temperature = 1.3)",
            "none(top_k = 16)",
            "value_mse(clip = 0.3)",
            "value_mse",
        ];
        let loss = if self.below(3) == 0 { &entropy } else { self.pick(&others) };
        let loss = if self.own() {
            "own_loss"
        } else if self.is_smooth {
            &entropy
        } else {
            loss
        };
        let (heads, mtp) = match loss {
            _ if loss.starts_with("value") || (loss.starts_with("custom") && self.flag()) => {
                ("value", String::new())
            }
            _ if loss.starts_with("none") || self.flag() => ("lm", String::new()),
            _ => {
                let (depth, block, detach, own_mask) =
                    (1 + self.below(3), self.pick(&["a", "b"]), self.flag() && !self.is_smooth, self.flag());
                (
                    "lm, mtp",
                    format!(
                        "head mtp {{ depth = {depth}, block = {block}, detach = {detach}, own_mask = {own_mask} }}"
                    ),
                )
            }
        };
        let loss = if heads == "value" && loss.starts_with("custom") { "custom" } else { loss };
        (format!("heads = [{heads}], loss = {loss}"), mtp)
    }

    fn spec(&mut self, vocab: u32, layers: u32, tp: u32, ep: Option<u32>, seq: u32) -> String {
        let learned = format!("learned({seq})");
        let positions = self.pick(&["rope", "rope", "rope(dims = 4)", &learned]);
        let sure = self.below(layers);
        let layers: Vec<_> =
            (0..layers).map(|at| if at == sure { "b" } else { self.pick(&["a", "b"]) }).collect();
        let [a, b] = [None, ep].map(|ep| {
            let wiring = if self.own() { "wiring = own_wiring, " } else { "" };
            format!("{wiring}attention = {}, mlp = {}", self.attention(tp, positions == "rope"), self.mlp(ep))
        });
        let (mut role, mtp) = self.role();
        if ep.is_some() && vocab % 2 == 1 && !self.is_smooth {
            role += ", replay_routing = true";
        }
        let mut definitions = if self.has_layers { self.definitions() } else { String::new() };
        definitions += if self.is_hybrid { FILTERED } else { "" };
        let embedding = if self.own() { "embedding = own_embedding" } else { "" };
        let model = format!(
            "{definitions}model random {{\n {embedding}\n vocab = {vocab}\n hidden = {}\n init_std = 0.15\n positions = {}\n norm = {}\n block a {{ {a} }}\n \
             block b {{ {b} }}\n layers = [{}]\n head lm {{ tied = {}, bias = {}{} }}\n head value {{}}\n {mtp}\n}}\n\
             role actor {{ {role} }}\n",
            self.pick(&[16, 24, 32]),
            positions,
            if self.own() && self.flag() { "own_norm" } else { self.pick(&["rms", "layer"]) },
            layers.join(", "),
            self.flag(),
            self.flag(),
            if self.own() { ", logits = own_logit" } else { self.pick(&["", "", ", soft_cap = 2"]) },
        );
        // Adapters on routed experts need each expert whole.
        if self.is_hybrid && ep.is_some() && !self.pads_experts && self.flag() {
            return format!(
                "{model}lora {{ rank = {}, alpha = 6, targets = [attention, mlp.experts] }}",
                self.pick(&[3, 8])
            );
        }
        if self.below(5) == 0 {
            let targets =
                self.pick(&["attention", if self.is_hybrid { "attention" } else { "attention.o" }, "layers"]);
            return format!(
                "{model}lora {{ rank = {}, alpha = 5, targets = [{targets}{}] }}",
                self.pick(&[3, 8]),
                if model.contains("head mtp") { "" } else { ", lm" },
            );
        }
        // Nothing frozen, a few parameters, or all up to some point.
        let spec = shardwright_spec::parse("random.sw", &model).unwrap_or_else(|errors| panic!("{errors}"));
        let parameters = spec.model.parameters_with(&spec.roles[0].heads);
        let (style, cut) = (self.below(5), self.below(parameters.len() as u32) as usize);
        let frozen = parameters
            .iter()
            .enumerate()
            .filter(|&(at, _)| (style == 0 && self.below(6) == 0) || (style == 1 && at < cut));
        let frozen: Vec<_> = frozen.map(|(_, parameter)| parameter.name.as_str()).collect();
        format!("{model}train {{ clip = {}, freeze = [{}] }}", self.pick(&[0.1, 100.0]), frozen.join(", "))
    }

    /// Documents for about `rows` rows. Some are masked whole, some in their first part, as a prompt is, and some here and there.
    fn examples(&mut self, rows: u32, seq: u32, vocab: u32) -> Vec<Example> {
        let (mut examples, mut places) = (Vec::new(), 0);
        while places + seq / 2 < rows * seq {
            let length = if self.flag() { seq } else { 1 + self.below(seq) };
            let tokens: Vec<_> = (0..=length).map(|_| self.below(vocab)).collect();
            let style = if examples.is_empty() { self.pick(&[1, 3]) } else { self.below(4) };
            let label = |(at, &token): (u32, &u32)| match style {
                0 => IGNORE,
                1 if at <= length / 2 => IGNORE,
                2 if self.flag() => IGNORE,
                _ => token as _,
            };
            let labels: Vec<_> = (0..).zip(&tokens).map(label).collect();
            examples.push(Example::new(tokens).with_labels(labels));
            places += length;
        }
        examples
    }
}
