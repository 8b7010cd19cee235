//! Picks each large BF16 or FP8 GEMM's library algorithm by timing the candidates, once for each shape, card and library.
//! It runs before anything is loaded, and uses the arena for its operands.

use shardwright_plan::cuda::Launch;
use shardwright_plan::{Body, DType, HEAD_ROW_MULTIPLE, Op, Stage, Target, lends};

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
    /// Rounds before those that count, which load the candidates' code.
    untimed: usize,
    rounds: usize,
}

const THOROUGH: Effort = Effort { candidates: usize::MAX, untimed: 1, rounds: 3 };
/// For the many sizes that only masks give a head's chunk, which would otherwise take most of a first start. The larger
/// sizes before them have loaded nearly all of their code.
const BRIEF: Effort = Effort { candidates: 4, untimed: 0, rounds: 1 };

/// A chunk that has more sizes than this is so large that two candidates of each take as long.
const FEW_SIZES: u64 = 16;
/// A candidate that falls this far behind the best, and by more than a launch's delay, is timed no more.
const BEHIND: f32 = 1.06;
const SLACK_MS: f32 = 0.03;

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
            let frame = Frame { call, slot: 0, spared, side: None };
            found.extend(lowering.launches.iter().map(|launch| (launch, frame, Chunk::default(), THOROUGH)));
            if let Op::Head(head) = op {
                let unmasked = Chunk::split(head.x.rows as u32, head.chunk_rows as u32);
                let sizes = head.chunk_rows / HEAD_ROW_MULTIPLE;
                let brief = if sizes > FEW_SIZES { Effort { candidates: 2, ..BRIEF } } else { BRIEF };
                let others = (1..=sizes).rev().map(|tiles| ((tiles * HEAD_ROW_MULTIPLE) as u32, brief));
                for (rows, effort) in unmasked.map(|chunk| (chunk.rows, THOROUGH)).chain(others) {
                    let chunk = Chunk { start: 0, rows };
                    found.extend(lowering.per_chunk.iter().map(|launch| (launch, frame, chunk, effort)));
                }
            }
        }
    }
    found
}

/// Leaves every call of a library ready to launch with its code on the device, and the arena in no particular state.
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
        if let Launch::Attention(op) = launch {
            launcher.prepare_attention(op)?;
        }
        let Launch::Gemm { matmul, chunked, lending } = launch else { continue };
        if lending.is_some() && lends(frame.spared) {
            continue;
        }
        if matmul.scales.as_ref().is_some_and(|own| own.packed.is_some())
            && !Target::of(launcher.gpu.capability).mxfp8
        {
            let why = format!(
                "mxfp8 needs Blackwell, and this is a {}; use fp8(blockwise), or --device cpu",
                launcher.gpu.name
            );
            return Err(DeviceError::Unavailable(why));
        }
        let shape = launcher.shape(&chunk.cut(matmul, *chunked), frame);
        if launcher.gemms.contains_key(&shape) {
            continue;
        }
        let gemm = Gemm::new(&launcher.blas, &shape)?;
        let (candidates, key) = (gemm.algorithms.len(), format!("{setting} {shape:?} {effort:?}"));
        launcher.gemms.insert(shape, gemm);
        let choose = |launcher: &mut Launcher, choice| {
            launcher.gemms.entry(shape).and_modify(|gemm| gemm.chosen = choice);
        };
        let run = |launcher: &mut Launcher, choice| {
            choose(launcher, choice);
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
                let effort = Effort { candidates: candidates.min(effort.candidates), ..effort };
                let choice = fastest(launcher, effort, run)?;
                choose(launcher, choice);
                cache.put(&key, &[choice as u8])?;
                continue;
            }
        };
        run(launcher, choice)?;
    }
    Ok(())
}

/// Candidates take turns, so that a drifting clock favours none.
fn fastest(
    launcher: &mut Launcher,
    Effort { candidates, untimed, rounds }: Effort,
    run: impl Fn(&mut Launcher, usize) -> Result<(), DeviceError>,
) -> Result<usize, DeviceError> {
    let mut totals = Vec::from_iter((0..candidates).map(|choice| (choice, 0f32)));
    for round in 0..untimed + rounds {
        let mut marks = vec![launcher.gpu.mark()?];
        for &(choice, _) in &totals {
            run(launcher, choice)?;
            marks.push(launcher.gpu.mark()?);
        }
        if round < untimed {
            continue;
        }
        for ((_, total), pair) in totals.iter_mut().zip(marks.windows(2)) {
            *total += pair[0].elapsed_ms(&pair[1])?;
        }
        let least = totals.iter().map(|&(_, total)| total).fold(f32::INFINITY, f32::min);
        totals.retain(|&(_, total)| total <= BEHIND * least + SLACK_MS);
    }
    Ok(totals.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(choice, _)| choice))
}

/// Zeros draw less power than real operands, and so rank algorithms differently. These are small in every float type.
fn fill_with_noise(launcher: &Launcher, transfers: &mut Transfers) -> Result<(), DeviceError> {
    let halves = (launcher.arena.bytes / 2).min(1 << 19);
    let noise =
        |index| (shardwright_plan::rounding_noise(1, index)[0] as u16 & 0x81bf | 0x3c00).to_le_bytes();
    transfers.write(&launcher.gpu, &launcher.arena, 0, &(0..halves).flat_map(noise).collect::<Vec<_>>())?;
    launcher.arena.repeat(&launcher.gpu, 2 * halves)
}
