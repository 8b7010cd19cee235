//! Prints the `precision` section.

use super::Settings;
use super::train::selector;
use crate::{Compute, Fp8, Fp8Format, Recipe, Spec, State};

pub(super) fn precision(Spec { precision, model, .. }: &Spec) -> Settings {
    let settings = Settings::default()
        .maybe("default", (precision.default != Compute::Bf16).then_some(precision.default))
        .maybe("state", (precision.state == State::Bf16).then_some("bf16"))
        .maybe("base", precision.base.map(crate::Base::name))
        .maybe("base_experts", precision.mxfp4_experts.then_some("mxfp4"))
        .maybe("gather", precision.fp8_gather.then_some("fp8"));
    precision
        .rules
        .iter()
        .fold(settings, |settings, (modules, compute)| settings.set(&selector(modules, model), compute))
}

/// As a spec writes it.
impl std::fmt::Display for Compute {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&compute(*self))
    }
}

fn compute(compute: Compute) -> String {
    let Fp8 { recipe, gradients } = match compute {
        Compute::Bf16 => return "bf16".into(),
        Compute::Fp32 => return "fp32".into(),
        Compute::Fp8(fp8) => fp8,
    };
    let settings = Settings::default().push(recipe.name().into());
    let settings = match recipe {
        Recipe::Delayed { history, margin } => {
            settings.set("history", history).maybe("margin", (margin > 0).then_some(margin))
        }
        Recipe::Blockwise { power_of_two } => settings.flag("power_of_two", power_of_two),
        Recipe::Tensorwise | Recipe::Mxfp8 => settings,
    };
    let format = match gradients {
        Fp8Format::E4m3 => "e4m3",
        Fp8Format::E5m2 => "e5m2",
    };
    settings.maybe("gradients", (gradients != Fp8::new(recipe).gradients).then_some(format)).call("fp8")
}
