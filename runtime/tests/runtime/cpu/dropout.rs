//! Dropout sets its share to zero, independently along every axis, and scales the rest.

use shardwright_plan::op::{Attention, AttentionShape, Mask};
use shardwright_plan::{DType, Op, Span};

use super::{Matrix, Rig};

const RATE: f64 = 0.25;
const SIZE: usize = 128;

fn mask(rig: &mut Rig, key: usize, site: u32) -> Mask {
    let noise: Vec<_> = (0..SIZE).map(|token| token * token * 7919 % (1 << 31)).collect();
    Mask {
        rate: RATE as f32,
        site,
        ranks: [Span::ONE; 2],
        noise: rig.indices(&noise),
        key: rig.indices(&[key]),
    }
}

/// Whether each element was dropped. The others must have been scaled.
fn dropped(got: &Matrix, whole: &Matrix) -> Vec<bool> {
    let pairs = got.iter().flatten().zip(whole.iter().flatten()).filter(|(_, whole)| **whole != 0.0);
    let fate = |(&got, &whole): (&f64, &f64)| {
        assert!(got == 0.0 || (got * (1.0 - RATE) / whole - 1.0).abs() < 1e-5, "{got} from {whole}");
        got == 0.0
    };
    pairs.map(fate).collect()
}

/// Within four standard deviations.
#[track_caller]
fn assert_share(events: impl Iterator<Item = bool>, chance: f64) {
    let (hits, all) = events.fold((0.0, 0.0), |(hits, all), hit| (hits + f64::from(hit), all + 1.0));
    assert!((hits - chance * all).abs() < 4.0 * (all * chance * (1.0 - chance)).sqrt(), "{hits} of {all}");
}

#[track_caller]
fn assert_independent(a: &[bool], b: &[bool]) {
    assert_share(a.iter().copied(), RATE);
    assert_share(a.iter().zip(b).map(|(&a, &b)| a && b), RATE * RATE);
}

#[test]
fn elements_are_dropped_independently_and_a_key_of_zero_drops_none() {
    let mut rig = Rig::default();
    let x = rig.random(DType::F32, SIZE, SIZE);
    let [off, first, other_key, other_site] = [(0, 1), (1, 1), (2, 1), (1, 2)].map(|(key, site)| {
        let (mask, out) = (mask(&mut rig, key, site), rig.blank(DType::F32, SIZE, SIZE));
        rig.run(Op::Dropout { mask, x, out });
        rig.get(out)
    });
    assert_eq!(off, rig.get(x));
    let first = dropped(&first, &off);
    for other in [&first[1..], &first[SIZE..], &dropped(&other_key, &off), &dropped(&other_site, &off)] {
        assert_independent(&first, other);
    }
}

#[test]
fn attention_drops_probabilities_after_the_softmax() {
    let mut rig = Rig::default();
    let head_dim = SIZE as u64;
    let shape = AttentionShape {
        heads: 2,
        kv_heads: 1,
        head_dim,
        scale: 0.1,
        window: None,
        cap: None,
        folded: Span::ONE,
    };
    let positions = rig.indices(&Vec::from_iter(0..SIZE));
    let (q, k) = (rig.random(DType::F32, SIZE, 2 * SIZE), rig.random(DType::F32, SIZE, SIZE));
    // With these values, the output is the probabilities.
    let v = rig.dense(DType::F32, SIZE, SIZE, |row, col| f64::from(row == col));
    let [none, off, on] = [None, Some(0), Some(5)].map(|key| {
        let (out, stats) = (rig.blank(DType::F32, SIZE, 2 * SIZE), rig.blank(DType::F32, 2, SIZE));
        let dropout = key.map(|key| mask(&mut rig, key, 1));
        rig.run(Op::Attention(Attention {
            long: None,
            shape,
            dropout,
            sinks: None,
            positions,
            q,
            k,
            v,
            out,
            stats,
        }));
        rig.get(out)
    });
    assert_eq!(off, none);
    let head = |all: &Matrix, at: usize| all.iter().map(|row| row[at * SIZE..][..SIZE].to_vec()).collect();
    let [first, second] = [0, 1].map(|at| dropped(&head(&on, at), &head(&none, at)));
    assert_independent(&first, &second);
    assert_independent(&first, &first[1..]);
}
