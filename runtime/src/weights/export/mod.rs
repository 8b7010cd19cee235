//! Writes a checkpoint or a live trainer as a folder that transformers or PEFT loads. The folder appears whole or not at
//! all, and replaces nothing but an earlier export.

mod adapter;
mod config;
mod files;
mod rounding;
mod staging;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde_json::{Map, Value};
use shardwright_plan::{HfMapping, HfTensor, Layout, Precision};

pub(crate) use self::rounding::round_unbiased;
pub(crate) use self::staging::Staging;
use crate::files::disk;
use crate::files::names::CONFIG;
use crate::files::scaled::Weight;
use crate::files::tensors::TensorFiles;
use crate::weights::checkpoint::Origin;
use crate::weights::companions::Companions;
use crate::weights::hf_tensors::{Assembled, assemble};
use crate::weights::peft::joined_place;
use crate::{Error, Notice, Result};

/// The type of an export's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportType {
    Fp32,
    Bf16,
    Fp16,
}

/// Takes our names and PyTorch's.
impl std::str::FromStr for ExportType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "fp32" | "float32" => Ok(Self::Fp32),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "fp16" | "float16" => Ok(Self::Fp16),
            _ => Err(Error::Request(format!(
                "an export cannot be of type `{name}`; it can be fp32, bf16 or fp16"
            ))),
        }
    }
}

/// What to export, and how.
#[derive(Clone, Debug)]
pub struct ExportOptions {
    pub(crate) peft: bool,
    pub(crate) force: bool,
    dtype: Option<ExportType>,
    shard_bytes: u64,
    pub(crate) base_model: Option<PathBuf>,
}

impl ExportOptions {
    /// The whole model for transformers, with any adapters merged.
    pub fn hf() -> Self {
        Self { peft: false, force: false, dtype: None, shard_bytes: 5_000_000_000, base_model: None }
    }

    /// The adapters, and what trained beside them, for PEFT.
    pub fn peft() -> Self {
        Self { peft: true, ..Self::hf() }
    }

    /// Whether an earlier export of ours may be replaced. No other model ever is.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// By default a model has the type of the one that its run started from. Adapters, and a model that started from
    /// random weights, have the type that they were trained in.
    pub fn dtype(self, dtype: ExportType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// A model of more bytes than this is divided among files, with an index; 5 GB by default. PEFT reads only one file.
    pub fn max_shard_bytes(self, shard_bytes: u64) -> Self {
        Self { shard_bytes, ..self }
    }

    /// The hub id or folder of the base model, in place of the run's own record: where to read what the run did not
    /// train, or what to call it for PEFT.
    pub fn base_model(self, place: impl Into<PathBuf>) -> Self {
        Self { base_model: Some(place.into()), ..self }
    }

    pub(crate) fn open_base(&self, origin: &Origin, place: &Path) -> Result<TensorFiles> {
        if self.peft {
            Ok(TensorFiles::default())
        } else {
            origin.open_others(place, self.base_model.as_deref())
        }
    }
}

/// What an export needs to know of a run.
pub(crate) struct Trained<'a> {
    pub(crate) mapping: &'a Result<HfMapping, String>,
    /// In the order of the mapping's tensors.
    pub(crate) names: Vec<&'a str>,
    /// Of each parameter. One that the base model holds has no type of its own.
    pub(crate) shapes: BTreeMap<&'a str, (Vec<usize>, Option<Dtype>)>,
    pub(crate) origin: &'a Origin,
    /// The files that hold the origin's `others`.
    pub(crate) base: TensorFiles,
    pub(crate) layout: &'a Layout,
    pub(crate) companions: Companions,
}

pub(crate) struct Tensor {
    name: String,
    shape: Vec<usize>,
    dtype: Dtype,
    source: Source,
}

enum Source {
    Parameter(String),
    Assembled(Assembled),
    /// The `B`s that share a tensor of PEFT's.
    Joined(Vec<(String, HfTensor)>),
    /// The base model's tensor of the same name.
    Base,
}

