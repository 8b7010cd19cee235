//! A borrowed tensor of another library, on the host or on a GPU, as DLPack describes one.

use std::ffi::c_void;
use std::marker::PhantomData;

use dlpk::sys::DLDataTypeCode::{self, kDLBfloat, kDLBool, kDLFloat, kDLInt, kDLUInt};
use dlpk::sys::DLDeviceType::{kDLCPU, kDLCUDA, kDLCUDAHost, kDLCUDAManaged};
use dlpk::sys::DLTensor;
use half::{bf16, f16};
use shardwright_plan::DType;

use crate::device::cuda;
use crate::{Error, Result};

/// A view of memory that stays its owner's.
#[derive(Debug)]
pub struct DlTensor<'a> {
    pub(crate) address: u64,
    /// The number of the GPU that has it.
    pub(crate) gpu: Option<u32>,
    pub(crate) writable: bool,
    /// The type, and its bits.
    kind: (DLDataTypeCode, u8),
    shape: Vec<usize>,
    /// In elements.
    strides: Vec<i64>,
    owner: PhantomData<&'a mut [u8]>,
}

impl<'a> DlTensor<'a> {
    /// A row-major matrix on the host.
    pub fn new(values: &'a [f32], cols: usize) -> Result<Self> {
        Self::matrix(values, cols, false)
    }

    /// As [`Self::new`], for a result.
    pub fn new_mut(values: &'a mut [f32], cols: usize) -> Result<Self> {
        Self::matrix(std::ptr::from_mut(values), cols, true)
    }

    fn matrix(values: *const [f32], cols: usize, writable: bool) -> Result<Self> {
        let rows = values.len().checked_div(cols).filter(|rows| rows * cols == values.len());
        let rows =
            rows.ok_or_else(|| Error::Request(format!("{} values make no rows of {cols}", values.len())))?;
        let (address, shape) = (values.expose_provenance() as u64, vec![rows, cols]);
        Ok(Self {
            address,
            gpu: None,
            writable,
            kind: (kDLFloat, 32),
            strides: row_major(&shape),
            shape,
            owner: PhantomData,
        })
    }

