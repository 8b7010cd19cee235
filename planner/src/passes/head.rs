//! Gives the fused head its adapter's columns, and sizes its chunks to its scratch budget.

use shardwright_plan::op::ChunkOperands;
use shardwright_plan::{DType, HEAD_ROW_MULTIPLE, HeadScratch, HeadSize, Op, head_chunk_unit};

use crate::Error;
use crate::ir::{Axis, Graph, Shape, ValueId};

/// `x Wᵀ + u Bᵀ` is one product of `[x u]` and `[W B]`, so an adapter costs the head a copy of its weight and no other kernel.
pub fn join_adapters(graph: &mut Graph) {
    for id in graph.ops() {
        let Op::Head(mut head) = graph.op(id) else { continue };
        let Some(adapter) = head.adapter.take() else { continue };
        let side_by_side = |graph: &mut Graph, values: [ValueId; 2]| {
            let name = format!("{}_joined", graph.value(values[0]).name);
            let (whole, parts) = (graph.like(values[0], &name), values.map(|value| graph.like(value, &name)));
            let cols = Axis::Joined.of(values.iter().map(|&value| graph.shape(value).col_count()).sum());
            graph.value_mut(whole).shape = Some(Shape::new(&graph.shape(whole).rows, &[cols]));
            (whole, parts)
        };
        for (operand, other) in [(&mut head.x, adapter.x), (&mut head.weight, adapter.weight)] {
            let (whole, parts) = side_by_side(graph, [*operand, other]);
            graph.join(&parts, whole);
            for (x, out) in [std::mem::replace(operand, whole), other].into_iter().zip(parts) {
                graph.add_beside(id, Op::Copy { x, out });
            }
        }
        if let Some((gradients, other)) = head.gradients.as_mut().zip(adapter.dx) {
            let (whole, parts) = side_by_side(graph, [gradients.dx, other]);
            graph.split(whole, &parts);
            for (x, out) in parts.into_iter().zip([std::mem::replace(&mut gradients.dx, whole), other]) {
                graph.add_beside(id, Op::Copy { x, out });
            }
        }
        graph.replace(id, Op::Head(head));
    }
}

pub fn size_chunks(graph: &mut Graph, budget: u64) -> Result<(), Error> {
    for id in graph.ops() {
        let Op::Head(mut head) = graph.op(id) else { continue };
        let (weight, dtype) = (graph.shape(head.weight), graph.dtype(head.weight));
        let (hidden, stored_vocab) = (weight.col_count(), weight.row_count());
        let size = HeadSize {
            chunk_rows: graph.shape(head.x).row_count(),
            hidden,
            stored_vocab,
            ranks: head.ranks.size,
            dtype,
        };
        // FP8 takes `x` once more in each orientation, and so the logits' gradient unless that is cast in place.
        let casts = |rows: u64| {
            let ops = head.fp8.as_ref().map(|fp8| {
                let any = fp8.scratch;
                let dweight = head.gradients.as_ref().and_then(|gradients| gradients.dweight);
                let operands = ChunkOperands { x: any, logits: any, narrowed: any, dx: any, dweight };
                fp8.ops([rows, hidden, stored_vocab], operands, |_, _, _, _| any)
            });
            ops.map_or(0, |ops| ops.scratch_bytes)
        };
        let rows = chunk_rows(size, casts(HEAD_ROW_MULTIPLE), budget)?;
        if let Some(fp8) = &head.fp8 {
            let words = casts(rows) / DType::F32.bytes();
            graph.value_mut(fp8.scratch).shape = Some(Shape::new(&[], &[Axis::Scratch.of(words)]));
        }
        head.chunk_rows = rows;
        let words = HeadScratch::bytes(HeadSize { chunk_rows: head.chunk_rows, ..size }) / DType::F32.bytes();
        graph.value_mut(head.scratch).shape = Some(Shape::new(&[], &[Axis::Scratch.of(words)]));
        graph.replace(id, Op::Head(head));
    }
    Ok(())
}

/// `all` is the size of a single chunk that has every token.
pub fn head_chunk_rows(all: HeadSize, budget: u64) -> Result<u64, Error> {
    chunk_rows(all, 0, budget)
}

/// `besides` is what the smallest chunk takes outside `HeadScratch`.
fn chunk_rows(all: HeadSize, besides: u64, budget: u64) -> Result<u64, Error> {
    // Every piece of the scratch is a whole number of aligned blocks, so its size is linear in the rows.
    let least = HeadScratch::bytes(HeadSize { chunk_rows: HEAD_ROW_MULTIPLE, ..all }).saturating_add(besides);
    if budget < least {
        return Err(Error::HeadScratch { budget, least });
    }
    Ok(even_chunk(all.chunk_rows, budget / least * HEAD_ROW_MULTIPLE))
}

/// The smallest chunk that needs no more chunks than the largest would: a short last one wastes a pass over the weight.
fn even_chunk(tokens: u64, most: u64) -> u64 {
    if tokens <= most {
        return tokens.next_multiple_of(HEAD_ROW_MULTIPLE);
    }
    let unit = head_chunk_unit(most);
    tokens.div_ceil(tokens.div_ceil(most / unit * unit)).next_multiple_of(unit)
}

#[cfg(test)]
mod tests {
    use super::even_chunk;

    #[test]
    fn chunks_are_about_equal() {
        assert_eq!(even_chunk(16384, 3328), 3072);
        assert_eq!(even_chunk(16384, 4352), 4096);
        assert_eq!(even_chunk(769, 768), 512);
        assert_eq!(even_chunk(20, 4096), 256);
    }
}
