//! A model's logical parameters. Their names are those of selectors and checkpoints, and never change.

use crate::model::layer::{Layer, Node, Value, path};
use crate::{Head, Mixture, Model, NormKind};

#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    /// Such as `layers.3.attention.q.weight`.
    pub name: String,
    /// Matrices are `[out, in]`, experts' `[experts, out, in]`, their biases `[experts, out]`, and embeddings `[rows, hidden]`.
    pub shape: Vec<u64>,
    pub kind: ParameterKind,
    pub layer: Option<usize>,
    /// The module of the MTP head, as in `mtp.0.merge.weight`.
    pub depth: Option<usize>,
    pub owner: Owner,
    /// If its layer says; read it through [`Model::init`].
    pub init: Option<Init>,
}

/// What uses a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// A `linear` of a block.
    Projection,
    Router,
    Convolution,
    /// Each expert has its own part, which lies with that expert.
    Experts,
    /// Among [`Model::modules`] only: attention's own two products.
    Core,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Init {
    Constant(f64),
    Normal {
        std: f64,
    },
    /// From `-bound` to `bound`.
    Uniform {
        bound: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParameterKind {
    Matrix,
    Embedding,
    NormWeight,
    /// LayerNorm's biases too.
    Bias,
    /// A router's selection bias: always FP32, and no gradient trains it.
    Balance,
    /// One of LoRA's two matrices.
    Adapter,
    /// A layer's `param`.
    Vector,
    /// One that never trains.
    Constant,
}

impl ParameterKind {
    pub const ALL: [Self; 8] = [
        Self::Matrix,
        Self::Embedding,
        Self::NormWeight,
        Self::Bias,
        Self::Balance,
        Self::Adapter,
        Self::Vector,
        Self::Constant,
    ];

    /// The word that selects this kind.
    pub fn plural(self) -> &'static str {
        match self {
            Self::Matrix => "matrices",
            Self::Embedding => "embeddings",
            Self::NormWeight => "norms",
            Self::Bias => "biases",
            Self::Balance => "balances",
            Self::Adapter => "adapters",
            Self::Vector => "vectors",
            Self::Constant => "constants",
        }
    }
}

impl Parameter {
    /// The name without its `layers.{i}.` or `mtp.{d}.` prefix.
    pub fn local_name(&self) -> &str {
        match self.layer.or(self.depth) {
            Some(_) => self.name.splitn(3, '.').last().unwrap_or(&self.name),
            None => &self.name,
        }
    }

    /// The block that it lies in, if any.
    pub fn block<'a>(&self, model: &'a Model) -> Option<&'a crate::Block> {
        let id =
            self.layer.map(|layer| model.layers[layer]).or(self.depth.and(model.mtp).map(|mtp| mtp.block));
        id.map(|id| model.block(id))
    }

    /// `None` on overflow, which a checked spec rules out.
    pub fn elements(&self) -> Option<u64> {
        self.shape.iter().try_fold(1u64, |product, &size| product.checked_mul(size))
    }
}

impl Model {
    /// The language model's parameters (without the value and MTP heads'), in the order of the forward pass.
    pub fn parameters(&self) -> Vec<Parameter> {
        self.parameters_with(&[Head::Lm])
    }

    /// The parameters of the trunk and of a role's heads.
    pub fn parameters_with(&self, heads: &[Head]) -> Vec<Parameter> {
        let mut all = self.input_parameters();
        all.extend((0..self.layers.len()).flat_map(|layer| self.layer_parameters(layer)));
        all.extend(self.output_parameters(heads));
        all
    }

    /// The number of elements in [`Model::parameters`]; `None` on overflow, which a checked spec rules out.
    pub fn parameter_count(&self) -> Option<u64> {
        self.parameter_count_with(&[Head::Lm])
    }

    /// Leaves out adapters, constants and the routers' balance, so that it agrees with transformers.
    pub fn parameter_count_with(&self, heads: &[Head]) -> Option<u64> {
        let counted = |parameter: &Parameter| {
            !matches!(
                parameter.kind,
                ParameterKind::Balance | ParameterKind::Adapter | ParameterKind::Constant
            )
        };
        self.parameters_with(heads)
            .into_iter()
            .filter(counted)
            .try_fold(0u64, |sum, parameter| sum.checked_add(parameter.elements()?))
    }

