//! The CUDA back end: one arena, and a graph for each run of ops between heads and collectives.

mod arena;
mod blas;
pub mod card;
mod channels;
mod cluster;
mod communicators;
pub mod compile;
mod counts;
mod cudnn;
mod direct;
mod driver;
mod launch;
pub mod libraries;
mod nccl;
mod pager;
mod pair;
mod pin;
mod stalls;
pub mod stand_in;
mod steps;
mod transfer;
mod tune;
mod versions;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::CudaEvent;
use shardwright_plan::cuda::Table;
use shardwright_plan::{Body, Category, Op, Paging, Program, Target};

use self::arena::Arena;
use self::blas::Blas;
use self::channels::Channels;
use self::cluster::{Cluster, Wire};
use self::counts::Counts;
pub(crate) use self::driver::download;
use self::driver::{Function, Gpu};
use self::launch::Launcher;
use self::pager::Pager;
use self::stand_in::{Links, StandIn};
use self::steps::{Calls, Script, ScriptStep, Work};
use self::transfer::Transfers;
use crate::base::cache::Cache;
use crate::device::backend::{
    Backend, DeviceError, DeviceMemory, ExternalBuffer, Pin, Timing, Transfer, Turn, stage_of,
};
use crate::device::routed::Routed;
use crate::device::staged;
use crate::device::watch::Watch;
use crate::job::link::Link;

/// Opening and closing a back end wait for the whole context, which CUDA refuses while any thread captures a graph.
/// So they take turns; steps do not.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The name, compute capability and bytes of memory of the GPU that a plan would run on.
pub fn describe_gpu() -> Result<(String, u32, u64), DeviceError> {
    let _turn = turn();
    let gpu = Gpu::open(0)?;
    let (_, total) = gpu.memory()?;
    Ok((gpu.name, gpu.capability, total))
}

/// Of the GPU of that number.
pub fn capability(gpu: u32) -> Result<u32, DeviceError> {
    Gpu::capability_of(gpu)
}

/// Of the GPU that `describe_gpu` describes.
pub fn multiprocessors() -> Result<u32, DeviceError> {
    let _turn = turn();
    Ok(Gpu::open(0)?.multiprocessors)
}

/// How a rank reaches the others.
enum Peers {
    None,
    /// By copies to and from the host, all on the one stream.
    Staged(Link),
    /// Not at all: a stand-in takes their place, on the one stream.
    Mirrored(StandIn),
    Streams(Cluster),
}

pub struct CudaBackend {
    body: Arc<Body>,
    peers: Peers,
    /// By program, chunk and slot.
    steps: Arc<HashMap<(Program, u32, u32), Script>>,
    /// While profiling: each launch, between two events.
    profile: Option<Vec<(Timing, CudaEvent, CudaEvent)>>,
    watch: Option<Watch>,
    /// None if the plan keeps nothing in host memory.
    pager: Option<Pager>,
    routed: Routed,
    /// With streams and experts: one for each pass of a pair, of which a pass by itself has the first.
    counts: Vec<Counts>,
    transfers: Transfers,
    launcher: Launcher,
    /// Taken as the back end drops, and let go after the fields above.
    closing: Option<MutexGuard<'static, ()>>,
}

// SAFETY: the driver's and cuBLASLt's handles belong to no thread, and every entry point binds the context first.
// `closing` is locked and unlocked within one drop.
unsafe impl Send for CudaBackend {}

impl CudaBackend {
    /// A rank by itself, which can run all that exchanges nothing.
    pub fn new(body: Arc<Body>, rank: u32) -> Result<Self, DeviceError> {
        Self::load(body, rank, 0, false)
    }

    /// A rank that shares its process and the first GPU with the others.
    pub fn linked(body: Arc<Body>, link: Link) -> Result<Self, DeviceError> {
        let mut backend = Self::new(body, link.rank())?;
        backend.peers = Peers::Staged(link);
        Ok(backend)
    }

