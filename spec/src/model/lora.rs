//! Low-rank adapters on chosen matrices.

use crate::{Model, Owner, Parameter, ParameterKind, Selector};

/// An adapted module computes `W x + bias + scale() * B (A x)`, where `A` is `<module>.lora_a.weight`, of
/// `[rank, in]`, and `B` is `<module>.lora_b.weight`, of `[out, rank]`. Every role has the adapters.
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
        parameter.adaptable() && self.targets.iter().any(|target| target.matches(model, parameter))
    }

    /// `A` and `B` of an adapted weight.
    pub fn adapters(&self, weight: &Parameter) -> [Parameter; 2] {
        let module = weight.name.trim_end_matches(".weight");
        [("a", [self.rank, weight.shape[1]]), ("b", [weight.shape[0], self.rank])].map(|(side, shape)| {
            Parameter {
                name: format!("{module}.lora_{side}.weight"),
                shape: shape.into(),
                kind: ParameterKind::Adapter,
                owner: Owner::Other,
                init: None,
                ..*weight
            }
        })
    }
}

impl Parameter {
    /// Any `linear` of a block can take an adapter, unless it has a single output.
    pub fn adaptable(&self) -> bool {
        self.owner == Owner::Projection && self.shape[0] > 1
    }
}
