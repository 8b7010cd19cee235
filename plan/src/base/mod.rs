//! Tensors, ranks, and the columns of a batch.

pub mod batch;
pub mod footprint;
pub mod mesh;
pub mod slice;
pub mod tensor;
