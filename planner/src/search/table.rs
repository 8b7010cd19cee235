//! The figures that a search has compiled so far. A unit's ops depend on few of a layout's settings, so one compilation
//! serves many layouts; and its routed experts depend on other ones than the rest of it, so two serve more still.
//!
//! Questions only read the table, and what they lack is compiled between two rounds of them. So no answer depends on the threads.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;
use rayon::prelude::*;
use shardwright_plan::Recompute;

use super::figures::Figures;
use crate::assemble::draft::CompileCache;
use crate::model::units::{Chain, Kind};
use crate::passes::sizes::{Routed, Sizes, Tokens};
use crate::passes::{self, Checkpoint};
use crate::{Context, Error};

/// A kind of the plain chain, and how it is compiled.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Variant {
    pub kind: usize,
    pub recompute: Recompute,
    pub delayed: bool,
}

/// Figures that are not `exact` are no more than those that are, with or without a delay: putting weight gradients off only
/// keeps more, and hides less.
#[derive(Clone, Copy)]
pub struct Want {
    pub sizes: Sizes,
    pub variant: Variant,
    pub exact: bool,
}

/// Why a question has no answer.
pub enum Stop {
    Lacks(Vec<Want>),
    Refused(Error),
}

impl From<Error> for Stop {
    fn from(why: Error) -> Self {
        Stop::Refused(why)
    }
}

/// As from `Figures::of`.
type Measured = Result<[Figures; 3], Error>;

/// Of layouts without ZeRO, whether their passes are paired or not.
#[derive(Clone, Default)]
pub struct Table {
    whole: BTreeMap<(Sizes, Variant), Result<Figures, Error>>,
    without_experts: BTreeMap<(Tokens, Variant), Figures>,
    experts: BTreeMap<(Routed, Variant), Figures>,
}

impl Want {
    fn whole(self) -> (Sizes, Variant) {
        (self.sizes, Variant { delayed: self.variant.delayed && self.exact, ..self.variant })
    }

    /// The keys of the rest and of the experts, which only full recompute repeats, and any other treats alike.
    fn halves(self) -> Option<((Tokens, Variant), (Routed, Variant))> {
        let (Sizes { tokens, routed }, variant) = self.whole();
        let recompute =
            if variant.recompute == Recompute::Most { Recompute::Selective } else { variant.recompute };
        let routed = routed.filter(|_| !variant.delayed)?;
        Some(((tokens, variant), (routed, Variant { recompute, ..variant })))
    }
}

impl Table {
    pub fn get(&self, want: Want) -> Option<Result<Figures, Error>> {
        self.whole.get(&want.whole()).cloned().or_else(|| self.joined(want).filter(|_| !want.exact).map(Ok))
    }

    fn joined(&self, want: Want) -> Option<Figures> {
        let (rest, experts) = want.halves()?;
        Some(self.without_experts.get(&rest)?.with_experts(self.experts.get(&experts)?))
    }

    /// Asks each question until it lacks nothing. `compile` gives the figures of some variants of one kind at a question's sizes.
    pub fn answer<Q: Sync, A: Send>(
        &mut self,
        questions: &[Q],
        ask: impl Fn(&Table, &Q) -> Result<A, Stop> + Sync,
        compile: impl Fn(&Q, &[Variant]) -> Vec<Measured> + Sync,
    ) -> Vec<Result<A, Error>> {
        let (mut answers, mut open) =
            (Vec::from_iter(questions.iter().map(|_| None)), Vec::from_iter(0..questions.len()));
        while !open.is_empty() {
            let tried: Vec<_> = open.par_drain(..).map(|at| (at, ask(self, &questions[at]))).collect();
            let mut wanted = Vec::new();
            for (at, outcome) in tried {
                match outcome {
                    Ok(answer) => answers[at] = Some(Ok(answer)),
                    Err(Stop::Refused(why)) => answers[at] = Some(Err(why)),
                    Err(Stop::Lacks(wants)) => {
                        open.push(at);
                        wanted.extend(wants.into_iter().map(|want| (at, want)));
                    }
                }
            }
            let jobs = self.jobs(wanted);
            let run = |(at, _, variants): &(usize, _, Vec<_>)| compile(&questions[*at], variants);
            let measured: Vec<_> = jobs.par_iter().with_max_len(1).map(run).collect();
            for ((_, sizes, variants), measured) in jobs.into_iter().zip(measured) {
                for (variant, measured) in variants.into_iter().zip(measured) {
                    self.insert(Want { sizes, variant, exact: true }, measured);
                }
            }
        }
        answers.into_iter().flatten().collect()
    }

