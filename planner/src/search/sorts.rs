//! The few sorts of unit that a space has, and their figures in one shape.

use shardwright_plan::Recompute;

use super::figures::Figures;
use super::space::Space;
use super::table::{Stop, Table, Variant, Want};
use crate::Context;
use crate::model::units::Chain;
use crate::passes::sizes::Sizes;

/// A sort is rare beside one with so many times its units.
const RARE: usize = 4;

/// A space's units, by what sets them apart before it has stages.
pub struct Sorts {
    /// Each with whether its recompute is to be chosen.
    pub each: Vec<(Variant, bool)>,
    pub of_units: Vec<usize>,
}

impl Sorts {
    pub fn of(space: &Space, plain: &Chain) -> Self {
        let mut each = Vec::new();
        let of_units = plain.units.iter().map(|unit| {
            let recompute = plain.recompute(unit, &space.base);
            let automatic = unit.layer.is_some_and(|layer| space.automatic.binary_search(&layer).is_ok());
            let sort = (Variant { kind: unit.kind, recompute, delayed: false }, automatic);
            each.iter().position(|known| *known == sort).unwrap_or_else(|| {
                each.push(sort);
                each.len() - 1
            })
        });
        Sorts { of_units: of_units.collect(), each }
    }

    /// Without the units of rare sorts, which take as long to compile as the others and add little to a bound.
    pub fn common(&self) -> Self {
        let count = |sort: usize| self.of_units.iter().filter(|&&own| own == sort).count();
        let most = (0..self.each.len()).map(count).max().unwrap_or(0);
        let kept = Vec::from_iter((0..self.each.len()).filter(|&sort| RARE * count(sort) > most));
        Sorts {
            each: kept.iter().map(|&sort| self.each[sort]).collect(),
            of_units: self.of_units.iter().filter_map(|sort| kept.binary_search(sort).ok()).collect(),
        }
    }
}

/// The figures of each sort of one shape, as far as they have been needed.
pub struct Loaded<'a> {
    table: &'a Table,
    pub sorts: &'a Sorts,
    sizes: Vec<Sizes>,
    /// Exact figures give tighter bounds, and take more compiling.
    pub exact: bool,
    paired: bool,
    /// By delay and recompute.
    figures: [[Vec<Figures>; 4]; 2],
}

impl<'a> Loaded<'a> {
    pub fn new(
        (table, plain, sorts): (&'a Table, &Chain, &'a Sorts),
        context: &Context,
        exact: bool,
    ) -> Self {
        let sizes = sorts.each.iter().map(|(variant, _)| Sizes::of(context, &plain.kinds[variant.kind].1));
        let paired = context.layout.overlap;
        Loaded { table, sorts, sizes: sizes.collect(), exact, paired, figures: Default::default() }
    }

    /// With `level` of recompute for all that is free to have it. Whoever lacks one level mostly needs the next too.
    pub fn load(&mut self, delayed: bool, level: Recompute) -> Result<&[Figures], Stop> {
        let (each, known) = (&self.sorts.each, &mut self.figures[usize::from(delayed)][level as usize]);
        let mut lacking = Vec::new();
        for (sort, &(variant, automatic)) in each.iter().enumerate().skip(known.len()) {
            // The head runs whole, and the embedding has nothing but a weight gradient.
            let delayed = delayed && sort != 0 && sort + 1 != each.len();
            let want = |level| {
                let recompute = if automatic { level } else { variant.recompute };
                Want {
                    sizes: self.sizes[sort],
                    variant: Variant { recompute, delayed, ..variant },
                    exact: self.exact,
                }
            };
            match self.table.get(want(level)) {
                Some(figures) => known.push(figures?.at_least(self.paired)),
                None => {
                    let next = (level == Recompute::Selective).then(|| want(Recompute::Full));
                    lacking.push(want(level));
                    lacking.extend(next.filter(|&next| self.table.get(next).is_none()));
                }
            }
        }
        if lacking.is_empty() { Ok(known) } else { Err(Stop::Lacks(lacking)) }
    }

    /// Of those that are loaded.
    pub fn at(&self, delayed: bool, level: Recompute) -> &[Figures] {
        &self.figures[usize::from(delayed)][level as usize]
    }
}
