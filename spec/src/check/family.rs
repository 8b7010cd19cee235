//! `family` sections, the library's and a spec's own. Their expressions get a meaning only beside a config or a model.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use crate::base::diagnostic::{Diagnostic, Span, suggest};
use crate::base::limits;
use crate::model::family::{Binding, Declaration, Expression, Family, Key, KeyKind, Place, Table, Turns};
use crate::syntax::{Body, Expr, Item, Kind, Name, RESERVED, library};

const STATEMENTS: [&str; 11] = [
    "architectures",
    "model_type",
    "text_model",
    "implied",
    "key",
    "let",
    "refuse",
    "notice",
    "lacks",
    "model",
    "weights",
];

/// Each with its options, of which the first may go without its name.
const KINDS: [(&str, KeyKind, &[&str]); 11] = [
    ("size", KeyKind::Size, &["default", "null", "also", "write", "counts"]),
    ("whole", KeyKind::Whole, &["default", "least", "null", "also", "write", "in_rope"]),
    ("number", KeyKind::Number, &["default", "least", "null", "also", "write", "in_rope"]),
    ("flag", KeyKind::Flag, &["default", "null", "also", "write"]),
    ("choice", KeyKind::Choice, &["of", "also", "write"]),
    ("each", KeyKind::Each, &["of", "default", "write"]),
    ("indices", KeyKind::Indices, &["default", "write"]),
    ("layered", KeyKind::Layered, &["name", "default"]),
    ("lower_limit", KeyKind::LowerLimit, &["default"]),
    ("any", KeyKind::Any, &["write"]),
    (
        "rope",
        KeyKind::Rope,
        &["theta", "positions", "fraction", "scales_scores", "axes", "needs_scaling", "by_kind"],
    ),
];

/// A base comes before the families that derive from it.
pub(crate) static LIBRARY: LazyLock<Vec<Family>> = LazyLock::new(|| {
    let items: Vec<_> = library::ITEMS.iter().flatten().filter(|item| named(item).is_some()).collect();
    let mut families = declare_all(&items, &[], &mut Vec::new());
    families.sort_by_key(|family| family.depth);
    families.into_iter().map(|family| Family(Arc::new(family))).collect()
});

/// The name of a family, if the item is one.
pub(super) fn named<'a>(item: &Item<'a>) -> Option<&'a str> {
    match (item.key.whole.text, &item.labels[..], &item.body) {
        ("family", [label], Body::Section { .. }) => label.word(),
        _ => None,
    }
}

/// A spec's own, each with its text; but for those that only repeat the library's.
pub(super) fn own<'a>(items: &[&'a Item<'a>], errors: &mut Vec<Diagnostic>) -> Vec<(Declaration, &'a str)> {
    if items.is_empty() {
        return Vec::new();
    }
    let families = declare_all(items, &LIBRARY, errors).into_iter();
    let new = families.filter(|own| LIBRARY.iter().all(|family| *family.0 != *own));
    new.filter_map(|own| {
        items.iter().find(|item| named(item) == Some(&own.name)).map(|item| (own, item.text))
    })
    .collect()
}

/// A base is one of `items`, or else one of `known`. So is a base of the family's own name.
fn declare_all(items: &[&Item<'_>], known: &[Family], errors: &mut Vec<Diagnostic>) -> Vec<Declaration> {
    if let Some(item) = items.get(limits::FAMILIES).filter(|_| !known.is_empty()) {
        let message = format!("a spec has at most {} families", limits::FAMILIES);
        errors.push(Diagnostic::new(item.labels[0].span.clone(), message));
        return Vec::new();
    }
    let (mut waiting, mut done) = (items.to_vec(), Vec::<Declaration>::new());
    let waits = |item: &Item, waiting: &[&Item]| {
        base(item).is_some_and(|base| {
            named(item) != Some(base.text) && waiting.iter().any(|other| named(other) == Some(base.text))
        })
    };
    while let Some(at) = waiting.iter().position(|item| !waits(item, &waiting)) {
        let item = waiting.remove(at);
        let (name, span) = (named(item).unwrap_or_default(), &item.labels[0].span);
        let bases = || done.iter().chain(known.iter().map(|family| &*family.0));
        let start = base(item).map_or(Ok(Declaration::default()), |base| {
            let found = bases().find(|family| family.name == base.text);
            found.map(|base| Declaration { depth: base.depth + 1, ..base.clone() }).ok_or_else(|| {
                let names: Vec<_> = bases().map(|family| family.name.as_str()).collect();
                Diagnostic::new(base.span.clone(), format!("there is no family `{}`", base.text))
                    .help(suggest(base.text, &names))
            })
        });
        match start {
            _ if done.iter().any(|family| family.name == name) => {
                errors.push(Diagnostic::new(span.clone(), format!("`{name}` is defined twice")))
            }
            Ok(start) => done.push(declare(item, start, errors)),
            Err(error) => errors.push(error),
        }
    }
    errors.extend(
        waiting
            .iter()
            .map(|item| Diagnostic::new(item.labels[0].span.clone(), "this family derives from itself")),
    );
    done
}

fn base<'a>(item: &'a Item<'a>) -> Option<&'a Name<'a>> {
    if let Body::Section { base, .. } = &item.body { base.as_ref() } else { None }
}

