//! Gradients as a safetensors file with the names and layouts of the model's Hugging Face weights.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use shardwright_driver::Plan;
use shardwright_plan::HfMapping;
use shardwright_runtime::PlanInternals;

pub fn mapping(plan: &Plan) -> Result<&HfMapping> {
    let mapping = plan.body().hugging_face.as_ref();
    mapping.map_err(|why| anyhow!("--gradients needs the model's Hugging Face names, but {why}"))
}

/// Frozen parameters are left out; the rows of one that shares a tensor with a trained one are zero.
pub fn safetensors(plan: &Plan, gradients: &[(Vec<f32>, String)]) -> Result<Vec<u8>> {
    let mapped = plan.parameters().zip(&mapping(plan)?.tensors);
    let mut tensors = BTreeMap::new();
    for ((parameter, mapped), (values, _)) in
        mapped.filter(|(parameter, _)| parameter.trainable).zip(gradients)
    {
        let (matrices, shape) = mapped.matrices(&parameter.shape);
        for (mapped, values) in matrices.zip(values.chunks(shape.iter().product())) {
            let (rows, cols) = (mapped.total_rows as usize, values.len() / shape[0]);
            // An adapter has no name in such a file.
            let name = mapped.names.first().unwrap_or(&parameter.name).clone();
            let (_, whole) =
                tensors.entry(name).or_insert_with(|| (mapped.file_shape(shape), vec![[0; 4]; rows * cols]));
            let (row_stride, col_stride) = if mapped.transposed { (1, rows) } else { (cols, 1) };
            for (row, values) in (0..).map(|row| mapped.row(shape[0], row)).zip(values.chunks(cols)) {
                for (col, value) in values.iter().enumerate() {
                    whole[row * row_stride + col * col_stride] = value.to_le_bytes();
                }
            }
        }
    }
    let views = tensors.iter().map(|(name, (shape, values))| {
        Ok((name, TensorView::new(Dtype::F32, shape.clone(), values.as_flattened())?))
    });
    Ok(safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?)
}
