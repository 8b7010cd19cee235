//! Whether a model computes with given weights what the model that they come from did.
//!
//! Only the maths of the forward pass count. A name, `pretrained`, `max_positions`, `init_std`, padding, balancing,
//! capacity, dropout, and heads or adapters that are added do not. The vocabulary and tying are left to the tensors,
//! which show them. The graphs decide, and the settings that made them explain.

use std::collections::BTreeSet;

use crate::model::layer::{Layer, Node};
use crate::print::real;
use crate::{BoundLayer, Call, Lora, Model, NormKind, Positions, RopeScaling};

/// The arguments of `mixture` that only training reads.
const OF_TRAINING: [&str; 4] = ["balance", "selection_bias", "z_loss", "capacity"];

/// Settings as a spec names and writes them.
type Facts = Vec<(String, String)>;

pub(super) struct Difference {
    what: String,
    place: String,
    own: String,
    other: String,
}

impl Difference {
    pub fn line(&self, here: &str, there: &str) -> String {
        format!("{}{} is {} {here}, but {} {there}", self.what, self.place, self.own, self.other)
    }
}

impl Model {
    /// One line for each setting in which this model, a plan's, departs from the one that its weights were made for.
    pub fn differences(&self, source: &Model) -> Vec<String> {
        let mut found = Differences(self.compare(source));
        let mut others = Vec::new();
        match (&self.lora, &source.lora) {
            (Some(own), Some(other)) => {
                found.compare("", lora(own), lora(other));
                let [own, other] = [(self, own), (source, other)].map(|(model, lora)| adapted(model, lora));
                if let Some(name) = own.symmetric_difference(&other).next() {
                    let side = if own.contains(name) { "the plan" } else { "the weights" };
                    others.push(format!("LoRA's `targets` take `{name}` only in {side}"));
                }
            }
            (None, Some(_)) => {
                others.push("the weights have LoRA adapters, and the plan has no `lora`".into())
            }
            (_, None) => {}
        }
        found
            .0
            .iter()
            .map(|difference| difference.line("in the plan", "for the weights"))
            .chain(others)
            .collect()
    }

    pub(super) fn compare(&self, source: &Model) -> Vec<Difference> {
        let mut found = Differences(Vec::new());
        found.compare("", trunk(self), trunk(source));
        for (what, own, other) in [
            ("`norm`", &self.own_norm, &source.own_norm),
            ("`embedding`", &self.embedding, &source.embedding),
        ] {
            let both = own.as_ref().zip(other.as_ref());
            if both
                .map_or(own.is_some() != other.is_some(), |(own, other)| !own.layer.computes_as(&other.layer))
            {
                let [own, other] = [own, other]
                    .map(|part| part.as_ref().map_or("the usual one".into(), |part| part.call.to_string()));
                found.differ(what, "", own, other);
            }
        }
        if self.lm_head.logits != source.lm_head.logits {
            let [own, other] = [self, source].map(|model| {
                model.lm_head.logits.as_ref().map_or("none".into(), |function| function.call.to_string())
            });
            found.differ("`logits`", "", own, other);
        }
        let layers = self
            .layers
            .iter()
            .zip(&source.layers)
            .enumerate()
            .map(|(at, (&own, &other))| (Some(at), own, other));
        let mtp = self.mtp.zip(source.mtp).map(|(own, other)| (None, own.block, other.block));
        let mut seen = BTreeSet::new();
        for (layer, own, other) in layers.chain(mtp).filter(|(_, own, other)| seen.insert((*own, *other))) {
            let (own, other) = (&self.block(own).part, &source.block(other).part);
            if !own.layer.computes_as(&other.layer) {
                found.blocks(
                    &layer.map_or(" of the MTP head".into(), |layer| format!(" of layer {layer}")),
                    own,
                    other,
                );
            }
        }
        found.0
    }
}

struct Differences(Vec<Difference>);

impl Differences {
    /// A setting is named for the first layer in which it differs.
    fn differ(&mut self, what: &str, place: &str, own: String, other: String) {
        let [own, other] = [own, other].map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "));
        let other = if own == other { "defined otherwise".into() } else { other };
        if self.0.iter().all(|known| known.what != what) {
            self.0.push(Difference { what: what.into(), place: place.into(), own, other });
        }
    }

    /// A setting that only one side has follows from another that both have.
    fn compare(&mut self, place: &str, own: Facts, other: Facts) {
        for (what, value) in own {
            if let Some((_, was)) = other.iter().find(|(name, was)| *name == what && *was != value) {
                self.differ(&what, place, value, was.clone());
            }
        }
    }

