//! A gradient that is not finite, on the GPU: the update is skipped, leaves no trace, and the op at fault is found.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use shardwright::runtime::{Device, Example, Plan, Trainer};
use shardwright_planner::Overrides;
use shardwright_runtime::PlanInternals;

const HIDDEN: usize = 128;
/// The token whose embedding holds a NaN.
const SPOILED: u32 = 100;

/// The bits of the weights after two good steps, with or without a bad one between them.
fn weights(mlp: &str, dp: u32, interrupted: bool) -> Result<Vec<u32>> {
    let source = format!(
        "model m {{ vocab = 256, hidden = {HIDDEN}, layers = [b], head lm {{ tied = false }}
           block b {{ attention = mha(2), mlp = {mlp} }} }}
         train {{ seq = 128 }}"
    );
    let overrides = Overrides {
        dp: Some(dp),
        zero: (dp > 1).then_some(3),
        deterministic: true,
        ..crate::cards::overrides()
    };
    let plan = shardwright_driver::compile(&shardwright_spec::parse("m.sw", &source)?, &overrides)?;
    let mut trainer = Trainer::simulated(&Plan::from_compiled(plan)?, Device::Cuda)?;
    trainer.init_weights()?;
    let names: Vec<_> = trainer.plan().parameters().map(|parameter| parameter.name).collect();
    let mut table = trainer.parameter(&names[0])?;
    table[SPOILED as usize * HIDDEN] = f32::NAN;
    trainer.set_parameter(&names[0], &table)?;

    let (good, bad) = ([Example::new([1, 2, 3, 4])], [Example::new([5, SPOILED, 7])]);
    trainer.step(&good)?;
    if interrupted {
        ensure!(trainer.step(&bad)?.update.skipped, "the update was not skipped");
        let fault = trainer.find_non_finite(&bad)?;
        ensure!(fault.as_ref().is_some_and(|fault| fault.starts_with("embed ")), "the fault is {fault:?}");
        let fault = trainer.find_non_finite(&good)?;
        ensure!(fault.is_none(), "a good batch has the fault {fault:?}");
    }
    ensure!(trainer.step(&good)?.update.step == 2, "a good update was skipped");
    let all = names.iter().map(|name| trainer.parameter(name)).collect::<Result<Vec<_>, _>>()?;
    Ok(all.into_iter().flatten().map(f32::to_bits).collect())
}

pub fn trials() -> impl Iterator<Item = Trial> {
    let experts = "moe(experts = 4, top_k = 2, ffn = 128, balance = bias(0.01))";
    [("dense", "swiglu(256)", 1), ("experts", experts, 2)].into_iter().map(|(name, mlp, dp)| {
        Trial::test(format!("runs::skipped_step::{name}"), move || {
            let same = weights(mlp, dp, true)? == weights(mlp, dp, false)?;
            if same { Ok(()) } else { Err("the skipped update changed the weights".into()) }
        })
    })
}
