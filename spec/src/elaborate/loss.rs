//! A loss that is a formula of each target's score, its entropy and the columns that it declares.

use std::sync::Arc;

use shardwright_formula::Term;

use super::Elaborator;
use super::graph::Graph;
use super::value::{Kind, Value};
use crate::base::limits;
use crate::syntax::Name;
use crate::{Average, Head, Loss, LossFormula};

/// The loss of a role that has the value head and names none.
pub(crate) const CRITIC: &str = "value_mse";

/// The first inputs of a loss's formula, before its columns.
const SCORES: [&str; 3] = ["logprob", "entropy", "value"];

/// What records and logs hold already.
const TAKEN_BY_RECORDS: &[&str] = &[
    "input_ids",
    "labels",
    "weights",
    "weight",
    "mask",
    "attention_mask",
    "loss_mask",
    "mtp_labels",
    "routing",
    "top_ids",
    "top_logprobs",
    "messages",
    "text",
    "prompt",
    "completion",
    "label",
];
const TAKEN_BY_LOGS: &[&str] = &[
    "step",
    "loss",
    "accuracy",
    "grad_norm",
    "lr",
    "tokens",
    "targets",
    "tokens_per_s",
    "skipped",
    "elapsed_s",
    "expert_load",
    "balance_loss",
    "arena_bytes",
    "other_device_bytes",
    "bad_records",
    "cut_tokens",
];

#[derive(Default)]
pub(super) struct LossState<'a> {
    columns: Vec<&'a str>,
    metrics: Vec<(&'a str, Term)>,
    average: Option<Average>,
    temperature: Option<f64>,
}

impl<'a> Elaborator<'a> {
    pub fn loss(&mut self, call: &Value<'a>) -> Option<Loss> {
        let mistakes = self.mistakes;
        (self.loss, self.graph) = (Some(LossState::default()), Graph::of_scalars());
        self.graph.site = call.span.clone();
        let out = self.invoke(call, Vec::new(), "");
        let (out, state) = (self.tensor(&Value { key: Some("out"), ..out }), self.loss.take()?);
        let mut outputs = vec![out.filter(|_| self.mistakes == mistakes)?.term];
        outputs.extend(state.metrics.iter().map(|&(_, term)| term));

        let inputs: Vec<_> =
            (0..(SCORES.len() + state.columns.len()) as u32).map(|at| self.graph.scalar(at).term).collect();
        let read = self.graph.builder.reached(&outputs, |_| false);
        let [logprob, entropy, value] = [0, 1, 2].map(|at| inputs[at]);
        let head = if read.contains(&value) { Head::Value } else { Head::Lm };
        if head == Head::Value
            && (read.contains(&logprob) || read.contains(&entropy) || state.temperature.is_some())
        {
            let message =
                "this loss reads `value`, and the value head has no `logprob`, `entropy` or temperature";
            return self.refuse(&call.span, message, "");
        }
        let columns =
            state.columns.iter().zip(&inputs[SCORES.len()..]).filter(|(_, term)| read.contains(term));
        let (names, terms): (Vec<_>, Vec<Term>) =
            columns.map(|(name, term)| (name.to_string(), term)).unzip();
        let scores = [if head == Head::Value { value } else { logprob }, entropy];
        let formula =
            self.within_limit(self.graph.builder.extract(&[&scores, &terms[..]].concat(), &outputs), call)?;
        if !formula.passes_gradient(0) && !formula.passes_gradient(1) {
            let help = "`out` must depend on `logprob`, `entropy` or `value`, outside `detach`";
            return self.refuse(&call.span, "this loss has no gradient, so nothing would train", help);
        }
        Some(Loss::Formula(Arc::new(LossFormula {
            call: self.written(call),
            head,
            columns: names,
            metrics: state.metrics.iter().map(|(name, _)| name.to_string()).collect(),
            formula,
            average: state.average.unwrap_or(Average::Token),
            temperature: state.temperature.unwrap_or(1.0),
        })))
    }

    /// What the head gives a loss, by its name.
    pub(super) fn score(&mut self, name: &str) -> Option<Kind<'a>> {
        let at = SCORES.iter().position(|own| *own == name).filter(|_| self.loss.is_some())?;
        Some(Kind::Tensor(self.graph.scalar(at as u32)))
    }

    fn state(&mut self) -> &mut LossState<'a> {
        self.loss.as_mut().expect("only a loss has these statements")
    }

    pub(super) fn set_in_loss(&mut self, key: &str, value: &Value<'a>) -> Option<()> {
        if key == "average" {
            self.state().average = self.choice(
                value,
                &[("token", Average::Token), ("sequence", Average::Sequence), ("sum", Average::Sum)],
            );
        } else {
            self.state().temperature = self.positive(value);
        }
        Some(())
    }

    fn is_free(&mut self, name: &Name<'a>, is_taken: bool, count: usize) -> Option<()> {
        if is_taken {
            return self.refuse(
                &name.span,
                format!("`{}` has a meaning already", name.text),
                "choose another name",
            );
        }
        let message = format!("a loss has at most {} inputs, and as many metrics", limits::LOSS_COLUMNS);
        if count < limits::LOSS_COLUMNS { Some(()) } else { self.refuse(&name.span, message, "") }
    }

    pub(super) fn declare_input(&mut self, name: &Name<'a>, value: &Value<'a>) -> Option<Kind<'a>> {
        self.choice(value, &[("per_token", ())])?;
        if !self.state().columns.contains(&name.text) {
            let count = self.state().columns.len();
            self.is_free(name, TAKEN_BY_RECORDS.contains(&name.text), count)?;
            self.state().columns.push(name.text);
        }
        let at = SCORES.len() + self.state().columns.iter().position(|own| *own == name.text)?;
        Some(Kind::Tensor(self.graph.scalar(at as u32)))
    }

    /// A metric that is `none` is not logged.
    pub(super) fn metric(&mut self, name: &Name<'a>, value: &Value<'a>) -> Option<()> {
        let term = self.tensor(Some(value).filter(|value| !value.is_none())?)?.term;
        let is_log_key = TAKEN_BY_LOGS.contains(&name.text)
            || ["mtp_", "eval_", "initial_"].iter().any(|start| name.text.starts_with(start))
            || name.text.ends_with("_examples");
        let metrics = &self.state().metrics;
        let (is_taken, count) =
            (is_log_key || metrics.iter().any(|(own, _)| *own == name.text), metrics.len());
        self.is_free(name, is_taken, count)?;
        self.state().metrics.push((name.text, term));
        Some(())
    }
}
