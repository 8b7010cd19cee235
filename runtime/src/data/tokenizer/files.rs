//! Reads a model's tokenizer and chat templates as transformers does, and gives a base model those that it lacks.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, NormalizerWrapper};

use crate::files::disk::{read_json, read_text};
use crate::{Error, ModelFolder, Result};

pub(super) const TOKENIZER: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// What to give a model's tokenizer as it is loaded: a chat template, and tokens that it lacks.
#[derive(Clone, Debug, Default)]
pub struct TokenizerChanges {
    templates: Option<Templates>,
    tokens: Vec<AddedToken>,
}

impl TokenizerChanges {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn is_empty(&self) -> bool {
        self.templates.is_none() && self.tokens.is_empty()
    }

    /// A template's text, in place of the model's own templates.
    pub fn chat_template(mut self, text: impl Into<String>) -> Self {
        self.templates = Some(Templates { default: Some(text.into()), ..Templates::default() });
        self
    }

    /// The template in a file; or that of a model's folder or hub id, with the added tokens that it writes.
    pub fn chat_template_from(mut self, source: impl AsRef<Path>) -> Result<Self> {
        let path = source.as_ref();
        let ending = path.extension().and_then(|ending| ending.to_str());
        let is_file =
            !path.is_dir() && (path.exists() || matches!(ending, Some("jinja" | "j2" | "json" | "txt")));
        let templates = match ending {
            Some("json") if is_file => Templates::of_config(&read_json(path)?),
            _ if is_file => Templates { default: Some(read_text(path)?), ..Templates::default() },
            _ => {
                let folder = ModelFolder::open(path)?;
                let templates = Templates::of(&folder, &optional(&folder, CONFIG)?)?;
                let is_written = |token: &AddedToken| {
                    !token.content.trim().is_empty()
                        && templates.texts().any(|text| text.contains(&token.content))
                };
                let added = optional(&folder, TOKENIZER)?.shift_remove("added_tokens").unwrap_or(json!([]));
                let added: Vec<AddedToken> =
                    serde_json::from_value(added).map_err(|cause| folder.error(cause))?;
                self.tokens.extend(added.into_iter().filter(is_written));
                templates
            }
        };
        if !templates.default.as_ref().is_some_and(|text| text.contains("messages")) {
            return Err(Error::file(path, "this holds no chat template: none that reads `messages`"));
        }
        Ok(Self { templates: Some(templates), ..self })
    }