    /// A rank with a process of its own, which has yet to `connect` if there are others.
    pub(crate) fn of_job(body: Arc<Body>, rank: u32, local_rank: u32) -> Result<Self, DeviceError> {
        let has_peers = body.mesh.ranks() > 1;
        let backend = Self::load(body, rank, local_rank, has_peers)?;
        has_peers.then(libraries::nccl).transpose().map(|_| backend)
    }

    pub(crate) fn connect(&mut self, link: Link) -> Result<(), DeviceError> {
        self.launcher.gpu.bind()?;
        let wire = Wire::Nccl(Channels::new(self.body.mesh, link)?);
        self.peers = Peers::Streams(Cluster::connect(&self.body, &self.launcher, wire)?);
        Ok(())
    }

    /// Rank 0 as it runs in a job, with a stand-in for each collective. Without links they take no longer than their copies,
    /// and nothing runs beside them, so the kernels have all of the GPU and can be profiled.
    pub fn emulated(body: Arc<Body>, links: Option<Links>) -> Result<Self, DeviceError> {
        let mut backend = Self::load(body, 0, 0, links.is_some())?;
        let (_turn, launcher) = (turn(), &backend.launcher);
        backend.peers = match links {
            Some(links) => {
                let wire = Wire::Emulated(StandIn::load(launcher, links)?);
                Peers::Streams(Cluster::connect(&backend.body, launcher, wire)?)
            }
            None => Peers::Mirrored(StandIn::load(
                launcher,
                Links { price: Box::new(|_, _| 0.0), keep_order: false },
            )?),
        };
        Ok(backend)
    }

    fn cluster(&self) -> Option<&Cluster> {
        match &self.peers {
            Peers::Streams(cluster) => Some(cluster),
            Peers::None | Peers::Staged(_) | Peers::Mirrored(_) => None,
        }
    }

