//! A body of a few ops and no model, whose operands lie one after another in the arena.

use shardwright_plan::*;

use crate::compiler::Error;

const WORKSPACE_BYTES: u64 = 32 << 20;

#[derive(Default)]
pub struct Standalone {
    bytes: u64,
}

impl Standalone {
    /// The next operand, with a gap on either side.
    pub fn tensor(&mut self, dtype: DType, rows: u64, cols: u64) -> Tensor {
        let tensor = Tensor::dense(BaseId(0), self.bytes + ALIGNMENT, dtype, rows, cols);
        self.bytes = (tensor.offset + tensor.extent_bytes() + ALIGNMENT).next_multiple_of(ALIGNMENT);
        tensor
    }

    /// The bytes that hold operands; the library's workspace follows them.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Each program runs its ops over `rows` batch rows of `seq` tokens. `cuda` names the card, and has no kernels yet.
    pub fn body(
        &self,
        lists: Vec<(Program, Vec<Op>)>,
        rows: u64,
        seq: u64,
        cuda: cuda::Table,
    ) -> Result<Body, Error> {
        let (mut routines, mut programs) = (Vec::new(), Vec::new());
        for (id, (program, ops)) in (0..).zip(lists) {
            ops.iter().try_for_each(check_op)?;
            let labels = ops.iter().map(|op| op.name().into()).collect();
            let bases = vec![Base { role: BaseRole::Scratch, bytes: self.bytes }];
            let call = Call {
                routine: RoutineId(id),
                unit: "standalone".into(),
                bindings: vec![Binding::fixed(0)],
                stream: Stream::Compute,
                after: None,
            };
            routines.push(Routine { name: "standalone".into(), phase: Phase::Forward, bases, ops, labels });
            programs.push(Listing { program, chunk: 0, calls: vec![call] });
        }
        let regions = vec![
            Region { category: Category::Scratch, offset: 0, bytes: self.bytes },
            Region { category: Category::Workspace, offset: self.bytes, bytes: WORKSPACE_BYTES },
        ];
        let stage = Stage {
            arena_bytes: self.bytes + WORKSPACE_BYTES,
            regions,
            columns: Vec::new(),
            constants: Vec::new(),
            dropout_keys: Vec::new(),
            max_norm: 0,
            gradient_norm: 0,
            slots: 1,
            buckets: Vec::new(),
            ports: vec![Ports::default()],
            programs,
            pairs: Vec::new(),
        };
        let schedule =
            RateSchedule { decay: Decay::Constant, warmup_steps: 0, total_steps: None, floor: 0.0 };
        let mut body = Body {
            chunk_rows: None,
            routers: Vec::new(),
            task: Default::default(),
            delayed_scales: Vec::new(),
            mesh: Mesh::SINGLE,
            batch: Batch { seq, micro_batch: rows, global_batch: rows, vocab: 0 },
            schedule: Schedule::SINGLE,
            state: State { parameters: Vec::new() },
            optimizer: Optimizer {
                lr: None,
                weight_decay: 0.0,
                beta1: 0.0,
                beta2: 0.0,
                eps: 0.0,
                clip: None,
                schedule,
            },
            routines,
            stages: vec![stage],
            hugging_face: Err("these ops are no model".into()),
            cuda,
        };
        shardwright_codegen::generate(&mut body)?;
        Ok(body)
    }
}
