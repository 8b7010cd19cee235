//! Whether a model computes with given weights what the model that they come from did.
//!
//! Only the maths of the forward pass count. A name, `pretrained`, `max_positions`, `init_std`, padding, balancing,
//! capacity, dropout, and heads or adapters that are added do not.
//! The vocabulary and tying are left to the tensors, which show them.

use std::collections::BTreeSet;

use crate::print::real;
use crate::{Block, GroupScore, Lora, Mlp, Model, NormKind, Positions, RopeScaling, Scoring};

/// Settings as a spec names and writes them.
type Facts = Vec<(&'static str, String)>;

impl Model {
    /// One line for each setting in which this model, a plan's, departs from the one that its weights were made for.
    pub fn differences(&self, source: &Model) -> Vec<String> {
        let mut lines = Lines::default();
        lines.compare("", trunk(self), trunk(source));
        let layers = (0..self.layers.len().min(source.layers.len()))
            .map(|at| (format!(" of layer {at}"), self.layer(at), source.layer(at)));
        let mtp = self.mtp.zip(source.mtp);
        let mtp = mtp.map(|(own, other)| {
            (" of the MTP head".into(), self.block(own.block), source.block(other.block))
        });
        for (place, own, other) in layers.chain(mtp) {
            lines.compare(&place, block(own), block(other));
            // RoPE has several spellings, so its frequencies decide.
            if self.rope_table(own) != source.rope_table(other) {
                lines.compare("", rope(self, own), rope(source, other));
            }
        }
        match (&self.lora, &source.lora) {
            (Some(own), Some(other)) => {
                lines.compare("", lora(own), lora(other));
                let [own, other] = [(self, own), (source, other)].map(|(model, lora)| adapted(model, lora));
                if let Some(name) = own.symmetric_difference(&other).next() {
                    let side = if own.contains(name) { "the plan" } else { "the weights" };
                    lines.text.push(format!("LoRA's `targets` take `{name}` only in {side}"));
                }
            }
            (None, Some(_)) => {
                lines.text.push("the weights have LoRA adapters, and the plan has no `lora`".into())
            }
            (_, None) => {}
        }
        lines.text
    }
}

#[derive(Default)]
struct Lines {
    text: Vec<String>,
    /// A setting is named for the first layer in which it differs.
    named: BTreeSet<&'static str>,
}

impl Lines {
    /// A setting that only one side has follows from another that both have.
    fn compare(&mut self, place: &str, own: Facts, other: Facts) {
        for (key, value) in own {
            if let Some((_, was)) = other.iter().find(|(name, was)| *name == key && *was != value)
                && self.named.insert(key)
            {
                self.text.push(format!("{key}{place} is {value} in the plan, but {was} for the weights"));
            }
        }
    }
}

/// Kernels compute in FP32, so finer differences are none.
fn number(value: f64) -> String {
    real((value as f32).to_string().parse().unwrap_or(value))
}

fn optional(value: Option<impl ToString>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}

fn trunk(model: &Model) -> Facts {
    let positions = match model.positions {
        Positions::Rope(_) => "rope",
        Positions::Learned { .. } => "learned",
        Positions::None => "none",
    };
    vec![
        ("`hidden`", model.hidden.to_string()),
        ("the number of layers", model.layers.len().to_string()),
        ("`positions`", positions.into()),
        ("`norm`", if model.norm.kind == NormKind::Rms { "rms" } else { "layer" }.into()),
        ("the norm's `eps`", number(model.norm.eps)),
        ("`soft_cap`", optional(model.lm_head.soft_cap.map(number))),
    ]
}

fn rope(model: &Model, block: &Block) -> Facts {
    let (Positions::Rope(rope), Some(table)) = (&model.positions, model.rope_table(block)) else {
        return Vec::new();
    };
    let scaling = match rope.scaling {
        RopeScaling::None => "none".into(),
        scaling => format!("{scaling:?}"),
    };
    vec![
        ("RoPE's `theta`", number(rope.theta)),
        ("RoPE's `dims`", (2 * table.inverse_frequencies.len()).to_string()),
        ("RoPE's `scaling`", scaling),
    ]
}

fn block(Block { attention, mlp, .. }: &Block) -> Facts {
    let kind = match mlp {
        Mlp::Swiglu { .. } => "swiglu",
        Mlp::Gelu { tanh: true, .. } => "gelu with tanh",
        Mlp::Gelu { tanh: false, .. } => "gelu",
        Mlp::Moe(_) => "moe",
    };
    let mut facts = vec![
        ("`heads`", attention.heads.to_string()),
        ("`kv_heads`", attention.kv_heads.to_string()),
        ("`head_dim`", attention.head_dim.to_string()),
        ("`qk_norm`", attention.qk_norm.to_string()),
        ("`window`", optional(attention.window)),
        ("the softmax `scale`", number(attention.softmax_scale())),
        ("`mlp`", kind.into()),
        ("`ffn`", mlp.ffn().to_string()),
    ];
    if let Some(latent) = attention.latent {
        facts.extend([
            ("`kv_rank`", latent.kv_rank.to_string()),
            ("`rope_dim`", latent.rope_dim.to_string()),
            ("`value_dim`", latent.value_dim.to_string()),
            ("`interleaved`", latent.interleaved.to_string()),
            ("the latent norms' `eps`", number(latent.eps)),
        ]);
    }
    if let Some(moe) = mlp.moe() {
        // A token that may choose from every group has no groups.
        let groups = moe.groups.filter(|groups| groups.top < groups.count).map(|groups| {
            let score = if groups.score == GroupScore::Max { "max" } else { "top_two" };
            format!("{} of {} by {score}", groups.top, groups.count)
        });
        facts.extend([
            ("`experts`", moe.experts.to_string()),
            ("`top_k`", moe.top_k.to_string()),
            ("`router`", if moe.router == Scoring::Softmax { "softmax" } else { "sigmoid" }.into()),
            ("`groups`", optional(groups)),
            ("`normalize`", moe.normalize.to_string()),
            ("the experts' `scale`", number(moe.scale)),
        ]);
    }
    facts
}

fn lora(lora: &Lora) -> Facts {
    vec![("LoRA's `rank`", lora.rank.to_string()), ("LoRA's `alpha`", number(lora.alpha))]
}

fn adapted(model: &Model, lora: &Lora) -> BTreeSet<String> {
    model
        .parameters()
        .into_iter()
        .filter(|weight| lora.adapts(model, weight))
        .map(|weight| weight.name)
        .collect()
}
