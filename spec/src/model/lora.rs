//! Low-rank adapters on chosen matrices.

use crate::model::layer::{Layer, Node, Value, path};
use crate::{Family, Head, Model, Owner, Parameter, ParameterKind, Selector};

pub const OUTPUT_WEIGHT: &str = "lm.weight";

/// An adapted module computes `W x + bias + scale() * B (A x)`, where `A` is `<module>.lora_a.weight`, of
/// `[rank, in]`, and `B` is `<module>.lora_b.weight`, of `[out, rank]`. Every role has the adapters.
///
/// Routed experts have a pair for each expert, and as in PEFT, their gate has the `A` of their up projection. Likewise,
/// projections that the family joins all have the first one's.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    pub rank: u64,
    pub alpha: f64,
    /// Of each adapter's input.
    pub dropout: f64,
    /// Each matches at least one [adaptable](Parameter::adaptable) matrix.
    pub targets: Vec<Selector>,
    /// What trains besides the adapters and the value head. Read it through [`crate::Spec::treatment`].
    pub train: Vec<Selector>,
}

impl Lora {
    pub fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    pub fn adapts(&self, model: &Model, parameter: &Parameter) -> bool {
        self.targets.iter().any(|target| target.can_adapt(parameter) && target.matches(model, parameter))
    }

    /// The modules that one adapter covers with an adapted weight's, in order, by their paths in the block.
    pub(crate) fn sharing<'a>(&self, model: &'a Model, weight: &Parameter) -> Vec<&'a str> {
        let joined = weight
            .block(model)
            .map(|block| model.joined(block.layer(), weight.local_name().trim_end_matches(".weight")));
        let adapts = |module: &&str| {
            self.adapts(model, &Parameter { name: weight.beside(module) + ".weight", ..weight.clone() })
        };
        joined.filter(|all| all.iter().all(adapts)).unwrap_or_default()
    }

    /// `A` and `B` of an adapted weight.
    pub fn adapters(&self, model: &Model, weight: &Parameter) -> [Parameter; 2] {
        let module = weight.name.trim_end_matches(".weight");
        let (experts, matrix) = weight.shape.split_at(weight.shape.len() - 2);
        let of_a = match self.sharing(model, weight).first() {
            _ if weight.is_experts_gate() => format!("{}up", module.trim_end_matches("gate")),
            Some(first) => weight.beside(first),
            None => module.into(),
        };
        [(of_a + ".lora_a", [self.rank, matrix[1]]), (format!("{module}.lora_b"), [matrix[0], self.rank])]
            .map(|(name, shape)| Parameter {
                name: name + ".weight",
                shape: [experts, &shape].concat(),
                kind: ParameterKind::Adapter,
                owner: if experts.is_empty() { Owner::Other } else { Owner::Experts },
                init: None,
                ..*weight
            })
    }
}

impl Model {
    /// The output layer's weight, which is no parameter of its own where it is tied.
    pub(crate) fn output_weight(&self) -> Parameter {
        Parameter {
            name: OUTPUT_WEIGHT.into(),
            shape: vec![self.vocab, self.hidden],
            kind: ParameterKind::Matrix,
            layer: None,
            depth: None,
            owner: Owner::Other,
            init: None,
        }
    }

    pub fn adapts_output(&self) -> bool {
        self.lora.as_ref().is_some_and(|lora| lora.adapts(self, &self.output_weight()))
    }

    /// [`Self::parameters_with`], and the weight of a tied output layer that has an adapter.
    pub fn weights_with(&self, heads: &[Head]) -> Vec<Parameter> {
        let is_apart = self.lm_head.tied && heads.contains(&Head::Lm) && self.adapts_output();
        self.parameters_with(heads).into_iter().chain(is_apart.then(|| self.output_weight())).collect()
    }

    /// The projections of a block that its family holds as one module with this one, in the order of their rows; or none.
    /// A family that a spec may leave unsaid joins nothing here, so that saying it changes no parameter.
    pub fn joined<'a>(&'a self, layer: &'a Layer, module: &str) -> Vec<&'a str> {
        let Some(Family(family)) = self.family.as_ref().filter(|family| !family.0.is_implied) else {
            return Vec::new();
        };
        let Some(own) = family.places.get(&path("layers", module)) else { return Vec::new() };
        let others = family.places.iter().filter(|(_, other)| other.names[0] == own.names[0]);
        let values = others.filter_map(|(key, _)| {
            layer.values.iter().find(|value| {
                key.strip_prefix("layers.") == Some(&value.name) && value.node.owns_parameters()
            })
        });
        let input = |value: &Value| {
            if let Node::Linear { x, .. } = value.node {
                Some(x).filter(|_| layer.size(&value.dims) > 1)
            } else {
                None
            }
        };
        let values: Vec<_> = values.collect();
        let is_one = values.len() > 1
            && values.iter().all(|value| input(value).is_some() && input(value) == input(values[0]));
        values.into_iter().filter(|_| is_one).map(|value| value.name.as_str()).collect()
    }
}

impl Parameter {
    /// The whole name of another module of its block.
    fn beside(&self, module: &str) -> String {
        format!("{}{module}", &self.name[..self.name.len() - self.local_name().len()])
    }

    /// Any `linear` of a block can take an adapter, unless it has a single output.
    pub fn adaptable(&self) -> bool {
        self.owner == Owner::Projection && self.shape[0] > 1
    }

    /// Of one of routed experts' matrices: the module that holds them all, such as `mlp.experts`.
    pub fn experts_module(&self) -> Option<&str> {
        let is_matrix = self.owner == Owner::Experts && self.kind == ParameterKind::Matrix;
        self.local_name().rsplitn(3, '.').nth(2).filter(|_| is_matrix)
    }

    pub(crate) fn is_experts_gate(&self) -> bool {
        self.experts_module().is_some() && self.name.ends_with(".gate.weight")
    }
}

impl Selector {
    /// The output layer and routed experts take adapters only where they are named, and experts then on all their matrices.
    pub fn can_adapt(&self, parameter: &Parameter) -> bool {
        parameter.adaptable()
            || (parameter.name == OUTPUT_WEIGHT && self.path == ["lm"])
            || parameter.experts_module().is_some_and(|module| module.split('.').eq(&self.path))
    }
}
