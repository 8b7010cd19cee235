//! The names of the files in a model's folder.

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const ADAPTER_TENSORS: &str = "adapter_model.safetensors";
pub(crate) const CONFIG: &str = "config.json";
/// The folder of the templates besides the default one.
pub(crate) const TEMPLATES: &str = "additional_chat_templates";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const GENERATION: &str = "generation_config.json";

/// The files that travel with the weights, besides the config and the further templates.
pub(crate) const COMPANIONS: [&str; 13] = [
    "tokenizer.json",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    GENERATION,
];

pub(crate) fn is_companion(name: &str) -> bool {
    let template = name.strip_prefix(TEMPLATES).and_then(|rest| rest.strip_prefix('/'));
    COMPANIONS.contains(&name) || template.is_some_and(|name| is_file_name(name) && name.ends_with(".jinja"))
}

/// Whether `name`, joined to a folder, stays directly inside it on any system.
pub(crate) fn is_file_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\', ':', '?', '#', '%', '\0'])
}
