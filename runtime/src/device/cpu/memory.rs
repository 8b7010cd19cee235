//! The arena, and views of it. Views copy in and out and hand out no references, so an op may run in place. Every
//! access is checked against its view, and every view against the arena.

use std::marker::PhantomData;
use std::ops::Range;

use memmap2::MmapMut;
use rayon::prelude::*;
use shardwright_plan::{BaseId, DType, Op, Tensor};

use super::Checked;
use super::fp8::{narrow_fp8, widen_fp8};
use super::math::{narrow, widen};
use crate::base::host_memory::{Limit, Room};
use crate::device::backend::{DeviceError, ExternalBuffer, external_address};

/// The bytes of a cache line.
pub const LINE: usize = 64;

pub struct Arena {
    map: MmapMut,
    /// Good for as long as they are here, as `Backend::set_external` demands.
    pub(super) external: Vec<ExternalBuffer>,
}

impl Arena {
    pub fn allocate(bytes: u64) -> Result<Self, DeviceError> {
        let size = usize::try_from(bytes).ok().filter(|_| !Room::is_beyond_cgroup(bytes));
        let map = size.and_then(|bytes| MmapMut::map_anon(bytes).ok()).ok_or_else(|| {
            let room = Room::now().unwrap_or(Room { bytes: 0, limit: Limit::Hardware });
            DeviceError::OutOfMemory {
                device: "host".into(),
                needed: bytes,
                available: room.bytes,
                limit: room.limit,
            }
        })?;
        // Only advice: a kernel without huge pages refuses it, and gives the same results.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Arena { map, external: Vec::new() })
    }

    /// Gives the pages of all but these ranges back to the system, which makes them zeros.
    pub fn keep_only(&mut self, kept: &[Range<u64>]) -> Result<(), DeviceError> {
        let mut fresh = Self::allocate(self.map.len() as u64)?;
        for &Range { start, end } in kept {
            fresh.range(start, end - start)?.copy_from_slice(self.range(start, end - start)?);
        }
        *self = fresh;
        Ok(())
    }

    /// Finds the address of a range, if it lies in an external buffer or in the arena.
    fn locator(&mut self) -> impl Fn(u64, u64) -> Option<*mut u8> {
        let (start, size, external) = (self.map.as_mut_ptr(), self.map.len() as u64, &self.external);
        move |offset, bytes| match external_address(external, offset, bytes) {
            Some(address) => Some(std::ptr::with_exposed_provenance_mut(address as usize)),
            None => (offset.checked_add(bytes)? <= size).then(|| start.wrapping_add(offset as usize)),
        }
    }

    fn locate(&mut self, offset: u64, bytes: u64) -> Result<*mut u8, DeviceError> {
        let size = self.map.len();
        self.locator()(offset, bytes).ok_or_else(|| {
            DeviceError::Failed(format!("{bytes} bytes at {offset} lie outside an arena of {size}"))
        })
    }

    pub fn range(&mut self, offset: u64, bytes: u64) -> Result<&mut [u8], DeviceError> {
        // SAFETY: the range lies in the map, which is borrowed whole, or in an external buffer that may be written.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.locate(offset, bytes)?, bytes as usize) })
    }

    pub fn copy(&mut self, from: u64, to: u64, bytes: u64) -> Result<(), DeviceError> {
        // SAFETY: as in `range`; the source is only read.
        unsafe { self.locate(from, bytes)?.copy_to(self.locate(to, bytes)?, bytes as usize) };
        Ok(())
    }

