//! Attention as a graph of cuDNN's plain operations. The library knows it by its pattern, down to each type, and has no
//! kernel for another. Dimensions are document, head, row and column.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::cudnnDataType_t::{
    self as Type, CUDNN_DATA_BFLOAT16 as BF16, CUDNN_DATA_BOOLEAN as BOOL, CUDNN_DATA_FLOAT as F32,
    CUDNN_DATA_INT32 as I32, CUDNN_DATA_INT64 as I64,
};
use cudarc::cudnn::sys::cudnnPointwiseMode_t::{self as Mode, *};
use cudarc::cudnn::sys::cudnnReduceTensorOp_t::{
    self as Reduction, CUDNN_REDUCE_TENSOR_ADD as SUM, CUDNN_REDUCE_TENSOR_MAX as MAX,
};
use shardwright_plan::op::{LongAttention, LongGradients};
use shardwright_plan::{DType, Tensor};

use super::descriptor::{Descriptor, Raw};
use crate::device::backend::DeviceError;

type Made<T = Node> = Result<T, DeviceError>;
type Sizes = [i64; 4];

/// What a launch gives for a tensor of the graph.
#[derive(Clone, Copy)]
pub enum Given {
    Memory(Tensor),
    Number(f32),
}

#[derive(Clone, Copy)]
struct Node {
    raw: Raw,
    dims: Sizes,
}

pub struct Graph {
    op: LongAttention,
    pub operations: Vec<Raw>,
    /// By their ids.
    pub given: Vec<(i64, Given)>,
    kept: Vec<Descriptor>,
    /// Of the documents, as the queries' and as the keys'.
    lengths: Vec<Node>,
}

fn dense([_, heads, rows, cols]: Sizes) -> Sizes {
    [heads * rows * cols, rows * cols, cols, 1]
}

fn turned([documents, heads, rows, cols]: Sizes) -> Sizes {
    [documents, heads, cols, rows]
}

impl Graph {
    pub fn of(op: &LongAttention) -> Made<Self> {
        let mut graph = Graph {
            op: op.clone(),
            operations: Vec::new(),
            given: Vec::new(),
            kept: Vec::new(),
            lengths: Vec::new(),
        };
        for _ in 0..2 {
            let lengths = graph.tensor(
                I32,
                [[op.lengths.cols as i64, 1, 1, 1], [1; 4]],
                Some(Given::Memory(op.lengths)),
                None,
            )?;
            graph.lengths.push(lengths);
        }
        match &op.gradients {
            None => graph.forward(op),
            Some(gradients) => graph.backward(op, gradients),
        }?;
        Ok(graph)
    }

    fn forward(&mut self, op: &LongAttention) -> Made<()> {
        let (k, scale) = (self.by_heads(op.k, op.shape.kv_heads, true)?, self.number(op.shape.scale)?);
        let q = self.by_heads(op.q, op.shape.heads, false)?;
        let scores = self.pairs(q, k)?;
        let scaled = self.apply(CUDNN_POINTWISE_MUL, &[scores, scale])?;
        let seen = self.masked(scaled)?;
        let most = self.of_rows(MAX, seen)?;
        let lowered = self.apply(CUDNN_POINTWISE_SUB, &[seen, most])?;
        let weights = self.apply(CUDNN_POINTWISE_EXP, &[lowered])?;
        let sum = self.of_rows(SUM, weights)?;
        let (log, stats) =
            (self.apply(CUDNN_POINTWISE_LOG, &[sum])?, self.by_heads(op.stats, op.shape.heads, false)?);
        self.pointwise(CUDNN_POINTWISE_ADD, F32, None, &[most, log], stats)?;
        let probabilities = self.inner(BF16, weights.dims)?;
        self.pointwise(CUDNN_POINTWISE_DIV, F32, None, &[weights, sum], probabilities)?;
        let (v, out) =
            (self.by_heads(op.v, op.shape.kv_heads, false)?, self.by_heads(op.out, op.shape.heads, false)?);
        self.over_tokens([probabilities, v, out], 0)
    }

