//! Branch-free FP32 functions and reductions, written so that the compiler vectorises the loops around them. They use
//! no fused multiply-add and a fixed number of lanes, so every instruction set gives the same bits.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

/// Compiles the block for each instruction set, and runs the widest that this CPU has. Only what is inlined into the
/// block gains from it.
macro_rules! vectorised {
    ($($body:tt)*) => {
        $crate::device::cpu::math::dispatch(
            #[inline(always)]
            move || { $($body)* },
        )
    };
}
pub(super) use vectorised;

/// The bound makes the closure `FnOnce` alone; any other kind is called through a shim that is not always inlined.
#[inline(always)]
pub fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}

const LANES: usize = 64;

pub fn widen(from: &[u16], to: &mut [f32]) {
    vectorised! {
        for (to, &from) in to.iter_mut().zip(from) {
            *to = f32::from_bits(u32::from(from) << 16);
        }
    }
}

/// To BF16, rounding to nearest even.
pub fn narrow(from: &[f32], to: &mut [u16]) {
    vectorised! {
        for (to, from) in to.iter_mut().zip(from) {
            let bits = from.to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            *to = (if from.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16;
        }
    }
}

/// Coefficients from the highest power down.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut value = coefficients[0];
    for coefficient in &coefficients[1..] {
        value = value * x + coefficient;
    }
    value
}

/// Within two units in the last place. Zero below -87 and infinite above 88; NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
    const SHIFT: f32 = 12_582_912.0;
    // ln 2 in two parts, the first so short that its product with the exponent is exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    const TAYLOR: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let shifted = x * LOG2_E + SHIFT;
    let exponent = shifted - SHIFT;
    let rest = x - exponent * LN_2.0 - exponent * LN_2.1;
    let value = polynomial(rest, TAYLOR) * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    let value = if x < -87.0 { 0.0 } else { value };
    if x > 88.0 { f32::INFINITY } else { value }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    // Near zero the exponential form cancels.
    const TAYLOR: [f32; 6] = [-1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    let (near, far) = (x * polynomial(x * x, TAYLOR), 1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0));
    if x.abs() < 0.4 { near } else { far.copysign(x) }
}

/// The standard normal distribution function, from a Chebyshev fit of `erfc` with a relative error of 1.2e-7.
#[inline(always)]
pub fn normal_cdf(x: f32) -> f32 {
    const FIT: [f32; 10] = [
        0.170_872_77,
        -0.822_152_2,
        1.488_515_9,
        -1.135_204,
        0.278_868_08,
        -0.186_288_06,
        0.096_784_18,
        0.374_091_95,
        1.000_023_7,
        -1.265_512_2,
    ];
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.5 * z);
    let tail = 0.5 * t * exp(polynomial(t, FIT) - z * z);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// The larger; `a` if `b` is NaN.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// Joins `term(a[i], b[i])` over all `i`, in lanes and then pairwise.
#[inline(always)]
fn reduce(
    (a, b): (&[f32], &[f32]),
    neutral: f32,
    term: impl Fn(f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [neutral; LANES];
    // With runs of a fixed length the compiler unrolls the inner loop, and vectorises the outer one by gathers.
    for (a, b) in a.chunks(LANES).zip(b.chunks(LANES)) {
        for ((lane, &a), &b) in lanes.iter_mut().zip(a).zip(b) {
            *lane = join(*lane, term(a, b));
        }
    }
    for width in [32, 16, 8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = join(lanes[lane], lanes[lane + width]);
        }
    }
    lanes[0]
}

pub fn sum(x: &[f32]) -> f32 {
    vectorised!(reduce((x, x), 0.0, |x, _| x, |a, b| a + b))
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    vectorised!(reduce((a, b), 0.0, |a, b| a * b, |a, b| a + b))
}

/// Ignores NaN.
pub fn max(x: &[f32]) -> f32 {
    vectorised!(reduce((x, x), f32::NEG_INFINITY, |x, _| x, larger))
}

/// `x[i] = f(x[i])`.
#[inline(always)]
pub fn update(x: &mut [f32], f: impl Fn(f32) -> f32) {
    vectorised! {
        for x in x {
            *x = f(*x);
        }
    }
}

/// `x[i] = f(x[i], y[i])`.
#[inline(always)]
pub fn combine(x: &mut [f32], y: &[f32], f: impl Fn(f32, f32) -> f32) {
    vectorised! {
        for (x, &y) in x.iter_mut().zip(y) {
            *x = f(*x, y);
        }
    }
}

pub fn add_to(x: &mut [f32], y: &[f32]) {
    combine(x, y, |x, y| x + y);
}
