//! A role's loss, MTP modules and bounds, as the plan states them.

use shardwright_plan::task::{Bound, Mtp, Seed, Task};
use shardwright_spec::{Average, Comparison, Loss};

use crate::Context;
use crate::model::task::{loss, replay, rule};
use crate::model::units::Chain;
use crate::passes::reach;

pub fn of(context: &Context, chain: &Chain) -> Task {
    let (role, spec) = (context.role(), context.spec);
    let seed = match role.loss {
        Loss::Formula(ref loss) if loss.average == Average::Sequence => Seed::SequenceMean,
        Loss::Formula(ref loss) if loss.average == Average::Sum => Seed::Sum,
        Loss::CrossEntropy { .. } | Loss::Formula(_) | Loss::Distill(_) => Seed::TokenMean,
        Loss::Dpo { beta } => Seed::Dpo { beta },
        Loss::Custom { .. } => Seed::Caller,
        Loss::None { .. } => Seed::None,
    };
    let metrics = role.metrics(&spec.model);
    let bounds =
        spec.assertions.bounds.iter().filter(|bound| metrics.contains(&bound.metric)).map(|bound| Bound {
            metric: bound.metric.clone(),
            limit: bound.limit,
            below: matches!(bound.comparison, Comparison::Below | Comparison::AtMost),
            equal: matches!(bound.comparison, Comparison::AtMost | Comparison::AtLeast),
        });
    let mtp =
        context.mtp().map(|mtp| Mtp { depth: mtp.depth as u32, weight: mtp.weight, own_mask: mtp.own_mask });
    Task {
        rule: rule(role),
        loss: loss(role),
        seed,
        mtp,
        bounds: bounds.collect(),
        replay: replay(&spec.model, role),
        reach: reach::table(context, chain),
    }
}
