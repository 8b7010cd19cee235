//! Exports a checkpoint. It needs no plan and no device.

use std::ops::Range;
use std::path::Path;

use super::Checkpoint;
use super::load::Saved;
use crate::files::manifest::Kind;
use crate::weights::export::{Export, Staging, Trained};
use crate::{Error, ExportOptions, ModelFolder, Notice, Result, keep_input};

impl Checkpoint {
    /// Writes the model for transformers, or its adapters for PEFT, with the tokenizer and the chat templates.
    /// `folder` appears whole or not at all.
    pub fn export(&self, folder: impl AsRef<Path>, options: &ExportOptions) -> Result<Vec<Notice>> {
        let (folder, manifest) = (folder.as_ref(), &self.manifest);
        keep_input(folder, &self.path)?;
        manifest.origin.keep_base(folder)?;
        let mut saved = Saved::open(self, Kind::Weights)?;
        let own = saved.cuts.iter().map(|(name, cut)| (name.clone(), 0..cut.elements()));
        let wholes: Vec<_> = own.collect();
        saved.verify(wholes.iter().map(|(name, range)| (name.as_str(), range.clone())))?;
        let origin = match (options.peft, &options.base_model) {
            (true, _) => manifest.origin.clone(),
            (false, Some(_)) if !self.needs_base_model() && manifest.origin.others.is_empty() => {
                return Err(Error::file(
                    &self.path,
                    "this checkpoint holds all its weights, and needs no base model",
                ));
            }
            (false, given) => saved.open_base(given.as_deref())?,
        };

        let names: Vec<_> = manifest.parameters.iter().map(String::as_str).collect();
        let shape = |&name| Some((name, (saved.shape(name)?, saved.cuts.get(name).map(|cut| cut.dtype))));
        let run = Trained {
            mapping: &manifest.hugging_face,
            shapes: names.iter().filter_map(shape).collect(),
            names,
            origin: &origin,
            base: options.open_base(&origin, &self.path)?,
            layout: &manifest.envelope.layout,
            companions: ModelFolder::open(&self.path)?.companions()?,
        };
        let export = Export::new(run, options).map_err(|cause| Error::file(&self.path, cause))?;
        export.keep_base(folder, options)?;
        let mut read = |name: &str, range: Range<u64>| {
            let mut values = vec![0.0; (range.end - range.start) as usize];
            saved.source(name)?(range.start as usize, &mut values);
            Ok(values)
        };
        let values = export.tensors.iter().map(|tensor| export.values(tensor, &mut read));
        export.write(Staging::begin(folder, options.force)?, values).map(|()| export.notices)
    }

    /// [`Self::export`] with [`ExportOptions::hf`].
    pub fn export_hf(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.export(folder, &ExportOptions::hf()).map(drop)
    }

    /// [`Self::export`] with [`ExportOptions::peft`], and perhaps [`ExportOptions::base_model`].
    pub fn export_peft(&self, folder: impl AsRef<Path>, base_model: Option<&str>) -> Result<()> {
        self.export(folder, &base_model.into_iter().fold(ExportOptions::peft(), ExportOptions::base_model))
            .map(drop)
    }
}
