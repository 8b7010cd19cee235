//! What an export for PEFT holds, and the base model that it names.

use super::{Export, ExportOptions, Source, Tensor, disagrees};
use crate::Notice;
use crate::weights::peft::file_shape;

impl Export<'_> {
    pub(super) fn list_adapter(&mut self, options: &ExportOptions) -> Result<(), String> {
        let peft = self.mapping.adapters.as_ref().ok_or("it has no adapters")?.peft.as_ref()?;
        for (parameter, name) in &peft.tensors {
            let (shape, _) = self.run.shapes.get(parameter.as_str()).ok_or_else(|| disagrees(parameter))?;
            let sharing = peft.tensors.iter().filter(|(_, other)| other == name);
            let parts: Vec<_> = sharing
                .filter_map(|(own, _)| Some((own.clone(), peft.joined_rows.get(own)?.clone())))
                .collect();
            let source =
                if parts.is_empty() { Source::Parameter(parameter.clone()) } else { Source::Joined(parts) };
            let shape = file_shape(peft, parameter, shape).ok_or_else(|| disagrees(parameter))?;
            if self.tensors.iter().all(|tensor| tensor.name != *name) {
                self.tensors.push(Tensor { name: name.clone(), shape, dtype: self.dtype, source });
            }
        }

        // PEFT takes all else from the base model, so the run's record names that only if all else is still the base's.
        let (origin, mut config) = (self.run.origin, peft.config.clone());
        let is_left_out = |name: &&&str| peft.tensors.iter().all(|(parameter, _)| parameter != **name);
        let mut changed =
            self.run.names.iter().filter(is_left_out).filter(|name| !origin.inherited.contains_key(**name));
        let base = origin.base.as_ref().filter(|_| !origin.inherited.is_empty());
        if let Some(name) = changed.next().filter(|_| base.is_some()) {
            return Err(format!(
                "`{name}` is no longer the base model's, as after adding tokens, and the adapter has no place for it; \
                 export the adapters merged"
            ));
        }
        let (name, commit) = match &options.base_model {
            Some(given) => {
                let given = given.to_string_lossy();
                let pinned = given.split_once('@').filter(|_| !std::path::Path::new(&*given).exists());
                let (name, revision) =
                    pinned.map_or((&*given, None), |(id, revision)| (id, Some(revision.to_owned())));
                (Some(name.to_owned()), revision)
            }
            None => (
                base.and_then(|base| base.name()).map(String::from),
                base.and_then(|base| base.commit.clone()),
            ),
        };
        if name.is_none() {
            self.notices.push(Notice::Export(
                "the adapter names no base model, since the run has no record of a Hugging Face model with its frozen \
                 weights; name one with --base-model"
                    .into(),
            ));
        }
        if let Some(codec) = self
            .mapping
            .tensors
            .iter()
            .find_map(|tensor| tensor.codec.filter(|&codec| codec != shardwright_plan::Codec::Mxfp4))
        {
            let name = format!("{codec:?}").to_lowercase();
            self.notices.push(Notice::Export(format!(
                "the adapter was trained over a quantised base, which its format does not record. Load it with --base {name}, \
                 or export the adapters merged"
            )));
        }
        if config.get("modules_to_save").is_some_and(|modules| !modules.is_null()) {
            let text =
                "vLLM refuses an adapter that also holds whole modules; for vLLM, export the adapters merged";
            self.notices.push(Notice::Export(text.into()));
        }
        config.insert("base_model_name_or_path".into(), name.into());
        config.insert("revision".into(), commit.into());
        self.adapter_config = Some(config);
        Ok(())
    }
}
