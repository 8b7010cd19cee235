//! What each pipeline stage holds: its chunks of units, and the buckets that they use.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use shardwright_plan::{Group, Span};

use crate::Context;
use crate::model::units::Chain;
use crate::passes::Compiled;
use crate::passes::storage::Bucket;

pub struct Contents {
    /// Indices of units.
    pub chunks: Vec<Range<usize>>,
    pub slots: u32,
    /// Whether weight gradients are put off.
    pub delayed: bool,
    pub buckets: Vec<Stored>,
    /// For each bucket of each unit, its index in `buckets`.
    pub index: HashMap<(usize, usize), usize>,
}

/// A bucket, by the first unit of the stage that uses it.
pub struct Stored {
    pub unit: usize,
    pub bucket: usize,
    pub copies: Group,
    /// Whether its copies include another stage's.
    pub across_stages: bool,
}

impl Stored {
    pub fn of<'a>(&self, units: &[&'a Compiled]) -> &'a Bucket {
        &units[self.unit].storage.buckets[self.bucket]
    }
}

pub fn contents(context: &Context, chain: &Chain, units: &[&Compiled], wanted: Range<u32>) -> Vec<Contents> {
    let (mesh, schedule) = (context.mesh(), context.schedule());
    let stage = |stage: u32| {
        let chunks: Vec<_> =
            chain.parts.iter().skip(stage as usize).step_by(mesh.pp as usize).cloned().collect();
        let (mut buckets, mut index, mut tied) = (Vec::new(), HashMap::default(), BTreeMap::new());
        for unit in chunks.iter().cloned().flatten() {
            for (at, bucket) in units[unit].storage.buckets.iter().enumerate() {
                let stored = bucket
                    .tied
                    .as_ref()
                    .map_or(buckets.len(), |name| *tied.entry(name).or_insert(buckets.len()));
                if stored == buckets.len() {
                    buckets.push(Stored {
                        unit,
                        bucket: at,
                        copies: Group::of(bucket.copies),
                        across_stages: false,
                    });
                }
                index.insert((unit, at), stored);
            }
        }
        let (slots, delayed) = (schedule.slots(stage, mesh.pp), schedule.delay(stage) > 0);
        Contents { chunks, slots, delayed, buckets, index }
    };
    let is_end = |stage: u32| stage == 0 || stage + 1 == mesh.pp;
    let is_tied = units[0].storage.buckets.iter().any(|bucket| bucket.tied.is_some());
    let indices = (0..mesh.pp).filter(|&at| wanted.contains(&at) || is_tied && is_end(at));
    let mut stages: Vec<_> = indices.clone().map(stage).collect();

    // Only the units at the model's two ends share parameters.
    if let ([first, .., last], true) = (&mut stages[..], is_tied) {
        let ends = Span::new((mesh.pp - 1) * mesh.stage_ranks(), 2);
        for stored in &mut first.buckets {
            let Bucket { tied: tied @ Some(_), copies: [tensor, data], .. } = stored.of(units) else {
                continue;
            };
            if let Some(twin) = last.buckets.iter_mut().find(|other| other.of(units).tied == *tied) {
                for stored in [stored, twin] {
                    (stored.copies, stored.across_stages) = (Group::of([*tensor, *data, ends]), true);
                }
            }
        }
    }
    indices.zip(stages).filter(|(at, _)| wanted.contains(at)).map(|(_, stage)| stage).collect()
}

impl Contents {
    pub fn units(&self) -> impl Iterator<Item = usize> + '_ {
        self.chunks.iter().cloned().flatten()
    }
}
