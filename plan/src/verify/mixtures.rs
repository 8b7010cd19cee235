//! The contracts of routers and experts, and the host's table of routers.

use super::maps::formula;
use super::shapes::{F32, FLOAT, alike, dense, float, is};
use super::stage::{disjoint, region_of};
use super::{Checked, Within, ensure};
use crate::ops::op::{
    ADAPTERS, EXPERT_RUN, ExpertAdapters, Experts, Ferry, RouterRule, Routing, choice_cols, expert_cols,
    statistics_cols,
};
use crate::ops::rounds::Rounds;
use crate::{ALIGNMENT, Body, Category, DType, MAX_EXPERTS, MAX_INDEX, MAX_ROUTED_TOKENS, Tensor};

fn counts(experts: u64, top_k: u64) -> Checked {
    ensure!(
        (1..=MAX_EXPERTS).contains(&experts) && (1..=experts).contains(&top_k),
        "it chooses {top_k} of {experts} experts"
    );
    Ok(())
}

fn rule(rule: &RouterRule) -> Checked {
    rule.scores.iter().try_for_each(|scores| formula("scores", scores, 1, 2))?;
    counts(rule.experts, rule.top_k)?;
    ensure!([rule.scale, rule.aux_loss, rule.z_loss].iter().all(|x| x.is_finite()), "a factor is not finite");
    let Some(groups) = rule.groups else { return Ok(()) };
    ensure!(
        (1..=groups.count).contains(&groups.top) && rule.experts.is_multiple_of(groups.count),
        "its groups do not fit"
    );
    let size = rule.experts / groups.count;
    ensure!(size * groups.top >= rule.top_k && (size > 1 || !groups.top_two), "its groups are too small");
    Ok(())
}

pub fn routing(op: &Routing) -> Checked {
    rule(op.rule())?;
    let RouterRule { experts, top_k, .. } = *op.rule();
    let (wide, narrow) = (expert_cols(experts), choice_cols(top_k));
    let loss = |rule: &RouterRule, logits: &Tensor, live, load: &Option<Tensor>| {
        ensure!(load.is_some() == (rule.aux_loss != 0.0), "`load` and `aux_loss` come only together");
        load.iter().try_for_each(|load| {
            dense("load", load, F32, if load.rows == 1 { 1 } else { logits.rows }, wide)
        })?;
        is("logits", logits, FLOAT, logits.rows, wide).and(dense("live", live, F32, logits.rows, 1))
    };
    match op {
        Routing::Route { logits, balance, replay, live, choices, weights, .. } => {
            if let Some([routing, first]) = replay {
                dense("routing", routing, &[DType::I32], logits.rows, routing.cols.max(top_k))?;
                dense("first", first, F32, 1, 1)?;
            }
            is("logits", logits, FLOAT, logits.rows, wide).and(dense("live", live, F32, logits.rows, 1))?;
            balance.iter().try_for_each(|balance| is("balance", balance, F32, 1, wide))?;
            dense("choices", choices, F32, logits.rows, narrow).and(dense(
                "weights",
                weights,
                F32,
                logits.rows,
                narrow,
            ))
        }
        Routing::RouteGrad { logits, choices, dweights, dlogits, .. } => {
            is("logits", logits, FLOAT, logits.rows, wide).and(is(
                "dlogits",
                dlogits,
                FLOAT,
                logits.rows,
                wide,
            ))?;
            dense("choices", choices, F32, logits.rows, narrow).and(dense(
                "dweights",
                dweights,
                F32,
                logits.rows,
                narrow,
            ))
        }
        Routing::DocumentLoad { choices, positions, remaining, out, .. } => {
            [positions, remaining]
                .iter()
                .try_for_each(|column| dense("positions", column, &[DType::I32], out.rows, 1))?;
            dense("choices", choices, F32, out.rows, narrow).and(dense("out", out, F32, out.rows, wide))
        }
        Routing::Loss { rule, logits, choices, live, load, out } => {
            loss(rule, logits, live, load).and(dense("choices", choices, F32, logits.rows, narrow))?;
            dense("out", out, F32, logits.rows, statistics_cols(experts))
        }
        Routing::LossGrad { rule, logits, live, load, dlogits } => {
            loss(rule, logits, live, load).and(is("dlogits", dlogits, FLOAT, logits.rows, wide))
        }
        Routing::Spread { choices, narrow: own, wide: all, .. } => {
            dense("choices", choices, F32, all.rows, narrow)
                .and(dense("narrow", own, F32, all.rows, narrow))?;
            is("wide", all, FLOAT, all.rows, wide)
        }
    }
}

