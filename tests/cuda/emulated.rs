//! One rank with stand-ins for its collectives: on streams and without them, against the CPU's mirrored rank.

use libtest_mimic::{Failed, Trial};
use shardwright::runtime::{Example, Plan, Trainer};
use shardwright_planner::Overrides;
use shardwright_runtime::backend::Backend;
use shardwright_runtime::cpu::CpuBackend;
use shardwright_runtime::cuda::{CudaBackend, compile, stand_in};
use shardwright_runtime::{PlanInternals, TrainerInternals};

const SOURCE: &str = "model m { vocab = 512, hidden = 64, layers = [b * 2]
    block b { attention = gqa(heads = 4, kv_heads = 2), mlp = moe(experts = 32, top_k = 8, ffn = 32, shared_ffn = 32) } }
  precision { default = fp32 }
  train { seq = 64, global_batch = 16 }";

pub fn slow_links() -> stand_in::Links {
    stand_in::Links { price: Box::new(|_, _| 1e-4), keep_order: true }
}

fn compiles() -> Result<(), Failed> {
    let table = stand_in::table(crate::cards::under_test());
    let log = compile::compile(&table, &table.kernels[0])?.log;
    if log.contains(" 0 bytes spill stores") { Ok(()) } else { Err(log.into()) }
}

fn runs(hiding: Overrides) -> Result<(), Failed> {
    let (gpus, tp, ep, zero) = (Some(16), Some(2), Some(16), Some(3));
    let flags = Overrides { gpus, tp, ep, zero, sp: Some(true), ..hiding };
    let plan =
        Plan::from_compiled(shardwright_driver::compile(&shardwright_spec::parse("m.sw", SOURCE)?, &flags)?)?;
    let example = |row: u32| Example::new(Vec::from_iter((0..65).map(|at| (at * at + 7 * row) % 256)));
    let norm = |backend: Box<dyn Backend>| {
        let mut trainer = Trainer::with_backend(&plan, backend)?;
        trainer.init_repeating_weights()?;
        Ok::<_, Failed>(trainer.step(&Vec::from_iter((0..16).map(example)))?.update.grad_norm)
    };
    let expected = norm(Box::new(CpuBackend::mirrored(plan.body().clone())?))?;
    for links in [None, Some(slow_links())] {
        let got = norm(Box::new(CudaBackend::emulated(plan.body().clone(), links)?))?;
        if !(0.9999..1.0001).contains(&(got / expected)) {
            return Err(format!("the gradients' norm is {got}, and {expected} on the CPU").into());
        }
    }
    Ok(())
}

pub fn trials(no_nvrtc: bool, no_gpu: bool) -> [Trial; 3] {
    let paired = || runs(Overrides { overlap: Some(true), ..Overrides::default() });
    let in_chunks = || runs(Overrides { tp_chunks: Some(4), ..Overrides::default() });
    [
        Trial::test("compiles::stand_in", compiles).with_ignored_flag(no_nvrtc),
        Trial::test("runs::emulated_rank", paired).with_ignored_flag(no_gpu),
        Trial::test("runs::emulated_rank_in_chunks", in_chunks).with_ignored_flag(no_gpu),
    ]
}
