//! Which type each module computes in: a default, and rules by selector.

use crate::model::layer::Heads;
use crate::{Head, Layers, Model, Owner, Parameter, ParameterKind, Selector};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Precision {
    /// Under FP8, whatever is not an FP8 GEMM is BF16. Under FP32 everything is FP32, whatever the rules.
    pub default: Compute,
    /// BF16 or FP8. Read them and the default through [`Precision::of`].
    pub rules: Vec<(Selector, Compute)>,
    pub state: State,
    /// ZeRO gathers the weights of FP8 modules already quantised. Master weights keep their type.
    pub fp8_gather: bool,
    /// Of the layers' frozen matrices.
    pub base: Option<Base>,
    /// Under LoRA the frozen routed experts are held in MXFP4, as their files have them.
    pub mxfp4_experts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Nf4,
    Fp8,
}

impl Base {
    pub const ALL: [(&str, Base); 2] = [("nf4", Base::Nf4), ("fp8", Base::Fp8)];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compute {
    #[default]
    Bf16,
    Fp32,
    Fp8(Fp8),
}

/// The operands of a module's forward GEMM and of both its gradient GEMMs are quantised as `round(x * scale)`, to
/// the nearest even and saturating. Sums are FP32, and are divided by the scales. Weights and activations are E4M3.
/// Below, `max` is the format's largest value, and a tensor or block whose `amax` is 0 has the scale 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fp8 {
    pub recipe: Recipe,
    /// The format of the output's gradient.
    pub gradients: Fp8Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipe {
    /// `scale = max / amax`, from the tensor itself. A rank's routed experts share the scales of each of their matrices.
    Tensorwise,
    /// `scale = max / (amax * 2^margin)`, where `amax` is the largest of the tensor's in the last `history` steps.
    /// While the history is empty, the scale is 1.
    Delayed { history: u64, margin: u64 },
    /// `scale = max / amax` for each 128 x 128 block of a weight, and for each run of 128 of an activation or a
    /// gradient along the GEMM's summed dimension. `power_of_two` rounds it down to one.
    Blockwise { power_of_two: bool },
    /// `max / amax` rounded down to a power of two, for each run of 32 along the summed dimension.
    Mxfp8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fp8Format {
    E4m3,
    E5m2,
}

impl Recipe {
    /// Each with its default options.
    pub const ALL: [Recipe; 4] = [
        Recipe::Tensorwise,
        Recipe::Delayed { history: 1024, margin: 0 },
        Recipe::Blockwise { power_of_two: false },
        Recipe::Mxfp8,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Recipe::Tensorwise => "tensorwise",
            Recipe::Delayed { .. } => "delayed",
            Recipe::Blockwise { .. } => "blockwise",
            Recipe::Mxfp8 => "mxfp8",
        }
    }
}

impl Fp8 {
    /// One scale for a whole gradient needs the range of E5M2, and scales by block do not.
    pub fn new(recipe: Recipe) -> Self {
        let gradients = match recipe {
            Recipe::Tensorwise | Recipe::Delayed { .. } => Fp8Format::E5m2,
            Recipe::Blockwise { .. } | Recipe::Mxfp8 => Fp8Format::E4m3,
        };
        Fp8 { recipe, gradients }
    }
}

/// The type of master weights, gradients and moments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Fp32,
    /// Updated with stochastic rounding. Not with FP32 compute.
    Bf16,
}

impl Precision {
    /// The type of one of [`Model::modules`]. The last rule that applies wins.
    pub fn of(&self, model: &Model, module: &Parameter) -> Compute {
        if self.default == Compute::Fp32 {
            return Compute::Fp32;
        }
        let applies =
            |selector: &Selector, compute| selector.matches(model, module) && sets(selector, compute, module);
        match self.rules.iter().rfind(|(selector, compute)| applies(selector, *compute)) {
            Some(&(_, compute)) => compute,
            None if module.owner == Owner::Router => Compute::Fp32,
            None if applies(&Selector::default(), self.default) => self.default,
            None => Compute::Bf16,
        }
    }

    /// Every module of the trunk and of `heads`, with its type.
    pub fn map(&self, model: &Model, heads: &[Head]) -> Vec<(Parameter, Compute)> {
        let typed = |module| {
            let compute = self.of(model, &module);
            (module, compute)
        };
        model.modules(heads).into_iter().map(typed).collect()
    }

    /// Whether the default or a rule says FP8.
    pub fn names_fp8(&self) -> bool {
        let mut written = self.rules.iter().map(|&(_, compute)| compute).chain([self.default]);
        written.any(|compute| matches!(compute, Compute::Fp8(_)))
    }
}

/// Whether a rule sets the type of a module that its selector matches. The delicate ones must be named.
pub(crate) fn sets(selector: &Selector, compute: Compute, module: &Parameter) -> bool {
    let name = module.local_name();
    let named = || selector.path.iter().map(String::as_str).eq(name.split('.'));
    match compute {
        Compute::Bf16 | Compute::Fp32 => module.owner != Owner::Router || named(),
        Compute::Fp8(_) if module.depth.is_some() && !matches!(selector.layers, Some(Layers::Mtp(_))) => {
            false
        }
        Compute::Fp8(_) => match module.owner {
            Owner::Router | Owner::Core => named(),
            _ if module.name == "lm" => named(),
            // Casts move whole vectors.
            Owner::Projection => module.shape.iter().all(|side| side.is_multiple_of(8)),
            Owner::Experts => true,
            Owner::Convolution => false,
            Owner::Other => module.depth.is_some() && name == "merge",
        },
    }
}

impl Model {
    /// What has a precision, each as its weight under the module's name, such as `layers.3.mlp.up`. `lm` is there
    /// when tied too, and each attention has its `core`, with no shape. Adapters are not: they are never FP8.
    pub fn modules(&self, heads: &[Head]) -> Vec<Parameter> {
        let mut modules = modules(self, self.parameters_with(heads));
        modules.extend(self.tied_output().filter(|_| heads.contains(&Head::Lm)));
        modules
    }

    /// The modules of the attention that a weight is the first projection after.
    pub fn cores_before(&self, weight: &Parameter) -> Vec<Parameter> {
        let (local, block) =
            (weight.local_name(), weight.block(self).filter(|_| weight.owner == Owner::Projection));
        let cores = block.into_iter().flat_map(|block| block.layer().cores());
        let core = |(heads, _): (Heads, _)| {
            let name = format!("{}{}", &weight.name[..weight.name.len() - local.len()], heads.scores.core);
            Parameter { name, shape: Vec::new(), owner: Owner::Core, ..*weight }
        };
        cores.filter(|(_, next)| local.strip_suffix(".weight") == Some(next)).map(core).collect()
    }

    pub(crate) fn tied_output(&self) -> Option<Parameter> {
        self.lm_head.tied.then(|| Parameter { name: "lm".into(), ..self.output_weight() })
    }
}

pub(crate) fn modules(model: &Model, parameters: Vec<Parameter>) -> Vec<Parameter> {
    let mut modules = Vec::new();
    for parameter in parameters.into_iter().filter(|parameter| parameter.kind != ParameterKind::Adapter) {
        let Some(name) = parameter.name.strip_suffix(".weight") else { continue };
        modules.extend(model.cores_before(&parameter));
        modules.push(Parameter { name: name.into(), ..parameter });
    }
    modules
}
