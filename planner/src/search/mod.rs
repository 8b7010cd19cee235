//! Chooses layouts: `space` says which are considered, `best` finds the fastest that fit, and `reasons` says why others
//! lost. A candidate's figures are those that `explain` gives for its plan.

mod best;
mod bounds;
mod figures;
mod overlap;
mod reasons;
mod remedies;
mod shards;
mod space;
mod text;

use std::collections::BTreeSet;

use serde::Serialize;
use shardwright_plan::{Layout, Recompute};
use shardwright_spec::Spec;

use self::best::{Best, Fitting, Found, Searcher};
pub use self::space::Space;
use crate::cost::time::StepTime;
use crate::report::{Estimate, basis, token_flops};
use crate::target::gpu;
use crate::{Error, Overrides};

#[derive(Clone, Debug, Serialize)]
pub struct Ranking {
    /// The fastest layout of each mesh, the fastest first.
    pub candidates: Vec<Candidate>,
    pub rivals: Vec<Rival>,
    pub time_basis: String,
}

#[derive(Clone, Debug)]
pub struct Candidate {
    pub layout: Layout,
    pub peak_bytes: u64,
    host_bytes: u64,
    reserve_bytes: u64,
    pub estimate: Estimate,
    /// Whether any layer's recompute was the search's to choose.
    automatic: bool,
    megatron: bool,
}

/// An obvious kind of layout, and why its best one lost.
#[derive(Clone, Debug, Serialize)]
pub struct Rival {
    pub name: String,
    pub why: String,
    pub step_seconds: Option<f64>,
}

/// Ranks the `top` meshes. All that neither a flag nor the spec names is free.
pub fn search(spec: &Spec, overrides: &Overrides, top: usize) -> Result<Ranking, Error> {
    let (space, mut searcher, found) = fastest(spec, &Space::of(spec, overrides, true)?, top.max(1))?;
    let best = with_paired(spec, &space, found, top.max(1))?;
    let candidates = best.iter().map(|(fitting, step)| Candidate::of(spec, &space, fitting, step));
    let candidates: Vec<_> = candidates.collect::<Result<_, _>>()?;
    Ok(Ranking {
        rivals: reasons::rivals(spec, &mut searcher, &space, &candidates[0])?,
        time_basis: basis(&*gpu::of(&space.base)?, &space.base),
        candidates,
    })
}

pub fn choose(spec: &Spec, space: &Space) -> Result<Layout, Error> {
    let (space, _, found) = fastest(spec, space, 1)?;
    Ok(with_paired(spec, &space, found, 1)?[0].0.layout.clone())
}

/// Where pairing passes is the search's to choose, the layouts that are faster for it take their places. They are searched
/// last, since their bounds are loose, and what has been found then rules most of them out.
fn with_paired(spec: &Spec, space: &Space, Found { mut best, .. }: Found, top: usize) -> Result<Best, Error> {
    if let Some(space) = space.paired() {
        let slowest = best.get(top - 1).map_or(f64::INFINITY, |(_, step)| step.seconds);
        best.extend(Searcher::new(spec).within(&space, top, slowest)?.best);
        best.sort_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds));
        let mut meshes = BTreeSet::new();
        best.retain(|(fitting, _)| {
            let &Layout { tp, cp, pp, ep, etp, .. } = &fitting.layout;
            meshes.insert([tp, cp, pp, ep, etp])
        });
        best.truncate(top);
    }
    Ok(best)
}

/// At least one, with the space that it is of. Chunks and host memory are used only where nothing fits without them.
fn fastest<'a>(spec: &'a Spec, space: &Space, top: usize) -> Result<(Space, Searcher<'a>, Found), Error> {
    if space.megatron {
        crate::megatron::check_model(spec, &space.base)?;
    }
    let mut searcher = Searcher::new(spec);
    let found = searcher.fastest(space, top)?;
    if !found.best.is_empty() {
        return Ok((space.clone(), searcher, found));
    }
    let mut fitting = Vec::new();
    for space in space.leaner().into_iter().filter(|_| found.leanest.is_some()) {
        let mut searcher = Searcher::new(spec);
        let found = searcher.run(&space, top)?;
        fitting.extend((!found.best.is_empty()).then_some((space, searcher, found)));
    }
    match fitting.into_iter().min_by(|a, b| a.2.best[0].1.seconds.total_cmp(&b.2.best[0].1.seconds)) {
        Some(best) => Ok(best),
        None => Err(reasons::nothing_fits(spec, &mut searcher, space, found)?),
    }
}

impl Candidate {
    fn of(spec: &Spec, space: &Space, fitting: &Fitting, step: &StepTime) -> Result<Self, Error> {
        let layout = fitting.layout.clone();
        let estimate = Estimate::of(step, &layout, &*gpu::of(&layout)?, token_flops(spec, &layout));
        let is_free = layout.offload.activations && space.free.contains(&crate::Field::Recompute);
        let (automatic, megatron) = (is_free || !space.automatic.is_empty(), space.megatron);
        let reserve_bytes = crate::cost::reserve::reserve_bytes(spec, &layout);
        let &Fitting { peak_bytes, host_bytes, .. } = fitting;
        Ok(Candidate { layout, peak_bytes, host_bytes, reserve_bytes, estimate, automatic, megatron })
    }

    fn recomputed(&self) -> usize {
        self.layout.recompute.iter().filter(|&&layer| layer != Recompute::None).count()
    }
}