pub fn experts(op: &Experts) -> Checked {
    let (dispatch, x @ &Tensor { dtype, rows: tokens, cols: hidden, .. }, width) =
        (op.dispatch, &op.x, op.down.cols);
    counts(dispatch.all(), dispatch.top_k)?;
    let (ranks, sharing) = (dispatch.ranks.size, dispatch.sharing);
    ensure!(
        sharing > 0
            && ranks.is_multiple_of(sharing)
            && dispatch.experts.is_multiple_of((ranks / sharing).into()),
        "its experts do not divide over its ranks"
    );
    ensure!(
        tokens <= MAX_ROUTED_TOKENS && tokens * choice_cols(dispatch.top_k) <= MAX_INDEX,
        "it has too many tokens"
    );
    ensure!(tokens.is_multiple_of(dispatch.nodes.size.into()), "its tokens do not divide over its nodes");
    ensure!((1..=MAX_INDEX).contains(&dispatch.rows()), "a round has {} rows", dispatch.rows());
    ensure!(!op.regathers || op.can_regather(), "its rows cannot be gathered again");
    ensure!(ranks > 1 || dispatch.most_rounds(tokens) == 1, "one rank by itself takes one round");
    ensure!(hidden.is_multiple_of(8) && width.is_multiple_of(8), "its widths are not multiples of 8");

    float("x", x).and(alike(("x", x), &[("out", Some(&op.out))]))?;
    let by_choice = |name, tensor| dense(name, tensor, F32, tokens, choice_cols(dispatch.top_k));
    by_choice("choices", &op.choices).and(by_choice("weights", &op.weights))?;
    let gradients = op.gradients.as_ref().map_or([None; 3], |g| [g.dgate, g.dup, g.ddown]);
    let matrices = [
        ("gate", op.gate, width, hidden),
        ("up", Some(op.up), width, hidden),
        ("down", Some(op.down), hidden, width),
    ];
    ensure!(op.gate.is_some() || (op.biases.is_none() && gradients[0].is_none()), "it has no gate");
    for ((name, weight, rows, cols), gradient) in matrices.into_iter().zip(gradients) {
        let rows = rows.saturating_mul(dispatch.local());
        let stored = if op.fp8.is_some() { DType::E4m3 } else { dtype };
        weight.iter().try_for_each(|weight| dense(name, weight, &[stored], rows, cols))?;
        gradient.iter().try_for_each(|gradient| dense(name, gradient, &[dtype, DType::F32], rows, cols))?;
    }
    op.adapters.iter().try_for_each(|own| adapters(op, own))?;
    let sides = op.matrices().len() - 1;
    let (inputs, outputs) = if op.gradients.is_some() { (sides + 1, sides + 1) } else { (sides, 1) };
    formula("activation", &op.activation, inputs, outputs)?;
    op.biases.iter().flatten().try_for_each(|bias| dense("bias", bias, &[dtype], dispatch.local(), width))?;
    if let Some(gradients) = &op.gradients {
        let mut dbiases = gradients.dbiases.iter().flatten();
        dbiases.try_for_each(|dbias| dense("dbias", dbias, &[dtype, DType::F32], dispatch.local(), width))?;
        alike(("x", x), &[("dy", Some(&gradients.dy))]).and(by_choice("dweights", &gradients.dweights))?;
    }
    op.fp8.iter().try_for_each(|fp8| super::fp8::experts(op, fp8))?;
    has_room(Rounds::of(op), [&op.saved, &op.scratch])
}

