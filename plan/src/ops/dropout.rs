//! Dropout's masks. No mask is stored: each element's fate is a hash of its token, its unit and its own index, so the
//! gradient and a recompute find it again, and no layout changes it.

use serde::{Deserialize, Serialize};

use crate::{Access, Span};

/// Sets a share `rate` of some elements to zero, and multiplies the others by `gain`.
///
/// An element stays if `keeps(noise[token] + salt(key, lane) + index * DROPOUT_STEP)`, in wrapping arithmetic. In
/// `Op::Dropout` the lane is 0, and the index is the element's column. In attention the token is the query, the lane its
/// head, and the index its distance from the key. Columns and heads count over all `ranks`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mask<T = crate::Tensor> {
    pub rate: f32,
    /// Tells a unit's masks apart.
    pub site: u32,
    /// The ranks that split the columns or the heads in equal runs, the slower first.
    pub ranks: [Span; 2],
    /// The column `Noise`.
    pub noise: T,
    /// One I32 word that the host writes for each unit. While it is 0, nothing is dropped and the gain is 1.
    pub key: T,
}

/// Odd, so that the indices of one token never meet.
pub const DROPOUT_STEP: u32 = 0x9e37_79b9;

/// The first two rounds of Wellons' `lowbias32`. Its last step changes only low bits, which a comparison hardly sees.
#[inline(always)]
fn scramble(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    (x ^ (x >> 15)).wrapping_mul(0x846c_a68b)
}

impl<T> Mask<T> {
    pub fn gain(&self) -> f32 {
        1.0 / (1.0 - self.rate)
    }

    /// The least hash that stays.
    pub fn threshold(&self) -> u32 {
        (f64::from(self.rate) * 2f64.powi(32)) as u32
    }

    /// The number of the rank's run of columns or heads.
    pub fn run(&self, rank: u32) -> u32 {
        let [slow, fast] = self.ranks;
        slow.index(rank) * fast.size + fast.index(rank)
    }

    pub fn salt(&self, key: u32, lane: u32) -> u32 {
        let site = scramble(key.wrapping_add(self.site.wrapping_mul(DROPOUT_STEP)));
        scramble(site.wrapping_add(lane.wrapping_mul(DROPOUT_STEP)))
    }

    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Mask<U> {
        let Mask { rate, site, ranks, .. } = *self;
        Mask {
            rate,
            site,
            ranks,
            noise: f("noise", Access::Read, &self.noise),
            key: f("key", Access::Read, &self.key),
        }
    }
}

/// `start` is the token's noise plus the salt.
#[inline(always)]
pub fn keeps(threshold: u32, start: u32, index: u32) -> bool {
    scramble(start.wrapping_add(index.wrapping_mul(DROPOUT_STEP))) >= threshold
}

/// Where a stage holds the `Mask::key` of one unit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DropoutKey {
    /// Counted over the whole model, from the embedding.
    pub unit: u32,
    pub offset: u64,
}
