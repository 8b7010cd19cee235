//! A model as a chain of units: the embedding, each layer, and the final norm with the heads.
//! Units of one kind share their routines, so the passes run once for each kind.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use shardwright_plan::{Codec, Layout, Recompute, Slice, Span};
use shardwright_spec::{
    BlockId, Carried, Compute, Fp8, Head, Model, Owner, Parameter, ParameterKind, Treatment,
};

use crate::Context;
use crate::layout::{WIDTH_MULTIPLE, stored_vocab};

pub const EMBEDDING_WEIGHT: &str = "embedding.weight";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnitContent {
    Embedding,
    Block(BlockId),
    Head,
}

/// A parameter as a kind of unit sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    /// Without a layer's prefix, but with an MTP module's.
    pub name: String,
    /// What a rank stores, with any padding: all of it, until the sharding pass.
    pub slice: Slice,
    /// The tensor-parallel ranks that store the same slice.
    pub copies: Span,
    pub trainable: bool,
    /// It trains, and not by AdamW.
    pub muon: bool,
    /// It trains, and its moments are blocks of eight bits.
    pub short_moments: bool,
    /// How it is held, if not as numbers.
    pub codec: Option<Codec>,
    /// Other units use it too.
    pub tied: bool,
    /// The recipe of its GEMMs.
    pub fp8: Option<Fp8>,
    /// It is the projection after attention whose own products are FP8.
    pub after_fp8_core: bool,
    /// Each expert's part of it lies with that expert.
    pub is_expert: bool,
    /// A router's balance, whose steps BF16 would lose.
    pub always_fp32: bool,
    /// The fused head adds to its gradient.
    pub in_head: bool,
}

impl Slot {
    pub fn elements(&self) -> u64 {
        self.slice.elements()
    }

    pub fn has_fp8(&self) -> bool {
        self.fp8.is_some() || self.after_fp8_core
    }

    /// Its rows and columns. A vector is one row.
    pub fn matrix(&self) -> (u64, u64) {
        let cols = self.slice.0.last().map_or(1, |extent| extent.local);
        (self.elements() / cols, cols)
    }
}

/// All that a unit's routines depend on, apart from the spec and the layout.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kind {
    pub part: UnitContent,
    pub recompute: Recompute,
    /// Whether something below it trains.
    pub input_gradient: bool,
    /// Whether its stage puts weight gradients off.
    pub delayed: bool,
    /// Whether its router's logits are FP32, as they are unless a rule names it.
    pub fp32_router: bool,
    /// The unit's own parameters in order, then those that it borrows.
    pub slots: Vec<Slot>,
    /// What it takes and what it gives besides the residual stream.
    pub carried: [Carried; 2],
}

#[derive(Clone)]
pub struct Unit {
    pub name: String,
    /// An index into `Chain::kinds`.
    pub kind: usize,
    pub layer: Option<usize>,
    pub parameters: Arc<[(Parameter, Treatment)]>,
}

pub struct Chain {
    /// Each with a name of its own.
    pub kinds: Vec<(String, Kind)>,
    pub units: Vec<Unit>,
    /// The units of each part of the pipeline.
    pub parts: Vec<Range<usize>>,
}

