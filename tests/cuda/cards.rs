//! Kernels compile for each kind of card, within its registers and its shared memory.

use std::collections::BTreeSet;
use std::sync::Mutex;

use libtest_mimic::{Failed, Trial};
use shardwright::runtime::Plan;
use shardwright_plan::{Body, Target};
use shardwright_planner::Overrides;
use shardwright_runtime::PlanInternals;
use shardwright_runtime::cuda::compile::compile;

/// One for each compute capability.
const CARDS: [&str; 6] = ["a100-80gb", "rtx-3090", "rtx-4090", "h100-80gb", "b200", "rtx-5090"];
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

/// The capability whose kernels the cases of single ops get. Hopper runs them all.
pub fn under_test() -> u32 {
    std::env::var("SHARDWRIGHT_TEST_CAPABILITY")
        .map_or(90, |number| number.parse().expect("a capability, such as 89"))
}

/// The number before `unit` in the assembler's account.
fn count(log: &str, unit: &str) -> Option<u32> {
    log.split_once(unit)?.0.split_whitespace().last()?.parse().ok()
}

/// A kernel that several cases share is held to its limits by the first.
pub fn compiles(body: &Body) -> Result<(), Failed> {
    static SEEN: Mutex<BTreeSet<(u32, String)>> = Mutex::new(BTreeSet::new());
    let most_shared = Target::of(body.cuda.capability).shared_bytes;
    let mut faults = Vec::new();
    for kernel in &body.cuda.kernels {
        if !SEEN.lock()?.insert((body.cuda.capability, kernel.source.clone())) {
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

/// One kernel of each name and size of shared memory, of a step and of its sampler.
fn whole_plan(card: &str) -> Result<(), Failed> {
    let overrides =
        Overrides { gpu: Some(card.into()), sampler_bytes: Some(400 << 20), ..Overrides::default() };
    let plan = Plan::from_compiled(shardwright_driver::compile(
        &shardwright_spec::parse("all.sw", MODEL)?,
        &overrides,
    )?)?;
    let (mut body, mut seen) =
        (shardwright_driver::compile_sampler(plan.envelope(), plan.body())?.body, BTreeSet::new());
    body.cuda.kernels.retain(|kernel| seen.insert((kernel.entry.clone(), kernel.shared_bytes)));
    compiles(&body)
}

pub fn trials() -> impl Iterator<Item = Trial> {
    CARDS.into_iter().map(|card| Trial::test(format!("compiles::cards::{card}"), move || whole_plan(card)))
}
