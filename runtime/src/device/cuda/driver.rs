//! Owners of the driver's objects: one GPU with one stream, its kernels, graphs and events.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};
use shardwright_plan::cuda::Kernel;

use super::libraries;
use crate::device::backend::DeviceError;

impl From<DriverError> for DeviceError {
    fn from(error: DriverError) -> Self {
        let words = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
        DeviceError::Failed(format!("CUDA failed: {words} ({:?})", error.0))
    }
}

pub struct Gpu {
    pub stream: Arc<CudaStream>,
    pub name: String,
    pub capability: u32,
    pub multiprocessors: u32,
}

/// Copies memory of the GPU of that number, once the default stream's work has ended.
///
/// # Safety
/// `address` must be that of as many bytes as `to` has.
pub unsafe fn download(gpu: u32, address: u64, to: &mut [u8]) -> Result<(), DeviceError> {
    libraries::driver()?;
    // Making the context binds it, and it must outlive the copy.
    let _context = CudaContext::new(gpu as usize)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { sys::cuMemcpyDtoH_v2(to.as_mut_ptr().cast(), address, to.len()) }.result()?)
}

/// Queues a copy. CUDA knows from an address whether it is the device's or the host's.
///
/// # Safety
/// Both ranges must be good until the copy has ended.
pub unsafe fn copy(stream: &CudaStream, from: u64, to: u64, bytes: u64) -> Result<(), DeviceError> {
    // SAFETY: the caller's promise.
    Ok(unsafe { sys::cuMemcpyAsync(to, from, bytes as usize, stream.cu_stream()) }.result()?)
}

impl Gpu {
    /// The visible GPU of that number. More ranks than GPUs take them in turn.
    pub fn open(local_rank: u32) -> Result<Self, DeviceError> {
        let context = Self::with_ordinal(local_rank, CudaContext::new)?;
        Ok(Gpu {
            name: context.name()?,
            capability: Self::capability_of(local_rank)?,
            multiprocessors: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32,
            stream: context.new_stream()?,
        })
    }

    /// It makes no context, which takes far longer.
    pub fn capability_of(local_rank: u32) -> Result<u32, DeviceError> {
        Self::with_ordinal(local_rank, |ordinal| {
            let device = result::device::get(ordinal as i32)?;
            // SAFETY: the driver has just given this device.
            let attribute =
                |name| unsafe { result::device::get_attribute(device, name) }.map(|value| value as u32);
            Ok(10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
        })
    }

    fn with_ordinal<T>(
        local_rank: u32,
        then: impl FnOnce(usize) -> Result<T, DriverError>,
    ) -> Result<T, DeviceError> {
        libraries::driver()?;
        CudaContext::device_count()
            .and_then(|count| then(local_rank as usize % count.max(1) as usize))
            .map_err(|error| {
                let why = DeviceError::from(error);
                DeviceError::Unavailable(format!(
                    "the driver offers no usable GPU; check CUDA_VISIBLE_DEVICES. {why}"
                ))
            })
    }

    /// Makes this GPU current on the calling thread, which every other call needs.
    pub fn bind(&self) -> Result<(), DeviceError> {
        Ok(self.stream.context().bind_to_thread()?)
    }

    /// Waits for the stream that other CUDA code in the process hands its tensors over on.
    pub fn await_default_stream(&self) -> Result<(), DeviceError> {
        // SAFETY: the null stream is the context's default one.
        Ok(unsafe { sys::cuStreamSynchronize(null_mut()) }.result()?)
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(u64, u64), DeviceError> {
        let (free, total) = result::mem_get_info()?;
        Ok((free as u64, total as u64))
    }

    /// An event at this point of the stream, for timing.
    pub fn mark(&self) -> Result<CudaEvent, DeviceError> {
        Ok(self.stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))?)
    }