type Read<T> = Result<T, Diagnostic>;

fn written_as<T>(span: &Span, what: &str, usage: &str) -> Read<T> {
    Err(Diagnostic::new(span.clone(), format!("{what} is written as `{usage}`")))
}

fn declare(item: &Item<'_>, base: Declaration, errors: &mut Vec<Diagnostic>) -> Declaration {
    let (name, span) = (named(item).unwrap_or_default().to_string(), &item.labels[0].span);
    let mut family =
        Declaration { model_type: name.clone(), name, classes: Table::default(), is_implied: false, ..base };
    let (mut lines, mut seen, before) = (Vec::new(), BTreeSet::new(), errors.len());
    flatten(item, "", &mut lines);
    if lines.len() > limits::FAMILY_STATEMENTS {
        let message = format!("a family has at most {} statements", limits::FAMILY_STATEMENTS);
        errors.push(Diagnostic::new(span.clone(), message));
        return family;
    }
    for (section, line) in lines {
        let label = line.labels.first().and_then(Expr::word).unwrap_or_default();
        let key = line.key.whole.text;
        let identity = (section.clone(), if key == "key" { "let" } else { key }, label);
        let twice = || Diagnostic::new(line.key.whole.span.clone(), "this is set twice");
        errors.extend(if seen.insert(identity) {
            statement(&mut family, &section, line).err()
        } else {
            Some(twice())
        });
    }
    let needs = [
        (family.classes.get("lm").is_some(), "architectures { lm = \"CLASS\" }"),
        (family.settings.get("layers").is_some(), "model { layers = KEY }"),
    ];
    let missing = needs.into_iter().find(|(has, _)| !has).filter(|_| errors.len() == before);
    errors
        .extend(missing.map(|(_, usage)| Diagnostic::new(span.clone(), format!("a family needs `{usage}`"))));
    family
}

/// Each line that is no section, with the sections around it, as in `model.lm.`.
fn flatten<'a>(section: &'a Item<'a>, around: &str, lines: &mut Vec<(String, &'a Item<'a>)>) {
    let Body::Section { items, .. } = &section.body else { return };
    for item in items {
        let name = match (item.key.whole.text, &item.labels[..], &item.body, around) {
            (name @ ("architectures" | "model" | "weights"), [], Body::Section { base: None, .. }, "")
            | (name @ ("block" | "dropout"), [], Body::Section { base: None, .. }, "model.") => Some(name),
            ("head", [head], Body::Section { base: None, .. }, "model.") => head.word(),
            _ => None,
        };
        match name {
            Some(name) => flatten(item, &format!("{around}{name}."), lines),
            None => lines.push((around.into(), item)),
        }
    }
}

