//! Turns one launch of the plan's side table into a driver or library call.

use std::collections::HashMap;
use std::ffi::c_void;

use cudarc::driver::sys::{self, CUtensorMapDataType as MapType, CUtensorMapSwizzle as Swizzle};
use shardwright_plan::cuda::{Arg, Blocks, GemmDim, Launch, TensorMap, WAITING_BLOCKS};
use shardwright_plan::op::{LongAttention, Matmul};
use shardwright_plan::{Call, DType, HEAD_ROW_MULTIPLE, Tensor, head_chunks, lends};

use super::arena::Arena;
use super::blas::{Blas, Gemm, Shape};
use super::cudnn::Cudnn;
use super::driver::{Function, Gpu, Start};
use crate::device::backend::DeviceError;

/// A run of the head's targets.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Chunk {
    pub start: u32,
    pub rows: u32,
}

impl Chunk {
    pub fn split(targets: u32, most_rows: u32) -> impl Iterator<Item = Chunk> {
        head_chunks(targets, most_rows).map(|rows| Chunk { start: rows.start, rows: rows.end - rows.start })
    }

    fn padded_rows(self) -> u64 {
        u64::from(self.rows).next_multiple_of(HEAD_ROW_MULTIPLE)
    }

    /// The part of a product that this chunk needs.
    pub fn cut(self, matmul: &Matmul, dim: Option<GemmDim>) -> Matmul {
        let mut cut = matmul.clone();
        let rows = self.padded_rows();
        match dim {
            None => {}
            Some(GemmDim::Rows) => (cut.a.rows, cut.out.rows) = (rows, rows),
            Some(GemmDim::Inner) => (cut.a.rows, cut.b.rows) = (rows, rows),
        }
        cut
    }
}

/// Where a launch runs: the call that binds its bases, the slot, and the multiprocessors that it leaves to NCCL.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub call: &'a Call,
    pub slot: u32,
    pub spared: u32,
    /// In a pair, 0 for the forward pass.
    pub side: Option<usize>,
}

impl Frame<'_> {
    pub fn offset(&self, tensor: &Tensor, rank: u32) -> u64 {
        self.call.bindings[usize::from(tensor.base.0)].at(self.slot, rank) + tensor.offset
    }
}

/// Fields drop in order, so the GPU comes last.
pub struct Launcher {
    pub rank: u32,
    pub gemms: HashMap<Shape, Gemm>,
    /// Only a plan that uses it needs the library.
    pub cudnn: Option<Cudnn>,
    pub blas: Blas,
    pub functions: Vec<Function>,
    pub arena: Arena,
    pub gpu: Gpu,
}

enum Value {
    Pointer(u64),
    Int(u32),
    Map(Box<sys::CUtensorMap>),
}

/// An even number, since blocks come in pairs. On a card too small to spare so many, half.
fn usable(multiprocessors: u32, spared: u32) -> u32 {
    (multiprocessors - spared.min(multiprocessors / 2)) / 2 * 2
}

impl Launcher {
    pub fn shape(&self, matmul: &Matmul, Frame { spared, .. }: Frame) -> Shape {
        Shape::of(matmul, (spared > 0).then(|| usable(self.gpu.multiprocessors, spared)))
    }

    pub fn prepare_attention(&mut self, op: &LongAttention) -> Result<(), DeviceError> {
        let cudnn = self.cudnn.take().map_or_else(|| Cudnn::new(&self.gpu), Ok)?;
        self.cudnn.insert(cudnn).prepare(op, self.blas.workspace_bytes)
    }

    pub fn launch(&self, launch: &Launch, frame: Frame, chunk: Chunk) -> Result<(), DeviceError> {
        self.start(launch, frame, chunk, false)
    }

