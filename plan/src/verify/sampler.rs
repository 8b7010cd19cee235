//! A sampler's own routines and calls. They write nothing outside its memory, and so leave the trainer's state alone.

use super::calls::{categories, routine as routine_of};
use super::stage::{check_binding, check_buffers, disjoint};
use super::{Checked, Within, ensure, flow, launches, routine, streams};
use crate::{BaseRole, Call, Category, Phase, Program, Sampler};

pub fn check(sampler: &Sampler) -> Checked {
    let (body, stage) = (&sampler.body, &sampler.body.stages[0]);
    for routine in &body.routines {
        routine::check(&body.mesh, routine).within(format_args!("routine {}", routine.name))?;
    }
    launches::check(body).within("CUDA table")?;
    streams::check(body, stage, &Vec::from_iter(body.routines.iter().map(streams::Reach::of)))?;
    let first = stage.regions.partition_point(|region| region.offset < sampler.memory.offset);
    let is_free =
        |category| matches!(category, Category::Activations | Category::Scratch | Category::Workspace);
    let mut own = stage.regions[first..].iter().filter(|region| !stage.is_on_host(region));
    ensure!(own.all(|region| is_free(region.category)), "its memory is not free");
    for chunk in 0..sampler.places.len() as u32 {
        let calls = stage.calls(Program::Decode, chunk).iter();
        let calls: Vec<_> = calls.filter(|call| routine_of(body, call).phase != Phase::Exchange).collect();
        calls.iter().try_for_each(|call| check_call(sampler, call).within(&call.unit))?;
        flow::decode(body, stage, chunk)?;
        let bases = calls.iter().flat_map(|call| {
            let own = routine_of(body, call).bases.iter().zip(&call.bindings);
            own.map(|(base, at)| (base.role, at.offset..at.offset + base.bytes, &call.unit))
        });
        let (caches, others): (Vec<_>, Vec<_>) = bases.partition(|base| base.0 == BaseRole::Cache);
        let ends = others.iter().map(|base| base.1.end).filter(|&end| end <= stage.arena_bytes);
        let rest = (0..ends.max().unwrap_or(0), "a pass's memory");
        disjoint(caches.into_iter().map(|(_, range, unit)| (range, unit.as_str())).chain([rest]).collect())?;
    }
    Ok(())
}

fn check_call(sampler: &Sampler, call: &Call) -> Checked {
    use BaseRole::*;
    let (stage, mut taken) = (&sampler.body.stages[0], Vec::new());
    for (base, at) in routine_of(&sampler.body, call).bases.iter().zip(&call.bindings) {
        let range = at.offset..at.offset + base.bytes;
        match base.role {
            Weights | ComputeWeights | GatheredWeights | Constants => {
                check_binding(&sampler.body, stage, *at, base.bytes, categories(base.role))?;
            }
            role => {
                let is_inside = sampler.memory.offset <= range.start && range.end <= stage.arena_bytes;
                ensure!(is_inside, "base {role} lies outside the sampler's memory");
            }
        }
        taken.push((range, base.role));
    }
    disjoint(taken).and_then(|()| check_buffers(stage, routine_of(&sampler.body, call), call))
}
