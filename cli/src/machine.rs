//! The machine that a command runs on: its device, and a plan made to fit that.

use std::sync::OnceLock;

use anyhow::{Context, Result};
use clap::ValueEnum;
use shardwright_driver::Plan;
use shardwright_planner::gpu::{self, Gpu};
use shardwright_planner::{Field, Overrides, human_bytes};
use shardwright_runtime::cuda::card::{self, Card};
use shardwright_runtime::host_memory::Room;
use shardwright_runtime::{Device, PlanInternals, Rendezvous};
use shardwright_spec::{Choice, Parallel, Spec};

/// What a CUDA context takes. It is in a plan's reserve, and is already gone from the memory that is free.
const CONTEXT_BYTES: u64 = 512 << 20;

#[derive(Clone, Copy, ValueEnum)]
pub enum DeviceArg {
    /// A GPU if the driver offers one, and else the CPU
    Auto,
    Cpu,
    Cuda,
}

impl DeviceArg {
    pub fn find(self) -> Result<Device> {
        let broken = "the NVIDIA driver is there, but fails; mend it, or give --device cpu";
        Ok(match self {
            DeviceArg::Auto if card::count().context(broken)? > 0 => Device::Cuda,
            DeviceArg::Auto | DeviceArg::Cpu => Device::Cpu,
            DeviceArg::Cuda => Device::Cuda,
        })
    }
}

/// The settings that nobody named, and that leave the answer alone, which a command chooses for its machine.
#[derive(Clone, Copy, PartialEq)]
pub enum Picks {
    None,
    Layout,
    /// For a plan that is only looked at: a GPU that holds any.
    Memory,
}

pub struct Machine {
    pub device: Device,
    /// That a launcher started, if one did.
    pub processes: Option<u32>,
    pub local_rank: u32,
    card: OnceLock<Card>,
}

impl Machine {
    pub fn find(device: DeviceArg, rendezvous: Option<&Rendezvous>) -> Result<Self> {
        Ok(Self {
            device: device.find()?,
            processes: rendezvous.map(Rendezvous::world_size),
            local_rank: rendezvous.map_or(0, Rendezvous::rank_on_machine),
            card: OnceLock::new(),
        })
    }

    /// For this machine's GPU and the launcher's processes, where neither the flags nor the spec name others.
    pub fn compile(&self, spec: &Spec, flags: &Overrides, picks: Picks) -> Result<Plan> {
        let mut flags = flags.clone();
        let compile = |flags: &Overrides| Ok(Plan::from_compiled(shardwright_driver::compile(spec, flags)?)?);
        if picks == Picks::Memory {
            let mut profile = (*gpu::find(gpu::DEFAULT)?).clone();
            (profile.memory_bytes, profile.samples) = (1 << 60, Vec::new());
            return compile(&Overrides { gpu_profile: Some(profile), ..flags });
        }
        let is_open = picks == Picks::Layout && !flags.megatron;
        let spreads = names_no_mesh(spec, &flags) && self.processes > Some(1);
        if flags.gpus.is_none() && spec.cluster.gpus.is_none() && flags.dp.is_none() {
            flags.gpus = self.processes.filter(|_| !matches!(spec.parallel.dp, Choice::Fixed(_)));
        }
        let names_gpu = flags.gpu.is_some() || flags.gpu_profile.is_some() || spec.cluster.gpu.is_some();
        let picks_recompute = is_open && flags.recompute.is_none() && spec.train.recompute.is_none();
        if self.device == Device::Cuda {
            if !names_gpu {
                self.name_card(&mut flags)?;
            }
            let picks_rows = flags.micro_batch.is_none() && spec.train.micro_batch == Choice::Unnamed;
            let fields = [
                (Field::MicroBatch, picks_rows),
                (Field::Zero, spreads),
                (Field::ChunkTokens, flags.chunk_tokens.is_none()),
                (Field::Offload, flags.offload.is_none()),
            ];
            let room = Room::now().filter(|_| self.processes.is_none());
            flags.host_bytes = flags.host_bytes.or(room.map(|room| room.bytes / 10 * 9));
            flags.auto.extend(fields.into_iter().filter(|one| is_open && one.1).map(|one| one.0));
        }
        if !picks_recompute {
            return compile(&flags);
        }
        flags.auto.push(Field::Recompute);
        let plan: Plan = compile(&flags)?;
        let Some(room) = self.host_room().filter(|_| !self.holds(&plan)) else { return Ok(plan) };
        let layout = &plan.envelope().layout;
        let mut profile = (*gpu::of(layout)?).clone();
        (profile.name, profile.memory_bytes) = ("host".into(), room.bytes + gpu::reserve_bytes(spec, layout));
        profile.samples.clear();
        let free =
            || format!("a plan may take {} of the host's memory{}", human_bytes(room.bytes), room.limit);
        compile(&Overrides { gpu_profile: Some(profile), ..flags }).with_context(free)
    }

    /// The planner has held a GPU's plan against its memory already.
    pub fn holds(&self, plan: &Plan) -> bool {
        let bytes =
            plan.body().stages.iter().map(|stage| stage.arena_bytes + stage.host_bytes()).max().unwrap_or(0);
        plan.ranks() > 1 || self.host_room().is_none_or(|room| bytes <= room.bytes)
    }

