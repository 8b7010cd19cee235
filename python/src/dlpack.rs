//! Tensors in DLPack's capsules. They are borrowed and never consumed, so each capsule still frees its own.

use dlpk::sys::{DLManagedTensorVersioned, DLPACK_FLAG_BITMASK_IS_COPIED, DLPACK_FLAG_BITMASK_READ_ONLY};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyCapsule};
use shardwright::runtime::DlTensor;

use crate::errors::{InputError, raise};
use crate::examples::bytes;

pub type Capsule<'py> = Bound<'py, PyCapsule>;

/// Read-only, or a copy, in which a result would be lost.
const UNWRITABLE: u64 = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;

pub fn borrow<'a>(capsule: &'a Capsule, for_result: bool) -> PyResult<DlTensor<'a>> {
    let (tensor, writable) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
        Ok(pointer) => {
            let managed = pointer.cast::<DLManagedTensorVersioned>().as_ptr();
            // SAFETY: a capsule of this name starts with its version.
            let major = unsafe { (*managed).version.major };
            if major != 1 {
                return Err(InputError::new_err(format!(
                    "the tensor is of DLPack {major}, and needs to be of 1"
                )));
            }
            // SAFETY: this is the layout of version 1.
            unsafe { ((&raw mut (*managed).dl_tensor).cast(), (*managed).flags & UNWRITABLE == 0) }
        }
        Err(_) => (capsule.pointer_checked(Some(c"dltensor"))?.as_ptr(), true),
    };
    // SAFETY: the capsule keeps the memory. As with any array, other threads are the caller's to keep off it.
    unsafe { DlTensor::from_dlpack(tensor, writable && for_result) }.map_err(raise)
}

/// A tensor's values as FP64 on the host, its shape, and whether its type is a floating one.
#[pyfunction]
pub fn read<'py>(capsule: &Capsule<'py>) -> PyResult<(Bound<'py, PyByteArray>, Vec<usize>, bool)> {
    let (py, tensor) = (capsule.py(), borrow(capsule, false)?);
    let values = py.detach(|| tensor.to_vec()).map_err(raise)?;
    Ok((bytes(py, &values), tensor.shape().into(), tensor.is_floating()))
}
