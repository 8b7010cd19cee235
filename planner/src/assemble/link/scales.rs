//! The host's table of tensors under delayed scaling.

use shardwright_plan::op::DelayedScale;
use shardwright_spec::Recipe;

use super::Site;
use crate::passes::lower::{Key, amax_offset};
use crate::passes::schedule::Section;

pub fn table(sites: &[Site]) -> Vec<DelayedScale> {
    let mut scales = Vec::new();
    for (stage, &Site { chain, units, contents, arena, .. }) in (0..).zip(sites) {
        for unit in contents.units() {
            for (index, &(slot, part)) in units[unit].delayed.iter().enumerate() {
                let recipe = units[unit].storage.slots[slot].fp8.map(|fp8| fp8.recipe);
                let Some(Recipe::Delayed { history, margin }) = recipe else { continue };
                let offset =
                    |given| arena.offset(unit, Section::Forward, &Key::Amaxes) + amax_offset(index, given);
                // A tied output layer has no parameter of its own.
                let weight = chain.units[unit].parameters.get(slot).map_or("lm.weight", |own| &own.0.name);
                let name = format!("{weight}/{part:?}").to_lowercase();
                scales.push(DelayedScale {
                    name,
                    stage,
                    given: offset(true),
                    seen: offset(false),
                    history,
                    margin,
                });
            }
        }
    }
    scales
}
