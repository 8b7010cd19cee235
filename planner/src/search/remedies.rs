//! What would do where no layout fits: more GPUs, a leaner state, adapters, or quantised weights. Each is found by a
//! search of its own.

use shardwright_plan::{Layout, MAX_RANKS, Precision};
use shardwright_spec::{Layers, Lora, Selector, Spec};

use super::best::Searcher;
use super::space::Space;
use crate::Error;
use crate::report::sizes;

const LORA_RANK: u64 = 16;
const MOST_GPUS: u32 = 1 << 17;

pub fn remedies(spec: &Spec, searcher: &mut Searcher, space: &Space) -> Result<String, Error> {
    let asked = space.base.gpus;
    let larger = smallest_cluster(searcher, space, MOST_GPUS)?;
    let mut remedies = vec![match &larger {
        Some(layout) => format!("the smallest cluster found to do is {} GPUs, with {}", layout.gpus, sizes(layout)),
        None => "no larger cluster does with the settings that are fixed; free some, shorten seq, or choose a GPU with more memory".into(),
    }];
    let mut lean = space.clone();
    lean.base.state = Precision::Bf16;
    let is_leaner = space.base.state != lean.base.state && space.base.precision == Precision::Bf16;
    let adapted = with_adapters(spec);
    let quantised = crate::layout::base::with_nf4(adapted.as_ref().unwrap_or(spec), &space.base);
    let lora = if adapted.is_some() { format!("--lora {LORA_RANK} ") } else { String::new() };
    let changes = [
        is_leaner.then(|| ("--state bf16".into(), spec, &lean)),
        adapted.as_ref().map(|spec| (format!("--lora {LORA_RANK}"), spec, space)),
        quantised.as_ref().map(|spec| (format!("{lora}--base nf4"), spec, space)),
    ];
    let (mut is_enough, base) = (false, spec.precision.base);
    // Megatron-LM has none of them.
    for (flag, spec, space) in changes.into_iter().flatten().filter(|_| !space.megatron) {
        // It changes the model's answers, so it is offered only where nothing else fits these GPUs.
        if is_enough && spec.precision.base != base {
            continue;
        }
        let (mut searcher, most) =
            (Searcher::new(spec), larger.as_ref().map_or(MOST_GPUS, |one| one.gpus - 1));
        let found = match fitting(&mut searcher, space, asked)? {
            None => smallest_cluster(&mut searcher, space, most)?,
            here => here,
        };
        is_enough |= found.as_ref().is_some_and(|layout| layout.gpus == asked);
        remedies.extend(found.map(|layout| match layout.gpus {
            1 => format!("with {flag} it fits this GPU"),
            gpus if gpus == asked => format!("with {flag} it fits these {gpus} ({})", sizes(&layout)),
            gpus => format!("with {flag} it fits {gpus} ({})", sizes(&layout)),
        }));
    }
    Ok(remedies.join("; "))
}

/// As `--lora` makes it, if it has none and can take them.
fn with_adapters(spec: &Spec) -> Option<Spec> {
    let targets = vec![Selector { layers: Some(Layers::ALL), ..Selector::default() }];
    let lora = Lora { rank: LORA_RANK, alpha: LORA_RANK as f64, dropout: 0.0, targets, train: Vec::new() };
    let mut spec = spec.model.lora.is_none().then(|| spec.clone())?;
    spec.model.lora = Some(lora);
    shardwright_spec::parse("the spec", &shardwright_spec::print(&spec)).ok()
}

fn fitting(searcher: &mut Searcher, space: &Space, gpus: u32) -> Result<Option<Layout>, Error> {
    let mut resized = space.clone();
    resized.base.gpus = gpus;
    Ok(searcher.fastest(&resized, 1)?.best.first().map(|(fitting, _)| fitting.layout.clone()))
}

/// Doubles the cluster until a layout fits, and then tries the sizes below that in steps of an eighth, or of a node.
fn smallest_cluster(searcher: &mut Searcher, space: &Space, most: u32) -> Result<Option<Layout>, Error> {
    let (asked, node_gpus) = (space.base.gpus, space.node_gpus);
    let mut gpus = (asked + 1).next_power_of_two();
    while u64::from(gpus) <= MAX_RANKS && gpus / 2 < most {
        if let Some(layout) = fitting(searcher, space, gpus)? {
            let step = if gpus > node_gpus { (gpus / 8).next_multiple_of(node_gpus) } else { 1 };
            let below = (step..gpus).step_by(step as usize);
            for fewer in below.filter(|&fewer| fewer > asked.max(gpus / 2) && fewer <= most) {
                if let Some(layout) = fitting(searcher, space, fewer)? {
                    return Ok(Some(layout));
                }
            }
            return Ok((gpus <= most).then_some(layout));
        }
        gpus *= 2;
    }
    Ok(None)
}
