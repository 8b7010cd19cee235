//! What the bounds need to know of a compiled kind of unit.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::ops::{Add, Mul};

use shardwright_plan::{BaseRole, Lane, Op, Routine, Tensor, forks, hoists};

use crate::Context;
use crate::assemble::offload;
use crate::cost::time::{Prices, Spent, slowdown};
use crate::model::units::UnitContent;
use crate::passes::Compiled;
use crate::passes::lower::{Key, Unbound};
use crate::passes::schedule::Section;

const PASSES: [&[Section]; 2] = [&[Section::Forward], &[Section::InputGradient, Section::WeightGradient]];

/// The seconds of a forward or a backward pass.
#[derive(Clone, Copy, Default)]
pub struct Pass {
    pub spent: Spent,
    /// Of that, in the collectives of its first routine.
    pub opening: f64,
    /// And in the kernels of its other routine.
    pub trailing: f64,
    /// In the collectives at which it gives way to a partner. They hide under kernels, but not under each other.
    /// Where there are ferries, which have a lane of their own, only theirs count.
    pub sending: f64,
    /// In the collectives that its own kernels wait for.
    pub blocking: f64,
    /// How much longer those take in a pair.
    pub handing: f64,
    /// At most so much of them, or of the next unit's, hides under its own kernels in a pair.
    pub hidden: f64,
    /// What those of a pair cost its kernels at least. Only a whole unit has it.
    pub slowing: f64,
}

/// Without ZeRO. The first two are times, and the rest bytes.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    /// Forward and backward.
    pub passes: [Pass; 2],
    /// As `pipeline::seconds`, once `at_least` has been applied.
    pub weight: f64,
    /// In a slot.
    pub held: f64,
    /// Its input, and the gradient of that.
    pub passing: [f64; 2],
    /// Of each pass.
    pub scratch: [f64; 2],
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

impl Figures {
    /// Those of all of it, of its routed experts, and of the rest.
    pub fn of(context: &Context, part: UnitContent, compiled: &Compiled) -> [Self; 3] {
        let own = |sections: &[Section], role| compiled.bytes(sections, &Key::Own(role)) as f64;
        let on_device = f64::from(!context.layout.offload.activations);
        let mut whole = Figures {
            held: on_device * (own(PASSES[1], BaseRole::Saved) + own(PASSES[1], BaseRole::Input)),
            passing: [own(PASSES[0], BaseRole::Input), own(PASSES[1], BaseRole::InputGradient)],
            scratch: PASSES.map(|pass| own(pass, BaseRole::Scratch) + own(pass, BaseRole::Deferred)),
            quantized: own(&[Section::Prepare], BaseRole::Quantized),
            counts: compiled.needs_step_load(),
            ..Figures::default()
        };
        whole.add_buckets(context, part, compiled);
        let mut experts = Figures { experts: whole.experts, ..Figures::of_experts(compiled) };
        experts.held *= on_device;
        let mut all = [whole, experts, Figures { held: whole.held - experts.held, ..whole }];
        for (pass, sections) in PASSES.into_iter().enumerate() {
            for (section, unbound) in compiled.routines.iter().filter(|(one, _)| sections.contains(one)) {
                for (figures, more) in all.iter_mut().zip(Pass::of(context, unbound, *section == sections[0]))
                {
                    figures.passes[pass] = figures.passes[pass] + more;
                }
            }
        }
        all
    }

