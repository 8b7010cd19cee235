//! The host's table of routers.

use shardwright_plan::Op;
use shardwright_plan::op::{Router, Routing};
use shardwright_spec::{Owner, Parameter, ParameterKind};

use super::Site;
use crate::passes::Compiled;
use crate::passes::lower::Key;
use crate::passes::schedule::Section;

pub fn table(sites: &[Site]) -> Vec<Router> {
    let mut routers = Vec::new();
    for (stage, &Site { context, chain, units, contents, arena, .. }) in (0..).zip(sites) {
        for index in contents.units() {
            let (unit, Some(forward)) = (&chain.units[index], units[index].routines.get(&Section::Forward))
            else {
                continue;
            };
            let rules = forward.routine.ops.iter().filter_map(|op| match op {
                Op::Routing(Routing::Route { rule, .. }) => Some(rule),
                _ => None,
            });
            let named = |leaf: fn(&Parameter) -> bool| {
                unit.parameters.iter().map(|(p, _)| p).filter(move |p| leaf(p))
            };
            let mut balances = named(|parameter| parameter.kind == ParameterKind::Balance);
            let weights = named(|parameter| {
                parameter.owner == Owner::Router && parameter.kind == ParameterKind::Matrix
            });
            for (at, (rule, weight)) in rules.zip(weights).enumerate() {
                let offset =
                    |key| (forward.bytes(&key) > 0).then(|| arena.offset(index, Section::Forward, &key));
                let rate = |balance: &Parameter| {
                    Some((balance.name.clone(), context.spec.balance_rate(balance)? as f32))
                };
                let replays = |unit: &&&Compiled| unit.bytes(&[Section::Forward], &Key::Replay(0)) > 0;
                let layer = || units[..index].iter().filter(replays).count() as u32;
                routers.push(Router {
                    name: weight.name[..weight.name.len() - weight.local_name().len() - 1].into(),
                    stage,
                    experts: rule.experts,
                    statistics: offset(Key::Statistics(at)).expect("each router keeps statistics"),
                    load: offset(Key::StepLoad(at)),
                    replay: offset(Key::Replay(at)).map(|offset| (layer(), offset)),
                    has_loss: rule.aux_loss != 0.0 || rule.z_loss != 0.0,
                    balance: balances.next().and_then(rate),
                });
            }
        }
    }
    routers
}
