//! Resolves selectors against the model. One that matches nothing is an error.

use std::collections::{BTreeMap, BTreeSet};

use super::Checker;
use super::value::Field;
use crate::base::diagnostic::{Diagnostic, suggest};
use crate::base::limits;
use crate::model::precision::modules;
use crate::syntax::{Expr, Index, Kind, Number, Path, Segment};
use crate::{BlockId, Layers, Model, Parameter, ParameterKind, Selector};

/// A model's parameters, with one layer standing for all that have the same.
pub(super) struct Scope<'m> {
    model: &'m Model,
    outside_layers: Vec<Parameter>,
    /// The parameters of each kind of layer, and each layer's kind.
    kinds: Vec<Vec<Parameter>>,
    layers: Vec<usize>,
}

impl<'m> Scope<'m> {
    pub fn new(model: &'m Model) -> Self {
        let (mut known, mut kinds) = (BTreeMap::new(), Vec::new());
        let kind = |layer: usize| {
            let adapted = model.lora.iter().flat_map(|_| model.layer_parameters(layer));
            let names: Vec<String> = adapted.map(|parameter| parameter.local_name().into()).collect();
            *known.entry((model.layers[layer], names)).or_insert_with(|| {
                kinds.push(model.layer_parameters(layer));
                kinds.len() - 1
            })
        };
        let layers = (0..model.layers.len()).map(kind).collect();
        let outside_layers = [model.input_parameters(), model.output_parameters(&model.heads())].concat();
        Scope { model, outside_layers, kinds, layers }
    }

    /// With a tied output layer's weight too, which can take an adapter.
    pub fn with_output(mut self) -> Self {
        self.outside_layers.extend(self.model.lm_head.tied.then(|| self.model.output_weight()));
        self
    }

    /// With [`Model::modules`] in place of the parameters.
    pub fn of_modules(model: &'m Model) -> Self {
        let scope = Scope::new(model);
        Scope {
            outside_layers: modules(model, scope.outside_layers)
                .into_iter()
                .chain(model.tied_output())
                .collect(),
            kinds: scope.kinds.into_iter().map(|kind| modules(model, kind)).collect(),
            ..scope
        }
    }

    pub fn matched(&self, selector: &Selector) -> impl Iterator<Item = &Parameter> {
        self.parameters_of(selector.layers)
            .into_iter()
            .filter(|parameter| selector.matches_within_layer(parameter))
    }

    /// A selector of whole layers.
    pub fn only_layers(&self, field: Field<'_>) -> Option<Layers> {
        match self.selector(field)? {
            Selector { layers: Some(layers), path, kind: None }
                if path.is_empty() && !matches!(layers, Layers::Mtp(_)) =>
            {
                Some(layers)
            }
            _ => field.checker.refuse(|| {
                field
                    .error(format!("`{}` applies to whole layers", field.name))
                    .help("write `layers[..4]` or the like")
            }),
        }
    }

    pub fn selector(&self, field: Field<'_>) -> Option<Selector> {
        let Kind::Path(path) = &field.expr.kind else {
            return field.checker.refuse(|| {
                field.error("expected a selector").help("write `embedding`, `layers[..2].mlp` or the like")
            });
        };
        self.path(field.checker, path)
    }

    pub fn path(&self, checker: &Checker, path: &Path<'_>) -> Option<Selector> {
        let error = |message: String| Diagnostic::new(path.whole.span.clone(), message);
        let earlier = checker.selectors.replace(checker.selectors.get() + 1);
        if earlier == limits::SELECTORS {
            checker.report(|| error(format!("a spec has at most {} selectors", limits::SELECTORS)));
        }
        if earlier >= limits::SELECTORS {
            return None;
        }
        let mut selector = Selector::default();
        if path.word() == Some("all") {
            return Some(selector);
        }
        let mut segments = path.segments.as_slice();
        if let [Segment { name, index }, rest @ ..] = segments
            && name.text == "layers"
        {
            selector.layers =
                Some(index.as_ref().map_or(Some(Layers::ALL), |index| self.layers(checker, index))?);
            segments = rest;
        } else if let ([first, rest @ ..], Some(mtp)) = (segments, self.model.mtp)
            && first.name.text == "mtp"
        {
            selector.layers = Some(self.mtp(checker, first, mtp.depth)?);
            segments = rest;
        }
        let mut matched = self.parameters_of(selector.layers);
        if matched.is_empty() {
            let help =
                format!("the model has {} layers, and a range leaves out its end", self.model.layers.len());
            let error = error("this selector matches no layer".into());
            return checker.refuse(|| {
                if matches!(selector.layers, Some(Layers::Block(_))) { error } else { error.help(help) }
            });
        }
        for (position, segment) in segments.iter().enumerate() {
            let last = position + 1 == segments.len();
            let before = matched.clone();
            match ParameterKind::ALL.into_iter().find(|kind| last && kind.plural() == segment.name.text) {
                Some(kind) => selector.kind = Some(kind),
                None => selector.path.push(segment.name.text.into()),
            }
            matched.retain(|parameter| selector.matches_within_layer(parameter));
            if matched.is_empty() {
                let first = position == 0 && selector.layers.is_none();
                return checker.refuse(|| self.no_match(segment, position, first, &before));
            }
            if segment.index.is_some() {
                return checker
                    .refuse(|| Diagnostic::new(segment.name.span.clone(), "only `layers` takes an index"));
            }
        }
        Some(selector)
    }

