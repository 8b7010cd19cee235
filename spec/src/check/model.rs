//! The `model` section and its heads.

use std::collections::BTreeSet;

use super::fields::{Entry, Fields, Section, Shape};
use super::value::Field;
use super::{block, layers, positions};
use crate::base::diagnostic::{Diagnostic, suggest};
use crate::base::limits;
use crate::elaborate::{Elaborator, Sort, Trunk, Value};
use crate::syntax::{Kind, Name, Number};
use crate::{
    Block, BlockId, BoundLayer, Dropout, Family, Function, LmHead, Model, Mtp, Norm, NormKind, Positions,
    Pretrained, Rope,
};

const MODEL: Shape = Shape {
    name: "model",
    settings: &[
        "family",
        "pretrained",
        "vocab",
        "hidden",
        "init_std",
        "positions",
        "max_positions",
        "norm",
        "embedding",
        "layers",
    ],
    entries: &[Entry::NamedSection("block"), Entry::NamedSection("head"), Entry::Section("dropout")],
    later: &["vision"],
};
const NORMS: &[Shape] = &[Shape::of("rms", &["eps"]), Shape::of("layer", &["eps"])];
const DROPOUT: Shape = Shape::of("dropout", &Dropout::NAMES);
const LM: Shape = Shape::of("head lm", &["tied", "bias", "soft_cap", "logits", "pad_multiple"]);
const VALUE: Shape = Shape::of("head value", &[]);
const MTP: Shape = Shape::of("head mtp", &["depth", "block", "weight", "detach", "own_mask"]);
const DEFAULT_EPS: f64 = 1e-5;

pub(super) fn model<'a>(
    section: Section<'a>,
    elaborator: &mut Elaborator<'a>,
    own: &[Family],
) -> Option<Model> {
    let (checker, fields) = (section.checker, section.fields(&MODEL));
    let label = &section.item.labels[0];
    let name = match label.kind {
        Kind::String(text) => Some(text),
        _ => label.word().or_else(|| {
            checker.refuse(|| Diagnostic::new(label.span.clone(), "this name must be in double quotes"))
        }),
    };
    let [vocab, hidden] = [("vocab", "32000"), ("hidden", "2048")].map(|(key, example)| {
        let size = fields.need(key, example).and_then(Field::size);
        checker.define(key, size.map(|size| Number::Whole(size as i64)));
        size
    });
    let family = fields
        .get("family")
        .filter(|field| !checker.items_lost.get() || field.expr.word().is_none())
        .and_then(|field| {
            let families: Vec<_> =
                own.iter().chain(&*super::family::LIBRARY).map(|family| (family.name(), family)).collect();
            field.word(&families, &[]).cloned()
        });
    let init_std = fields.get("init_std").and_then(Field::positive).unwrap_or(<Model>::DEFAULT_INIT_STD);
    let positions =
        fields.get("positions").map_or(Some(Positions::Rope(Rope::default())), positions::positions);
    let max_positions = max_positions(&fields, positions.as_ref());
    let own_norm = fields.get("norm").filter(|field| is_layer(*field, elaborator));
    let usual = Some(Norm { kind: NormKind::Rms, eps: DEFAULT_EPS });
    let norm = fields.get("norm").filter(|_| own_norm.is_none()).map_or(usual, norm);
    elaborator.trunk = Trunk { vocab, hidden, positions: positions.clone(), norm, own_norm: None };
    let own_norm = own_norm.map(|field| part(field, elaborator));
    elaborator.trunk.own_norm = own_norm.as_ref().map(|(call, _)| call.clone());
    let embedding = fields.get("embedding").map(|field| part(field, elaborator));
    let [own_norm, embedding] =
        [own_norm, embedding].map(|given| given.map_or(Some(None), |(_, part)| part.map(Some)));
    let dropout = fields.single("dropout").map(dropout).unwrap_or_default();
    let sections = fields.named_sections("block", limits::BLOCKS);
    let blocks = block::blocks(&sections, elaborator);
    let names: Vec<_> = sections.iter().map(|(name, _)| name.text).collect();
    let layers = fields.need("layers", "[dense * 12]").and_then(|field| layers::layers(field, &names));
    let (lm_head, value_head, mtp) = heads(&fields, elaborator);
    let mtp = mtp.map_or(Some(None), |section| self::mtp(section, &names, layers.as_deref()).map(Some));
    let model = Model {
        name: name?.into(),
        family,
        pretrained: fields.get("pretrained").and_then(pretrained).unwrap_or_default(),
        vocab: vocab?,
        hidden: hidden?,
        init_std,
        positions: positions?,
        max_positions,
        norm: norm?,
        own_norm: own_norm?,
        embedding: embedding?,
        dropout,
        blocks: blocks?,
        layers: layers?,
        lm_head,
        value_head,
        mtp: mtp?,
        lora: None,
    };
    let has_weights = |part: &BoundLayer| part.layer.values.iter().any(|value| value.node.owns_parameters());
    if let Some(field) =
        fields.get("embedding").filter(|_| model.mtp.is_some() && model.embedding.iter().any(has_weights))
    {
        return field.must_be("without parameters, since the MTP head embeds tokens too");
    }
    if let Some((message, help)) = model.sharing_fault() {
        let error = Diagnostic::new(section.span(), message);
        return section.checker.refuse(|| if help.is_empty() { error } else { error.help(help) });
    }
    within_limit(model, section)
}

/// Whether a setting names a layer that is defined.
fn is_layer(field: Field<'_>, elaborator: &Elaborator<'_>) -> bool {
    let name = if let Kind::Call(name, _) = &field.expr.kind { Some(name.text) } else { field.expr.word() };
    name.and_then(|name| elaborator.definitions.get(name))
        .is_some_and(|definition| definition.sort == Sort::Layer)
}

