//! The `configs` at the head of a data set's README.md, which say which files make each subset and split.

use glob::{MatchOptions, Pattern};
use serde::Deserialize;
use serde_json::Value;

use super::files::is_data;
use super::splits::{DEFAULT, Member};

#[derive(Deserialize)]
pub(super) struct Config {
    config_name: String,
    #[serde(default)]
    default: bool,
    data_dir: Option<String>,
    /// A pattern, or a list of patterns or of `{split, path}`.
    data_files: Option<Value>,
}

impl Config {
    pub(super) fn names_files(&self) -> bool {
        self.data_dir.is_some() || self.data_files.is_some()
    }
}

pub(super) fn configs(readme: &str) -> Result<Vec<Config>, String> {
    #[derive(Deserialize)]
    struct Card {
        configs: Vec<Value>,
    }
    let mut lines = readme.trim_start().lines().map(str::trim_end);
    let has_head = lines.next() == Some("---");
    let head: Vec<_> = lines.take_while(|line| has_head && *line != "---").collect();
    if !head.iter().any(|line| line.starts_with("configs:")) {
        return Ok(Vec::new());
    }
    let refuse = |cause: &dyn std::fmt::Display| format!("its `configs` cannot be read: {cause}");
    let card: Card = serde_yaml_ng::from_str(&head.join("\n")).map_err(|cause| refuse(&cause))?;
    // Old cards list bare names.
    let configs = card.configs.into_iter().filter(Value::is_object).map(serde_json::from_value);
    configs.collect::<Result<_, _>>().map_err(|cause| refuse(&cause))
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// The files among `names` of each config. Those of the default one are listed again, as the default subset.
pub(super) fn members(configs: &[Config], names: &[String]) -> Result<Vec<Member>, String> {
    let mut all = Vec::new();
    let names: Vec<_> = names.iter().filter(|name| is_data(name)).collect();
    let has_marked_default = configs.iter().any(|config| config.default);
    for config in configs {
        let folder =
            config.data_dir.as_ref().map_or(String::new(), |dir| format!("{}/", dir.trim_matches('/')));
        let (everything, start) = (Value::from("**"), all.len());
        for entry in one_or_many(config.data_files.as_ref().unwrap_or(&everything)) {
            let split = config.data_files.is_some().then(|| entry["split"].as_str().unwrap_or("train"));
            for pattern in one_or_many(entry.get("path").unwrap_or(entry)) {
                let unreadable = || format!("{pattern}, in its README.md, is no pattern of files");
                let text = pattern.as_str().ok_or_else(unreadable)?.trim_start_matches("./");
                let pattern = Pattern::new(&format!("{folder}{text}")).map_err(|_| unreadable())?;
                let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
                all.extend(names.iter().filter(|name| pattern.matches_with(name, options)).map(|name| {
                    Member {
                        path: name.to_string(),
                        subset: config.config_name.clone(),
                        split: split.map(String::from).or_else(|| Member::named(name).split),
                    }
                }));
            }
        }
        if config.default || (config.config_name == "default" && !has_marked_default) {
            let again = all[start..].iter().map(|file| Member { subset: DEFAULT.into(), ..file.clone() });
            all.extend(again.collect::<Vec<_>>());
        }
    }
    match all.is_empty() {
        true => Err("it has none of the data files that the `configs` of its README.md name".into()),
        false => Ok(all),
    }
}
