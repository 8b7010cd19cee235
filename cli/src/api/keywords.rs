//! Keywords as a command's words, so that one parser gives both their meaning and their refusals.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use clap::{ArgAction, Args, Command, FromArgMatches};

use crate::{export, train};

/// Each flag's values, by its name with underscores. A switch has `true` or `false`.
pub type Keywords = BTreeMap<String, Vec<OsString>>;

fn command<A: Args>() -> Command {
    A::augment_args(Command::new("shardwright").no_binary_name(true).disable_help_flag(true))
}

/// Whether `A` has this keyword's flag.
pub fn has<A: Args>(keyword: &str) -> bool {
    command::<A>().get_arguments().any(|flag| flag.get_long() == Some(&keyword.replace('_', "-")))
}

pub fn words<A: Args>(keywords: &Keywords) -> Result<Vec<OsString>> {
    let (command, mut words) = (command::<A>(), Vec::new());
    for (keyword, values) in keywords {
        let name = keyword.trim_end_matches('_').replace('_', "-");
        let flag = command.get_arguments().find(|flag| flag.get_long() == Some(&name));
        let is_switch = flag.is_some_and(|flag| matches!(flag.get_action(), ArgAction::SetTrue));
        for value in values {
            match value.to_str() {
                _ if !is_switch => {
                    words.push([format!("--{name}=").into(), value.clone()].into_iter().collect())
                }
                Some("true") => words.push(format!("--{name}").into()),
                Some("false") => {}
                _ => bail!("`{keyword}` is {}; it can be True or False", value.display()),
            }
        }
    }
    Ok(words)
}

pub fn train_words(model: &Path, keywords: &Keywords) -> Result<Vec<OsString>> {
    Ok([words::<train::Args>(keywords)?, vec!["--".into(), model.into()]].concat())
}

pub fn parse<A: Args + FromArgMatches>(words: Vec<OsString>) -> Result<A> {
    let matches = command::<A>().try_get_matches_from(words);
    matches.and_then(|matches| A::from_arg_matches(&matches)).map_err(|error| {
        let text = error.to_string();
        let is_of_a_shell = |line: &&str| line.is_empty() || line.contains("tip: to pass");
        let lines = text.lines().take_while(|line| !line.starts_with("Usage:"));
        let lines: Vec<_> = lines.filter(|line| !is_of_a_shell(line)).collect();
        anyhow!("{}", lines.join("\n").trim_start_matches("error: "))
    })
}

/// A message, followed by the keyword of each flag that it names.
pub fn with_keywords(message: &str) -> String {
    let mut keywords = Vec::new();
    for word in message.split(|c: char| !c.is_ascii_alphanumeric() && c != '-') {
        let Some(name) = word.strip_prefix("--") else { continue };
        let keyword = format!("`{}=`", name.replace('-', "_"));
        if !keywords.contains(&keyword) && (has::<train::Args>(name) || has::<export::Weights>(name)) {
            keywords.push(keyword);
        }
    }
    if keywords.is_empty() {
        message.into()
    } else {
        format!("{message} (in Python: {})", keywords.join(", "))
    }
}
