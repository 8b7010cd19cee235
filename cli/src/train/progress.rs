//! A run as a person sees it: a bar on a terminal, and otherwise a plain line for each step.

use std::io::{IsTerminal, stderr};

use indicatif::{ProgressBar, ProgressStyle};
use shardwright_runtime::Steps;

use super::eval::Evaluation;
use super::log::Record;
use crate::{rank, terminal};

pub struct Progress {
    bar: Option<ProgressBar>,
    total: String,
    /// The lines of the first and the latest step, which outlast the bar.
    ends: Vec<String>,
}

impl Progress {
    pub fn new(done: u64, length: Steps) -> Self {
        let (bar, template) =
            (ProgressBar::new(length.count), "{bar:24} {pos}/{len}, {eta} left  {wide_msg}");
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = (rank::leads() && stderr().is_terminal() && !bar.is_hidden()).then(|| {
            let bar = bar.with_style(style).with_position(done);
            bar.reset_eta();
            bar.tick();
            bar
        });
        let total = format!("{}{}", if length.is_exact { "" } else { "~" }, length.count);
        Self { bar, total, ends: Vec::new() }
    }

    pub fn step(&mut self, record: &Record) {
        let Record { step, loss, accuracy, grad_norm, lr, tokens_per_s, .. } = record;
        if record.skipped {
            let why = format!("step {step}: the gradient norm is {grad_norm}, so the update is skipped");
            return self.aside(|| terminal::notice(why));
        }
        let accuracy = accuracy.map_or(String::new(), |accuracy| format!(", accuracy {accuracy:.3}"));
        let line = format!(
            "step {step}/{}: loss {loss:.4}{accuracy}, grad_norm {grad_norm:.3}, lr {lr:.2e}, \
             {tokens_per_s:.0} tokens/s",
            self.total
        );
        match &self.bar {
            Some(bar) => {
                bar.set_message(format!("loss {loss:.4}, {tokens_per_s:.0} tokens/s"));
                bar.set_position(*step);
                self.ends.truncate(1);
                self.ends.push(line);
            }
            None => terminal::status(line),
        }
    }

    pub fn evaluation(&self, step: u64, evaluation: &Evaluation) {
        self.aside(|| terminal::status(format_args!("step {step}/{}: {evaluation}", self.total)));
    }

    /// Prints above the bar.
    pub fn aside(&self, print: impl FnOnce()) {
        match &self.bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
        self.ends.iter().for_each(terminal::status);
    }
}
