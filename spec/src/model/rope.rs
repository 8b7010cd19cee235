//! Rotary position embeddings. Frequencies are computed in FP32 in transformers' order of operations,
//! because an error of one ulp in a frequency grows with the position.

use std::f64::consts::TAU;

/// Rotates the pairs `(i, i + dims / 2)` of each head's first `dims` elements; the rest pass through.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub theta: f64,
    pub rotary: Rotary,
    pub scaling: RopeScaling,
}

/// How much of each head is rotated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rotary {
    Fraction(f64),
    Dims(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_positions: u64,
    },
    Yarn(Yarn),
    Long(LongRope),
    /// Only this first part of the pairs turns, at the frequencies that it has in the whole.
    Proportional {
        fraction: f64,
    },
}

/// Each frequency is divided by a factor of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct LongRope {
    pub short_factors: Vec<f64>,
    /// For a document that has more input tokens than `original_positions`.
    pub long_factors: Vec<f64>,
    pub original_positions: u64,
    pub attention_factor: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    pub factor: f64,
    pub original_positions: u64,
    /// Replaces the value that `factor` and the two `mscale`s would give.
    pub attention_factor: Option<f64>,
    /// `mscale` and `mscale_all_dim`, which count only as a pair.
    pub mscale: Option<(f64, f64)>,
    pub beta_fast: f64,
    pub beta_slow: f64,
    pub truncate: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RopeTable {
    /// One for each rotated pair: the angle of pair `i` is `position as f32 * inverse_frequencies[i]`.
    pub inverse_frequencies: Vec<f32>,
    /// A document that has more input tokens than this takes these frequencies.
    pub long: Option<(u64, Vec<f32>)>,
    /// Multiplies both cos and sin.
    pub attention_factor: f32,
}

impl Default for Rope {
    fn default() -> Self {
        Rope { theta: 10_000.0, rotary: Rotary::Fraction(1.0), scaling: RopeScaling::None }
    }
}

impl Rope {
    /// The number of rotated elements in a head: even, and from 2 to `head_dim`, in a checked spec.
    pub fn rotary_dims(&self, head_dim: u64) -> u64 {
        match self.rotary {
            Rotary::Fraction(fraction) => (head_dim as f64 * fraction) as u64,
            Rotary::Dims(dims) => dims,
        }
    }

    /// What latent attention multiplies its softmax scale by: the square of YaRN's magnitude at `mscale_all_dim`.
    pub fn latent_score_gain(&self) -> f64 {
        match self.scaling {
            RopeScaling::Yarn(yarn) => {
                yarn.mscale.map_or(1.0, |(_, all_dim)| yarn.magnitude(all_dim).powi(2))
            }
            RopeScaling::None
            | RopeScaling::Linear { .. }
            | RopeScaling::Llama3 { .. }
            | RopeScaling::Long(_)
            | RopeScaling::Proportional { .. } => 1.0,
        }
    }

    pub fn table(&self, head_dim: u64) -> RopeTable {
        let dims = self.rotary_dims(head_dim);
        let frequency = |pair: u64, is_long: bool| {
            let exponent = (2 * pair) as f32 / dims as f32;
            // The power is rounded once from FP64, so it does not depend on the platform's `powf`.
            let period = f64::from(self.theta as f32).powf(f64::from(exponent)) as f32;
            let plain = 1.0 / period;
            match self.scaling {
                RopeScaling::None => plain,
                RopeScaling::Linear { factor } => plain / factor as f32,
                RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_positions } => {
                    llama3(plain, factor as f32, low_freq_factor, high_freq_factor, original_positions as f64)
                }
                RopeScaling::Yarn(yarn) => {
                    let kept = 1.0 - yarn.ramp(pair, dims, self.theta);
                    1.0 / (yarn.factor as f32 * period) * (1.0 - kept) + plain * kept
                }
                RopeScaling::Long(ref own) => {
                    let factors = if is_long { &own.long_factors } else { &own.short_factors };
                    1.0 / (factors.get(pair as usize).map_or(1.0, |&factor| factor as f32) * period)
                }
                RopeScaling::Proportional { fraction } => {
                    plain * f32::from(pair < (fraction * dims as f64 / 2.0) as u64)
                }
            }
        };
        let attention_factor = match self.scaling {
            RopeScaling::None
            | RopeScaling::Linear { .. }
            | RopeScaling::Llama3 { .. }
            | RopeScaling::Proportional { .. } => 1.0,
            RopeScaling::Yarn(yarn) => yarn.scale() as f32,
            RopeScaling::Long(ref own) => own.attention_factor as f32,
        };
        let all = |is_long| (0..dims / 2).map(|pair| frequency(pair, is_long)).collect();
        let long = self.long().map(|own| (own.original_positions, all(true)));
        RopeTable { inverse_frequencies: all(false), long, attention_factor }
    }

    pub fn long(&self) -> Option<&LongRope> {
        if let RopeScaling::Long(own) = &self.scaling { Some(own) } else { None }
    }
}

/// Long wavelengths are stretched by `factor`, short ones kept, and those between blended.
fn llama3(plain: f32, factor: f32, low: f64, high: f64, original: f64) -> f32 {
    // PyTorch divides a number by a tensor as a reciprocal and a product.
    let wavelength = plain.recip() * TAU as f32;
    if wavelength > (original / low) as f32 {
        plain / factor
    } else if wavelength < (original / high) as f32 || low == high {
        plain
    } else {
        let smooth = (wavelength.recip() * original as f32 - low as f32) / (high - low) as f32;
        (1.0 - smooth) * plain / factor + smooth * plain
    }
}

impl Yarn {
    pub fn new(factor: f64, original_positions: u64) -> Self {
        let (beta_fast, beta_slow) = (32.0, 1.0);
        Yarn {
            factor,
            original_positions,
            attention_factor: None,
            mscale: None,
            beta_fast,
            beta_slow,
            truncate: true,
        }
    }

    /// From 0 for pairs that turn more than `beta_fast` times in the original context, to 1 for those
    /// that turn less than `beta_slow` times.
    fn ramp(&self, pair: u64, dims: u64, theta: f64) -> f32 {
        let dims = dims as f64;
        let pair_turning =
            |turns: f64| dims * (self.original_positions as f64 / (turns * TAU)).ln() / (2.0 * theta.ln());
        let (mut low, mut high) = (pair_turning(self.beta_fast), pair_turning(self.beta_slow));
        if self.truncate {
            (low, high) = (low.floor(), high.ceil());
        }
        (low, high) = (low.max(0.0), high.min(dims - 1.0));
        if low == high {
            high += 0.001;
        }
        ((pair as f32 - low as f32) / (high - low) as f32).clamp(0.0, 1.0)
    }

    fn magnitude(&self, mscale: f64) -> f64 {
        if self.factor <= 1.0 { 1.0 } else { 0.1 * mscale * self.factor.ln() + 1.0 }
    }

    fn scale(&self) -> f64 {
        match (self.attention_factor, self.mscale) {
            (Some(factor), _) => factor,
            (None, Some((mscale, all_dim))) => self.magnitude(mscale) / self.magnitude(all_dim),
            (None, None) => self.magnitude(1.0),
        }
    }
}
