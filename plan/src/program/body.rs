//! The versioned body: routines over bases, and the stages whose calls bind those bases to an arena.
//! Nothing here grows with the number of ranks or micro-batches.

use serde::{Deserialize, Serialize};

use crate::ops::op::{DelayedScale, DropoutKey, Router};
use crate::ops::task::Task;
use crate::program::cuda;
use crate::{Batch, Bucket, Flow, HfMapping, Mesh, Op, Optimizer, Schedule, Span, State, Work};
use crate::{Column, Share};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Body {
    pub mesh: Mesh,
    pub batch: Batch,
    pub schedule: Schedule,
    pub state: State,
    pub optimizer: Optimizer,
    pub routers: Vec<Router>,
    pub task: Task,
    pub delayed_scales: Vec<DelayedScale>,
    pub routines: Vec<Routine>,
    /// Some ops take their operands' rows so many at a time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chunk_rows: Option<u64>,
    /// One for each pipeline stage. All ranks of a stage run the same calls.
    pub stages: Vec<Stage>,
    /// How the state is named in Hugging Face folders; or why some parameter has no name there.
    pub hugging_face: Result<HfMapping, String>,
    /// The planner leaves this empty, and the code generator fills it.
    pub cuda: cuda::Table,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Once a step, before its first micro-batch.
    Prepare,
    Forward,
    /// Also holds the weight gradients that come with an input's, or that a collective runs beside.
    InputGradient,
    /// Adds to the parameters' gradients in place.
    WeightGradient,
    /// Moves a bucket between ranks: gathers its weights, or clears and sums its gradients.
    Exchange,
    /// The only phase that changes state.
    Update,
}

/// An index into `Body::routines`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RoutineId(pub u32);

/// One phase of one kind of block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routine {
    pub name: String,
    pub phase: Phase,
    pub bases: Vec<Base>,
    pub ops: Vec<Op>,
    /// For each op, what it computes in the model's words, such as `attention.qkv`.
    pub labels: Vec<String>,
}

/// A range of memory that a routine's caller supplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    pub role: BaseRole,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BaseRole {
    /// The weights that the optimizer updates.
    Weights,
    /// Their copies in the compute type, where that differs.
    ComputeWeights,
    Gradients,
    FirstMoments,
    SecondMoments,
    /// Under ZeRO 3, a bucket's weights as ops read them, gathered for one unit's turn.
    GatheredWeights,
    /// Under ZeRO 2 and 3, a bucket's whole gradient from one micro-batch, until it is scattered.
    LocalGradients,
    Input,
    Output,
    InputGradient,
    OutputGradient,
    /// From the forward phase to the gradient phases. Where weight gradients are put off, also all that they read.
    Saved,
    /// From the input-gradient phase to the weight-gradient phase.
    Deferred,
    /// Dead between calls.
    Scratch,
    Batch,
    Constants,
    /// FP8 weights with their factors, from one prepare phase to the next.
    Quantized,
    /// The amaxes of delayed scaling.
    Scales,
    /// The routers', and the keys of dropout, which last for a pass.
    Statistics,
    /// The optimizer's small inputs and results.
    Control,
    /// What a sampler keeps of its sequences from pass to pass.
    Cache,
}

/// Where something lies in the arena. A micro-batch holds a slot from a chunk's forward to its last phase.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    pub offset: u64,
    /// Zero for memory that all slots share.
    #[serde(default, skip_serializing_if = "is_default")]
    pub slot_stride: u64,
    /// A rank's own piece of a whole bucket: the ranks that shard it, and the bytes of a piece.
    #[serde(default, skip_serializing_if = "is_default")]
    pub piece: Option<(Span, u64)>,
    /// For a base in host memory: the buffer on the device where the call finds it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub staged: Option<u64>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Binding {
    pub fn fixed(offset: u64) -> Self {
        Binding { offset, ..Binding::default() }
    }

    /// Where ops find it.
    pub fn at(&self, slot: u32, rank: u32) -> u64 {
        let piece = self.piece.map_or(0, |(ranks, bytes)| u64::from(ranks.index(rank)) * bytes);
        self.staged.unwrap_or(self.home(slot)) + piece
    }

    /// Where it is kept, with all its pieces.
    pub fn home(&self, slot: u32) -> u64 {
        self.offset + self.slot_stride * u64::from(slot)
    }

    /// The bytes from there on that any rank may touch, in a base of `bytes`.
    pub fn span(&self, bytes: u64) -> u64 {
        self.piece.map_or(bytes, |(ranks, piece)| piece.saturating_mul(ranks.size.into()))
    }
}

