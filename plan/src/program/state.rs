//! The table of state by logical name, and how the optimizer treats it. Checkpoints hold these tensors, never offsets.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{BaseRole, Codec, DType, Group, Slice, Span};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub parameters: Vec<Parameter>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    pub name: String,
    /// Its logical shape, and the part of it that a rank computes with.
    pub slice: Slice,
    pub init: Init,
    /// One for each stage that holds it: two for an embedding that is tied across the pipeline.
    pub homes: Vec<Home>,
    /// None if frozen.
    pub training: Option<Training>,
}

impl Parameter {
    /// Without padding.
    pub fn shape(&self) -> Vec<u64> {
        self.slice.0.iter().map(|extent| extent.size).collect()
    }

    pub fn elements(&self) -> u64 {
        self.slice.0.iter().fold(1, |count, extent| count.saturating_mul(extent.size))
    }
}

/// A parameter's slice is elements `first..` of one of a stage's buckets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Home {
    pub stage: u32,
    pub bucket: u32,
    pub first: u64,
    /// Where the host writes the parameter's `Hyper` before `Update`, if it trains. Those of a stage lie close together,
    /// in a `Control` region that the host may overwrite whole.
    pub hyper: Option<u64>,
}

/// Parameters start at multiples of this many elements unless they are joined, and so do the pieces of a bucket.
pub const BUCKET_MULTIPLE: u64 = 128;

/// The slices of some of a unit's parameters, as one flat run that collectives move whole. Its gaps stay zero.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bucket {
    pub elements: u64,
    /// ZeRO: the ranks that each update one equal piece, in order.
    pub shards: Span,
    /// With these, a rank has the same piece of the same slices. A gradient is the sum of what `shards` and `copies`
    /// computed, and once that is taken it is whole in each rank's own piece.
    pub copies: Group,
    pub weight: Place,
    /// A copy of `weight`, rounded to nearest, that ops read. Whoever writes one writes both.
    pub compute: Option<Place>,
    /// None if frozen.
    pub training: Option<BucketTraining>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BucketTraining {
    pub gradient: Place,
    pub first_moment: Place,
    /// None under Muon.
    pub second_moment: Option<Place>,
}

/// One of a bucket's tensors in its stage's arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub offset: u64,
    pub dtype: DType,
    /// Whether it holds only the rank's own piece.
    pub sharded: bool,
    /// With one it is I32, and holds blocks. Such weights are frozen, and ops read a decoded copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub codec: Option<Codec>,
}

impl BaseRole {
    /// That of a moment under AdamW in eight bits.
    pub fn moment_codec(self) -> Option<Codec> {
        match self {
            BaseRole::FirstMoments => Some(Codec::Fp8),
            BaseRole::SecondMoments => Some(Codec::Log),
            _ => None,
        }
    }
}

impl Place {
    /// The elements of `dtype` that hold so many values.
    pub fn stored(self, values: u64) -> u64 {
        self.codec.map_or(values, |codec| codec.words(values))
    }

    pub fn bytes(self, values: u64) -> u64 {
        self.stored(values).saturating_mul(self.dtype.bytes())
    }

    /// The type that holds its values exactly.
    pub fn value_type(self) -> DType {
        if self.codec.is_some() { DType::F32 } else { self.dtype }
    }
}

impl Bucket {
    /// The elements that a rank updates.
    pub fn piece(&self, rank: u32) -> Range<u64> {
        let (count, index) =
            (self.elements / u64::from(self.shards.size), u64::from(self.shards.index(rank)));
        index * count..(index + 1) * count
    }

    /// The elements that a rank has at `place`.
    pub fn held(&self, place: Place, rank: u32) -> Range<u64> {
        if place.sharded { self.piece(rank) } else { 0..self.elements }
    }

    /// The tensor that ops read.
    pub fn operand(&self) -> Place {
        self.compute.unwrap_or(self.weight)
    }