    /// Of two that are known to differ.
    fn blocks(&mut self, place: &str, own: &BoundLayer, other: &BoundLayer) {
        let calls = |part: &'_ BoundLayer, path: &str| {
            Vec::from_iter(part.applied.iter().filter(|one| one.path == path).map(|one| one.call.clone()))
        };
        let mut paths: Vec<_> =
            own.applied.iter().map(|one| one.path.as_str()).filter(|path| !path.contains('.')).collect();
        paths.dedup();
        for &path in &paths {
            let (ours, theirs) = (calls(own, path), calls(other, path));
            let same = ours
                .iter()
                .find_map(|call| Some((call, theirs.iter().find(|other| other.name == call.name)?)));
            match (same, theirs.first()) {
                (Some((own, other)), _) => {
                    self.compare(place, arguments(own, other, &paths), arguments(other, own, &paths))
                }
                (None, Some(theirs)) => {
                    let what = format!("`{}`", if path.is_empty() { "wiring" } else { path });
                    self.differ(&what, place, ours[0].name.clone(), theirs.name.clone())
                }
                (None, None) => {}
            }
        }
        if let Some((own, other)) = own.layer.attentions().zip(other.layer.attentions()).next()
            && own.head_dim == other.head_dim
        {
            let scale = |scale| vec![("the softmax `scale`".into(), number(scale))];
            self.compare(place, scale(own.scores.scale), scale(other.scores.scale));
        }
        if let Some(((own_table, own), (other_table, other))) = rope(&own.layer).zip(rope(&other.layer))
            && own_table != other_table
        {
            self.compare("", own, other);
        }
        if self.0.is_empty() {
            self.differ("the block", place, own.call.to_string(), other.call.to_string());
        }
    }
}

/// Kernels compute in FP32, so finer differences are none.
fn number(value: f64) -> String {
    real((value as f32).to_string().parse().unwrap_or(value))
}

/// Those that are no layers themselves. A `scale` that one side leaves out is left to the graphs.
fn arguments(call: &Call, other: &Call, layers: &[&str]) -> Facts {
    let is_open = |name: &str| {
        name == "scale" && [call, other].iter().any(|call| call.get(name) == Some(&Call::of("none")))
    };
    let counted = call.arguments.iter().filter(|one| {
        !OF_TRAINING.contains(&&*one.name) && !layers.contains(&&*one.name) && !is_open(&one.name)
    });
    counted
        .map(|one| {
            (format!("`{}`", one.name), one.value.name.parse().map_or_else(|_| one.value.to_string(), number))
        })
        .collect()
}

fn facts<const N: usize>(facts: [(&str, String); N]) -> Facts {
    facts.into_iter().map(|(what, value)| (what.into(), value)).collect()
}

fn trunk(model: &Model) -> Facts {
    let positions = match model.positions {
        Positions::Rope(_) => "rope",
        Positions::Learned { .. } => "learned",
        Positions::None => "none",
    };
    facts([
        ("`hidden`", model.hidden.to_string()),
        ("the number of layers", model.layers.len().to_string()),
        ("`positions`", positions.into()),
        ("`norm`", if model.norm.kind == NormKind::Rms { "rms" } else { "layer" }.into()),
        ("the norm's `eps`", number(model.norm.eps)),
    ])
}

/// RoPE has several spellings, so its frequencies decide.
fn rope(layer: &Layer) -> Option<(crate::RopeTable, Facts)> {
    layer.values.iter().find_map(|value| {
        let (Node::Rotate { rope, .. } | Node::LatentAttention { rope, .. }) = &value.node else {
            return None;
        };
        let table = layer.rope_table(value)?;
        let scaling =
            if rope.scaling == RopeScaling::None { "none".into() } else { format!("{:?}", rope.scaling) };
        let dims = (2 * table.inverse_frequencies.len()).to_string();
        Some((
            table,
            facts([
                ("RoPE's `theta`", number(rope.theta)),
                ("RoPE's `dims`", dims),
                ("RoPE's `scaling`", scaling),
            ]),
        ))
    })
}

fn lora(lora: &Lora) -> Facts {
    facts([("LoRA's `rank`", lora.rank.to_string()), ("LoRA's `alpha`", number(lora.alpha))])
}

fn adapted(model: &Model, lora: &Lora) -> BTreeSet<String> {
    let weights =
        model.weights_with(&[crate::Head::Lm]).into_iter().filter(|weight| lora.adapts(model, weight));
    weights.map(|weight| weight.name).collect()
}