/// An export that has been checked, and has yet to be written.
pub(crate) struct Export<'a> {
    run: Trained<'a>,
    mapping: &'a HfMapping,
    pub(crate) tensors: Vec<Tensor>,
    /// `None` for a whole model.
    adapter_config: Option<Map<String, Value>>,
    dtype: Dtype,
    shard_bytes: u64,
    pub(crate) notices: Vec<Notice>,
}

fn disagrees(name: &str) -> String {
    format!("its names and its weights do not agree about `{name}`")
}

impl<'a> Export<'a> {
    /// The error says why the run cannot be exported.
    pub(crate) fn new(run: Trained<'a>, options: &ExportOptions) -> Result<Self, String> {
        let (what, tool) = if options.peft { ("run", "PEFT") } else { ("model", "transformers") };
        let refuse = |cause: &String| format!("this {what} cannot be exported for {tool}: {cause}");
        let mapping = run.mapping.as_ref().map_err(refuse)?;
        let asked = options.dtype.map(|dtype| match dtype {
            ExportType::Fp32 => Dtype::F32,
            ExportType::Bf16 => Dtype::BF16,
            ExportType::Fp16 => Dtype::F16,
        });
        let mut trained = run.shapes.iter().filter(|(name, _)| !is_balance(name)).filter_map(|(_, of)| of.1);
        let trained = if trained.all(|dtype| dtype == Dtype::BF16) { Dtype::BF16 } else { Dtype::F32 };
        let of_base = run.origin.base.as_ref().map(|base| base.dtype).filter(|_| !options.peft);
        let mut export = Self {
            run,
            mapping,
            tensors: Vec::new(),
            adapter_config: None,
            dtype: asked.or(of_base).unwrap_or(trained),
            shard_bytes: options.shard_bytes,
            notices: Vec::new(),
        };
        let listed =
            if options.peft { export.list_adapter(options) } else { export.list_model(asked.is_none()) };
        listed.map(|()| export).map_err(|cause| refuse(&cause))
    }

    fn list_model(&mut self, keeps_types: bool) -> Result<(), String> {
        let (run, mapping) = (&self.run, self.mapping);
        mapping.config.as_ref()?;
        let shape = |name: &str| run.shapes.get(name).map(|(shape, _)| shape.clone());
        for (weight, [a, b]) in mapping.adapters.iter().flat_map(|adapters| &adapters.pairs) {
            let copied = mapping.exported_copies.iter().find(|(copy, _)| copy == weight);
            let weight = copied.map_or(weight, |(_, parameter)| parameter);
            let [own, a, b] = [weight, a, b].map(|name| shape(name).unwrap_or_default());
            let fits = matches!((&own[..], &a[..]), ([experts @ .., rows, cols], [.., rank, _])
                if a == [experts, &[*rank, *cols]].concat() && b == [experts, &[*rows, *rank]].concat());
            if !fits {
                return Err(disagrees(weight));
            }
        }
        let assembled = assemble(mapping, run.names.iter().map(|&name| (name, shape(name))));
        let tensor = |tensor: Assembled| {
            // Small differences in it choose the experts, so transformers keeps it in FP32 too.
            let is_wide = is_balance(run.names[tensor.parts[0].parameter])
                || (keeps_types && run.origin.wide.contains(&tensor.name));
            let dtype = if is_wide { Dtype::F32 } else { self.dtype };
            Tensor {
                name: tensor.name.clone(),
                shape: tensor.shape(),
                dtype,
                source: Source::Assembled(tensor),
            }
        };
        self.tensors = assembled.map_err(|name| disagrees(&name))?.into_iter().map(tensor).collect();
        self.notices = config::vllm_departures(&run.companions.config);
        self.list_others(keeps_types)
    }

