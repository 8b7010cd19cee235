//! The gradient's norm, clipping and AdamW.

use shardwright_plan::op::{AdamW, SQUARE_PARTIALS};
use shardwright_plan::{HYPER_WIDTH, Hyper};

use super::*;

#[test]
fn the_norm_and_its_clipping_factor() {
    for ((dtype, clipped), rows) in cases().flat_map(|case| [(case, 1), (case, 700)]) {
        let mut rig = Rig::default();
        let (x, partials) = (rig.random(dtype, rows, 99), rig.blank(DType::F32, 1, SQUARE_PARTIALS as usize));
        let max_norm =
            rig.dense(DType::F32, 1, 2, |_, at| [if clipped { 2.0 } else { f64::INFINITY }, 1.0][at]);
        let (out, norm) = (rig.blank(DType::F32, 1, 2), inner(&rig.get(x), &rig.get(x)).sqrt());
        rig.run(Op::SumSquares { copies: 1, x, partials });
        rig.run(Op::ClipScale { partials, max_norm, out });
        rig.check(out.columns(0, 1), &vec![vec![norm]]);
        rig.check(out.columns(1, 1), &vec![vec![if clipped { 2.0 / (norm + 1e-6) } else { 1.0 }]]);
    }
}

const KEY: u32 = 0x3fab_cdef;
const HYPER: Hyper = Hyper {
    step_size: 0.25,
    decay: 0.125,
    second_scale: 1.5,
    key: KEY,
    first: [0.9, 0.1],
    second: [0.999, 0.001],
    eps: 0.01,
};

pub fn adamw(rig: &mut Rig, state: DType, gradient: DType) -> AdamW {
    let mut noise = rig.noise();
    AdamW {
        part: None,
        hyper: rig.dense(DType::F32, 1, HYPER_WIDTH as _, |_, word| HYPER.words()[word].into()),
        clip: rig.dense(DType::F32, 1, 2, |_, word| [7.0, 0.5][word]),
        gradient: rig.random(gradient, 333, 101),
        weight: rig.random(state, 333, 101),
        first_moment: rig.random(state, 333, 101),
        second_moment: rig.dense(state, 333, 101, |row, col| noise(row, col).abs()),
        compute: Some(rig.blank(DType::Bf16, 333, 101)),
    }
}

#[test]
fn adamw_follows_its_formula() {
    for gradient in FLOATS {
        let mut rig = Rig::default();
        let op = adamw(&mut rig, DType::F32, gradient);
        let m = zip(&rig.get(op.first_moment), &rig.get(op.gradient), |m, g| 0.9 * m + 0.1 * 0.5 * g);
        let v =
            zip(&rig.get(op.second_moment), &rig.get(op.gradient), |v, g| 0.999 * v + 0.001 * 0.25 * g * g);
        let step = zip(&m, &v, |m, v| 0.25 * m / (v.sqrt() * 1.5 + 0.01));
        let weight = zip(&rig.get(op.weight), &step, |weight, step| weight * 0.875 - step);
        rig.run(Op::AdamW(op.clone()));
        for (tensor, expected) in [(op.first_moment, &m), (op.second_moment, &v), (op.weight, &weight)] {
            rig.check(tensor, expected);
        }
        rig.check(op.compute.unwrap(), &weight);
    }
}

#[test]
fn bf16_state_is_the_fp32_result_rounded_by_the_plans_noise() {
    let mut rig = Rig::default();
    let (narrow, wide) = (adamw(&mut rig, DType::Bf16, DType::Bf16), adamw(&mut rig, DType::F32, DType::F32));
    let state = |op: &AdamW| [op.weight, op.first_moment, op.second_moment];
    for (x, out) in state(&narrow).into_iter().zip(state(&wide)).chain([(narrow.gradient, wide.gradient)]) {
        rig.run(Op::Copy { x, out });
    }
    rig.run(Op::AdamW(narrow.clone()));
    rig.run(Op::AdamW(wide.clone()));
    for (which, (narrow, wide)) in state(&narrow).into_iter().zip(state(&wide)).enumerate() {
        for (index, (&got, exact)) in (0..).zip(rig.get(narrow).concat().iter().zip(rig.get(wide).concat())) {
            let bits = (exact as f32).to_bits() + rounding_noise(KEY, index)[which];
            assert_eq!((got as f32).to_bits(), bits & 0xffff_0000);
        }
    }
    assert_eq!(rig.get(narrow.compute.unwrap()), rig.get(narrow.weight));
}
