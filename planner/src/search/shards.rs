//! What ZeRO leaves of a unit's state on a rank, and what its exchanges take at least.

use shardwright_plan::op::{Collective, CollectiveKind};
use shardwright_plan::{BaseId, DType, Lane, Span, Tensor};

use super::figures::Figures;
use super::space::Point;
use crate::Context;
use crate::cost::time::Prices;

/// Bytes, and then seconds.
#[derive(Clone, Copy, Default)]
pub struct Sharded {
    pub state: f64,
    /// For whole copies of its weights and gradients.
    pub buffers: [f64; 2],
    /// Forward and backward.
    pub gathers: [f64; 2],
    /// In each backward pass.
    pub scatter: f64,
    /// No one call of each pass's gathers takes longer, nor one of the scatter.
    pub longest: [f64; 3],
    /// After the last one.
    pub sums: f64,
    /// In the update.
    pub publish: f64,
}

impl Sharded {
    pub fn of(context: &Context, prices: &Prices, figures: &Figures, point: Point) -> Self {
        let Point { tp, cp, dp, pp, ep, etp, replicas, .. } = point;
        let price = |kind, group: Span, bytes: f64| {
            if group.is_one() || bytes == 0.0 {
                return 0.0;
            }
            let out = Tensor::dense(BaseId(0), 0, DType::F32, 1, bytes as u64 / 4);
            prices.collective_on(&Collective::new(kind, group.into(), None, out), Lane::Communication)
        };
        let mut all = Sharded { state: figures.quantized * f64::from(point.zero < 3), ..Sharded::default() };
        // Weights that are gathered in FP8 are sharded from the first stage on, and travel among a routine's ops.
        let exchanged = !context.spec.precision.fp8_gather;
        // One stage stores a tied bucket once.
        let borrowed = (pp > 1).then_some((figures.borrowed, tp, false));
        let own = [(figures.dense, tp, true), (figures.experts, ep * etp, true)];
        for (buckets, splitting, summed) in own.into_iter().chain(borrowed) {
            let data = tp * cp * dp / splitting;
            let count = if point.zero > 0 { (data / replicas).max(1) } else { 1 };
            let zero = if count > 1 { point.zero } else { 0 };
            let (shards, copies) = (Span::new(splitting, count), Span::new(splitting * count, data / count));
            let ring =
                |applies, bytes| if applies { price(CollectiveKind::AllGather, shards, bytes) } else { 0.0 };
            let [_, gradients, weights] = buckets.stored;
            for (stage, bytes) in [1, 2, if exchanged { 3 } else { 1 }].into_iter().zip(buckets.stored) {
                all.state += if stage <= zero { bytes / f64::from(count) } else { bytes };
            }
            all.buffers[0] += weights * f64::from(exchanged && zero == 3);
            all.buffers[1] += gradients * f64::from(zero >= 2);
            let [forward, backward] = buckets.read.map(|bytes| ring(exchanged && zero == 3, bytes));
            let calls = [forward, backward, ring(zero >= 2, gradients)];
            all.gathers = [0, 1].map(|pass| all.gathers[pass] + calls[pass]);
            all.scatter += calls[2];
            all.longest = [0, 1, 2].map(|at| all.longest[at].max(calls[at]));
            all.publish += ring(exchanged && matches!(zero, 1 | 2), buckets.trained);
            if summed {
                let piece = gradients / f64::from(count);
                all.sums += ring(zero == 1, gradients) + price(CollectiveKind::AllReduce, copies, piece);
            }
        }
        all
    }

    /// Of a pass.
    pub fn exchanges(&self, pass: usize) -> f64 {
        self.gathers[pass] + if pass == 1 { self.scatter } else { 0.0 }
    }
}
