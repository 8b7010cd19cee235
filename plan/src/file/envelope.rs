//! The stable part of a plan: all that is needed to compile it again. Fields are only ever added, with defaults.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    /// The resolved spec, as text.
    pub spec: String,
    pub layout: Layout,
}

/// Every choice that the spec or a flag could make, as it was made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub role: String,
    pub gpu: String,
    /// The text of the GPU's profile, unless it is built in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_profile: Option<String>,
    pub gpus: u32,
    pub tp: u32,
    pub sp: bool,
    pub pp: u32,
    pub vpp: u32,
    pub cp: u32,
    pub ep: u32,
    pub etp: u32,
    pub dp: u32,
    pub zero: u8,
    /// Hybrid sharding: ZeRO shards the state within each of this many equal parts of `dp`.
    #[serde(default = "one")]
    pub replicas: u32,
    #[serde(default)]
    pub zero_bubble: bool,
    /// As `Schedule::paired`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overlap: bool,
    /// The chunks in which tokens cross between tensor-parallel ranks, each beside the GEMM of another. None leaves the count
    /// to the cost model, for each kind of unit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tp_chunks: Option<u32>,
    /// The layers in each of the `pp * vpp` parts of the pipeline, in the model's order. Empty for a single part.
    #[serde(default)]
    pub stage_layers: Vec<u32>,
    pub seq: u64,
    pub micro_batch: u64,
    pub global_batch: u64,
    /// Nobody named `global_batch`, so a run may choose it for its data.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub open_batch: bool,
    /// One for each layer.
    pub recompute: Vec<Recompute>,
    /// Of the MTP head's blocks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mtp_recompute: Option<Recompute>,
    /// The most tokens that the MLP and the norms take at a time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chunk_tokens: Option<u64>,
    #[serde(default, skip_serializing_if = "Offload::is_none")]
    pub offload: Offload,
    pub precision: Precision,
    /// Whether the spec's FP8 modules are FP8; if it names none, all that can be, under tensorwise scaling.
    #[serde(default)]
    pub fp8: bool,
    /// The type of the weights that are updated, their gradients and the moments.
    pub state: Precision,
    /// Whether the residual stream is FP32 where all else is BF16.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fp32_residual: bool,
    pub head_scratch_bytes: u64,
    /// The arena grows until generation has this much.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sampler_bytes: Option<u64>,
    pub fusion: bool,
    /// Whether every run on a GPU gives the same bits, as all do on the CPU.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deterministic: bool,
}

/// What is kept in host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Offload {
    /// The moments, and the FP32 weights that only the update reads.
    pub optimizer: bool,
    /// What the layers save for the backward pass.
    pub activations: bool,
    /// Those that ops read.
    pub weights: bool,
    pub gradients: bool,
}

impl Offload {
    pub const NAMES: [&str; 4] = ["optimizer", "activations", "weights", "gradients"];
    pub const ALL: Offload = Offload::of([true; 4]);

    /// In the order of `NAMES`.
    pub const fn of([optimizer, activations, weights, gradients]: [bool; 4]) -> Self {
        Offload { optimizer, activations, weights, gradients }
    }

    pub fn is_none(&self) -> bool {
        *self == Offload::default()
    }
}

/// As the flag takes it.
impl std::fmt::Display for Offload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let parts = [self.optimizer, self.activations, self.weights, self.gradients];
        let names: Vec<_> = Self::NAMES.into_iter().zip(parts).filter(|own| own.1).map(|own| own.0).collect();
        f.write_str(&if names.is_empty() { "none".into() } else { names.join(",") })
    }
}

fn one() -> u32 {
    1
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recompute {
    None,
    Selective,
    /// `Selective`, and the GEMMs that lead into attention or an MLP.
    Most,
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    Fp32,
    Bf16,
}