fn statement(family: &mut Declaration, section: &str, item: &Item<'_>) -> Read<()> {
    let Name { text: key, span } = &item.key.whole;
    if section.is_empty() && !STATEMENTS.contains(key) {
        let error = Diagnostic::new(span.clone(), format!("`{key:.60}` is no statement of a family"));
        return Err(error.help(suggest(key, &STATEMENTS)));
    }
    let is_named = section.is_empty() && ["key", "let", "refuse", "notice", "lacks"].contains(key);
    let is_section =
        section.is_empty() && !is_named && !["model_type", "text_model", "implied"].contains(key);
    let (name, value) = match (&item.labels[..], &item.body) {
        ([label], Body::Value(value)) if is_named && label.word().is_some() => {
            (label.word().unwrap_or_default(), value)
        }
        ([], Body::Value(value)) if !is_named && !is_section && !key.contains('[') => (*key, value),
        _ => {
            let rest = if is_named {
                "NAME = ..."
            } else if is_section {
                "{ ... }"
            } else {
                "= ..."
            };
            return written_as(span, "this", &format!("{key:.60} {rest}"));
        }
    };
    if is_named && (RESERVED.contains(&name) || name == "index") {
        return Err(Diagnostic::new(
            item.labels[0].span.clone(),
            format!("`{name}` cannot be given a new meaning"),
        ));
    }
    match (section, *key) {
        ("", "model_type") => family.model_type = text(value)?,
        ("", "text_model") => family.text_model = Some(text(value)?),
        ("", "implied") if value.word() == Some("true") => family.is_implied = true,
        ("", "implied") => return written_as(span, "this", "implied = true"),
        ("", "key") => family.names.set(name, Binding::Key(self::key(value)?)),
        ("", "let") => family.names.set(name, Binding::Let(expression(value)?)),
        ("", "refuse") => family.refusals.set(name, expression(value)?),
        ("", "notice") => family.notices.set(name, expression(value)?),
        ("", _) => family.lacks.set(name, expression(value)?),
        ("architectures.", "lm" | "value" | "trunk") => family.classes.set(name, text(value)?),
        ("architectures.", _) => {
            return written_as(span, "a class", "lm = ...`, `value = ...` or `trunk = ...");
        }
        ("weights.", "trunk") => {
            let mut all = texts(value)?.into_iter();
            (family.trunk, family.other_trunks) = (all.next().unwrap_or_default(), all.collect());
        }
        ("weights.", "others") => family.others = texts(value)?,
        ("weights.", "not_in_peft") => family.not_in_peft = texts(value)?,
        ("weights.", "ignore") => family.ignored = texts(value)?,
        ("weights.", _) if value.word() == Some("none") => family.places.0.retain(|(own, _)| own != name),
        ("weights.", _) => family.places.set(name, place(value)?),
        _ => setting(family, &format!("{}{name}", &section["model.".len()..]), expression(value)?, span)?,
    }
    Ok(())
}

/// `attention.window = ...` in a block changes one argument of the call that `attention` is, or that its `let` is.
fn setting(family: &mut Declaration, path: &str, value: Expression, span: &Span) -> Read<()> {
    let Some((whole, argument)) = path.rsplit_once('.').filter(|(whole, _)| whole.contains('.')) else {
        family.settings.set(path, value);
        return Ok(());
    };
    let mut current = family.settings.get(whole);
    if let Some(Expression::Word(word)) = current
        && let Some(Binding::Let(call)) = family.names.get(word)
    {
        current = Some(call);
    }
    match current.cloned() {
        Some(Expression::Call(name, mut arguments)) if name != "if" && name != "when" => {
            arguments.retain(|(own, _)| own != argument);
            arguments.push((argument.into(), value));
            family.settings.set(whole, Expression::Call(name, arguments));
            Ok(())
        }
        _ => Err(Diagnostic::new(span.clone(), "there is no single call here whose argument could change")
            .help("set all of it")),
    }
}

fn text(expr: &Expr<'_>) -> Read<String> {
    if let Kind::String(text) = expr.kind {
        Ok(text.into())
    } else {
        written_as(&expr.span, "this", "\"TEXT\"")
    }
}

fn texts(expr: &Expr<'_>) -> Read<Vec<String>> {
    if let Kind::List(elements) = &expr.kind {
        elements.iter().map(text).collect()
    } else {
        Ok(vec![text(expr)?])
    }
}

/// What is in the brackets, if it is a call of that name.
fn within<'e, 'a>(expr: &'e Expr<'a>, name: &str) -> Option<&'e Expr<'a>> {
    match &expr.kind {
        Kind::Call(own, arguments) if own.text == name && arguments.len() == 1 => Some(&arguments[0].value),
        _ => None,
    }
}

fn place(expr: &Expr<'_>) -> Read<Place> {
    let transposed = within(expr, "transposed");
    let (outer, orders) = (
        transposed.unwrap_or(expr),
        [
            ("by_head", Turns::Heads),
            ("by_key_head", Turns::KeyHeads),
            ("by_row", Turns::Rows),
            ("by_layer", Turns::Layers),
        ],
    );
    let (inner, turns) =
        orders.into_iter().find_map(|(name, turns)| Some((within(outer, name)?, turns))).unzip();
    let place = Place { names: texts(inner.unwrap_or(outer))?, transposed: transposed.is_some(), turns };
    if place.names.is_empty() { written_as(&expr.span, "a place", "\"NAME\"") } else { Ok(place) }
}

