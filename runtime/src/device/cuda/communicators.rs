//! A rank's NCCL communicators. None blocks: a call starts its work, and we poll until that is queued. So any wait ends
//! when they are aborted, and one lock keeps all threads out of NCCL meanwhile, as it demands.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use shardwright_plan::DType;
use shardwright_plan::op::CollectiveKind;

use super::nccl::{Api, Config, IN_PROGRESS, SUCCESS, Status};
use crate::device::backend::DeviceError;
use crate::device::routed::Message;
use crate::job::link::Link;

/// Queuing takes microseconds. What takes longer than this is connecting, or waiting for the GPU.
const BRIEF: Duration = Duration::from_millis(2);
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
struct Handle(ncclComm_t);

// SAFETY: a communicator belongs to no thread.
unsafe impl Send for Handle {}

/// A range of device memory: its address and its bytes.
pub type Buffer = (u64, u64);

/// One thread makes the calls, and any may abort.
pub struct Communicators {
    api: &'static Api,
    /// Let go on aborting, so that the watch never keeps a rank in its job.
    link: Mutex<Option<Link>>,
    /// Held for as long as a thread is inside NCCL. Empty once they are aborted.
    handles: Mutex<Vec<Handle>>,
    aborted: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Communicators {
    /// They end with the job, and a fault that NCCL finds in the background ends the job.
    pub fn of_job(api: &'static Api, link: &Link) -> Result<Arc<Self>, DeviceError> {
        let all = Arc::new(Self {
            api,
            link: Mutex::new(Some(link.clone())),
            handles: Mutex::default(),
            aborted: AtomicBool::new(false),
        });
        let (watched, doomed) = (Arc::downgrade(&all), Arc::downgrade(&all));
        link.on_failure(Box::new(move |_| {
            thread::spawn(move || doomed.upgrade().inspect(|all| all.abort()));
        }));
        let watch = move || {
            let mut fault = None;
            while let Some(all) = watched.upgrade().filter(|all| !all.aborted.load(SeqCst)) {
                all.watch(&mut fault);
                drop(all);
                thread::sleep(WATCH_INTERVAL);
            }
        };
        let started = thread::Builder::new().name("nccl watch".into()).spawn(watch);
        started.map_err(|cause| DeviceError::Failed(format!("cannot start a thread: {cause}")))?;
        Ok(all)
    }

    /// A fault is told a round late, so that a rank that died is named before what its death did to NCCL. It is looked
    /// for only during a wait for the GPU, since a rank that has finished may close its connections at any other time.
    fn watch(&self, fault: &mut Option<DeviceError>) {
        let Some(link) = &*lock(&self.link) else { return };
        match fault.take() {
            Some(cause) => link.fail(cause),
            None if link.waits_for_gpu() => *fault = self.fault(),
            None => {}
        }
    }

    /// So is one that a call finds.
    fn told_late(&self, outcome: Result<(), DeviceError>) -> Result<(), DeviceError> {
        outcome.inspect_err(|_| _ = self.require_live().map(|()| thread::sleep(WATCH_INTERVAL)))
    }

    fn require_live(&self) -> Result<(), DeviceError> {
        if self.aborted.load(SeqCst) { Err(DeviceError::Failed("NCCL was aborted".into())) } else { Ok(()) }
    }

    fn state(&self, handle: &Handle) -> Status {
        let mut state = SUCCESS;
        // SAFETY: the handle is borrowed from the locked list, so it is live and no other thread uses it.
        match unsafe { (self.api.state)(handle.0, &mut state) } {
            SUCCESS => state,
            failure => failure,
        }
    }

    /// Waits for the call that returned `status`. Only then is its work on its stream.
    fn settle(&self, handle: &Handle, status: Status) -> Result<(), DeviceError> {
        let start = Instant::now();
        let mut state = if status == SUCCESS { self.state(handle) } else { status };
        while state == IN_PROGRESS {
            self.require_live()?;
            if start.elapsed() < BRIEF {
                thread::yield_now()
            } else {
                thread::sleep(BRIEF / 20)
            }
            state = self.state(handle);
        }
        self.api.check(state)
    }

    /// An error of the network is reported nowhere else, and its collective never ends.
    fn fault(&self) -> Option<DeviceError> {
        let handles = lock(&self.handles);
        let mut states = handles.iter().map(|handle| self.state(handle));
        states
            .find(|state| ![SUCCESS, IN_PROGRESS].contains(state))
            .and_then(|state| self.api.check(state).err())
    }

    /// Adds one on the current GPU, and returns once all its members have. They are numbered in the order of this call.
    pub fn add(&self, id: &[u8], size: u32, index: u32, most_blocks: Option<u32>) -> Result<(), DeviceError> {
        let internal = bytemuck::cast_slice(id).try_into();
        let id = ncclUniqueId {
            internal: internal.map_err(|_| DeviceError::Failed("a rank sent no NCCL id".into()))?,
        };
        let (mut handles, mut handle, config) =
            (lock(&self.handles), null_mut(), Config::non_blocking(most_blocks));
        self.require_live()?;
        // SAFETY: the call copies `config`, and writes `handle` before it returns.
        let status = unsafe { (self.api.init_rank)(&mut handle, size as c_int, id, index as c_int, &config) };
        if handle.is_null() {
            return self.api.check(status).and(Err(DeviceError::Failed("NCCL made no communicator".into())));
        }
        handles.push(Handle(handle));
        let outcome = self.settle(&handles[handles.len() - 1], status);
        drop(handles);
        self.told_late(outcome)
    }

    fn call(&self, number: usize, call: impl FnOnce(ncclComm_t) -> Status) -> Result<(), DeviceError> {
        let handles = lock(&self.handles);
        self.require_live()?;
        let outcome = self.settle(&handles[number], call(handles[number].0));
        drop(handles);
        self.told_late(outcome)
    }

    /// Queues a collective. One that NCCL lacks is made of `messages`.
    ///
    /// # Safety
    /// The buffers must be device memory of the sizes that `kind` or the messages give them, and overlap only as NCCL's calls in place do.
    pub unsafe fn collective(
        &self,
        number: usize,
        (kind, messages): (CollectiveKind, &[Message]),
        dtype: DType,
        [(from, sent), (to, received)]: [Buffer; 2],
        stream: &CudaStream,
    ) -> Result<(), DeviceError> {
        use ncclDataType_t::*;
        let (api, stream, sum) = (self.api, stream.cu_stream().cast(), ncclRedOp_t::ncclSum);
        let count = |bytes: u64| (bytes / dtype.bytes()) as usize;
        let element = match dtype {
            DType::F32 => ncclFloat32,
            DType::Bf16 => ncclBfloat16,
            DType::I32 => ncclInt32,
            DType::E4m3 | DType::E5m2 => ncclUint8,
        };
        let (x, out) = (from as *const c_void, to as *mut c_void);
        // SAFETY: the caller's promise. A group that starts is always ended.
        self.call(number, |comm| unsafe {
            match kind {
                CollectiveKind::AllReduce => {
                    (api.all_reduce)(x, out, count(sent), element, sum, comm, stream)
                }
                CollectiveKind::AllGather => (api.all_gather)(x, out, count(sent), element, comm, stream),
                CollectiveKind::ReduceScatter => {
                    (api.reduce_scatter)(x, out, count(received), element, sum, comm, stream)
                }
                CollectiveKind::AllToAll
                | CollectiveKind::Dispatch { .. }
                | CollectiveKind::Combine { .. }
                | CollectiveKind::Shift { .. } => {
                    let mut statuses = vec![(api.group_start)()];
                    for &Message { sends, peer, offset, bytes } in messages {
                        let (call, start) = if sends { (api.send, from) } else { (api.receive, to) };
                        let at = (start + offset) as *mut c_void;
                        statuses.push(call(at, count(bytes), element, peer as c_int, comm, stream));
                    }
                    statuses.push((api.group_end)());
                    statuses
                        .into_iter()
                        .find(|status| ![SUCCESS, IN_PROGRESS].contains(status))
                        .unwrap_or(SUCCESS)
                }
            }
        })
    }

    /// Queues a send to, or a receive from, member `peer`.
    ///
    /// # Safety
    /// The buffer must be device memory.
    pub unsafe fn transfer(
        &self,
        number: usize,
        sends: bool,
        peer: u32,
        (address, bytes): Buffer,
        stream: &CudaStream,
    ) -> Result<(), DeviceError> {
        let (call, stream) =
            (if sends { self.api.send } else { self.api.receive }, stream.cu_stream().cast());
        // SAFETY: the caller's promise.
        self.call(number, |comm| unsafe {
            call(
                address as *mut c_void,
                bytes as usize,
                ncclDataType_t::ncclUint8,
                peer as c_int,
                comm,
                stream,
            )
        })
    }

    /// Ends their kernels and frees them. Unlike destroying them, it needs nothing of the other ranks.
    pub fn abort(&self) {
        self.aborted.store(true, SeqCst);
        drop(lock(&self.link).take());
        let mut handles = lock(&self.handles);
        // All at once, since freeing one waits for the GPU, where another's kernel may be waiting for ever.
        thread::scope(|scope| {
            for handle in handles.drain(..) {
                let api = self.api;
                // SAFETY: the handle was taken out of the list, so no later call can find it.
                scope.spawn(move || unsafe { (api.abort)({ handle }.0) });
            }
        });
    }
}

#[cfg(test)]
mod tests;
