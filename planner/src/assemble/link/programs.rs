//! The order of each program's calls. A unit's weights are gathered while the unit before it computes, and its gradients
//! leave while the next one does.

use shardwright_plan::{BaseRole, Category, Listing, Program};

use super::Site;
use super::calls::{Calls, Routines};
use crate::assemble::arena::buffer_turn;
use crate::assemble::stages::Stored;
use crate::assemble::{muon, optimizer};
use crate::passes::exchange::Exchange;
use crate::passes::lower::Key;
use crate::passes::schedule::Section;

/// A unit, and its routines in one program.
type Turn = (usize, Vec<Section>);
/// A unit, one of its buckets, and what is done with it.
type Move = (usize, usize, Exchange);

/// Those that have any calls. A sketch has only a training step's.
pub fn all(site: Site, routines: &mut Routines) -> Vec<Listing> {
    let wanted = |program: &Program| !(site.is_sketch && matches!(program, Program::Score | Program::Reduce));
    let mut listings = Vec::new();
    for program in Program::ALL.into_iter().filter(wanted) {
        let chunks = if program.is_per_micro_batch() { site.contents.chunks.len() } else { 1 };
        for chunk in 0..chunks {
            let mut calls = Calls::new(site, program, routines);
            calls.program(program, chunk);
            listings.extend((!calls.list.is_empty()).then_some(Listing {
                program,
                chunk: chunk as u32,
                calls: calls.list,
            }));
        }
    }
    listings
}