    /// With `early`, it and the last launch are chained kernels.
    pub fn start(&self, launch: &Launch, frame: Frame, chunk: Chunk, early: bool) -> Result<(), DeviceError> {
        let address = |tensor: &Tensor| self.arena.address_of(frame.offset(tensor, self.rank));
        match launch {
            Launch::Collective(_) => Err(DeviceError::alone()),
            Launch::Zero(tensor) => {
                self.arena.fill(&self.gpu, frame.offset(tensor, self.rank), tensor.extent_bytes(), 0)
            }
            Launch::Gemm { lending: Some(own), .. } if lends(frame.spared) => {
                self.start(own, frame, chunk, early)
            }
            Launch::Gemm { matmul, chunked, .. } => {
                let matmul = chunk.cut(matmul, *chunked);
                let gemm = self.gemms.get(&self.shape(&matmul, frame));
                let gemm = gemm.ok_or_else(|| {
                    DeviceError::Failed("a GEMM has a shape that loading did not see".into())
                })?;
                // SAFETY: the GEMM was found by its shape, and the verifier placed the operands inside the arena.
                unsafe { gemm.launch(&self.blas, &self.gpu, &matmul, address) }
            }
            Launch::Attention(op) => {
                let cudnn = self
                    .cudnn
                    .as_ref()
                    .ok_or_else(|| DeviceError::Failed("loading saw no attention by cuDNN".into()))?;
                // SAFETY: the verifier placed the operands inside the arena, and launches use the workspace in turn.
                unsafe { cudnn.launch(op, self.blas.workspace, address) }
            }
            Launch::Kernel { kernel, blocks, args } => {
                let (all, residents) =
                    (self.gpu.multiprocessors, usable(self.gpu.multiprocessors, frame.spared));
                let value = |arg: &Arg| {
                    Ok(match arg {
                        Arg::Pointer(tensor) => Value::Pointer(tensor.as_ref().map_or(0, address)),
                        Arg::TensorMap(map) => Value::Map(encode(map, address(&map.tensor))?),
                        Arg::ChunkStart => Value::Int(chunk.start),
                        Arg::ChunkRows => Value::Int(chunk.rows),
                        Arg::Residents => Value::Int(residents),
                        Arg::Index(ranks) => Value::Int(ranks.index(self.rank)),
                    })
                };
                let mut values = args.iter().map(value).collect::<Result<Vec<_>, DeviceError>>()?;
                let pointer = |value: &mut Value| -> *mut c_void {
                    match value {
                        Value::Pointer(address) => std::ptr::from_mut(address).cast(),
                        Value::Int(number) => std::ptr::from_mut(number).cast(),
                        Value::Map(map) => std::ptr::from_mut(&mut **map).cast(),
                    }
                };
                let mut pointers: Vec<_> = values.iter_mut().map(pointer).collect();
                let blocks = match *blocks {
                    Blocks::Fixed(blocks) => blocks,
                    Blocks::PerChunkRows(rows) => (chunk.padded_rows() as u32).div_ceil(rows.max(1)),
                    Blocks::Lending { shifts } if lends(frame.spared) => {
                        let lent = u64::from(shifts) * u64::from(all - residents) / u64::from(all);
                        residents + WAITING_BLOCKS + (lent as u32).next_multiple_of(2)
                    }
                    Blocks::Persistent | Blocks::Lending { .. } => residents,
                };
                let start = if early { Start::Early } else { Start::Plain };
                // SAFETY: a plan is trusted like a program. Its arguments were made with the kernel's source.
                unsafe {
                    self.functions[kernel.0 as usize].launch(&self.gpu.stream, blocks, start, &mut pointers)
                }
            }
        }
    }
}

fn encode(map: &TensorMap, address: u64) -> Result<Box<sys::CUtensorMap>, DeviceError> {
    let TensorMap { tensor, group_cols, box_rows, box_cols, window } = *map;
    let size = tensor.dtype.bytes();
    let dtype = match tensor.dtype {
        DType::F32 => MapType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        DType::Bf16 => MapType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        DType::E4m3 | DType::E5m2 => MapType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        DType::I32 => MapType::CU_TENSOR_MAP_DATA_TYPE_INT32,
    };
    let swizzle = match u64::from(box_cols) * size {
        128 => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
        other => {
            return Err(DeviceError::Failed(format!(
                "a tensor map's box is {other} bytes wide, not 64 or 128"
            )));
        }
    };
    let (groups, pitch) = (tensor.cols / group_cols.max(1), tensor.stride * size);
    let (dims, strides, boxes) = match window {
        None => ([group_cols, groups, tensor.rows], [group_cols * size, pitch], [box_cols, 1, box_rows]),
        Some(rows) => ([tensor.cols, rows.into(), tensor.rows], [pitch; 2], [box_cols, box_rows, 1]),
    };
    let mut encoded = Box::new(sys::CUtensorMap { opaque: [0; 16] });
    // SAFETY: the arrays have the lengths that rank 3 asks for, and the call only writes `encoded`.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut *encoded,
            dtype,
            3,
            address as *mut c_void,
            dims.as_ptr(),
            strides.as_ptr(),
            boxes.as_ptr(),
            [1; 3].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    }
    .result()?;
    Ok(encoded)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(targets: u32, most_rows: u32, expected: &[(u32, u32)]) {
        let chunks: Vec<_> =
            Chunk::split(targets, most_rows).map(|chunk| (chunk.start, chunk.rows)).collect();
        assert_eq!(chunks, expected);
    }

    #[test]
    fn a_kernel_leaves_what_nccl_may_take() {
        let cards = [(132, 0), (132, 20), (113, 4), (16, 36)];
        assert_eq!(
            cards.map(|(multiprocessors, spared)| usable(multiprocessors, spared)),
            [132, 112, 108, 8]
        );
    }

    #[test]
    fn chunks_are_even_and_cover_the_targets() {
        check(0, 512, &[]);
        check(1, 512, &[(0, 1)]);
        check(1024, 1024, &[(0, 1024)]);
        check(769, 768, &[(0, 512), (512, 257)]);
        check(4000, 3072, &[(0, 2048), (2048, 1952)]);
        check(8192, 3328, &[(0, 2816), (2816, 2816), (5632, 2560)]);
    }
}
