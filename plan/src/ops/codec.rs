//! Frozen weights, and moments, in fewer bits. A block of 64 neighbours is stored as its largest magnitude, in FP32, and then each
//! element's code: that of the nearest of a few levels from -1 to 1, which the magnitude multiplies.
//!
//! A block's largest element gets its own value back, so encoding what was decoded changes nothing.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Codec {
    /// QLoRA's 16 quantiles of the normal distribution, as bitsandbytes has them.
    Nf4,
    /// The numbers of E4M3, over the largest.
    Fp8,
    /// For squares: eight levels to each power of two, down to 2^-32. None is zero, so no step is divided by too little.
    Log,
    /// Each half of a block has a power of two of its own in place of the magnitude: the first word is the two in BF16.
    /// What was read from MXFP4 files is held exactly.
    Mxfp4,
}

/// Zero comes twice, as in the files.
const E2M1: [f32; 16] =
    [-6.0, -4.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.0, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

static LOG: LazyLock<[f32; 256]> = LazyLock::new(|| {
    const ROOTS: [f32; 8] = [
        1.0,
        0.917_004,
        0.840_896_4,
        0.771_105_4,
        std::f32::consts::FRAC_1_SQRT_2,
        0.648_419_8,
        0.594_603_6,
        0.545_253_9,
    ];
    std::array::from_fn(|at| ROOTS[(255 - at) % 8] / (1u64 << ((255 - at) / 8)) as f32)
});

const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// E4M3 has 253 values, so the last is repeated.
static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|at| {
        let signed = (at as i32 - 126).min(126);
        let (exponent, fraction) = (signed.abs() >> 3, (signed.abs() & 7) as f32 / 8.0);
        let size = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
        signed.signum() as f32 * size / 448.0
    })
});

impl Codec {
    pub const BLOCK: u64 = 64;

    pub fn bits(self) -> u64 {
        match self {
            Codec::Nf4 | Codec::Mxfp4 => 4,
            Codec::Fp8 | Codec::Log => 8,
        }
    }