    /// Special tokens, each of which is then never split.
    pub fn add_tokens(mut self, tokens: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.tokens.extend(tokens.into_iter().map(|token| AddedToken::from(token, true)));
        self
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Templates {
    pub(super) default: Option<String>,
    /// Some models have a second template, for chats with tools.
    pub(super) tool_use: Option<String>,
    pub(super) has_tool_file: bool,
}

impl Templates {
    fn of_config(config: &Map<String, Value>) -> Self {
        let named = |name: &str| match config.get("chat_template")? {
            Value::Array(list) => list.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
            single => single.as_str().filter(|_| name == "default"),
        };
        let [default, tool_use] = ["default", "tool_use"].map(|name| named(name).map(String::from));
        Self { default, tool_use, has_tool_file: false }
    }

    fn of(folder: &ModelFolder, config: &Map<String, Value>) -> Result<Self> {
        let file = |name| folder.file(name)?.as_deref().map(read_text).transpose();
        let Some(default) = file(TEMPLATE)? else { return Ok(Self::of_config(config)) };
        let tool_use = file(TOOL_TEMPLATE)?;
        Ok(Self { default: Some(default), has_tool_file: tool_use.is_some(), tool_use })
    }

    pub(super) fn texts(&self) -> impl Iterator<Item = &String> {
        self.default.iter().chain(&self.tool_use)
    }
}

pub(super) struct Files {
    pub(super) tokenizer: tokenizers::Tokenizer,
    /// The file as it stands, where transformers reads it otherwise.
    pub(super) as_saved: Option<tokenizers::Tokenizer>,
    /// `bos_token` and its like.
    pub(super) special: Map<String, Value>,
    pub(super) templates: Templates,
    pub(super) added_ids: Vec<u32>,
    pub(super) changed: BTreeMap<String, Vec<u8>>,
}

impl Files {
    pub(super) fn read(folder: &ModelFolder, path: &Path, changes: &TokenizerChanges) -> Result<Self> {
        let mut tokenizer: tokenizers::Tokenizer = read_json(path)?;
        // A saved tokenizer may carry these settings, and would drop or pad tokens unseen.
        tokenizer.with_padding(None).with_truncation(None).map_err(|cause| Error::file(path, cause))?;
        let mut config = optional(folder, CONFIG)?;
        let mut special = special_tokens(&optional(folder, "special_tokens_map.json")?);
        special.extend(special_tokens(&config));
        if !special.contains_key("eos_token") {
            // GPT-2 names its end of text only in the model's configuration.
            let id = optional(folder, "config.json")?.shift_remove("eos_token_id").unwrap_or_default();
            let token =
                id.as_u64().or(id[0].as_u64()).and_then(|id| tokenizer.id_to_token(id.try_into().ok()?));
            special.extend(token.map(|token| ("eos_token".into(), token.into())));
        }

        let as_saved = metaspace(&tokenizer, &config).map(|metaspace| {
            let as_saved = tokenizer.clone();
            tokenizer.with_normalizer(None::<NormalizerWrapper>).with_pre_tokenizer(Some(metaspace));
            as_saved
        });
        let (mut added_ids, mut is_changed) = (Vec::new(), as_saved.is_some());
        for token in &changes.tokens {
            if token.content.trim().is_empty() {
                return Err(Error::Request("a token to add cannot be empty or blank".into()));
            }
            if tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content) {
                continue;
            }
            let is_new = tokenizer.token_to_id(&token.content).is_none();
            is_changed |= tokenizer.add_tokens(std::slice::from_ref(token)) > 0;
            let Some(id) = tokenizer.token_to_id(&token.content) else { continue };
            added_ids.extend(is_new.then_some(id));
            if let Some(Value::Object(listed)) = config.get_mut("added_tokens_decoder") {
                listed.insert(id.to_string(), json!(token));
            }
        }

        let (mut templates, mut changed) = (Templates::of(folder, &config)?, BTreeMap::new());
        if is_changed {
            let text = tokenizer.to_string(false).map_err(|cause| Error::file(path, cause))?;
            changed.insert(TOKENIZER.into(), text.into());
        }
        if let Some(given) = &changes.templates {
            // A template for tools that the model came with must not outlive its default one.
            let for_tools =
                given.tool_use.as_ref().or(given.default.as_ref().filter(|_| templates.has_tool_file));
            for (name, text) in [(TEMPLATE, given.default.as_ref()), (TOOL_TEMPLATE, for_tools)] {
                changed.extend(text.map(|text| (name.into(), text.clone().into())));
            }
            config.shift_remove("chat_template");
            templates = given.clone();
        }
        if !changes.is_empty() && !config.is_empty() {
            changed.insert(CONFIG.into(), format!("{:#}\n", Value::Object(config)).into());
        }
        Ok(Self { tokenizer, as_saved, special, templates, added_ids, changed })
    }
}

/// transformers' `LlamaTokenizer` replaces the stages of an older SentencePiece file with this one, which puts no space
/// after a special token. Byte-level files that name the class are served as they stand.
fn metaspace(tokenizer: &tokenizers::Tokenizer, config: &Map<String, Value>) -> Option<Metaspace> {
    config.get("tokenizer_class")?.as_str().filter(|class| class.starts_with("LlamaTokenizer"))?;
    let stages = json!([tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer()]);
    let is = |key: &str, value: bool| config.get(key) == Some(&value.into());
    let scheme = match (is("add_prefix_space", false), is("legacy", true)) {
        (true, _) => PrependScheme::Never,
        (false, true) => PrependScheme::Always,
        (false, false) => PrependScheme::First,
    };
    let metaspace = Metaspace::new('▁', scheme, false);
    (stages.to_string().contains('▁') && stages != json!([null, metaspace])).then_some(metaspace)
}

fn optional(folder: &ModelFolder, name: &str) -> Result<Map<String, Value>> {
    folder.file(name)?.as_deref().map_or(Ok(Map::new()), read_json)
}

/// Each is written as a string, or as an object with a `content`.
fn special_tokens(config: &Map<String, Value>) -> Map<String, Value> {
    let text = |value: &Value| Some(value.as_str().or(value["content"].as_str())?.into());
    let tokens = config.iter().filter(|(key, _)| key.ends_with("_token"));
    tokens.filter_map(|(key, value)| Some((key.clone(), text(value)?))).collect()
}
