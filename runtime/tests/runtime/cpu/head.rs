//! The fused head.

use shardwright_plan::op::{Head, HeadGradients};

use super::*;

/// A plain head over `n` tokens, with the given (row, target, weight) entries.
pub fn head(
    rig: &mut Rig,
    dtype: DType,
    [n, hidden, vocab]: [usize; 3],
    entries: &[(usize, usize, f64)],
) -> Head {
    let stored = vocab.next_multiple_of(64);
    let [rows, targets] = [(); 2].map(|()| rig.blank(DType::I32, n, 1));
    let [weights, logprobs, losses, correct] = [(); 4].map(|()| rig.blank(DType::F32, n, 1));
    rig.set(rows.row_range(0, entries.len() as u64), |at, _| entries[at].0 as f64);
    rig.set(targets.row_range(0, entries.len() as u64), |at, _| entries[at].1 as f64);
    rig.set(weights.row_range(0, entries.len() as u64), |at, _| entries[at].2);
    let (dx, dweight) = (rig.blank_view(dtype, n, hidden), rig.dense(DType::F32, stored, hidden, |_, _| 0.0));
    let size =
        HeadSize { chunk_rows: 256, hidden: hidden as u64, stored_vocab: stored as u64, ranks: 1, dtype };
    Head {
        rule: Default::default(),
        depth: 0,
        extras: [None; 4],
        ranks: Span::ONE,
        vocab: vocab as u64,
        chunk_rows: 256,
        transform: None,
        loss: None,
        z_loss: 0.0,
        label_smoothing: 0.0,
        x: rig.random_view(dtype, n, hidden),
        weight: rig.random(dtype, stored, hidden),
        bias: None,
        rows,
        targets,
        logprobs,
        losses,
        correct,
        fp8: None,
        adapter: None,
        scratch: rig.blank(DType::F32, 1, HeadScratch::bytes(size) as usize / 4),
        gradients: Some(HeadGradients { weights, dx, dweight: Some(dweight), dbias: None }),
    }
}

/// The log-probability, the loss and `correct` of each entry.
fn results(op: &Head, entries: &[(usize, usize, f64)], [x, weight, bias]: [&Matrix; 3]) -> Matrix {
    let (smoothing, cap) = (f64::from(op.label_smoothing), op.transform.as_ref().map(|_| 6.0));
    let of_entry = |&(row, target, _): &(usize, usize, f64)| {
        let z = (0..op.vocab as usize).map(|id| dot(&x[row], &weight[id]) + bias[0][id]);
        let z: Vec<_> = z.map(|z| cap.map_or(z, |cap| cap * (z / cap).tanh())).collect();
        let (lse, mean) =
            (z.iter().map(|z| z.exp()).sum::<f64>().ln(), z.iter().sum::<f64>() / z.len() as f64);
        let loss = lse - (1.0 - smoothing) * z[target] - smoothing * mean + f64::from(op.z_loss) * lse * lse;
        vec![z[target] - lse, loss, f64::from(z.iter().filter(|&&other| other >= z[target]).count() == 1)]
    };
    entries.iter().map(of_entry).collect()
}