/// Without recompute, and yet to be cut into parts. It does not depend on the parallel sizes.
pub fn chain(context: &Context) -> Chain {
    let (spec, model) = (context.spec, &context.spec.model);
    let layers = model.layers.len();
    let mut members = vec![Vec::new(); layers + 2];
    let role = context.role();
    for parameter in model.parameters_with(&role.heads) {
        let unit = match parameter.layer {
            Some(layer) => layer + 1,
            None if ["embedding.", "positions."].iter().any(|module| parameter.name.starts_with(module)) => 0,
            None => layers + 1,
        };
        let mut treatment = spec.treatment(&parameter);
        treatment.frozen |= !role.trains();
        members[unit].push((parameter, treatment));
    }
    let tied = members[0].iter().find(|(parameter, _)| parameter.name == EMBEDDING_WEIGHT);
    let tied = tied.map(|member| slot(context, member)).filter(|slot| slot.tied);

    let mut chain = Chain { kinds: Vec::new(), units: Vec::new(), parts: Vec::new() };
    let (mut input_gradient, precision) = (false, crate::layout::precision(spec, context.layout));
    let compute = |weight: &Parameter| {
        precision
            .of(model, &Parameter { name: weight.name.trim_end_matches(".weight").into(), ..weight.clone() })
    };
    let carried = model.carried();
    for (index, parameters) in members.into_iter().enumerate() {
        let mut slots: Vec<_> = parameters.iter().map(|member| slot(context, member)).collect();
        let (name, part, layer) = match index.checked_sub(1) {
            None => ("embedding".to_string(), UnitContent::Embedding, None),
            Some(at) if at < layers => {
                (format!("layers.{at}"), UnitContent::Block(model.layers[at]), Some(at))
            }
            Some(_) => {
                slots.extend(tied.clone());
                ("head".to_string(), UnitContent::Head, None)
            }
        };
        let trains = slots.iter().any(|slot| slot.trainable);
        let mut routers = parameters.iter().filter(|(parameter, _)| {
            parameter.owner == Owner::Router && parameter.kind == ParameterKind::Matrix
        });
        let fp32_router = routers.all(|(weight, _)| compute(weight) == Compute::Fp32);
        for (slot, (parameter, _)) in slots.iter_mut().zip(&parameters) {
            if context.layout.fp8
                && parameter.kind == ParameterKind::Matrix
                && let Compute::Fp8(fp8) = compute(parameter)
            {
                slot.fp8 = Some(fp8);
            }
            let mut cores = model.cores_before(parameter).into_iter().filter(|_| context.layout.fp8);
            slot.after_fp8_core = cores.any(|core| matches!(precision.of(model, &core), Compute::Fp8(_)));
        }
        if let (UnitContent::Head, Some(tied), true) =
            (part, slots.get_mut(parameters.len()), context.layout.fp8)
        {
            let lm = model.modules(&role.heads).into_iter().find(|module| module.name == "lm");
            if let Some(Compute::Fp8(fp8)) =
                lm.filter(|_| model.lm_head.tied).map(|lm| precision.of(model, &lm))
            {
                tied.fp8 = Some(fp8);
            }
        }
        let carried = [index.checked_sub(1), Some(index)]
            .map(|at| at.and_then(|at| carried.get(at)).cloned().unwrap_or_default());
        let kind = Kind {
            part,
            recompute: Recompute::None,
            input_gradient,
            delayed: false,
            fp32_router,
            slots,
            carried,
        };
        let kind = chain.intern(model, kind);
        chain.units.push(Unit { name, kind, layer, parameters: parameters.into() });
        input_gradient |= trains;
    }
    chain
}

fn slot(context: &Context, (parameter, treatment): &(Parameter, Treatment)) -> Slot {
    let (model, name) = (&context.spec.model, parameter.name.as_str());
    let is_output =
        name == EMBEDDING_WEIGHT && model.lm_head.tied && context.role().heads.contains(&Head::Lm);
    let is_of_logits = name.starts_with("lm.") && !name.starts_with("lm.lora_a.");
    let is_table = parameter.kind == ParameterKind::Embedding && parameter.layer.is_some();
    let over_vocab = name == EMBEDDING_WEIGHT || is_of_logits || is_table;
    let mut slice = Slice::whole(&parameter.shape);
    if over_vocab {
        slice.0[0].local = stored_vocab(model);
    }
    // Their results are rows of a matrix, which must be whole vectors.
    let is_routed = parameter.owner == Owner::Router
        || (parameter.kind == ParameterKind::Bias
            && parameter.shape.len() == 2
            && parameter.owner != Owner::Experts);
    if is_routed || name.starts_with("value.") {
        slice.0[0].local = slice.0[0].size.next_multiple_of(WIDTH_MULTIPLE);
    }
    if parameter.kind == ParameterKind::Adapter {
        let rank = &mut slice.0[parameter.shape.len() - 1 - usize::from(name.ends_with(".lora_a.weight"))];
        rank.local = rank.size.next_multiple_of(WIDTH_MULTIPLE);
    }
    Slot {
        name: if parameter.depth.is_some() { name } else { parameter.local_name() }.into(),
        slice,
        copies: Span::ONE,
        trainable: !treatment.frozen,
        short_moments: !treatment.frozen && crate::layout::base::has_short_moments(context.spec, parameter),
        muon: !treatment.frozen && context.spec.train.momentum(parameter).is_some(),
        codec: crate::layout::base::codec(context.spec, parameter),
        tied: is_output || (name == EMBEDDING_WEIGHT && context.mtp().is_some()),
        fp8: None,
        after_fp8_core: false,
        is_expert: parameter.owner == Owner::Experts,
        always_fp32: parameter.kind == ParameterKind::Balance,
        in_head: is_output || is_of_logits || name.starts_with("value."),
    }
}

