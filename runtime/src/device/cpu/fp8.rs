//! FP8 as the GPU rounds it. A product widens its operands, with their factors, and is then an ordinary one.

use float8::{F8E4M3, F8E5M2};
use rayon::prelude::*;
use shardwright_plan::DType;
use shardwright_plan::op::{Cast, Fp8, Norm, Quantized, Scaling, Shard, Source, fp8_scale};

use super::formula::plain;
use super::matmul::matmul;
use super::memory::{View, piece};
use super::norm;
use super::sums::rows_of;
use super::tile::Tile;

#[inline(never)]
pub fn widen_fp8(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    let widen = |byte| {
        if dtype == DType::E4m3 { F8E4M3::from_bits(byte).to_f32() } else { F8E5M2::from_bits(byte).to_f32() }
    };
    values.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = widen(byte));
}

/// To nearest even, and saturating.
#[inline(never)]
pub fn narrow_fp8(dtype: DType, values: &[f32], bytes: &mut [u8]) {
    let narrow =
        |x| if dtype == DType::E4m3 { F8E4M3::from_f32(x).to_bits() } else { F8E5M2::from_f32(x).to_bits() };
    bytes.iter_mut().zip(values).for_each(|(byte, &value)| *byte = narrow(value));
}

/// By its bits, under which NaN is above infinity.
pub fn magnitude(values: &[f32]) -> u32 {
    values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0)
}

pub fn run(op: &Fp8<View>, rank: u32) {
    match *op {
        Fp8::Measure { ref source, amax, recomputed } => measure(source, [amax, recomputed], false),
        Fp8::Quantize { ref source, cast: ref first, ref recomputed } => with_results(source, |results| {
            [Some(first), recomputed.as_ref()]
                .into_iter()
                .flatten()
                .zip(results)
                .for_each(|(how, &x)| cast(how, x));
        }),
        Fp8::Transpose { x, out, .. } => {
            transpose(x.values.columns(0..out.values.rows()), out.values);
            transpose(x.factors.columns(0..out.factors.rows()), out.factors);
        }
        Fp8::Widen { x, out } => widened(x.values, Scaling::Tensor, x.factors).store(out),
        Fp8::Attention(ref op) => super::fp8_attention::forward(op, rank),
        Fp8::MeasurePiece { shard, x, amaxes } => {
            let (mut most, mut run) = (vec![0.0; amaxes.cols()], [0.0; 128]);
            for (at, scale) in runs(shard, x, rank) {
                x.load(0, at, &mut run);
                most[scale] = f32::from_bits(magnitude(&run).max(magnitude(&most[scale..=scale])));
            }
            amaxes.store(0, 0, &most);
        }
        Fp8::QuantizePiece { shard, power_of_two, x, amaxes, seen, out } => {
            seen.iter().for_each(|&seen| raise(seen, x, seen.get(0, 0)));
            quantize_piece(shard, power_of_two, [x, amaxes], out, rank);
        }
        Fp8::GatedMatmul { ref formula, raises, ref product, result, amax } => {
            matmul(product);
            plain(formula, &product.out.halves(), &[result]);
            raise(amax, result, kept(amax, raises));
        }
        Fp8::GatedQuantize { ref formula, ref product, power_of_two, result } => {
            matmul(product);
            let source =
                Source::Formula { formula: formula.clone(), inputs: product.out.halves().into(), parts: 1 };
            let how = Cast {
                scaling: Scaling::Runs128,
                power_of_two,
                amax: None,
                seen: None,
                plain: Some(result),
                transposed: None,
            };
            with_results(&source, |results| cast(&how, results[0]));
        }
        Fp8::MatmulMeasure { ref formula, raises, ref product, gate_up, amax, recomputed } => {
            matmul(product);
            let [gate, up] = gate_up.halves();
            measure(
                &Source::Formula { formula: formula.clone(), inputs: vec![gate, up, product.out], parts: 2 },
                [Some(amax), recomputed],
                raises,
            );
        }
    }
}

/// A BF16 matrix in a tile's memory.
pub fn bf16_in(tile: &mut Tile, rows: usize, cols: usize) -> View<'_> {
    tile.shape(rows, cols.div_ceil(2)).view().carve(0, DType::Bf16, rows, cols)
}

/// Calls `then` with the source's matrix, and what it gives again. They come from the kernels of its op.
fn with_results(source: &Source<View>, then: impl FnOnce(&[View])) {
    let (first, mut room) = (*source.inputs()[0], [Tile::default(), Tile::default()]);
    let (rows, cols) = (first.rows(), first.cols());
    let mut room = room.iter_mut();
    let mut matrix = |cols| bf16_in(room.next().expect("a source has at most two results"), rows, cols);
    let out = if let Source::Matrix { x } = *source { x } else { matrix(source.parts() as usize * cols) };
    match *source {
        Source::Matrix { .. } => {}
        Source::Norm { kind, eps, x, weight, bias, .. } => {
            norm::norm(&Norm { kind, eps, x, weight, bias, addend: None, gate: None, out })
        }
        Source::Formula { ref formula, ref inputs, parts } => {
            let recomputed = (formula.outputs.len() as u64 > parts).then(|| matrix(cols));
            let parts = (0..parts as usize).map(|part| out.columns(part * cols..(part + 1) * cols));
            plain(formula, inputs, &Vec::from_iter(parts.chain(recomputed)));
            return then(&Vec::from_iter([out].into_iter().chain(recomputed)));
        }
    }
    then(&[out])
}