/// Each runs its calls in order. A program starts once both have ended the one before. Collectives on one group but
/// on different streams are unrelated, and need a communicator each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    #[default]
    Compute,
    /// Runs no GEMM, since the library's workspace is the other stream's.
    Communication,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub routine: RoutineId,
    /// The part of the model, such as `layers.3`.
    pub unit: String,
    /// One for each of the routine's bases.
    pub bindings: Vec<Binding>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stream: Stream,
    /// An earlier call of the program, on the other stream, that must end before this one starts.
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Option<u32>,
}

/// A list of calls that the schedule runs as a whole. Running its calls one after another is always right.
///
/// The gradients of a step are summed over ranks exactly once: by `Reduce`, or else by running each chunk's last
/// micro-batch through its `closing` program, which does the same under the backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    Prepare,
    /// Up to the chunk's output, or the head's input.
    Forward,
    /// After `Forward`: the head without gradients. Writes the result columns.
    Score,
    /// After `Forward`: the head, which writes the result columns, then both gradient phases of each unit.
    Backward,
    /// `Backward` in two, on a stage that puts its weight gradients off. The head's unit runs whole in the first.
    InputGradient,
    WeightGradient,
    LastBackward,
    LastWeightGradient,
    Reduce,
    /// Sums tied gradients between their stages, clips, updates, and gathers what ZeRO 1 and 2 updated in pieces.
    Update,
    /// A `Sampler`'s pass. Its chunk is the index of its size.
    Decode,
}

impl Program {
    /// Those of a training step.
    pub const ALL: [Program; 10] = [
        Program::Prepare,
        Program::Forward,
        Program::Score,
        Program::Backward,
        Program::InputGradient,
        Program::WeightGradient,
        Program::LastBackward,
        Program::LastWeightGradient,
        Program::Reduce,
        Program::Update,
    ];

    /// Whether it runs on a chunk and a slot. The others take 0 for both.
    pub fn is_per_micro_batch(self) -> bool {
        !matches!(self, Program::Prepare | Program::Reduce | Program::Update | Program::Decode)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub program: Program,
    pub chunk: u32,
    pub calls: Vec<Call>,
}

/// A buffer in a slot that passes whole to or from the rank with the same coordinates on a neighbouring stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub at: Binding,
    pub bytes: u64,
}

/// How a chunk meets its neighbours. The model's ends have no ports, and gradients have none above frozen parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ports {
    pub input: Option<Port>,
    pub output: Option<Port>,
    /// May lie where `output` does, which has left before its gradient can arrive.
    pub output_gradient: Option<Port>,
    pub input_gradient: Option<Port>,
}

