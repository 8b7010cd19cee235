//! How a model is trained, and on what. `None` marks a value that the spec leaves to a flag or to the planner.

use crate::{Balance, Layers, Owner, Parameter, ParameterKind, Selector, Spec};

#[derive(Clone, Debug, PartialEq)]
pub struct Train {
    /// Tokens in a row.
    pub seq: Option<u64>,
    /// Rows in one forward pass of one rank.
    pub micro_batch: Choice<u64>,
    /// Rows in one optimizer step.
    pub global_batch: Option<u64>,
    pub optimizer: AdamW,
    /// Muon's momentum, if it updates the layers' matrices. It shares `optimizer`'s rate and weight decay.
    pub muon: Option<f64>,
    /// The limit on the global gradient norm; `None` is no clipping.
    pub clip: Option<f64>,
    pub schedule: Option<Schedule>,
    /// For the MTP head and the layers that no rule names; read both through [`Spec::recompute`].
    pub recompute: Option<Recompute>,
    pub recompute_rules: Vec<(Layers, Recompute)>,
    /// The most that the fused head may hold of logits and their gradients.
    pub head_scratch_bytes: u64,
    /// Read `groups` and `freeze` through [`Spec::treatment`].
    pub groups: Vec<Group>,
    pub freeze: Vec<Selector>,
}

impl Train {
    pub const MUON_MOMENTUM: f64 = 0.95;

    /// Muon's momentum, if this is one of its matrices.
    pub fn momentum(&self, parameter: &Parameter) -> Option<f64> {
        let is_matrix = matches!(parameter.kind, ParameterKind::Matrix | ParameterKind::Adapter);
        let is_hidden = parameter.layer.is_some() || parameter.depth.is_some();
        self.muon.filter(|_| is_matrix && is_hidden && parameter.owner != Owner::Convolution)
    }
}

