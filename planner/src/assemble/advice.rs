//! The nearest layouts that fit, for one that does not. Each is compiled before it is named.

use shardwright_plan::{Layout, MAX_RANKS, Offload, Precision, Recompute};

use crate::assemble::fit::{first, fits};
use crate::base::bytes::human;
use crate::layout::{CHUNK_TOKENS, base, seq_multiple};
use crate::{Context, Draft, Error};

/// Each single change that fits on the same GPUs; or else the first mix of them that does; or else more GPUs.
pub fn nearest(context: &Context) -> Result<String, Error> {
    let (spec, asked) = (context.spec, context.layout);
    let first_fit = |layouts: &mut dyn Iterator<Item = Layout>| {
        for layout in layouts {
            if fits(spec, &layout)? {
                return Ok(Some(layout));
            }
        }
        Ok::<_, Error>(None)
    };
    let largest = |size: u64, layout: &dyn Fn(u64) -> Layout| {
        Ok::<_, Error>(
            first(0..=size - 1, |cut| fits(spec, &layout(size - cut)))?.map(|cut| layout(size - cut)),
        )
    };
    let micro_batch =
        |base: &Layout| largest(base.micro_batch, &|micro_batch| Layout { micro_batch, ..base.clone() });
    let lean_state = if asked.precision == Precision::Bf16 { Precision::Bf16 } else { asked.state };
    let shards = asked.cp * asked.dp > 1;

    let singles = [
        micro_batch(asked)?,
        first_fit(
            &mut [Recompute::Selective, Recompute::Full].into_iter().map(|least| recomputing(asked, least)),
        )?,
        first_fit(&mut (asked.zero + 1..=3).filter(|_| shards).map(|zero| Layout { zero, ..asked.clone() }))?,
        first_fit(&mut (asked.tp > 1).then(|| Layout { sp: true, ..asked.clone() }).into_iter())?,
        first_fit(&mut factors(asked.dp).map(|by| Layout {
            tp: asked.tp * by,
            dp: asked.dp / by,
            ..asked.clone()
        }))?,
        first_fit(&mut factors(asked.dp).map(|by| deeper(asked, by, asked.dp / by)))?,
        first_fit(&mut std::iter::once(Layout { state: lean_state, ..asked.clone() }))?,
    ];
    let singles: Vec<_> = singles.iter().flatten().map(|layout| changes(asked, layout)).collect();
    if !singles.is_empty() {
        return Ok(format!("it fits with {}", singles.join(", or with ")));
    }

    let sharded = Layout { zero: 3, replicas: 1, ..asked.clone() };
    let spread = if shards { &sharded } else { asked };
    let full = recomputing(spread, Recompute::Full);
    let leanest = Layout { state: lean_state, micro_batch: 1, ..full.clone() };
    let multiple = seq_multiple(&spec.model, asked);
    let chunk_tokens = asked.chunk_tokens.or((!context.megatron).then_some(CHUNK_TOKENS));
    let on_the_same: [&dyn Fn() -> Result<Option<Layout>, Error>; 5] = [
        &|| if shards { micro_batch(spread) } else { Ok(None) },
        &|| micro_batch(&full),
        &|| micro_batch(&Layout { chunk_tokens, ..full.clone() }),
        &|| micro_batch(&Layout { state: lean_state, ..full.clone() }),
        &|| largest(asked.seq / multiple, &|count| Layout { seq: count * multiple, ..leanest.clone() }),
    ];
    if let Some(layout) = on_the_same.iter().find_map(|attempt| attempt().transpose()).transpose()? {
        return Ok(format!("it fits with {}", changes(asked, &layout)));
    }

    let base = Layout { micro_batch: 1, ..recomputing(&sharded, Recompute::Full) };
    let factors = (1..MAX_RANKS.ilog2())
        .map(|log| 1 << log)
        .take_while(|&by| u64::from(asked.gpus) * u64::from(by) <= MAX_RANKS);
    let wider = |by| Layout { gpus: asked.gpus * by, dp: asked.dp * by, ..base.clone() };
    let mut larger =
        factors.flat_map(|by| [wider(by), Layout { gpus: asked.gpus * by, ..deeper(&base, by, asked.dp) }]);
    let mut ways = Vec::from_iter(first_fit(&mut larger)?.map(|layout| changes(asked, &layout)));
    let offloaded = Layout { offload: Offload::ALL, micro_batch: 1, ..full.clone() };
    if asked.offload != Offload::ALL && !context.megatron && fits(spec, &offloaded)? {
        let bytes = human(Draft::of(&context.with(&offloaded), None)?.host_bytes());
        ways.push(format!("{}, and {bytes} of host memory for each GPU", changes(asked, &offloaded)));
    }
    // It changes the model's answers, so it comes last.
    if let Some(quantised) = base::with_nf4(spec, asked) {
        for layout in [asked, &Layout { micro_batch: 1, ..full }] {
            if fits(&quantised, layout)? {
                let and = if layout == asked { "" } else { " and " };
                ways.push(format!("base = nf4{and}{}", changes(asked, layout)));
                break;
            }
        }
    }
    Ok(match ways.is_empty() {
        false => format!(
            "no micro-batch or recompute makes it fit on these GPUs; it fits with {}",
            ways.join(", or with ")
        ),
        true => {
            "no micro-batch or recompute makes it fit: freeze parameters, or choose a GPU with more memory"
                .into()
        }
    })
}

fn recomputing(base: &Layout, least: Recompute) -> Layout {
    Layout { recompute: base.recompute.iter().map(|&own| own.max(least)).collect(), ..base.clone() }
}

fn deeper(base: &Layout, by: u32, dp: u32) -> Layout {
    Layout { pp: base.pp * by, dp, stage_layers: Vec::new(), ..base.clone() }
}

/// The first few, above 1.
fn factors(size: u32) -> impl Iterator<Item = u32> {
    (2..=size).filter(move |&by| size.is_multiple_of(by)).take(6)
}

fn changes(asked: &Layout, layout: &Layout) -> String {
    let numbers = |layout: &Layout| {
        let &Layout { gpus, tp, pp, dp, zero, replicas, seq, micro_batch, .. } = layout;
        let sizes = [
            ("gpus", gpus),
            ("tp", tp),
            ("pp", pp),
            ("dp", dp),
            ("zero", zero.into()),
            ("replicas", replicas),
        ];
        sizes
            .map(|(name, size)| (name, u64::from(size)))
            .into_iter()
            .chain([("seq", seq), ("micro_batch", micro_batch)])
    };
    let changed = numbers(layout).zip(numbers(asked)).filter(|(new, old)| new != old);
    let mut changes: Vec<_> = changed.map(|((name, size), _)| format!("{name} = {size}")).collect();
    if layout.sp != asked.sp {
        changes.push("sp = true".into());
    }
    if layout.recompute != asked.recompute {
        let full = layout.recompute.iter().all(|&recompute| recompute == Recompute::Full);
        changes.push(format!("recompute = {}", if full { "full" } else { "selective" }));
    }
    changes.extend(
        layout
            .chunk_tokens
            .filter(|_| asked.chunk_tokens.is_none())
            .map(|size| format!("--chunk-tokens {size}")),
    );
    if layout.offload != asked.offload {
        changes.push("--offload".into());
    }
    if layout.state != asked.state {
        changes.push("state = bf16".into());
    }
    changes.join(" and ")
}
