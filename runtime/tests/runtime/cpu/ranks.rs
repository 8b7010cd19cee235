//! The ops that depend on the rank, against the same op on one device.

use shardwright_plan::op::{
    AdamW, Attention, AttentionGrad, AttentionShape, Head, HeadGradients, SQUARE_PARTIALS, ShardedSlice,
    Shuffle, stats_cols,
};
use shardwright_runtime::link::Link;

use super::*;

fn sum(terms: impl IntoIterator<Item = Matrix>) -> Matrix {
    terms.into_iter().reduce(|a, b| zip(&a, &b, |a, b| a + b)).unwrap()
}

fn on_rank(rig: &Rig, rank: u32, ops: impl IntoIterator<Item = Op>) -> Rig {
    let mut rig = Rig { rank, ..rig.clone() };
    ops.into_iter().for_each(|op| rig.run(op));
    rig
}

#[test]
fn each_rank_looks_up_and_adds_to_its_own_rows() {
    let mut rig = Rig::default();
    let (ids, order) = (rig.indices(&[7, 0, 3, 4, 7, 2]), rig.indices(&[1, 5, 2, 3, 0, 4]));
    let (table, dy, out) =
        (rig.random(DType::F32, 12, 5), rig.random(DType::F32, 6, 5), rig.blank(DType::F32, 6, 5));
    let ops =
        |ranks, table| [Op::Embed { ranks, ids, table, out }, Op::EmbedGrad { ranks, ids, order, dy, table }];
    let whole = on_rank(&rig, 0, ops(Span::ONE, table));
    let outs = (0..3).map(|part| {
        let rows = table.row_range(4 * part, 4);
        let rank = on_rank(&rig, 2 * part as u32 + 1, ops(Span::new(2, 3), rows));
        assert_eq!(rank.get(rows), whole.get(rows));
        rank.get(out)
    });
    assert_eq!(sum(outs), whole.get(out));
}

/// Of 130 tokens, the ranks have 64, 64, 2 and none. Every rank finds targets on every other, in several chunks.
#[test]
fn ranks_that_share_the_vocabulary_get_the_whole_heads_results() {
    let (n, count) = (400, 301);
    let entries: Vec<_> =
        (0..count).map(|at| (at * 7 % n, at * 130 / count, [0.0, 1.0, 2.0, 0.5][at % 4])).collect();
    for ((dtype, options), spread) in cases().flat_map(|case| [(case, 1.0), (case, 50.0)]) {
        let mut rig = Rig::default();
        let mut op = Head { vocab: 130, ..head::head(&mut rig, dtype, [n, 5, 256], &entries) };
        let mut noise = rig.noise();
        rig.set(op.x, |row, col| spread * noise(row, col));
        if options {
            (op.transform, op.z_loss, op.label_smoothing) = (Some(soft_cap(6.0)), 0.01, 0.1);
            op.bias = Some(rig.random(dtype, 1, 256));
            op.gradients.as_mut().unwrap().dbias = Some(rig.dense(DType::F32, 1, 256, |_, _| 0.0));
        }
        let (mut whole, gradients) = (rig.clone(), op.gradients.clone().unwrap());
        whole.try_run(Op::Head(op.clone()), count).unwrap();

        let part = |rank: u32, trains: bool| {
            let first = 64 * u64::from(rank);
            let gradients = HeadGradients {
                dweight: gradients.dweight.map(|dweight| dweight.row_range(first, 64)),
                dbias: gradients.dbias.map(|dbias| dbias.columns(first, 64)),
                ..gradients
            };
            let (weight, bias) =
                (op.weight.row_range(first, 64), op.bias.map(|bias| bias.columns(first, 64)));
            Op::Head(Head {
                ranks: Span::new(1, 4),
                weight,
                bias,
                gradients: trains.then_some(gradients),
                ..op.clone()
            })
        };
        for trains in [false, true] {
            let ranks = together(&rig, 4, |rank| part(rank, trains), count as u32);
            for column in [op.logprobs, op.losses, op.correct].map(|column| column.row_range(0, count as u64))
            {
                ranks[0].check(column, &whole.get(column));
                assert!(ranks.iter().all(|rank| rank.get(column) == ranks[0].get(column)));
            }
            let sums = [Some(gradients.dx), gradients.dweight, gradients.dbias].into_iter().flatten();
            for tensor in sums.filter(|_| trains) {
                // Each term is rounded by itself.
                let slack = if tensor.dtype == DType::Bf16 { 1.0 / 128.0 } else { 0.0 };
                close(
                    &sum(ranks.iter().map(|rank| rank.get(tensor))),
                    &whole.get(tensor),
                    tensor.dtype,
                    slack,
                );
            }
        }
    }
}

