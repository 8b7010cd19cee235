//! The live weights under their Hugging Face names, a bucket at a time for a rollout engine, or all as an export.

use std::ops::Range;
use std::path::Path;

use safetensors::Dtype;
use shardwright_plan::{BaseRole, DType, Parameter};

use super::Trainer;
use crate::PlanInternals;
use crate::base::plan::shape;
use crate::execute::state::{file_dtype, locate};
use crate::weights::export::{Export, Staging, Trained, round_unbiased};
use crate::weights::hf_tensors::{Assembled, assemble};
use crate::{Error, ExportOptions, Notice, Result, keep_input};

/// A tensor of the model as transformers names and shapes it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Weight {
    pub name: String,
    pub shape: Vec<usize>,
    /// Row-major. BF16 weights are widened exactly.
    pub values: Vec<f32>,
}

/// How far one pass of [`Trainer::next_weights`] over the model has come.
#[derive(Debug)]
pub struct WeightStream {
    bucket_bytes: usize,
    step: Option<u64>,
    /// The tensors that are left, the next one last.
    left: Vec<Assembled>,
    read: LastRead,
}

/// The parameter that was read last, since one of experts gives many tensors.
type LastRead = Option<(String, Vec<f32>)>;

impl WeightStream {
    /// A bucket's values take at most `bucket_bytes`, unless it is a single tensor.
    pub fn new(bucket_bytes: usize) -> Self {
        Self { bucket_bytes, step: None, left: Vec::new(), read: None }
    }
}

impl Trainer {
    /// The next bucket of the tensors that [`Self::export`] would write in the type that they are trained in, with
    /// adapters merged; an empty one at the end. Every rank calls it, and gets the same. Beside the bucket, the host holds
    /// the parameter that is being read. A stream is refused after an optimizer step, which would mix two models.
    pub fn next_weights(&mut self, stream: &mut WeightStream) -> Result<Vec<Weight>> {
        if stream.step.is_some_and(|step| step != self.steps) {
            return Err(Error::Request(
                "the weights have changed since this stream began; start a new one".into(),
            ));
        }
        self.require_weights()?;
        let body = self.plan.body().clone();
        let mapping = body.hugging_face.as_ref().and_then(|mapping| mapping.config.as_ref().map(|_| mapping));
        let mapping =
            mapping.map_err(|cause| Error::Request(format!("transformers has no such model: {cause}")))?;
        let parameters = &body.state.parameters;
        if stream.step.is_none() {
            let shapes = parameters.iter().map(|parameter| (parameter.name.as_str(), Some(shape(parameter))));
            stream.left = assemble(mapping, shapes)
                .map_err(|name| Error::Plan(format!("the plan maps `{name}` wrongly; compile it again")))?;
            stream.left.reverse();
            stream.step = Some(self.steps);
        }
        let names: Vec<_> = parameters.iter().map(|parameter| parameter.name.as_str()).collect();
        let plan = self.plan.clone();
        let count = |name: &str| plan.parameter(name).map_or(0, Parameter::elements);
        let (mut bucket, mut bytes) = (Vec::new(), 0);
        for tensor in stream.left.iter().rev() {
            let shape = tensor.shape();
            bytes += size_of::<f32>() * shape.iter().product::<usize>();
            if bytes > stream.bucket_bytes && !bucket.is_empty() {
                break;
            }
            let mut read = |name: &str, range| self.elements(&mut stream.read, name, range);
            let mut values = tensor.values(mapping, &names, count, &mut read)?;
            if self.state_type(&parameters[tensor.parts[0].parameter]) == Some(DType::Bf16) {
                round_unbiased(&mut values, Dtype::BF16, &tensor.name);
            }
            bucket.push(Weight { name: tensor.name.clone(), shape, values });
        }
        stream.left.truncate(stream.left.len() - bucket.len());
        Ok(bucket)
    }

    /// As [`Checkpoint::export`](crate::Checkpoint::export), from the live weights. Every rank calls it, and rank 0 writes.
    pub fn export(&mut self, folder: impl AsRef<Path>, options: &ExportOptions) -> Result<Vec<Notice>> {
        self.require_weights()?;
        let (folder, plan, origin) = (folder.as_ref(), self.plan.clone(), self.origin.clone());
        let parameters = &plan.body().state.parameters;
        let shapes = parameters.iter().map(|parameter| {
            let dtype =
                self.state_type(parameter).filter(|_| !origin.inherited.contains_key(&parameter.name));
            (parameter.name.as_str(), (shape(parameter), dtype.map(file_dtype)))
        });
        let base = self.ranks.agree("open the base model", || 0, options.open_base(&origin, folder))?;
        let run = Trained {
            base,
            mapping: &plan.body().hugging_face,
            names: parameters.iter().map(|parameter| parameter.name.as_str()).collect(),
            shapes: shapes.collect(),
            origin: &origin,
            layout: &plan.envelope().layout,
            companions: self.carried(),
        };
        let export = Export::new(run, options).map_err(Error::Request)?;
        let begin = || {
            self.output.inputs.iter().try_for_each(|input| keep_input(folder, input))?;
            export.keep_base(folder, options)?;
            Staging::begin(folder, options.force)
        };
        let staging =
            self.ranks.agree("begin the export", || 0, self.ranks.leads().then(begin).transpose())?;

        let (mut last, mut failed) = (None, false);
        let mut read = |name: &str, range| self.elements(&mut last, name, range);
        let mut values = export.tensors.iter().map_while(|tensor| {
            (!failed).then(|| export.values(tensor, &mut read).inspect_err(|_| failed = true))
        });
        let written = staging.map_or(Ok(()), |staging| export.write(staging, &mut values));
        // The ranks gather each tensor together, even after rank 0 has failed to write one.
        let gathered = values.try_for_each(|tensor| tensor.map(drop));
        self.ranks.agree("write the export", || 0, written.and(gathered)).map(|()| export.notices)
    }

    fn state_type(&self, parameter: &Parameter) -> Option<DType> {
        Some(locate(self.plan.body(), parameter.homes.first()?, BaseRole::Weights)?.1.value_type())
    }

    fn elements(&mut self, last: &mut LastRead, name: &str, range: Range<u64>) -> Result<Vec<f32>> {
        let whole = match last.take().filter(|(read, _)| read == name) {
            Some((_, whole)) => whole,
            None => self.parameter(name)?,
        };
        if range == (0..whole.len() as u64) {
            return Ok(whole);
        }
        Ok(last.insert((name.into(), whole)).1[range.start as usize..range.end as usize].into())
    }
}
