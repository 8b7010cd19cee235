//! Tokens that a run adds to a model. Their rows start as the mean of the old ones, so that each new logit is the mean
//! of the old logits and the model's predictions barely move.

use shardwright_plan::Parameter;

use crate::base::plan::shape;
use crate::execute::state::Source;

#[derive(Default)]
pub(crate) struct NewTokens(pub(crate) Vec<u32>);

impl NewTokens {
    /// Whether the parameter has a row for each token, some of them new.
    pub(crate) fn change(&self, parameter: &str) -> bool {
        !self.0.is_empty() && ["embedding.weight", "lm.weight", "lm.bias"].contains(&parameter)
    }

    /// The shape to expect of a stored tensor that has `rows`.
    pub(crate) fn stored_shape(&self, parameter: &Parameter, rows: Option<usize>) -> Vec<usize> {
        let mut shape = shape(parameter);
        if let Some(rows) = rows.filter(|&rows| rows > 0 && self.change(&parameter.name)) {
            shape[0] = shape[0].min(rows);
        }
        shape
    }

    /// The parameter's values, from a stored tensor of `rows`. Rows past those count as new.
    pub(crate) fn over<'a>(
        &'a self,
        parameter: &Parameter,
        rows: usize,
        stored: Box<dyn Source + 'a>,
    ) -> Box<dyn Source + 'a> {
        if !self.change(&parameter.name) {
            return stored;
        }
        let cols = shape(parameter)[1..].iter().product();
        let mut is_new = vec![false; rows];
        self.0.iter().for_each(|&id| is_new.get_mut(id as usize).into_iter().for_each(|new| *new = true));
        let (mut sums, mut row, mut count) = (vec![0.0; cols], vec![0.0; cols], 0);
        for at in (0..rows).filter(|&at| !is_new[at]) {
            stored(at * cols, &mut row);
            sums.iter_mut().zip(&row).for_each(|(sum, &value)| *sum += f64::from(value));
            count += 1;
        }
        let mean: Vec<_> = sums.iter().map(|sum| (sum / f64::from(count.max(1))) as f32).collect();
        Box::new(move |mut first: usize, mut out: &mut [f32]| {
            while !out.is_empty() {
                let (part, rest) = out.split_at_mut(out.len().min(cols - first % cols));
                match is_new.get(first / cols) {
                    Some(false) => stored(first, part),
                    _ => part.copy_from_slice(&mean[first % cols..][..part.len()]),
                }
                (first, out) = (first + part.len(), rest);
            }
        })
    }
}