fn part<'a>(field: Field<'a>, elaborator: &mut Elaborator<'a>) -> (Value<'a>, Option<BoundLayer>) {
    let call = elaborator.evaluate(field.expr).given_as(field.name);
    let part = elaborator.part(&call, false);
    (call, part)
}

fn logits<'a>(lm: &Fields<'a>, elaborator: &mut Elaborator<'a>) -> Option<Function> {
    let call = match ["logits", "soft_cap"].map(|key| lm.get(key).and_then(Field::unless_none)) {
        [None, None] => return None,
        [Some(_), Some(cap)] => {
            return cap.has_no_effect("beside `logits`; call `soft_cap` in that function");
        }
        [Some(field), None] => elaborator.evaluate(field.expr).given_as(field.name),
        [None, Some(field)] => {
            let (span, cap) =
                (field.expr.span.clone(), field.positive().map(|_| elaborator.evaluate(field.expr))?);
            elaborator.with_argument(&Value::word("soft_cap", &span), &Name { text: "cap", span }, cap)
        }
    };
    elaborator.function(&call, 1)
}

pub(super) fn within_limit(model: Model, section: Section<'_>) -> Option<Model> {
    let owners =
        |block: &Block| block.layer().values.iter().filter(|value| value.node.owns_parameters()).count();
    let (count, mut names) = (model.blocks_with(&[]).map(owners).sum::<usize>(), BTreeSet::new());
    if count > limits::MODULES {
        let message = format!("the model has over {} modules, which is the limit", limits::MODULES);
        return section.checker.refuse(|| Diagnostic::new(section.span(), message));
    }
    let parameters = model.parameters_with(&model.heads());
    if let Some(twice) = parameters.iter().find(|parameter| !names.insert(&parameter.name)) {
        let error = Diagnostic::new(section.span(), format!("two parameters are called `{}`", twice.name));
        return section
            .checker
            .refuse(|| error.help("rename the `let` or the `param` that makes one of them"));
    }
    let count = parameters.iter().try_fold(0u64, |sum, parameter| sum.checked_add(parameter.elements()?));
    if count.is_none_or(|count| count > limits::PARAMETERS) {
        let message =
            format!("the model has more than {} parameters, which is the limit", limits::PARAMETERS);
        return section.checker.refuse(|| Diagnostic::new(section.span(), message));
    }
    Some(model)
}

fn max_positions(fields: &Fields<'_>, positions: Option<&Positions>) -> Option<u64> {
    let field = fields.get("max_positions");
    let written = field.and_then(Field::size);
    let Some(&Positions::Learned { count }) = positions else { return written };
    match field {
        Some(field) if written.is_some_and(|written| written != count) => {
            field.must_be(&format!("{count}, the number of learned positions"))
        }
        _ => Some(count),
    }
}

fn norm(field: Field<'_>) -> Option<Norm> {
    let call = field.call(NORMS, &[])?;
    let kind = if call.shape.name == "rms" { NormKind::Rms } else { NormKind::Layer };
    Some(Norm { kind, eps: call.get("eps").map_or(Some(DEFAULT_EPS), Field::positive)? })
}

fn pretrained(field: Field<'_>) -> Option<Pretrained> {
    match (&field.expr.kind, field.expr.word()) {
        (Kind::String(source), _) if !source.is_empty() => Some(Pretrained::From((*source).into())),
        (_, Some("true")) => Some(Pretrained::Yes),
        (_, Some("false")) => Some(Pretrained::No),
        _ => field.must_be("a hub id or a folder in double quotes, `true` or `false`"),
    }
}

fn dropout(section: Section<'_>) -> Dropout {
    let fields = section.fields(&DROPOUT);
    let [embedding, attention, residual, value] =
        Dropout::NAMES.map(|key| fields.get(key).and_then(Field::below_one).unwrap_or(0.0));
    Dropout { embedding, attention, residual, value }
}

fn heads<'a>(model: &Fields<'a>, elaborator: &mut Elaborator<'a>) -> (LmHead, bool, Option<Section<'a>>) {
    let (mut lm, mut value, mut mtp) = (LmHead::default(), false, None);
    for (name, section) in model.named_sections("head", limits::BLOCKS) {
        match name.text {
            "lm" => {
                let fields = section.fields(&LM);
                lm = LmHead {
                    tied: fields.flag("tied"),
                    bias: fields.flag("bias"),
                    logits: logits(&fields, elaborator),
                    pad_multiple: fields.get("pad_multiple").and_then(Field::size),
                };
            }
            "value" => {
                section.fields(&VALUE);
                value = true;
            }
            "mtp" => mtp = Some(section),
            other => model.checker.report(|| {
                Diagnostic::new(name.span, format!("there is no head called `{other}`"))
                    .help(suggest(other, &["lm", "mtp", "value"]))
            }),
        }
    }
    (lm, value, mtp)
}

fn mtp(section: Section<'_>, blocks: &[&str], layers: Option<&[BlockId]>) -> Option<Mtp> {
    let fields = section.fields(&MTP);
    let depth = fields.get("depth").map_or(Some(1), |field| field.whole(1, limits::MTP_DEPTH));
    let weight = fields.get("weight").and_then(Field::non_negative).unwrap_or(Mtp::DEFAULT_WEIGHT);
    let [detach, own_mask] = ["detach", "own_mask"].map(|key| fields.flag(key));
    let blocks: Vec<_> = blocks.iter().enumerate().map(|(id, &name)| (name, BlockId(id))).collect();
    let block = match fields.get("block") {
        Some(field) => field.word(&blocks, &[])?,
        None => *layers?.last()?,
    };
    Some(Mtp { depth: depth? as usize, block, weight, detach, own_mask })
}
