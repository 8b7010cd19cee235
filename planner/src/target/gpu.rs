//! GPU profiles: versioned JSON files, of which those in `gpus/` are built in. Every rate says where it comes from.

use std::cell::RefCell;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};
use shardwright_plan::{Layout, Target};

use crate::Error;
pub use crate::target::samples::Sample;
use crate::target::samples::{Corrections, Kernel};

pub const DEFAULT: &str = "h100-80gb";
const FORMAT: &str = "shardwright-gpu";
const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    /// Held under load.
    Measured(f64),
    /// A peak, which no real kernel holds.
    DataSheet(f64),
    /// Neither, and taken as it is.
    Assumed(f64),
}

impl Figure {
    /// What estimates use: `share` of a peak, and all of any other figure.
    pub fn held(self, share: f64) -> f64 {
        match self {
            Figure::Measured(value) | Figure::Assumed(value) => value,
            Figure::DataSheet(peak) => peak * share,
        }
    }

    pub fn source(self) -> &'static str {
        match self {
            Figure::Measured(_) => "measured",
            Figure::DataSheet(_) => "data sheet",
            Figure::Assumed(_) => "assumed",
        }
    }
}

/// Of one GPU, in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    pub gb_per_s: Figure,
    /// Of one hop.
    pub latency_us: Figure,
}

/// Rates of GEMMs are those of `Shape::GEMM`, and rates of attention those of `Shape::attention`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gpu {
    format: String,
    version: u32,
    pub name: String,
    /// Such as 90.
    pub capability: u32,
    pub multiprocessors: u32,
    /// What a process can allocate, rounded down.
    pub memory_bytes: u64,
    /// Dense, by the data sheet. MFU is a share of it.
    pub bf16_peak_tflops: f64,
    pub bf16_gemm_tflops: Figure,
    pub fp8_gemm_tflops: Option<Figure>,
    /// Without tensor cores, whose TF32 would lose precision.
    pub fp32_gemm_tflops: Figure,
    pub attention_64_tflops: Figure,
    pub attention_128_tflops: Figure,
    pub attention_grad_64_tflops: Figure,
    pub attention_grad_128_tflops: Figure,
    /// Of the kernel that uses no tensor cores.
    pub plain_attention_tflops: Figure,
    /// Of a copy, counting what it reads and what it writes.
    pub memory_gb_per_s: Figure,
    pub launch_us: Figure,
    /// The GPUs that `node_link` joins. Ranks fill one node after another.
    pub node_gpus: u32,
    pub node_link: Link,
    pub network: Link,
    /// To pinned host memory, in each direction at once. Without it, PCIe 4.0 is assumed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_gb_per_s: Option<Figure>,
    /// Whether the cluster's jobs run with `NCCL_LAUNCH_ORDER_IMPLICIT=0`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unordered_launches: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub samples: Vec<Sample>,
    /// Of the samples as they were parsed.
    #[serde(skip)]
    corrections: Arc<Corrections>,
}

static BUILT_IN: LazyLock<[Arc<Gpu>; 13]> = LazyLock::new(|| {
    [
        include_str!("../../gpus/h100-80gb.json"),
        include_str!("../../gpus/h200.json"),
        include_str!("../../gpus/h800.json"),
        include_str!("../../gpus/a100-40gb.json"),
        include_str!("../../gpus/a100-80gb.json"),
        include_str!("../../gpus/b200.json"),
        include_str!("../../gpus/a10.json"),
        include_str!("../../gpus/l4.json"),
        include_str!("../../gpus/l40s.json"),
        include_str!("../../gpus/rtx-3090.json"),
        include_str!("../../gpus/rtx-4090.json"),
        include_str!("../../gpus/rtx-5090.json"),
        include_str!("../../gpus/rtx-pro-6000.json"),
    ]
    .map(|text| Arc::new(Gpu::parse(text).expect("a built-in profile is sound")))
});

pub fn find(name: &str) -> Result<Arc<Gpu>, Error> {
    BUILT_IN.iter().find(|gpu| gpu.name == name).cloned().ok_or_else(|| {
        let names = BUILT_IN.iter().map(|gpu| gpu.name.clone());
        let known = names.chain(["or the path of a profile's .json file".into()]).collect();
        Error::Unknown { what: "GPU", name: name.into(), known }
    })
}

/// The profile that a layout carries, or else the built-in one that it names.
pub fn of(layout: &Layout) -> Result<Arc<Gpu>, Error> {
    // A search asks for the same one thousands of times.
    thread_local!(static LAST: RefCell<Option<(String, Arc<Gpu>)>> = const { RefCell::new(None) });
    let Some(text) = &layout.gpu_profile else { return find(&layout.gpu) };
    LAST.with_borrow_mut(|last| match last {
        Some((known, gpu)) if known == text => Ok(gpu.clone()),
        _ => Ok(last.insert((text.clone(), Arc::new(Gpu::parse(text)?))).1.clone()),
    })
}

impl Gpu {
    pub fn target(&self) -> Target {
        Target::of(self.capability)
    }

