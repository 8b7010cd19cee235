//! The ops that depend on the rank, on each of several.

use shardwright_plan::DType::{Bf16, F32};
use shardwright_plan::op::{
    AdamW, AttentionShape, Collective, CollectiveKind, Fill, Frame, Muon, Relay, RelayGradients,
    SQUARE_PARTIALS, ShardedSlice, Shuffle, Splice,
};
use shardwright_plan::{Codec, Extent, HYPER_WIDTH, Op, Slice, Span, Tensor};

use crate::{Case, Cases};

pub fn add(cases: &mut Cases) {
    let ranks = Span::new(1, 3);
    let (ragged, whole) = (&[3, 1, 200, 70, 2, 144][..], &[3, 1, 700, 70, 762][..]);
    for (name, dtype, window, lengths) in [
        ("ragged", Bf16, None, ragged),
        ("fp32", F32, Some(50), ragged),
        ("tiles", Bf16, None, whole),
        ("window", Bf16, Some(150), whole),
    ] {
        cases.add_ranks(format!("ranks::folded_attention_{name}"), 3, move |probe, _| {
            let shape = AttentionShape {
                heads: 4,
                kv_heads: 2,
                head_dim: 64,
                scale: 0.125,
                window,
                cap: None,
                folded: ranks,
            };
            Case::new(dtype, probe.attention(dtype, shape, lengths, 1.3))
        });
    }
    cases.add_ranks("ranks::embedding", 3, move |probe, _| {
        let ids: Vec<u32> = probe.ids(100).take(300).collect();
        let mut order: Vec<u32> = (0..300).collect();
        order.sort_by_key(|&place| ids[place as usize]);
        let (ids, order) = (probe.column(300, &ids), probe.column(300, &order));
        let (table, gradient) = (probe.normal(Bf16, 64, 72, 1.0), probe.normal(F32, 64, 72, 1.0));
        let (out, dy) = (probe.blank(Bf16, 300, 72), probe.normal(Bf16, 300, 72, 1.0));
        Case::new(
            F32,
            [Op::Embed { ranks, ids, table, out }, Op::EmbedGrad { ranks, ids, order, dy, table: gradient }],
        )
    });
    cases.add_ranks("ranks::shuffles", 3, move |probe, rank| {
        let noise = probe.noise(1.0).skip(rank as usize);
        let x = probe.floats(Bf16, 12, 64, noise).columns(8, 48);
        let [stacked, sent] = [(); 2].map(|()| probe.blank(Bf16, 36, 16));
        let [back, folded, unfolded] = [(); 3].map(|()| probe.blank(Bf16, 12, 48));
        let shuffle = |how, x, out| Op::Shuffle { how, parts: 3, x, out };
        let exchange = Collective::new(CollectiveKind::AllToAll, ranks.into(), Some(stacked), sent);
        let ops = [
            shuffle(Shuffle::Stack, x, stacked),
            Op::Collective(exchange),
            shuffle(Shuffle::Unstack, sent, back),
            shuffle(Shuffle::Fold, x, folded),
            shuffle(Shuffle::Unfold, back, unfolded),
        ];
        Case { tolerance: 0.0, ..Case::new(Bf16, ops) }
    });

    cases.add_ranks("ranks::halos", 3, move |probe, rank| {
        let noise = probe.noise(1.0).skip(rank as usize);
        let x = probe.floats(Bf16, 12, 64, noise).columns(8, 48);
        let [edge, halo, back] = [(); 3].map(|()| probe.blank(Bf16, 6, 48));
        let ([whole, padded], own) = ([(); 2].map(|()| probe.blank(Bf16, 18, 48)), probe.blank(Bf16, 12, 48));
        let splice = |splits, head, tail, whole| Op::Splice(Splice { runs: 2, splits, head, tail, whole });
        let kind = CollectiveKind::Shift { folded: 3, back: false };
        let ops = [
            splice(true, None, edge, x),
            Op::Collective(Collective::new(kind, ranks.into(), Some(edge), halo)),
            splice(false, Some(halo), x, whole),
            splice(false, None, x, padded),
            splice(true, Some(back), own, whole),
        ];
        Case { tolerance: 0.0, ..Case::new(Bf16, ops) }
    });

    cases.add("ranks::frames", |probe| {
        let [before, own] = [16, 30].map(|rows| probe.normal(Bf16, rows, 80, 1.0).columns(8, 48));
        let [started, wide, asking] = [48, 72, 48].map(|cols| probe.blank(Bf16, 62, cols));
        let (after, back) = (probe.blank(Bf16, 16, 72), probe.blank(Bf16, 30, 48));
        let (beta, gates) = (probe.normal(F32, 30, 3, 1.0), probe.blank(F32, 62, 3));
        let frame = |splits, fill, parts, whole| {
            Op::Frame(Frame { runs: 2, margin: 8, heads: 3, splits, fill, parts, whole })
        };
        let ops = [
            frame(false, Fill::Zeros, [Some(before), Some(own), None], started),
            frame(false, Fill::Diagonal { after: false, value: 1.0 }, [None, Some(own), None], wide),
            frame(false, Fill::Diagonal { after: true, value: 1024.0 }, [None, Some(own), None], asking),
            frame(false, Fill::Ones, [None, Some(beta), None], gates),
            frame(true, Fill::Zeros, [Some(after), Some(back), None], wide),
        ];
        Case { tolerance: 0.0, ..Case::new(Bf16, ops) }
    });
    for (dtype, folded, key_dim, value_dim) in [(Bf16, 1, 128, 128), (F32, 3, 24, 40)] {
        cases.add_ranks(format!("ranks::relay_{dtype}"), 3, move |probe, _| {
            let (rows, values, both) =
                (key_dim * if folded > 1 { 2 } else { 1 }, 2 * value_dim, 2 * (value_dim + key_dim));
            let [ends, dstates] = [both, values].map(|cols| probe.normal(dtype, 3 * rows, cols, 0.1));
            let [states, out] = [values, both].map(|cols| probe.blank(dtype, rows, cols));
            let forward =
                Relay { ranks, folded, key_dim, heads: 2, scale: 1.5, ends, out: states, gradients: None };
            let backward =
                Relay { out, gradients: Some(RelayGradients { states, dstates }), ..forward.clone() };
            Case::new(dtype, [forward, backward].map(Op::Relay))
        });
    }

    // Padded halves of a tensor's rows, of its columns, of a vector and of a stack of experts, in a bucket of three pieces.
    let whole = |size| Extent { size, local: size, ranks: Span::ONE };
    let half = |size, local| Extent { size, local, ranks: Span::new(3, 2) };
    let slices = [
        ("rows", Bf16, vec![half(200, 128), whole(24)]),
        ("columns", Bf16, vec![whole(256), half(20, 12)]),
        ("experts", Bf16, vec![half(7, 4), whole(32), whole(24)]),
        ("experts_widths", Bf16, vec![whole(4), whole(64), half(20, 12)]),
        ("vector", F32, vec![half(100, 64)]),
    ];
    for (name, dtype, extents) in slices.iter().filter(|slice| slice.2.len() > 1).cloned() {
        for state in [dtype, F32] {
            let part = ShardedSlice { shards: ranks, first: 2536, slice: Slice(extents.clone()) };
            cases.add_ranks(format!("ranks::muon_{name}_{state}"), 12, move |probe, _| {
                let [matrices, rows, cols] = part.slice.stack();
                let [gradient, momentum, weight] = [(); 3].map(|()| probe.normal(state, 1, 2560, 1.0));
                let [stack, directions] = [(); 2].map(|()| probe.normal(state, matrices * rows, cols, 1.0));
                let hyper = probe.floats(F32, 1, HYPER_WIDTH, crate::HYPER.words().into_iter());
                let (clip, copies) =
                    (probe.floats(F32, 1, 2, [4.0, 0.5].into_iter()), [Span::ONE, Span::new(6, 2)]);
                let compute = (state == F32).then(|| probe.normal(F32, 1, 2560, 1.0));
                let ops = [
                    Muon::Momentum { part: part.clone(), copies, hyper, clip, gradient, momentum, stack },
                    Muon::Apply { part: part.clone(), hyper, clip, stack: directions, weight, compute },
                ];
                Case { tolerance: 3e-4, ..Case::new(state, ops.map(Op::Muon)) }
            });
        }
    }
    for dtype in [Bf16, F32] {
        cases.add_ranks(format!("ranks::update_blocks_{dtype}"), 6, move |probe, _| {
            let [gradient, weight] = [(); 2].map(|()| probe.normal(dtype, 1, 2560, 1.0));
            let [first_moment, second_moment] = [(Codec::Fp8, 1), (Codec::Log, 2)].map(|(codec, power)| {
                let words =
                    codec.encode(&Vec::from_iter(probe.noise(1.0).take(2560).map(|value| value.powi(power))));
                let column = probe.column(words.len() as u64, &words);
                Tensor { rows: 1, cols: column.rows, stride: column.rows, ..column }
            });
            let adamw = AdamW {
                part: Some(ShardedSlice {
                    shards: ranks,
                    first: 2432,
                    slice: Slice(vec![half(50, 32), whole(128)]),
                }),
                hyper: probe.floats(F32, 1, HYPER_WIDTH, crate::HYPER.words().into_iter()),
                clip: probe.floats(F32, 1, 2, [4.0, 0.5].into_iter()),
                gradient,
                weight,
                first_moment,
                second_moment,
                compute: None,
            };
            // The second reads what the first has rounded.
            Case { tolerance: 1e-3, ..Case::new(dtype, [Op::AdamW(adamw.clone()), Op::AdamW(adamw)]) }
        });
    }
    for (name, dtype, extents) in slices {
        cases.add_ranks(format!("ranks::update_{name}"), 6, move |probe, _| {
            let weights: Vec<_> = probe.noise(1.0).take(2560).collect();
            let weight = probe.floats(dtype, 1, 2560, weights.iter().copied());
            let [gradient, first_moment] = [(); 2].map(|()| probe.normal(dtype, 1, 2560, 1.0));
            let squares = probe.noise(1.0).map(|value| value * value + 0.01);
            let adamw = AdamW {
                part: Some(ShardedSlice { shards: ranks, first: 2536, slice: Slice(extents.clone()) }),
                hyper: probe.floats(F32, 1, HYPER_WIDTH, crate::HYPER.words().into_iter()),
                clip: probe.floats(F32, 1, 2, [4.0, 0.5].into_iter()),
                gradient,
                weight,
                first_moment,
                second_moment: probe.floats(dtype, 1, 2560, squares),
                compute: (dtype == F32).then(|| probe.floats(Bf16, 1, 2560, weights.into_iter())),
            };
            let partials = probe.blank(F32, 1, SQUARE_PARTIALS);
            // Far below BF16's rounding, so the stochastic rounding must draw the same bits on both devices.
            Case {
                tolerance: 3e-4,
                ..Case::new(dtype, [Op::SumSquares { copies: 2, x: gradient, partials }, Op::AdamW(adamw)])
            }
        });
    }
}