impl Default for Train {
    fn default() -> Self {
        Train {
            seq: None,
            micro_batch: Choice::Unnamed,
            global_batch: None,
            optimizer: AdamW::default(),
            muon: None,
            clip: Some(1.0),
            schedule: None,
            recompute: None,
            recompute_rules: Vec::new(),
            head_scratch_bytes: 1 << 30,
            groups: Vec::new(),
            freeze: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamW {
    /// `None` leaves it to the run, which knows whether its weights are pretrained.
    pub lr: Option<f64>,
    pub betas: (f64, f64),
    pub eps: f64,
    pub weight_decay: f64,
    /// Whether matrices' moments are held in eight bits.
    pub eight_bit: bool,
}

/// PyTorch's defaults.
impl Default for AdamW {
    fn default() -> Self {
        AdamW { lr: None, betas: (0.9, 0.999), eps: 1e-8, weight_decay: 0.01, eight_bit: false }
    }
}

/// The rate rises linearly for `warmup` steps, then follows `curve` down to `floor * lr` at `steps`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Schedule {
    pub curve: Curve,
    pub warmup: u64,
    /// Warm-up included. `None` is the length of the run.
    pub steps: Option<u64>,
    /// A fraction of the peak rate.
    pub floor: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Curve {
    #[default]
    Constant,
    Linear,
    Cosine,
    /// Constant, and then linear over the last `cooldown` steps; by default a fifth of all.
    Wsd {
        cooldown: Option<u64>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recompute {
    None,
    Selective,
    Most,
    Full,
    Auto,
}

impl Recompute {
    pub const ALL: [Self; 5] = [Self::None, Self::Selective, Self::Most, Self::Full, Self::Auto];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Selective => "selective",
            Self::Most => "most",
            Self::Full => "full",
            Self::Auto => "auto",
        }
    }
}

/// Optimizer settings for the parameters that any of `selectors` matches. A later group overrides
/// an earlier one, setting by setting.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub selectors: Vec<Selector>,
    pub lr_scale: Option<f64>,
    pub decay: Option<Decay>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decay {
    /// The optimizer's `weight_decay`, which a run may replace.
    Default,
    Fixed(f64),
}

/// What the optimizer does with one parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Treatment {
    /// It has no gradient. A router's balance never has, and moves by [`Spec::balance_rate`].
    pub frozen: bool,
    /// Multiplies the scheduled rate.
    pub lr_scale: f64,
    pub decay: Decay,
}

impl Spec {
    pub fn treatment(&self, parameter: &Parameter) -> Treatment {
        let decay = match parameter.kind {
            ParameterKind::Matrix | ParameterKind::Embedding | ParameterKind::Adapter => Decay::Default,
            ParameterKind::NormWeight
            | ParameterKind::Bias
            | ParameterKind::Balance
            | ParameterKind::Constant
            | ParameterKind::Vector => Decay::Fixed(0.0),
        };
        let frozen = matches!(parameter.kind, ParameterKind::Balance | ParameterKind::Constant)
            || self.holds_still(parameter);
        let mut treatment = Treatment { frozen, lr_scale: 1.0, decay };
        for group in self.train.groups.iter().filter(|group| self.any(&group.selectors, parameter)) {
            treatment.lr_scale = group.lr_scale.unwrap_or(treatment.lr_scale);
            treatment.decay = group.decay.unwrap_or(treatment.decay);
        }
        treatment
    }

    /// The rate at which a router's balance moves. `None` if balancing is off, if it is frozen as any other
    /// parameter would be, and for other kinds.
    pub fn balance_rate(&self, parameter: &Parameter) -> Option<f64> {
        match parameter.block(&self.model)?.mixture()?.balance {
            Balance::Bias { rate } => {
                (parameter.kind == ParameterKind::Balance && !self.holds_still(parameter)).then_some(rate)
            }
            Balance::None | Balance::Aux { .. } => None,
        }
    }

    fn holds_still(&self, parameter: &Parameter) -> bool {
        let new = parameter.kind == ParameterKind::Adapter || parameter.name.starts_with("value.");
        self.any(&self.train.freeze, parameter)
            || self.model.lora.as_ref().is_some_and(|lora| !new && !self.any(&lora.train, parameter))
    }

    fn any(&self, selectors: &[Selector], parameter: &Parameter) -> bool {
        selectors.iter().any(|selector| selector.matches(&self.model, parameter))
    }

    /// The last rule that names the layer wins.
    pub fn recompute(&self, layer: usize) -> Recompute {
        let rule = self.train.recompute_rules.iter().rfind(|(layers, _)| layers.contains(&self.model, layer));
        rule.map_or(self.train.recompute.unwrap_or(Recompute::None), |&(_, recompute)| recompute)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cluster {
    pub gpus: Option<u64>,
    /// The name of a GPU profile, such as `h100-80gb`. The planner knows which exist.
    pub gpu: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parallel {
    pub tp: Choice<u64>,
    /// Sequence parallel is on or off: it splits over the `tp` ranks.
    pub sp: Choice<bool>,
    pub pp: Choice<u64>,
    pub vpp: Choice<u64>,
    pub cp: Choice<u64>,
    pub ep: Choice<u64>,
    pub etp: Choice<u64>,
    pub dp: Choice<u64>,
    /// The ZeRO stage, from 0 to 3.
    pub zero: Choice<u64>,
    /// Hybrid sharding: `dp = replicas * shards`, and ZeRO splits state over the shards only.
    pub replicas: Choice<u64>,
    /// The pipeline defers weight gradients to fill its bubbles.
    pub zero_bubble: Choice<bool>,
    /// The layers of each of the `pp * vpp` chunks, in the model's order. Any may be 0, and the sum is the
    /// model's number of layers.
    pub stage_layers: Option<Vec<u64>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Choice<T> {
    #[default]
    Unnamed,
    Auto,
    Fixed(T),
}
