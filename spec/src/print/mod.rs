//! A spec as text that parses back to the same spec. Settings at their defaults are left out.

mod model;
mod precision;
mod role;
mod train;

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use crate::syntax::library;
use crate::syntax::{Number, words};
use crate::{Call, Choice, Spec};
use crate::{Diagnostics, Family};
pub(crate) use model::rope;

/// For any spec that [`crate::parse`] or [`crate::family::import`] gave, `parse(print(spec)) == spec`.
pub fn print(spec: &Spec) -> String {
    let mut sections = spec.definitions.clone();
    sections.push(model::model(&spec.model));
    if spec.roles != [spec.model.implied_role()] {
        sections.push(spec.roles.iter().map(role::role).collect::<Vec<_>>().join("\n"));
    }
    let gpu = spec.cluster.gpu.as_ref().map(|gpu| format!("\"{gpu}\""));
    let cluster = Settings::default().maybe("gpus", spec.cluster.gpus).maybe("gpu", gpu);
    let layout = &spec.parallel;
    let parallel = Settings::default()
        .choice("tp", layout.tp)
        .choice("sp", layout.sp)
        .choice("pp", layout.pp)
        .choice("vpp", layout.vpp)
        .choice("cp", layout.cp)
        .choice("ep", layout.ep)
        .choice("etp", layout.etp)
        .choice("dp", layout.dp)
        .choice("zero", layout.zero)
        .choice("replicas", layout.replicas)
        .choice("zero_bubble", layout.zero_bubble)
        .maybe(
            "stage_layers",
            layout.stage_layers.as_ref().map(|counts| list(counts.iter().map(u64::to_string).collect())),
        );
    let settings = [
        ("lora", model::lora(&spec.model)),
        ("precision", precision::precision(spec)),
        ("train", train::train(spec)),
        ("cluster", cluster),
        ("parallel", parallel),
        ("assert", role::assertions(spec)),
    ];
    sections.extend(
        settings
            .iter()
            .filter(|(_, settings)| !settings.0.is_empty())
            .map(|(key, settings)| settings.section(key)),
    );
    sections.join("\n\n") + "\n"
}

impl Spec {
    /// The text of each of its own definitions that nothing in it names.
    pub fn idle_definitions(&self) -> Vec<&str> {
        if self.definitions.is_empty() {
            return Vec::new();
        }
        let sections = print(&Spec { definitions: Vec::new(), ..self.clone() });
        let own = self.definitions.iter().filter_map(|text| Some((words(text).nth(1)?, text.as_str())));
        let mut idle: Vec<_> = own.chain(library::entries().map(|entry| (entry.name, entry.text))).collect();
        let mut named: BTreeSet<_> =
            words(&sections).chain([library::WIRING, crate::elaborate::CRITIC]).collect();
        while let Some(at) = idle.iter().position(|(name, _)| named.contains(name)) {
            named.extend(words(idle.remove(at).1));
        }
        let own = self
            .definitions
            .iter()
            .filter(|text| !text.starts_with("const ") && idle.iter().any(|(_, idle)| idle == text));
        own.map(String::as_str).collect()
    }

    /// As if it included the file of a family of the user's, and named that family.
    pub fn with_family(mut self, family: &Family) -> Result<Spec, Diagnostics> {
        self.definitions.retain(|own| !family.definitions().contains(own));
        self.definitions.extend_from_slice(family.definitions());
        self.model.family = Some(family.clone());
        crate::parse("the spec with the family's file", &print(&self))
    }
}

/// With what it uses of the library, so that it means the same whatever becomes of that.
pub fn print_with_library(spec: &Spec) -> String {
    let text = print(spec);
    let own: Vec<_> = spec
        .definitions
        .iter()
        .filter(|text| !text.starts_with("const "))
        .filter_map(|text| words(text).nth(1))
        .collect();
    let (mut named, mut used): (BTreeSet<_>, _) =
        (words(&text).chain([library::WIRING]).collect(), BTreeSet::new());
    while let Some(entry) = library::entries()
        .find(|entry| named.contains(entry.name) && !own.contains(&entry.name) && !used.contains(entry.name))
    {
        used.insert(entry.name);
        named.extend(words(entry.text));
    }
    let texts = library::entries()
        .filter(|entry| used.contains(entry.name))
        .map(|entry| format!("\n{}\n", entry.text));
    format!("{text}\n# From the library.\n{}", texts.collect::<String>())
}

pub(crate) fn real(real: f64) -> String {
    Number::Real(real).to_string()
}

impl Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let arguments = self.arguments.iter().enumerate().map(|(at, argument)| {
            let is_bare = argument.name.is_empty() || self.arguments[..=at].iter().all(|one| !one.is_named);
            if is_bare {
                argument.value.to_string()
            } else {
                format!("{} = {}", argument.name, argument.value)
            }
        });
        let arguments = Settings(arguments.collect());
        f.write_str(&if self.name.is_empty() { list(arguments.0) } else { arguments.call(&self.name) })
    }
}

/// Text longer than this goes over several lines.
const WIDTH: usize = 88;

/// The contents of a section or a call, one string each.
#[derive(Default)]
struct Settings(Vec<String>);

impl Settings {
    fn push(mut self, text: String) -> Self {
        self.0.push(text);
        self
    }

    fn set(self, key: &str, value: impl Display) -> Self {
        self.push(format!("{key} = {value}"))
    }

    fn maybe(self, key: &str, value: Option<impl Display>) -> Self {
        value.into_iter().fold(self, |settings, value| settings.set(key, value))
    }

    fn flag(self, key: &str, value: bool) -> Self {
        self.maybe(key, value.then_some(true))
    }

    fn real(self, key: &str, value: f64, default: f64) -> Self {
        self.maybe(key, (value != default).then(|| real(value)))
    }

    fn choice(self, key: &str, choice: Choice<impl Display>) -> Self {
        match choice {
            Choice::Unnamed => self,
            Choice::Auto => self.set(key, "auto"),
            Choice::Fixed(value) => self.set(key, value),
        }
    }

    fn call(&self, name: &str) -> String {
        if self.0.is_empty() { name.into() } else { bracket(&format!("{name}("), &self.0, ")") }
    }

    fn section(&self, heading: &str) -> String {
        let line = format!("{heading} {{ {} }}", self.0.join(", "));
        match self.0.len() {
            0 => format!("{heading} {{}}"),
            _ if line.len() <= 72 && !line.contains('\n') && line.matches('{').count() == 1 => line,
            _ => format!("{heading} {{\n{}}}", indented(&self.0, "")),
        }
    }
}

fn list(elements: Vec<String>) -> String {
    bracket("[", &elements, "]")
}

fn bracket(open: &str, elements: &[String], close: &str) -> String {
    let line = format!("{open}{}{close}", elements.join(", "));
    if line.len() <= WIDTH && !line.contains('\n') {
        line
    } else {
        format!("{open}\n{}{close}", indented(elements, ","))
    }
}

fn indented(elements: &[String], separator: &str) -> String {
    elements
        .iter()
        .flat_map(|element| ["  ".into(), element.replace('\n', "\n  "), format!("{separator}\n")])
        .collect()
}
