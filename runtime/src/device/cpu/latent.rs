//! Latent attention's heads, and their gradient, a token at a time.

use rayon::prelude::*;
use shardwright_plan::op::LatentHeads;

use super::Checked;
use super::math::add_to;
use super::memory::View;
use super::sums::rows_of;
use super::tile::Tile;

pub fn heads(op: &LatentHeads<View>) -> Checked {
    op.positions.check_indices("positions", op.table.rows())?;
    let (head_dim, turned) = (op.head_dim as usize, op.table.cols());
    let (heads, plain) = (op.q.cols() / head_dim, head_dim - turned);
    let value_dim = op.v.cols() / heads;
    rows_of(op.q).for_each_init(<[Tile; 4]>::default, |[angles, part, shared, spare], token| {
        let position = op.positions.index(token);
        let (cosines, sines) = angles.load(op.table.row_range(position..position + 1)).split_at(turned / 2);
        let rotate = |x: &mut [f32]| {
            for (j, (cos, &sin)) in cosines.iter().zip(sines).enumerate() {
                let (a, b) = if op.interleaved { (2 * j, 2 * j + 1) } else { (j, j + turned / 2) };
                let sin = if op.transposed { -sin } else { sin };
                (x[a], x[b]) = (x[a] * cos - x[b] * sin, x[b] * cos + x[a] * sin);
            }
        };
        // Copies a range of the token's row in the op's direction, and rotates all but its first `kept` elements.
        let mut pass = |before: (View, usize), after: (View, usize), count: usize, kept: usize| {
            let (from, to) = if op.transposed { (after, before) } else { (before, after) };
            from.0.load(token, from.1, part.shape(1, count));
            if kept < count {
                rotate(&mut part[kept..]);
            }
            to.0.store(token, to.1, part);
        };
        for head in 0..heads {
            let (at, packed) = (head * head_dim, head * (plain + value_dim));
            pass((op.queries, at), (op.q, at), head_dim, plain);
            pass((op.keys_values, packed), (op.k, at), plain, plain);
            pass((op.keys_values, packed + plain), (op.v, head * value_dim), value_dim, value_dim);
        }
        if op.transposed {
            shared.shape(1, turned).fill(0.0);
            for head in 0..heads {
                op.k.load(token, head * head_dim + plain, spare.shape(1, turned));
                add_to(shared, spare);
            }
            rotate(shared);
            op.shared.store(token, 0, shared);
        } else {
            rotate(shared.load(op.shared.row_range(token..token + 1)));
            (0..heads).for_each(|head| op.k.store(token, head * head_dim + plain, shared));
        }
    });
    Ok(())
}