pub fn ferry(op: &Ferry) -> Checked {
    super::ranks::well_formed(op.nodes)?;
    let (own, all) = if op.back { (&op.out, &op.x) } else { (&op.x, &op.out) };
    let rows = op.dispatch().rows();
    ensure!(!op.nodes.is_one() && own.rows <= MAX_ROUTED_TOKENS && rows <= MAX_INDEX, "it has {rows} rows");
    ensure!(
        op.experts > 0 && (0.0..=1.0).contains(&op.share),
        "it has {} experts, and a share of {}",
        op.experts,
        op.share
    );
    float("x", &op.x).and(dense("the gathered rows", all, &[own.dtype], rows, own.cols))?;
    op.choices.iter().try_for_each(|choices| dense("choices", choices, F32, rows, choices.cols))?;
    let can_cast = !op.back && own.dtype == DType::Bf16 && own.cols.is_multiple_of(EXPERT_RUN);
    ensure!(op.format.is_none_or(|format| can_cast && format.bytes() == 1), "its rows cannot travel in FP8");
    has_room(op.rounds(), [&op.saved, &op.scratch])
}

fn has_room(rounds: Rounds, [saved, scratch]: [&Tensor; 2]) -> Checked {
    for (name, memory, needs) in
        [("saved", saved, rounds.saved_bytes), ("scratch", scratch, rounds.scratch_bytes)]
    {
        dense(name, memory, F32, 1, memory.cols)?;
        ensure!(memory.offset.is_multiple_of(ALIGNMENT), "`{name}` is not aligned");
        ensure!(
            memory.extent_bytes() >= needs,
            "`{name}` has {} bytes, and needs {needs}",
            memory.extent_bytes()
        );
    }
    Ok(())
}

fn adapters(op: &Experts, own: &ExpertAdapters) -> Checked {
    let (rank, hidden, width) = (own.rank(), op.x.cols, op.down.cols);
    ensure!(
        rank > 0 && rank.is_multiple_of(8) && own.scale.is_finite(),
        "its adapters have rank {rank} and scale {}",
        own.scale
    );
    let shapes = [(rank, hidden), (width, rank), (width, rank), (rank, width), (hidden, rank)];
    for (at, (rows, cols)) in shapes.into_iter().enumerate() {
        let (name, rows, is_due) =
            (ADAPTERS[at][0], rows.saturating_mul(op.dispatch.local()), at != 1 || op.gate.is_some());
        let takes_gradient = is_due && op.gradients.is_some();
        ensure!(
            own.matrices[at].is_some() == is_due && (takes_gradient || own.gradients[at].is_none()),
            "`{name}` is out of place"
        );
        own.matrices[at].iter().try_for_each(|matrix| dense(name, matrix, &[op.x.dtype], rows, cols))?;
        own.gradients[at]
            .iter()
            .try_for_each(|sum| dense(name, sum, &[op.x.dtype, DType::F32], rows, cols))?;
    }
    Ok(())
}

/// Once the stages and the table of state have passed.
pub fn routers(body: &Body) -> Checked {
    let mut taken = vec![Vec::new(); body.stages.len()];
    let balances = body.state.parameters.iter().filter(|p| p.training.is_none() && p.slice.0.len() == 1);
    let balances: std::collections::BTreeMap<_, _> = balances.map(|p| (&p.name, p.elements())).collect();
    for router in &body.routers {
        let mut check = || {
            counts(router.experts, 1)?;
            let stage = body.stages.get(router.stage as usize).ok_or("its stage does not exist")?;
            let load = router.load.map(|load| (load, expert_cols(router.experts)));
            if let Some((layer, _)) = router.replay {
                let experts = body.task.replay.get(layer as usize).map(|layer| layer.experts);
                ensure!(experts == Some(router.experts), "it is not replayed layer {layer}");
            }
            let first = router.replay.map(|(_, offset)| (offset, 1));
            for (offset, words) in
                load.into_iter().chain(first).chain([(router.statistics, statistics_cols(router.experts))])
            {
                region_of(stage, offset, 4 * words, &[Category::Statistics])?;
                taken[router.stage as usize].push((offset..offset + 4 * words, &router.name));
            }
            let fits = |(name, rate): &(String, f32)| {
                balances.get(name) == Some(&router.experts) && rate.is_finite()
            };
            ensure!(router.balance.iter().all(fits), "its balance is not a frozen vector over its experts");
            Ok(())
        };
        check().within(format_args!("router {}", router.name))?;
    }
    taken.into_iter().try_for_each(disjoint)
}