    /// [`Model::parameter_count`] without the experts that a token does not choose.
    pub fn active_parameter_count(&self) -> Option<u64> {
        let total = self.parameter_count()?;
        let idle = |layer: &Layer, value: &Value| {
            let (Node::Mixture { mixture: moe, .. }, width) = (&value.node, layer.size(&value.dims)) else {
                return 0;
            };
            let one = (2 + u64::from(moe.is_gated())) * moe.ffn * width
                + u64::from(moe.bias) * (2 * moe.ffn + width);
            (moe.experts - moe.top_k) * one
        };
        let layers = self.blocks_with(&[Head::Lm]).map(|block| block.layer());
        Some(
            total - layers.flat_map(|layer| layer.values.iter().map(|value| idle(layer, value))).sum::<u64>(),
        )
    }

    /// How a parameter starts when no weights give it.
    pub fn init(&self, parameter: &Parameter) -> Init {
        parameter.init.unwrap_or(match parameter.kind {
            ParameterKind::Matrix if parameter.name == "value.weight" => Init::Normal { std: 0.02 },
            ParameterKind::Matrix | ParameterKind::Embedding => Init::Normal { std: self.init_std },
            ParameterKind::NormWeight | ParameterKind::Vector | ParameterKind::Constant => {
                Init::Constant(1.0)
            }
            // PEFT's Kaiming initialisation with a slope of √5.
            ParameterKind::Adapter if parameter.name.ends_with(".lora_a.weight") => {
                Init::Uniform { bound: 1.0 / (parameter.shape[parameter.shape.len() - 1] as f64).sqrt() }
            }
            ParameterKind::Bias | ParameterKind::Balance | ParameterKind::Adapter => Init::Constant(0.0),
        })
    }

    pub fn layer_parameters(&self, layer: usize) -> Vec<Parameter> {
        let mut list = List { layer: Some(layer), vocab: self.vocab, ..List::default() };
        list.layer("", self.layer(layer).layer(), Owner::Projection);
        self.with_adapters(list.parameters)
    }

    /// Those of module `depth` of the MTP head, if there is one.
    pub fn mtp_parameters(&self, depth: usize) -> Vec<Parameter> {
        let Some(mtp) = self.mtp else { return Vec::new() };
        let mut list = List { depth: Some(depth), ..List::default() };
        list.model_norm(self, "embedding_norm");
        list.model_norm(self, "hidden_norm");
        list.linear("merge", self.hidden, 2 * self.hidden, false);
        list.layer("", self.block(mtp.block).layer(), Owner::Projection);
        list.model_norm(self, "norm");
        self.with_adapters(list.parameters)
    }

    /// Each pair of adapters follows its weight.
    fn with_adapters(&self, parameters: Vec<Parameter>) -> Vec<Parameter> {
        let Some(lora) = &self.lora else { return parameters };
        let with_adapters = |parameter: Parameter| {
            let adapters = lora.adapts(self, &parameter).then(|| lora.adapters(self, &parameter));
            let is_borrowed =
                |[a, b]: &[Parameter; 2]| a.name.strip_suffix("a.weight") != b.name.strip_suffix("b.weight");
            let borrowed = usize::from(adapters.as_ref().is_some_and(is_borrowed));
            std::iter::once(parameter).chain(adapters.into_iter().flatten().skip(borrowed))
        };
        parameters.into_iter().flat_map(with_adapters).collect()
    }

    pub(crate) fn input_parameters(&self) -> Vec<Parameter> {
        let mut list = List::default();
        list.push("embedding", "weight", vec![self.vocab, self.hidden], ParameterKind::Embedding);
        self.embedding.iter().for_each(|part| list.layer("embedding", &part.layer, Owner::Other));
        if let crate::Positions::Learned { count } = self.positions {
            list.push("positions", "weight", vec![count, self.hidden], ParameterKind::Embedding);
        }
        list.parameters
    }

    pub(crate) fn output_parameters(&self, heads: &[Head]) -> Vec<Parameter> {
        let mut list = List::default();
        list.model_norm(self, "norm");
        for head in heads {
            match head {
                Head::Lm if !self.lm_head.tied => {
                    list.linear("lm", self.vocab, self.hidden, self.lm_head.bias)
                }
                Head::Lm if self.lm_head.bias => {
                    list.push("lm", "bias", vec![self.vocab], ParameterKind::Bias);
                }
                Head::Lm => {}
                Head::Value => list.linear("value", 1, self.hidden, true),
                Head::Mtp => list.parameters.extend(
                    (0..self.mtp.map_or(0, |mtp| mtp.depth)).flat_map(|depth| self.mtp_parameters(depth)),
                ),
            }
            if let Some(lora) = self.lora.as_ref().filter(|_| *head == Head::Lm && self.adapts_output()) {
                list.parameters.extend(lora.adapters(self, &self.output_weight()));
            }
        }
        list.parameters
    }
}

#[derive(Default)]
struct List {
    layer: Option<usize>,
    depth: Option<usize>,
    /// The rows of a layer's own table.
    vocab: u64,
    parameters: Vec<Parameter>,
}