    /// Records what `work` launches, without running it.
    pub fn capture(&self, work: impl FnOnce() -> Result<(), DeviceError>) -> Result<Graph, DeviceError> {
        let (stream, mut graph, mut ready) = (self.stream.cu_stream(), null_mut(), null_mut());
        // SAFETY: the stream is ours, the capture ends on every path, and the graph is destroyed after its last use.
        unsafe {
            sys::cuStreamBeginCapture_v2(
                stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            )
            .result()?;
            let worked = work();
            let ended = sys::cuStreamEndCapture(stream, &mut graph).result();
            let made = ended.and_then(|()| sys::cuGraphInstantiateWithFlags(&mut ready, graph, 0).result());
            sys::cuGraphDestroy(graph);
            let ready = Graph(ready);
            worked?;
            made?;
            sys::cuGraphUpload(ready.0, stream).result()?;
            Ok(ready)
        }
    }
}

pub struct Graph(sys::CUgraphExec);

// SAFETY: the handle belongs to no thread, and only the one back end that owns it launches it.
unsafe impl Send for Graph {}
// SAFETY: as for `Send`.
unsafe impl Sync for Graph {}

impl Graph {
    pub fn launch(&self, stream: &CudaStream) -> Result<(), DeviceError> {
        // SAFETY: the back end keeps the arena and kernels that the graph names alive for longer than the graph.
        Ok(unsafe { sys::cuGraphLaunch(self.0, stream.cu_stream()) }.result()?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is ours; a null one is refused with an error.
        unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}

pub struct Function {
    module: sys::CUmodule,
    function: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
}

#[derive(Clone, Copy)]
pub enum Start<'a> {
    Plain,
    /// Once the kernel before it says so.
    Early,
    /// The event is reached once all its blocks have started.
    Noted(&'a CudaEvent),
}

impl Function {
    pub fn load(kernel: &Kernel, cubin: &[u8]) -> Result<Self, DeviceError> {
        let entry =
            CString::new(kernel.entry.as_str()).map_err(|error| DeviceError::Failed(error.to_string()))?;
        let Kernel { threads, shared_bytes, .. } = *kernel;
        let mut loaded = Function { module: null_mut(), function: null_mut(), threads, shared_bytes };
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: `cubin` is a whole image from NVRTC, and each call gets the handle that the one before made.
        unsafe {
            sys::cuModuleLoadData(&mut loaded.module, cubin.as_ptr().cast()).result()?;
            sys::cuModuleGetFunction(&mut loaded.function, loaded.module, entry.as_ptr()).result()?;
            sys::cuFuncSetAttribute(loaded.function, limit, shared_bytes as i32).result()?;
            // A multiprocessor divides its memory anew only when it is idle, which would keep the next kernel waiting.
            if kernel.chained {
                let share = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
                sys::cuFuncSetAttribute(loaded.function, share, 100).result()?;
            }
        }
        Ok(loaded)
    }

    /// # Safety
    /// `args` must point at values of the kernel's parameter types, naming memory that it may use.
    pub unsafe fn launch(
        &self,
        on: &CudaStream,
        blocks: u32,
        start: Start,
        args: &mut [*mut c_void],
    ) -> Result<(), DeviceError> {
        let Function { function, threads, shared_bytes, .. } = *self;
        let (id, value) = match start {
            Start::Noted(event) => {
                let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
                value.launchCompletionEvent.event = event.cu_event();
                (sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT, value)
            }
            Start::Plain | Start::Early => (
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
            ),
        };
        let mut attribute = sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes,
            hStream: on.cu_stream(),
            attrs: &mut attribute,
            numAttrs: u32::from(!matches!(start, Start::Plain)),
        };
        // SAFETY: the caller's promise.
        Ok(unsafe { sys::cuLaunchKernelEx(&config, function, args.as_mut_ptr(), null_mut()) }.result()?)
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: the handle is ours; a null one is refused with an error.
        unsafe { sys::cuModuleUnload(self.module) };
    }
}
