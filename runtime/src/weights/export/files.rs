//! An export's safetensors files, and how to know them again.

use std::path::Path;

use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Map, json};

use super::Tensor;
use crate::files::disk;
use crate::files::tensors::{INDEX, SINGLE, TensorWriter, map};
use crate::{Error, Result};

/// In each file's metadata, so that it is gone once another tool has saved the model again.
const MARK: (&str, &str) = ("exported_by", "shardwright");

pub(super) fn is_marked(path: &Path) -> bool {
    let marked = |file: &[u8]| {
        let (_, header) = SafeTensors::read_metadata(file).ok()?;
        Some(header.metadata().as_ref()?.get(MARK.0)? == MARK.1)
    };
    map(path).is_ok_and(|file| marked(&file) == Some(true))
}

impl Tensor {
    fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8) as u64
    }
}

/// One file, or shards of up to `limit` bytes and their index. A tensor is never divided.
pub(super) fn write_model(
    folder: &Path,
    tensors: &[Tensor],
    limit: u64,
    mut values: impl Iterator<Item = Result<Vec<f32>>>,
) -> Result<()> {
    let (mut shards, mut rest) = (Vec::new(), tensors);
    while !rest.is_empty() {
        let mut filled = 0;
        let fits = |tensor: &&Tensor| {
            filled += tensor.bytes();
            filled <= limit
        };
        let (shard, later) = rest.split_at(rest.iter().take_while(fits).count().max(1));
        shards.push(shard);
        rest = later;
    }
    if shards.len() <= 1 {
        return write_one(&folder.join(SINGLE), tensors, &mut values);
    }
    let mut places = Map::new();
    for (number, shard) in (1..).zip(&shards) {
        let file = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
        write_one(&folder.join(&file), shard, &mut values)?;
        places.extend(shard.iter().map(|tensor| (tensor.name.clone(), file.as_str().into())));
    }
    places.sort_keys();
    let total: u64 = tensors.iter().map(Tensor::bytes).sum();
    disk::write_json(
        &folder.join(INDEX),
        &json!({ "metadata": { "total_size": total }, "weight_map": places }),
    )
    .map(drop)
}

pub(super) fn write_one(
    path: &Path,
    tensors: &[Tensor],
    values: &mut impl Iterator<Item = Result<Vec<f32>>>,
) -> Result<()> {
    let header = tensors.iter().map(|tensor| (tensor.name.clone(), tensor.dtype, tensor.shape.clone()));
    let mut writer = TensorWriter::with_metadata(path.into(), header, &[MARK])?;
    for (tensor, values) in tensors.iter().zip(values) {
        let values = values?;
        let halves = |round: fn(f32) -> u16| values.par_iter().map(|&value| round(value)).collect::<Vec<_>>();
        match tensor.dtype {
            Dtype::BF16 => writer.write(bytemuck::cast_slice(&halves(|x| bf16::from_f32(x).to_bits())))?,
            Dtype::F16 => {
                if let Some(value) = values.iter().find(|x| x.is_finite() && f16::from_f32(**x).is_infinite())
                {
                    let name = &tensor.name;
                    return Err(Error::Request(format!(
                        "`{name}` holds {value}, which FP16 cannot; export as bf16 or fp32"
                    )));
                }
                writer.write(bytemuck::cast_slice(&halves(|x| f16::from_f32(x).to_bits())))?
            }
            _ => writer.write(bytemuck::cast_slice(&values))?,
        }
    }
    writer.finish().map(drop)
}
