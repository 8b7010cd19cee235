//! The ways to make a trainer: for one rank, for all ranks in this process, or for one rank of a job.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Gradients, Trainer, TrainerInternals};
use crate::PlanInternals;
use crate::execute::executor::Executor;
use crate::execute::optimizer::Overrides;
use crate::execute::ranks::Ranks;
use crate::job::link::Link;
use crate::weights::companions::Companions;
use crate::{Device, Error, Plan, Rendezvous, Result};

/// Each has a thread and an arena, and sends to each of its groups' members.
const MOST_SIMULATED: u32 = 1024;

/// What the processes' plans must share, each under the name that a refusal gives it. The body decides all that a plan
/// does, and has no name of the model; the rest is there to say how two bodies differ.
fn subject(plan: &Plan) -> Vec<(String, String)> {
    let (body, mut hasher) = (&**plan.body(), Sha256::new());
    serde_json::to_writer(&mut hasher, body).expect("a plan is plain data");
    let mapping = body.hugging_face.as_ref().ok();
    let parts = [
        ("layout", json!(plan.envelope().layout)),
        ("optimizer", json!(body.optimizer)),
        ("model", json!(mapping.and_then(|mapping| mapping.config.as_ref().ok()))),
    ];
    let is_brief = |value: &Value| value.to_string().len() <= 200;
    let named = parts.iter().flat_map(|(part, values)| {
        let values = values.as_object().into_iter().flatten().filter(|(_, value)| is_brief(value));
        values.map(move |(key, value)| (format!("{part}'s `{key}`"), value.to_string()))
    });
    named.chain([("plan".into(), format!("digest {:.16x}", hasher.finalize()))]).collect()
}

impl Trainer {
    /// Allocates the arena of a plan for one rank on `device`.
    pub fn new(plan: &impl AsRef<Plan>, device: Device) -> Result<Self> {
        let plan = plan.as_ref();
        if plan.ranks() != 1 {
            return Err(Error::Request(format!(
                "the plan is for {} ranks; start a process for each and call `Trainer::join`, or run them all in \
                 this one with `Trainer::simulated`",
                plan.ranks()
            )));
        }
        Self::with_backend(plan, device.open(plan.body().clone(), None)?)
    }

    /// Runs all of a plan's ranks in this process, on the CPU or on one GPU, which must hold all their arenas. It is
    /// for checking a layout, and says nothing of its speed. Sums over ranks are taken in their order.
    pub fn simulated(plan: &impl AsRef<Plan>, device: Device) -> Result<Self> {
        let plan = plan.as_ref();
        match plan.ranks() {
            1 => return Self::new(plan, device),
            ..=MOST_SIMULATED => {}
            ranks => {
                return Err(Error::Request(format!(
                    "the plan is for {ranks} ranks, and one process simulates at most {MOST_SIMULATED}; \
                     compile it for fewer GPUs"
                )));
            }
        }
        let open = |link: Link| {
            let backend = device.open(plan.body().clone(), Some(link.clone()))?;
            Executor::new(plan.body().clone(), Some(link), backend)
        };
        let local = Link::threads(plan.ranks()).into_iter().map(open).collect::<Result<_>>()?;
        Ok(Self::over(plan, Ranks::of(local)))
    }

    /// Runs one rank of a plan in this process, and returns once all have joined with the same plan.
    ///
    /// From then on every process makes the same calls in the same order, with the same arguments, and gets the same
    /// results. If one fails, dies or hangs, the calls of all end with an [`Error::Job`] that names it.
    pub fn join(plan: &impl AsRef<Plan>, device: Device, rendezvous: Rendezvous) -> Result<Self> {
        let plan = plan.as_ref();
        let Rendezvous { world_size, local_rank, .. } = rendezvous;
        if world_size != plan.ranks() {
            return Err(Error::Request(format!(
                "the job has {world_size} processes, but the plan is for {}; start as many, or compile with --gpus {world_size}",
                plan.ranks()
            )));
        }
        let ranks = Ranks::join(plan.body(), (device, local_rank), Some(rendezvous), subject(plan))?;
        Ok(Self::over(plan, ranks))
    }

    /// The highest of the values that the job's processes give. With it, all can act at the same step on what only
    /// one has seen, such as a signal to stop.
    pub fn highest(&mut self, value: u64) -> Result<u64> {
        let Some(link) = &self.ranks.job else { return Ok(value) };
        let highest = link.combine("highest", value.to_be_bytes().into(), |parts| {
            parts.iter().max().map_or(Vec::new(), |part| part.to_vec())
        })?;
        Ok(highest.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// The bytes that rank 0 gives, on all of the job's processes.
    pub fn broadcast(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        let Some(link) = &self.ranks.job else { return Ok(bytes) };
        Ok(link.combine("broadcast", bytes, |parts| parts[0].to_vec())?.to_vec())
    }

    pub(super) fn over(plan: &Plan, ranks: Ranks) -> Self {
        Self {
            plan: plan.clone(),
            ranks,
            overrides: Overrides::default(),
            seed: 0,
            steps: 0,
            has_weights: false,
            gradients: Gradients::Stale,
            accumulation: Default::default(),
            tallies: Vec::new(),
            amaxes: Default::default(),
            companions: Companions::default(),
            tokenizer_changes: Companions::default(),
            loading: Default::default(),
            origin: Default::default(),
            sampling: Default::default(),
            output: Default::default(),
            background: None,
        }
    }
}
