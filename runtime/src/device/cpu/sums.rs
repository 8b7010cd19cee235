//! Look-ups of rows, and sums of rows. Each sum is rounded to its output's type once.

use rayon::prelude::*;
use shardwright_plan::Span;

use super::Checked;
use super::elementwise::TASK;
use super::math::add_to;
use super::memory::{View, piece, pieces};
use super::tile::Tile;

/// Every row of `view`, in tasks of a worthwhile size.
pub fn rows_of(view: View) -> impl IndexedParallelIterator<Item = usize> + use<> {
    (0..view.rows()).into_par_iter().with_min_len(TASK.div_ceil(view.cols()))
}

pub fn column_sum(x: View, out: View) {
    const WIDTH: usize = 256;
    // Rows are summed in groups, so that the error does not grow with their count.
    const GROUP: usize = 64;
    (0..x.cols().div_ceil(WIDTH)).into_par_iter().for_each(|task| {
        let cols = piece(task, WIDTH, x.cols());
        let mut buffers = [[0.0; WIDTH]; 3];
        let [total, group, run] = buffers.each_mut().map(|buffer| &mut buffer[..cols.len()]);
        for rows in pieces(0..x.rows(), GROUP) {
            group.fill(0.0);
            for row in rows {
                x.load(row, cols.start, run);
                add_to(group, run);
            }
            add_to(total, group);
        }
        out.load(0, cols.start, run);
        add_to(total, run);
        out.store(0, cols.start, total);
    });
}

/// The row that holds `id`, in part `part` of a table that is cut every `rows`.
pub fn local_row(id: usize, part: u32, rows: usize) -> Option<usize> {
    id.checked_sub(part as usize * rows).filter(|&row| row < rows)
}

pub fn embed(ranks: Span, rank: u32, ids: View, table: View, out: View) -> Checked {
    ids.check_indices("ids", ranks.size as usize * table.rows())?;
    rows_of(out).for_each_init(
        || Tile::row(out.cols()),
        |values, row| {
            match local_row(ids.index(row), ranks.index(rank), table.rows()) {
                Some(held) => table.load(held, 0, values),
                None => values.fill(0.0),
            }
            out.store(row, 0, values);
        },
    );
    Ok(())
}

pub fn embed_grad(ranks: Span, rank: u32, ids: View, order: View, dy: View, table: View) -> Checked {
    ids.check_indices("ids", ranks.size as usize * table.rows())?;
    order.check_indices("order", dy.rows())?;
    let id_at = |place| ids.index(order.index(place));
    if !(0..dy.rows()).map(id_at).is_sorted() {
        return Err("`order` does not sort `ids`".into());
    }
    // The task that holds an id's first place sums all of its places.
    rows_of(dy).filter(|&first| first == 0 || id_at(first - 1) != id_at(first)).for_each_init(
        || [Tile::row(dy.cols()), Tile::row(dy.cols())],
        |[total, values], first| {
            let id = id_at(first);
            let Some(held) = local_row(id, ranks.index(rank), table.rows()) else { return };
            total.fill(0.0);
            for place in (first..dy.rows()).take_while(|&place| id_at(place) == id) {
                dy.load(order.index(place), 0, values);
                add_to(total, values);
            }
            table.load(held, 0, values);
            add_to(total, values);
            table.store(held, 0, total);
        },
    );
    Ok(())
}
