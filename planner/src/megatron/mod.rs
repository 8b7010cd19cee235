//! The bridge to Megatron-LM's arguments, as megatron-core 0.21 reads them. docs/megatron.md has the correspondence.

mod import;
mod model;
mod run;
mod script;
mod settings;
mod usual;
mod words;

use std::fmt::Display;

use shardwright_plan::Layout;
use shardwright_spec::Spec;

pub use self::import::import;
pub use self::words::is_argument_list;
use crate::Error;

#[derive(Debug, Default)]
pub struct Arguments {
    pub words: Vec<String>,
    /// Each way in which Megatron-LM will depart from the plan, short of computing another model.
    pub notices: Vec<String>,
    /// Of the environment. One without a value must be unset.
    variables: Vec<(&'static str, Option<&'static str>)>,
    refused: Vec<String>,
}

/// Without it, Transformer Engine's blockwise scales are powers of two.
const FP32_SCALES: &str = "NVTE_FP8_BLOCK_SCALING_FP32_SCALES";
/// No argument changes this.
const NARROWER_OUTPUTS: &str = "Megatron-LM draws the output projections of attention and the MLPs with the standard deviation \
    init_std / sqrt(2 * layers), and Shardwright with init_std, so losses from random weights differ";

pub fn export(spec: &Spec, layout: &Layout) -> Result<Arguments, Error> {
    written(&[model::write, run::training, run::precision, run::sizes, run::stages], spec, layout)
}

/// What no choice of layout can mend.
pub(crate) fn check_model(spec: &Spec, layout: &Layout) -> Result<(), Error> {
    written(&[model::write, run::training, run::precision], spec, layout).map(drop)
}

/// Of a layout whose stages and recompute are yet to be chosen.
pub(crate) fn check_sizes(spec: &Spec, layout: &Layout) -> Result<(), Error> {
    written(&[run::sizes], spec, layout).map(drop)
}

pub(crate) fn check_layout(spec: &Spec, layout: &Layout) -> Result<(), Error> {
    written(&[run::stages], spec, layout).map(drop)
}

fn written(
    parts: &[fn(&mut Arguments, &Spec, &Layout)],
    spec: &Spec,
    layout: &Layout,
) -> Result<Arguments, Error> {
    let mut arguments = Arguments::default();
    parts.iter().for_each(|part| part(&mut arguments, spec, layout));
    if arguments.refused.is_empty() { Ok(arguments) } else { Err(Error::NotMegatron(arguments.refused)) }
}

impl Arguments {
    /// On one line, quoted for a POSIX shell.
    pub fn line(&self) -> String {
        quoted(&self.words)
    }

    fn flag(&mut self, name: &str, on: bool) {
        self.words.extend(on.then(|| format!("--{name}")));
    }

    fn set(&mut self, name: &str, value: impl Display) {
        self.words.extend([format!("--{name}"), value.to_string()]);
    }

    fn maybe(&mut self, name: &str, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.set(name, value));
    }

    fn refuse(&mut self, when: bool, what: &str) {
        self.refused.extend(when.then(|| what.into()));
    }
}

fn quoted(words: &[String]) -> String {
    shlex::try_join(words.iter().map(String::as_str)).expect("our words have no NUL")
}

/// The rows of Megatron-LM's embedding, unless it is told them. Those past the vocabulary take part in its softmax.
fn padded_vocab(spec: &Spec, tp: u64) -> u64 {
    let multiple = spec.model.lm_head.pad_multiple.unwrap_or(128);
    spec.model.vocab.next_multiple_of(multiple.saturating_mul(tp).max(1))
}

fn padding_notice(spec: &Spec, rows: u64) -> Option<String> {
    let vocab = spec.model.vocab;
    (rows > vocab).then(|| {
        format!("Megatron-LM's softmax is over {rows} padded rows, and Shardwright's over the {vocab} of the vocabulary")
    })
}

fn has_mtp(spec: &Spec, layout: &Layout) -> Option<shardwright_spec::Mtp> {
    spec.model.mtp.filter(|_| {
        spec.role(&layout.role).is_some_and(|role| role.heads.contains(&shardwright_spec::Head::Mtp))
    })
}