    /// The op over views, given each base's offset.
    pub fn bind(&mut self, op: &Op, base: impl Fn(BaseId) -> u64) -> Checked<Op<View<'_>>> {
        let mut operands = op.operands().into_iter();
        match operands.find(|(_, _, tensor)| start_of(tensor, base(tensor.base), &self.locator()).is_none()) {
            Some((name, ..)) => Err(format!("`{name}` is misaligned or lies outside the arena")),
            None => {
                let view = self.viewer(base);
                Ok(op.map(|_, _, tensor| view(tensor)))
            }
        }
    }

    /// Makes views of tensors that are known to lie in the arena.
    pub fn viewer<'a>(&'a mut self, base: impl Fn(BaseId) -> u64) -> impl Fn(&Tensor) -> View<'a> {
        let locate = self.locator();
        move |tensor| {
            let start = start_of(tensor, base(tensor.base), &locate).expect("the tensor lies in the arena");
            let [rows, cols, stride] = [tensor.rows, tensor.cols, tensor.stride].map(|size| size as usize);
            View { start, dtype: tensor.dtype, rows, cols, stride, owner: PhantomData }
        }
    }
}

fn start_of(tensor: &Tensor, base: u64, locate: &impl Fn(u64, u64) -> Option<*mut u8>) -> Option<*mut u8> {
    let offset = base.saturating_add(tensor.offset);
    locate(offset, tensor.extent_bytes()).filter(|_| offset.is_multiple_of(tensor.dtype.bytes()))
}

/// A row-major matrix in the arena or in a tile. No task may write an element that another task of its op touches.
#[derive(Clone, Copy)]
pub struct View<'a> {
    start: *mut u8,
    dtype: DType,
    rows: usize,
    cols: usize,
    stride: usize,
    owner: PhantomData<&'a mut [u8]>,
}

