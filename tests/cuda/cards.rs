//! Kernels compile for each kind of card, within its registers and its shared memory.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use libtest_mimic::{Failed, Trial};
use shardwright::runtime::Plan;
use shardwright_plan::cuda::Kernel;
use shardwright_plan::{Body, Target};
use shardwright_planner::Overrides;
use shardwright_runtime::PlanInternals;
use shardwright_runtime::cuda::compile::compile;

use crate::Cases;

/// One for each compute capability.
const CARDS: [(u32, &str); 6] = [
    (80, "a100-80gb"),
    (86, "rtx-3090"),
    (89, "rtx-4090"),
    (90, "h100-80gb"),
    (100, "b200"),
    (120, "rtx-5090"),
];
const BLOCK_REGISTERS: u32 = 1 << 16;
/// For each thread. An accumulator that left the registers would take more.
const SPILLED_BYTES: u32 = 640;

/// Every kind of op, at the sizes of real heads.
const MODEL: &str = "
model all {
  vocab = 3001
  hidden = 256
  block a { attention = gqa(heads = 2, kv_heads = 1, head_dim = 256, qk_norm = true), mlp = swiglu(512) }
  block b { attention = mla(heads = 2, kv_rank = 512), mlp = moe(experts = 8, top_k = 2, ffn = 256, balance = aux(0.01)) }
  block c { attention = gated_delta(key_heads = 2, value_heads = 4), mlp = swiglu(512) }
  layers = [a, b, c]
  head lm {}
  dropout { residual = 0.1 }
}
train { seq = 256, optimizer = muon(eight_bit = true) }
";

/// The capability whose kernels the cases get. Hopper runs them all.
pub fn under_test() -> u32 {
    std::env::var("SHARDWRIGHT_TEST_CAPABILITY")
        .map_or(90, |number| number.parse().expect("a capability, such as 89"))
}

/// Flags that plan for it.
pub fn overrides() -> Overrides {
    let (_, card) = CARDS.into_iter().find(|card| card.0 == under_test()).expect("a capability of `CARDS`");
    Overrides { gpu: Some(card.into()), ..Overrides::default() }
}

/// Whether a case has an op that the compiler gives to no plan for a capability.
pub fn lacks(capability: u32, case: &str) -> bool {
    let (target, is) =
        (Target::of(capability), |names: &[&str]| names.iter().any(|name| case.contains(name)));
    !target.fp8 && is(&["fp8::"])
        || !target.wgmma && is(&["fp8::gated_matmul", "fp8::own_", "fp8::attention", "fp8::step_tensorwise"])
        || target.shared_bytes < 100 << 10 && is(&["delta::", "scan::"]) && is(&["fp32"])
}

/// The number before `unit` in the assembler's account.
fn count(log: &str, unit: &str) -> Option<u32> {
    log.split_once(unit)?.0.split_whitespace().last()?.parse().ok()
}

/// A kernel that several cases share is held to its limits by the first.
pub fn compiles(body: &Body) -> Result<(), Failed> {
    static SEEN: Mutex<BTreeSet<([u32; 3], String)>> = Mutex::new(BTreeSet::new());
    let most_shared = Target::of(body.cuda.capability).shared_bytes;
    let mut faults = Vec::new();
    for kernel in &body.cuda.kernels {
        if !SEEN
            .lock()?
            .insert(([body.cuda.capability, kernel.threads, kernel.shared_bytes], kernel.source.clone()))
        {
            continue;
        }
        let log = compile(&body.cuda, kernel)?.log;
        let registers =
            count(&log, " registers").ok_or_else(|| format!("{} has no account: {log}", kernel.entry))?;
        let [shared, spilled] =
            [" bytes smem", " bytes spill stores"].map(|unit| count(&log, unit).unwrap_or(0));
        let fits = registers * kernel.threads <= BLOCK_REGISTERS
            && shared + kernel.shared_bytes <= most_shared
            && spilled <= SPILLED_BYTES;
        // The assembler says so when it serialises warpgroup MMAs or ignores a register budget.
        if !fits || log.contains("Performance Loss") || log.contains("(C75") {
            faults.push(format!(
                "{}, with {} threads and {} more shared bytes: {log}",
                kernel.entry, kernel.threads, kernel.shared_bytes
            ));
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(faults.concat().into()) }
}

/// One kernel of each name: of a step and of its sampler, where sizes of shared memory count too, and then of the cases.
fn each_kernel((capability, card): (u32, &str), cases: &Cases) -> Result<(), Failed> {
    let overrides =
        Overrides { gpu: Some(card.into()), sampler_bytes: Some(400 << 20), ..Overrides::default() };
    let plan = Plan::from_compiled(shardwright_driver::compile(
        &shardwright_spec::parse("all.sw", MODEL)?,
        &overrides,
    )?)?;
    let (mut body, mut seen) =
        (shardwright_driver::compile_sampler(plan.envelope(), plan.body())?.body, BTreeSet::new());
    body.cuda.kernels.retain(|kernel| seen.insert((kernel.entry.clone(), kernel.shared_bytes)));
    let mut names = BTreeSet::from_iter(seen.into_iter().map(|(entry, _)| entry));
    for (_, build) in cases.0.iter().filter(|(name, _)| !lacks(capability, name)) {
        let own = crate::prepare(build, capability, 0)?.2;
        let is_new =
            |kernel: &&Kernel| own.cuda.capability == capability && names.insert(kernel.entry.clone());
        body.cuda.kernels.extend(own.cuda.kernels.iter().filter(is_new).cloned());
    }
    compiles(&body)
}

pub fn trials(cases: &Arc<Cases>) -> impl Iterator<Item = Trial> {
    CARDS.into_iter().map(|card| {
        let cases = cases.clone();
        Trial::test(format!("compiles::cards::{}", card.1), move || each_kernel(card, &cases))
    })
}
