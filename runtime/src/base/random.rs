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

    /// The elements from `first` on of a standard normal sequence, by Box and Muller's method, times `std`.
    /// `libm` gives the same bits on every system.
    pub(crate) fn normals(self, first: usize, std: f32, out: &mut [f32]) {
        const UNIT: f32 = 1.0 / (1 << 24) as f32;
        const PAIRS: usize = 1024;
        let (mut pairs, mut by_axis) = ([[0.0; 2]; PAIRS], [[0; PAIRS]; 5]);
        for (first, out) in (first..).step_by(2 * PAIRS - 2).zip(out.chunks_mut(2 * PAIRS - 2)) {
            let mut counts = [0; 5];
            for (at, pair) in pairs[..(first % 2 + out.len()).div_ceil(2)].iter_mut().enumerate() {
                let bits = self.bits((first / 2 + at) as u64);
                let (above_zero, turn) = (((bits >> 40) + 1) as f32 * UNIT, bits as usize & 0xff_ffff);
                *pair = [(-2.0 * libm::logf(above_zero)).sqrt(), turn as f32 * UNIT];
                let axis = (turn + (1 << 21)) >> 22;
                by_axis[axis][counts[axis]] = at as u16;
                counts[axis] += 1;
            }
            // A sine branches on the axis that its angle is nearest, and in this order takes half the time.
            for (listed, count) in by_axis.iter().zip(counts) {
                for &at in &listed[..count] {
                    let pair = &mut pairs[usize::from(at)];
                    let (sin, cos) = libm::sincosf(std::f32::consts::TAU * pair[1]);
                    *pair = [std * (pair[0] * cos), std * (pair[0] * sin)];
                }
            }
            out.copy_from_slice(&pairs.as_flattened()[first % 2..][..out.len()]);
        }
    }

    /// Fisher-Yates.
    pub(crate) fn shuffle<T>(self, items: &mut [T]) {
        for i in (1..items.len()).rev() {
            let j = (u128::from(self.bits(i as u64)) * (i as u128 + 1)) >> 64;
            items.swap(i, j as usize);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normals_have_the_bits_of_their_definition_wherever_they_start() {
        let key = Key::new(3, "w");
        let element = |index: usize| {
            let bits = key.bits(index as u64 / 2);
            let radius = (-2.0 * libm::logf(((bits >> 40) + 1) as f32 / 16777216.0)).sqrt();
            let angle = std::f32::consts::TAU * ((bits & 0xff_ffff) as f32 / 16777216.0);
            let (sin, cos) = libm::sincosf(angle);
            0.02 * (radius * [cos, sin][index % 2])
        };
        for (first, count) in [(0, 5000), (7, 4093), (2046, 1), (1, 0)] {
            let mut got = vec![0.0; count];
            key.normals(first, 0.02, &mut got);
            assert_eq!(got, Vec::from_iter((first..first + count).map(element)));
        }
    }
}
