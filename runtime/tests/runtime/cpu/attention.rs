//! Attention over packed documents.

use shardwright_plan::op::{Attention, AttentionGrad, AttentionShape, stats_cols};

use super::*;

fn attend(shape: AttentionShape, positions: &[usize], [q, k, v]: [&Matrix; 3]) -> Matrix {
    let (dim, group) = (shape.head_dim as usize, (shape.heads / shape.kv_heads) as usize);
    let of_head = |query: usize, head: usize| -> Vec<f64> {
        let seen = (positions[query] + 1).min(shape.window.unwrap_or(u64::MAX) as usize);
        let (keys, at) = (query + 1 - seen..query + 1, head / group * dim);
        let score = |key: usize| f64::from(shape.scale) * dot(&q[query][head * dim..][..dim], &k[key][at..]);
        let weights: Vec<_> = keys.clone().map(|key| score(key).exp()).collect();
        let total: f64 = weights.iter().sum();
        let mix = |col: usize| keys.clone().zip(&weights).map(|(key, w)| w * v[key][at + col]).sum::<f64>();
        (0..dim).map(|col| mix(col) / total).collect()
    };
    (0..q.len())
        .map(|query| (0..shape.heads as usize).flat_map(|head| of_head(query, head)).collect())
        .collect()
}

fn check(shape: AttentionShape, documents: &[usize]) {
    let places: Vec<_> = documents.iter().flat_map(|&len| 0..len).collect();
    let after: Vec<_> = documents.iter().flat_map(|&len| (0..len).rev()).collect();
    let [cols, kv_cols] = [shape.heads, shape.kv_heads].map(|heads| (heads * shape.head_dim) as usize);
    for dtype in FLOATS {
        let (mut rig, n) = (Rig::default(), places.len());
        let (positions, remaining) = (rig.indices(&places), rig.indices(&after));
        let [q, k, v, dy] = [cols, kv_cols, kv_cols, cols].map(|cols| rig.random_view(dtype, n, cols));
        let [out, dk, dv] = [cols, kv_cols, kv_cols].map(|cols| rig.blank_view(dtype, n, cols));
        let [stats, scratch] =
            [(); 2].map(|()| rig.blank(DType::F32, shape.heads as usize, stats_cols(n as u64) as usize));
        let dq = rig.blank(DType::F32, n, cols);
        let [qs, ks, vs, dys] = [q, k, v, dy].map(|tensor| rig.get(tensor));

        rig.run(Op::Attention(Attention {
            long: None,
            shape,
            dropout: None,
            sinks: None,
            positions,
            q,
            k,
            v,
            out,
            stats,
        }));
        rig.check(out, &attend(shape, &places, [&qs, &ks, &vs]));

        let op = AttentionGrad {
            long: None,
            shape,
            dropout: None,
            sinks: None,
            positions,
            remaining,
            q,
            k,
            v,
            out,
            stats,
            dy,
            dq,
            dk,
            dv,
            scratch,
            partial_kv: None,
            pairs: None,
        };
        rig.run(Op::AttentionGrad(op));
        let loss = |inputs: [&Matrix; 3]| inner(&attend(shape, &places, inputs), &dys);
        // The gradient of the scores is computed from `out`, which was rounded.
        let slack = if dtype == DType::Bf16 { 1.0 / 128.0 } else { 0.0 };
        check_gradient(&rig.get(dq), DType::F32, slack, &qs, |q| loss([q, &ks, &vs]));
        check_gradient(&rig.get(dk), dtype, slack, &ks, |k| loss([&qs, k, &vs]));
        check_gradient(&rig.get(dv), dtype, 0.0, &vs, |v| loss([&qs, &ks, v]));
    }
}

const SHAPE: AttentionShape = AttentionShape {
    heads: 4,
    kv_heads: 2,
    head_dim: 6,
    scale: 0.4,
    window: None,
    cap: None,
    folded: Span::ONE,
};

#[test]
fn documents_of_any_length_with_grouped_heads() {
    check(SHAPE, &[3, 1, 1, 140, 64, 2, 1]);
}

#[test]
fn wide_heads() {
    check(
        AttentionShape {
            heads: 1,
            kv_heads: 1,
            head_dim: 80,
            scale: 0.1,
            window: None,
            cap: None,
            folded: Span::ONE,
        },
        &[70, 17],
    );
}

#[test]
fn windows_within_and_across_blocks() {
    for window in [2, 64, 65, 66, u64::MAX] {
        check(AttentionShape { heads: 2, kv_heads: 1, window: Some(window), ..SHAPE }, &[5, 200]);
    }
}

#[test]
fn huge_scores_do_not_overflow_and_documents_share_nothing() {
    let mut rig = Rig::default();
    let shape = AttentionShape {
        heads: 1,
        kv_heads: 1,
        head_dim: 1,
        scale: 1.0,
        window: None,
        cap: None,
        folded: Span::ONE,
    };
    let positions = rig.indices(&[0, 0, 1, 2]);
    let [q, k, v] = [[f64::NAN, 1e4, 1e4, -1e4], [f64::NAN, 1.0, 2.0, 3.0], [f64::NAN, 5.0, 6.0, 7.0]]
        .map(|values| rig.dense(DType::F32, 4, 1, |row, _| values[row]));
    let (out, stats) = (rig.blank(DType::F32, 4, 1), rig.blank(DType::F32, 1, 128));
    rig.run(Op::Attention(Attention {
        long: None,
        shape,
        dropout: None,
        sinks: None,
        positions,
        q,
        k,
        v,
        out,
        stats,
    }));
    assert!(rig.get(out)[0][0].is_nan());
    assert_eq!(rig.get(out)[1..], [[5.0], [6.0], [5.0]]);
}