// SAFETY: the memory is borrowed exclusively for `'a`. The plan's verifier keeps an op's outputs apart from its other
// operands, and each kernel gives its tasks disjoint parts of them.
unsafe impl Send for View<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    pub fn of(values: &'a mut [f32], rows: usize, cols: usize) -> Self {
        assert!(values.len() == rows * cols);
        View {
            start: values.as_mut_ptr().cast(),
            dtype: DType::F32,
            rows,
            cols,
            stride: cols,
            owner: PhantomData,
        }
    }

    pub fn dtype(self) -> DType {
        self.dtype
    }

    pub fn rows(self) -> usize {
        self.rows
    }

    pub fn cols(self) -> usize {
        self.cols
    }

    /// The first element and the stride, of an F32 view.
    pub fn raw(self) -> (*mut f32, usize) {
        assert!(self.dtype == DType::F32);
        (self.start.cast(), self.stride)
    }

    #[inline(always)]
    fn address(self, row: usize, col: usize) -> *mut u8 {
        self.start.wrapping_add((row * self.stride + col) * self.dtype.bytes() as usize)
    }

    /// The address of `len` elements of one row.
    #[inline(always)]
    fn run(self, row: usize, col: usize, len: usize) -> *mut u8 {
        assert!(row < self.rows && col <= self.cols && len <= self.cols - col);
        self.address(row, col)
    }

    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        View { start: self.address(rows.start, cols.start), rows: rows.len(), cols: cols.len(), ..self }
    }

    pub fn row_range(self, rows: Range<usize>) -> Self {
        self.block(rows, 0..self.cols)
    }

    pub fn columns(self, cols: Range<usize>) -> Self {
        self.block(0..self.rows, cols)
    }

    pub fn halves(self) -> [Self; 2] {
        [self.columns(0..self.cols / 2), self.columns(self.cols / 2..self.cols)]
    }

    /// With `rows` rows: as it is, or its one row repeated.
    pub fn broadcast(self, rows: usize) -> Self {
        if self.rows == 1 { View { rows, stride: 0, ..self } } else { self }
    }

    /// A dense matrix `offset` bytes into this dense view.
    pub fn carve(self, offset: u64, dtype: DType, rows: usize, cols: usize) -> Self {
        let bytes = |rows, cols, dtype: DType| (rows * cols) as u64 * dtype.bytes();
        assert!(self.rows == 1 || self.stride == self.cols);
        assert!(offset + bytes(rows, cols, dtype) <= bytes(self.rows, self.cols, self.dtype));
        let start = self.start.wrapping_add(offset as usize);
        assert!(start.addr().is_multiple_of(dtype.bytes() as usize));
        View { start, dtype, rows, cols, stride: cols, ..self }
    }

    /// As `Tensor::by_heads`.
    pub fn by_heads(self, heads: Option<u64>) -> Self {
        heads.map_or(self, |heads| {
            self.carve(0, self.dtype, self.rows * heads as usize, self.cols / heads as usize)
        })
    }

    /// A dense view as one row.
    pub fn flat(self) -> Self {
        self.carve(0, self.dtype, 1, self.rows * self.cols)
    }

    pub fn is(self, other: View) -> bool {
        let shape = |view: View| (view.start, view.dtype, view.rows, view.cols, view.stride);
        shape(self) == shape(other)
    }

    #[inline(always)]
    pub fn load(self, row: usize, col: usize, values: &mut [f32]) {
        let (from, len) = (self.run(row, col, values.len()), values.len());
        // SAFETY: `run` checked the range, which is aligned, and which no other task writes.
        unsafe {
            match self.dtype {
                DType::F32 | DType::I32 => {
                    values.copy_from_slice(std::slice::from_raw_parts(from.cast(), len))
                }
                DType::E4m3 | DType::E5m2 => {
                    widen_fp8(self.dtype, std::slice::from_raw_parts(from, len), values)
                }
                DType::Bf16 => widen(std::slice::from_raw_parts(from.cast(), len), values),
            }
        }
    }

    /// Rounds to nearest even.
    #[inline(always)]
    pub fn store(self, row: usize, col: usize, values: &[f32]) {
        let (to, len) = (self.run(row, col, values.len()), values.len());
        // SAFETY: `run` checked the range, which is aligned, and which no other task touches.
        unsafe {
            match self.dtype {
                DType::F32 | DType::I32 => {
                    std::slice::from_raw_parts_mut(to.cast(), len).copy_from_slice(values)
                }
                DType::E4m3 | DType::E5m2 => {
                    narrow_fp8(self.dtype, values, std::slice::from_raw_parts_mut(to, len))
                }
                DType::Bf16 => narrow(values, std::slice::from_raw_parts_mut(to.cast(), len)),
            }
        }
    }

    /// Asks for elements to be brought into the cache. They need not lie in the view.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub fn prefetch(self, row: usize, col: usize, len: usize) {
        #[cfg(target_arch = "x86_64")]
        for offset in (0..len * self.dtype.bytes() as usize).step_by(LINE) {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            // SAFETY: a hint that never faults, and that every x86-64 CPU has.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(self.address(row, col).wrapping_add(offset).cast()) }
        }
    }

    pub fn get(self, row: usize, col: usize) -> f32 {
        let mut value = [0.0];
        self.load(row, col, &mut value);
        value[0]
    }

    /// An entry of an I32 column. A negative one comes out above `i32::MAX`.
    pub fn index(self, row: usize) -> usize {
        self.get(row, 0).to_bits() as usize
    }

    /// A row of I32 entries.
    pub fn words(self, row: usize) -> impl Iterator<Item = u32> {
        (0..self.cols()).map(move |col| self.get(row, col).to_bits())
    }

    pub fn check_indices(self, name: &str, limit: usize) -> Checked {
        match (0..self.rows).find(|&row| self.index(row) >= limit) {
            Some(row) => Err(format!("`{name}[{row}]` is {}, outside 0..{limit}", self.index(row) as i32)),
            None => Ok(()),
        }
    }

    pub fn zero(self) {
        const TASK: usize = 1 << 16;
        let view = if self.stride == self.cols { self.flat() } else { self };
        let per_row = view.cols.div_ceil(TASK);
        (0..view.rows * per_row).into_par_iter().for_each(|task| {
            let cols = piece(task % per_row, TASK, view.cols);
            let to = view.run(task / per_row, cols.start, cols.len());
            // SAFETY: `run` checked the range, which is this task's alone.
            unsafe { to.write_bytes(0, cols.len() * view.dtype.bytes() as usize) }
        });
    }
}

/// Piece `index` of `0..total`, cut every `size`. Empty past the end.
pub fn piece(index: usize, size: usize, total: usize) -> Range<usize> {
    (index * size).min(total)..((index + 1) * size).min(total)
}

pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..(start + size).min(range.end))
}
