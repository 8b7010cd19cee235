//! Which modules are FP8 under a layout, and whether its GPU and this version can run them.

use shardwright_plan::Layout;
use shardwright_spec::{Compute, Fp8, Owner, Parameter, Precision, Recipe, Role, Spec};

use super::{not_built, require};
use crate::Error;
use crate::target::gpu::Gpu;

/// The spec's section as a layout has it. Asked for FP8 by a flag, a spec that names none gets the simplest recipe.
pub fn precision(spec: &Spec, layout: &Layout) -> Precision {
    let mut precision = spec.precision.clone();
    if !layout.fp8 {
        precision.rules.retain(|(_, compute)| !matches!(compute, Compute::Fp8(_)));
    }
    precision.default = match (layout.precision, precision.default) {
        (shardwright_plan::Precision::Fp32, _) => Compute::Fp32,
        _ if !layout.fp8 => Compute::Bf16,
        _ if !precision.names_fp8() => Compute::Fp8(Fp8::new(Recipe::Tensorwise)),
        (_, Compute::Fp32) => Compute::Bf16,
        (_, default) => default,
    };
    precision
}

pub fn check(spec: &Spec, layout: &Layout, role: &Role, gpu: &Gpu) -> Result<(), Error> {
    if !layout.fp8 {
        return Ok(());
    }
    require(layout.precision == shardwright_plan::Precision::Bf16, || {
        "FP8 goes with BF16, not with FP32".into()
    })?;
    require(gpu.target().fp8, || {
        format!("the {} has no FP8; use bf16, or plan for an H100 or later", gpu.name)
    })?;
    for (module, compute) in precision(spec, layout).map(&spec.model, &role.heads) {
        let Compute::Fp8(fp8 @ Fp8 { recipe, .. }) = compute else { continue };
        require(recipe != Recipe::Mxfp8 || gpu.target().mxfp8, || {
            format!(
                "mxfp8 needs Blackwell, and the plan is for the {}; use fp8(blockwise), or --gpu b200",
                gpu.name
            )
        })?;
        if module.owner == Owner::Core {
            core(spec, &module, fp8, gpu)?;
        }
        if module.name == "lm" && spec.precision.fp8_gather {
            return Err(not_built(
                "the FP8 gather of the output layer",
                "remove `gather = fp8`, or the rule for `lm`",
            ));
        }
    }
    Ok(())
}

/// Attention's own products have one recipe and one kernel.
fn core(spec: &Spec, module: &Parameter, fp8: Fp8, gpu: &Gpu) -> Result<(), Error> {
    let (model, name) = (&spec.model, &module.name);
    if fp8 != Fp8::new(Recipe::Tensorwise) {
        let what = format!("`{}` for attention's own products (`{name}`)", Compute::Fp8(fp8));
        return Err(not_built(what, "write `attention.core = fp8(tensorwise)`, with no options"));
    }
    if !gpu.target().wgmma {
        let what = format!("FP8 for attention's own products (`{name}`) on the {}", gpu.name);
        return Err(not_built(what, "plan for Hopper, or remove the rule for `attention.core`"));
    }
    let attentions = module.block(model).into_iter().flat_map(|block| block.layer().attentions());
    let own = attentions.filter(|heads| heads.scores.core == module.local_name());
    own.map(|heads| (heads.head_dim, heads.value_dim))
        .try_for_each(|(keys, values)| core_widths(name, keys, values))
}

fn core_widths(name: &str, keys: u64, values: u64) -> Result<(), Error> {
    require(keys.is_multiple_of(32) && values.is_multiple_of(32) && keys <= 192 && values <= 128, || {
        format!(
            "FP8 for `{name}` needs keys of up to 192 and values of up to 128, in multiples of 32, and they are \
             {keys} and {values}; remove that rule"
        )
    })
}
