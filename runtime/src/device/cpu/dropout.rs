//! Dropout, by the hash that the plan's `Mask` defines.

use rayon::prelude::*;
use shardwright_plan::op::{Mask, keeps};

use super::math::vectorised;
use super::memory::View;
use super::sums::rows_of;
use super::tile::Tile;

/// A mask that is on, for one lane.
#[derive(Clone, Copy)]
pub struct Lane<'a> {
    noise: View<'a>,
    salt: u32,
    threshold: u32,
    gain: f32,
}

impl<'a> Lane<'a> {
    /// None while the mask is off.
    pub fn of(mask: &Mask<View<'a>>, lane: usize) -> Option<Self> {
        let key = mask.key.index(0) as u32;
        let (salt, threshold, gain) = (mask.salt(key, lane as u32), mask.threshold(), mask.gain());
        (key != 0).then_some(Lane { noise: mask.noise, salt, threshold, gain })
    }

    /// What each of a token's elements is multiplied by, given its index.
    #[inline(always)]
    pub fn factors(self, token: usize) -> impl Fn(usize) -> f32 + use<> {
        let (Lane { threshold, gain, .. }, start) =
            (self, self.salt.wrapping_add(self.noise.index(token) as u32));
        #[inline(always)]
        move |index| if keeps(threshold, start, index as u32) { gain } else { 0.0 }
    }
}

pub fn dropout(mask: &Mask<View>, rank: u32, x: View, out: View) {
    let (lane, first) = (Lane::of(mask, 0), mask.run(rank) as usize * x.cols());
    rows_of(x).for_each_init(Tile::default, |tile, token| {
        let values = tile.load(x.row_range(token..token + 1));
        if let Some(factor) = lane.map(|lane| lane.factors(token)) {
            let values = &mut values[..];
            vectorised! {
                for (col, value) in values.iter_mut().enumerate() {
                    *value *= factor(first + col);
                }
            }
        }
        out.store(token, 0, values);
    });
}
