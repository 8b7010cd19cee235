//! Chooses layouts: `space` says which are considered, `best` finds the fastest that fit, and `reasons` says why others
//! lost. A candidate's figures are those that `explain` gives for its plan.

mod best;
mod bounds;
mod figures;
mod leaders;
mod overlap;
mod pipeline;
mod reasons;
mod refine;
mod remedies;
mod shards;
mod sorts;
mod space;
mod stage;
mod table;
mod text;

use rayon::prelude::*;
use serde::Serialize;
use shardwright_plan::{Layout, Recompute};
use shardwright_spec::Spec;

use self::best::{Found, Searcher};
use self::refine::Fitting;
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
    on_all_cores(|| rank(spec, overrides, top))
}

fn rank(spec: &Spec, overrides: &Overrides, top: usize) -> Result<Ranking, Error> {
    let (space, searcher, found) = with_paired(spec, &Space::of(spec, overrides, true)?, top.max(1))?;
    let candidates = found.best.par_iter().map(|(fitting, step)| Candidate::of(spec, &space, fitting, step));
    let candidates: Vec<_> = candidates.collect::<Result<_, _>>()?;
    let rivals = reasons::rivals(spec, &searcher, &space, &candidates[0])?;
    searcher.end();
    Ok(Ranking { rivals, time_basis: basis(&*gpu::of(&space.base)?, &space.base), candidates })
}

pub fn choose(spec: &Spec, space: &Space) -> Result<Layout, Error> {
    on_all_cores(|| {
        let (_, searcher, found) = with_paired(spec, space, 1)?;
        searcher.end();
        Ok(found.best[0].0.layout.clone())
    })
}

/// The threads end with the work. Those of rayon's own pool would be missed by a process that then forks, as Python's do.
fn on_all_cores<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    let pool = rayon::ThreadPoolBuilder::new().build().map_err(|why| {
        Error::Invalid(format!("the search cannot start its threads: {why}; set RAYON_NUM_THREADS to fewer"))
    })?;
    pool.install(work)
}

/// Layouts, with the space that they are of.
type Searched<'a> = (Space, Searcher<'a>, Found);

/// Where pairing passes is the search's to choose, the layouts that are faster for it take their places, in the space that
/// those without it settle on.
fn with_paired<'a>(spec: &'a Spec, space: &Space, top: usize) -> Result<Searched<'a>, Error> {
    if space.megatron {
        crate::megatron::check_model(spec, &space.base)?;
    }
    let (mut searcher, paired) = (Searcher::new(spec), space.paired_shapes());
    // Mostly that is the first space, and each sort of layout rules out much of the other.
    if !paired.is_empty() && space.richer().is_empty() {
        let found = searcher.among(space, [space.shapes(), paired].concat(), top, Vec::new())?;
        if found.fits_unpaired || fits_unpaired(&mut searcher, space, &found)? {
            return Ok((space.clone(), searcher, found));
        }
    }
    let (space, mut searcher, found) = fastest(spec, searcher, space, top)?;
    let found = searcher.among(&space, space.paired_shapes(), top, found.best)?;
    Ok((space, searcher, found))
}

/// Whether a layout without pairs fits too. The mesh that won with them mostly has one.
fn fits_unpaired(searcher: &mut Searcher, space: &Space, found: &Found) -> Result<bool, Error> {
    let Some((winner, _)) = found.best.first() else { return Ok(false) };
    let mesh = space::Point::of(&winner.layout).mesh();
    let (own, others) = space.shapes().into_iter().partition(|shape| shape.mesh() == mesh);
    let mut fits = |shapes| searcher.among(space, shapes, 1, Vec::new()).map(|found| !found.best.is_empty());
    Ok(fits(own)? || fits(others)?)
}

/// At least one. Chunks and host memory are used only where nothing fits without them.
fn fastest<'a>(
    spec: &'a Spec,
    mut searcher: Searcher<'a>,
    space: &Space,
    top: usize,
) -> Result<Searched<'a>, Error> {
    let found = searcher.fastest(space, top)?;
    let best = if found.best.is_empty() {
        let leaner = if found.leanest.is_some() { space.leaner() } else { Vec::new() };
        match fastest_of(spec, leaner, None, top)? {
            Some(best) => best,
            None => return Err(reasons::nothing_fits(spec, &mut searcher, space, found)?),
        }
    } else {
        (space.clone(), searcher, found)
    };
    Ok(fastest_of(spec, best.0.richer(), Some(best), top)?.expect("the first still fits"))
}

/// Of what fits in those spaces, and of `best`.
fn fastest_of<'a>(
    spec: &'a Spec,
    spaces: Vec<Space>,
    mut best: Option<Searched<'a>>,
    top: usize,
) -> Result<Option<Searched<'a>>, Error> {
    let seconds = |found: &Found| found.best.first().map_or(f64::INFINITY, |(_, step)| step.seconds);
    for space in spaces {
        let mut searcher = Searcher::new(spec);
        let found = searcher.run(&space, top)?;
        if seconds(&found) < best.as_ref().map_or(f64::INFINITY, |(.., known)| seconds(known)) {
            best = Some((space, searcher, found));
        }
    }
    Ok(best)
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
