//! Folds an op into the casts of its result, where nothing else reads that: the BF16 values then never reach memory.
//! Under current scaling, the amaxes of a gated activation and of its gradient come from the epilogues of the GEMMs
//! before them. With scales by block, the activation is cast there.

use shardwright_plan::formula::Formula;
use shardwright_plan::op::{Cast, Fp8, Map, Matmul, Norm, NormKind, Scaling, Source};
use shardwright_plan::{DType, Op, Target};

use crate::ir::{Axis, Graph, Home, OpId, Purpose, Shape, Value, ValueId};

pub fn fuse(graph: &mut Graph, target: Target) {
    let producers = graph.ops().into_iter().filter(|&id| !matches!(graph.op(id), Op::Fp8(_) | Op::Matmul(_)));
    for id in producers.collect::<Vec<_>>() {
        match graph.op(id) {
            Op::Norm(_) => norm(graph, id),
            Op::Map(_) => formula(graph, id, target),
            _ => None,
        };
    }
    graph.sweep();
}

/// The op, if it is a norm over whole rows, of a kind that a cast can apply.
pub fn whole_norm(graph: &Graph, id: OpId) -> Option<Norm<ValueId>> {
    let Op::Norm(norm @ Norm { addend: None, gate: None, .. }) = graph.op(id) else { return None };
    let is_whole = graph.shape(norm.weight).col_count() == graph.shape(norm.x).col_count();
    (is_whole && graph.dtype(norm.x) == graph.dtype(norm.out) && norm.kind != NormKind::OffsetRms)
        .then_some(norm)
}

/// The FP8 ops that read a value.
#[derive(Default)]
pub struct Readers {
    /// With its amax.
    pub measure: Option<(OpId, ValueId)>,
    pub casts: Vec<(OpId, Cast<ValueId>)>,
    others: bool,
}

impl Readers {
    fn of(graph: &Graph, value: ValueId) -> Self {
        let shared = graph.value(value).home != Home::Temporary
            || graph.whole(value).is_some()
            || graph.parts(value).into_iter().any(|part| !graph.readers(part).is_empty());
        let mut readers = Readers { others: shared, ..Readers::default() };
        for id in graph.readers(value) {
            match graph.op(id) {
                Op::Fp8(Fp8::Measure { source: Source::Matrix { .. }, amax: Some(amax), .. }) => {
                    readers.measure = Some((id, amax))
                }
                Op::Fp8(Fp8::Quantize { source: Source::Matrix { .. }, cast, .. }) => {
                    readers.casts.push((id, cast))
                }
                _ => readers.others = true,
            }
        }
        readers
    }

    pub fn only_casts(graph: &Graph, value: ValueId) -> Option<Self> {
        Some(Readers::of(graph, value)).filter(|readers| !readers.others && !readers.casts.is_empty())
    }

    fn amax(&self) -> Option<ValueId> {
        self.measure.map(|(_, amax)| amax)
    }

    /// Has the casts read `source`, and leaves the measuring to `producer`, which goes if there is none to do.
    fn redirect(self, graph: &mut Graph, producer: OpId, source: Source<ValueId>) {
        let amax = self.amax();
        self.measure.into_iter().for_each(|(id, _)| graph.remove(id));
        for (id, cast) in self.casts {
            graph.replace(id, Op::Fp8(Fp8::Quantize { source: source.clone(), cast, recomputed: None }));
        }
        if amax.is_some() || matches!(source, Source::Norm { .. }) {
            graph.replace(producer, Op::Fp8(Fp8::Measure { source, amax, recomputed: None }));
        } else {
            graph.remove(producer);
        }
    }
}

fn fold(graph: &mut Graph, id: OpId, source: Source<ValueId>, out: ValueId) -> Option<()> {
    Readers::only_casts(graph, out).map(|readers| readers.redirect(graph, id, source))
}

fn norm(graph: &mut Graph, id: OpId) -> Option<()> {
    let Norm { kind, eps, x, weight, bias, out, .. } = whole_norm(graph, id)?;
    let readers = Readers::only_casts(graph, out)?;
    let stats = graph.add_value(Value {
        name: format!("{}.stats", graph.value(out).name),
        home: Home::Temporary,
        shape: Some(Shape::new(&graph.shape(x).rows, &[Axis::Scratch.of(2)])),
        dtype: Some(DType::F32),
    });
    readers.redirect(graph, id, Source::Norm { kind, eps, x, weight, bias, stats });
    Some(())
}

/// The GEMM that writes `value`, if it can take an epilogue: a fast one, or one by blocks.
fn plain_product(graph: &Graph, value: ValueId, by_blocks: bool) -> Option<(OpId, Matmul<ValueId>)> {
    let &id = graph.writers(value).first()?;
    let Op::Matmul(op @ Matmul { bias: None, addend: None, .. }) = graph.op(id) else { return None };
    let scales = op.scales.as_ref()?;
    if by_blocks { scales.scalings[1] == Scaling::Tiles } else { scales.fast }.then_some((id, op))
}

