//! Attention in BF16 on the tensor cores that every card has: for other cards than Hopper, for heads above 256,
//! and for folded queries that fill no whole tiles.

use serde_json::{Value, json};
use shardwright_plan::Tensor;
use shardwright_plan::cuda::{Arg, Blocks, Launch};
use shardwright_plan::op::{Attention, AttentionGrad, AttentionShape};

use super::{for_queries, last_arguments, padded, value_dim};
use crate::Error;
use crate::base::kernels::{Kernels, Setting, Source, blocks, pointer, unsupported, view};

pub const SUMMARY: &str = "fused attention on tensor cores (mma)";

/// The most columns of results that a thread has the registers for.
const SUMMED_COLS: u64 = 256;

/// A block's own rows, its partners' rows at a time, and its threads.
type Tiling = [u64; 3];

/// The bytes of a tile's row.
fn row_bytes(width: u64) -> u64 {
    2 * (width.next_multiple_of(16) + 8)
}

/// The most partners at a time whose scores a thread has the registers for, beside heads of this width.
fn partners(width: u64) -> u64 {
    if width <= 64 { 128 } else { 64 }
}

/// The first of `choices` that fits the card, and its bytes.
fn fitting<T: Copy>(choices: &[T], bytes: impl Fn(T) -> u64, setting: Setting) -> Result<(T, u64), Error> {
    let fits = |&(_, bytes): &(T, u64)| bytes <= setting.target.shared_bytes.into();
    let found = choices.iter().map(|&choice| (choice, bytes(choice))).find(fits);
    found.map_or_else(|| unsupported("its heads are too wide for this card's shared memory"), Ok)
}

/// The rows that blocks own.
#[derive(Clone, Copy)]
struct Owners {
    are_keys: bool,
    rows: u64,
    heads: u64,
    seq: u64,
    shares: u64,
}

impl Owners {
    fn queries(shape: &AttentionShape, q: &Tensor, setting: Setting) -> Self {
        Owners {
            are_keys: false,
            rows: q.rows,
            heads: shape.heads,
            seq: for_queries(shape, q, setting.seq),
            shares: 1,
        }
    }

    fn keys(op: &AttentionGrad, Setting { seq, .. }: Setting) -> Self {
        let shares = op.shares();
        Owners { are_keys: true, rows: op.k.rows, heads: op.shape.kv_heads * shares, seq, shares }
    }

    fn tiled(
        self,
        source: Source,
        ([own, other, threads], bytes): (Tiling, u64),
    ) -> Result<(Source, Blocks), Error> {
        let Owners { are_keys, rows, heads, seq, shares } = self;
        let segments = if seq.is_multiple_of(own) && rows.is_multiple_of(seq) { rows / seq } else { 1 };
        let source = source.threads(threads as u32).shared_bytes(bytes as u32).with(json!({
            "owns_keys": are_keys, "own": own, "other": other, "threads": threads, "shared_bytes": bytes,
            "segments": segments, "shares": shares,
        }));
        Ok((source, blocks(rows.div_ceil(own) * heads, 1)?))
    }
}

pub fn forward(
    op: &Attention,
    constants: &Value,
    setting: Setting,
    kernels: &mut Kernels,
) -> Result<Vec<Launch>, Error> {
    let Attention { shape, dropout, positions, q, k, v, sinks, out, stats, .. } = op;
    let value = value_dim(shape, v);
    let [key_row, value_row] = [shape.head_dim, value.min(SUMMED_COLS)].map(row_bytes);
    // A warp that has the registers for 32 queries reads the keys half as often.
    let warp = if 2 * value <= SUMMED_COLS { 32 } else { 16 };
    let choices = [[128, partners(shape.head_dim.max(value))], [128, 32], [64, 32], [64, 16], [32, 16]]
        .map(|[own, other]| [own, other, 32 * own / warp]);
    let tiling = fitting(&choices, |[own, other, _]| (own + other) * key_row + other * value_row, setting)?;
    let operands = [q, k, v, out, positions, stats].into_iter().chain(sinks).map(pointer);
    let args: Vec<_> = operands.chain(last_arguments(shape, dropout)).collect();
    let launch = |left: u64| {
        let source = Source::new("attention_mma", constants.clone())
            .with(json!({ "left": left, "cols": (value - left).min(SUMMED_COLS) }));
        let (source, grid) = Owners::queries(shape, q, setting).tiled(source, tiling)?;
        kernels.launch(source, grid, args.clone())
    };
    (0..value).step_by(SUMMED_COLS as usize).map(launch).collect()
}