#[test]
fn weighted_losses_and_gradients_with_and_without_every_option() {
    let (n, count) = (400, 301);
    let entries: Vec<_> =
        (0..count).map(|at| (at * 7 % n, at * 70 / count, [0.0, 1.0, 2.0, 0.5][at % 4])).collect();
    for (dtype, options) in cases() {
        let mut rig = Rig::default();
        let mut op = head(&mut rig, dtype, [n, 5, 70], &entries);
        let mut biases = vec![vec![0.0; 128]];
        if options {
            let bias = rig.random(dtype, 1, 128);
            (op.transform, op.z_loss, op.label_smoothing, op.bias) =
                (Some(soft_cap(6.0)), 0.01, 0.1, Some(bias));
            op.gradients.as_mut().unwrap().dbias = Some(rig.dense(DType::F32, 1, 128, |_, _| 0.0));
            biases = rig.get(bias);
        }
        let (xs, ws) = (rig.get(op.x), rig.get(op.weight));
        let expected = results(&op, &entries, [&xs, &ws, &biases]);
        assert!(expected.iter().any(|entry| entry[2] == 1.0));
        for op in [Head { gradients: None, ..op.clone() }, op.clone()] {
            rig.try_run(Op::Head(op.clone()), count).unwrap();
            for (at, column) in [op.logprobs, op.losses, op.correct].into_iter().enumerate() {
                rig.check(
                    column.row_range(0, count as u64),
                    &matrix(count, 1, |entry, _| expected[entry][at]),
                );
                assert!(rig.get(column)[count..].iter().all(|unused| unused[0].is_nan()));
                rig.set(column, |_, _| f64::NAN);
            }
        }

        let loss = |inputs: [&Matrix; 3]| -> f64 {
            results(&op, &entries, inputs)
                .iter()
                .zip(&entries)
                .map(|(result, entry)| entry.2 * result[1])
                .sum()
        };
        let HeadGradients { dx, dweight, dbias, .. } = op.gradients.clone().unwrap();
        check_gradient(&rig.get(dx), dtype, 0.0, &xs, |x| loss([x, &ws, &biases]));
        check_gradient(&rig.get(dweight.unwrap()), DType::F32, 0.0, &ws, |w| loss([&xs, w, &biases]));
        if let Some(dbias) = dbias {
            check_gradient(&rig.get(dbias), DType::F32, 0.0, &biases, |bias| loss([&xs, &ws, bias]));
        }
    }
}

#[test]
fn a_thousand_chunks_each_add_one() {
    // Two equal logits give the other token a probability of 1/2, and one target in each chunk has weight 2.
    let n = 1024 * 256;
    let entries: Vec<_> = (0..n).map(|at| (at, 0, if at % 256 == 0 { 2.0 } else { 0.0 })).collect();
    let mut rig = Rig::default();
    let op = head(&mut rig, DType::Bf16, [n, 1, 2], &entries);
    rig.set(op.x, |_, _| 1.0);
    rig.set(op.weight, |_, _| 0.0);
    rig.try_run(Op::Head(op.clone()), n).unwrap();
    assert_eq!(rig.get(op.gradients.unwrap().dweight.unwrap())[..3], [[-1024.0], [1024.0], [0.0]]);
    assert_eq!(rig.get(op.correct)[0], [0.0], "a tie is not correct");
}

#[test]
fn no_targets_give_zero_gradients() {
    for dtype in FLOATS {
        let mut rig = Rig::default();
        let op = head(&mut rig, dtype, [9, 5, 70], &[]);
        rig.try_run(Op::Head(op.clone()), 0).unwrap();
        let gradients = op.gradients.unwrap();
        assert_eq!(rig.get(gradients.dx), matrix(9, 5, |_, _| 0.0));
        assert_eq!(rig.get(gradients.dweight.unwrap()), matrix(128, 5, |_, _| 0.0));
    }
}

#[test]
fn huge_logits_do_not_overflow() {
    let mut rig = Rig::default();
    let op = head(&mut rig, DType::F32, [2, 1, 5000], &[(0, 4998, 1.0), (1, 4999, 1.0)]);
    rig.set(op.x, |_, _| 1000.0);
    rig.set(op.weight, |row, _| row as f64);
    rig.try_run(Op::Head(op.clone()), 2).unwrap();
    assert_eq!(rig.get(op.losses), [[1000.0], [0.0]]);
    assert_eq!(rig.get(op.gradients.unwrap().dx), [[1.0], [0.0]]);
}

#[test]
fn targets_outside_the_vocabulary_or_the_batch_are_refused() {
    let mut rig = Rig::default();
    let op = Op::Head(head(&mut rig, DType::F32, [2, 1, 70], &[(0, 70, 1.0)]));
    let mut refusal = |targets| rig.try_run(op.clone(), targets).unwrap_err().to_string();
    assert_eq!(refusal(1), "test, op 0 (head): `targets[0]` is 70, outside 0..70");
    assert_eq!(refusal(3), "test, op 0 (head): 3 targets are more than the 2 tokens");
}
