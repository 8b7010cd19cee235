//! cuDNN's descriptors: objects that take typed attributes, and are then finalised.

use std::ffi::{CStr, c_void};

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as Type, *};
use cudarc::cudnn::sys::{self, cudnnBackendAttributeName_t as Name, cudnnBackendDescriptorType_t as Kind};

use crate::device::backend::DeviceError;

pub fn check(status: sys::cudnnStatus_t) -> Result<(), DeviceError> {
    status.result().map_err(|_| {
        let mut text = [0u8; 512];
        // SAFETY: it writes at most so many bytes, of which the last is a zero.
        unsafe { sys::cudnnGetLastErrorString(text.as_mut_ptr().cast(), text.len()) };
        let why = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        DeviceError::Failed(format!("cuDNN failed with status {}: {why}", status as u32))
    })
}

/// An element of an attribute, as it lies in C.
pub trait Element {
    const TYPE: Type;
}

macro_rules! elements {
    ($($own:ty => $name:ident),*) => { $(impl Element for $own { const TYPE: Type = $name; })* };
}
elements!(
    i64 => CUDNN_TYPE_INT64, bool => CUDNN_TYPE_BOOLEAN, Address => CUDNN_TYPE_VOID_PTR, Raw => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    sys::cudnnHandle_t => CUDNN_TYPE_HANDLE, sys::cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    sys::cudnnPointwiseMode_t => CUDNN_TYPE_POINTWISE_MODE, sys::cudnnReduceTensorOp_t => CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
    sys::cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE
);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Address(pub u64);

/// A descriptor that something else keeps alive.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Raw(pub *mut c_void);

pub struct Descriptor(pub Raw);

impl Descriptor {
    pub fn new(kind: Kind) -> Result<Self, DeviceError> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: the call only writes `raw`.
        check(unsafe { sys::cudnnBackendCreateDescriptor(kind, &mut raw) })?;
        Ok(Descriptor(Raw(raw.cast())))
    }

    pub fn with<T: Element>(self, name: Name, values: &[T]) -> Result<Self, DeviceError> {
        // SAFETY: the library copies so many elements, and refuses a type that is not the attribute's.
        check(unsafe {
            sys::cudnnBackendSetAttribute(
                self.0.0.cast(),
                name,
                T::TYPE,
                values.len() as i64,
                values.as_ptr().cast(),
            )
        })?;
        Ok(self)
    }

    pub fn finalised(self) -> Result<Self, DeviceError> {
        // SAFETY: the descriptor is ours, and those that it names are alive.
        check(unsafe { sys::cudnnBackendFinalize(self.0.0.cast()) })?;
        Ok(self)
    }

    /// Returns how many of `values` it filled.
    pub fn get<T: Element>(&self, name: Name, values: &mut [T]) -> Result<usize, DeviceError> {
        let (room, mut count) = (values.len(), 0);
        // SAFETY: as in `with`.
        check(unsafe {
            sys::cudnnBackendGetAttribute(
                self.0.0.cast(),
                name,
                T::TYPE,
                room as i64,
                &mut count,
                values.as_mut_ptr().cast(),
            )
        })?;
        Ok(room.min(count as usize))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { sys::cudnnBackendDestroyDescriptor(self.0.0.cast()) };
    }
}