fn formula(graph: &mut Graph, id: OpId, target: Target) -> Option<()> {
    let (op, inputs) = graph.plain_map(id)?;
    (op.outputs.len() <= inputs.len() && inputs.len() <= 3 && op.formula.keeps_zeros()).then_some(())?;
    let &[out] = &op.outputs[..] else { return gradient(graph, id, (op, inputs), target.wgmma) };
    let gated = target.wgmma.then(|| gated_matmul(graph, id, &op.formula, &inputs, out)).flatten();
    gated
        .or_else(|| gated_quantize(graph, id, &op.formula, &inputs, out, target))
        .or_else(|| fold(graph, id, Source::Formula { formula: op.formula, inputs, parts: 1 }, out))
}

fn gated_matmul(
    graph: &mut Graph,
    id: OpId,
    formula: &Formula,
    inputs: &[ValueId],
    result: ValueId,
) -> Option<()> {
    let (&[gate, up], (measure, amax)) = (inputs, Readers::of(graph, result).measure?) else { return None };
    let (gemm, product) = plain_product(graph, graph.halves_of(gate, up)?, false)?;
    (graph.step(gemm).purpose == graph.step(id).purpose).then_some(())?;
    [id, measure].into_iter().for_each(|id| graph.remove(id));
    graph.replace(
        gemm,
        Op::Fp8(Fp8::GatedMatmul { formula: formula.clone(), raises: false, product, result, amax }),
    );
    Some(())
}

fn gated_quantize(
    graph: &mut Graph,
    id: OpId,
    formula: &Formula,
    inputs: &[ValueId],
    out: ValueId,
    target: Target,
) -> Option<()> {
    let (&[gate, up], readers) = (inputs, Readers::only_casts(graph, out)?) else { return None };
    let [(cast, Cast { scaling: Scaling::Runs128, power_of_two, plain: Some(result), transposed: None, .. })] =
        readers.casts[..]
    else {
        return None;
    };
    let (gemm, product) = plain_product(graph, graph.halves_of(gate, up)?, true)?;
    let (rows, ffn) = (graph.shape(out).row_count(), graph.shape(out).col_count());
    let sizes = [rows, 2 * ffn, graph.shape(product.b).col_count()];
    let at_once = [id, cast].iter().all(|&id| graph.step(id).purpose == graph.step(gemm).purpose);
    (at_once && ffn.is_multiple_of(Scaling::Runs128.run()) && target.has_faster_fp8(Scaling::Tiles, sizes))
        .then_some(())?;
    [id, cast].into_iter().for_each(|id| graph.remove(id));
    graph.replace(
        gemm,
        Op::Fp8(Fp8::GatedQuantize { formula: formula.clone(), product, power_of_two, result }),
    );
    Some(())
}

/// One gradient, or two side by side; and perhaps the forward result again. With `epilogues`, the GPU has our own FP8 GEMM.
fn gradient(
    graph: &mut Graph,
    id: OpId,
    (op, inputs): (Map<ValueId>, Vec<ValueId>),
    epilogues: bool,
) -> Option<()> {
    let both = graph.halves_of(op.outputs[0], op.outputs[1]).filter(|_| inputs.len() == 3);
    let parts = 1 + usize::from(both.is_some());
    let first = Readers::only_casts(graph, both.unwrap_or(op.outputs[0]))?;
    let second = match op.outputs[parts..] {
        [] => Readers::default(),
        [out] => Readers::only_casts(graph, out)?,
        _ => return None,
    };
    let ([(_, cast)], [] | [_]) = (&first.casts[..], &second.casts[..]) else { return None };
    let (amax, recomputed) = (first.amax(), second.amax());
    let whole_runs = parts == 1 || op.cols.is_multiple_of(cast.scaling.run());
    (whole_runs && (amax.is_some() || recomputed.is_none())).then_some(())?;

    for readers in [&first, &second] {
        let ids = readers.casts.iter().map(|(id, _)| *id).chain(readers.measure.map(|(id, _)| id));
        ids.for_each(|id| graph.remove(id));
    }
    let source = Source::Formula { formula: op.formula.clone(), inputs: inputs.clone(), parts: parts as u64 };
    let cast_recomputed = second.casts.first().map(|(_, cast)| cast.clone());
    graph.replace(
        id,
        Op::Fp8(Fp8::Quantize { source: source.clone(), cast: cast.clone(), recomputed: cast_recomputed }),
    );
    let Some(amax) = amax else { return Some(()) };
    let backward = |(gemm, _): &(OpId, _)| epilogues && graph.step(*gemm).purpose == Purpose::Backward;
    match both.and_then(|_| {
        plain_product(graph, inputs[2], false).filter(backward).zip(graph.halves_of(inputs[0], inputs[1]))
    }) {
        Some(((gemm, product), gate_up)) => graph.replace(
            gemm,
            Op::Fp8(Fp8::MatmulMeasure {
                formula: op.formula,
                raises: false,
                product,
                gate_up,
                amax,
                recomputed,
            }),
        ),
        None => _ = graph.add_beside(id, Op::Fp8(Fp8::Measure { source, amax: Some(amax), recomputed })),
    }
    Some(())
}