impl List {
    fn layer(&mut self, prefix: &str, layer: &Layer, projections: Owner) {
        for value in &layer.values {
            let (module, size, first) =
                (path(prefix, &value.name), layer.size(&value.dims), self.parameters.len());
            match &value.node {
                Node::Parameter { init, trains } => {
                    self.push(
                        &module,
                        "",
                        vec![size],
                        if *trains { ParameterKind::Vector } else { ParameterKind::Constant },
                    );
                    self.parameters[first].init = Some(*init);
                }
                Node::Lookup => {
                    _ = self.push(&module, "weight", vec![self.vocab, size], ParameterKind::Embedding)
                }
                Node::Linear { x, bias, init, adapts } => {
                    self.linear(&module, size, layer.size(&layer.value(*x).dims), *bias);
                    (self.parameters[first].init, self.parameters[first].owner) =
                        (*init, if *adapts { projections } else { Owner::Other });
                }
                Node::Norm { kind, offset, over, .. } => {
                    self.norm(&module, layer.size(&value.dims[value.dims.len() - over..]), *kind);
                    self.parameters[first].init = offset.then_some(Init::Constant(0.0));
                }
                Node::Mixture { mixture, routed, .. } => {
                    self.experts(&module, mixture, size, layer.size(&layer.value(*routed).dims))
                }
                Node::Convolve { taps, bias, .. } => {
                    self.push(&module, "weight", vec![size, *taps], ParameterKind::Matrix).owner =
                        Owner::Convolution;
                    bias.then(|| self.push(&module, "bias", vec![size], ParameterKind::Bias));
                }
                Node::Input
                | Node::Position
                | Node::Share { .. }
                | Node::Shared { .. }
                | Node::Delta { .. }
                | Node::Rotate { .. }
                | Node::Attention { .. }
                | Node::LatentAttention { .. }
                | Node::Take { .. }
                | Node::Dropout { .. }
                | Node::Add(_)
                | Node::Formula { .. } => {}
            }
        }
    }

    fn model_norm(&mut self, model: &Model, module: &str) {
        match &model.own_norm {
            Some(own) => self.layer(module, &own.layer, Owner::Other),
            None => self.norm(module, model.hidden, model.norm.kind),
        }
    }

    fn experts(&mut self, module: &str, mixture: &Mixture, hidden: u64, routed: u64) {
        let (&Mixture { experts, ffn, .. }, first) = (mixture, self.parameters.len());
        self.linear(&mixture.router, experts, routed, mixture.router_bias);
        if mixture.selection_bias {
            self.push(&mixture.router, "balance", vec![experts], ParameterKind::Balance);
        }
        if mixture.expert_scales {
            self.push(&mixture.router, "scales", vec![experts], ParameterKind::Vector);
        }
        self.parameters[first..].iter_mut().for_each(|parameter| parameter.owner = Owner::Router);
        let sides = [("gate", ffn, hidden), ("up", ffn, hidden), ("down", hidden, ffn)];
        for (side, outputs, inputs) in sides.into_iter().skip(usize::from(!mixture.is_gated())) {
            let module = path(module, side);
            self.push(&module, "weight", vec![experts, outputs, inputs], ParameterKind::Matrix).owner =
                Owner::Experts;
            if mixture.bias {
                // The last bias is added where the token is, and not with its expert.
                self.push(&module, "bias", vec![experts, outputs], ParameterKind::Bias).owner =
                    if side == "down" { Owner::Other } else { Owner::Experts };
            }
        }
    }

    fn push(&mut self, module: &str, leaf: &str, shape: Vec<u64>, kind: ParameterKind) -> &mut Parameter {
        let (layer, depth, local) = (self.layer, self.depth, path(module, leaf));
        let name = match (layer, depth) {
            (Some(layer), _) => format!("layers.{layer}.{local}"),
            (None, Some(depth)) => format!("mtp.{depth}.{local}"),
            (None, None) => local,
        };
        let at = self.parameters.len();
        self.parameters.push(Parameter { name, shape, kind, layer, depth, owner: Owner::Other, init: None });
        &mut self.parameters[at]
    }

    fn linear(&mut self, module: &str, outputs: u64, inputs: u64, bias: bool) {
        self.push(module, "weight", vec![outputs, inputs], ParameterKind::Matrix);
        if bias {
            self.push(module, "bias", vec![outputs], ParameterKind::Bias);
        }
    }

    fn norm(&mut self, module: &str, size: u64, kind: NormKind) {
        self.push(module, "weight", vec![size], ParameterKind::NormWeight);
        if kind == NormKind::Layer {
            self.push(module, "bias", vec![size], ParameterKind::Bias);
        }
    }
}
