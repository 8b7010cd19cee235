//! Attention over long documents through cuDNN, which compiles a kernel for each graph as a plan loads.

mod descriptor;
mod graph;

use cudarc::cudnn::sys;
use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use shardwright_plan::Tensor;
use shardwright_plan::op::LongAttention;

use self::descriptor::{Address, Descriptor, check};
use self::graph::{Given, Graph};
use super::driver::Gpu;
use super::libraries;
use crate::device::backend::DeviceError;

/// How many of the library's suggestions are tried, in its order.
const CANDIDATES: usize = 4;

/// Fields drop in order, so each outlives those that name it.
struct Prepared {
    op: LongAttention,
    plan: Descriptor,
    _parts: (Vec<Descriptor>, Descriptor),
    graph: Graph,
}

pub struct Cudnn {
    handle: sys::cudnnHandle_t,
    prepared: Vec<Prepared>,
}

impl Cudnn {
    pub fn new(gpu: &Gpu) -> Result<Self, DeviceError> {
        libraries::nvrtc().and_then(|_| libraries::cudnn())?;
        let mut cudnn = Cudnn { handle: std::ptr::null_mut(), prepared: Vec::new() };
        // SAFETY: the library is loaded, and the launcher drops the handle before the stream.
        unsafe {
            check(sys::cudnnCreate(&mut cudnn.handle))?;
            check(sys::cudnnSetStream(cudnn.handle, gpu.stream.cu_stream().cast()))?;
        }
        Ok(cudnn)
    }

    pub fn prepare(&mut self, op: &LongAttention, workspace_bytes: u64) -> Result<(), DeviceError> {
        if self.prepared.iter().any(|own| own.op == *op) {
            return Ok(());
        }
        let graph = Graph::of(op)?;
        let whole = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .with(CUDNN_ATTR_OPERATIONGRAPH_OPS, &graph.operations)?
            .with(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, &[self.handle])?
            .finalised()?;
        let advice = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
            .with(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &[whole.0])?
            .with(CUDNN_ATTR_ENGINEHEUR_MODE, &[sys::cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A])?
            .finalised()?;
        let engines = (0..CANDIDATES)
            .map(|_| Descriptor::new(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR))
            .collect::<Result<Vec<_>, _>>()?;
        let count = advice
            .get(CUDNN_ATTR_ENGINEHEUR_RESULTS, &mut Vec::from_iter(engines.iter().map(|engine| engine.0)))?;
        let plan_of = |engine: &Descriptor| {
            let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
                .with(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &[engine.0])?
                .finalised()?;
            let mut bytes = [0i64];
            plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, &mut bytes)?;
            let too_much = || {
                format!(
                    "cuDNN's attention needs {} bytes of workspace, and the plan has {workspace_bytes}",
                    bytes[0]
                )
            };
            if bytes[0] as u64 <= workspace_bytes { Ok(plan) } else { Err(DeviceError::Failed(too_much())) }
        };
        let none = Err(DeviceError::Failed("cuDNN has no kernel for this attention".into()));
        let plan = engines[..count].iter().fold(none, |found, engine| found.or_else(|_| plan_of(engine)));
        let plan = plan.map_err(|why| {
            DeviceError::Failed(format!("{why}. A plan with --deterministic does not use cuDNN"))
        })?;
        self.prepared.push(Prepared { op: op.clone(), plan, _parts: (engines, whole), graph });
        Ok(())
    }

    /// # Safety
    /// `address` must place the operands in live device memory, and `workspace` must be as large as `prepare` was told.
    pub unsafe fn launch(
        &self,
        op: &LongAttention,
        workspace: u64,
        address: impl Fn(&Tensor) -> u64,
    ) -> Result<(), DeviceError> {
        let found = self.prepared.iter().find(|own| own.op == *op);
        let Prepared { plan, graph, .. } =
            found.ok_or_else(|| DeviceError::Failed("loading did not see this attention".into()))?;
        let place = |(id, given): &(i64, Given)| match given {
            Given::Memory(tensor) => (*id, Address(address(tensor))),
            Given::Number(number) => (*id, Address(std::ptr::from_ref(number) as u64)),
        };
        let (ids, addresses): (Vec<_>, Vec<_>) = graph.given.iter().map(place).unzip();
        let operands = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .with(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids)?
            .with(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &addresses)?
            .with(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, &[Address(workspace)])?
            .finalised()?;
        // SAFETY: the caller's promise. The numbers are read before the call returns.
        check(unsafe { sys::cudnnBackendExecute(self.handle, plan.0.0.cast(), operands.0.0.cast()) })
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        self.prepared.clear();
        // SAFETY: the handle is ours, or null.
        unsafe { sys::cudnnDestroy(self.handle) };
    }
}