    /// The base model's tensors that are no part of what trained. Those in FP8 become numbers, as the model's own did.
    fn list_others(&mut self, keeps_types: bool) -> Result<(), String> {
        let Trained { origin, base, companions, .. } = &self.run;
        let is_own = |start: &&String| self.tensors.iter().any(|tensor| tensor.name.starts_with(*start));
        let starts: Vec<_> = origin.others.iter().filter(|start| !is_own(start)).collect();
        let is_other = |name: &&str| starts.iter().any(|start| name.starts_with(*start));
        let found = base.names().filter(is_other).filter_map(|name| Some((name, Weight::find(base, name)?)));
        let found: Vec<_> = found.collect();
        let scales: Vec<_> =
            found.iter().flat_map(|(name, weight)| weight.names(name).into_iter().skip(1)).collect();
        for (name, weight) in found.into_iter().filter(|(name, _)| scales.iter().all(|scale| scale != name)) {
            let (shape, dtype) = (weight.stored.shape.to_vec(), weight.stored.dtype);
            weight.fault(name, &shape).map_or(Ok(()), Err)?;
            let dtype = if keeps_types && dtype != Dtype::F8_E4M3 { dtype } else { self.dtype };
            self.tensors.push(Tensor { name: name.into(), shape, dtype, source: Source::Base });
        }
        if origin.others.is_empty() && companions.config.contains_key(config::TEXT) {
            let text = "the export has no vision tower, since the run did not start from a model with one";
            self.notices.push(Notice::Export(text.into()));
        }
        Ok(())
    }

    /// A tensor's values, from `read`, which gives elements of a parameter.
    pub(crate) fn values(
        &self,
        tensor: &Tensor,
        read: &mut impl FnMut(&str, Range<u64>) -> Result<Vec<f32>>,
    ) -> Result<Vec<f32>> {
        let elements = |name: &str| self.run.shapes[name].0.iter().product::<usize>() as u64;
        match &tensor.source {
            Source::Parameter(name) => read(name, 0..elements(name)),
            Source::Joined(parts) => {
                let mut values = vec![0.0; tensor.shape.iter().product()];
                for (name, rows) in parts {
                    let place = joined_place(rows, &self.run.shapes[name.as_str()].0);
                    read(name, 0..elements(name))?
                        .into_iter()
                        .enumerate()
                        .for_each(|(at, value)| values[place(at)] = value);
                }
                Ok(values)
            }
            Source::Base => {
                let mut values = vec![0.0; tensor.shape.iter().product()];
                Weight::find(&self.run.base, &tensor.name).expect("it was listed").read(0, &mut values);
                Ok(values)
            }
            Source::Assembled(parts) => {
                let Trained { names, origin, layout, .. } = &self.run;
                let mut values = parts.values(self.mapping, names, elements, read)?;
                // A run in BF16 computed with the nearest values, so those are the model that it trained.
                let tuned_in_fp32 = layout.precision == Precision::Fp32 && origin.base.is_some();
                if tuned_in_fp32 || parts.is_adapted() {
                    round_unbiased(&mut values, tensor.dtype, &tensor.name);
                }
                Ok(values)
            }
        }
    }

    /// Takes the values of `tensors`, in order.
    pub(crate) fn write(
        &self,
        staging: Staging,
        values: impl Iterator<Item = Result<Vec<f32>>>,
    ) -> Result<()> {
        let (folder, mut companions) = (&staging.folder(), self.run.companions.clone());
        config::name_tokenizer_class(&mut companions);
        let (_, mut config) = companions.write(folder, self.adapter_config.is_none())?;
        match &self.adapter_config {
            Some(config) => {
                files::write_one(&folder.join(crate::files::names::ADAPTER_TENSORS), &self.tensors, &mut {
                    values
                })?;
                disk::write_json(&folder.join(crate::files::names::ADAPTER_CONFIG), config)?;
            }
            None => {
                files::write_model(folder, &self.tensors, self.shard_bytes, values)?;
                config::complete(
                    &mut config,
                    self.dtype,
                    self.run.layout.seq.max(self.run.origin.longest_seq),
                );
                disk::write_json(&folder.join(CONFIG), &config)?;
            }
        }
        staging.publish()
    }

    /// Refuses an output at the base model's folder, whether the run's record or the options name that.
    pub(crate) fn keep_base(&self, output: &Path, options: &ExportOptions) -> Result<()> {
        options.base_model.iter().try_for_each(|base| crate::keep_input(output, base))?;
        self.run.origin.keep_base(output)
    }
}

fn is_balance(parameter: &str) -> bool {
    parameter.ends_with(".balance")
}