    /// Each tensor that the bucket keeps, by the role of the base that holds it.
    pub fn places(&self) -> Vec<(BaseRole, Place)> {
        let mut places = vec![(BaseRole::Weights, self.weight)];
        places.extend(self.compute.map(|place| (BaseRole::ComputeWeights, place)));
        if let Some(training) = &self.training {
            places.push((BaseRole::Gradients, training.gradient));
            places.push((BaseRole::FirstMoments, training.first_moment));
            places.extend(training.second_moment.map(|place| (BaseRole::SecondMoments, place)));
        }
        places
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Init {
    Constant {
        value: f32,
    },
    Normal {
        std: f32,
    },
    /// From `-bound` to `bound`.
    Uniform {
        bound: f32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Training {
    pub lr_scale: f64,
    /// None follows the optimizer's.
    pub weight_decay: Option<f64>,
    /// Muon's momentum, if that updates it and AdamW does not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub muon: Option<f64>,
}

/// The defaults of the numbers that a run may override.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Optimizer {
    /// None leaves it to the run: one of the rates below.
    pub lr: Option<f64>,
    pub weight_decay: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub clip: Option<f64>,
    pub schedule: RateSchedule,
}

impl Optimizer {
    /// PyTorch's.
    pub const NEW_WEIGHTS_LR: f64 = 1e-3;
    pub const FINE_TUNING_LR: f64 = 2e-5;
    /// Of adapters on pretrained weights.
    pub const ADAPTER_LR: f64 = 2e-4;
}

/// The rate rises linearly over the warm-up, then decays to `floor` times itself at `total_steps`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateSchedule {
    pub decay: Decay,
    pub warmup_steps: u64,
    /// None stands for the length of the run.
    pub total_steps: Option<u64>,
    pub floor: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decay {
    Constant,
    Linear,
    Cosine,
    /// Constant, and then linear over the last `cooldown` steps; by default a fifth of all.
    Wsd {
        cooldown: Option<u64>,
    },
}

/// Four-byte words in a `Hyper`; as an operand it is F32 `[1, HYPER_WIDTH]`.
pub const HYPER_WIDTH: u64 = 12;

/// One parameter's numbers for update `t`, in this order in memory. The new weight is
/// `weight * (1 - decay) - step_size * m / (sqrt(v) * second_scale + eps)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hyper {
    /// `lr / (1 - beta1^t)`. Under Muon, `lr` times the factor that gives its steps the size of AdamW's.
    pub step_size: f32,
    /// `lr * weight_decay`.
    pub decay: f32,
    /// `1 / sqrt(1 - beta2^t)`.
    pub second_scale: f32,
    /// A hash of the seed, the parameter's name and `t`, for `rounding_noise`.
    pub key: u32,
    /// Each moment's `beta` and `1 - beta`.
    pub first: [f32; 2],
    pub second: [f32; 2],
    pub eps: f32,
}

impl Hyper {
    /// Padded to whole vectors.
    pub fn words(self) -> [f32; HYPER_WIDTH as usize] {
        let Hyper { step_size, decay, second_scale, key, first: [a, b], second: [c, d], eps } = self;
        [step_size, decay, second_scale, f32::from_bits(key), a, b, c, d, eps, 0.0, 0.0, 0.0]
    }

    pub fn of(
        [step_size, decay, second_scale, key, a, b, c, d, eps, ..]: [f32; HYPER_WIDTH as usize],
    ) -> Self {
        Hyper { step_size, decay, second_scale, key: key.to_bits(), first: [a, b], second: [c, d], eps }
    }
}

/// Sixteen random bits each for the weight, the first moment and the second moment of element `index`.
/// To round stochastically, add them to the FP32 bits of a finite value and keep the upper half.
pub fn rounding_noise(key: u32, index: u64) -> [u32; 3] {
    let mix = |mut x: u32| {
        x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
        x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
        x ^ (x >> 16)
    };
    let first = mix((index as u32).wrapping_mul(0x9e37_79b9) ^ key.wrapping_add((index >> 32) as u32));
    [first & 0xffff, first >> 16, mix(first.wrapping_add(key)) >> 16]
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HfMapping {
    /// The `config.json` of an export; or why no family computes what this model does, which stops only an export.
    pub config: Result<serde_json::Value, String>,
    /// One for each parameter, in the table's order. An adapter's has no names.
    pub tensors: Vec<HfTensor>,
    /// Endings of names that files may hold and that carry no weights.
    pub ignored_suffixes: Vec<String>,
    /// (name in a file, parameter): a second copy that some files hold of a tied parameter. It must be equal.
    pub tied: Vec<(String, String)>,
    /// Those of `tied` that an export writes too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exported_copies: Vec<(String, String)>,
    /// Starts of the names of other roles' heads, which loading passes over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unused_prefixes: Vec<String>,
    /// Starts of the names of tensors that are no part of the plan's model, such as a vision tower's. Loading passes over
    /// them, and an export copies them from the base model.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapters: Option<Adapters>,
}

/// A weight with a pair `[A, B]` acts as `weight + scale B A`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adapters {
    pub scale: f64,
    /// By the weight, or by the name of that one of its `exported_copies` which alone has the adapter.
    pub pairs: BTreeMap<String, [String; 2]>,
    /// Or why PEFT has no place for what trains.
    pub peft: Result<Peft, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peft {
    pub config: serde_json::Map<String, serde_json::Value>,
    /// (parameter, name in the file).
    pub tensors: Vec<(String, String)>,
    /// The rows of each `B` of routed experts, or of a part of a joined module. With experts its tensor is
    /// `[rows, rank experts]`, and that of an `A` is `[experts rank, inputs]`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub joined_rows: BTreeMap<String, HfTensor>,
}

/// Whether a parameter is one of a weight's pair.
pub fn is_adapter(parameter: &str) -> bool {
    parameter.ends_with(".lora_a.weight") || parameter.ends_with(".lora_b.weight")
}

/// A parameter is rows `first_row..` of a tensor of `total_rows` rows, which the file may store transposed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HfTensor {
    /// What the run's copy went through. An export's does too, so that it is the model that was trained.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub codec: Option<Codec>,
    /// An export uses the first.
    pub names: Vec<String>,
    pub transposed: bool,
    pub first_row: u64,
    pub total_rows: u64,
    /// The parameter is this many matrices, and the rows are those of one. Each is a tensor whose name has its index in
    /// place of `{expert}`, unless `is_stack`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub experts: Option<u64>,
    /// The tensor is this many groups of rows, such as heads, and each has an equal part of each of its parameters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub groups: Option<u64>,
    /// A convolution's weight, which files hold as `[channels, 1, taps]`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_filter: bool,
    /// The experts' matrices, or their biases, lie one after another in one tensor, which has a dimension for them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stack: bool,
    /// Each of the `groups` is one row in the file, so its parameters lie side by side.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_wide: bool,
}

impl HfTensor {
    /// Where the tensor has a row of a parameter of `rows`.
    pub fn row(&self, rows: usize, row: usize) -> usize {
        let groups = self.groups.unwrap_or(1) as usize;
        let (each, first, total) =
            ((rows / groups).max(1), self.first_row as usize, self.total_rows as usize);
        row / each * (total / groups) + first / groups + row % each
    }

    /// The shape of the tensor that holds a matrix or a vector of `shape`.
    pub fn file_shape(&self, shape: &[usize]) -> Vec<usize> {
        if let (Some(groups @ 1..), true) = (self.groups, self.is_wide) {
            return vec![
                groups as usize,
                (self.total_rows / groups) as usize * shape[1..].iter().product::<usize>(),
            ];
        }
        let others = self.is_filter.then_some(1).into_iter().chain(shape.iter().skip(1).copied());
        let mut shape: Vec<_> = [self.total_rows as usize].into_iter().chain(others).collect();
        shape.rotate_left(self.transposed.into());
        shape.splice(..0, self.experts.filter(|_| self.is_stack).map(|experts| experts as usize));
        shape
    }

    /// The file's tensors for a parameter of `shape`, in order, and the shape of one expert's part.
    pub fn matrices<'a>(&'a self, shape: &'a [usize]) -> (impl Iterator<Item = HfTensor> + 'a, &'a [usize]) {
        let one = move |expert: u64| {
            let names = self.names.iter().map(|name| name.replace("{expert}", &expert.to_string())).collect();
            HfTensor { names, experts: self.experts.filter(|_| self.is_stack), ..*self }
        };
        let count = self.experts.filter(|_| !self.is_stack).unwrap_or(1);
        ((0..count).map(one), &shape[usize::from(self.experts.is_some())..])
    }
}
