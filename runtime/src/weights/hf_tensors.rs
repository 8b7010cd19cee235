//! How parameters make up transformers' tensors, for an export and for a stream of live weights.

use std::collections::BTreeMap;
use std::ops::Range;

use rayon::prelude::*;
use shardwright_plan::{HfMapping, HfTensor, is_adapter};

use crate::Result;

/// A parameter, or one expert's matrix of it, as rows of a tensor; or of each matrix in a stack.
#[derive(Clone, Debug)]
pub(crate) struct TensorPart {
    /// In the order of `HfMapping::tensors`.
    pub(crate) parameter: usize,
    pub(crate) elements: Range<u64>,
    mapped: HfTensor,
    /// Of one matrix.
    shape: Vec<usize>,
    /// The adapter that is merged into it.
    pair: Option<[String; 2]>,
}

/// Its parts cover its rows exactly, in order.
#[derive(Debug)]
pub(crate) struct Assembled {
    pub(crate) name: String,
    pub(crate) parts: Vec<TensorPart>,
}

impl Assembled {
    pub(crate) fn shape(&self) -> Vec<usize> {
        self.parts[0].mapped.file_shape(&self.parts[0].shape)
    }

    pub(crate) fn is_adapted(&self) -> bool {
        self.parts.iter().any(|part| part.pair.is_some())
    }

    /// Row-major, with adapters merged in FP32. `read` gives elements of a parameter, of which `count` gives the number.
    pub(crate) fn values(
        &self,
        mapping: &HfMapping,
        names: &[&str],
        count: impl Fn(&str) -> u64,
        read: &mut impl FnMut(&str, Range<u64>) -> Result<Vec<f32>>,
    ) -> Result<Vec<f32>> {
        let (first, mut values) = (&self.parts[0], Vec::new());
        let (rows, cols) = (first.mapped.total_rows as usize, first.shape[1..].iter().product::<usize>());
        let slabs = first.mapped.experts.unwrap_or(1) as usize;
        for part in &self.parts {
            let (name, each) = (names[part.parameter], part.shape[0] * cols);
            let mut own = read(name, part.elements.clone())?;
            if let Some(codec) = mapping.tensors[part.parameter].codec {
                own.par_chunks_mut(cols)
                    .for_each(|row| row.copy_from_slice(&codec.decode(&codec.encode(row))));
            }
            if let Some((scale, pair)) =
                mapping.adapters.as_ref().map(|all| all.scale).zip(part.pair.as_ref())
            {
                // Each expert has a pair of its own.
                let experts = count(name) / each as u64;
                for (expert, own) in (part.elements.start / each as u64..).zip(own.chunks_mut(each)) {
                    let [a, b] = pair.each_ref().map(|side| {
                        let size = count(side) / experts;
                        read(side, expert * size..(expert + 1) * size)
                    });
                    add_adapter(own, cols, scale, &a?, &b?);
                }
            }
            if self.parts.len() == 1 {
                values = own;
                break;
            }
            values.resize(slabs * rows * cols, 0.0);
            for (at, own) in own.chunks(cols).enumerate() {
                let row = at / part.shape[0] * rows + part.mapped.row(part.shape[0], at % part.shape[0]);
                values[row * cols..][..cols].copy_from_slice(own);
            }
        }
        if first.mapped.transposed {
            let turned = |at: usize| values[at - at % (rows * cols) + at % rows * cols + at / rows % cols];
            values = (0..values.len()).into_par_iter().map(turned).collect();
        }
        Ok(values)
    }
}

/// Adds `scale B A` to a matrix with rows of `cols`.
fn add_adapter(sum: &mut [f32], cols: usize, scale: f64, a: &[f32], b: &[f32]) {
    sum.par_chunks_mut(cols).zip(b.par_chunks(a.len() / cols)).for_each(|(row, b)| {
        let mut change = vec![0.0; cols];
        for (a, b) in a.chunks(cols).zip(b) {
            change.iter_mut().zip(a).for_each(|(change, a)| *change += a * b);
        }
        row.iter_mut().zip(change).for_each(|(x, change)| *x += scale as f32 * change);
    });
}

/// The tensors in the order of their parameters, from each parameter's name and shape; or the name that the two do not agree about.
pub(crate) fn assemble<'a>(
    mapping: &HfMapping,
    parameters: impl Iterator<Item = (&'a str, Option<Vec<usize>>)>,
) -> Result<Vec<Assembled>, String> {
    let mut tensors = BTreeMap::<String, Vec<TensorPart>>::new();
    let pair = |name: &str| mapping.adapters.as_ref()?.pairs.get(name).cloned();
    for (parameter, (name, shape)) in parameters.enumerate().filter(|(_, (name, _))| !is_adapter(name)) {
        let (mapped, shape) = mapping
            .tensors
            .get(parameter)
            .filter(|mapped| !mapped.names.is_empty())
            .zip(shape)
            .ok_or(name)?;
        if mapped.experts
            != (shape.len() == 3 || (mapped.is_stack && shape.len() == 2)).then(|| shape[0] as u64)
        {
            return Err(name.into());
        }
        let (matrices, shape) = mapped.matrices(&shape);
        let each =
            shape.iter().product::<usize>() as u64 * mapped.experts.filter(|_| mapped.is_stack).unwrap_or(1);
        for (at, mapped) in (0..).zip(matrices) {
            let elements = at * each..(at + 1) * each;
            let part = TensorPart { parameter, elements, shape: shape.into(), mapped, pair: pair(name) };
            for (copy, _) in mapping.exported_copies.iter().filter(|(_, of)| of == name) {
                tensors.insert(
                    copy.clone(),
                    vec![TensorPart { pair: pair(copy).or(pair(name)), ..part.clone() }],
                );
            }
            tensors.entry(part.mapped.names[0].clone()).or_default().push(part);
        }
    }
    let whole = |(name, mut parts): (String, Vec<TensorPart>)| {
        parts.sort_by_key(|part| part.mapped.first_row);
        let rows = parts.iter().try_fold(0, |row, part| {
            (part.shape[1..] == parts[0].shape[1..]
                && part.mapped.first_row == row
                && part.mapped.total_rows == parts[0].mapped.total_rows)
                .then_some(row + part.shape[0] as u64)
        });
        if rows == Some(parts[0].mapped.total_rows) { Ok(Assembled { name, parts }) } else { Err(name) }
    };
    let mut tensors = tensors.into_iter().map(whole).collect::<Result<Vec<_>, _>>()?;
    tensors.sort_by_key(|tensor| (tensor.parts[0].parameter, tensor.parts[0].elements.start));
    Ok(tensors)
}
