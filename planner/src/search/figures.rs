//! What the bounds need to know of a kind of unit. Its ops depend on few of a layout's settings, so one compilation serves
//! many layouts; and its routed experts depend on other ones than the rest of it, so two serve more still.

use std::collections::BTreeMap;

use shardwright_plan::{BaseRole, Layout, Op, Recompute};

use crate::assemble::{offload, pipeline};
use crate::cost::time::Spent;
use crate::model::units::{Chain, Kind, UnitContent};
use crate::passes::lower::Key;
use crate::passes::schedule::Section;
use crate::passes::{self, Compiled};
use crate::{Context, Error};

const PASSES: [&[Section]; 2] = [&[Section::Forward], &[Section::InputGradient, Section::WeightGradient]];

/// Without ZeRO. The first three are times, and the rest bytes.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    /// Forward and backward.
    pub seconds: [Spent; 2],
    /// In the collectives of each pass's first routine.
    pub opening: [f64; 2],
    /// In the collectives of both passes, if those are paired. They hide under kernels, but not under each other.
    pub sending: f64,
    /// In a slot.
    pub held: f64,
    pub scratch: f64,
    /// The weights' FP8 copies.
    pub quantized: f64,
    pub dense: Buckets,
    pub experts: Buckets,
    /// What the head shares with the embedding.
    pub borrowed: Buckets,
    /// Whether it makes the step run every forward twice.
    pub counts: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Buckets {
    /// The tensors that ZeRO's stages 1, 2 and 3 shard: the optimizer's, the gradients and the weights.
    pub stored: [f64; 3],
    /// Of those weights.
    pub trained: f64,
    /// Of them, forward and backward.
    pub read: [f64; 2],
}

/// A kind of the plain chain, and how it is compiled.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variant {
    pub kind: usize,
    pub recompute: Recompute,
    pub delayed: bool,
}

/// `tp`, `sp`, `cp` and the micro-batch.
type Tokens = (u32, bool, u32, u64);
/// The tokens that a rank routes, `ep` and `etp`.
type Routed = (u64, u32, u32);

/// Every context that it is given has no ZeRO.
#[derive(Default)]
pub struct Table {
    whole: BTreeMap<(Tokens, Option<Routed>, Variant), Figures>,
    without_experts: BTreeMap<(Tokens, Variant), Figures>,
    /// Selective recompute leaves them alone.
    experts: BTreeMap<(Routed, Variant), Figures>,
}

impl Table {
    pub fn exact(&mut self, context: &Context, plain: &Chain, variant: Variant) -> Result<Figures, Error> {
        let (tokens, routed) = keys(context.layout, &plain.kinds[variant.kind].1);
        if let Some(&figures) = self.whole.get(&(tokens, routed, variant)) {
            return Ok(figures);
        }
        let ((name, kind), Variant { recompute, delayed, .. }) = (&plain.kinds[variant.kind], variant);
        let compiled = passes::run(context, name, &Kind { recompute, delayed, ..kind.clone() }, None)?;
        let whole = Figures::of(context, kind.part, &compiled);
        if let Some(routed) = routed.filter(|_| !delayed) {
            let experts = Figures { experts: whole.experts, ..Figures::of_experts(context, &compiled) };
            let Figures { dense, borrowed, counts, .. } = whole;
            let rest = Figures { dense, borrowed, counts, ..Figures::default() };
            // What a way through nodes saves is not the experts' ops', and other layouts lack it.
            let ops = || compiled.routines.values().flat_map(|one| &one.routine.ops);
            if !ops().any(|op| matches!(op, Op::Experts(op) if !op.dispatch.nodes.is_one())) {
                self.without_experts
                    .entry((tokens, variant))
                    .or_insert(rest.with(&whole, 1.0).with(&experts, -1.0));
            }
            self.experts.entry((routed, of_experts(variant))).or_insert(experts);
        }
        Ok(*self.whole.entry((tokens, routed, variant)).or_insert(whole))
    }

    /// No more than `exact` gives, with or without a delay: putting weight gradients off only keeps more, and hides less.
    pub fn rough(&mut self, context: &Context, plain: &Chain, variant: Variant) -> Result<Figures, Error> {
        let variant = Variant { delayed: false, ..variant };
        let (tokens, routed) = keys(context.layout, &plain.kinds[variant.kind].1);
        let experts = routed.and_then(|routed| self.experts.get(&(routed, of_experts(variant))));
        match self.without_experts.get(&(tokens, variant)).zip(experts) {
            Some((rest, experts)) => Ok(Figures { experts: experts.experts, ..rest.with(experts, 1.0) }),
            None => self.exact(context, plain, variant),
        }
    }
}

