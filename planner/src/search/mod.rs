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

use self::best::{Fitting, Found, Searcher};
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
    let mut rankings = each(&Space::of(spec, overrides, true)?, |space| ranking(spec, space, top.max(1)))?;
    let seconds = |candidate: &Candidate| candidate.estimate.step_seconds;
    rankings.sort_by(|a, b| seconds(&a.candidates[0]).total_cmp(&seconds(&b.candidates[0])));
    let (mut best, mut meshes) = (rankings.remove(0), BTreeSet::new());
    best.candidates.extend(rankings.into_iter().flat_map(|other| other.candidates));
    best.candidates.sort_by(|a, b| seconds(a).total_cmp(&seconds(b)));
    best.candidates.retain(|Candidate { layout: l, .. }| meshes.insert([l.tp, l.cp, l.pp, l.ep, l.etp]));
    best.candidates.truncate(top.max(1));
    Ok(best)
}

pub fn choose(spec: &Spec, space: &Space) -> Result<Layout, Error> {
    let all = each(space, |space| {
        let (fitting, step) = &fastest(spec, space, 1)?.2.best[0];
        Ok((step.seconds, fitting.layout.clone()))
    })?;
    Ok(all.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("there is one or more").1)
}

/// Of a space, and beside it of any with paired passes. It is an error only if no layout of either will do.
fn each<T: Send>(space: &Space, search: impl Fn(&Space) -> Result<T, Error> + Sync) -> Result<Vec<T>, Error> {
    let (plain, paired) = std::thread::scope(|scope| {
        let paired = space.paired().map(|space| {
            let search = &search;
            scope.spawn(move || search(&space))
        });
        let plain = search(space);
        (plain, paired.map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))))
    });
    match (plain, paired) {
        (Err(fault @ Error::Internal { .. }), _) | (_, Some(Err(fault @ Error::Internal { .. }))) => {
            Err(fault)
        }
        (Err(why), None | Some(Err(_))) => Err(why),
        (plain, paired) => Ok(plain.into_iter().chain(paired.into_iter().flatten()).collect()),
    }
}

fn ranking(spec: &Spec, space: &Space, top: usize) -> Result<Ranking, Error> {
    let (space, mut searcher, found) = fastest(spec, space, top)?;
    let candidates = found.best.iter().map(|(fitting, step)| Candidate::of(spec, &space, fitting, step));
    let candidates: Vec<_> = candidates.collect::<Result<_, _>>()?;
    Ok(Ranking {
        rivals: reasons::rivals(spec, &mut searcher, &space, &candidates[0])?,
        time_basis: basis(&*gpu::of(&space.base)?, &space.base),
        candidates,
    })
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
