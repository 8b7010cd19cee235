//! The ops that cast their own operands to FP8: routed experts, and the head.

use shardwright_cli::probe::Probe;
use shardwright_plan::DType::{Bf16, E4m3, E5m2, F32};
use shardwright_plan::op::Scaling::{self, Runs32, Runs128, Tiles};
use shardwright_plan::op::{Dispatch, Experts, ExpertsFp8, Head, HeadFp8, InnerCasts, Quantized, Source};
use shardwright_plan::rounds::Rounds;
use shardwright_plan::{Op, Span, Tensor};

use crate::fp8::quantise;
use crate::mixture::{self, TOKENS};
use crate::{Case, Cases};

/// A BF16 value that rounds the other way on the GPU can do so again in FP8, or move a scale and so round all that share
/// it anew. That is by 3.6% in E4M3 and 7% in E5M2, and far less than a misplaced row or factor gives.
const TOLERANCE: f64 = 4e-2;

/// A row of the logits takes the cast in place three rounds.
const VOCAB: u64 = 16448;

const RECIPES: [(&str, [Scaling; 2]); 4] = [
    ("blockwise", [Runs128, Tiles]),
    ("tensorwise", [Scaling::Tensor; 2]),
    ("delayed", [Scaling::Tensor; 2]),
    ("mxfp8", [Runs32; 2]),
];

/// For `count` operands.
fn recipe(probe: &mut Probe, (name, scalings): (&str, [Scaling; 2]), count: usize) -> InnerCasts {
    let mut scalar = |value| probe.floats(F32, 1, 1, std::iter::once(value));
    let delayed =
        (0..count).filter(|_| name == "delayed").map(|_| (scalar(50.0), Some(scalar(0.01)))).collect();
    let gradient_format = if name == "delayed" { E5m2 } else { E4m3 };
    InnerCasts { scalings, power_of_two: name == "mxfp8", gradient_format, delayed }
}

/// Plain and transposed.
fn weight(probe: &mut Probe, ops: &mut Vec<Op>, x: Tensor, scaling: Scaling) -> [Quantized; 2] {
    let (made, cast) = quantise(probe, Source::Matrix { x }, E4m3, scaling);
    ops.extend(made);
    [cast.plain, cast.transposed].map(Option::unwrap)
}

/// Makes FP8 of a router and the two passes of its experts.
fn experts(probe: &mut Probe, mut ops: Vec<Op>, recipe: InnerCasts) -> Case {
    let (Some(Op::Experts(backward)), Some(Op::Experts(forward))) = (ops.pop(), ops.pop()) else {
        unreachable!()
    };
    let all = [forward.gate.expect("it has a gate"), forward.up, forward.down]
        .map(|x| weight(probe, &mut ops, x, recipe.scalings[1]));
    let [gate, up, down] = all.map(|[plain, _]| plain.values);
    let gate = Some(gate);
    let (factors, transposed) = (all.map(|[plain, _]| plain.factors), Some(all.map(|[_, turned]| turned)));
    let mut fp8 = Box::new(ExpertsFp8 { recipe, factors, transposed });
    let mut backward = Experts { gate, up, down, fp8: Some(fp8.clone()), ..backward };
    let rounds = Rounds::of(&backward);
    [backward.saved, backward.scratch] =
        [rounds.saved_bytes, 2 * rounds.scratch_bytes].map(|bytes| probe.blank(F32, 1, bytes / 4));
    fp8.transposed = None;
    fp8.recipe.delayed.truncate(2);
    let forward = Experts {
        activation: forward.activation,
        out: forward.out,
        gradients: None,
        fp8: Some(fp8),
        ..backward.clone()
    };
    ops.extend([forward, backward].map(Op::Experts));
    Case { tolerance: TOLERANCE, ..Case::new(Bf16, ops) }
}

/// Two chunks, of which the second is short.
fn head(probe: &mut Probe, recipe: InnerCasts, in_place: bool, change: fn(&mut Head)) -> Case {
    let (x, matrix, mut ops) =
        (probe.normal(Bf16, 900, 136, 1.0), probe.normal(Bf16, VOCAB, 136, 0.2), Vec::new());
    let pairs = probe.ids(VOCAB - 3).zip(0..700).map(|(id, index)| (id, index * 7 % 900)).collect();
    let [weight, transposed] = weight(probe, &mut ops, matrix, recipe.scalings[1]);
    let fp8 = HeadFp8 {
        recipe,
        weight,
        transposed: Some(transposed),
        in_place,
        scratch: probe.blank(F32, 1, 5 << 20),
    };
    let mut head = Head { fp8: Some(Box::new(fp8)), ..probe.head(x, matrix, 512, pairs) };
    change(&mut head);
    ops.push(Op::Head(head));
    Case { targets: 700, tolerance: TOLERANCE, ..Case::new(Bf16, ops) }
}

pub fn add(cases: &mut Cases) {
    let [blockwise, tensorwise, delayed, mxfp8] = RECIPES;
    for (name, chosen, summed, sizes, ranks, sharing, capacity) in [
        ("blockwise", blockwise, F32, [256, 128], 1, 1, 3 * TOKENS),
        ("many_tiles", blockwise, Bf16, [2432, 384], 1, 1, 3 * TOKENS),
        ("rounds", blockwise, F32, [256, 128], 4, 2, 900),
        ("sent_delayed", delayed, F32, [640, 128], 2, 1, 3 * TOKENS),
        ("sent_tensorwise", tensorwise, F32, [256, 128], 2, 1, 3 * TOKENS),
        ("tensorwise", tensorwise, Bf16, [384, 256], 1, 1, 3 * TOKENS),
        ("delayed", delayed, F32, [256, 128], 1, 1, 3 * TOKENS),
        ("mxfp8", mxfp8, F32, [256, 128], 1, 1, 3 * TOKENS),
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
        cases.add_ranks(format!("fp8::experts_{name}"), ranks, move |probe, rank| {
            let (ops, recipe) =
                (mixture::experts(probe, [Bf16, summed], sizes, dispatch, rank), recipe(probe, chosen, 4));
            experts(probe, ops, recipe)
        });
    }
    for chosen in [blockwise, tensorwise, delayed] {
        cases.add(format!("fp8::head_{}", chosen.0), move |probe| {
            let recipe = recipe(probe, chosen, 2);
            head(probe, recipe, false, |_| {})
        });
    }
    let changes: [(_, _, fn(&mut Head)); 4] = [
        ("tensorwise", tensorwise, |_| {}),
        ("delayed", delayed, |_| {}),
        ("padded", tensorwise, |head| (head.vocab, head.z_loss) = (VOCAB - 3, 1e-2)),
        ("smoothed", tensorwise, |head| head.label_smoothing = 0.1),
    ];
    for (name, chosen, change) in changes {
        cases.add(format!("fp8::own_head_{name}"), move |probe| {
            let recipe = recipe(probe, chosen, 2);
            head(probe, recipe, true, change)
        });
    }
}