/// What an amax is at least, once it is measured.
fn kept(amax: View, raises: bool) -> f32 {
    if raises { amax.get(0, 0) } else { 0.0 }
}

fn measure(source: &Source<View>, amaxes: [Option<View>; 2], raises: bool) {
    // The norm's kernel finds its statistics each time.
    if let Source::Norm { stats, .. } = source {
        stats.zero();
    }
    if amaxes[0].is_some() {
        with_results(source, |results| {
            amaxes
                .into_iter()
                .flatten()
                .zip(results)
                .for_each(|(amax, &x)| raise(amax, x, kept(amax, raises)))
        });
    }
}

/// Sets `amax` to that of `x`, or to `least` if that is more.
pub fn raise(amax: View, x: View, least: f32) {
    let rows =
        rows_of(x).map_init(Tile::default, |tile, row| magnitude(tile.load(x.row_range(row..row + 1))));
    amax.store(0, 0, &[f32::from_bits(rows.max().unwrap_or(0).max(magnitude(&[least])))]);
}

pub fn cast(how: &Cast<View>, x: View) {
    how.seen.iter().for_each(|&seen| raise(seen, x, seen.get(0, 0)));
    how.plain.iter().for_each(|&out| quantize(how, x, false, out));
    how.transposed.iter().for_each(|&out| quantize(how, x, true, out));
}

fn quantize(how: &Cast<View>, x: View, transpose: bool, Quantized { values: out, factors }: Quantized<View>) {
    let (scaling, scale) = (how.scaling, |amax| fp8_scale(out.dtype(), amax, how.power_of_two));
    let own_scale = |values: &[f32]| scale(f32::from_bits(magnitude(values)));
    let whole = how.amax.map(|amaxes| own_scale(Tile::default().load(amaxes)));
    factors.zero();
    whole.iter().for_each(|scale| factors.store(0, 0, &[1.0 / scale]));
    let (width, cols) = (scaling.run() as usize, if transpose { x.rows() } else { x.cols() });
    let runs = out.cols() / width;
    (0..out.rows().div_ceil(128) * runs).into_par_iter().for_each_init(Tile::default, |tile, task| {
        let (rows, run) = (piece(task / runs, 128, out.rows()), task % runs);
        let own = piece(run, width, cols);
        let tile = if transpose {
            tile.load_transposed(x.block(own.clone(), rows.clone()))
        } else {
            tile.load(x.block(rows.clone(), own.clone()))
        };
        let shared = whole.or((scaling == Scaling::Tiles).then(|| own_scale(tile)));
        for (row, values) in rows.zip(tile.chunks_exact(own.len())) {
            let (scale, mut scaled) = (shared.unwrap_or_else(|| own_scale(values)), [0.0; 128]);
            scaled.iter_mut().zip(values).for_each(|(scaled, value)| *scaled = value * scale);
            out.store(row, run * width, &scaled[..width]);
            if whole.is_none() {
                let (down, across) = scaling.place(row, run);
                factors.store(down, across, &[1.0 / scale]);
            }
        }
    });
}

/// Where each 128 elements of a rank's piece start, and the index of their factor.
fn runs(shard: Shard, piece: View, rank: u32) -> impl Iterator<Item = (usize, usize)> {
    let (first, cols) = (shard.shards.index(rank) as usize * piece.cols(), shard.cols as usize);
    let factor_cols = shard.scaling.factors(shard.rows, shard.cols).1 as usize;
    (0..piece.cols()).step_by(128).map(move |at| {
        let (down, across) = shard.scaling.place((first + at) / cols, (first + at) % cols / 128);
        (at, down * factor_cols + across)
    })
}

fn quantize_piece(shard: Shard, power_of_two: bool, [x, amaxes]: [View; 2], out: Quantized<View>, rank: u32) {
    let (mut tile, mut run) = (Tile::default(), [0.0; 128]);
    let scale = |all: &[f32]| fp8_scale(DType::E4m3, f32::from_bits(magnitude(all)), power_of_two);
    let scales: Vec<_> = tile.load_transposed(amaxes).chunks(amaxes.rows()).map(scale).collect();
    for (at, index) in runs(shard, x, rank) {
        x.load(0, at, &mut run);
        out.values.store(0, at, &run.map(|value| value * scales[index]));
    }
    out.factors.zero();
    for (row, scales) in scales.chunks(out.factors.cols()).enumerate() {
        let real = scales.iter().take(shard.cols.div_ceil(128) as usize);
        out.factors.store(row, 0, &real.map(|scale| 1.0 / scale).collect::<Vec<_>>());
    }
}

/// `out` may be wider than `x` is high, and gets zeros there.
fn transpose(x: View, out: View) {
    out.zero();
    (0..x.cols().div_ceil(64)).into_par_iter().for_each_init(Tile::default, |tile, task| {
        let rows = piece(task, 64, x.cols());
        let tile = tile.load_transposed(x.columns(rows.clone()));
        rows.zip(tile.chunks_exact(x.rows())).for_each(|(row, values)| out.store(row, 0, values));
    });
}

/// The numbers that a quantised matrix stands for.
pub fn widened(x: View, scaling: Scaling, factors: View) -> Tile {
    let mut tile = Tile::default();
    tile.shape(x.rows(), x.cols()).par_chunks_mut(x.cols()).enumerate().for_each(|(row, values)| {
        x.load(row, 0, values);
        for (run, values) in values.chunks_mut(scaling.run() as usize).enumerate() {
            let (down, across) = scaling.place(row, run);
            let factor = factors.get(down, across);
            values.iter_mut().for_each(|value| *value *= factor);
        }
    });
    tile
}
