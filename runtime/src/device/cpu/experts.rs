//! The steps of a round of experts, but for its collectives.

use std::ops::Range;

use rayon::prelude::*;
use shardwright_plan::Tensor;
use shardwright_plan::formula::{Binary, Formula};
use shardwright_plan::op::{Dispatch, Map};
use shardwright_plan::rounds::{Grouped, RoundStep};

use super::formula::map;
use super::math::{add_to, update};
use super::matmul::{Factor, product};
use super::memory::View;
use super::routing::chosen;
use super::sums::{column_sum, rows_of};
use super::tile::Tile;

pub const NONE: usize = u32::MAX as usize;

pub fn put_index(view: View, row: usize, col: usize, index: usize) {
    view.store(row, col, &[f32::from_bits(index as u32)]);
}

pub fn index_at(view: View, row: usize, col: usize) -> usize {
    view.get(row, col).to_bits() as usize
}

pub fn groups(starts: View) -> Vec<Range<usize>> {
    (1..starts.rows()).map(|next| starts.index(next - 1)..starts.index(next)).collect()
}

/// The rows that one row of an index names.
pub fn named(index: View, row: usize, copies: u32, dispatch: Dispatch) -> impl Iterator<Item = usize> {
    let firsts = (0..index.cols()).map(move |col| index_at(index, row, col)).filter(|&first| first != NONE);
    firsts.flat_map(move |first| {
        (0..copies as usize).map(move |copy| first + copy * dispatch.capacity as usize)
    })
}

fn grouped_rows<'a>(starts: View, view: View<'a>) -> View<'a> {
    view.row_range(0..starts.index(starts.rows() - 1))
}

pub fn step<'a>(
    step: &RoundStep,
    (dispatch, activation): (Dispatch, Option<&Formula>),
    rank: u32,
    round: usize,
    view: impl Fn(&Tensor) -> View<'a>,
) {
    let (member, formula) =
        (dispatch.ranks.index(rank) as usize, || activation.expect("only experts activate"));
    match step {
        RoundStep::Board { choices, experts, counts, slots } => {
            board(dispatch, member, *experts, [choices, counts, slots].map(view))
        }
        RoundStep::Seat { choices, slots, seats } => seat(dispatch, rank, [choices, slots, seats].map(view)),
        RoundStep::Sort { choices, order, counts } => {
            let ([choices, order, counts], mut seen) =
                ([choices, order, counts].map(view), vec![0; counts.cols as usize]);
            for token in 0..choices.rows() {
                for (at, expert) in chosen_here(dispatch, rank, choices, token) {
                    put_index(order, token, at, seen[expert]);
                    seen[expert] += 1;
                }
            }
            counts.store(member, 0, &seen.into_iter().map(|count| count as f32).collect::<Vec<_>>());
        }
        RoundStep::Assign { choices, order, counts, slots, rows, starts } => {
            let queues = Queues::of(dispatch, view(counts), round);
            queues.slots(rank, [choices, order, slots].map(&view));
            queues.rows(member, rows.as_ref().map(&view), view(starts));
        }
        RoundStep::Scatter { index, copies, x, out } => {
            let [index, x, out] = [index, x, out].map(view);
            rows_of(x).for_each_init(Tile::default, |values, row| {
                let values = values.load(x.row_range(row..row + 1));
                named(index, row, *copies, dispatch).for_each(|to| out.store(to, 0, values));
            });
        }
        RoundStep::Collect { index, copies, add, x, out } => {
            let [index, x, out] = [index, x, out].map(view);
            rows_of(out).for_each_init(<[Tile; 2]>::default, |[total, values], row| {
                if *add {
                    total.load(out.row_range(row..row + 1));
                } else {
                    total.shape(1, out.cols()).fill(0.0)
                }
                named(index, row, *copies, dispatch)
                    .for_each(|from| add_to(total, values.load(x.row_range(from..from + 1))));
                out.store(row, 0, total);
            });
        }
        RoundStep::Grouped { form, starts, a, b, bias, out } => {
            let add = matches!(form, Grouped::Weight | Grouped::Input { add: true });
            each_product(*form, [starts, a, b, out].map(&view), |expert, out, a, b| {
                let bias = bias.as_ref().map(|bias| view(bias).row_range(expert..expert + 1));
                product(out, a, b, bias.or(add.then_some(out)).as_slice());
            });
        }
        RoundStep::Adapt { form, add, factor, starts, a, b, out } => {
            let mut sums = Tile::default();
            each_product(*form, [starts, a, b, out].map(&view), |_, out, a, b| {
                product(sums.shape(out.rows(), out.cols()).view(), a, b, &[]);
                update(&mut sums, |sum| factor * sum);
                if *add {
                    add_to(&mut sums, &Tile::of(out));
                }
                sums.store(out);
            });
        }
        RoundStep::Bias { gradient, starts, bias, rows } => {
            for (expert, own) in
                groups(view(starts)).into_iter().enumerate().filter(|(_, own)| !own.is_empty())
            {
                let (bias, rows) = (view(bias).row_range(expert..expert + 1), view(rows).row_range(own));
                if *gradient { column_sum(rows, bias) } else { super::elementwise::add(rows, bias, rows) }
            }
        }
        RoundStep::Activate { starts, gate_up, weights, out } => {
            activate(formula(), view(gate_up), view(weights), grouped_rows(view(starts), view(out)))
        }
        RoundStep::ActivateGrad { starts, gate_up, weights, dy, dgate_up, dweights, .. } => {
            let [gate_up, weights, dgate_up, dweights] = [gate_up, weights, dgate_up, dweights].map(&view);
            let dy = grouped_rows(view(starts), view(dy));
            activate_grad(formula(), gate_up, weights, dy, dgate_up, dweights);
        }
        RoundStep::Fp8(step) => super::fp8_experts::step(step, (dispatch, member), activation, view),
        RoundStep::Pause { .. } => {}
        RoundStep::Collective(_) => unreachable!("collectives go through the link"),
    }
}