impl Chain {
    /// The units of each part, where `stage_layers` is as in `Layout`.
    pub fn parts(&self, stage_layers: &[u32]) -> Vec<Range<usize>> {
        let (mut parts, mut start) = (Vec::new(), 0);
        for (part, &count) in stage_layers.iter().enumerate().take(stage_layers.len().saturating_sub(1)) {
            let end = start + count as usize + usize::from(part == 0);
            parts.push(std::mem::replace(&mut start, end)..end);
        }
        parts.push(start..self.units.len());
        parts
    }

    /// In those parts, and with the layout's recompute.
    pub fn cut(&self, context: &Context, stage_layers: &[u32]) -> Chain {
        let mut chain = Chain { kinds: Vec::new(), units: Vec::new(), parts: self.parts(stage_layers) };
        let mut known = BTreeMap::new();
        for (index, unit) in self.units.iter().enumerate() {
            let (plain, layout) = (&self.kinds[unit.kind].1, context.layout);
            let recompute = self.recompute(unit, layout);
            let stage = chain.parts.partition_point(|part| part.end <= index) as u32 % layout.pp;
            let delayed = plain.part != UnitContent::Head && context.schedule().delay(stage) > 0;
            let intern = || chain.intern(&context.spec.model, Kind { recompute, delayed, ..plain.clone() });
            let kind = *known.entry((unit.kind, recompute, delayed)).or_insert_with(intern);
            chain.units.push(Unit { kind, ..unit.clone() });
        }
        chain
    }

    pub fn recompute(&self, unit: &Unit, layout: &Layout) -> Recompute {
        let of_mtp = layout.mtp_recompute.filter(|_| self.kinds[unit.kind].1.part == UnitContent::Head);
        unit.layer.map(|layer| layout.recompute[layer]).or(of_mtp).unwrap_or(Recompute::None)
    }

    /// Spreads what is known of each kind over the units.
    pub fn per_unit<'a, T>(&self, of_kinds: &'a [T]) -> Vec<&'a T> {
        self.units.iter().map(|unit| &of_kinds[unit.kind]).collect()
    }

    fn intern(&mut self, model: &Model, kind: Kind) -> usize {
        if let Some(index) = self.kinds.iter().position(|(_, known)| *known == kind) {
            return index;
        }
        let mut name = match kind.part {
            UnitContent::Embedding => "embedding".to_string(),
            UnitContent::Block(block) => model.block(block).name.clone(),
            UnitContent::Head => "head".to_string(),
        };
        name += match kind.recompute {
            Recompute::None => "",
            Recompute::Selective => "/selective",
            Recompute::Most => "/most",
            Recompute::Full => "/full",
        };
        if kind.slots.iter().any(Slot::has_fp8) {
            name += "/fp8";
        }
        if kind.delayed {
            name += "/delayed";
        }
        if !kind.slots.iter().any(|slot| slot.trainable) {
            name += "/frozen";
        }
        let earlier = self.kinds.iter().filter(|(known, _)| known.split('#').next() == Some(&name)).count();
        if earlier > 0 {
            name += &format!("#{}", earlier + 1);
        }
        self.kinds.push((name, kind));
        self.kinds.len() - 1
    }
}

impl Context<'_> {
    /// A layer's block, or that of the head's MTP modules.
    pub fn block(&self, part: UnitContent) -> Option<&shardwright_spec::Block> {
        let block = match part {
            UnitContent::Embedding => None,
            UnitContent::Block(block) => Some(block),
            UnitContent::Head => self.mtp().map(|mtp| mtp.block),
        };
        block.map(|block| self.spec.model.block(block))
    }
}
