//! Gives the syntax tree its meaning. Each reader reports what is wrong and returns `None`, and
//! checking goes on with whatever does not depend on the missing value.

mod assertion;
mod block;
pub(crate) mod family;
mod fields;
mod layers;
mod lora;
mod model;
mod number;
mod positions;
mod precision;
mod role;
mod selector;
mod settings;
mod train;
mod value;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use crate::base::diagnostic::{Diagnostic, Span};
use crate::base::limits;
use crate::elaborate::{Definitions, Elaborator};
use crate::model::family::Declaration;
use crate::syntax::{self, File, Name, Number};
use crate::syntax::{format, include};
use crate::{Diagnostics, Family, Included};
use crate::{Model, Spec};
use fields::{Entry, Fields, Shape};

const FILE: Shape = Shape {
    name: "a spec",
    settings: &[],
    entries: &[
        Entry::NamedValue("const"),
        Entry::Elsewhere("include", "include \"FILE\""),
        Entry::Elsewhere("fn", "fn NAME(ARGUMENTS) = ..."),
        Entry::Elsewhere("layer", "layer NAME(ARGUMENTS) { ... }"),
        Entry::Elsewhere("loss", "loss NAME(ARGUMENTS) { ... }"),
        Entry::Elsewhere("family", "family NAME { ... }"),
        Entry::NamedSection("model"),
        Entry::NamedSection("role"),
        Entry::Section("precision"),
        Entry::Section("train"),
        Entry::Section("cluster"),
        Entry::Section("parallel"),
        Entry::Section("lora"),
        Entry::Section("assert"),
    ],
    later: &[],
};

/// Parses and checks a spec that stands alone. `origin` is what messages call the text, usually its file's name.
pub fn parse(origin: &str, source: &str) -> Result<Spec, Diagnostics> {
    parse_with(origin, source, |_, _| Err("only a spec that is read from a file can include another".into()))
}

/// `read` gets the origin of a text and a name that it includes, and returns that file or why it cannot.
pub fn parse_with(
    origin: &str,
    source: &str,
    read: impl FnMut(&str, &str) -> Result<Included, String>,
) -> Result<Spec, Diagnostics> {
    check_text(origin, source, read, spec)
}

/// As [`parse_with`], for a text that defines families, and needs no model. Each comes after its base.
pub fn parse_families(
    origin: &str,
    source: &str,
    read: impl FnMut(&str, &str) -> Result<Included, String>,
) -> Result<Vec<Family>, Diagnostics> {
    check_text(origin, source, read, |checker, _, _, own| {
        let help = "`shardwright library` lists those to start from";
        let refusal =
            || checker.refuse(|| Diagnostic::new(0..0, "this defines no family of its own").help(help));
        Some(own.families)
            .filter(|families| !families.is_empty() || checker.items_lost.get())
            .or_else(refusal)
    })
}

/// What a spec defines beside its sections.
struct Own {
    definitions: Vec<String>,
    families: Vec<Family>,
}

fn check_text<T>(
    origin: &str,
    source: &str,
    read: impl FnMut(&str, &str) -> Result<Included, String>,
    meaning: impl for<'a> FnOnce(&'a Checker, &Fields<'a>, &mut Elaborator<'a>, Own) -> Option<T>,
) -> Result<T, Diagnostics> {
    let sources = include::gather(origin, source, read)?;
    let files: Vec<_> = sources.iter().map(|source| syntax::parse(&source.text, source.start)).collect();
    check(&files, meaning).map_err(|errors| Diagnostics::new(sources.clone(), errors))
}

fn check<T>(
    files: &[File<'_>],
    meaning: impl for<'a> FnOnce(&'a Checker, &Fields<'a>, &mut Elaborator<'a>, Own) -> Option<T>,
) -> Result<T, Vec<Diagnostic>> {
    let mut errors: Vec<_> = files.iter().flat_map(|file| file.errors.clone()).collect();
    if files.iter().any(|file| file.unbalanced) {
        return Err(errors);
    }
    let items = files.iter().flat_map(|file| &file.items).filter(|item| include::named(item).is_none());
    let (definitions, items) = Definitions::of(items, &role::primitives(), &mut errors);
    let (families, items): (Vec<_>, Vec<_>) =
        items.into_iter().partition(|item| family::named(item).is_some());
    let (families, texts): (Vec<_>, Vec<_>) = family::own(&families, &mut errors).into_iter().unzip();
    let checker = Checker {
        items_lost: Cell::new(!errors.is_empty()),
        errors: RefCell::new(errors),
        constants: RefCell::default(),
        worked_out: RefCell::default(),
        selectors: Cell::new(0),
    };
    let top = checker.fields(&FILE, 0..0, items);
    number::define_constants(&checker, &top);
    let mut elaborator = Elaborator::new(definitions, checker.constants.borrow().clone());
    let definitions = self::definitions(&elaborator, &texts);
    let families = families
        .into_iter()
        .map(|own| Family(Declaration { definitions: definitions.clone(), ..own }.into()))
        .collect();
    let result = meaning(&checker, &top, &mut elaborator, Own { definitions, families });
    for (error, is_absence) in std::mem::take(&mut elaborator.errors) {
        if is_absence { checker.absent(|| error) } else { checker.report(|| error) }
    }
    let errors = checker.errors.take();
    result.filter(|_| errors.is_empty()).ok_or(errors)
}

