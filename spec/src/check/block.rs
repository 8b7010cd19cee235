//! Blocks. A block's settings are the arguments of its wiring. A derived block starts from its base's as they were
//! written, so a default such as `head_dim` follows an override of `heads`.

use super::fields::Section;
use crate::Block;
use crate::base::diagnostic::{Diagnostic, suggest};
use crate::elaborate::{Elaborator, Value};
use crate::syntax::library;
use crate::syntax::{Body, Name, Segment};

#[derive(Clone)]
struct Settings<'a> {
    wiring: Option<Value<'a>>,
    arguments: Vec<(Name<'a>, Value<'a>)>,
}

pub(super) fn blocks<'a>(
    sections: &[(Name<'a>, Section<'a>)],
    elaborator: &mut Elaborator<'a>,
) -> Option<Vec<Block>> {
    let (mut written, mut blocks) = (Vec::<Option<Settings>>::new(), Vec::new());
    for (name, section) in sections {
        let empty = Some(Settings { wiring: None, arguments: Vec::new() });
        let base = section
            .base
            .map_or(empty, |base| written.get(find_base(base, *section, sections, written.len())?)?.clone());
        let settings = base.and_then(|base| settings(*section, base, elaborator));
        let part = settings.as_ref().and_then(|Settings { wiring, arguments }| {
            let wiring = wiring.clone().unwrap_or(Value::word(library::WIRING, &section.span()));
            let call = arguments
                .iter()
                .fold(wiring, |call, (key, value)| elaborator.with_argument(&call, key, value.clone()));
            elaborator.part(&call, true)
        });
        blocks.push(part.map(|part| Block { name: name.text.into(), part }));
        written.push(settings);
    }
    blocks.into_iter().collect()
}

fn find_base<'a>(
    base: &Name<'a>,
    section: Section<'a>,
    all: &[(Name<'a>, Section<'a>)],
    above: usize,
) -> Option<usize> {
    let error = |message: String| Diagnostic::new(base.span.clone(), message);
    match all.iter().position(|(name, _)| name.text == base.text) {
        Some(index) if index < above => return Some(index),
        Some(index) => section.checker.report(|| {
            error("a block's base must come before it".into())
                .related(all[index].0.span.clone(), "declared here")
        }),
        None => section.checker.absent(|| {
            let names: Vec<_> = all[..above].iter().map(|(name, _)| name.text).collect();
            error(format!("there is no block `{}`", base.text)).help(suggest(base.text, &names))
        }),
    }
    None
}

fn settings<'a>(
    section: Section<'a>,
    mut settings: Settings<'a>,
    elaborator: &mut Elaborator<'a>,
) -> Option<Settings<'a>> {
    let (checker, mut own) = (section.checker, Vec::<(&Name, &[Segment], _)>::new());
    for item in section.items.iter().take(crate::base::limits::LAYER_VALUES) {
        let (key, parts) = (&item.key.whole, &item.key.segments[..]);
        let is_plain =
            item.labels.is_empty() && parts.len() <= 2 && parts.iter().all(|part| part.index.is_none());
        match (&item.body, own.iter().find(|(first, ..)| first.text == key.text)) {
            (_, Some((first, ..))) => checker.twice(&format!("`{}`", key.text), &key.span, &first.span),
            (Body::Value(expr), None) if is_plain => {
                own.push((key, parts, elaborator.evaluate(expr).given_as(parts[parts.len() - 1].name.text)))
            }
            _ => {
                let message = format!("`{:.60}` is written as `{:.60} = ...`", key.text, parts[0].name.text);
                checker.report(|| Diagnostic::new(key.span.clone(), message));
                checker.items_lost.set(true);
            }
        }
    }
    if let Some(item) = section.items.get(crate::base::limits::LAYER_VALUES) {
        let message = format!("a block has at most {} settings", crate::base::limits::LAYER_VALUES);
        return checker.refuse(|| Diagnostic::new(item.key.whole.span.clone(), message));
    }
    if let Some((.., wiring)) = own.iter().find(|(key, ..)| key.text == "wiring") {
        let keys = elaborator.layer_keys(wiring)?;
        settings.arguments.retain(|(key, _)| keys.contains(&key.text));
        settings.wiring = Some(wiring.clone());
    }
    own.retain(|(key, ..)| key.text != "wiring");
    own.sort_by_key(|(_, parts, _)| parts.len());
    for (key, parts, value) in own {
        let name = &parts[0].name;
        match (parts.get(1), settings.arguments.iter_mut().find(|(known, _)| known.text == name.text)) {
            (None, Some(known)) => *known = (name.clone(), value),
            (None, None) => settings.arguments.push((name.clone(), value)),
            (Some(inner), Some((_, call))) => *call = elaborator.with_argument(call, &inner.name, value),
            (Some(_), None) => checker.absent(|| {
                let names: Vec<_> = settings.arguments.iter().map(|(name, _)| name.text).collect();
                Diagnostic::new(key.span.clone(), format!("the block has no `{}` to change", name.text))
                    .help(suggest(name.text, &names))
            }),
        }
    }
    Some(settings)
}
