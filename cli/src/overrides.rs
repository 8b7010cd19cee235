//! The flags that override a spec, for every command that compiles one.

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use shardwright_plan::{Offload, Precision};
use shardwright_planner::{ComputeChoice, Field, Overrides};
use shardwright_spec::{Base, Layers, Lora, Recompute, Selector, Spec, Train};

#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Overrides of the spec")]
pub struct OverrideArgs {
    /// The role to compile [default: actor]
    #[arg(long, value_name = "NAME")]
    pub role: Option<String>,
    /// A file with a family of your own, to read and write the model's config and weights by
    #[arg(long, value_name = "FILE")]
    pub family: Option<std::path::PathBuf>,
    /// Train LoRA adapters of this rank on the layers' matrices, and freeze the rest
    #[arg(long, value_name = "RANK", value_parser = clap::value_parser!(u64).range(1..))]
    pub lora: Option<u64>,
    /// Their alpha [default: the rank]
    #[arg(long, value_name = "X", requires = "lora")]
    pub lora_alpha: Option<f64>,
    /// Hold the layers' frozen matrices quantised, in 4.5 or 8.5 bits each, as QLoRA does
    #[arg(long, value_name = "nf4|fp8", value_parser = base)]
    pub base: Option<Base>,
    /// What updates the layers' matrices. AdamW takes all else
    #[arg(long, value_enum, ignore_case = true)]
    pub optimizer: Option<OptimizerArg>,
    /// The number of GPUs
    #[arg(long, value_name = "N")]
    pub gpus: Option<u32>,
    /// The kind of GPU, or the .json file of its profile [default: h100-80gb]
    #[arg(long, value_name = "NAME|FILE")]
    pub gpu: Option<String>,
    /// Tensor parallel size
    #[arg(long, value_name = "N")]
    pub tp: Option<u32>,
    /// Sequence parallelism
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub sp: Option<bool>,
    /// Pipeline parallel size
    #[arg(long, value_name = "N")]
    pub pp: Option<u32>,
    /// Interleaved pipeline stages on each rank
    #[arg(long, value_name = "N")]
    pub vpp: Option<u32>,
    /// Context parallel size
    #[arg(long, value_name = "N")]
    pub cp: Option<u32>,
    /// Expert parallel size
    #[arg(long, value_name = "N")]
    pub ep: Option<u32>,
    /// Expert tensor parallel size
    #[arg(long, value_name = "N")]
    pub etp: Option<u32>,
    /// Data parallel size [default: the remaining GPUs]
    #[arg(long, value_name = "N")]
    pub dp: Option<u32>,
    /// The ZeRO stage
    #[arg(long, value_name = "0..3", value_parser = clap::value_parser!(u8).range(0..=3))]
    pub zero: Option<u8>,
    /// Hybrid sharding: ZeRO shards within each of this many parts of the data-parallel ranks
    #[arg(long, value_name = "N")]
    pub replicas: Option<u32>,
    /// The ZB-H1 pipeline schedule
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub zero_bubble: Option<bool>,
    /// Run each forward pass beside another micro-batch's backward pass, to hide the collectives of tp, cp and ep
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub overlap: Option<bool>,
    /// Send tp's tokens in this many chunks, each beside another's GEMM; 1 sends them whole [default: by estimate]
    #[arg(long, value_name = "N")]
    pub tp_chunks: Option<u32>,
    /// The layers in each of the pp * vpp parts of the pipeline [default: balanced by cost]
    #[arg(long, value_name = "N,N,...", value_delimiter = ',')]
    pub stage_layers: Option<Vec<u32>>,
    /// Tokens in a row
    #[arg(long, value_name = "TOKENS")]
    pub seq: Option<u64>,
    /// Rows in one forward pass
    #[arg(long, value_name = "ROWS")]
    pub micro_batch: Option<u64>,
    /// Rows in one optimizer step
    #[arg(long, value_name = "ROWS")]
    pub global_batch: Option<u64>,
    /// What every layer computes again in the backward pass
    #[arg(long)]
    pub recompute: Option<RecomputeArg>,
    /// Run the MLP and the norms on this many tokens at a time; for `most` or `full` recompute
    #[arg(long, value_name = "TOKENS")]
    pub chunk_tokens: Option<u64>,
    /// Keep the optimizer, activations, weights and gradients in host memory; or some, such as --offload=optimizer
    #[arg(long, value_name = "PARTS", num_args = 0..=1, require_equals = true, default_missing_value = "all", value_parser = offload)]
    pub offload: Option<Offload>,
    /// The most host memory that each GPU's offloading may take
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub host_memory: Option<u64>,
    /// The type of activations and GEMM inputs
    #[arg(long)]
    pub precision: Option<PrecisionArg>,
    /// The type of the updated weights, their gradients and the moments
    #[arg(long)]
    pub state: Option<WidthArg>,
    /// The type of the residual stream [default: fp32 where scores are compared, as under grpo, and else bf16]
    #[arg(long)]
    pub residual: Option<WidthArg>,
    /// Keep every op apart
    #[arg(long)]
    pub no_fusion: bool,
    /// Give the same bits in every run on a GPU, at some cost in speed
    #[arg(long)]
    pub deterministic: bool,
    /// The memory for one chunk of the output layer, such as 256MiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub head_scratch: Option<u64>,
    /// The least memory for generation, which has what activations leave between steps
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub sampler_memory: Option<u64>,
    /// Search for these settings, whatever the spec says, such as tp,pp,micro-batch
    #[arg(long, value_name = "FIELDS", value_delimiter = ',', value_parser = field)]
    pub auto: Vec<Field>,
    /// Keep to what another trainer can express
    #[arg(long = "for", value_name = "TRAINER", value_parser = ["megatron"])]
    pub trainer: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum RecomputeArg {
    None,
    Selective,
    Most,
    Full,
    Auto,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum PrecisionArg {
    Fp32,
    Bf16,
    Fp8,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum WidthArg {
    Fp32,
    Bf16,
}

impl From<WidthArg> for Precision {
    fn from(choice: WidthArg) -> Self {
        match choice {
            WidthArg::Fp32 => Precision::Fp32,
            WidthArg::Bf16 => Precision::Bf16,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum OptimizerArg {
    Adamw,
    /// With its matrices' moments in eight bits
    #[value(name = "adamw-8bit", aliases = ["adamw_8bit", "adamw8bit"])]
    Adamw8bit,
    Muon,
}

fn base(text: &str) -> Result<Base, &'static str> {
    Base::ALL
        .into_iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text))
        .map(|(_, base)| base)
        .ok_or("write nf4 or fp8")
}

impl OverrideArgs {
    /// The spec under the flags that change its model. A `lora` section keeps its targets and its scale.
    pub fn apply(&self, mut spec: Spec) -> Result<Spec> {
        spec.precision.base = self.base.or(spec.precision.base);
        match self.optimizer {
            Some(OptimizerArg::Muon) => _ = spec.train.muon.get_or_insert(Train::MUON_MOMENTUM),
            Some(adamw) => {
                (spec.train.muon, spec.train.optimizer.eight_bit) = (None, adamw == OptimizerArg::Adamw8bit)
            }
            None => {}
        }
        let Some(rank) = self.lora else { return Ok(spec) };
        let layers = Selector { layers: Some(Layers::ALL), ..Selector::default() };
        let plain = Lora { rank: 1, alpha: 1.0, dropout: 0.0, targets: vec![layers], train: Vec::new() };
        let lora = spec.model.lora.take().unwrap_or(plain);
        let alpha = self.lora_alpha.unwrap_or(lora.scale() * rank as f64);
        spec.model.lora = Some(Lora { rank, alpha, ..lora });
        let checked = shardwright_spec::parse("the spec", &shardwright_spec::print(&spec));
        checked.map_err(|found| anyhow::anyhow!("{}", found.errors()[0].message)).context("--lora")
    }

    pub fn overrides(&self) -> Overrides {
        Overrides {
            role: self.role.clone(),
            gpus: self.gpus,
            gpu: self.gpu.clone(),
            gpu_profile: None,
            tp: self.tp,
            sp: self.sp,
            pp: self.pp,
            vpp: self.vpp,
            cp: self.cp,
            ep: self.ep,
            etp: self.etp,
            dp: self.dp,
            zero: self.zero,
            replicas: self.replicas,
            zero_bubble: self.zero_bubble,
            overlap: self.overlap,
            tp_chunks: self.tp_chunks,
            stage_layers: self.stage_layers.clone(),
            seq: self.seq,
            micro_batch: self.micro_batch,
            global_batch: self.global_batch,
            recompute: self.recompute.map(|choice| match choice {
                RecomputeArg::None => Recompute::None,
                RecomputeArg::Selective => Recompute::Selective,
                RecomputeArg::Most => Recompute::Most,
                RecomputeArg::Full => Recompute::Full,
                RecomputeArg::Auto => Recompute::Auto,
            }),
            precision: self.precision.map(|choice| match choice {
                PrecisionArg::Fp32 => ComputeChoice::Fp32,
                PrecisionArg::Bf16 => ComputeChoice::Bf16,
                PrecisionArg::Fp8 => ComputeChoice::Fp8,
            }),
            state: self.state.map(Precision::from),
            residual: self.residual.map(Precision::from),
            chunk_tokens: self.chunk_tokens,
            offload: self.offload,
            host_bytes: self.host_memory,
            head_scratch_bytes: self.head_scratch,
            sampler_bytes: self.sampler_memory,
            auto: self.auto.clone(),
            megatron: self.trainer.is_some(),
            fusion: self.no_fusion.then_some(false),
            deterministic: self.deterministic,
        }
    }
}

fn offload(text: &str) -> Result<Offload, String> {
    let text = text.to_lowercase();
    let words: Vec<_> = text.split(',').map(str::trim).collect();
    match words[..] {
        ["all" | "true"] => Ok(Offload::ALL),
        ["none" | "false"] => Ok(Offload::default()),
        _ if words.iter().all(|word| Offload::NAMES.contains(word)) => {
            Ok(Offload::of(Offload::NAMES.map(|name| words.contains(&name))))
        }
        _ => Err(format!("it can be all, none, or some of {}", Offload::NAMES.join(","))),
    }
}

fn field(text: &str) -> Result<Field, String> {
    let found = Field::NAMES.into_iter().find(|(_, name)| *name == text.replace('_', "-"));
    found
        .map(|(field, _)| field)
        .ok_or_else(|| format!("it can be {}", Field::NAMES.map(|(_, name)| name).join(", ")))
}

/// A whole number of the spec language's units; bytes if it has none.
fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let units = [("", 0), ("B", 0), ("KiB", 10), ("MiB", 20), ("GiB", 30)];
    let shift = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()));
    let bytes = shift.and_then(|(_, shift)| number.parse::<u64>().ok()?.checked_mul(1 << shift));
    bytes.ok_or_else(|| "write a whole number of B, KiB, MiB or GiB, such as 256MiB".into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes() {
        let good = ["4096", "3B", "2 KiB", "256mib", "1GiB"].map(super::size);
        assert_eq!(good, [4096, 3, 2048, 256 << 20, 1 << 30].map(Ok));
        for bad in ["", "MiB", "1.5GiB", "1GB", "-1", "99999999999999GiB"] {
            assert!(super::size(bad).is_err(), "{bad}");
        }
    }
}