impl Ports {
    pub fn of(&self, work: Work) -> Option<Port> {
        match work {
            Work::Run(_) => None,
            Work::Receive(Flow::Activations) => self.input,
            Work::Send(Flow::Activations) => self.output,
            Work::Receive(Flow::Gradients) => self.output_gradient,
            Work::Send(Flow::Gradients) => self.input_gradient,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// The one allocation of a rank on its device. It starts as zeros.
    pub arena_bytes: u64,
    /// In order, and covering the arena exactly. Those that follow lie in host memory, which starts as zeros too.
    pub regions: Vec<Region>,
    /// As the schedule needs. Any chunk can use any slot.
    pub slots: u32,
    pub buckets: Vec<Bucket>,
    /// The columns that this stage's ops use. The host writes them to the slot before each `Forward`.
    pub columns: Vec<ColumnPlace>,
    pub constants: Vec<Constant>,
    /// The host writes them before each pass.
    pub dropout_keys: Vec<DropoutKey>,
    /// Where the host writes `ClipScale`'s `max_norm` before `Update`. A norm of infinity clips nothing.
    pub max_norm: u64,
    /// Where `Update` leaves the gradient norm (F32), which is the same on all ranks.
    pub gradient_norm: u64,
    /// One for each chunk.
    pub ports: Vec<Ports>,
    /// A program that is not listed does nothing.
    pub programs: Vec<Listing>,
    /// For a schedule that pairs passes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pairs: Vec<crate::Pair>,
}

impl Stage {
    pub fn calls(&self, program: Program, chunk: u32) -> &[Call] {
        let found = self.programs.iter().find(|listing| (listing.program, listing.chunk) == (program, chunk));
        found.map_or(&[], |listing| &listing.calls)
    }

    /// What stands in for `program` on a step's last micro-batch, if `Reduce` is not to run.
    pub fn closing(&self, program: Program, chunk: u32) -> Program {
        let last = match program {
            Program::Backward => Program::LastBackward,
            Program::WeightGradient => Program::LastWeightGradient,
            other => other,
        };
        if self.calls(last, chunk).is_empty() { program } else { last }
    }

    /// Whether a program can end before its communication has: it is a closing one, and sends only the sums of gradients,
    /// which nothing touches until the update. Waiting for them would hold up the whole pipeline, a chunk at a time.
    pub fn leaves_sums_running(&self, program: Program, chunk: u32) -> bool {
        let plain = match program {
            Program::LastBackward => Program::Backward,
            Program::LastWeightGradient => Program::WeightGradient,
            _ => return false,
        };
        self.host_bytes() == 0 && self.calls(plain, chunk).iter().all(|call| call.stream == Stream::Compute)
    }

    pub fn host_bytes(&self) -> u64 {
        self.regions.last().map_or(0, |last| (last.offset + last.bytes).saturating_sub(self.arena_bytes))
    }

    pub fn is_on_host(&self, region: &Region) -> bool {
        region.offset >= self.arena_bytes
    }

    pub fn regions_of(&self, category: Category) -> impl Iterator<Item = &Region> {
        self.regions.iter().filter(move |region| region.category == category)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    pub category: Category,
    pub offset: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Category {
    Weights,
    ComputeWeights,
    Quantized,
    Gradients,
    Moments,
    /// Whole copies of sharded buckets. Dead between programs.
    Gathered,
    /// Copies of what is kept in host memory. Dead between programs.
    Staging,
    /// Live for as long as a micro-batch holds its slot.
    Activations,
    /// Dead between programs.
    Scratch,
    Batch,
    Constants,
    Statistics,
    Scales,
    Control,
    /// The GEMM library's workspace: at most one region, whose size is the cap.
    Workspace,
}

/// Memory that the host fills once, when it loads the plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "constant", rename_all = "snake_case")]
pub enum Constant {
    /// F32 `[positions, 2 * frequencies]`: `factor cos(p f)` for each frequency, then `factor sin(p f)`.
    /// The product `p f` is rounded to FP32 first, as transformers does.
    /// With `long`, as many rows again follow, of those frequencies.
    RopeTable {
        offset: u64,
        positions: u64,
        frequencies: Vec<f32>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        long: Vec<f32>,
        factor: f32,
    },
}

impl Constant {
    pub fn rows(&self) -> u64 {
        let Constant::RopeTable { positions, long, .. } = self;
        positions.saturating_mul(if long.is_empty() { 1 } else { 2 })
    }
}

/// A column over the places of `share` alone. Orders and `TargetPlace` count from the share's first place, and the
/// targets are those of its places. `Position` and `Remaining` keep their values, and token ids are never local.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnPlace {
    pub column: Column,
    pub share: Share,
    pub at: Binding,
}
