//! Counter-based random numbers: a value depends on its key and index alone, never on layout or threads.
//! Checkpoints and seeds rely on these exact bits.

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's finaliser.
fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Names one endless sequence of random numbers.
#[derive(Clone, Copy)]
pub struct Key(u64);

impl Key {
    pub fn new(seed: u64, name: &str) -> Self {
        name.bytes().fold(Self(mix(seed)), |key, byte| key.child(byte.into()))
    }

    pub(crate) fn of_bits(bits: u64) -> Self {
        Self(bits)
    }

    pub(crate) fn child(self, index: u64) -> Self {
        Self(self.bits(index))
    }

    pub fn bits(self, index: u64) -> u64 {
        mix(self.0.wrapping_add(index.wrapping_add(1).wrapping_mul(GOLDEN_RATIO)))
    }

    /// Elements `2 * pair` and `2 * pair + 1` of a standard normal sequence, by Box and Muller's method.
    /// `libm` gives the same bits on every system.
    pub(crate) fn normal_pair(self, pair: u64) -> [f32; 2] {
        const UNIT: f32 = 1.0 / (1 << 24) as f32;
        let bits = self.bits(pair);
        let (above_zero, turn) = (((bits >> 40) + 1) as f32 * UNIT, (bits & 0xff_ffff) as f32 * UNIT);
        let radius = (-2.0 * libm::logf(above_zero)).sqrt();
        let (sin, cos) = libm::sincosf(std::f32::consts::TAU * turn);
        [radius * cos, radius * sin]
    }

    /// Fisher-Yates.
    pub(crate) fn shuffle<T>(self, items: &mut [T]) {
        for i in (1..items.len()).rev() {
            let j = (u128::from(self.bits(i as u64)) * (i as u128 + 1)) >> 64;
            items.swap(i, j as usize);
        }
    }
}