/// The text that a printed spec needs for its calls to mean what they do here.
fn definitions(elaborator: &Elaborator<'_>, families: &[&str]) -> Vec<String> {
    let texts = elaborator.definitions.own.iter().map(|own| own.item.text).chain(families.iter().copied());
    let texts: Vec<_> = texts.map(|text| format::format(text).trim_end().to_string()).collect();
    let named: BTreeSet<_> =
        texts.iter().flat_map(|text| syntax::words(text)).filter(|&word| word != "hidden").collect();
    let constants = elaborator
        .constants
        .iter()
        .filter(|(name, _)| named.contains(name.as_str()) || elaborator.is_also_a_word(name));
    let constants: Vec<_> =
        constants.filter_map(|(name, value)| Some(format!("const {name} = {}", (*value)?))).collect();
    [constants, texts].concat()
}

fn spec<'a>(
    checker: &'a Checker,
    top: &Fields<'a>,
    elaborator: &mut Elaborator<'a>,
    own: Own,
) -> Option<Spec> {
    let mut model = match top.single("model") {
        Some(section) => model::model(section, elaborator, &own.families),
        None => {
            checker
                .absent(|| Diagnostic::new(0..0, "the spec has no model").help("add `model NAME { ... }`"));
            None
        }
    };
    if let Some(section) = top.single("lora") {
        let lora = lora::lora(section, model.as_ref());
        model = model
            .zip(lora)
            .and_then(|(model, lora)| model::within_limit(Model { lora: Some(lora), ..model }, section));
    }
    let roles = role::roles(top, model.as_ref(), elaborator);
    let precision = top
        .single("precision")
        .map(|section| precision::precision(section, model.as_ref()))
        .unwrap_or_default();
    let train = top.single("train").map(|section| train::train(section, model.as_ref())).unwrap_or_default();
    let cluster = top.single("cluster").map(settings::cluster).unwrap_or_default();
    let parallel =
        top.single("parallel").map(|section| settings::parallel(section, model.as_ref())).unwrap_or_default();
    let (section, model) = (top.single("assert"), model?);
    let assertions =
        section.map(|section| assertion::assertions(section, &model, &roles)).unwrap_or_default();
    Some(Spec { definitions: own.definitions, model, roles, precision, train, cluster, parallel, assertions })
}

struct Checker {
    errors: RefCell<Vec<Diagnostic>>,
    /// A constant whose definition is wrong is `None`, so that its uses stay quiet.
    constants: RefCell<BTreeMap<String, Option<Number>>>,
    /// Results by span. A setting may be read more than once, however long it is.
    worked_out: RefCell<BTreeMap<(usize, usize), Option<Number>>>,
    /// Some item could not be read, and may have held what now looks absent.
    items_lost: Cell<bool>,
    selectors: Cell<usize>,
}

impl Checker {
    /// Messages are built lazily, since past the limit a search for near misses would be wasted.
    fn report(&self, error: impl FnOnce() -> Diagnostic) {
        if self.errors.borrow().len() <= limits::ERRORS {
            let error = error();
            if !self.errors.borrow().contains(&error) {
                self.errors.borrow_mut().push(error);
            }
        }
    }

    fn refuse<T>(&self, error: impl FnOnce() -> Diagnostic) -> Option<T> {
        self.report(error);
        None
    }

    /// Reports that something is missing or undefined, unless an earlier error may be the cause.
    fn absent(&self, error: impl FnOnce() -> Diagnostic) {
        if !self.items_lost.get() {
            self.report(error);
        }
    }

    fn not_built(&self, name: &Name<'_>, help: impl FnOnce() -> String) {
        self.report(|| {
            Diagnostic::new(name.span.clone(), format!("`{}` is not built yet", name.text)).help(help())
        });
    }

    fn twice(&self, what: &str, span: &Span, first: &Span) {
        self.report(|| {
            Diagnostic::new(span.clone(), format!("{what} appears twice"))
                .related(first.clone(), "first here")
        });
    }
}
