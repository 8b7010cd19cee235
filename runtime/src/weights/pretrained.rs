//! Loads a Hugging Face model's tensors through the plan's mapping. Every fault is found before anything is written.
//! The files are mapped, and each rank touches only its own shards.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::PathBuf;

use rayon::prelude::*;
use safetensors::Dtype;
use shardwright_plan::{Body, HfMapping, HfTensor, is_adapter};

use crate::PlanInternals;
use crate::base::plan::shape;
use crate::execute::ranks::Ranks;
use crate::execute::state::{Source, Uploader, WEIGHT};
use crate::files::scaled::Weight;
use crate::files::tensors::TensorFiles;
use crate::weights::checkpoint::{BaseModel, Origin};
use crate::weights::vocabulary::NewTokens;
use crate::{Error, ModelFolder, Plan, Result};

pub(crate) const ADAPTERS: &str = "adapters";

/// The part of the model that a parameter is of, if a run may start without it.
pub(crate) fn optional_part(parameter: &str) -> Option<&'static str> {
    let head = ["value", "mtp"].into_iter().find(|&head| parameter.split('.').next() == Some(head));
    is_adapter(parameter).then_some(ADAPTERS).or(head)
}

/// Those of the plan's optional parts of which not one parameter is `stored`, by its index.
pub(crate) fn new_parts(body: &Body, stored: impl Fn(usize) -> bool) -> Vec<&'static str> {
    let of_heads = body
        .state
        .parameters
        .iter()
        .enumerate()
        .filter_map(|(at, parameter)| Some((optional_part(&parameter.name)?, at)));
    let mut heads: BTreeSet<_> = of_heads.clone().map(|(head, _)| head).collect();
    of_heads.filter(|&(_, at)| stored(at)).for_each(|(head, _)| _ = heads.remove(head));
    heads.into_iter().collect()
}

/// What the caller has said about the weights that are to be loaded or resumed.
#[derive(Default)]
pub(crate) struct Loading {
    pub(crate) allow_change: bool,
    pub(crate) new_tokens: NewTokens,
    /// Where a LoRA checkpoint's base model is now.
    pub(crate) base: Option<PathBuf>,
}

/// Refuses weights whose model has `differences` from the plan's, or whose tensors have `faults`. No consent would
/// mend a fault, so a difference is then told only as its cause.
pub(crate) fn verdict(origin: impl Display, differences: Vec<String>, faults: Vec<String>) -> Result<()> {
    const CAUSES: usize = 6;
    let origin = origin.to_string();
    match (differences.is_empty(), faults.is_empty()) {
        (true, true) => Ok(()),
        (false, true) => Err(Error::ModelChanged { origin, differences }),
        (_, false) => Err(Error::Weights {
            origin,
            faults: differences.into_iter().take(CAUSES).chain(faults).collect(),
        }),
    }
}