fn key(expr: &Expr<'_>) -> Read<Key> {
    let (name, arguments) = match &expr.kind {
        Kind::Call(name, arguments) => (name.text, &arguments[..]),
        _ => (expr.word().unwrap_or_default(), &[][..]),
    };
    let Some(&(_, kind, keys)) = KINDS.iter().find(|(own, ..)| *own == name) else {
        let error = Diagnostic::new(
            expr.span.clone(),
            "this is no kind of key, and a value that no config sets is a `let`",
        );
        return Err(error.help(suggest(name, &KINDS.map(|(name, ..)| name))));
    };
    let mut options = Table::default();
    for (at, argument) in arguments.iter().enumerate() {
        let option = argument.name.as_ref().map_or(if at == 0 { keys[0] } else { "" }, |name| name.text);
        let (span, value) = (&argument.value.span, expression(&argument.value)?);
        if !keys.contains(&option) || options.get(option).is_some() {
            let error = Diagnostic::new(span.clone(), format!("`{name}` has no place for this"));
            return Err(error.help(suggest(option, keys)));
        }
        let is_literal = |one: &Expression| matches!(one, Expression::Text(_) | Expression::Number(_));
        match (option, &value) {
            ("of", Expression::List(all)) if !all.is_empty() && all.iter().all(is_literal) => {}
            ("of", _) => return written_as(span, "a list of choices", "[\"one\", \"other\"]"),
            ("also" | "name" | "counts", Expression::Word(_)) | ("least", Expression::Number(_)) => {}
            ("name" | "counts", _) => return written_as(span, "this", &format!("{option} = KEY")),
            ("in_rope" | "needs_scaling" | "by_kind", _) if !value.is("true") => {
                return written_as(span, "this", &format!("{option} = true"));
            }
            ("also", _) => return written_as(span, "a key's other name", "also = KEY"),
            ("least", _) => return written_as(span, "this", "least = NUMBER"),
            _ => {}
        }
        options.set(option, value);
    }
    let needed: &[&str] = match kind {
        KeyKind::Choice | KeyKind::Each => &["of"],
        KeyKind::Rope => &["theta", "positions"],
        KeyKind::Layered => &["name", "default"],
        _ => &[],
    };
    match needed.iter().find(|option| options.get(option).is_none()) {
        Some(option) => Err(Diagnostic::new(expr.span.clone(), format!("`{name}` needs `{option}`"))),
        None => Ok(Key { kind, options }),
    }
}

pub(crate) fn expression(expr: &Expr<'_>) -> Read<Expression> {
    let call = |name: &str, operands: Vec<Expression>| {
        Expression::Call(name.into(), operands.into_iter().map(|operand| (String::new(), operand)).collect())
    };
    let all = |exprs: &[Expr<'_>]| exprs.iter().map(expression).collect::<Read<Vec<_>>>();
    Ok(match &expr.kind {
        Kind::Number(number) => Expression::Number(*number),
        Kind::String(text) => Expression::Text((*text).into()),
        Kind::Path(path) if !path.whole.text.contains('[') => Expression::word(path.whole.text),
        Kind::Path(_) | Kind::Bytes(..) => {
            return Err(Diagnostic::new(expr.span.clone(), "this has no meaning in a family"));
        }
        Kind::List(elements) => Expression::List(all(elements)?),
        Kind::Call(name, arguments) => {
            let each = arguments.iter().map(|one| {
                Ok((one.name.as_ref().map_or("", |name| name.text).into(), expression(&one.value)?))
            });
            Expression::Call(name.text.into(), each.collect::<Read<_>>()?)
        }
        Kind::Negate(operand) => call("-", vec![Expression::whole(0), expression(operand)?]),
        Kind::Power(sides) => call("^", all(&**sides)?),
        Kind::Compare(symbol, sides) => call(symbol, all(&**sides)?),
        Kind::Chain(_, others) if others.len() > limits::NESTING => {
            return Err(Diagnostic::new(
                expr.span.clone(),
                format!("a family has at most {} operators in a row", limits::NESTING),
            ));
        }
        Kind::Chain(first, others) => {
            others.iter().try_fold(expression(first)?, |left, (operator, right)| {
                Ok::<_, Diagnostic>(call(&operator.to_string(), vec![left, expression(right)?]))
            })?
        }
    })
}