/// Each rank runs its op on a copy of the arena, on a thread of its own.
fn together(rig: &Rig, ranks: u32, op: impl Fn(u32) -> Op + Sync, targets: u32) -> Vec<Rig> {
    let run = |link: Link| {
        let (op, bytes) = (op(link.rank()), rig.arena.len() as u64);
        check_op(&op).unwrap();
        let mut device = CpuBackend::linked(body(&op, bytes), link).unwrap();
        device.write(0, &rig.arena).unwrap();
        device.run(Program::Forward, 0, targets).unwrap();
        Rig { arena: device.read(0, bytes).unwrap(), ..Rig::default() }
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            Link::threads(ranks).into_iter().map(|link| scope.spawn(|| run(link))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn folded_queries_give_their_rows_and_their_terms_of_the_whole() {
    let documents = [3, 1, 200, 70, 2, 144];
    let (n, folded) = (documents.iter().sum::<usize>(), Span::new(1, 3));
    for window in [None, Some(2), Some(100)] {
        let mut rig = Rig::default();
        let positions = rig.indices(&documents.iter().flat_map(|&len| 0..len).collect::<Vec<_>>());
        let remaining = rig.indices(&documents.iter().flat_map(|&len| (0..len).rev()).collect::<Vec<_>>());
        let [q, k, v, dy] = [24, 12, 12, 24].map(|cols| rig.random(DType::F32, n, cols));
        let [out, dq, dk, dv] = [24, 24, 12, 12].map(|cols| rig.blank(DType::F32, n, cols));
        let mut ops = |folded: Span| {
            let rows = n as u64 / u64::from(folded.size);
            let shape =
                AttentionShape { heads: 4, kv_heads: 2, head_dim: 6, scale: 0.4, window, cap: None, folded };
            let [stats, scratch] = [(); 2].map(|()| rig.blank(DType::F32, 4, stats_cols(rows) as usize));
            let [q, dy, out, dq] = [q, dy, out, dq].map(|tensor| tensor.row_range(0, rows));
            let gradient = AttentionGrad {
                long: None,
                shape,
                dropout: None,
                sinks: None,
                positions,
                remaining,
                q,
                k,
                v,
                out,
                stats,
                dy,
                dq,
                dk,
                dv,
                scratch,
                partial_kv: None,
                pairs: None,
            };
            [
                Op::Attention(Attention {
                    long: None,
                    shape,
                    dropout: None,
                    sinks: None,
                    positions,
                    q,
                    k,
                    v,
                    out,
                    stats,
                }),
                Op::AttentionGrad(gradient),
            ]
        };
        let (unfolded, ops) = (ops(Span::ONE), ops(folded));
        let whole = on_rank(&rig, 0, unfolded);
        let ranks = [0, 1, 2].map(|rank| {
            let places = Share { folded, ..Share::ALL }.places(n as u64, rank);
            let own = |tensor| {
                let all = whole.get(tensor);
                places
                    .clone()
                    .into_iter()
                    .flatten()
                    .map(|place| all[place as usize].clone())
                    .collect::<Matrix>()
            };
            let (mut rig, share) = (rig.clone(), |tensor: Tensor| tensor.row_range(0, n as u64 / 3));
            for (tensor, values) in [(q, own(q)), (dy, own(dy))] {
                rig.set(share(tensor), |row, col| values[row][col]);
            }
            let rig = on_rank(&rig, rank, ops.clone());
            [out, dq].into_iter().for_each(|tensor| rig.check(share(tensor), &own(tensor)));
            rig
        });
        for tensor in [dk, dv] {
            whole.check(tensor, &sum(ranks.iter().map(|rank| rank.get(tensor))));
        }
    }
}

#[test]
fn shuffles_move_blocks_and_their_inverses_move_them_back() {
    let check = |how: Shuffle, [rows, cols]: [usize; 2], out_cols: usize, expected: [u8; 8]| {
        let mut rig = Rig::default();
        let [x, back] = [(); 2].map(|()| rig.blank_view(DType::Bf16, rows, cols));
        let out = rig.blank_view(DType::Bf16, 8 / out_cols, out_cols);
        rig.set(x, |row, col| (row * cols + col) as f64);
        rig.run(Op::Shuffle { how, parts: 2, x, out });
        assert_eq!(rig.get(out).concat(), expected.map(f64::from));
        rig.run(Op::Shuffle { how: how.inverse(), parts: 2, x: out, out: back });
        assert_eq!(rig.get(back), rig.get(x));
    };
    check(Shuffle::Stack, [2, 4], 2, [0, 1, 4, 5, 2, 3, 6, 7]);
    check(Shuffle::Fold, [8, 1], 1, [0, 1, 6, 7, 2, 3, 4, 5]);
}

#[test]
fn copies_share_their_squares() {
    let mut rig = Rig::default();
    let (x, partials) =
        (rig.dense(DType::F32, 1, 3, |_, _| 2.0), rig.blank(DType::F32, 1, SQUARE_PARTIALS as usize));
    rig.run(Op::SumSquares { copies: 4, x, partials });
    assert_eq!(rig.get(partials)[0].iter().sum::<f64>(), 3.0);
}

/// A 30 x 20 tensor, in padded halves of its rows or its columns, from element 104 of a bucket of four pieces of 128.
#[test]
fn the_pieces_of_a_bucket_get_the_bits_of_the_whole_update() {
    let (shards, halves) = (Span::new(2, 4), Span::new(1, 2));
    let extent = |size, local| Extent { size, local, ranks: if size == local { Span::ONE } else { halves } };
    for (dtype, by_rows) in cases() {
        let slice = Slice(if by_rows {
            vec![extent(30, 16), extent(20, 20)]
        } else {
            vec![extent(30, 30), extent(20, 12)]
        });
        let mut rig = Rig::default();
        let op = optimizer::adamw(&mut rig, dtype, dtype);
        let first = |count: u64, part| {
            let state = |tensor: &Tensor| Tensor::dense(tensor.base, tensor.offset, tensor.dtype, 1, count);
            let op = AdamW { part, ..op.clone() };
            Op::AdamW(op)
                .map(|name, _, tensor| if matches!(name, "hyper" | "clip") { *tensor } else { state(tensor) })
        };
        let state = [op.gradient, op.weight, op.first_moment, op.second_moment, op.compute.unwrap()];
        rig.set(state[4], |_, _| 9.0);
        let whole = on_rank(&rig, 0, [first(600, None)]);
        for rank in 0..8 {
            let logical = |at: usize| {
                let local = (128 * u64::from(shards.index(rank)) + at as u64).checked_sub(104);
                slice.logical(rank, local.filter(|&local| at < 128 && local < slice.elements())?)
            };
            let piece = |values: Vec<f64>| {
                move |row: usize, col: usize| {
                    logical(row * 101 + col).map_or(3.0, |index| values[index as usize])
                }
            };
            let mut own = rig.clone();
            state.into_iter().for_each(|tensor| _ = own.set(tensor, piece(rig.get(tensor).concat())));
            let own = on_rank(
                &own,
                rank,
                [first(128, Some(ShardedSlice { shards, first: 104, slice: slice.clone() }))],
            );
            for tensor in state {
                assert!(
                    own.get(tensor) == matrix(333, 101, piece(whole.get(tensor).concat())),
                    "rank {rank}"
                );
            }
        }
    }
}