/// Returns the new parts, which it leaves as they are, and the origin of the weights. `differences` are those of the
/// folder's model that the caller has not allowed.
pub(crate) fn load(
    ranks: &mut Ranks,
    plan: &Plan,
    folder: &ModelFolder,
    new_tokens: &NewTokens,
    differences: Vec<String>,
) -> Result<(Vec<&'static str>, Origin)> {
    let (body, parameters) = (plan.body(), &plan.body().state.parameters);
    let mapping = body.hugging_face.as_ref().map_err(|cause| {
        folder.error(format!("Hugging Face weights cannot be loaded into this plan: {cause}"))
    })?;
    let open = TensorFiles::of_model(folder).and_then(|files| Ok((BaseModel::of(folder, &files)?, files)));
    let (base, files) = ranks.agree("open the weights", || 0, open)?;
    agree_on(ranks, "weights", folder, &base.fingerprint)?;
    let stored = |at: usize| {
        let (shape, mapped) = (shape(&parameters[at]), &mapping.tensors[at]);
        mapped.matrices(&shape).0.find_map(|mapped| mapped.names.iter().find_map(|name| files.get(name)))
    };
    let new = new_parts(body, |at| stored(at).is_some());

    let (mut finder, mut found) = (Finder::new(&files, mapping, ranks.leads()), Vec::new());
    for (at, (parameter, mapped)) in parameters.iter().zip(&mapping.tensors).enumerate() {
        if !optional_part(&parameter.name).is_some_and(|head| new.contains(&head)) {
            let rows = stored(at).and_then(|tensor| tensor.shape.first().copied());
            let (shape, mut mapped) = (new_tokens.stored_shape(parameter, rows), mapped.clone());
            if new_tokens.change(&parameter.name) {
                mapped.total_rows = shape[0] as u64;
            }
            found.push((parameter, finder.find(&parameter.name, mapped, &shape), shape));
        }
    }
    ranks.agree("check the weights", || 0, verdict(folder, differences, finder.finish()))?;

    // Without a name, the base model could not be found again.
    let inherited = found.iter().filter(|_| base.name().is_some());
    let inherited = inherited.map(|(parameter, _, shape)| (parameter.name.clone(), shape.clone())).collect();
    let sources = found
        .into_iter()
        .map(|(parameter, source, shape)| (parameter, new_tokens.over(parameter, shape[0], source)));
    let sources: Vec<_> = sources.collect();
    ranks.each("load the weights", |executor| {
        let mut uploader = Uploader::default();
        sources
            .iter()
            .try_for_each(|(parameter, source)| uploader.tensor(executor, parameter, WEIGHT, source))
    })?;
    let is_wide = |name: &String| {
        base.dtype != Dtype::F32 && files.get(name).is_some_and(|one| one.dtype == Dtype::F32)
    };
    let wide = mapping.tensors.iter().filter(|mapped| mapped.names.iter().any(is_wide));
    let wide = wide.map(|mapped| mapped.names[0].clone()).collect();
    let others = mapping.others.iter().filter(|start| files.names().any(|name| name.starts_with(*start)));
    let others = others.cloned().collect();
    let mut origin = Origin { base: Some(base), inherited, longest_seq: 0, wide, others };
    origin.narrow(body, |name| new_tokens.change(name));
    Ok((new, origin))
}

/// Refuses a job whose processes have opened different tensors, whatever their folders are called.
pub(crate) fn agree_on(ranks: &Ranks, what: &str, folder: &ModelFolder, fingerprint: &str) -> Result<()> {
    let parts = vec![format!("{fingerprint} {folder}").into_bytes(); ranks.local.len()];
    let refusal = ranks.combine(&format!("compare the {what}"), parts, |parts| {
        let parts: Vec<_> = parts.iter().map(|part| String::from_utf8_lossy(part)).collect();
        let parts: Vec<_> = parts.iter().map(|part| part.split_once(' ').unwrap_or_default()).collect();
        let Some(odd) = parts.iter().position(|part| part.0 != parts[0].0) else { return Vec::new() };
        let (theirs, ours) = (parts[odd].1, parts[0].1);
        format!(
            "rank {odd} ({theirs}) and rank 0 ({ours}) have different {what}; give every rank the same files"
        )
        .into()
    })?;
    if refusal.is_empty() { Ok(()) } else { Err(Error::Job(String::from_utf8_lossy(&refusal).into())) }
}

/// Fills `out` with the elements from `first` on of a matrix of `rows` and `cols`, whose tensor starts at element `start`.
fn read(
    stored: &Weight,
    start: usize,
    mapped: &HfTensor,
    [rows, cols]: [usize; 2],
    mut first: usize,
    mut out: &mut [f32],
) {
    if mapped.transposed == stored.is_turned() || cols == 1 {
        let group = rows / mapped.groups.unwrap_or(1) as usize * cols;
        while let Some(part) =
            out.split_off_mut(..out.len().min(group - first % group)).filter(|part| !part.is_empty())
        {
            stored.read(start + mapped.row(rows, first / cols) * cols + first % cols, part);
            first += part.len();
        }
        return;
    }
    let mut column = Vec::new();
    for at in 0..cols.min(out.len()) {
        let (top, col, count) = ((first + at) / cols, (first + at) % cols, (out.len() - at).div_ceil(cols));
        let lowest = mapped.row(rows, top);
        column.resize(mapped.row(rows, top + count - 1) + 1 - lowest, 0.0);
        stored.read(start + col * mapped.total_rows as usize + lowest, &mut column);
        (top..)
            .zip(out[at..].iter_mut().step_by(cols))
            .for_each(|(row, to)| *to = column[mapped.row(rows, row) - lowest]);
    }
}

