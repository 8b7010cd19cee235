//! A unit's parameters in buckets: those that have the same types, and the same ranks to be summed over, lie in one.
//! Joined parameters lie end to end. ZeRO's stage decides which of a bucket's tensors a rank has only a piece of.

use std::collections::BTreeMap;

use shardwright_plan::{BUCKET_MULTIPLE, BaseRole, Codec, DType, Span};

use crate::ir::{Graph, Home};
use crate::model::units::Slot;
use crate::passes::precision::Policy;
use crate::{Context, Error};

pub struct Storage {
    pub slots: Vec<Slot>,
    pub buckets: Vec<Bucket>,
    /// By slot: its bucket, and its first element there.
    pub homes: BTreeMap<usize, (usize, u64)>,
}

pub struct Bucket {
    /// The name of its one parameter, if other units use that too. A stage stores it once.
    pub tied: Option<String>,
    pub elements: u64,
    /// The ZeRO stage that applies to it.
    pub zero: u8,
    pub shards: Span,
    /// Within a stage.
    pub copies: [Span; 2],
    pub types: BTreeMap<BaseRole, DType>,
    /// Which of its tensors the forward and backward ops read.
    pub operand: BaseRole,
    /// Whether it is one weight that is gathered in FP8. A rank then has only a piece of `operand`, under any stage.
    pub gathers_fp8: bool,
    /// Then `types` has that of the decoded weights.
    pub codec: Option<Codec>,
}

/// A rank that had a part of a block would round it otherwise than one device does.
pub fn check_blocks(graph: &Graph) -> Result<(), Error> {
    match graph.slots.iter().find(|slot| {
        (slot.codec.is_some() || slot.short_moments) && !slot.matrix().1.is_multiple_of(Codec::BLOCK)
    }) {
        Some(slot) => Err(Error::Invalid(format!(
            "a rank has {} inputs of `{}`, and what is held quantised needs a multiple of {}; lower tp or etp",
            slot.matrix().1,
            slot.name,
            Codec::BLOCK
        ))),
        None => Ok(()),
    }
}

impl Storage {
    pub fn of(context: &Context, graph: &Graph, policy: Policy) -> Self {
        let mut classes = BTreeMap::<_, Vec<&Vec<usize>>>::new();
        for value in graph.values() {
            if let Home::Weight(joined) = &graph.value(value).home {
                let slot = &graph.slots[joined[0]];
                let class = (
                    slot.tied.then_some(&slot.name),
                    slot.copies,
                    (policy.state(slot), slot.codec),
                    slot.is_expert,
                    fp8_shards(context, slot).map(|_| joined[0]),
                );
                classes.entry(class).or_default().push(joined);
            }
        }
        let mut storage = Storage { slots: graph.slots.clone(), buckets: Vec::new(), homes: BTreeMap::new() };
        for ((tied, tensor_copies, (types, codec), _, alone), mut members) in classes {
            members.sort();
            let mut elements = 0;
            for joined in &members {
                elements = round_up(elements, BUCKET_MULTIPLE);
                for &slot in *joined {
                    storage.homes.insert(slot, (storage.buckets.len(), elements));
                    elements = graph.slots[slot].elements().saturating_add(elements);
                }
            }
            let first = &graph.slots[members[0][0]];
            let (zero, shards, data_copies) = zero_sharding(context, first);
            storage.buckets.push(Bucket {
                tied: tied.cloned(),
                elements: round_up(elements, BUCKET_MULTIPLE * u64::from(shards.size)),
                zero,
                shards,
                copies: [tensor_copies, data_copies],
                types: types.into_iter().collect(),
                operand: policy.operand_role(first),
                gathers_fp8: alone.is_some(),
                codec,
            });
        }
        storage
    }

    /// The slots of a bucket, each with its first element.
    pub fn members(&self, bucket: usize) -> impl Iterator<Item = (usize, u64)> {
        self.homes.iter().filter(move |(_, home)| home.0 == bucket).map(|(&slot, home)| (slot, home.1))
    }
}

