//! Which frozen weights, and which moments, are held quantised.

use shardwright_plan::{Codec, Layout};
use shardwright_spec::{Base, Parameter, Role, Spec};

use super::require;
use crate::Error;

/// The layers' projections and experts whose rows are whole blocks.
pub fn codec(spec: &Spec, parameter: &Parameter) -> Option<Codec> {
    let codec = match spec.precision.base {
        _ if keeps_mxfp4(spec) && parameter.experts_module().is_some() => Codec::Mxfp4,
        Some(Base::Nf4) => Codec::Nf4,
        Some(Base::Fp8) => Codec::Fp8,
        None => return None,
    };
    let is_matrix = parameter.adaptable() || parameter.experts_module().is_some();
    let is_frozen = spec.treatment(parameter).frozen;
    (is_matrix && is_frozen && parameter.shape.last()?.is_multiple_of(Codec::BLOCK)).then_some(codec)
}

fn keeps_mxfp4(spec: &Spec) -> bool {
    spec.precision.mxfp4_experts && spec.model.lora.is_some()
}

/// AdamW's matrices whose rows are whole blocks.
pub fn has_short_moments(spec: &Spec, parameter: &Parameter) -> bool {
    spec.train.optimizer.eight_bit
        && matches!(parameter.shape[..], [.., _, row] if row.is_multiple_of(Codec::BLOCK))
        && spec.train.momentum(parameter).is_none()
        && !spec.treatment(parameter).frozen
}

pub fn check(spec: &Spec, role: &Role, is_fp8: bool) -> Result<(), Error> {
    let is_used = || spec.model.parameters_with(&role.heads).iter().any(|own| has_short_moments(spec, own));
    require(!spec.train.optimizer.eight_bit || !role.trains() || is_used(), || {
        format!(
            "eight bits are for AdamW's matrices with a multiple of {} inputs, and none of those trains",
            Codec::BLOCK
        )
    })?;
    require(!is_fp8 || !keeps_mxfp4(spec), || {
        "experts in MXFP4 do not go with GEMMs in FP8; give --precision bf16, or delete `base_experts` from the spec that \
         `import` writes"
            .into()
    })?;
    let Some(base) = spec.precision.base.map(Base::name) else { return Ok(()) };
    require(!is_fp8, || format!("base = {base} does not go with GEMMs in FP8; give --precision bf16"))?;
    let parameters = spec.model.parameters_with(&role.heads);
    require(parameters.iter().any(|parameter| codec(spec, parameter).is_some()), || {
        format!(
            "base = {base} is for frozen matrices with a multiple of {} inputs, and there is none; give --lora RANK",
            Codec::BLOCK
        )
    })
}

/// As `--base nf4` makes it, if that would change it.
pub fn with_nf4(spec: &Spec, layout: &Layout) -> Option<Spec> {
    let mut spec = spec.precision.base.is_none().then(|| spec.clone())?;
    spec.precision.base = Some(Base::Nf4);
    check(&spec, spec.role(&layout.role)?, layout.fp8).ok().map(|()| spec)
}
