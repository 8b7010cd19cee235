//! Operands. Each is a row-major matrix at an offset from one of its routine's bases.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Every buffer, and every base, starts at a multiple of this many bytes. Views into a buffer need not.
pub const ALIGNMENT: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DType {
    F32,
    Bf16,
    I32,
    /// FP8, without infinities.
    E4m3,
    E5m2,
}

impl DType {
    #[inline]
    pub fn bytes(self) -> u64 {
        match self {
            DType::F32 | DType::I32 => 4,
            DType::Bf16 => 2,
            DType::E4m3 | DType::E5m2 => 1,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            DType::F32 => "f32",
            DType::Bf16 => "bf16",
            DType::I32 => "i32",
            DType::E4m3 => "e4m3",
            DType::E5m2 => "e5m2",
        })
    }
}

/// An index into `Routine::bases`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BaseId(pub u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tensor {
    pub base: BaseId,
    /// Bytes from the base to the first element.
    pub offset: u64,
    pub dtype: DType,
    pub rows: u64,
    pub cols: u64,
    /// Elements from one row to the next; at least `cols`.
    pub stride: u64,
}

impl Tensor {
    pub fn dense(base: BaseId, offset: u64, dtype: DType, rows: u64, cols: u64) -> Self {
        Tensor { base, offset, dtype, rows, cols, stride: cols }
    }

    pub fn elements(&self) -> u64 {
        self.rows * self.cols
    }

    pub fn is_dense(&self) -> bool {
        self.rows <= 1 || self.stride == self.cols
    }

    /// Bytes from the first element to just past the last. Saturates, so that a corrupt size fails a bounds check.
    pub fn extent_bytes(&self) -> u64 {
        match self.rows {
            0 => 0,
            rows => (rows - 1)
                .saturating_mul(self.stride)
                .saturating_add(self.cols)
                .saturating_mul(self.dtype.bytes()),
        }
    }

    pub fn columns(&self, start: u64, cols: u64) -> Self {
        Tensor { offset: self.offset + start * self.dtype.bytes(), cols, ..*self }
    }

    /// A dense matrix with a row for each head of each of its rows.
    pub fn by_heads(&self, heads: Option<u64>) -> Self {
        heads.map_or(*self, |heads| {
            Self::dense(
                self.base,
                self.offset,
                self.dtype,
                self.rows.saturating_mul(heads),
                self.cols / heads,
            )
        })
    }

    /// Range `at` of `count` equal ranges of its rows.
    pub fn chunk(&self, at: u32, count: u32) -> Self {
        let rows = self.rows / u64::from(count);
        self.row_range(u64::from(at) * rows, rows)
    }

    pub fn row_range(&self, start: u64, rows: u64) -> Self {
        Tensor { offset: self.offset + start * self.stride * self.dtype.bytes(), rows, ..*self }
    }
}
