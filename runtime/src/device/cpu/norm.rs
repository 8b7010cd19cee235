//! Norms and rotary positions, a row at a time. A row is read whole before it is written, so they may run in place.

use rayon::prelude::*;
use shardwright_plan::op::{HeadNorm, Norm, NormGrad, NormKind, Rope, RopeGrad, partial_rows};

use super::Checked;
use super::formula::Machine;
use super::math::{add_to, combine, dot, sum, update, vectorised};
use super::memory::{View, piece};
use super::sums::rows_of;
use super::tile::Tile;

/// A norm over each run of a row that is as long as the weight.
struct Normaliser {
    kind: NormKind,
    eps: f32,
    weight: Tile,
}

impl Normaliser {
    fn new(kind: NormKind, eps: f32, weight: View) -> Self {
        let mut weight = Tile::of(weight);
        if kind == NormKind::OffsetRms {
            update(&mut weight, |weight| 1.0 + weight);
        }
        Normaliser { kind, eps, weight }
    }

    fn of_heads(norm: &HeadNorm<View>) -> Self {
        Normaliser::new(if norm.offset { NormKind::OffsetRms } else { NormKind::Rms }, norm.eps, norm.weight)
    }

    fn centre(&self, x: &mut [f32]) {
        match self.kind {
            NormKind::Rms | NormKind::OffsetRms => {}
            NormKind::Layer => {
                let mean = sum(x) / x.len() as f32;
                update(x, move |x| x - mean);
            }
        }
    }

    /// Centres `x`, and returns the factor that normalises it.
    fn scale(&self, x: &mut [f32]) -> f32 {
        self.centre(x);
        1.0 / (dot(x, x) / x.len() as f32 + self.eps).sqrt()
    }

    fn forward(&self, row: &mut [f32]) {
        for x in row.chunks_exact_mut(self.weight.len()) {
            let scale = self.scale(x);
            combine(x, &self.weight, move |x, weight| x * scale * weight);
        }
    }

    /// Turns `dy` into the input's gradient, and adds to `dweight`.
    fn backward(&self, x: &mut [f32], dy: &mut [f32], dweight: &mut [f32]) {
        let width = self.weight.len();
        for (x, dy) in x.chunks_exact_mut(width).zip(dy.chunks_exact_mut(width)) {
            let scale = self.scale(x);
            let elements = x.iter_mut().zip(&mut *dy).zip(dweight.iter_mut().zip(self.weight.iter()));
            vectorised! {
                for ((x, dy), (dweight, weight)) in elements {
                    *x *= scale;
                    *dweight += *dy * *x;
                    *dy *= weight;
                }
            }
            let along = dot(dy, x) / width as f32;
            self.centre(dy);
            combine(dy, x, move |dy, x| scale * (dy - along * x));
        }
    }
}

/// Calls `f(row, tiles, dweight)` for each row of `dx`. Each row of `partials` takes the `dweight` of one task.
fn gradient_rows(
    dx: View,
    width: usize,
    partials: Option<View>,
    f: impl Fn(usize, &mut [Tile; 3], &mut [f32]) + Sync,
) {
    let tasks = partial_rows(dx.rows() as u64) as usize;
    (0..tasks).into_par_iter().for_each_init(
        || ([(); 3].map(|()| Tile::row(dx.cols())), Tile::row(width)),
        |(tiles, dweight), task| {
            dweight.fill(0.0);
            piece(task, dx.rows().div_ceil(tasks), dx.rows()).for_each(|row| f(row, tiles, dweight));
            if let Some(partials) = partials {
                partials.store(task, 0, dweight);
            }
        },
    );
}

pub fn norm(op: &Norm<View>) {
    let norm = Normaliser::new(op.kind, op.eps, op.weight);
    let bias = op.bias.map(Tile::of);
    rows_of(op.x).for_each_init(
        || {
            (
                [(); 2].map(|()| Tile::row(op.x.cols())),
                op.gate.as_ref().map(|gate| Machine::new(&gate.formula)),
            )
        },
        |([x, other], machine), row| {
            op.x.load(row, 0, x);
            norm.forward(x);
            if let Some(bias) = &bias {
                x.chunks_exact_mut(bias.len()).for_each(|x| add_to(x, bias));
            }
            if let Some(view) = op.addend {
                view.load(row, 0, other);
                add_to(x, other);
            }
            if let Some((gate, machine)) = op.gate.as_ref().zip(machine.as_mut()) {
                gate.x.load(row, 0, other);
                machine.overwrite(&mut [x, other]);
            }
            op.out.store(row, 0, x);
        },
    );
}

pub fn norm_grad(op: &NormGrad<View>) {
    let norm = Normaliser::new(op.kind, op.eps, op.weight);
    gradient_rows(op.dx, op.weight.cols(), op.partials, |row, [x, dy, addend], dweight| {
        op.x.load(row, 0, x);
        op.dy.load(row, 0, dy);
        if let Some(gate) = &op.gate {
            let (mut normed, other) = (x.to_vec(), &mut addend[..]);
            norm.forward(&mut normed);
            gate.x.load(row, 0, other);
            Machine::new(&gate.formula).overwrite(&mut [&mut normed, other, dy]);
            gate.dx.store(row, 0, other);
            gate.out.inspect(|out| out.store(row, 0, dy));
            dy.copy_from_slice(&normed);
        }
        norm.backward(x, dy, dweight);
        if let Some(view) = op.addend {
            view.load(row, 0, addend);
            add_to(dy, addend);
        }
        op.dx.store(row, 0, dy);
    });
}

/// Rotates each head by the angles of a row of the table, forwards (1) or back (-1).
fn rotate(row: &mut [f32], (head_dim, interleaved): (usize, bool), angles: &[f32], direction: f32) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    if interleaved {
        for head in row.chunks_exact_mut(head_dim) {
            for ([a, b], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(cosines.iter().zip(sines)) {
                (*a, *b) = (*a * cos - *b * direction * sin, *b * cos + *a * direction * sin);
            }
        }
        return;
    }
    vectorised! {
        for head in row.chunks_exact_mut(head_dim) {
            let (first, second) = head.split_at_mut(cosines.len());
            for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
                let sin = direction * sin;
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
    }
}

pub fn rope(op: &Rope<View>) -> Checked {
    op.positions.check_indices("positions", op.table.rows())?;
    let norm = op.norm.as_ref().map(Normaliser::of_heads);
    rows_of(op.x).for_each_init(
        || [Tile::row(op.x.cols()), Tile::row(op.table.cols())],
        |[x, angles], row| {
            op.x.load(row, 0, x);
            if let Some(norm) = &norm {
                norm.forward(x);
            }
            op.table.load(op.positions.index(row), 0, angles);
            rotate(x, (op.head_dim as usize, op.interleaved), angles, 1.0);
            op.out.store(row, 0, x);
        },
    );
    Ok(())
}

pub fn rope_grad(op: &RopeGrad<View>) -> Checked {
    op.positions.check_indices("positions", op.table.rows())?;
    let norm = op.norm.as_ref().map(Normaliser::of_heads).zip(op.x);
    gradient_rows(op.dx, op.head_dim as usize, op.partials, |row, [x, dy, angles], dweight| {
        op.dy.load(row, 0, dy);
        op.table.load(op.positions.index(row), 0, angles.shape(1, op.table.cols()));
        rotate(dy, (op.head_dim as usize, op.interleaved), angles, -1.0);
        if let Some((norm, input)) = &norm {
            input.load(row, 0, x);
            norm.backward(x, dy, dweight);
        }
        op.dx.store(row, 0, dy);
    });
    Ok(())
}
