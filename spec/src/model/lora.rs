//! Low-rank adapters on chosen matrices.

use crate::{Model, Owner, Parameter, ParameterKind, Selector};

/// An adapted module computes `W x + bias + scale() * B (A x)`, where `A` is `<module>.lora_a.weight`, of
/// `[rank, in]`, and `B` is `<module>.lora_b.weight`, of `[out, rank]`. Every role has the adapters.
///
/// Routed experts have a pair for each expert, and as in PEFT, their gate has the `A` of their up projection.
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

    /// `A` and `B` of an adapted weight.
    pub fn adapters(&self, weight: &Parameter) -> [Parameter; 2] {
        let module = weight.name.trim_end_matches(".weight");
        let (experts, matrix) = weight.shape.split_at(weight.shape.len() - 2);
        let of_a = if weight.is_experts_gate() {
            format!("{}up", module.trim_end_matches("gate"))
        } else {
            module.into()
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

impl Parameter {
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
    /// Routed experts take adapters only where they are named, and then on all their matrices.
    pub fn can_adapt(&self, parameter: &Parameter) -> bool {
        parameter.adaptable()
            || parameter.experts_module().is_some_and(|module| module.split('.').eq(&self.path))
    }
}