    pub fn parse(text: &str) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Header {
            format: Option<String>,
            version: Option<u32>,
        }
        let refused = |why: String| Error::Invalid(format!("the GPU profile {why}"));
        let malformed = |why: serde_json::Error| refused(format!("is malformed: {why}"));
        let Header { format, version } = serde_json::from_str(text).map_err(malformed)?;
        if format.as_deref() != Some(FORMAT) {
            return Err(refused(format!(
                "lacks \"format\": \"{FORMAT}\"; `shardwright calibrate` writes one"
            )));
        }
        if let Some(version) = version.filter(|&version| version != VERSION) {
            return Err(refused(format!(
                "has version {version}, and this Shardwright reads version {VERSION}"
            )));
        }
        let mut gpu: Gpu = serde_json::from_str(text).map_err(malformed)?;
        let counts = [
            ("multiprocessors", gpu.multiprocessors.into()),
            ("node_gpus", gpu.node_gpus.into()),
            ("bf16_peak_tflops", gpu.bf16_peak_tflops),
        ];
        let figures = gpu.figures().into_iter().map(|(name, figure)| (name, figure.held(1.0)));
        let samples = gpu.samples.iter().flat_map(|sample| {
            let sizes = sample.shape.sizes().into_iter().map(|size| ("a sample's size", size as f64));
            sizes.chain([("a sample's us", sample.us)])
        });
        let mut numbers = counts.into_iter().chain(figures).chain(samples);
        if let Some((name, value)) = numbers.find(|(_, value)| !(1e-3..=1e12).contains(value)) {
            return Err(refused(format!("has {name} = {value}; it can be from 0.001 to 1e12")));
        }
        if gpu.name.is_empty() || gpu.name.contains(char::is_control) {
            return Err(refused("needs a name of one line".into()));
        }
        gpu.corrections = Arc::new(Corrections::of(&gpu));
        Ok(gpu)
    }

    /// On one line, as a layout carries it.
    pub fn text(&self) -> String {
        serde_json::to_string(self).expect("a profile is plain data")
    }

    /// As a file holds it: a line for each field, and for each sample.
    pub fn file_text(&self) -> String {
        let fields = serde_json::to_value(self).expect("a profile is plain data");
        let lines = fields.as_object().into_iter().flatten().map(|(name, value)| match value.as_array() {
            Some(samples) => {
                let samples: Vec<_> = samples.iter().map(|sample| format!("    {sample}")).collect();
                format!("  \"{name}\": [\n{}\n  ]", samples.join(",\n"))
            }
            None => format!("  \"{name}\": {value}"),
        });
        format!("{{\n{}\n}}\n", lines.collect::<Vec<_>>().join(",\n"))
    }

    /// A kernel's time over the formula's. Where the profile has no sample of it, a card that runs the H100's kernels
    /// is taken to hold the same share of its own rates.
    /// Its own samples of a kernel that is `like` this one come before those.
    pub(crate) fn correction(&self, kernel: &Kernel, like: impl FnOnce() -> Option<Kernel>) -> Option<f64> {
        let h100 = Some(&BUILT_IN[0]).filter(|h100| h100.capability == self.capability);
        self.corrections
            .factor(kernel)
            .or_else(|| self.corrections.factor(&like()?))
            .or_else(|| h100?.corrections.factor(kernel))
    }

    pub fn figures(&self) -> Vec<(&'static str, Figure)> {
        let mut figures = vec![("bf16_gemm_tflops", self.bf16_gemm_tflops)];
        figures.extend(self.fp8_gemm_tflops.map(|figure| ("fp8_gemm_tflops", figure)));
        figures.extend([
            ("fp32_gemm_tflops", self.fp32_gemm_tflops),
            ("attention_64_tflops", self.attention_64_tflops),
            ("attention_128_tflops", self.attention_128_tflops),
            ("attention_grad_64_tflops", self.attention_grad_64_tflops),
            ("attention_grad_128_tflops", self.attention_grad_128_tflops),
            ("plain_attention_tflops", self.plain_attention_tflops),
            ("memory_gb_per_s", self.memory_gb_per_s),
            ("launch_us", self.launch_us),
            ("node_link.gb_per_s", self.node_link.gb_per_s),
            ("node_link.latency_us", self.node_link.latency_us),
            ("network.gb_per_s", self.network.gb_per_s),
            ("network.latency_us", self.network.latency_us),
        ]);
        figures.extend(self.host_gb_per_s.map(|figure| ("host_gb_per_s", figure)));
        figures
    }

    /// FLOPs a second, with operands of so many bytes. A peak is cut to the share of its own that the H100 held.
    pub fn gemm_rate(&self, element_bytes: u64) -> f64 {
        1e12 * match (element_bytes, self.fp8_gemm_tflops) {
            (1, Some(fp8)) => fp8.held(0.70),
            (1 | 2, _) => self.bf16_gemm_tflops.held(0.69),
            _ => self.fp32_gemm_tflops.held(0.69),
        }
    }

    pub fn attention_rate(&self, head_dim: u64, gradient: bool) -> f64 {
        1e12 * match (head_dim <= 64, gradient) {
            (true, false) => self.attention_64_tflops.held(0.48),
            (false, false) => self.attention_128_tflops.held(0.58),
            (true, true) => self.attention_grad_64_tflops.held(0.48),
            (false, true) => self.attention_grad_128_tflops.held(0.53),
        }
    }

    /// The seconds of any collective before its first hop, which are taken to be those of four launches.
    pub fn collective_start(&self) -> f64 {
        4e-6 * self.launch_us.held(1.0)
    }

    pub fn host_rate(&self) -> f64 {
        1e9 * self.host_gb_per_s.unwrap_or(Figure::DataSheet(32.0)).held(0.78)
    }

    pub fn byte_rate(&self) -> f64 {
        1e9 * self.memory_gb_per_s.held(0.88)
    }
}
