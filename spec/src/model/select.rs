//! Selectors, which name sets of layers and of parameters: `layers[-2..].mlp`, `embedding`, `biases`.

use crate::{BlockId, Model, Parameter, ParameterKind};

/// Matches the parameters that meet all three conditions. In a checked spec there is at least one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector {
    /// With layers, only their parameters match.
    pub layers: Option<Layers>,
    /// The first parts of [`Parameter::local_name`].
    pub path: Vec<String>,
    pub kind: Option<ParameterKind>,
}

/// Global layer indices. A negative one counts from the end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layers {
    Index(i64),
    /// From `start` up to, and without, `end`.
    Range {
        start: Option<i64>,
        end: Option<i64>,
    },
    Block(BlockId),
    /// No layer, but one module of the MTP head or all of them.
    Mtp(Option<usize>),
}

impl Layers {
    pub const ALL: Layers = Layers::Range { start: None, end: None };

    pub fn contains(&self, model: &Model, layer: usize) -> bool {
        let from_start = |index: i64| if index < 0 { index + model.layers.len() as i64 } else { index };
        let at = layer as i64;
        match *self {
            Layers::Index(index) => from_start(index) == at,
            Layers::Range { start, end } => {
                start.is_none_or(|start| from_start(start) <= at)
                    && end.is_none_or(|end| at < from_start(end))
            }
            Layers::Block(block) => model.layers.get(layer) == Some(&block),
            Layers::Mtp(_) => false,
        }
    }

    pub(crate) fn holds(&self, model: &Model, parameter: &Parameter) -> bool {
        match (*self, parameter.depth) {
            (Layers::Mtp(chosen), Some(depth)) => chosen.is_none_or(|chosen| chosen == depth),
            _ => parameter.layer.is_some_and(|layer| self.contains(model, layer)),
        }
    }
}

impl Selector {
    pub fn matches(&self, model: &Model, parameter: &Parameter) -> bool {
        self.layers.is_none_or(|layers| layers.holds(model, parameter))
            && self.matches_within_layer(parameter)
    }

    pub(crate) fn matches_within_layer(&self, parameter: &Parameter) -> bool {
        // `norm` alone is the trunk's final norm.
        if self.layers.is_none()
            && parameter.depth.is_some()
            && self.path.first().is_some_and(|part| part == "norm")
        {
            return false;
        }
        let mut parts = parameter.local_name().split('.');
        self.kind.is_none_or(|kind| kind == parameter.kind)
            && self.path.iter().all(|part| parts.next() == Some(part.as_str()))
    }
}