fn keys(layout: &Layout, kind: &Kind) -> (Tokens, Option<Routed>) {
    let &Layout { tp, sp, cp, ep, etp, micro_batch, seq, .. } = layout;
    let routed = (micro_batch * seq / u64::from(tp * cp), ep, etp);
    ((tp, sp, cp, micro_batch), kind.slots.iter().any(|slot| slot.is_expert).then_some(routed))
}

fn of_experts(variant: Variant) -> Variant {
    let recompute = if variant.recompute == Recompute::Full { Recompute::Full } else { Recompute::None };
    Variant { recompute, ..variant }
}

impl Figures {
    fn of(context: &Context, part: UnitContent, compiled: &Compiled) -> Self {
        let own = |sections: &[Section], role| compiled.bytes(sections, &Key::Own(role)) as f64;
        let scratch = PASSES.map(|pass| own(pass, BaseRole::Scratch) + own(pass, BaseRole::Deferred));
        let [forward, input, weights] = pipeline::seconds(&context.prices(), compiled);
        let mut figures = Figures {
            seconds: [forward, input + weights],
            opening: [forward.communication, input.communication],
            held: own(PASSES[1], BaseRole::Saved) + own(PASSES[1], BaseRole::Input),
            scratch: scratch[0].max(scratch[1]),
            quantized: own(&[Section::Prepare], BaseRole::Quantized),
            counts: compiled.needs_step_load(),
            ..Figures::default()
        };
        let routines = PASSES.into_iter().flatten().filter_map(|section| compiled.routines.get(section));
        figures.sending =
            routines.flat_map(|one| &one.routine.ops).map(|op| context.prices().sending(op)).sum();
        let (storage, offload) = (&compiled.storage, context.layout.offload);
        figures.held *= f64::from(!offload.activations);
        for (at, bucket) in storage.buckets.iter().enumerate() {
            let sum = match storage.members(at).any(|(slot, _)| storage.slots[slot].is_expert) {
                true => &mut figures.experts,
                false if bucket.tied.is_some() && part != UnitContent::Embedding => &mut figures.borrowed,
                false => &mut figures.dense,
            };
            // Bounds leave out what is kept in host memory, and so stay below the truth.
            for &role in bucket.types.keys().filter(|&&role| !offload::is_on_host(offload, bucket, role)) {
                let stage = if role == bucket.operand { 2 } else { usize::from(role == BaseRole::Gradients) };
                sum.stored[stage] += bucket.bytes(role) as f64;
            }
            let weights = bucket.bytes(bucket.operand) as f64;
            let reads = |sections: &[Section]| compiled.bytes(sections, &Key::State(bucket.operand, at)) > 0;
            sum.trained += weights * f64::from(bucket.trains());
            for (read, pass) in sum.read.iter_mut().zip(PASSES) {
                // Under ZeRO 3, each pass casts to FP8 what is otherwise prepared.
                let cast = reads(&[Section::Prepare]) && compiled.routines.contains_key(&pass[0]);
                *read += weights * f64::from(cast || reads(pass));
            }
        }
        figures
    }

    /// Of the ops alone.
    fn of_experts(context: &Context, compiled: &Compiled) -> Self {
        let (prices, mut figures) = (context.prices(), Figures::default());
        for (pass, sections) in PASSES.into_iter().enumerate() {
            for (section, unbound) in compiled.routines.iter().filter(|(one, _)| sections.contains(one)) {
                for op in &unbound.routine.ops {
                    let Op::Experts(experts) = op else { continue };
                    let spent = prices.at_least(prices.op(op));
                    figures.seconds[pass] = figures.seconds[pass] + spent;
                    figures.sending += prices.sending(op);
                    figures.opening[pass] += spent.communication * f64::from(*section == sections[0]);
                    if pass == 0
                        && !context.layout.offload.activations
                        && unbound.keys[usize::from(experts.saved.base.0)] == Key::Own(BaseRole::Saved)
                    {
                        figures.held += experts.saved.extent_bytes() as f64;
                    }
                }
            }
        }
        figures
    }

    /// With `times` another's seconds and held bytes.
    fn with(self, other: &Figures, times: f64) -> Self {
        let seconds = [0, 1].map(|pass| self.seconds[pass] + other.seconds[pass] * times);
        let opening = [0, 1].map(|pass| self.opening[pass] + other.opening[pass] * times);
        Figures {
            seconds,
            opening,
            sending: self.sending + times * other.sending,
            held: self.held + times * other.held,
            ..self
        }
    }
}