    /// By code, rising.
    pub fn levels(self) -> &'static [f32] {
        match self {
            Codec::Nf4 => &NF4,
            Codec::Fp8 => &*E4M3,
            Codec::Log => &*LOG,
            Codec::Mxfp4 => &E2M1,
        }
    }

    /// The four-byte words of whole blocks. A word's first code is in its lowest bits.
    pub fn words(self, elements: u64) -> u64 {
        elements / Self::BLOCK * (1 + Self::BLOCK * self.bits() / 32)
    }

    /// A block with an element that is not finite has none that is.
    pub fn encode(self, values: &[f32]) -> Vec<u32> {
        let bounds = Vec::from_iter(self.levels().windows(2).map(|pair| (pair[0] + pair[1]) / 2.0));
        self.blocks(values, |_, scaled| bounds.partition_point(|&bound| bound < scaled))
    }

    /// Takes each element to one of the two levels around it, by sixteen bits of noise, so that its mean is kept.
    pub fn encode_by(self, values: &[f32], noise: impl Fn(usize) -> u32) -> Vec<u32> {
        let levels = self.levels();
        self.blocks(values, |at, scaled| {
            let lower = levels[1..levels.len() - 1].partition_point(|&level| level <= scaled);
            let share = (noise(at) as f32 + 0.5) / 65536.0;
            lower + usize::from(scaled - levels[lower] > share * (levels[lower + 1] - levels[lower]))
        })
    }

    /// `code` gets each element's index, and its value over its block's largest.
    fn blocks(self, values: &[f32], code: impl Fn(usize, f32) -> usize) -> Vec<u32> {
        let (size, bits) = (Self::BLOCK as usize, self.bits() as usize);
        let mut words = Vec::with_capacity(self.words(values.len() as u64) as usize);
        for first in (0..values.len()).step_by(size) {
            let head = self.head(&values[first..][..size]);
            let inverses = self.scales(head).map(|scale| 1.0 / scale.max(f32::MIN_POSITIVE));
            let word = |start| {
                (start..start + 32 / bits).rfold(0, |word, at| {
                    word << bits | code(at, values[at] * inverses[at % size / (size / 2)]) as u32
                })
            };
            words.push(head);
            words.extend((first..first + size).step_by(32 / bits).map(word));
        }
        words
    }

    /// A block's first word.
    fn head(self, block: &[f32]) -> u32 {
        let largest = |values: &[f32]| values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
        if self != Codec::Mxfp4 {
            return largest(block);
        }
        // The least power of two under which the largest is at most 6, which is 1.5 times 4.
        let [low, high] = [&block[..32], &block[32..]].map(|half| match largest(half) {
            bits if bits >= f32::INFINITY.to_bits() => f32::NAN.to_bits(),
            bits => ((bits + 0x3f_ffff) >> 23).saturating_sub(2).max(1) << 23,
        });
        low >> 16 | high
    }

    /// Of a block's halves.
    fn scales(self, head: u32) -> [f32; 2] {
        if self == Codec::Mxfp4 { [head << 16, head & !0xffff] } else { [head; 2] }.map(f32::from_bits)
    }

    pub fn decode(self, words: &[u32]) -> Vec<f32> {
        let (levels, bits) = (self.levels(), self.bits() as usize);
        let mut values = Vec::with_capacity(words.len() * 32 / bits);
        for block in words.chunks(self.words(Self::BLOCK) as usize) {
            for (index, word) in block[1..].iter().enumerate() {
                let scale = self.scales(block[0])[index / bits];
                let level = |at: usize| levels[(word >> (at * bits)) as usize % (1 << bits)];
                values.extend((0..32 / bits).map(|at| level(at) * scale));
            }
        }
        values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_keeps_each_mean_and_what_was_decoded() {
        for (codec, sign) in [(Codec::Fp8, -1.0f32), (Codec::Log, 1.0)] {
            let values = Vec::from_iter((0..64).map(|at| 3.0 * (sign * 0.87).powi(at)));
            let draws = Vec::from_iter(
                (0..1024).map(|draw| codec.decode(&codec.encode_by(&values, |_| 64 * draw + 32))),
            );
            for (at, value) in values.iter().enumerate() {
                let mean = draws.iter().map(|draw| f64::from(draw[at])).sum::<f64>() / 1024.0;
                assert!((mean / f64::from(*value) - 1.0).abs() < 1e-4, "{codec:?}: {mean} for {value}");
            }
            assert!(draws.iter().all(|draw| codec.decode(&codec.encode(draw)) == *draw));
        }
        assert!(Codec::Log.decode(&Codec::Log.encode_by(&[[1.0; 32], [0.0; 32]].concat(), |_| 0))[63] > 0.0);
    }

    #[test]
    fn what_mxfp4_files_hold_is_kept_exactly() {
        let half = |(most, power): (usize, i32)| {
            (0..32).map(move |at| E2M1[7 - most + at % (2 * most + 2)] * 2f32.powi(power))
        };
        let halves = (0..8).flat_map(|most| [-100, -7, 0, 3, 90].map(|power| (most, power)));
        let values = Vec::from_iter(halves.flat_map(half));
        assert_eq!(Codec::Mxfp4.decode(&Codec::Mxfp4.encode(&values)), values);
        assert!(
            Codec::Mxfp4.decode(&Codec::Mxfp4.encode(&[[f32::INFINITY; 32], [1.0; 32]].concat()))[0].is_nan()
        );
    }

    #[test]
    fn each_element_takes_its_nearest_level_and_then_keeps_it() {
        let values = Vec::from_iter((0..640).map(|at| (at as f32).sin().powi(3) * (at / 64) as f32));
        for codec in [Codec::Nf4, Codec::Fp8] {
            let decoded = codec.decode(&codec.encode(&values));
            for (given, got) in values.chunks(64).zip(decoded.chunks(64)) {
                let largest = given.iter().fold(0.0, |most, value| value.abs().max(most));
                for (given, got) in given.iter().zip(got) {
                    let errors = codec.levels().iter().map(|level| (level * largest - given).abs());
                    assert_eq!((got - given).abs(), errors.fold(f32::MAX, f32::min));
                }
            }
            assert_eq!(codec.decode(&codec.encode(&decoded)), decoded);
            assert!(codec.decode(&codec.encode(&[[1.0; 32], [f32::NAN; 32]].concat()))[0].is_nan());
        }
        assert_eq!(
            [0, 125, 126, 134, 251, 255].map(|code| (E4M3[code] * 448.0 * 512.0).round()),
            [-229376.0, -1.0, 0.0, 8.0, 212992.0, 229376.0]
        );
    }
}