    /// Few compilations that give all that is wanted, each with a question that wants it.
    fn jobs(&self, mut wanted: Vec<(usize, Want)>) -> Vec<(usize, Sizes, Vec<Variant>)> {
        let mut seen = HashSet::default();
        wanted.retain(|(_, want)| seen.insert((want.whole(), want.exact)));
        let (mut jobs, mut rests, mut routes) = (BTreeMap::new(), BTreeSet::new(), BTreeSet::new());
        for (at, want) in wanted {
            if let Some((rest, experts)) = want.halves() {
                let is_coming = (self.without_experts.contains_key(&rest) || rests.contains(&rest))
                    && (self.experts.contains_key(&experts) || routes.contains(&experts));
                if is_coming && !want.exact {
                    continue;
                }
                rests.insert(rest);
                routes.insert(experts);
            }
            let (sizes, variant) = want.whole();
            jobs.entry((sizes, variant.kind)).or_insert((at, BTreeSet::new())).1.insert(variant);
        }
        jobs.into_iter().map(|((sizes, _), (at, variants))| (at, sizes, Vec::from_iter(variants))).collect()
    }

    fn insert(&mut self, want: Want, measured: Measured) {
        if let (Some((rest, routed)), Ok([_, experts, without])) = (want.halves(), &measured) {
            self.without_experts.entry(rest).or_insert(*without);
            self.experts.entry(routed).or_insert(*experts);
        }
        let weight = |figures: Figures| figures.at_least(false).weight;
        debug_assert!(
            self.joined(want).zip(measured.as_ref().ok()).is_none_or(|(joined, [whole, ..])| (weight(
                joined
            ) / weight(
                *whole
            ) - 1.0)
                .abs()
                < 1e-6),
            "a unit is not the sum of its halves"
        );
        self.whole.insert(want.whole(), measured.map(|[whole, ..]| whole));
    }
}

/// As `measure`, and the cache keeps what it compiles.
pub fn measure_cached(context: &Context, cache: &CompileCache, variants: &[Variant]) -> Vec<Measured> {
    let measure = |&Variant { kind: plain, recompute, delayed }| {
        let (name, kind) = &cache.plain.kinds[plain];
        let compiled = cache.kind(context, plain, name, &Kind { recompute, delayed, ..kind.clone() })?;
        Ok(Figures::of(context, kind.part, &compiled))
    };
    variants.iter().map(measure).collect()
}

/// Of variants of one kind.
pub fn measure(context: &Context, plain: &Chain, variants: &[Variant]) -> Vec<Measured> {
    let (name, kind) = &plain.kinds[variants[0].kind];
    let after = &mut Checkpoint::new(context, name, None);
    let graphs = std::iter::repeat_n(passes::fused(context, kind, after), variants.len());
    let measure = |(&Variant { recompute, delayed, .. }, graph): (_, Result<_, Error>)| {
        let placed = passes::placed(context, &Kind { recompute, delayed, ..kind.clone() }, graph?, after)?;
        Ok(Figures::of(context, kind.part, &passes::lowered(context, &placed, after)?))
    };
    variants.iter().zip(graphs).map(measure).collect()
}