fn board(dispatch: Dispatch, member: usize, experts: u64, [choices, counts, slots]: [View; 3]) {
    let (nodes, tokens) = (slots.cols(), slots.rows());
    counts.zero();
    for (sender, node) in (0..nodes * nodes).map(|pair| (pair / nodes, pair % nodes)) {
        let mut count = 0;
        for token in 0..tokens {
            let mut own = chosen(choices, sender * tokens + token, experts.saturating_mul(dispatch.experts));
            let goes = own.any(|(_, expert)| expert / experts as usize == node);
            (sender == member)
                .then(|| put_index(slots, token, node, if goes { node * tokens + count } else { NONE }));
            count += usize::from(goes);
        }
        counts.store(sender, node, &[count as f32]);
    }
}

fn seat(dispatch: Dispatch, rank: u32, [choices, slots, seats]: [View; 3]) {
    let tokens = slots.rows() / dispatch.nodes.size as usize;
    for piece in (0..slots.rows()).step_by(tokens).map(|first| first..first + tokens) {
        let mut aboard =
            piece.clone().filter(|&token| chosen_here(dispatch, rank, choices, token).next().is_some());
        for (row, token) in piece.map(|row| (row, aboard.next())) {
            (0..seats.cols()).for_each(|at| {
                put_index(seats, row, at, token.map_or(NONE, |token| index_at(slots, token, at)))
            });
        }
    }
}

/// A token's choices among the experts of a rank's node, counted from that node's first.
fn chosen_here(
    dispatch: Dispatch,
    rank: u32,
    choices: View,
    token: usize,
) -> impl Iterator<Item = (usize, usize)> {
    let (node, experts) = (dispatch.nodes.index(rank) as usize, dispatch.experts as usize);
    let own = chosen(choices, token, dispatch.all()).filter(move |(_, expert)| expert / experts == node);
    own.map(move |(at, expert)| (at, expert % experts))
}

/// Calls `f(expert, out, a, b)` for each expert that has rows.
fn each_product<'a>(
    form: Grouped,
    [starts, a, b, out]: [View<'a>; 4],
    mut f: impl FnMut(usize, View<'a>, Factor<'a>, Factor<'a>),
) {
    let groups = groups(starts);
    for (expert, rows) in groups.iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
        let own = |all: View<'a>| {
            all.row_range(expert * all.rows() / groups.len()..(expert + 1) * all.rows() / groups.len())
        };
        let part = |all: View<'a>| all.row_range(rows.clone());
        match form {
            Grouped::Forward => f(expert, part(out), Factor::plain(part(a)), Factor::transposed(own(b))),
            Grouped::Input { .. } => f(expert, part(out), Factor::plain(part(a)), Factor::plain(own(b))),
            Grouped::Weight => f(expert, own(out), Factor::transposed(part(a)), Factor::plain(part(b))),
        }
    }
}