    /// Every request goes through here. Any of them can block behind a collective; and once the job has failed and
    /// NCCL is aborted, the GPU's work ends with wrong numbers and no error.
    fn request<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        self.launcher.gpu.bind()?;
        let _waiting = self.cluster().and_then(Cluster::link).map(Link::waiting_for_gpu);
        let outcome = work(self);
        self.cluster().and_then(Cluster::link).map_or(Ok(()), Link::check).and(outcome)
    }

    fn step(
        &mut self,
        (calls, paging): (Calls, &Paging),
        ScriptStep { stream, work, graph }: &ScriptStep,
        turn: Turn,
    ) -> Result<(), DeviceError> {
        let cluster = self.cluster();
        let on = cluster.map_or(&*self.launcher.gpu.stream, |cluster| cluster.stream(*stream));
        let pager = || self.pager.as_ref().expect("a plan with moves has host memory");
        match (work, graph) {
            (Work::Static(_) | Work::PutOff(_) | Work::Hoisted(_), Some(graph))
                if self.profile.is_none() && self.watch.is_none() =>
            {
                graph.launch(on)
            }
            (Work::Static(ops) | Work::PutOff(ops) | Work::Hoisted(ops), _) => {
                ops.iter().try_for_each(|&op| self.watched(calls, op, turn))
            }
            (Work::Direct(op), _) => self.watched(calls, *op, turn),
            (&Work::Fork(at), _) => {
                let (body, frame) = (self.body.clone(), calls.frame(at, turn.slot));
                let Op::Collective(op) = &body.routines[frame.call.routine.0 as usize].ops[at.1] else {
                    unreachable!("only collectives overlap")
                };
                self.watching(frame, at.1, |this| {
                    let cluster = this.cluster().ok_or_else(DeviceError::alone)?;
                    cluster.fork(&this.launcher, op, frame)
                })
            }
            (Work::Pause, _) => Ok(()),
            (Work::Join, _) => cluster.ok_or_else(DeviceError::alone)?.join(),
            (Work::Mark(call), _) => cluster.ok_or_else(DeviceError::alone)?.mark(*call, *stream),
            (Work::Await(call), _) => cluster.ok_or_else(DeviceError::alone)?.await_call(*call, *stream),
            (&Work::Move(at), _) => pager().issue(&self.launcher.arena, (at, &paging.moves[at]), turn.slot),
            (Work::Release(call), _) => pager().mark(*call, on),
            (Work::AwaitMove(at), _) => pager().await_move(*at, on),
        }
    }

    fn load(body: Arc<Body>, rank: u32, local_rank: u32, overlap: bool) -> Result<Self, DeviceError> {
        let missing: Vec<_> = [libraries::driver(), libraries::nvrtc(), libraries::cublas_lt()]
            .into_iter()
            .filter_map(|library| Some(library.err()?.to_string()))
            .collect();
        if !missing.is_empty() {
            return Err(DeviceError::Unavailable(format!(
                "CUDA is not available:\n- {}",
                missing.join("\n- ")
            )));
        }
        if body.cuda.routines.len() != body.routines.len() {
            return Err(DeviceError::Failed("the plan holds no CUDA code; compile it again".into()));
        }
        let _turn = turn();
        let (cache, plan) = (Cache::open()?, stage_of(&body, rank)?);
        let (launcher, transfers) = std::thread::scope(|scope| {
            let compiling = scope.spawn(|| {
                compile::compile_all(
                    &Table { capability: Gpu::capability_of(local_rank)?, ..body.cuda.clone() },
                    &cache,
                )
            });
            let mut launcher = open(&body, rank, local_rank)?;
            let mut transfers = Transfers::new()?;
            tune::prepare_gemms(&mut launcher, &mut transfers, &cache, &body, plan, overlap)?;
            launcher.arena.fill(&launcher.gpu, 0, plan.arena_bytes, 0)?;
            let cubins = compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            for (kernel, cubin) in body.cuda.kernels.iter().zip(&cubins) {
                launcher.functions.push(Function::load(kernel, cubin)?);
            }
            Ok::<_, DeviceError>((launcher, transfers))
        })?;
        let mut steps = HashMap::new();
        for listing in &plan.programs {
            for slot in 0..if listing.program.is_per_micro_batch() { plan.slots } else { 1 } {
                let script = steps::capture(&launcher, (&body, plan), listing, slot, overlap)?;
                steps.insert((listing.program, listing.chunk, slot), script);
            }
        }
        let pager = (plan.host_bytes() > 0).then(|| Pager::new(&launcher.gpu)).transpose()?;
        let routes = body.routines.iter().flat_map(|routine| &routine.ops).any(|op| op.routes().is_some());
        let counts = (0..2)
            .filter(|_| overlap && routes)
            .map(|_| Counts::new(&body, &launcher.gpu))
            .collect::<Result<_, _>>()?;
        let (peers, steps) = (Peers::None, Arc::new(steps));
        Ok(CudaBackend {
            body,
            peers,
            steps,
            profile: None,
            watch: None,
            pager,
            routed: Routed::default(),
            counts,
            transfers,
            launcher,
            closing: None,
        })
    }
}

fn open(body: &Body, rank: u32, local_rank: u32) -> Result<Launcher, DeviceError> {
    let (gpu, stage) = (Gpu::open(local_rank)?, stage_of(body, rank)?);
    if gpu.capability != body.cuda.capability
        && (gpu.capability < 80 || !Target::of(gpu.capability).covers(Target::of(body.cuda.capability)))
    {
        return Err(DeviceError::Unavailable(format!(
            "the plan's kernels are for sm_{}, and this {} is sm_{}; compile the plan with `--gpu` set to this card",
            body.cuda.capability, gpu.name, gpu.capability
        )));
    }
    let arena = Arena::allocate(&gpu, stage.arena_bytes, stage.host_bytes())?;
    let workspace = stage.regions_of(Category::Workspace).next();
    let (address, bytes) = workspace.map_or((0, 0), |region| (arena.address + region.offset, region.bytes));
    Ok(Launcher {
        rank,
        gemms: HashMap::new(),
        cudnn: None,
        blas: Blas::new(address, bytes)?,
        functions: Vec::new(),
        arena,
        gpu,
    })
}

