//! The value head: a dot product for each target, its loss, and their gradients.

use shardwright_plan::op::Head;

use super::head_rules::own_loss;
use super::math::{combine, dot};
use super::memory::View;
use super::tile::Tile;

pub fn head(op: &Head<View>, targets: usize) {
    let (weight, bias) = (Tile::of(op.weight.row_range(0..1)), op.bias.map_or(0.0, |bias| bias.get(0, 0)));
    let (mut x, mut dweight, mut dbias) = (vec![0.0; weight.len()], vec![0.0; weight.len()], 0.0);
    for entry in 0..targets {
        op.x.load(op.rows.index(entry), 0, &mut x);
        let value = dot(&x, &weight) + bias;
        let [loss, slope, _] = own_loss(op, entry, [value, 0.0]).unwrap_or([-value, -1.0, 0.0]);
        for (column, result) in [(op.logprobs, value), (op.losses, loss), (op.correct, 0.0)] {
            column.store(entry, 0, &[result]);
        }
        let Some(gradients) = &op.gradients else { continue };
        let gradient = Some(gradients.weights.get(entry, 0))
            .filter(|&weight| weight != 0.0)
            .map_or(0.0, |weight| weight * slope);
        combine(&mut dweight, &x, |sum, x| sum + gradient * x);
        dbias += gradient;
        combine(&mut x, &weight, |_, weight| gradient * weight);
        gradients.dx.store(op.rows.index(entry), 0, &x);
    }
    let Some(gradients) = &op.gradients else { return };
    for (sum, terms) in [(gradients.dweight, dweight), (gradients.dbias, vec![dbias])] {
        let Some(sum) = sum else { continue };
        let added: Vec<_> = terms.iter().enumerate().map(|(col, term)| sum.get(0, col) + term).collect();
        sum.store(0, 0, &added);
    }
}