/// The first rows of `both`, as many as `like` has, in parts of its width: any gate, and up.
fn sides<'a>(both: View<'a>, like: View) -> Vec<View<'a>> {
    let both = both.row_range(0..like.rows());
    if both.cols() == like.cols() { vec![both] } else { both.halves().into() }
}

pub fn activate(activation: &Formula, gate_up: View, weights: View, out: View) {
    let weighted = Formula::of(activation.inputs + 1, |builder, inputs| {
        let result = builder.call(activation, inputs)[0];
        vec![builder.binary(Binary::Multiply, inputs[activation.inputs], result)]
    });
    let inputs = sides(gate_up, out).into_iter().chain([weights.row_range(0..out.rows())]);
    map(&Map::plain(weighted, out.cols() as u64, inputs, vec![out]), 0);
}

/// Overwrites `dy` with the activation.
pub fn activate_grad(
    gradient: &Formula,
    gate_up: View,
    weights: View,
    dy: View,
    dgate_up: View,
    dweights: View,
) {
    let count = gradient.inputs - 1;
    let weighted = Formula::of(count + 2, |builder, inputs| {
        let (upstream, weight) = (inputs[count], inputs[count + 1]);
        let scaled = builder.binary(Binary::Multiply, weight, upstream);
        let results = builder.call(gradient, &[&inputs[..count], &[scaled]].concat());
        let products =
            [weight, upstream].map(|factor| builder.binary(Binary::Multiply, factor, results[count]));
        [&results[..count], &products].concat()
    });
    let [weights, dweights] = [weights, dweights].map(|all| all.row_range(0..dy.rows()));
    let (inputs, outputs) = ([sides(gate_up, dy), vec![dy, weights]], [sides(dgate_up, dy), vec![dy]]);
    let op = Map::plain(weighted, dy.cols() as u64, inputs.concat(), outputs.concat());
    map(&Map { sums: vec![dweights], ..op }, 0);
}

/// What each rank has for each run of experts is one queue, of which a round takes a window.
struct Queues {
    dispatch: Dispatch,
    /// By sender and expert: that expert's entries in its queue.
    entries: Vec<Vec<Range<usize>>>,
    window: Range<usize>,
}

impl Queues {
    fn of(dispatch: Dispatch, counts: View, round: usize) -> Self {
        let sender = |sender| {
            let mut end = 0;
            let entries = |expert: usize| {
                let start = if expert.is_multiple_of(dispatch.local() as usize) { 0 } else { end };
                end = start + counts.get(sender, expert) as usize;
                start..end
            };
            (0..dispatch.experts as usize).map(entries).collect()
        };
        let capacity = dispatch.capacity as usize;
        Queues {
            dispatch,
            entries: (0..counts.rows()).map(sender).collect(),
            window: round * capacity..(round + 1) * capacity,
        }
    }

    fn slots(&self, rank: u32, [choices, order, slots]: [View; 3]) {
        let (sharing, member) = (self.dispatch.sharing, self.dispatch.ranks.index(rank) as usize);
        for token in 0..choices.rows() {
            (0..slots.cols()).for_each(|at| put_index(slots, token, at, NONE));
            for (at, expert) in chosen_here(self.dispatch, rank, choices, token) {
                let entry = self.entries[member][expert].start + index_at(order, token, at);
                let receiver = expert / self.dispatch.local() as usize * sharing as usize;
                if self.window.contains(&entry) {
                    put_index(slots, token, at, receiver * self.window.len() + entry - self.window.start);
                }
            }
        }
    }

    fn rows(&self, member: usize, rows: Option<View>, starts: View) {
        let (local, Range { start, end }) = (self.dispatch.local() as usize, self.window.clone());
        rows.iter().for_each(|&rows| (0..rows.rows()).for_each(|row| put_index(rows, row, 0, NONE)));
        let mut next = 0;
        for expert in 0..local {
            put_index(starts, expert, 0, next);
            for (sender, entries) in self.entries.iter().enumerate() {
                let entries = &entries[member / self.dispatch.sharing as usize * local + expert];
                for entry in entries.start.max(start)..entries.end.min(end) {
                    rows.iter()
                        .for_each(|&rows| put_index(rows, sender * (end - start) + entry - start, 0, next));
                    next += 1;
                }
            }
        }
        put_index(starts, local, 0, next);
    }
}
