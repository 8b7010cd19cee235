//! Routers and experts, on one rank and on several.

use shardwright_cli::probe::Probe;
use shardwright_plan::DType::{self, Bf16, F32};
use shardwright_plan::op::{
    Dispatch, ExpertAdapters, ExpertGradients, ExpertGroups, Experts, Ferry, RouterRule, Routing,
    choice_cols, expert_cols, statistics_cols,
};
use shardwright_plan::rounds::Rounds;
use shardwright_plan::{Op, Span, Tensor};

use crate::formulas::{OWN, SWIGLU, gated, single};
use crate::{Case, Cases};

/// More choices than the sort takes in one pass.
pub const TOKENS: u64 = 1100;
const SOFTMAX: RouterRule = RouterRule {
    experts: 12,
    top_k: 3,
    scores: None,
    groups: None,
    normalize: false,
    scale: 1.5,
    aux_loss: 0.5,
    z_loss: 0.1,
};

/// Routes tokens, of which the last ten are padding. The bias keeps expert 0 idle and sends all to expert 1.
fn route(probe: &mut Probe, rule: RouterRule, rank: u32) -> (Routing, [Tensor; 4]) {
    let (wide, noise) = (expert_cols(rule.experts), probe.noise(2.0).skip(rank as usize));
    let logits = probe.floats(F32, TOKENS, wide, noise);
    let balance = Some(probe.floats(F32, 1, wide, [-9.0, 9.0].into_iter().chain(std::iter::repeat(0.0))));
    let live =
        probe.floats(F32, TOKENS, 1, (0..TOKENS).map(|token| if token < TOKENS - 10 { 0.01 } else { 0.0 }));
    let [choices, weights] = [(); 2].map(|()| probe.blank(F32, TOKENS, choice_cols(rule.top_k)));
    // The second of two layers replays, but for every third token.
    let given = |at: u64| if (at / 6).is_multiple_of(3) { -1.0 } else { (at * 5 % rule.experts) as f32 };
    let replay = (rule.scores.is_some() && rule.top_k == 3).then(|| {
        [probe.floats(DType::I32, TOKENS, 6, (0..).map(given)), probe.floats(F32, 1, 1, [3.0].into_iter())]
    });
    (
        Routing::Route { rule, logits, balance, replay, live, choices, weights },
        [logits, live, choices, weights],
    )
}

fn router(probe: &mut Probe, rule: RouterRule) -> Vec<Op> {
    let (route, [logits, live, choices, weights]) = route(probe, rule.clone(), 0);
    let (positions, remaining) = probe.documents(&[1, 1000, 89, 10]);
    let [load, first, second, spread] = [(); 4].map(|()| probe.blank(F32, TOKENS, logits.cols));
    let taken = probe.blank(F32, TOKENS, weights.cols);
    let (dweights, out) = (
        probe.normal(F32, TOKENS, weights.cols, 1.0),
        probe.blank(F32, TOKENS, statistics_cols(rule.experts)),
    );
    let ops = [
        route,
        Routing::RouteGrad { rule: rule.clone(), logits, choices, dweights, dlogits: first },
        Routing::DocumentLoad { rule: rule.clone(), choices, positions, remaining, out: load },
        Routing::Loss { rule: rule.clone(), logits, choices, live, load: Some(load), out },
        Routing::Spread { rule: rule.clone(), gradient: false, choices, narrow: weights, wide: spread },
        Routing::Spread { rule: rule.clone(), gradient: true, choices, narrow: taken, wide: logits },
        Routing::LossGrad { rule, logits, live, load: Some(load), dlogits: second },
    ];
    ops.map(Op::Routing).into()
}