    fn add_buckets(&mut self, context: &Context, part: UnitContent, compiled: &Compiled) {
        let (storage, offload) = (&compiled.storage, context.layout.offload);
        for (at, bucket) in storage.buckets.iter().enumerate() {
            let sum = match storage.members(at).any(|(slot, _)| storage.slots[slot].is_expert) {
                true => &mut self.experts,
                false if bucket.tied.is_some() && part != UnitContent::Embedding => &mut self.borrowed,
                false => &mut self.dense,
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
    }

    /// The memory that their ops alone need.
    fn of_experts(compiled: &Compiled) -> Self {
        let (mut figures, mut quantized) = (Figures::default(), BTreeMap::new());
        for (pass, sections) in PASSES.into_iter().enumerate() {
            for unbound in sections.iter().filter_map(|section| compiled.routines.get(section)) {
                let is = |x: &Tensor, role| unbound.keys[usize::from(x.base.0)] == Key::Own(role);
                let bytes = |x: &Tensor, role| x.extent_bytes() as f64 * f64::from(is(x, role));
                for op in &unbound.routine.ops {
                    let Op::Experts(experts) = op else { continue };
                    figures.held += bytes(&experts.saved, BaseRole::Saved) * f64::from(pass == 0);
                    figures.scratch[pass] =
                        figures.scratch[pass].max(bytes(&experts.scratch, BaseRole::Scratch));
                    let copies = op.operands().into_iter().filter(|(.., x)| is(x, BaseRole::Quantized));
                    quantized.extend(copies.map(|(.., x)| (x.offset, x.extent_bytes() as f64)));
                }
            }
        }
        Figures { quantized: quantized.values().sum(), ..figures }
    }

    /// The rest of a unit, with any layout's experts.
    pub fn with_experts(self, other: &Figures) -> Self {
        let &Figures { scratch, quantized, experts, .. } = other;
        let passes = [0, 1].map(|pass| self.passes[pass] + other.passes[pass]);
        Figures { passes, held: self.held + other.held, scratch, quantized, experts, ..self }
    }

    /// With the seconds that bounds can count on: a partner may hide any collective, and without one `spent` has them all.
    pub fn at_least(self, paired: bool) -> Self {
        let passes = self.passes.map(|pass| match paired {
            true => Pass { spent: Spent { communication: 0.0, ..pass.spent }, opening: 0.0, ..pass },
            false => Pass { sending: 0.0, blocking: 0.0, hidden: 0.0, ..pass },
        });
        let counted = self.passes.iter().map(|pass| pass.spent.compute + pass.blocking * f64::from(!paired));
        Figures { passes, weight: counted.sum(), ..self }
    }
}

impl Pass {
    /// Of all a routine's ops, of its experts' with the casts of their weights, and of the rest.
    fn of(context: &Context, unbound: &Unbound, opens: bool) -> [Self; 3] {
        let Unbound { routine: Routine { ops, labels, .. }, in_chunks, .. } = unbound;
        let (prices, mut sums) = (Prices { paired_lanes: 0, ..context.prices() }, [Pass::default(); 3]);
        let (forks, hoists, ferries) =
            (Vec::from_iter(forks(ops)), Vec::from_iter(hoists(ops)), context.ferries());
        let experts = ops.iter().zip(labels).filter(|(op, _)| matches!(op, Op::Experts(_)));
        let routed = Vec::from_iter(experts.map(|(_, label)| label));
        let is_routed =
            |at: usize| matches!(ops[at], Op::Experts(_) | Op::Fp8(_)) && routed.contains(&&labels[at]);
        for (at, (op, spent)) in ops.iter().zip(prices.in_routine(ops)).enumerate() {
            let fork = forks.iter().find(|window| window.start == at);
            let waits = fork.is_none();
            let (in_turns, lane) = (prices.in_turns(ops, at), Lane::in_pair(ops, at));
            let sending = in_turns * f64::from(!ferries || lane == Lane::Ferry);
            let opening = spent.communication * f64::from(opens);
            let trailing = spent.compute * f64::from(!opens);
            let hidden = match op {
                Op::Experts(op) => spent.communication.min(spent.compute) * f64::from(op.gradients.is_some()),
                _ => spent.compute * f64::from(!opens || hoists.iter().any(|window| window.contains(&at))),
            };
            let blocking = spent.communication * f64::from(waits);
            // Of a collective in chunks, the first or the last is exposed.
            let chunks =
                in_chunks.iter().find(|(marked, _)| marked.contains(&at)).map_or(1, |&(_, count)| count);
            let least = Spent { communication: spent.communication / f64::from(chunks), ..spent };
            let handing = (in_turns - blocking) * f64::from(waits && op.sends());
            let pass =
                Pass { spent: least, opening, trailing, sending, blocking, handing, hidden, slowing: 0.0 };
            sums[0] = sums[0] + Pass { slowing: slowdown(lane) * in_turns, ..pass };
            if is_routed(at) {
                sums[1] = sums[1] + pass;
            } else if !fork.is_some_and(|window| window.clone().any(is_routed)) {
                sums[2] = sums[2] + pass;
            } else {
                // How much of it is hidden depends on both.
                sums[2].sending += sending;
            }
        }
        // Recompute, which bounds add by itself, may lower that share a little.
        sums[0].slowing *= 0.95 * sums[0].spent.lent_share();
        sums
    }
}

impl Add for Pass {
    type Output = Pass;

    fn add(self, other: Pass) -> Pass {
        Pass {
            spent: self.spent + other.spent,
            opening: self.opening + other.opening,
            trailing: self.trailing + other.trailing,
            sending: self.sending + other.sending,
            blocking: self.blocking + other.blocking,
            handing: self.handing + other.handing,
            hidden: self.hidden + other.hidden,
            slowing: self.slowing + other.slowing,
        }
    }
}

impl Mul<f64> for Pass {
    type Output = Pass;

    fn mul(self, times: f64) -> Pass {
        let [opening, trailing, sending, blocking, handing, hidden, slowing] = [
            self.opening,
            self.trailing,
            self.sending,
            self.blocking,
            self.handing,
            self.hidden,
            self.slowing,
        ]
        .map(|one| one * times);
        Pass { spent: self.spent * times, opening, trailing, sending, blocking, handing, hidden, slowing }
    }
}

impl Sum for Pass {
    fn sum<I: Iterator<Item = Pass>>(parts: I) -> Pass {
        parts.fold(Pass::default(), Pass::add)
    }
}