/// Looks parameters up in a model's files, and gathers all that is wrong with those.
pub(crate) struct Finder<'a> {
    files: &'a TensorFiles,
    mapping: &'a HfMapping,
    /// To compare tied copies reads them whole, which one rank does for all.
    compare: bool,
    used: BTreeSet<String>,
    pub(crate) faults: Vec<String>,
}

impl<'a> Finder<'a> {
    pub(crate) fn new(files: &'a TensorFiles, mapping: &'a HfMapping, compare: bool) -> Self {
        Self { files, mapping, compare, used: BTreeSet::new(), faults: Vec::new() }
    }

    /// The parameter's values, which may be read only if no fault was found.
    pub(crate) fn find(
        &mut self,
        parameter: &str,
        mapped: HfTensor,
        shape: &[usize],
    ) -> Box<dyn Source + 'a> {
        let (matrices, matrix) = mapped.matrices(shape);
        let stored: Vec<_> = matrices.filter_map(|mapped| self.matrix(parameter, &mapped, matrix)).collect();
        let (rows, each) = (matrix[0], matrix.iter().product::<usize>());
        Box::new(move |mut first: usize, mut out: &mut [f32]| {
            while let Some(part) =
                out.split_off_mut(..out.len().min(each - first % each)).filter(|part| !part.is_empty())
            {
                let (tensor, slab) = if mapped.is_stack { (0, first / each) } else { (first / each, 0) };
                let start = slab * mapped.total_rows as usize * (each / rows);
                read(&stored[tensor], start, &mapped, [rows, each / rows], first % each, part);
                first += part.len();
            }
        })
    }

    fn matrix(&mut self, parameter: &str, mapped: &HfTensor, shape: &[usize]) -> Option<Weight<'a>> {
        let tied = self.mapping.tied.iter().filter(|(_, of)| of == parameter).map(|(name, _)| name);
        let mut copies =
            mapped.names.iter().chain(tied).filter_map(|name| Some((name, Weight::find(self.files, name)?)));
        let Some((name, stored)) = copies.next() else {
            self.faults
                .push(format!("`{}` is missing", mapped.names.first().map_or(parameter, String::as_str)));
            return None;
        };
        let shape = mapped.file_shape(shape);
        let fault = stored.fault(name, &shape);
        for (other, copy) in copies {
            self.faults.extend(copy.fault(other, &shape).or_else(|| {
                (self.compare && fault.is_none() && !equal(stored, copy)).then(|| {
                    format!("`{other}` differs from `{name}`, but the plan ties them; untie them in the spec")
                })
            }));
            self.used.extend(copy.names(other));
        }
        self.faults.extend(fault);
        self.used.extend(stored.names(name));
        Some(stored)
    }

    /// The faults, with the tensors that no parameter asked for.
    fn finish(self) -> Vec<String> {
        let Self { files, mapping, used, mut faults, .. } = self;
        // Parameters that share a tensor report the same fault.
        faults.dedup();
        let ignored = |name: &str| {
            mapping.ignored_suffixes.iter().any(|suffix| name.ends_with(suffix))
                || mapping
                    .unused_prefixes
                    .iter()
                    .chain(&mapping.others)
                    .any(|prefix| name.starts_with(prefix))
        };
        let is_used = |name: &str| {
            used.contains(name) || files.stack_of(name).is_some_and(|stack| used.contains(&stack))
        };
        let extra = files.names().filter(|name| !is_used(name) && !ignored(name));
        faults.extend(extra.map(|name| format!("`{name}` has no place in the plan")));
        faults
    }
}

/// Whether two tensors of one shape hold the same numbers, whatever their types.
fn equal(a: Weight, b: Weight) -> bool {
    const BLOCK: usize = 1 << 14;
    let elements: usize = a.stored.shape.iter().product();
    (0..elements).into_par_iter().step_by(BLOCK).all(|first| {
        let [a, b] = [a, b].map(|tensor| {
            let mut values = vec![0.0; BLOCK.min(elements - first)];
            tensor.read(first, &mut values);
            values
        });
        bytemuck::cast_slice::<_, u32>(&a) == bytemuck::cast_slice::<_, u32>(&b)
    })
}
