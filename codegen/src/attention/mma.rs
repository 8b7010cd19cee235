//! Attention in BF16 on the tensor cores that every card has: for other cards than Hopper, for heads above 256,
//! and for folded queries that fill no whole tiles.

use serde_json::{Value, json};
use shardwright_plan::Tensor;
use shardwright_plan::cuda::{Arg, Launch};
use shardwright_plan::op::{Attention, AttentionGrad, AttentionShape, Mask};

use super::{for_queries, last_arguments, value_dim};
use crate::Error;
use crate::base::kernels::{Kernels, Setting, Source, blocks, pointer, unsupported, view};

pub const SUMMARY: &str = "fused attention on tensor cores (mma)";

/// A block's own rows, its partners' rows at a time, and how many tiles of those it holds; the fastest first.
const TILINGS: [[u64; 3]; 6] =
    [[128, 64, 2], [128, 32, 2], [64, 32, 2], [64, 32, 1], [64, 16, 1], [32, 16, 1]];
/// The most columns of results that a thread has the registers for.
const SUMMED_COLS: u64 = 256;

/// What all the kernels of an op read.
struct Shared<'a> {
    constants: &'a Value,
    shape: &'a AttentionShape,
    dropout: &'a Option<Mask>,
    /// Q, K, V and the output's gradient.
    inputs: [&'a Tensor; 4],
    stats: &'a Tensor,
    deltas: Option<Tensor>,
    sinks: Option<Tensor>,
    shares: u64,
    setting: Setting,
}

impl Shared<'_> {
    /// `results` are the sums by the scores' gradients, and by the probabilities.
    fn launches(
        &self,
        role: &str,
        limits: &Tensor,
        results: [Option<Tensor>; 2],
        kernels: &mut Kernels,
    ) -> Result<Vec<Launch>, Error> {
        let (shape, [q, k, v, dy]) = (self.shape, self.inputs);
        let [first, second] =
            [shape.head_dim, value_dim(shape, v)].map(|width| 2 * (width.next_multiple_of(16) + 8));
        let own_row = first + if results[0].is_some() { second } else { 0 };
        let bytes = |[own, other, stages]: [u64; 3]| own * own_row + stages * other * (first + second);
        let room = u64::from(self.setting.target.shared_bytes);
        let Some(tiling @ [own, other, stages]) = TILINGS.into_iter().find(|&tiling| bytes(tiling) <= room)
        else {
            return unsupported("its heads are too wide for this card's shared memory");
        };
        let (rows, heads, seq) = match role {
            "keys" => (k.rows, shape.kv_heads * self.shares, self.setting.seq),
            _ => (q.rows, shape.heads, for_queries(shape, q, self.setting.seq)),
        };
        let segments = if seq.is_multiple_of(own) && rows.is_multiple_of(seq) { rows / seq } else { 1 };
        let [by_slope, by_probability] = results.map(|result| view(&result.unwrap_or(*q)));
        let mut args = self.inputs.map(pointer).to_vec();
        args.extend(results.map(Arg::Pointer));
        args.extend([pointer(limits), pointer(self.stats), Arg::Pointer(self.deltas)]);
        args.extend(self.sinks.iter().map(pointer).chain(last_arguments(shape, self.dropout)));
        let widths = [shape.head_dim, value_dim(shape, v)];
        let widest =
            widths.into_iter().zip(results).filter_map(|(width, result)| result.and(Some(width))).max();
        let launch = |left: u64| {
            let [slope_cols, probability_cols] =
                widths.map(|width| width.saturating_sub(left).min(SUMMED_COLS));
            let source = Source::new("attention_mma", self.constants.clone())
                .named(&format!("attention_mma_{role}"))
                .threads(2 * own as u32)
                .shared_bytes(bytes(tiling) as u32)
                .with(json!({
                    "role": role, "own": own, "other": other, "stages": stages, "shared_bytes": bytes(tiling),
                    "segments": segments, "shares": self.shares, "dy": view(dy),
                    "by_slopes": results[0].is_some(), "by_slope": by_slope,
                    "by_probabilities": results[1].is_some(), "by_probability": by_probability,
                    "left": left, "slope_cols": slope_cols, "probability_cols": probability_cols,
                }));
            kernels.launch(source, blocks(rows.div_ceil(own) * heads, 1)?, args.clone())
        };
        (0..widest.unwrap_or(0)).step_by(SUMMED_COLS as usize).map(launch).collect()
    }
}

pub fn forward(
    op: &Attention,
    constants: &Value,
    setting: Setting,
    kernels: &mut Kernels,
) -> Result<Vec<Launch>, Error> {
    let Attention { shape, dropout, positions, q, k, v, sinks, out, stats } = op;
    let shared = Shared {
        constants,
        shape,
        dropout,
        inputs: [q, k, v, out],
        stats,
        deltas: None,
        sinks: *sinks,
        shares: 1,
        setting,
    };
    shared.launches("forward", positions, [None, Some(*out)], kernels)
}

/// `dk` and `dv` have a head for each share of a key head's queries.
pub fn gradient(
    op: &AttentionGrad,
    [dk, dv]: [Tensor; 2],
    constants: &Value,
    setting: Setting,
    kernels: &mut Kernels,
) -> Result<Vec<Launch>, Error> {
    let AttentionGrad { shape, dropout, q, k, v, dy, stats, .. } = op;
    let (deltas, shares) = (Some(op.scratch), op.shares());
    let shared = Shared {
        constants,
        shape,
        dropout,
        inputs: [q, k, v, dy],
        stats,
        deltas,
        sinks: None,
        shares,
        setting,
    };
    let of_keys = match shape.head_dim + value_dim(shape, v) <= SUMMED_COLS {
        true => vec![[Some(dk), Some(dv)]],
        false => vec![[Some(dk), None], [None, Some(dv)]],
    };
    let mut launches = shared.launches("queries", &op.positions, [Some(op.dq), None], kernels)?;
    for results in of_keys {
        launches.extend(shared.launches("keys", &op.remaining, results, kernels)?);
    }
    Ok(launches)
}
