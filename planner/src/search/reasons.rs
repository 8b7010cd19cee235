//! Why the obvious layouts lost, or why none fits.

use rayon::prelude::*;
use shardwright_plan::Layout;
use shardwright_spec::Spec;

use super::best::{Found, Searcher};
use super::remedies::remedies;
use super::space::{Point, Space};
use super::{Candidate, Rival};
use crate::Field;
use crate::assemble::draft::{CompileCache, Draft};
use crate::assemble::fit;
use crate::base::bytes::human;
use crate::report::sizes;
use crate::target::gpu;
use crate::{Context, Error, layout};

/// A name, the fields that it fixes, and how.
type Obvious<'a> = (&'a str, &'a [Field], &'a dyn Fn(&mut Layout));

pub fn rivals(
    spec: &Spec,
    searcher: &Searcher,
    space: &Space,
    winner: &Candidate,
) -> Result<Vec<Rival>, Error> {
    use Field::*;
    let (gpu, best) = (gpu::of(&space.base)?, &winner.layout);
    let flat = |layout: &mut Layout, zero| {
        (layout.tp, layout.cp, layout.pp, layout.zero, layout.replicas) = (1, 1, 1, zero, 1)
    };
    let obvious: [Obvious; 5] = [
        ("plain data parallel", &[Tp, Cp, Pp, Zero, Replicas], &|layout| flat(layout, 0)),
        ("fully sharded (ZeRO 3)", &[Tp, Cp, Pp, Zero, Replicas], &|layout| flat(layout, 3)),
        ("tp over a whole node", &[Tp], &|layout| layout.tp = gpu.node_gpus.min(layout.gpus)),
        ("no pipeline", &[Pp], &|layout| layout.pp = 1),
        ("the same mesh with 1F1B", &[Tp, Cp, Pp, Ep, Etp, Vpp, ZeroBubble], &|layout| {
            (layout.vpp, layout.zero_bubble) = (1, false)
        }),
    ];
    let mut spaces = Vec::new();
    for (name, fields, fix) in obvious.into_iter().filter(|_| best.gpus > 1) {
        let mut base = Layout {
            recompute: space.base.recompute.clone(),
            stage_layers: space.base.stage_layers.clone(),
            overlap: space.base.overlap,
            ..best.clone()
        };
        let before = base.clone();
        fix(&mut base);
        let free = |field| space.free.contains(&field);
        let changes = [
            (Tp, base.tp != best.tp),
            (Cp, base.cp != best.cp),
            (Pp, base.pp != best.pp),
            (Vpp, base.vpp != best.vpp),
            (ZeroBubble, base.zero_bubble != best.zero_bubble),
            (Zero, base.zero != best.zero),
            (Replicas, base.replicas != best.replicas),
        ];
        if base == before || changes.into_iter().any(|(field, changed)| changed && !free(field)) {
            continue;
        }
        let mut narrowed = space.clone();
        narrowed.base = base;
        narrowed.free.retain(|field| !fields.contains(field));
        spaces.push((name, narrowed));
    }
    let rival = |(name, narrowed): (&str, Space)| {
        let shapes = [narrowed.shapes(), narrowed.paired_shapes()].concat();
        let found = searcher.clone().among(&narrowed, shapes, 1, Vec::new())?;
        let (why, step_seconds) = match (found.best.first(), found.leanest) {
            (Some((fitting, step)), _) => {
                let rival = Candidate::of(spec, &narrowed, fitting, step)?;
                (slower(&rival, winner), Some(step.seconds))
            }
            (None, Some((bytes, _))) => {
                (format!("needs at least {}, of {}", human(bytes as u64), human(gpu.memory_bytes)), None)
            }
            (None, None) => (
                found
                    .refusal
                    .map_or("the batch has fewer rows than it has data-parallel ranks".into(), |why| {
                        why.to_string()
                    }),
                None,
            ),
        };
        Ok(Rival { name: name.into(), why, step_seconds })
    };
    let rivals: Vec<_> = spaces.into_par_iter().with_max_len(1).map(rival).collect();
    rivals.into_iter().collect()
}

fn slower(rival: &Candidate, winner: &Candidate) -> String {
    let (theirs, ours) = (rival.estimate, winner.estimate);
    let computing = match rival.recomputed() > winner.recomputed() {
        true => format!("computing, with {} layers recomputed", rival.recomputed()),
        false => "computing".into(),
    };
    let parts = [
        (theirs.compute_seconds - ours.compute_seconds, computing),
        (
            theirs.exposed_communication_seconds - ours.exposed_communication_seconds,
            "exposed communication".into(),
        ),
        (theirs.bubble_seconds - ours.bubble_seconds, "pipeline bubble".into()),
    ];
    let (seconds, part) = parts.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).expect("there are parts");
    let percent = 100.0 * (theirs.step_seconds / ours.step_seconds - 1.0);
    format!("{percent:.1}% slower at best ({}): {seconds:.3} s more of {part}", sizes(&rival.layout))
}

pub fn nothing_fits(
    spec: &Spec,
    searcher: &mut Searcher,
    space: &Space,
    found: Found,
) -> Result<Error, Error> {
    let Layout { gpus, gpu: name, global_batch, .. } = &space.base;
    let Some((layout, draft)) = found.leanest.map(|(_, point)| leanest(spec, space, point)).transpose()?
    else {
        let why = || {
            format!(
                "no layout of {gpus} GPUs gives each data-parallel rank a row of global_batch = {global_batch}; raise it"
            )
        };
        // The sizes that were given may be at fault.
        let refusal = found.refusal.or_else(|| layout::check(spec, &space.base).err());
        return Ok(refusal.unwrap_or_else(|| Error::Invalid(why())));
    };
    let ((_, arena), gpu) = (draft.fullest(), gpu::of(&layout)?);
    let on_device = arena.regions.iter().filter(|region| region.offset < arena.bytes());
    let largest = on_device.max_by_key(|region| region.bytes).expect("an arena has regions");
    let remedy = remedies(spec, searcher, space)?;
    Ok(Error::NothingFits(format!(
        "no layout fits {gpus} x {name}. The leanest ({}) needs {} and a reserve of {}, of {}, and its largest part is {} at {}; {remedy}",
        sizes(&layout),
        human(arena.bytes()),
        human(crate::cost::reserve::reserve_bytes(spec, &layout)),
        human(gpu.memory_bytes),
        largest.category,
        human(largest.bytes),
    )))
}

fn leanest(spec: &Spec, space: &Space, point: Point) -> Result<(Layout, Draft), Error> {
    let layout = space.layout(point);
    let context = Context { megatron: space.megatron, ..layout::check(spec, &layout)? };
    fit::settle(&CompileCache::new(&context), &context, &space.automatic)
}
