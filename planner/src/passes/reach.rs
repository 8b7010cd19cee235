//! Which trainable parameters each loss's gradient reaches, read from the forward graphs, and the spec's claims about that.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_plan::op::Routing;
use shardwright_plan::task::Reach;
use shardwright_plan::{Access, BaseRole, Op};
use shardwright_spec::{Parameter, Term};

use crate::ir::{Graph, Home};
use crate::model::units::Chain;
use crate::passes::forward;
use crate::{Context, Error};

pub fn table(context: &Context, chain: &Chain) -> Vec<Reach> {
    let one = |term: Term| {
        let reached = of(context, chain, term);
        let runs = reached.chunk_by(|a, b| a.0 + 1 == b.0).map(|run| run[0].0..run[0].0 + run.len());
        Reach { loss: term.name().into(), parameters: runs.collect() }
    };
    context.role().terms(&context.spec.model).into_iter().map(one).collect()
}

/// In the order of the state's table, each with its index there.
fn of<'a>(context: &Context, chain: &'a Chain, term: Term) -> Vec<(usize, &'a Parameter)> {
    let (mut names, mut known, mut above) = (BTreeSet::new(), BTreeMap::new(), false);
    for unit in chain.units.iter().rev() {
        let kind = &chain.kinds[unit.kind].1;
        let (slots, input) = &*known
            .entry((unit.kind, above))
            .or_insert_with(|| in_unit(&forward::build(context, kind), term, above));
        // Slots after a unit's own are borrowed, under their full names.
        let name =
            |slot: usize| unit.parameters.get(slot).map_or(&kind.slots[slot].name, |(own, _)| &own.name);
        names.extend(slots.iter().filter(|&&slot| kind.slots[slot].trainable).map(|&slot| name(slot)));
        above = *input;
    }
    let all = chain.units.iter().flat_map(|unit| unit.parameters.iter().map(|(parameter, _)| parameter));
    all.enumerate().filter(|(_, parameter)| names.contains(&parameter.name)).collect()
}

/// The slots that the gradient reaches, and whether it reaches the unit's input. `above` says so of its output.
fn in_unit(graph: &Graph, term: Term, above: bool) -> (Vec<usize>, bool) {
    let mut reached: BTreeSet<_> =
        graph.boundaries(BaseRole::Output).into_iter().filter(|_| above).map(|(y, _)| y).collect();
    for id in graph.ops().into_iter().rev() {
        let op = graph.op(id);
        let starts = match &op {
            Op::Head(head) => term == if head.depth == 0 { Term::Main } else { Term::Mtp },
            Op::Routing(Routing::Loss { rule, .. }) => {
                term == Term::Balance && (rule.aux_loss != 0.0 || rule.z_loss != 0.0)
            }
            _ => false,
        };
        let with_parts = |value| graph.parts(value).into_iter().chain([value]);
        // No gradient passes through a router's choices.
        let continues = op.operands().into_iter().any(|(field, access, &value)| {
            access != Access::Read
                && field != "choices"
                && with_parts(value).any(|part| reached.contains(&part))
        });
        for (field, access, &value) in op.operands().into_iter().filter(|_| starts || continues) {
            if access == Access::Read && graph.passes_gradient(id, field) {
                reached.extend(with_parts(value));
            }
        }
    }
    let slots = reached.iter().flat_map(|&value| match &graph.value(value).home {
        Home::Weight(slots) => slots.clone(),
        _ => Vec::new(),
    });
    (slots.collect(), graph.boundaries(BaseRole::Input).iter().any(|(x, _)| reached.contains(x)))
}

pub fn check(context: &Context, chain: &Chain) -> Result<(), Error> {
    let (model, role) = (&context.spec.model, context.role());
    let terms = role.terms(model);
    for claim in context.spec.assertions.reaches.iter().filter(|claim| terms.contains(&claim.term)) {
        let mut outside = of(context, chain, claim.term);
        outside.retain(|(_, parameter)| !claim.allows(model, parameter));
        if let [(_, first), others @ ..] = &outside[..] {
            let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
            return Err(Error::Invalid(format!(
                "the assertion `reach {}` fails in role `{}`: that loss also reaches `{}`{more}",
                claim.term.name(),
                role.name,
                first.name
            )));
        }
    }
    Ok(())
}