    fn backward(&mut self, op: &LongAttention, own: &LongGradients) -> Made<()> {
        let mut of_queries = |tensor| self.by_heads(tensor, op.shape.heads, false);
        let (q, out, dy) = (of_queries(op.q)?, of_queries(op.out)?, of_queries(own.dy)?);
        let (stats, deltas) = (of_queries(op.stats)?, of_queries(own.deltas)?);
        let (dq, wide_dq) = (of_queries(own.dq)?, of_queries(own.wide_dq)?);
        let (k, v) =
            (self.by_heads(op.k, op.shape.kv_heads, true)?, self.by_heads(op.v, op.shape.kv_heads, true)?);
        let (scale, one) = (self.number(op.shape.scale)?, self.number(1.0)?);

        let terms = self.apply(CUDNN_POINTWISE_MUL, &[dy, out])?;
        let dots = self.of_rows(SUM, terms)?;
        self.pointwise(CUDNN_POINTWISE_MUL, F32, None, &[dots, one], deltas)?;
        let scores = self.pairs(q, k)?;
        let scaled = self.apply(CUDNN_POINTWISE_MUL, &[scores, scale])?;
        let lowered = self.apply(CUDNN_POINTWISE_SUB, &[scaled, stats])?;
        let seen = self.masked(lowered)?;
        let probabilities = self.apply(CUDNN_POINTWISE_EXP, &[seen])?;
        self.for_keys(probabilities, dy, [own.by_query_head[1], own.dv])?;

        let mut slopes = self.pairs(dy, v)?;
        for (mode, other) in [
            (CUDNN_POINTWISE_SUB, deltas),
            (CUDNN_POINTWISE_MUL, probabilities),
            (CUDNN_POINTWISE_MUL, scale),
        ] {
            slopes = self.apply(mode, &[slopes, other])?;
        }
        self.for_keys(slopes, q, [own.by_query_head[0], own.dk])?;
        let (layout, offsets) = (self.layout(op.k, op.shape.kv_heads), self.offsets(op.k)?);
        let keys = self.tensor(F32, layout, None, Some(offsets))?;
        self.reshape(k, keys)?;
        self.over_tokens([slopes, keys, wide_dq], 0)?;
        self.pointwise(CUDNN_POINTWISE_IDENTITY, F32, None, &[wide_dq], dq).map(drop)
    }

    /// Minus infinity past a document's end, and for later keys.
    fn masked(&mut self, scores: Node) -> Made {
        let indices = |graph: &mut Self, of: Node, math| -> Made<_> {
            let mut index = |axis| {
                let out = graph.inner(I32, of.dims)?;
                graph.pointwise(CUDNN_POINTWISE_GEN_INDEX, math, Some(axis), &[of], out)
            };
            Ok([index(2)?, index(3)?])
        };
        let test = |graph: &mut Self, mode, both: [Node; 2]| {
            let out = graph.inner(BOOL, scores.dims)?;
            graph.pointwise(mode, BOOL, None, &both, out)
        };
        let select = |graph: &mut Self, x, holds| {
            let otherwise = graph.number(f32::NEG_INFINITY)?;
            graph.apply(CUDNN_POINTWISE_BINARY_SELECT, &[x, otherwise, holds])
        };
        let ([row, col], [queries, keys]) = (indices(self, scores, I32)?, [self.lengths[0], self.lengths[1]]);
        let within = [
            test(self, CUDNN_POINTWISE_CMP_LT, [row, queries])?,
            test(self, CUDNN_POINTWISE_CMP_LT, [col, keys])?,
        ];
        let exists = test(self, CUDNN_POINTWISE_LOGICAL_AND, within)?;
        let existing = select(self, scores, exists)?;
        let places = indices(self, existing, F32)?;
        let is_earlier = test(self, CUDNN_POINTWISE_CMP_GE, places)?;
        select(self, existing, is_earlier)
    }

    /// `pairsᵀ x` for each query head, summed over those of a key head.
    fn for_keys(&mut self, pairs: Node, x: Node, [terms, sums]: [Tensor; 2]) -> Made<()> {
        let by_key = self.tensor(BF16, [pairs.dims, turned(dense(pairs.dims))], None, None)?;
        self.reshape(pairs, by_key)?;
        // The library multiplies these offsets by the size of a group.
        let (layout, offsets) = (self.layout(terms, self.op.shape.heads), self.offsets(sums)?);
        let each = self.tensor(BF16, layout, Some(Given::Memory(terms)), Some(offsets))?;
        self.over_tokens([by_key, x, each], 1)?;
        if terms != sums {
            let sums = self.by_heads(sums, self.op.shape.kv_heads, false)?;
            self.reduce(SUM, each, sums)?;
        }
        Ok(())
    }

    /// A product for each query and key.
    fn pairs(&mut self, a: Node, b: Node) -> Made {
        let out = self.inner(F32, [a.dims[0], a.dims[1], a.dims[2], b.dims[3]])?;
        self.product([a, b, out], 0, CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC).map(|()| out)
    }

    /// A product that sums over tokens. Its rows have the lengths of `side`.
    fn over_tokens(&mut self, all: [Node; 3], side: usize) -> Made<()> {
        self.product(all, side, CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC)
    }

    fn product(&mut self, [a, b, out]: [Node; 3], side: usize, other: Name) -> Made<()> {
        let how = self.keep(
            Descriptor::new(CUDNN_BACKEND_MATMUL_DESCRIPTOR)?.with(CUDNN_ATTR_MATMUL_COMP_TYPE, &[F32])?,
        )?;
        self.operation(
            CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR,
            [
                (CUDNN_ATTR_OPERATION_MATMUL_DESC, how),
                (CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.raw),
                (CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.raw),
                (CUDNN_ATTR_OPERATION_MATMUL_CDESC, out.raw),
                (CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, self.lengths[side].raw),
                (other, self.lengths[1 - side].raw),
            ],
        )
    }

    fn of_rows(&mut self, how: Reduction, x: Node) -> Made {
        let out = self.inner(F32, [x.dims[0], x.dims[1], x.dims[2], 1])?;
        self.reduce(how, x, out).map(|()| out)
    }