/// The types are the operands' and the gradients'; the sizes are the hidden one and an expert's width.
pub fn experts(
    probe: &mut Probe,
    [dtype, summed]: [DType; 2],
    [hidden, width]: [u64; 2],
    dispatch: Dispatch,
    rank: u32,
) -> Vec<Op> {
    let (route, [_, _, choices, weights]) = route(probe, SOFTMAX, rank);
    let local = dispatch.local();
    let [x, dy] = [(); 2].map(|()| probe.normal(dtype, TOKENS, hidden, 1.0));
    let shapes = [(local * width, hidden), (local * width, hidden), (local * hidden, width)];
    let [gate, up, down] = shapes.map(|(rows, cols)| probe.normal(dtype, rows, cols, 0.1));
    let [dgate, dup, ddown] = shapes.map(|(rows, cols)| Some(probe.normal(summed, rows, cols, 1.0)));
    let ([out, dx], dweights) =
        ([(); 2].map(|()| probe.blank(dtype, TOKENS, hidden)), probe.blank(F32, TOKENS, weights.cols));
    // Those that are narrow and ragged have biases and an activation of their own, and by themselves save no rows.
    let (is_own, activation) = (width == 40, gated(if width == 40 { OWN } else { SWIGLU }));
    let biases = is_own.then(|| [(); 2].map(|()| probe.normal(dtype, local, width, 1.0)));
    let dbiases = [(); 2].map(|()| is_own.then(|| probe.normal(summed, local, width, 1.0)));
    let gradients = Some(ExpertGradients { dy, dweights, dgate, dup, ddown, dbiases });
    let mut backward = Experts {
        dispatch,
        activation: activation.gradient(&[0, 1]),
        biases,
        x,
        choices,
        weights,
        gate: Some(gate),
        adapters: None,
        up,
        down,
        saved: x,
        scratch: x,
        out: dx,
        gradients,
        fp8: None,
        regathers: hidden == 136 && dispatch.ranks.is_one(),
    };
    make_room(probe, &mut backward);
    let forward = Experts { activation, out, gradients: None, ..backward.clone() };
    vec![Op::Routing(route), Op::Experts(forward), Op::Experts(backward)]
}

fn make_room(probe: &mut Probe, backward: &mut Experts) {
    let rounds = Rounds::of(backward);
    [backward.saved, backward.scratch] =
        [rounds.saved_bytes, rounds.scratch_bytes].map(|bytes| probe.blank(F32, 1, bytes / 4));
}

/// Takes the gate from `experts`, or freezes them under adapters of a rank, or both.
fn vary(probe: &mut Probe, ops: &mut [Op], is_gated: bool, rank: Option<u64>) {
    let [_, Op::Experts(forward), Op::Experts(backward)] = ops else {
        unreachable!("they follow the router")
    };
    let gradients = backward.gradients.as_mut().expect("it is the backward pass");
    if !is_gated {
        forward.activation = single("max(a, 0) ^ 2");
        (backward.activation, backward.gate, gradients.dgate) =
            (forward.activation.gradient(&[0]), None, None);
    }
    if let Some(rank) = rank {
        let (local, up, down) = (backward.dispatch.local(), backward.up, backward.down);
        let shapes = [
            (local * rank, up.cols),
            (up.rows, rank),
            (up.rows, rank),
            (local * rank, down.cols),
            (down.rows, rank),
        ];
        let [matrices, sums] = [(up.dtype, 0.1), (F32, 1.0)].map(|(dtype, std)| {
            std::array::from_fn(|at| {
                (is_gated || at != 1).then(|| probe.normal(dtype, shapes[at].0, shapes[at].1, std))
            })
        });
        (gradients.dgate, gradients.dup, gradients.ddown) = (None, None, None);
        backward.adapters = Some(ExpertAdapters { scale: 1.5, matrices, gradients: sums });
    }
    make_room(probe, backward);
    let adapters = backward.adapters.clone().map(|own| ExpertAdapters { gradients: [None; 5], ..own });
    *forward = Experts {
        activation: forward.activation.clone(),
        out: forward.out,
        adapters,
        gradients: None,
        ..backward.clone()
    };
}