    fn parameters_of(&self, layers: Option<Layers>) -> Vec<&Parameter> {
        let Some(layers) = layers else {
            return self.outside_layers.iter().chain(self.kinds.iter().flatten()).collect();
        };
        let mut used = vec![false; self.kinds.len()];
        for (layer, &kind) in self.layers.iter().enumerate() {
            used[kind] |= layers.contains(self.model, layer);
        }
        let in_layers =
            self.kinds.iter().zip(used).filter(|&(_, used)| used).flat_map(|(parameters, _)| parameters);
        in_layers
            .chain(self.outside_layers.iter().filter(|parameter| layers.holds(self.model, parameter)))
            .collect()
    }

    fn mtp(&self, checker: &Checker, segment: &Segment<'_>, depth: usize) -> Option<Layers> {
        match segment.index.as_deref() {
            None => Some(Layers::Mtp(None)),
            Some(Index::At(expr)) => {
                let index = Field { checker, name: "mtp", expr }.whole(0, depth as u64 - 1)?;
                Some(Layers::Mtp(Some(index as usize)))
            }
            Some(Index::Range(..)) => checker
                .refuse(|| Diagnostic::new(segment.name.span.clone(), "`mtp` takes one index, and no range")),
        }
    }

    fn no_match(
        &self,
        segment: &Segment<'_>,
        position: usize,
        first: bool,
        before: &[&Parameter],
    ) -> Diagnostic {
        let word = segment.name.text;
        let mut choices: BTreeSet<&str> =
            before.iter().filter_map(|parameter| parameter.local_name().split('.').nth(position)).collect();
        choices.extend(before.iter().map(|parameter| parameter.kind.plural()));
        choices.extend(["all", "layers"].into_iter().filter(|_| first));
        choices.extend(self.model.mtp.filter(|_| first).map(|_| "mtp"));
        let help = if first && word == "lm" && self.model.lm_head.tied {
            "the output layer is tied: select `embedding`".into()
        } else if first && self.model.blocks.iter().any(|block| block.name == word) {
            format!("a block's layers are `layers[{word}]`")
        } else {
            suggest(word, &Vec::from_iter(choices))
        };
        Diagnostic::new(segment.name.span.clone(), format!("`{word}` matches no parameter")).help(help)
    }

    fn layers(&self, checker: &Checker, index: &Index<'_>) -> Option<Layers> {
        let count = self.model.layers.len() as i64;
        let bound = |expr: &Expr<'_>, most: i64| match checker.number(expr)? {
            Number::Whole(index) if (-count..=most).contains(&index) => Some(index),
            _ => checker.refuse(|| {
                Diagnostic::new(expr.span.clone(), format!("there is no such layer in a model of {count}"))
                    .help(format!("use a whole number from {} to {most}", -count))
            }),
        };
        match index {
            Index::At(expr) => match expr.word() {
                Some(word)
                    if !checker.constants.borrow().contains_key(word) || self.block(word).is_some() =>
                {
                    self.block(word).map(Layers::Block).or_else(|| {
                        let names: Vec<_> =
                            self.model.blocks.iter().map(|block| block.name.as_str()).collect();
                        let message = format!("there is no block or constant `{word}`");
                        checker.absent(|| {
                            Diagnostic::new(expr.span.clone(), message).help(suggest(word, &names))
                        });
                        None
                    })
                }
                _ => bound(expr, count - 1).map(Layers::Index),
            },
            Index::Range(start, end) => {
                let [start, end] = [start, end]
                    .map(|expr| expr.as_ref().map_or(Some(None), |expr| bound(expr, count).map(Some)));
                Some(Layers::Range { start: start?, end: end? })
            }
        }
    }

    fn block(&self, name: &str) -> Option<BlockId> {
        self.model.blocks.iter().position(|block| block.name == name).map(BlockId)
    }
}
