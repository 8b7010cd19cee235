//! NCCL's calls. The types are cudarc's. The functions are looked up here,
//! since cudarc's loader never tries `libnccl.so.2`, which is the only name in NVIDIA's wheel.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use cudarc::nccl::sys::{cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use crate::device::backend::DeviceError;

/// `ncclResult_t`, as a number: a later library may have values that an enum lacks.
pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const IN_PROGRESS: Status = 7;

type Reduction = unsafe extern "C" fn(
    *const c_void,
    *mut c_void,
    usize,
    ncclDataType_t,
    ncclRedOp_t,
    ncclComm_t,
    cudaStream_t,
) -> Status;
type PointToPoint =
    unsafe extern "C" fn(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> Status;

/// `ncclConfig_t` as NCCL 2.17 has it. Later ones go by its size and version, and give their further fields defaults.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    pub blocking: c_int,
    cluster_size: c_int,
    least_blocks: c_int,
    pub most_blocks: c_int,
    network: *const c_char,
}

impl Config {
    /// Only a communicator that never blocks can be aborted safely, or at all while it is being made.
    pub fn non_blocking(most_blocks: Option<u32>) -> Self {
        const UNSET: c_int = c_int::MIN;
        Config {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21_700,
            blocking: 0,
            // Our GEMMs take multiprocessors in pairs, and so leave pairs.
            cluster_size: most_blocks.map_or(UNSET, |_| 2),
            least_blocks: UNSET,
            most_blocks: most_blocks.map_or(UNSET, |blocks| blocks as c_int),
            network: null(),
        }
    }
}

/// The signatures are those of `nccl.h`.
pub struct Api {
    pub version: unsafe extern "C" fn(*mut c_int) -> Status,
    pub error_string: unsafe extern "C" fn(Status) -> *const c_char,
    pub last_error: unsafe extern "C" fn(ncclComm_t) -> *const c_char,
    pub unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    pub init_rank: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *const Config) -> Status,
    pub state: unsafe extern "C" fn(ncclComm_t, *mut Status) -> Status,
    pub abort: unsafe extern "C" fn(ncclComm_t) -> Status,
    pub all_reduce: Reduction,
    pub reduce_scatter: Reduction,
    pub all_gather: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        ncclDataType_t,
        ncclComm_t,
        cudaStream_t,
    ) -> Status,
    pub send: PointToPoint,
    pub receive: PointToPoint,
    pub group_start: unsafe extern "C" fn() -> Status,
    pub group_end: unsafe extern "C" fn() -> Status,
}

impl Api {
    /// Keeps the library loaded for good.
    pub fn of(library: libloading::Library) -> Result<Self, libloading::Error> {
        // SAFETY: each field's type is its function's, and the library is never unloaded.
        let api = unsafe {
            Api {
                version: *library.get("ncclGetVersion")?,
                error_string: *library.get("ncclGetErrorString")?,
                last_error: *library.get("ncclGetLastError")?,
                unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRankConfig")?,
                state: *library.get("ncclCommGetAsyncError")?,
                abort: *library.get("ncclCommAbort")?,
                all_reduce: *library.get("ncclAllReduce")?,
                reduce_scatter: *library.get("ncclReduceScatter")?,
                all_gather: *library.get("ncclAllGather")?,
                send: *library.get("ncclSend")?,
                receive: *library.get("ncclRecv")?,
                group_start: *library.get("ncclGroupStart")?,
                group_end: *library.get("ncclGroupEnd")?,
            }
        };
        std::mem::forget(library);
        Ok(api)
    }

    /// As 10,000 major + 100 minor + patch.
    pub fn version(&self) -> i32 {
        let mut version = 0;
        // SAFETY: the call only writes `version`.
        unsafe { (self.version)(&mut version) };
        version
    }

    pub fn check(&self, status: Status) -> Result<(), DeviceError> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: both return text that NCCL keeps, and the second ignores its argument.
        let [kind, detail] = unsafe {
            [(self.error_string)(status), (self.last_error)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let advice = if detail.contains("Duplicate GPU") {
            "; ranks that share a GPU each need their own NCCL_HOSTID"
        } else if detail.contains("out of memory") {
            "; its buffers need more than the plan's reserve: lower NCCL_MAX_CTAS, or choose a layout with more room"
        } else {
            ""
        };
        Err(DeviceError::Failed(format!("NCCL failed: {kind}: {detail}{advice}")))
    }

    /// What a group's first member makes, and gives to the others.
    pub fn unique_id(&self) -> Result<Vec<u8>, DeviceError> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: the call only writes `id`.
        self.check(unsafe { (self.unique_id)(&mut id) })?;
        Ok(bytemuck::cast_slice(&id.internal).to_vec())
    }
}
