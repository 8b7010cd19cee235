//! What the executor needs of a device. A back end owns one rank's arena, which starts as zeros, and does all that it
//! is asked in order; only `finish` and `read` wait for it.

use std::ops::Range;
use std::sync::Arc;

use shardwright_plan::task::MAX_HEADS;
use shardwright_plan::{Body, Program, RoutineId, Stage, Work};

pub use crate::base::error::DeviceError;
pub use crate::device::watch::Watch;

pub(crate) fn stage_of(body: &Body, rank: u32) -> Result<&Stage, DeviceError> {
    let stage = body.stages.get((rank / body.mesh.stage_ranks()) as usize);
    stage.ok_or_else(|| DeviceError::Failed(format!("the plan has no rank {rank}")))
}

/// Keeps host memory pinned for as long as it lives.
pub type Pin = Box<dyn Send + Sync>;

/// The start of each range, with its part of `out`.
pub(crate) fn parts_of<'a>(
    ranges: &'a [Range<u64>],
    mut out: &'a mut [u8],
) -> impl Iterator<Item = (u64, &'a mut [u8])> {
    ranges.iter().map(move |range| {
        (range.start, out.split_off_mut(..(range.end - range.start) as usize).expect("`out` holds them all"))
    })
}

/// One run of a program.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub program: Program,
    pub chunk: u32,
    pub slot: u32,
    /// How many of the micro-batch's targets this rank has for the head of each depth.
    pub targets: [u32; MAX_HEADS],
}

/// A port of a slot, sent to or received from rank `peer`.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub work: Work,
    pub peer: u32,
    pub slot: u32,
    pub offset: u64,
    pub bytes: u64,
}

/// One launch of a profile.
#[derive(Clone, Debug)]
pub struct Timing {
    pub routine: RoutineId,
    pub op: usize,
    /// Which of the op's launches.
    pub part: usize,
    pub kernel: String,
    pub seconds: f64,
}

/// What the driver reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceMemory {
    pub device: String,
    pub arena_bytes: u64,
    /// All else in use on the device, by any process.
    pub other_bytes: u64,
}

/// A caller's memory on the device, which stands in for `bytes` from `offset` on, inside the arena or past its end.
#[derive(Clone, Copy, Debug)]
pub struct ExternalBuffer {
    pub offset: u64,
    pub bytes: u64,
    pub address: u64,
}

/// The address of a range that lies wholly in one external buffer.
pub(crate) fn external_address(external: &[ExternalBuffer], offset: u64, bytes: u64) -> Option<u64> {
    external.iter().find_map(|buffer| {
        let within = offset.checked_sub(buffer.offset).filter(|&within| within < buffer.bytes)?;
        (bytes <= buffer.bytes - within).then_some(buffer.address + within)
    })
}

fn lacks<T>(what: &str) -> Result<T, DeviceError> {
    Err(DeviceError::Unavailable(format!("this device cannot {what}")))
}

pub trait Backend: Send {
    /// Copies `bytes` to the arena at `offset`.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), DeviceError>;

    /// Sets `bytes` bytes to `value`. 0xff makes NaNs of every float type.
    fn fill(&mut self, offset: u64, bytes: u64, value: u8) -> Result<(), DeviceError>;

    /// Runs a program's calls.
    fn take(&mut self, turn: Turn) -> Result<(), DeviceError>;

    /// Runs a `Forward` and another slot's `Backward`, which may take turns.
    fn take_pair(&mut self, turns: [Turn; 2]) -> Result<(), DeviceError> {
        turns.into_iter().try_for_each(|turn| self.take(turn))
    }

    /// `take`, on the first chunk.
    fn run(&mut self, program: Program, slot: u32, targets: u32) -> Result<(), DeviceError> {
        self.take(Turn { program, chunk: 0, slot, targets: [targets; MAX_HEADS] })
    }

    /// Takes a sampler's body in place of the one that it was made from. All ranks do so together.
    fn extend(&mut self, _: Arc<Body>) -> Result<(), DeviceError> {
        lacks("generate")
    }

    fn transfer(&mut self, _: Transfer) -> Result<(), DeviceError> {
        Err(DeviceError::alone())
    }

    /// Asks for a range of the arena as it is at this point. `finish` returns it.
    fn fetch(&mut self, offset: u64, bytes: u64) -> Result<(), DeviceError>;

    /// Waits for the device, and returns what was fetched since the last call, in order.
    fn finish(&mut self) -> Result<Vec<Vec<u8>>, DeviceError>;

    /// Waits for a range of the arena. What was fetched stays for `finish`.
    fn read(&mut self, offset: u64, bytes: u64) -> Result<Vec<u8>, DeviceError>;

    /// Waits for several ranges, end to end in `out`.
    fn read_into(&mut self, ranges: &[Range<u64>], out: &mut [u8]) -> Result<(), DeviceError> {
        const PIECE: usize = 1 << 20;
        let pieces =
            parts_of(ranges, out).map(|(start, part)| (start..).step_by(PIECE).zip(part.chunks_mut(PIECE)));
        for (offset, piece) in pieces.flatten() {
            piece.copy_from_slice(&self.read(offset, piece.len() as u64)?);
        }
        Ok(())
    }

    /// Makes `read_into` faster for this memory, on a device where that can be done.
    ///
    /// # Safety
    /// The memory must outlive the pin.
    unsafe fn pin(&mut self, _: &mut [u8]) -> Result<Option<Pin>, DeviceError> {
        Ok(None)
    }

    /// From here to `end_profile`, each launch runs by itself and is timed.
    fn start_profile(&mut self) -> Result<(), DeviceError> {
        Err(DeviceError::Unavailable("only the CUDA device has a profile of its kernels".into()))
    }

    fn end_profile(&mut self) -> Result<Vec<Timing>, DeviceError> {
        Ok(Vec::new())
    }

    /// While there is a watch, each op runs by itself under it. Returns the one before.
    fn watch(&mut self, _: Option<Watch>) -> Result<Option<Watch>, DeviceError> {
        lacks("check each op's results")
    }

    /// Holds these ranges in host memory, and frees the arena. Nothing else may be asked until `reload`. Either does nothing
    /// if it has been done, and changes nothing if memory is short.
    fn offload(&mut self, _kept: &[Range<u64>]) -> Result<(), DeviceError> {
        lacks("offload its memory")
    }

    /// All that was not kept is zeros.
    fn reload(&mut self) -> Result<(), DeviceError> {
        lacks("offload its memory")
    }

    /// Says that the arena's first `bytes` will be used only through external buffers, and that the rest holds nothing yet.
    fn vacate(&mut self, _bytes: u64) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Replaces the external buffers.
    ///
    /// # Safety
    /// Each must be memory of this device that is good for all that is asked of its range, until that work has ended.
    unsafe fn set_external(&mut self, _: &[ExternalBuffer]) -> Result<(), DeviceError> {
        lacks("work in a caller's memory")
    }

    /// Between two ranges that do not overlap.
    fn copy(&mut self, from: u64, to: u64, bytes: u64) -> Result<(), DeviceError> {
        let bytes = self.read(from, bytes)?;
        self.write(to, &bytes)
    }

    /// None where the arena is host memory.
    fn memory(&mut self) -> Result<Option<DeviceMemory>, DeviceError> {
        Ok(None)
    }
}