impl Backend for CudaBackend {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), DeviceError> {
        self.request(|Self { transfers, launcher, .. }| {
            transfers.write(&launcher.gpu, &launcher.arena, offset, bytes)
        })
    }

    /// It may touch a port, so it takes its place among the transfers too.
    fn fill(&mut self, offset: u64, bytes: u64, value: u8) -> Result<(), DeviceError> {
        self.request(|this| {
            this.cluster().map_or(Ok(()), Cluster::await_transfers)?;
            this.launcher.arena.fill(&this.launcher.gpu, offset, bytes, value)?;
            this.cluster().map_or(Ok(()), Cluster::hold_transfers)
        })
    }

    fn take(&mut self, turn: Turn) -> Result<(), DeviceError> {
        let (body, steps, Turn { program, chunk, slot, targets }) =
            (self.body.clone(), self.steps.clone(), turn);
        let stage = stage_of(&body, self.launcher.rank)?;
        let targets = targets.into_iter().max().unwrap_or(0);
        if slot >= stage.slots || u64::from(targets) > body.batch.tokens() {
            return Err(DeviceError::Failed(format!("no slot {slot} holds {targets} targets")));
        }
        let script = steps.get(&(program, chunk, slot));
        let calls = Calls(stage.calls(program, chunk), script.map_or(&[], |script| &script.spared));
        let (mut steps, none) = (script.into_iter().flat_map(|script| &script.steps), Paging::default());
        let paging = script.map_or(&none, |script| &script.paging);
        self.request(|this| {
            this.cluster().map_or(Ok(()), |cluster| cluster.begin(turn))?;
            this.pager.iter_mut().try_for_each(|pager| pager.begin(calls.0.len(), paging.moves.len()))?;
            steps.try_for_each(|step| this.step((calls, paging), step, turn))?;
            this.pager.iter().try_for_each(Pager::end)?;
            this.cluster().map_or(Ok(()), |cluster| cluster.end(stage, turn))
        })
    }

    /// What is timed or watched runs by itself.
    fn take_pair(&mut self, turns: [Turn; 2]) -> Result<(), DeviceError> {
        match self.profile.is_some() || self.watch.is_some() {
            true => turns.into_iter().try_for_each(|turn| self.take(turn)),
            false => self.request(|this| this.pair(turns)),
        }
    }

    fn extend(&mut self, body: Arc<Body>) -> Result<(), DeviceError> {
        let table = Table { capability: self.launcher.gpu.capability, ..body.cuda.clone() };
        let cubins = compile::compile_all(&table, &Cache::open()?)?;
        self.finish()?;
        let (stage, overlap) = (stage_of(&body, self.launcher.rank)?, self.cluster().is_some());
        let (loading, Self { launcher, steps, .. }) = (turn(), &mut *self);
        for (kernel, cubin) in body.cuda.kernels.iter().zip(&cubins).skip(launcher.functions.len()) {
            launcher.functions.push(Function::load(kernel, cubin)?);
        }
        let steps = Arc::get_mut(steps).expect("no program is running");
        for listing in stage.programs.iter().filter(|one| one.program == Program::Decode) {
            let script = steps::capture(launcher, (&body, stage), listing, 0, overlap)?;
            steps.insert((listing.program, listing.chunk, 0), script);
        }
        drop(loading);
        if let Peers::Streams(cluster) = &mut self.peers {
            cluster.serve(&body)?;
        }
        self.body = body;
        Ok(())
    }

    fn transfer(&mut self, transfer: Transfer) -> Result<(), DeviceError> {
        self.request(|this| match &this.peers {
            Peers::None | Peers::Mirrored(_) => Err(DeviceError::alone()),
            Peers::Staged(link) => staged::transfer(&link.clone(), this, transfer),
            Peers::Streams(cluster) => cluster.transfer(&this.launcher, transfer),
        })
    }

    fn read(&mut self, offset: u64, bytes: u64) -> Result<Vec<u8>, DeviceError> {
        self.request(|Self { transfers, launcher, .. }| {
            transfers.read(&launcher.gpu, &launcher.arena, offset, bytes)
        })
    }

    fn read_into(&mut self, ranges: &[Range<u64>], out: &mut [u8]) -> Result<(), DeviceError> {
        self.request(|this| pin::read_into(&this.launcher, ranges, out))
    }

    unsafe fn pin(&mut self, memory: &mut [u8]) -> Result<Option<Pin>, DeviceError> {
        // SAFETY: the caller keeps the memory.
        Ok(Some(Box::new(unsafe { pin::Registration::new(self.launcher.gpu.stream.context(), memory) }?)))
    }

    fn fetch(&mut self, offset: u64, bytes: u64) -> Result<(), DeviceError> {
        self.request(|Self { transfers, launcher, .. }| {
            transfers.fetch(&launcher.gpu, &launcher.arena, offset, bytes)
        })
    }

    fn finish(&mut self) -> Result<Vec<Vec<u8>>, DeviceError> {
        self.request(|this| {
            this.cluster().map_or(Ok(()), Cluster::await_transfers)?;
            this.transfers.finish(&this.launcher.gpu)
        })
    }

    fn watch(&mut self, watch: Option<Watch>) -> Result<Option<Watch>, DeviceError> {
        Ok(std::mem::replace(&mut self.watch, watch))
    }

    fn offload(&mut self, kept: &[Range<u64>]) -> Result<(), DeviceError> {
        self.finish()?;
        let (_turn, Launcher { gpu, arena, .. }) = (turn(), &mut self.launcher);
        arena.offload(gpu, kept)
    }

    fn reload(&mut self) -> Result<(), DeviceError> {
        let (_turn, Launcher { gpu, arena, .. }) = (turn(), &mut self.launcher);
        gpu.bind().and_then(|()| arena.reload(gpu))
    }

    fn vacate(&mut self, bytes: u64) -> Result<(), DeviceError> {
        let (_turn, Launcher { gpu, arena, .. }) = (turn(), &mut self.launcher);
        gpu.bind().and_then(|()| arena.vacate(gpu, bytes))
    }

    unsafe fn set_external(&mut self, external: &[ExternalBuffer]) -> Result<(), DeviceError> {
        self.launcher.arena.external = external.into();
        if external.is_empty() {
            Ok(())
        } else {
            self.request(|this| this.launcher.gpu.await_default_stream())
        }
    }

    fn copy(&mut self, from: u64, to: u64, bytes: u64) -> Result<(), DeviceError> {
        self.request(|Self { launcher, .. }| launcher.arena.copy(&launcher.gpu, from, to, bytes))
    }

    fn start_profile(&mut self) -> Result<(), DeviceError> {
        if self.cluster().is_some() {
            return Err(DeviceError::Unavailable("a rank of a job has no profile of its kernels".into()));
        }
        self.profile = Some(Vec::new());
        Ok(())
    }

    fn end_profile(&mut self) -> Result<Vec<Timing>, DeviceError> {
        let measure = |(timing, start, end): (Timing, CudaEvent, CudaEvent)| {
            Ok(Timing { seconds: f64::from(start.elapsed_ms(&end)?) / 1e3, ..timing })
        };
        self.profile.take().into_iter().flatten().map(measure).collect()
    }

    fn memory(&mut self) -> Result<Option<DeviceMemory>, DeviceError> {
        let Launcher { gpu, arena, .. } = &self.launcher;
        gpu.bind()?;
        let ((free, total), arena_bytes) = (gpu.memory()?, arena.allocated_bytes()?);
        Ok(Some(DeviceMemory {
            device: gpu.name.clone(),
            arena_bytes,
            other_bytes: (total - free).saturating_sub(arena_bytes),
        }))
    }
}

impl Drop for CudaBackend {
    fn drop(&mut self) {
        // NCCL goes first, since a kernel of its may be waiting for a rank that is gone.
        self.peers = Peers::None;
        // Nothing may be freed under running work. A failure here has no one left to hear of it.
        let _ = self.launcher.gpu.stream.synchronize();
        self.closing = Some(turn());
    }
}