    /// From a pointer to a `DLTensor` on the CPU or on CUDA. Each use first waits for CUDA's default stream.
    ///
    /// # Safety
    /// It must describe memory that lasts for `'a`, and that nothing else writes meanwhile; nor reads, if it is `writable`.
    pub unsafe fn from_dlpack(tensor: *const c_void, writable: bool) -> Result<Self> {
        let tensor = tensor.cast::<DLTensor>();
        // SAFETY: the caller's promise. The enums are read as numbers first, since a newer library may know more values.
        let (device, code, bits, lanes) = unsafe {
            let (device, code) = (&raw const (*tensor).device.device_type, &raw const (*tensor).dtype.code);
            (
                device.cast::<u32>().read(),
                code.cast::<u8>().read(),
                (*tensor).dtype.bits,
                (*tensor).dtype.lanes,
            )
        };
        let refuse = |cause: String| Error::Request(format!("the tensor {cause}"));
        if ![kDLCPU, kDLCUDAHost, kDLCUDA, kDLCUDAManaged].iter().any(|&known| known as u32 == device) {
            return Err(refuse(format!("is on DLPack's device {device}; move it to the CPU or to CUDA")));
        }
        let mut kinds =
            [kDLInt, kDLUInt, kDLBool, kDLFloat, kDLBfloat].map(|known| (known, bits)).into_iter();
        let Some(kind) = kinds.find(|&kind| kind.0 as u8 == code && lanes == 1 && reader(kind).is_some())
        else {
            return Err(refuse(format!(
                "has DLPack's type {code} of {bits} bits; give it an integer or a floating type of 16 bits or more"
            )));
        };
        // SAFETY: both enums hold known values.
        let raw = unsafe { &*tensor };
        let gpu =
            matches!(raw.device.device_type, kDLCUDA | kDLCUDAManaged).then_some(raw.device.device_id as u32);
        let list = |start: *mut i64| {
            // SAFETY: either list has `ndim` entries, if it is there.
            (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, raw.ndim.max(0) as usize) })
        };
        let shape: Vec<_> =
            list(raw.shape).unwrap_or_default().iter().map(|&size| size.max(0) as usize).collect();
        let strides = list(raw.strides).map_or_else(|| row_major(&shape), Vec::from);
        let address = raw.data.expose_provenance() as u64 + raw.byte_offset;
        Ok(Self { address, gpu, writable, kind, shape, strides, owner: PhantomData })
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn is_floating(&self) -> bool {
        matches!(self.kind.0, kDLFloat | kDLBfloat)
    }

    /// Its values on the host, row-major. Integers are exact up to 2^53.
    pub fn to_vec(&self) -> Result<Vec<f64>> {
        let (size, read) = (i64::from(self.kind.1 / 8), reader(self.kind).expect("no other type is let in"));
        let mut values = Vec::new();
        let count = self.shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        match count.filter(|&count| values.try_reserve_exact(count).is_ok()) {
            None => {
                return Err(Error::Request(format!(
                    "a tensor of shape {:?} is too large for the host",
                    self.shape
                )));
            }
            Some(0) => return Ok(values),
            Some(_) => {}
        }
        let reaches =
            || self.shape.iter().zip(&self.strides).map(|(&count, stride)| (count as i64 - 1) * stride);
        let (below, above) =
            (reaches().map(|by| by.min(0)).sum::<i64>(), reaches().map(|by| by.max(0)).sum::<i64>());
        let (start, bytes) =
            (self.address.wrapping_add_signed(below * size), ((above - below + 1) * size) as usize);
        let mut copy = Vec::new();
        // SAFETY: the bytes run from the tensor's lowest element to its highest.
        let all = unsafe {
            match self.gpu {
                None => {
                    std::slice::from_raw_parts(std::ptr::with_exposed_provenance::<u8>(start as usize), bytes)
                }
                Some(gpu) => {
                    copy.resize(bytes, 0);
                    cuda::download(gpu, start, &mut copy)?;
                    &copy
                }
            }
        };
        visit(&self.shape, &self.strides, -below, &mut |at| {
            values.push(read(&all[(at * size) as usize..][..size as usize]))
        });
        Ok(values)
    }

    /// None for a type that no op takes.
    pub(crate) fn dtype(&self) -> Option<DType> {
        match self.kind {
            (kDLFloat, 32) => Some(DType::F32),
            (kDLBfloat, 16) => Some(DType::Bf16),
            _ => None,
        }
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).zip(row_major(&self.shape));
        self.shape.contains(&0) || axes.all(|((&size, &stride), usual)| size == 1 || stride == usual)
    }
}

fn row_major(shape: &[usize]) -> Vec<i64> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().product::<usize>() as i64).collect()
}

/// Gives `element` each one's distance from the lowest.
fn visit(shape: &[usize], strides: &[i64], first: i64, element: &mut impl FnMut(i64)) {
    match shape {
        [] => element(first),
        [count, rest @ ..] => {
            (0..*count as i64).for_each(|at| visit(rest, &strides[1..], first + at * strides[0], element))
        }
    }
}

fn reader(kind: (DLDataTypeCode, u8)) -> Option<fn(&[u8]) -> f64> {
    use bytemuck::pod_read_unaligned as read;
    Some(match kind {
        (kDLInt, 8) => |bytes| read::<i8>(bytes).into(),
        (kDLInt, 16) => |bytes| read::<i16>(bytes).into(),
        (kDLInt, 32) => |bytes| read::<i32>(bytes).into(),
        (kDLInt, 64) => |bytes| read::<i64>(bytes) as f64,
        (kDLUInt | kDLBool, 8) => |bytes| read::<u8>(bytes).into(),
        (kDLUInt, 16) => |bytes| read::<u16>(bytes).into(),
        (kDLUInt, 32) => |bytes| read::<u32>(bytes).into(),
        (kDLUInt, 64) => |bytes| read::<u64>(bytes) as f64,
        (kDLFloat, 16) => |bytes| read::<f16>(bytes).into(),
        (kDLBfloat, 16) => |bytes| read::<bf16>(bytes).into(),
        (kDLFloat, 32) => |bytes| read::<f32>(bytes).into(),
        (kDLFloat, 64) => read::<f64>,
        _ => return None,
    })
}