    fn reduce(&mut self, how: Reduction, x: Node, out: Node) -> Made<()> {
        let how = Descriptor::new(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)?
            .with(CUDNN_ATTR_REDUCTION_OPERATOR, &[how])?;
        let how = self.keep(how.with(CUDNN_ATTR_REDUCTION_COMP_TYPE, &[F32])?)?;
        self.operation(
            CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR,
            [
                (CUDNN_ATTR_OPERATION_REDUCTION_DESC, how),
                (CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.raw),
                (CUDNN_ATTR_OPERATION_REDUCTION_YDESC, out.raw),
            ],
        )
    }

    fn reshape(&mut self, x: Node, out: Node) -> Made<()> {
        let both =
            [(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.raw), (CUDNN_ATTR_OPERATION_RESHAPE_YDESC, out.raw)];
        self.operation(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, both)
    }

    fn apply(&mut self, mode: Mode, inputs: &[Node]) -> Made {
        let out = self.inner(F32, inputs[0].dims)?;
        self.pointwise(mode, F32, None, inputs, out)
    }

    fn pointwise(&mut self, mode: Mode, math: Type, axis: Option<i64>, inputs: &[Node], out: Node) -> Made {
        let how =
            Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?.with(CUDNN_ATTR_POINTWISE_MODE, &[mode])?;
        let how = axis.iter().try_fold(how, |how, &axis| how.with(CUDNN_ATTR_POINTWISE_AXIS, &[axis]))?;
        let how = self.keep(how.with(CUDNN_ATTR_POINTWISE_MATH_PREC, &[math])?)?;
        let names = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        let own = [
            (CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, how),
            (CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out.raw),
        ];
        let all = own.into_iter().chain(names.into_iter().zip(inputs.iter().map(|input| input.raw)));
        self.operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, all).map(|()| out)
    }

    fn operation(&mut self, kind: Kind, parts: impl IntoIterator<Item = (Name, Raw)>) -> Made<()> {
        let whole = parts
            .into_iter()
            .try_fold(Descriptor::new(kind)?, |whole, (name, part)| whole.with(name, &[part]))?;
        let raw = self.keep(whole)?;
        self.operations.push(raw);
        Ok(())
    }

    /// The dimensions and the strides of a matrix that has a row for each token.
    fn layout(&self, of: Tensor, heads: u64) -> [Sizes; 2] {
        let (documents, most, width) = (self.op.lengths.cols, self.op.most, of.cols / heads);
        [[documents, heads, most, width], [most * of.stride, width, of.stride, 1]]
            .map(|all| all.map(|one| one as i64))
    }

    fn offsets(&mut self, of: Tensor) -> Made {
        let row = self.op.strides().into_iter().take_while(|&stride| stride != of.stride).count();
        let own = Given::Memory(self.op.offsets.row_range(row as u64, 1));
        self.tensor(I64, [[self.op.lengths.cols as i64 + 1, 1, 1, 1], [1; 4]], Some(own), None)
    }

    fn by_heads(&mut self, of: Tensor, heads: u64, is_turned: bool) -> Made {
        let (layout, offsets) = (self.layout(of, heads), self.offsets(of)?);
        let dtype = if of.dtype == DType::F32 { F32 } else { BF16 };
        self.tensor(
            dtype,
            if is_turned { layout.map(turned) } else { layout },
            Some(Given::Memory(of)),
            Some(offsets),
        )
    }

    fn number(&mut self, value: f32) -> Made {
        self.tensor(F32, [[1; 4]; 2], Some(Given::Number(value)), None)
    }

    /// One that never reaches memory.
    fn inner(&mut self, dtype: Type, dims: Sizes) -> Made {
        self.tensor(dtype, [dims, dense(dims)], None, None)
    }

    fn tensor(
        &mut self,
        dtype: Type,
        [dims, strides]: [Sizes; 2],
        given: Option<Given>,
        offsets: Option<Node>,
    ) -> Made {
        let id = self.kept.len() as i64 + 1;
        self.given.extend(given.map(|given| (id, given)));
        let tensor = Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .with(CUDNN_ATTR_TENSOR_UNIQUE_ID, &[id])?
            .with(CUDNN_ATTR_TENSOR_DATA_TYPE, &[dtype])?
            .with(CUDNN_ATTR_TENSOR_DIMENSIONS, &dims)?
            .with(CUDNN_ATTR_TENSOR_STRIDES, &strides)?
            .with(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[16])?
            .with(CUDNN_ATTR_TENSOR_IS_VIRTUAL, &[given.is_none()])?
            .with(CUDNN_ATTR_TENSOR_IS_BY_VALUE, &[matches!(given, Some(Given::Number(_)))])?;
        let tensor = offsets
            .iter()
            .try_fold(tensor, |tensor, own| tensor.with(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC, &[own.raw]))?;
        Ok(Node { raw: self.keep(tensor)?, dims })
    }

    fn keep(&mut self, descriptor: Descriptor) -> Made<Raw> {
        let raw = descriptor.0;
        self.kept.push(descriptor.finalised()?);
        Ok(raw)
    }
}
