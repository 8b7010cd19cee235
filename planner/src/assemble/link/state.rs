//! The table of state, and where each stage keeps its buckets.

use std::collections::BTreeMap;

use shardwright_plan::{
    BaseRole, Bucket, BucketTraining, DType, Home, Init, Parameter, Place, State, Training,
};
use shardwright_spec::{self as spec, Decay};

use super::Site;
use crate::assemble::optimizer::HYPER_BYTES;
use crate::assemble::stages::Stored;
use crate::passes::lower::Key;
use crate::passes::schedule::Section;

pub fn buckets(site: Site) -> Vec<Bucket> {
    let bucket = |stored: &Stored| {
        let bucket = stored.of(site.units);
        let place = |role| {
            let offset = site.arena.offset(stored.unit, Section::Update, &Key::State(role, stored.bucket));
            let codec = bucket.codec_of(role);
            let dtype = bucket.types.get(&role).map(|&own| codec.map_or(own, |_| DType::I32))?;
            Some(Place { offset, dtype, sharded: bucket.is_sharded(role), codec })
        };
        let training = || {
            Some(BucketTraining {
                gradient: place(BaseRole::Gradients)?,
                first_moment: place(BaseRole::FirstMoments)?,
                second_moment: place(BaseRole::SecondMoments),
            })
        };
        Bucket {
            elements: bucket.elements,
            shards: bucket.shards,
            copies: stored.copies.clone(),
            weight: place(BaseRole::Weights).expect("a bucket has weights"),
            compute: place(BaseRole::ComputeWeights),
            training: training(),
        }
    };
    site.contents.buckets.iter().map(bucket).collect()
}

pub fn table(sites: &[Site]) -> State {
    let Site { context, chain, units, .. } = sites[0];
    let mut homes = BTreeMap::<&str, Vec<Home>>::new();
    for (stage, site) in (0..).zip(sites) {
        for (bucket, stored) in (0..).zip(&site.contents.buckets) {
            let storage = &units[stored.unit].storage;
            let hypers = site.arena.offset(stored.unit, Section::Update, &Key::Hyper(stored.bucket));
            for (row, (slot, first)) in (0..).zip(storage.members(stored.bucket)) {
                let own = chain.units[stored.unit].parameters.get(slot);
                let name = own.map_or(&storage.slots[slot].name, |(parameter, _)| &parameter.name);
                let hyper = stored.of(units).trains().then_some(hypers + row * HYPER_BYTES);
                homes.entry(name).or_default().push(Home { stage, bucket, first, hyper });
            }
        }
    }

    let mut parameters = Vec::new();
    for (unit, compiled) in chain.units.iter().zip(units) {
        for ((parameter, treatment), slot) in unit.parameters.iter().zip(&compiled.storage.slots) {
            parameters.push(Parameter {
                name: parameter.name.clone(),
                slice: slot.slice.clone(),
                init: match context.spec.model.init(parameter) {
                    spec::Init::Constant(value) => Init::Constant { value: value as f32 },
                    spec::Init::Normal { std } => Init::Normal { std: std as f32 },
                    spec::Init::Uniform { bound } => Init::Uniform { bound: bound as f32 },
                },
                homes: homes
                    .remove(parameter.name.as_str())
                    .expect("the forward graph reads every parameter"),
                training: slot.trainable.then_some(Training {
                    lr_scale: treatment.lr_scale,
                    muon: context.spec.train.momentum(parameter),
                    weight_decay: match treatment.decay {
                        Decay::Default => None,
                        Decay::Fixed(decay) => Some(decay),
                    },
                }),
            });
        }
    }
    State { parameters }
}
