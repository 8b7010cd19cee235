//! A whole step under each recipe that Hopper has, against its emulation on the same layout.

use libtest_mimic::{Failed, Trial};
use shardwright::runtime::{Device, Example, Plan, Trainer};
use shardwright_cli::probe::relative_error;
use shardwright_planner::Overrides;
use shardwright_runtime::PlanInternals;

/// The vocabulary, the width, and the MLP.
type Model = (u32, u32, &'static str);
const DENSE: Model = (256, 256, "swiglu(256)");
/// Large enough for our own forward products, and for gradients that are read untransposed.
const LARGE: Model = (8192, 512, "swiglu(8192)");
/// Every token takes both experts, so that rounding changes no choice.
const EXPERTS: Model = (256, 256, "moe(experts = 2, top_k = 2, ffn = 128)");

/// Makes a layout of the flags for one device.
type Layout = fn(Overrides) -> Overrides;
const SINGLE: Layout = |flags| flags;
const SHARDED: Layout = |flags| Overrides { dp: Some(2), zero: Some(3), ..flags };
const GATHERED: Layout = |flags| Overrides { tp: Some(2), sp: Some(true), ..flags };
const IN_CHUNKS: Layout = |flags| Overrides { tp_chunks: Some(2), ..GATHERED(flags) };

/// Those of the second step, which under delayed scaling is the first that has a history.
fn gradients(
    (vocab, hidden, mlp): Model,
    precision: &str,
    layout: Layout,
    device: Device,
) -> anyhow::Result<Vec<f32>> {
    let source = format!(
        "model m {{ vocab = {vocab}, hidden = {hidden}, layers = [b], block b {{ attention = mha(4), mlp = {mlp} }} }}
         precision {{ {precision} }}
         train {{ seq = 128, micro_batch = 2, optimizer = adamw(lr = 1e-9) }}"
    );
    let overrides = layout(crate::cards::overrides());
    let plan = shardwright_driver::compile(&shardwright_spec::parse("m.sw", &source)?, &overrides)?;
    let mut trainer = Trainer::simulated(&Plan::from_compiled(plan)?, device)?;
    trainer.init_weights()?;
    let row = |seed: u32| (0..129).map(|at| (at * at * seed + at / 3) % 256).collect::<Vec<u32>>();
    let examples: Vec<_> = (1..5).map(|seed| Example::new(row(seed))).collect();
    (0..2).try_for_each(|_| trainer.step(&examples).map(drop))?;
    let names: Vec<_> = trainer.plan().parameters().map(|parameter| parameter.name).collect();
    Ok(names.iter().map(|name| trainer.gradient(name)).collect::<Result<Vec<_>, _>>()?.concat())
}

/// One value that rounds the other way changes all that follows, so the bits differ. But a GPU that rounded in its own way
/// would be further from the emulation than BF16 is, by a factor of √2.
fn check(model: Model, precision: &str, layout: Layout) -> Result<(), Failed> {
    let emulated = gradients(model, precision, layout, Device::Cpu)?;
    let error = relative_error(&gradients(model, precision, layout, Device::Cuda)?, &emulated);
    let rounding = relative_error(&gradients(model, "", layout, Device::Cpu)?, &emulated);
    let outcome =
        format!("{precision}: the GPU is {error:.2e} from the emulation, and BF16 is {rounding:.2e}");
    println!("{outcome}");
    if error <= rounding { Ok(()) } else { Err(outcome.into()) }
}

pub fn trials() -> impl Iterator<Item = Trial> {
    let cases = [
        ("tensorwise", DENSE, "default = fp8, attention.core = fp8, lm = fp8", SINGLE),
        ("delayed", DENSE, "default = fp8(delayed)", SINGLE),
        ("blockwise", EXPERTS, "default = fp8(blockwise), gather = fp8", SHARDED),
        ("large_tensorwise", LARGE, "default = fp8, lm = fp8", SINGLE),
        ("large_blockwise", LARGE, "default = fp8(blockwise)", SINGLE),
        ("gathered_blockwise", DENSE, "default = fp8(blockwise)", GATHERED),
        ("in_chunks", DENSE, "default = fp8", IN_CHUNKS),
    ];
    cases.into_iter().map(|(name, model, precision, layout)| {
        Trial::test(format!("runs::fp8::step_{name}"), move || check(model, precision, layout))
    })
}
