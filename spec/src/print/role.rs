//! Prints roles, and what is asserted of them.

use super::train::selectors;
use super::{Settings, list, real};
use crate::{Loss, Role, Spec};

pub(super) fn role(role: &Role) -> String {
    let heads = list(role.heads.iter().map(|head| head.name().into()).collect());
    Settings::default()
        .set("heads", heads)
        .set("loss", loss(&role.loss))
        .flag("replay_routing", role.replay_routing)
        .section(&format!("role {}", role.name))
}

fn loss(loss: &Loss) -> String {
    let settings = Settings::default();
    match *loss {
        Loss::CrossEntropy { z_loss, label_smoothing } => settings
            .real("z_loss", z_loss, 0.0)
            .real("label_smoothing", label_smoothing, 0.0)
            .call("cross_entropy"),
        Loss::Formula(ref loss) => loss.call.to_string(),
        Loss::Dpo { beta } => settings.set("beta", real(beta)).call("dpo"),
        Loss::Distill(distill) => settings
            .set("top_k", distill.top_k)
            .real("temperature", distill.temperature, 1.0)
            .real("cross_entropy", distill.cross_entropy, 0.0)
            .call("distill"),
        Loss::Custom { temperature } => settings.real("temperature", temperature, 1.0).call("custom"),
        Loss::None { temperature, top_k } => settings
            .real("temperature", temperature, 1.0)
            .maybe("top_k", (top_k > 0).then_some(top_k))
            .call("none"),
    }
}

pub(super) fn assertions(spec: &Spec) -> Settings {
    let reaches = spec.assertions.reaches.iter().map(|reach| {
        format!("reach {} = {}", reach.term.name(), list(selectors(&reach.within, &spec.model)))
    });
    let bounds = spec.assertions.bounds.iter();
    let bounds =
        bounds.map(|bound| format!("{} {} {}", bound.metric, bound.comparison.symbol(), real(bound.limit)));
    Settings(reaches.chain(bounds).collect())
}
