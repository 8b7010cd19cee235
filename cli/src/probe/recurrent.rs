//! The convolution and the delta rule, each with its gradient.

use shardwright_plan::DType::{self, F32};
use shardwright_plan::Op;
use shardwright_plan::formula::Formula;
use shardwright_plan::op::{Convolve, Delta, DeltaGradients};

use super::Probe;

#[derive(Clone, Copy)]
pub struct DeltaShape {
    pub key_heads: u64,
    pub heads: u64,
    pub key_dim: u64,
    pub value_dim: u64,
    pub corrects: bool,
    pub keeps_states: bool,
}

impl Probe {
    /// `x` is a part of a wider matrix, as it is in a model.
    pub fn convolve(
        &mut self,
        dtype: DType,
        [cols, taps]: [u64; 2],
        has_bias: bool,
        activation: &Formula,
        lengths: &[u32],
    ) -> [Op; 2] {
        let (positions, _) = self.documents(lengths);
        let (tokens, activation) = (positions.rows, activation.with_slopes(1));
        let x = self.normal(dtype, tokens, cols + 128, 1.0).columns(64, cols);
        let (weight, bias) =
            (self.normal(dtype, cols, taps, 0.6), has_bias.then(|| self.normal(dtype, 1, cols, 1.0)));
        let [out, dx] = [(); 2].map(|()| self.blank(dtype, tokens, cols));
        let forward = Convolve {
            activation,
            positions,
            x,
            weight,
            bias,
            out,
            dy: None,
            dweight: None,
            dbias: None,
            scratch: None,
        };
        let mut backward = Convolve {
            out: dx,
            dy: Some(self.normal(dtype, tokens, cols, 1.0)),
            dweight: Some(self.normal(F32, cols, taps, 1.0)),
            dbias: has_bias.then(|| self.normal(F32, 1, cols, 1.0)),
            ..forward.clone()
        };
        backward.scratch = Some(self.blank(F32, 1, backward.scratch_elements()));
        [forward, backward].map(Op::Convolve)
    }

    /// `rates` are the heads' mean decays, in turn.
    pub fn delta(&mut self, dtype: DType, shape: DeltaShape, lengths: &[u32], rates: &[f32]) -> [Op; 2] {
        let DeltaShape { key_heads, heads, key_dim, value_dim, corrects, keeps_states } = shape;
        let (positions, remaining) = self.documents(lengths);
        let (tokens, keys, values) = (positions.rows, key_heads * key_dim, heads * value_dim);
        let both = self.normal(dtype, tokens, 2 * keys, 1.0);
        let [v, dy] = [(); 2].map(|()| self.normal(dtype, tokens, values, 1.0));
        let of_heads = (0..heads as usize).map(|head| rates[head % rates.len()]).cycle();
        let decays = self.noise(0.7).zip(of_heads).map(|(noise, rate)| -rate * noise.exp());
        let betas = self.noise(1.5).map(|noise| 1.0 / (1.0 + noise.exp()));
        let (decay, beta) =
            (self.floats(F32, tokens, heads, decays), self.floats(dtype, tokens, heads, betas));
        let [out, dv, dqueries, dkeys, ddecay, dbeta] =
            [values, values, keys, keys, heads, heads].map(|cols| self.blank(dtype, tokens, cols));
        let [q, k] = [0, keys].map(|first| both.columns(first, keys));
        let mut forward = Delta {
            key_dim,
            corrects,
            keeps_states,
            positions,
            remaining,
            q,
            k,
            v,
            decay,
            beta,
            out,
            saved: v,
            gradients: None,
        };
        let [saved, scratch] = [forward.memory().saved_bytes, forward.memory().scratch_bytes]
            .map(|bytes| self.blank(F32, 1, bytes / 4));
        forward.saved = saved;
        let gradients = Some(DeltaGradients { dy, dqueries, dkeys, ddecay, dbeta, scratch });
        [forward.clone(), Delta { out: dv, gradients, ..forward }].map(Op::Delta)
    }
}