    /// What a plan's arena could grow by.
    pub fn spare_bytes(&self, plan: &Plan) -> Result<u64> {
        let (body, gpu) = (plan.body(), gpu::of(&plan.envelope().layout)?);
        let on_gpu = gpu.memory_bytes.saturating_sub(body.cuda.reserve_bytes + (64 << 20));
        let on_host = self.host_room().map(|room| room.bytes / 2 / u64::from(plan.ranks()));
        Ok(on_gpu.min(on_host.unwrap_or(u64::MAX)).saturating_sub(body.stages[0].arena_bytes))
    }

    /// Ranks must make the same plan, so only a process that is alone looks at what is free.
    fn host_room(&self) -> Option<Room> {
        let is_alone = self.device == Device::Cpu && self.processes.is_none();
        Room::now().filter(|_| is_alone).map(|room| Room { bytes: room.bytes / 10 * 9, ..room })
    }

    /// That of its GPU.
    pub fn profile(&self) -> Result<Gpu> {
        let mut flags = Overrides::default();
        self.name_card(&mut flags)?;
        let built_in = || Ok((*gpu::find(flags.gpu.as_deref().unwrap_or(gpu::DEFAULT))?).clone());
        flags.gpu_profile.clone().map_or_else(built_in, Ok)
    }

    fn name_card(&self, flags: &mut Overrides) -> Result<()> {
        if self.card.get().is_none() {
            let unusable = "cannot use the GPU; see `shardwright doctor`, or give --device cpu";
            _ = self.card.set(Card::open(self.local_rank).context(unusable)?);
        }
        let card = self.card.get().expect("the card was opened");
        let bytes = match self.processes {
            Some(_) => card.total_bytes >> 30 << 30,
            None => card.total_bytes.min(card.free_bytes + CONTEXT_BYTES) >> 28 << 28,
        };
        let known = built_in(card.name(), card.total_bytes);
        let nearest = gpu::find(known.unwrap_or(match card.capability() {
            86 => "a10",
            89 => "l40s",
            90 => "h100-80gb",
            100..120 => "b200",
            120.. => "rtx-5090",
            _ => "a100-80gb",
        }))?;
        // Cards of one name differ, as a laptop's does.
        if known.is_some()
            && nearest.memory_bytes <= bytes
            && nearest.multiprocessors == card.multiprocessors()
        {
            flags.gpu = Some(nearest.name.clone());
            return Ok(());
        }
        let mut profile: Gpu = (*nearest).clone();
        (profile.name, profile.memory_bytes) = (card.name().into(), bytes);
        (profile.capability, profile.multiprocessors) = (card.capability(), card.multiprocessors());
        profile.samples.clear();
        flags.gpu_profile = Some(profile);
        Ok(())
    }
}

/// Whether nothing is said of how the work is split among ranks.
pub fn names_no_mesh(spec: &Spec, flags: &Overrides) -> bool {
    spec.parallel == Parallel::default() && !flags_name_mesh(flags)
}

pub fn flags_name_mesh(flags: &Overrides) -> bool {
    let Overrides { tp, pp, vpp, cp, ep, etp, dp, replicas, .. } = flags;
    [tp, pp, vpp, cp, ep, etp, dp, replicas].iter().any(|size| size.is_some())
        || flags.sp.or(flags.zero_bubble).is_some()
        || flags.zero.is_some()
        || flags.stage_layers.is_some()
        || flags.auto.iter().any(|field| !field.is_local())
}

/// The built-in profile of a card. An A100 or an H100 in a PCIe slot has other links and peaks.
pub fn built_in(device: &str, bytes: u64) -> Option<&'static str> {
    let a100 = if bytes > 60 << 30 { "a100-80gb" } else { "a100-40gb" };
    let known = [
        ("H100", "h100-80gb"),
        ("H200", "h200"),
        ("H800", "h800"),
        ("A100", a100),
        ("B200", "b200"),
        ("A10", "a10"),
        ("L4", "l4"),
        ("L40S", "l40s"),
        ("RTX 3090", "rtx-3090"),
        ("RTX 4090", "rtx-4090"),
        ("RTX 5090", "rtx-5090"),
        ("RTX PRO 6000", "rtx-pro-6000"),
    ];
    let has = |word: &str| device.split([' ', '-']).any(|own| own.eq_ignore_ascii_case(word));
    known
        .into_iter()
        .find(|(words, _)| words.split(' ').all(has) && !has("PCIe") && !has("NVL"))
        .map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_card_is_known_by_its_name() {
        let names =
            ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA H100 PCIe", "NVIDIA GH200 480GB"];
        assert_eq!(
            names.map(|name| super::built_in(name, 40 << 30)),
            [Some("h100-80gb"), Some("a100-40gb"), None, None]
        );
        let names = [
            "NVIDIA L4",
            "NVIDIA L40",
            "NVIDIA GeForce RTX 4090",
            "NVIDIA RTX 6000 Ada Generation",
            "NVIDIA RTX PRO 6000 Blackwell",
        ];
        assert_eq!(
            names.map(|name| super::built_in(name, 0)),
            [Some("l4"), None, Some("rtx-4090"), None, Some("rtx-pro-6000")]
        );
    }
}
