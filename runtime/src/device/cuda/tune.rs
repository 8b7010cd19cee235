//! Picks each large BF16 or FP8 GEMM's library algorithm by timing the candidates, once for each shape, card and library.
//! It runs before anything is loaded, and uses the arena for its operands.

use shardwright_plan::cuda::Launch;
use shardwright_plan::{Body, DType, HEAD_ROW_MULTIPLE, Op, Stage};

use super::blas::Gemm;
use super::launch::{Chunk, Frame, Launcher};
use super::libraries;
use super::steps::spared;
use super::transfer::Transfers;
use crate::base::cache::Cache;
use crate::device::backend::DeviceError;

/// How many of the library's candidates are timed, and how often.
#[derive(Clone, Copy, Debug)]
struct Effort {
    candidates: usize,
    rounds: usize,
}

const THOROUGH: Effort = Effort { candidates: usize::MAX, rounds: 3 };
/// For the many sizes that only masks give a head's chunk, which would otherwise take most of a first start.
const BRIEF: Effort = Effort { candidates: 4, rounds: 1 };

/// Elsewhere the library's first choice stands. A small GEMM takes microseconds either way. FP32 runs without tensor
/// cores, so timing each size of a head's chunk would take a minute.
fn worth_tuning(dtype: DType, flops: f64) -> bool {
    dtype != DType::F32 && flops >= 4e9
}

/// Every GEMM launch of a stage, with each size that a chunk can give it.
fn gemms<'a>(body: &'a Body, stage: &'a Stage, overlap: bool) -> Vec<(&'a Launch, Frame<'a>, Chunk, Effort)> {
    let mut found = Vec::new();
    let calls = stage.programs.iter().flat_map(|one| one.calls.iter().zip(spared(body, &one.calls, overlap)));
    for (call, spared) in calls {
        let routine = call.routine.0 as usize;
        let ops = body.routines[routine].ops.iter().zip(&body.cuda.routines[routine]);
        for ((op, lowering), spared) in ops.zip(spared) {
            let frame = Frame { call, slot: 0, spared };
            found.extend(lowering.launches.iter().map(|launch| (launch, frame, Chunk::default(), THOROUGH)));
            if let Op::Head(head) = op {
                let unmasked = Chunk::split(head.x.rows as u32, head.chunk_rows as u32);
                let others = (1..=head.chunk_rows / HEAD_ROW_MULTIPLE)
                    .map(|tiles| ((tiles * HEAD_ROW_MULTIPLE) as u32, BRIEF));
                for (rows, effort) in unmasked.map(|chunk| (chunk.rows, THOROUGH)).chain(others) {
                    let chunk = Chunk { start: 0, rows };
                    found.extend(lowering.per_chunk.iter().map(|launch| (launch, frame, chunk, effort)));
                }
            }
        }
    }
    found
}

/// Leaves every GEMM ready to launch with its code on the device, and the arena in no particular state.
pub fn prepare_gemms(
    launcher: &mut Launcher,
    transfers: &mut Transfers,
    cache: &Cache,
    body: &Body,
    stage: &Stage,
    overlap: bool,
) -> Result<(), DeviceError> {
    let setting =
        format!("{} {:?} {}", launcher.gpu.name, libraries::cublas_lt()?, launcher.blas.workspace_bytes);
    let mut noisy = false;
    for (launch, frame, chunk, effort) in gemms(body, stage, overlap) {
        let Launch::Gemm { matmul, chunked } = launch else { continue };
        let shape = launcher.shape(&chunk.cut(matmul, *chunked), frame);
        if launcher.gemms.contains_key(&shape) {
            continue;
        }
        let gemm = Gemm::new(&launcher.blas, &shape)?;
        let (candidates, key) = (gemm.algorithms.len(), format!("{setting} {shape:?} {effort:?}"));
        launcher.gemms.insert(shape, gemm);
        let run = |launcher: &mut Launcher, choice| {
            launcher.gemms.entry(shape).and_modify(|gemm| gemm.chosen = choice);
            launcher.launch(launch, frame, chunk)
        };
        let choice = match cache.get(&key).as_deref() {
            _ if body.cuda.deterministic => 0,
            Some(&[choice]) if usize::from(choice) < candidates => usize::from(choice),
            _ if !worth_tuning(matmul.a.dtype, shape.flops()) => 0,
            _ => {
                if !std::mem::replace(&mut noisy, true) {
                    fill_with_noise(launcher, transfers)?;
                }
                let choice = fastest(launcher, candidates.min(effort.candidates), effort.rounds, run)?;
                cache.put(&key, &[choice as u8])?;
                choice
            }
        };
        run(launcher, choice)?;
    }
    Ok(())
}

/// Candidates take turns, so that a drifting clock favours none. The first round loads their code.
fn fastest(
    launcher: &mut Launcher,
    candidates: usize,
    rounds: usize,
    run: impl Fn(&mut Launcher, usize) -> Result<(), DeviceError>,
) -> Result<usize, DeviceError> {
    let mut marks = Vec::new();
    for choice in (0..candidates).cycle().take((1 + rounds) * candidates) {
        run(launcher, choice)?;
        marks.push(launcher.gpu.mark()?);
    }
    let mut totals = vec![0f32; candidates];
    for (turn, pair) in marks[candidates - 1..].windows(2).enumerate() {
        totals[turn % candidates] += pair[0].elapsed_ms(&pair[1])?;
    }
    Ok((0..candidates).min_by(|&a, &b| totals[a].total_cmp(&totals[b])).unwrap_or(0))
}

/// Zeros draw less power than real operands, and so rank algorithms differently. These are small in every float type.
fn fill_with_noise(launcher: &Launcher, transfers: &mut Transfers) -> Result<(), DeviceError> {
    let halves = (launcher.arena.bytes / 2).min(1 << 19);
    let noise =
        |index| (shardwright_plan::rounding_noise(1, index)[0] as u16 & 0x81bf | 0x3c00).to_le_bytes();
    transfers.write(&launcher.gpu, &launcher.arena, 0, &(0..halves).flat_map(noise).collect::<Vec<_>>())?;
    launcher.arena.repeat(&launcher.gpu, 2 * halves)
}
