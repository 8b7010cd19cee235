//! Renders a chat template in the environment that transformers gives it.

use std::fmt::Write;

use minijinja::{Environment, Error, ErrorKind, State, Value};
use serde_json::{Map, Value as Json};

use super::python;

/// Rendered around each `{% generation %}` block. Unicode keeps these characters out of real text.
pub(super) const GENERATION_START: &str = "\u{fdd0}\u{fdd1}";
pub(super) const GENERATION_END: &str = "\u{fdd0}\u{fdd2}";

const NAME: &str = "chat_template";
const CLOCK: &str = "__clock";

pub(super) struct Template {
    environment: Environment<'static>,
    source: String,
    pub(super) marks_generation: bool,
    pub(super) reads_clock: bool,
}

impl Template {
    pub(super) fn new(source: &str, special_tokens: &Map<String, Json>) -> Result<Self, String> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        python::install(&mut environment);
        environment
            .add_filter("__generation", |text: &str| [GENERATION_START, text, GENERATION_END].concat());
        environment.add_function("strftime_now", strftime_now);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_global("tools", Value::from(()));
        environment.add_global("documents", Value::from(()));
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), Value::from_serialize(token));
        }
        // Jinja reads every kind of line break in a template as "\n".
        let source = source.replace("\r\n", "\n");
        let rewritten = rewrite_generation_tags(&source);
        let (marks_generation, reads_clock) = (rewritten != source, source.contains("strftime_now"));
        environment
            .add_template_owned(NAME, rewritten)
            .map_err(|error| format!("the chat template cannot be read: {error}"))?;
        Ok(Self { environment, source, marks_generation, reads_clock })
    }

    pub(super) fn mentions(&self, word: &str) -> bool {
        self.source.contains(word)
    }

    /// As [`Self::render`], with nothing around the `{% generation %}` blocks.
    pub(super) fn text(
        &self,
        messages: &[Value],
        variables: &Value,
        prompt: bool,
        clock: i64,
    ) -> Result<String, String> {
        let text = self.render(messages, variables, prompt, clock)?;
        Ok(if self.marks_generation {
            text.replace(GENERATION_START, "").replace(GENERATION_END, "")
        } else {
            text
        })
    }

    /// With `prompt`, the text ends with the opening of an assistant's turn.
    pub(super) fn render(
        &self,
        messages: &[Value],
        variables: &Value,
        prompt: bool,
        clock: i64,
    ) -> Result<String, String> {
        let context = minijinja::context! {
            messages => Value::from(messages.to_vec()),
            add_generation_prompt => prompt,
            __clock => clock,
            ..variables.clone()
        };
        let text = self.environment.get_template(NAME).and_then(|template| template.render(context));
        text.map_err(|error| format!("the chat template failed: {error}"))
    }
}

/// Turns transformers' `{% generation %}` blocks into filter blocks, and keeps their whitespace control.
fn rewrite_generation_tags(source: &str) -> String {
    let mut parts = source.split("{%");
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let tag = part.split_once("%}").map_or("", |(tag, _)| tag);
        text += "{%";
        text += &match tag.trim_matches(|c: char| c.is_whitespace() || c == '-' || c == '+') {
            "generation" => part.replacen("generation", "filter __generation", 1),
            "endgeneration" => part.replacen("endgeneration", "endfilter", 1),
            _ => part.to_owned(),
        };
    }
    text
}

fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    let seconds = state.lookup(CLOCK).and_then(|clock| clock.as_i64()).unwrap_or_default();
    let time = chrono::DateTime::from_timestamp(seconds, 0).unwrap_or_default().naive_utc();
    let mut text = String::new();
    match write!(text, "{}", time.format(format)) {
        Ok(()) => Ok(text),
        Err(_) => Err(Error::new(ErrorKind::InvalidOperation, format!("`{format}` is not a time format"))),
    }
}