/// Context-parallel ranks hold the same weights too, so they shard them with the data-parallel ones. Below stage 3
/// there is nothing to shard of a frozen parameter.
fn zero_sharding(context: &Context, slot: &Slot) -> (u8, Span, Span) {
    let (mesh, layout) = (context.mesh(), context.layout);
    let splitting = if slot.is_expert { context.expert_ranks().size } else { mesh.tp };
    let data = Span::new(splitting, mesh.stage_ranks() / splitting);
    let (copies, shards) = data.factor(data.size / layout.replicas);
    match layout.zero {
        zero @ 1.. if !shards.is_one() && (slot.trainable || zero == 3) => (zero, shards, copies),
        _ => (0, Span::ONE, data),
    }
}

/// The ranks over which a weight is gathered in FP8, if it is.
pub fn fp8_shards(context: &Context, slot: &Slot) -> Option<Span> {
    let (zero, shards, _) = zero_sharding(context, slot);
    (context.spec.precision.fp8_gather && slot.fp8.is_some() && zero > 0).then_some(shards)
}

/// Whether a rank has its weights whole all through a step.
pub fn weights_stay(Context { layout, .. }: &Context) -> bool {
    layout.zero < 3 || layout.cp * layout.dp == layout.replicas
}

fn round_up(count: u64, multiple: u64) -> u64 {
    count.checked_next_multiple_of(multiple).unwrap_or(u64::MAX)
}

impl Bucket {
    pub fn trains(&self) -> bool {
        self.types.contains_key(&BaseRole::Gradients)
    }

    pub fn is_muon(&self) -> bool {
        self.trains() && !self.types.contains_key(&BaseRole::SecondMoments)
    }

    pub fn piece_elements(&self) -> u64 {
        self.elements / u64::from(self.shards.size)
    }

    /// Whether a rank has only its own piece of a tensor.
    pub fn is_sharded(&self, role: BaseRole) -> bool {
        self.zero
            >= match role {
                BaseRole::GatheredWeights | BaseRole::LocalGradients => return false,
                BaseRole::Gradients => 2,
                role if role == self.operand && !self.gathers_fp8 => 3,
                _ => 1,
            }
    }

    /// The tensor that a unit's ops read: whole, but for what is gathered in FP8.
    pub fn read_role(&self) -> BaseRole {
        if self.codec.is_some() || (self.is_sharded(self.operand) && !self.gathers_fp8) {
            BaseRole::GatheredWeights
        } else {
            self.operand
        }
    }

    /// The whole tensor that they add to.
    pub fn added_role(&self) -> BaseRole {
        if self.is_sharded(BaseRole::Gradients) { BaseRole::LocalGradients } else { BaseRole::Gradients }
    }

    pub fn dtype(&self, role: BaseRole) -> DType {
        self.types[&match role {
            BaseRole::GatheredWeights => self.operand,
            BaseRole::LocalGradients => BaseRole::Gradients,
            role => role,
        }]
    }

    pub fn codec_of(&self, role: BaseRole) -> Option<Codec> {
        let of_moment = role.moment_codec().filter(|_| self.types.get(&role) == Some(&DType::I32));
        of_moment.or(self.codec.filter(|_| role == BaseRole::Weights))
    }

    /// What a rank has of a tensor; zero if there is none.
    pub fn bytes(&self, role: BaseRole) -> u64 {
        let elements = if self.is_sharded(role) { self.piece_elements() } else { self.elements };
        if let Some(codec) = self.codec_of(role) {
            return codec.words(elements).saturating_mul(DType::I32.bytes());
        }
        let exists = match role {
            BaseRole::GatheredWeights => self.read_role() == role,
            BaseRole::LocalGradients => self.trains() && self.added_role() == role,
            role => self.types.contains_key(&role),
        };
        if exists { elements.saturating_mul(self.dtype(role).bytes()) } else { 0 }
    }
}
