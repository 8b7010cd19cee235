//! The side table that binds each op to CUDA launches. The runtime follows it and decides nothing but the
//! libraries' algorithms.

use serde::{Deserialize, Serialize};

use crate::ops::op::{Collective, LongAttention, Matmul};
use crate::{Span, Tensor};

/// They do no work, and end after some microseconds.
pub const WAITING_BLOCKS: u32 = 32;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    /// The compute capability that the kernels are written for, such as 90.
    pub capability: u32,
    /// Whether every run must give the same bits. Kernels then sum in a fixed order, and no algorithm is picked by timing.
    pub deterministic: bool,
    /// The estimate of device memory outside the arena: the context, libraries' code and graphs.
    pub reserve_bytes: u64,
    /// CUDA C++ that goes in front of every kernel.
    pub prelude: String,
    pub kernels: Vec<Kernel>,
    /// For each routine, for each op.
    pub routines: Vec<Vec<Lowering>>,
}

impl Table {
    pub fn is_chained(&self, launch: &Launch) -> bool {
        matches!(launch, Launch::Kernel { kernel, .. } if self.kernels[kernel.0 as usize].chained)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kernel {
    pub entry: String,
    pub source: String,
    pub threads: u32,
    pub shared_bytes: u32,
    /// It may start before the kernel ahead of it in a graph has ended, if that is chained too. It waits for that one
    /// itself, and until then reads only weights and what the host has fed. Only a sampler's are, and none writes a weight.
    #[serde(skip)]
    pub chained: bool,
}

/// An index into `Table::kernels`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelId(pub u32);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lowering {
    /// The implementation, in words.
    pub summary: String,
    pub launches: Vec<Launch>,
    /// The head's launches, repeated after `launches` for each chunk of targets. They cannot be in a graph.
    /// Experts repeat theirs for each round after the first, with the round's number as `Arg::ChunkStart`.
    pub per_chunk: Vec<Launch>,
    /// The `RoundStep::Pause`s: the launch that each follows, and its `beside`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pauses: Vec<(usize, bool)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Launch {
    Kernel {
        kernel: KernelId,
        blocks: Blocks,
        args: Vec<Arg>,
    },
    /// cuBLASLt. In a chunk, `chunked` names the dimension that is cut to its padded rows.
    Gemm {
        matmul: Box<Matmul>,
        chunked: Option<GemmDim>,
        /// Our kernel, which takes its place wherever it `lends`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        lending: Option<Box<Launch>>,
    },
    /// cuDNN.
    Attention(Box<LongAttention>),
    /// Of a dense tensor.
    Zero(Tensor),
    /// NCCL, on the call's stream. It cannot be in a graph.
    Collective(Collective),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GemmDim {
    /// The rows of the result.
    Rows,
    /// The dimension that is summed over.
    Inner,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Blocks {
    Fixed(u32),
    /// One block for every so many of the chunk's rows, padded to `HEAD_ROW_MULTIPLE`.
    PerChunkRows(u32),
    /// One block for each multiprocessor that is not left to a `Lane`, rounded down to an even number.
    Persistent,
    /// Those, and on the multiprocessors that are left, `WAITING_BLOCKS` and then blocks that each end after a short shift of
    /// work. So a collective soon gets them when it starts, and they work again when it ends. All of the work is so many shifts.
    Lending {
        shifts: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Arg {
    /// The tensor's address, or null.
    Pointer(Option<Tensor>),
    TensorMap(TensorMap),
    /// The index of the chunk's first target, as an `int`.
    ChunkStart,
    /// The number of its targets, as an `int`.
    ChunkRows,
    /// The blocks that stay to the end, as an `int`.
    Residents,
    /// The rank's index in a span, as an `int`.
    Index(Span),
}

/// A descriptor for the tensor memory accelerator, over `[rows, cols / group_cols, group_cols]`: a group is a head,
/// or gate and up. Boxes are clipped at a group's end. Shared memory is swizzled over a box's width.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorMap {
    pub tensor: Tensor,
    pub group_cols: u64,
    pub box_rows: u32,
    pub box_cols: u32,
    /// Makes it one over `[first row, this many rows, cols]`, whose windows overlap. A box that starts before its window
    /// reads zeros there, so a kernel can stop at any row. It must keep to the tensor's rows itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<u32>,
}