pub fn add(cases: &mut Cases) {
    let groups = Some(ExpertGroups { count: 4, top: 2, top_two: true });
    let sigmoid =
        RouterRule { scores: Some(single("sigmoid(a)").with_slopes(1)), groups, normalize: true, ..SOFTMAX };
    // A lane then holds several experts, groups and choices.
    let groups = Some(ExpertGroups { count: 35, top: 20, top_two: false });
    let wide = RouterRule { experts: 140, top_k: 36, groups, ..SOFTMAX };
    for (name, rule) in [("softmax", SOFTMAX), ("sigmoid", sigmoid), ("wide", wide)] {
        cases
            .add(format!("mixture::router_{name}"), move |probe| Case::new(F32, router(probe, rule.clone())));
    }
    cases.add_ranks("mixture::pieces", 3, |probe, _| {
        let (x, [own, spread]) =
            (probe.normal(Bf16, 33, 72, 1.0), [11, 33].map(|rows| probe.blank(Bf16, rows, 72)));
        let piece = |spread, x, out| Op::Piece { ranks: Span::new(1, 3), spread, x, out };
        Case::new(Bf16, [piece(false, x, own), piece(true, own, spread)])
    });
    // Alone, with a few tiles and with several for each block; and two runs of experts on two ranks each, in several rounds.
    for (name, types, sizes, ranks, sharing, capacity) in [
        ("ragged", [Bf16, F32], [136, 40], 1, 1, 3 * TOKENS),
        ("many_tiles", [Bf16, Bf16], [2056, 264], 1, 1, 3 * TOKENS),
        ("rounds", [Bf16, F32], [192, 128], 4, 2, 900),
        ("fp32_rounds", [F32, F32], [136, 40], 4, 2, 900),
    ] {
        let dispatch = Dispatch {
            experts: 12,
            top_k: 3,
            ranks: Span::new(1, ranks),
            sharing,
            capacity,
            nodes: Span::ONE,
            pads: false,
        };
        cases.add_ranks(format!("mixture::experts_{name}"), ranks, move |probe, rank| {
            Case::new(types[0], experts(probe, types, sizes, dispatch, rank))
        });
    }
    cases.add_lending("mixture::experts_many_tiles");
    cases.add_ranks("mixture::experts_of_two_nodes".to_owned(), 4, |probe, rank| {
        let (ranks, nodes) = (Span::new(1, 2), Span::new(2, 2));
        let dispatch =
            Dispatch { experts: 6, top_k: 3, ranks, sharing: 1, nodes, capacity: 900, pads: false };
        Case::new(Bf16, experts(probe, [Bf16, F32], [192, 128], dispatch, rank))
    });
    for (name, format) in [
        ("mixture::ferry", None),
        ("fp8::ferry_e4m3", Some(DType::E4m3)),
        ("fp8::ferry_e5m2", Some(DType::E5m2)),
    ] {
        cases.add_ranks(name, 3, move |probe, rank| {
            // Of four experts a node, and with some places that chose none.
            let ids = Vec::from_iter(
                probe.ids(40).take(3 * 1100 * 8).map(|id| if id < 12 { id as f32 } else { -1.0 }),
            );
            let choices = Some(probe.floats(F32, 3 * 1100, 8, ids.into_iter()));
            let noise = probe.noise(1.0).skip(rank as usize);
            let x = probe.floats(Bf16, 1100, 256, noise);
            // The rows between those that arrive stay as they are.
            let (out, sums) =
                (probe.floats(Bf16, 3300, 256, std::iter::repeat(7.0)), probe.blank(Bf16, 1100, 256));
            let [saved, scratch] = [1 << 13, 1 << 20].map(|cols| probe.blank(F32, 1, cols));
            let nodes = Span::new(1, 3);
            let there = Ferry {
                nodes,
                experts: 4,
                share: 0.5,
                pads: false,
                back: false,
                format,
                choices,
                saved,
                scratch,
                x,
                out,
            };
            let back = Ferry { back: true, format: None, choices: None, x: out, out: sums, ..there };
            Case { tolerance: 0.0, ..Case::new(Bf16, [there, back].map(Op::Ferry)) }
        });
    }
    for (name, dtype, ranks, is_gated, lora) in [
        ("ungated", Bf16, 1, false, None),
        ("adapted", Bf16, 1, true, Some(16)),
        ("adapted_rounds", Bf16, 2, true, Some(8)),
        ("adapted_ungated", Bf16, 1, false, Some(72)),
        ("fp32_adapted", F32, 1, true, Some(8)),
    ] {
        let capacity = if ranks == 1 { 3 * TOKENS } else { 900 };
        let dispatch = Dispatch {
            experts: 12,
            top_k: 3,
            ranks: Span::new(1, ranks),
            sharing: 1,
            capacity,
            nodes: Span::ONE,
            pads: false,
        };
        cases.add_ranks(format!("mixture::experts_{name}"), ranks, move |probe, rank| {
            let mut ops = experts(probe, [dtype, F32], [200, 136], dispatch, rank);
            vary(probe, &mut ops, is_gated, lora);
            Case::new(dtype, ops)
        });
    }
}
