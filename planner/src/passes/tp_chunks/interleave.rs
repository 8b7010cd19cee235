//! Orders the chunks of a collective and of its GEMM. As everywhere, what then overlaps follows from the operands.

use std::ops::Range;

use shardwright_plan::op::{Collective, CollectiveKind, Fp8, Matmul, Scaling};
use shardwright_plan::{Access, Op, Routine, Tensor, overlaps};

use crate::base::bytes::gcd;

/// The operands of a product that have a row for each token.
const BY_TOKEN: [&str; 8] = ["a", "x", "dy", "addend", "gate_up", "dgate_up", "result", "out"];

/// A collective in chunks, among a routine's ops.
pub struct Site {
    collective: usize,
    /// The GEMM that is cut with it. None where another hides all of it, or where none can.
    pub product: Option<usize>,
    /// From the first of the two to the last.
    pub ops: Range<usize>,
    /// The end of what can run beside the whole collective.
    pub hidden_until: usize,
}

/// The tokens that it takes and those that it gives, if it can work on some of them at a time.
fn tokens(op: &Op) -> Option<[Tensor; 2]> {
    let of_product = |op: &Matmul| {
        let has_one_scale = op.scales.as_ref().is_none_or(|scales| scales.scalings == [Scaling::Tensor; 2]);
        (!op.transpose_a && has_one_scale).then_some([op.a, op.out])
    };
    match op {
        Op::Matmul(product)
        | Op::Fp8(Fp8::GatedMatmul { product, .. } | Fp8::MatmulMeasure { product, .. }) => {
            of_product(product)
        }
        Op::GatedMatmul { x, out, .. } | Op::GatedMatmulGrad { dy: x, dgate_up: out, .. } => Some([*x, *out]),
        _ => None,
    }
}

/// Whether a product and a collective share no memory that either writes, but for the tokens that one hands the other.
fn are_apart(product: &Op, collective: &Op, handed: Tensor) -> bool {
    let bytes = |x: &Tensor| x.offset..x.offset + x.extent_bytes();
    let meet = |a: &Tensor, b: &Tensor| {
        a.base == b.base && bytes(a).start < bytes(b).end && bytes(b).start < bytes(a).end
    };
    product.operands().into_iter().all(|(_, access, own)| {
        collective.operands().into_iter().all(|(_, other_access, other)| {
            (access, other_access) == (Access::Read, Access::Read)
                || [*own, *other] == [handed; 2]
                || !meet(own, other)
        })
    })
}

/// For the collectives at those indices, in order. No two share an op.
pub fn sites(ops: &[Op], marked: impl Iterator<Item = usize>) -> Vec<Site> {
    let (windows, mut found) = (Vec::from_iter(overlaps(ops)), Vec::<Site>::new());
    for at in marked {
        let Op::Collective(Collective { kind, x: Some(x), out, .. }) = ops[at] else {
            unreachable!("only collectives with two sides have chunks")
        };
        let end = windows.iter().find(|window| window.start == at).map_or(at + 1, |window| window.end);
        let is_hidden = ops[at + 1..end].iter().any(|op| matches!(op, Op::Matmul(_)) || tokens(op).is_some());
        let hands = |product: usize, side: usize, handed: Tensor| {
            ops.get(product).is_some_and(|op| {
                tokens(op).is_some_and(|own| own[side] == handed) && are_apart(op, &ops[at], handed)
            })
        };
        let is_free = |before: usize| found.last().is_none_or(|site| site.ops.end <= before);
        let maker = at
            .checked_sub(1)
            .filter(|&before| kind != CollectiveKind::AllGather && is_free(before) && hands(before, 1, x));
        let taker = Some(end).filter(|&end| kind != CollectiveKind::ReduceScatter && hands(end, 0, out));
        let product = maker.or(taker).filter(|_| !is_hidden);
        let other = product.unwrap_or(at);
        found.push(Site {
            collective: at,
            product,
            ops: at.min(other)..at.max(other) + 1,
            hidden_until: end,
        });
    }
    found
}

/// What takes the place of a site's ops, each with the index of the op that it comes from.
pub fn chunked(ops: &[Op], site: &Site, chunks: u32) -> Vec<(usize, Op)> {
    let Op::Collective(whole) = &ops[site.collective] else { unreachable!("a site has a collective") };
    let whole = Collective { chunks, ..whole.clone() };
    let Some(at) = site.product else { return vec![(site.collective, Op::Collective(whole))] };
    let mut sends = whole.each_chunk().map(|one| (site.collective, Op::Collective(one)));
    let product = |chunk| {
        let mut op =
            ops[at].map(|field, _, x| if BY_TOKEN.contains(&field) { x.chunk(chunk, chunks) } else { *x });
        if let Op::Fp8(Fp8::GatedMatmul { raises, .. } | Fp8::MatmulMeasure { raises, .. }) = &mut op {
            *raises = chunk > 0;
        }
        (at, op)
    };
    if at < site.collective {
        return (0..chunks).map(product).zip(sends).flat_map(<[_; 2]>::from).collect();
    }
    // The gather stays a chunk ahead.
    let mut all = Vec::from_iter(
        sends.next().into_iter().chain((site.collective + 1..at).map(|at| (at, ops[at].clone()))),
    );
    (0..chunks).for_each(|chunk| all.extend(sends.next().into_iter().chain([product(chunk)])));
    all
}

/// Gives `marked` collectives so many chunks. If any operand was cut, returns a count of rows that divides every such piece.
pub fn interleave(routine: &mut Routine, marked: &[usize], chunks: u32) -> Option<u64> {
    let mut least = None;
    for site in sites(&routine.ops, marked.iter().copied()).into_iter().rev() {
        let (sources, ops): (Vec<_>, Vec<_>) = chunked(&routine.ops, &site, chunks).into_iter().unzip();
        if site.product.is_some() {
            let operands = routine.ops[site.collective].operands();
            least = operands.into_iter().map(|(.., x)| x.rows / u64::from(chunks)).chain(least).reduce(gcd);
        }
        let labels = Vec::from_iter(sources.into_iter().map(|at| routine.labels[at].clone()));
        routine.labels.splice(site.ops.clone(), labels);
        routine.ops.splice(site.ops, ops);
    }
    least
}