/// `dk` and `dv` have a head for each share of a key head's queries.
pub fn gradient(
    op: &AttentionGrad,
    [dk, dv]: [Tensor; 2],
    constants: &Value,
    setting: Setting,
    kernels: &mut Kernels,
) -> Result<Vec<Launch>, Error> {
    let AttentionGrad { shape, dropout, remaining, q, k, v, dy, dq, stats, scratch, .. } = op;
    let widths = [shape.head_dim, value_dim(shape, v)];
    if !op.is_one_mma_kernel(setting.deterministic) {
        let of_keys = match widths[0] + widths[1] <= SUMMED_COLS {
            true => vec![[Some(dk), Some(dv)]],
            false => vec![[Some(dk), None], [None, Some(dv)]],
        };
        let mut launches = split(op, false, [Some(*dq), None], constants, setting, kernels)?;
        for results in of_keys {
            launches.extend(split(op, true, results, constants, setting, kernels)?);
        }
        return Ok(launches);
    }
    let width = padded(widths[0].max(widths[1]));
    let own = if 2 * width <= SUMMED_COLS { 128 } else { 64 };
    let bytes =
        |[own, other, _]: Tiling| 2 * (own + other) * row_bytes(width) + 8 * other + own * row_bytes(other);
    let tiling = fitting(&[partners(width), 64, 32, 16].map(|other| [own, other, 256]), bytes, setting)?;
    let source = Source::new("attention_mma_grad", constants.clone())
        .with(json!({ "width": width, "dy": view(dy), "dq": view(dq), "dk": view(&dk), "dv": view(&dv) }));
    let (source, grid) = Owners::keys(op, setting).tiled(source, tiling)?;
    let operands = [q, k, v, dy, dq, &dk, &dv, remaining, stats, scratch].map(pointer);
    Ok(vec![kernels.launch(
        source,
        grid,
        operands.into_iter().chain(last_arguments(shape, dropout)).collect(),
    )?])
}

/// The keys' side or the queries'. `results` are the sums by the scores' gradients, and by the probabilities.
fn split(
    op: &AttentionGrad,
    of_keys: bool,
    results: [Option<Tensor>; 2],
    constants: &Value,
    setting: Setting,
    kernels: &mut Kernels,
) -> Result<Vec<Launch>, Error> {
    let AttentionGrad { shape, dropout, q, k, v, dy, stats, scratch, .. } = op;
    let (name, owners, limits) = match of_keys {
        true => ("attention_mma_keys", Owners::keys(op, setting), &op.remaining),
        false => ("attention_mma_queries", Owners::queries(shape, q, setting), &op.positions),
    };
    let widths = [shape.head_dim, value_dim(shape, v)];
    let [first, second] = widths.map(row_bytes);
    let own_row = first + if results[0].is_some() { second } else { 0 };
    let choices = [[128, 64, 2], [128, 32, 2], [64, 32, 2], [64, 32, 1], [64, 16, 1], [32, 16, 1]];
    let ([own, other, stages], bytes) =
        fitting(&choices, |[own, other, stages]| own * own_row + stages * other * (first + second), setting)?;
    let [by_slope, by_probability] = results.map(|result| view(&result.unwrap_or(*q)));
    let mut args = [q, k, v, dy].map(pointer).to_vec();
    args.extend(results.map(Arg::Pointer));
    args.extend([limits, stats, scratch].map(pointer).into_iter().chain(last_arguments(shape, dropout)));
    let widest = widths.into_iter().zip(results).filter_map(|(width, result)| result.and(Some(width))).max();
    let launch = |left: u64| {
        let [slope_cols, probability_cols] = widths.map(|width| width.saturating_sub(left).min(SUMMED_COLS));
        let source = Source::new("attention_mma_split", constants.clone()).named(name).with(json!({
            "stages": stages, "dy": view(dy), "left": left, "slope_cols": slope_cols, "probability_cols": probability_cols,
            "by_slopes": results[0].is_some(), "by_slope": by_slope,
            "by_probabilities": results[1].is_some(), "by_probability": by_probability,
        }));
        let (source, grid) = owners.tiled(source, ([own, other, 2 * own], bytes))?;
        kernels.launch(source, grid, args.clone())
    };
    (0..widest.unwrap_or(0)).step_by(SUMMED_COLS as usize).map(launch).collect()
}