impl Calls<'_> {
    fn program(&mut self, program: Program, chunk: usize) {
        let Site { units, contents, arena, .. } = self.site;
        match program {
            Program::Prepare => {
                if let bytes @ 1.. = arena.bytes_of(Category::Gradients) {
                    self.whole(Section::Prepare, optimizer::prepare(bytes));
                }
                let quantising =
                    contents.units().filter(|&unit| units[unit].routines.contains_key(&Section::Prepare));
                quantising.for_each(|unit| self.compute(unit, Section::Prepare));
            }
            Program::Forward
            | Program::Score
            | Program::Backward
            | Program::InputGradient
            | Program::WeightGradient => self.turns(&self.plan(program, chunk), false),
            Program::LastBackward | Program::LastWeightGradient => {
                let plain = if program == Program::LastBackward {
                    Program::Backward
                } else {
                    Program::WeightGradient
                };
                let turns = self.plan(plain, chunk);
                if turns.iter().any(|(unit, _)| !self.closing(*unit).is_empty()) {
                    self.turns(&turns, true);
                }
            }
            Program::Reduce => contents.units().for_each(|unit| self.exchange(self.closing(unit))),
            Program::Update
                if units.iter().any(|unit| unit.storage.buckets.iter().any(|bucket| bucket.trains())) =>
            {
                self.update()
            }
            Program::Update | Program::Decode => {}
        }
    }

    /// Empty for the form of the backward pass that this stage does not use.
    fn plan(&self, program: Program, chunk: usize) -> Vec<Turn> {
        use Section::*;
        let Site { units, contents, .. } = self.site;
        let turn = |unit: usize| {
            let has = |section: &Section| units[unit].routines.contains_key(section);
            // With nothing to train, a step only reports its loss.
            let whole: &[_] =
                if has(&InputGradient) { &[InputGradient, WeightGradient] } else { &[Score, WeightGradient] };
            let sections: &[_] = match (program, contents.delayed, has(&Score)) {
                (Program::Forward, ..) => &[Forward],
                (Program::Score, ..) => &[Score],
                (Program::Backward, false, _) | (Program::InputGradient, true, true) => whole,
                (Program::InputGradient, true, false) => &[InputGradient],
                (Program::WeightGradient, true, false) => &[WeightGradient],
                (Program::WeightGradient, true, true) => &[],
                _ => return None,
            };
            Some((unit, sections.iter().copied().filter(has).collect()))
        };
        let mut turns: Vec<_> = contents.chunks[chunk].clone().filter_map(turn).collect();
        if !matches!(program, Program::Forward | Program::Score) {
            turns.reverse();
        }
        turns
    }

    /// `exchanges`, for each of the unit's buckets whose tensor of `role` the turn uses.
    fn moves(&self, (unit, sections): &Turn, role: BaseRole, exchanges: &[Exchange]) -> Vec<Move> {
        let compiled = self.site.units[*unit];
        let used = (0..compiled.storage.buckets.len())
            .filter(|&at| compiled.storage.buckets[at].bytes(role) > 0)
            .filter(|&at| compiled.bytes(sections, &Key::State(role, at)) > 0);
        used.flat_map(|at| exchanges.iter().map(move |&exchange| (*unit, at, exchange))).collect()
    }

    /// What is done once a step with the gradients that are complete after a unit's backward pass. A sum across stages
    /// would hold up the pipeline, so it waits for the update.
    fn closing(&self, unit: usize) -> Vec<Move> {
        let Site { units, contents, .. } = self.site;
        let mut moves = Vec::new();
        for (at, bucket) in units[unit].storage.buckets.iter().enumerate() {
            let stored = &contents.buckets[contents.index[&(unit, at)]];
            if stored.unit == unit && bucket.trains() {
                moves.extend((bucket.zero == 1).then_some((unit, at, Exchange::Scatter)));
                moves.extend((stored.copies.size() > 1 && !stored.across_stages).then_some((
                    unit,
                    at,
                    Exchange::Sum,
                )));
            }
        }
        moves
    }

    fn exchange(&mut self, moves: Vec<Move>) {
        moves.into_iter().for_each(|(unit, at, exchange)| self.bucket(unit, at, Section::Exchange(exchange)));
    }

    fn turns(&mut self, turns: &[Turn], closes: bool) {
        let units = self.site.units;
        let is_needed = |&(unit, at, exchange): &Move| {
            let bucket = &units[unit].storage.buckets[at];
            if exchange == Exchange::Gather { !bucket.shards.is_one() } else { bucket.codec.is_some() }
        };
        let all =
            |turn| self.moves(turn, BaseRole::GatheredWeights, &[Exchange::Dequantize, Exchange::Gather]);
        let mut gathers: Vec<Vec<_>> =
            turns.iter().map(|turn| all(turn).into_iter().filter(is_needed).collect()).collect();
        let mut leaving = Vec::new();
        for (index, turn @ (unit, sections)) in turns.iter().enumerate() {
            self.exchange(std::mem::take(&mut gathers[index]));
            // The next gather goes before the last unit's gradients, since computing waits only for it.
            if turns.get(index + 1).is_some_and(|next| buffer_turn(next.0) != buffer_turn(*unit)) {
                self.exchange(std::mem::take(&mut gathers[index + 1]));
            }
            self.exchange(leaving);
            self.exchange(self.moves(turn, BaseRole::LocalGradients, &[Exchange::Clear]));
            sections.iter().for_each(|&section| self.compute(*unit, section));
            leaving = self.moves(turn, BaseRole::LocalGradients, &[Exchange::Scatter, Exchange::Accumulate]);
            if closes {
                leaving.extend(self.closing(*unit));
            }
        }
        self.exchange(leaving);
    }

    fn update(&mut self) {
        let Site { context, units, contents, .. } = self.site;
        let trained: Vec<&Stored> =
            contents.buckets.iter().filter(|stored| stored.of(units).trains()).collect();
        let tied = trained.iter().filter(|stored| stored.across_stages);
        self.exchange(tied.map(|stored| (stored.unit, stored.bucket, Exchange::Sum)).collect());
        trained.iter().for_each(|stored| self.bucket(stored.unit, stored.bucket, Section::Squares));
        self.whole(Section::Clip, optimizer::clip(trained.len() as u64, context.mesh().world()));
        for stored in trained.into_iter().filter(|stored| !stored.of(units).is_muon()) {
            self.bucket(stored.unit, stored.bucket, Section::Update);
            self.publish(stored);
        }
        for round in muon::rounds(contents, units) {
            self.round(&round);
            round.members.iter().for_each(|stored| self.publish(stored));
        }
    }

    fn publish(&mut self, stored: &Stored) {
        let bucket = stored.of(self.site.units);
        if matches!(bucket.zero, 1 | 2) && !bucket.gathers_fp8 {
            self.exchange(vec![(stored.unit, stored.bucket, Exchange::Publish)]);
        }
    }
}
