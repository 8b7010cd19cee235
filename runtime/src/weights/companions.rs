//! What travels with the weights into checkpoints and exports: the tokenizer, the chat templates, the settings for
//! generation, and the keys of `config.json` that a spec knows nothing of.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};

use crate::PlanInternals;
use crate::base::text;
use crate::files::checksum::Files;
use crate::files::disk;
use crate::files::folder::ModelFolder;
use crate::files::names::{COMPANIONS, CONFIG, GENERATION, TEMPLATES, is_companion};
use crate::{Error, Plan, Result, Tokenizer};

const EOS: &str = "eos_token_id";
const TOKEN_IDS: [&str; 3] = ["bos_token_id", EOS, "pad_token_id"];

#[derive(Clone, Default)]
pub(crate) struct Companions {
    pub(crate) files: BTreeMap<String, Vec<u8>>,
    /// The model's own `config.json`; empty if it has none.
    pub(crate) config: Map<String, Value>,
    /// To add to the ids that end generation.
    pub(crate) stop_ids: Vec<u32>,
}

/// `Infinity` and `NaN` take transformers' own spelling, which is JSON, and so reach an export.
fn read_config(path: &Path) -> Result<Map<String, Value>> {
    let text = disk::read_text(path)?;
    let text = text::replace_non_finite(&text, |word| format!(r#"{{"__float__": "{word}"}}"#));
    serde_json::from_str(&text).map_err(|cause| Error::file(path, cause))
}

impl ModelFolder {
    pub(crate) fn companions(&self) -> Result<Companions> {
        let config = self.file(CONFIG)?.as_deref().map_or(Ok(Map::new()), read_config)?;
        let templates = self.list(TEMPLATES)?;
        let mut files = BTreeMap::new();
        for name in
            COMPANIONS.map(String::from).into_iter().chain(templates).filter(|name| is_companion(name))
        {
            if let Some(path) = self.file(&name)? {
                files.insert(name, std::fs::read(&path).map_err(Error::io(&path))?);
            }
        }
        Ok(Companions { files, config, stop_ids: Vec::new() })
    }
}

impl Companions {
    pub(crate) fn end_ids(&self) -> Vec<u32> {
        let generation = self.files.get(GENERATION).and_then(|file| object(file));
        let named = generation.iter().chain([&self.config]).filter_map(|settings| settings.get(EOS));
        let ids = named.flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        ids.filter_map(|id| id.as_u64()?.try_into().ok()).chain(self.stop_ids.iter().copied()).collect()
    }

    /// Takes another model's tokenizer and token ids. The rest belongs to the weights, and stays.
    pub(crate) fn take_tokenizer(&mut self, mut other: Companions) {
        self.files.retain(|name, _| name == GENERATION);
        self.files.extend(other.files);
        self.config.retain(|key, _| !TOKEN_IDS.contains(&key.as_str()));
        self.config.extend(TOKEN_IDS.into_iter().filter_map(|key| other.config.remove_entry(key)));
    }

    /// With the config of the plan's model in place of the source's, whose other keys stay where they still hold.
    pub(crate) fn for_plan(mut self, plan: &Plan) -> Self {
        let mapping = plan.body().hugging_face.as_ref().ok();
        let own = mapping.and_then(|mapping| mapping.config.as_ref().ok()?.as_object().cloned());
        let mut config = own.unwrap_or_default();
        config.extend(plan.carried_keys(&config, &self.config));
        config.extend(TOKEN_IDS.into_iter().filter_map(|key| self.config.remove_entry(key)));
        Self { config, ..self }
    }

    /// Writes the files, and returns them with the config, which the caller writes. With `needs_ids`, a config that names
    /// no BOS or EOS gets the tokenizer's, or null: left out, they would become the family's defaults in transformers.
    pub(crate) fn write(self, folder: &Path, needs_ids: bool) -> Result<(Files, Map<String, Value>)> {
        let (Companions { mut files, mut config, stop_ids }, mut written) = (self, Files::new());
        let generation = files.remove(GENERATION);
        for (name, bytes) in files {
            let path = folder.join(&name);
            path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(Error::io(&path))?;
            written.insert(name, disk::write_file(&path, &bytes)?);
        }
        if (needs_ids || !stop_ids.is_empty()) && TOKEN_IDS[..2].iter().all(|key| !config.contains_key(*key))
        {
            // A run on ids never read the tokenizer, so one that does not load must not hold its weights back.
            let tokenizer = Tokenizer::load(&ModelFolder::at(folder)).ok().flatten();
            let ids = tokenizer.map(|tokenizer| tokenizer.bos_and_eos()).unwrap_or_default();
            config.extend(TOKEN_IDS.into_iter().zip(ids).map(|(key, id)| (key.into(), id.into())));
        }
        add_stops(&mut config, &stop_ids);
        // An adapter's folder has no `config.json` to hold them.
        let only_ids = || {
            let ids = TOKEN_IDS.into_iter().filter_map(|key| Some((key.into(), config.get(key)?.clone())));
            (!stop_ids.is_empty()).then(|| Value::Object(ids.collect()).to_string().into_bytes())
        };
        if let Some(bytes) = generation.or_else(only_ids) {
            let path = folder.join(GENERATION);
            let checksum = match object(&bytes).filter(|_| !stop_ids.is_empty()) {
                Some(mut settings) => {
                    if settings.get(EOS).is_none_or(Value::is_null) {
                        settings.insert(EOS.into(), config[EOS].clone());
                    }
                    add_stops(&mut settings, &stop_ids);
                    disk::write_json(&path, &settings)?
                }
                None => disk::write_file(&path, &bytes)?,
            };
            written.insert(GENERATION.into(), checksum);
        }
        Ok((written, config))
    }
}

/// `None` if the file holds no JSON object, and so is best carried as it is.
pub(crate) fn object(file: &[u8]) -> Option<Map<String, Value>> {
    text::parse_json(&text::decode(Path::new(""), file.into()).ok()?).ok()
}

/// `eos_token_id` is one id or a list of them.
fn add_stops(config: &mut Map<String, Value>, stop_ids: &[u32]) {
    let mut ids = match config.get(EOS) {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(ids)) => ids.clone(),
        Some(id) => vec![id.clone()],
    };
    for id in stop_ids.iter().map(|&id| Value::from(id)) {
        if !ids.contains(&id) {
            ids.push(id.clone());
            config.insert(EOS.into(), if ids.len() == 1 { id } else { ids.clone().into() });
        }
    }
}
