//! What each op reads and writes: the one place that lists operands, for liveness, verification and printing.

use crate::formula::Formula;
use crate::ops::op::*;

/// The names of `Head::extras`.
pub(crate) const EXTRAS: [&str; 4] = ["extra0", "extra1", "extra2", "extra3"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Overwritten; what it held before is never read.
    Write,
    /// Read, then written.
    Update,
    /// Holds nothing before the op or after it.
    Scratch,
}

impl CollectiveKind {
    pub fn name(self) -> &'static str {
        match self {
            CollectiveKind::AllReduce => "all_reduce",
            CollectiveKind::AllGather => "all_gather",
            CollectiveKind::ReduceScatter => "reduce_scatter",
            CollectiveKind::AllToAll | CollectiveKind::Dispatch { .. } | CollectiveKind::Combine { .. } => {
                "all_to_all"
            }
            CollectiveKind::Shift { .. } => "shift",
        }
    }
}

impl<T> Matmul<T> {
    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Matmul<U> {
        use Access::*;
        Matmul {
            transpose_a: self.transpose_a,
            transpose_b: self.transpose_b,
            accumulate: self.accumulate,
            a: f("a", Read, &self.a),
            b: f("b", Read, &self.b),
            bias: self.bias.as_ref().map(|t| f("bias", Read, t)),
            addend: self.addend.as_ref().map(|t| f("addend", Read, t)),
            scales: self.scales.as_ref().map(|scales| Scales {
                scalings: scales.scalings,
                fast: scales.fast,
                a_factors: f("a_factors", Read, &scales.a_factors),
                b_factors: f("b_factors", Read, &scales.b_factors),
                packed: scales.packed.as_ref().map(|t| f("packed", Scratch, t)),
            }),
            out: f("out", if self.accumulate { Update } else { Write }, &self.out),
        }
    }
}

impl<T> HeadNorm<T> {
    fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> HeadNorm<U> {
        HeadNorm { eps: self.eps, offset: self.offset, weight: f("weight", Access::Read, &self.weight) }
    }
}

impl<T> Rope<T> {
    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Rope<U> {
        Rope {
            head_dim: self.head_dim,
            interleaved: self.interleaved,
            positions: f("positions", Access::Read, &self.positions),
            table: f("table", Access::Read, &self.table),
            x: f("x", Access::Read, &self.x),
            out: f("out", Access::Write, &self.out),
            norm: self.norm.as_ref().map(|norm| norm.map(f)),
        }
    }
}

impl<T> Op<T> {
    pub fn name(&self) -> &'static str {
        match self {
            Op::Zero { .. } => "zero",
            Op::Dequantize { .. } => "dequantize",
            Op::Copy { .. } => "copy",
            Op::Add { .. } => "add",
            Op::ColumnSum { .. } => "column_sum",
            Op::Embed { .. } => "embed",
            Op::EmbedGrad { .. } => "embed_grad",
            Op::Map(op) if op.sums.is_empty() => "formula",
            Op::Map(_) => "formula_sums",
            Op::GatedMatmul { .. } => "gated_matmul",
            Op::GatedMatmulGrad { .. } => "gated_matmul_grad",
            Op::SumSquares { .. } => "sum_squares",
            Op::ClipScale { .. } => "clip_scale",
            Op::Matmul(op) if op.scales.is_some() => "matmul_fp8",
            Op::Matmul(_) => "matmul",
            Op::Norm(_) => "norm",
            Op::NormGrad(_) => "norm_grad",
            Op::Rope(_) => "rope",
            Op::RopeGrad(_) => "rope_grad",
            Op::Attention(_) => "attention",
            Op::AttentionGrad(_) => "attention_grad",
            Op::Head(_) => "head",
            Op::AdamW(_) => "adamw",
            Op::Collective(op) => op.kind.name(),
            Op::Shuffle { .. } => "shuffle",
            Op::Piece { .. } => "piece",
            Op::Splice(_) => "splice",
            Op::Ferry(op) if op.back => "from_nodes",
            Op::Ferry(_) => "to_nodes",
            Op::Frame(_) => "frame",
            Op::Relay(op) if op.gradients.is_some() => "relay_grad",
            Op::Relay(_) => "relay",
            Op::Scale { .. } => "scale",
            Op::Dropout { .. } => "dropout",
            Op::Columns { .. } => "columns",
            Op::LatentHeads(op) if op.transposed => "latent_heads_grad",
            Op::LatentHeads(_) => "latent_heads",
            Op::Convolve(op) if op.dy.is_some() => "convolve_grad",
            Op::Convolve(_) => "convolve",
            Op::Delta(op) => [["scan", "scan_grad"], ["delta", "delta_grad"]][usize::from(op.corrects)]
                [usize::from(op.gradients.is_some())],
            Op::Decode(op) => op.name(),
            Op::Muon(op) => op.name(),
            Op::Routing(op) => op.name(),
            Op::Fp8(op) => op.name(),
            Op::Experts(op) if op.gradients.is_some() => "experts_grad",
            Op::Experts(_) => "experts",
        }
    }

    /// The same op over other operands. `f` sees each operand with its field's name.
    pub fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Op<U> {
        use Access::*;
        match self {
            Op::Dequantize { codec, x, out } => {
                Op::Dequantize { codec: *codec, x: f("x", Read, x), out: f("out", Write, out) }
            }
            Op::Zero { out } => Op::Zero { out: f("out", Write, out) },
            Op::Copy { x, out } => Op::Copy { x: f("x", Read, x), out: f("out", Write, out) },
            Op::Add { a, b, out } => {
                Op::Add { a: f("a", Read, a), b: f("b", Read, b), out: f("out", Write, out) }
            }
            Op::ColumnSum { x, out } => Op::ColumnSum { x: f("x", Read, x), out: f("out", Update, out) },
            Op::Embed { ranks, ids, table, out } => Op::Embed {
                ranks: *ranks,
                ids: f("ids", Read, ids),
                table: f("table", Read, table),
                out: f("out", Write, out),
            },
            Op::EmbedGrad { ranks, ids, order, dy, table } => Op::EmbedGrad {
                ranks: *ranks,
                ids: f("ids", Read, ids),
                order: f("order", Read, order),
                dy: f("dy", Read, dy),
                table: f("table", Update, table),
            },
            Op::Map(op) => Op::Map(op.map(f)),
            Op::GatedMatmul { formula, x, weight, gate_up, out } => Op::GatedMatmul {
                formula: formula.clone(),
                x: f("x", Read, x),
                weight: f("weight", Read, weight),
                gate_up: f("gate_up", Write, gate_up),
                out: f("out", Write, out),
            },
            Op::GatedMatmulGrad { formula, dy, weight, gate_up, dgate_up, out } => Op::GatedMatmulGrad {
                formula: formula.clone(),
                dy: f("dy", Read, dy),
                weight: f("weight", Read, weight),
                gate_up: f("gate_up", Read, gate_up),
                dgate_up: f("dgate_up", Write, dgate_up),
                out: f("out", Write, out),
            },
            Op::SumSquares { copies, x, partials } => Op::SumSquares {
                copies: *copies,
                x: f("x", Read, x),
                partials: f("partials", Write, partials),
            },
            Op::ClipScale { partials, max_norm, out } => Op::ClipScale {
                partials: f("partials", Read, partials),
                max_norm: f("max_norm", Read, max_norm),
                out: f("out", Write, out),
            },
            Op::Matmul(op) => Op::Matmul(op.map(f)),
            Op::Norm(op) => Op::Norm(Norm {
                kind: op.kind,
                eps: op.eps,
                x: f("x", Read, &op.x),
                weight: f("weight", Read, &op.weight),
                bias: op.bias.as_ref().map(|t| f("bias", Read, t)),
                addend: op.addend.as_ref().map(|t| f("addend", Read, t)),
                gate: op
                    .gate
                    .as_ref()
                    .map(|own| Gate { formula: own.formula.clone(), x: f("gate", Read, &own.x) }),
                out: f("out", Write, &op.out),
            }),
            Op::NormGrad(op) => Op::NormGrad(NormGrad {
                kind: op.kind,
                eps: op.eps,
                x: f("x", Read, &op.x),
                weight: f("weight", Read, &op.weight),
                dy: f("dy", Read, &op.dy),
                addend: op.addend.as_ref().map(|t| f("addend", Read, t)),
                gate: op.gate.as_ref().map(|own| GateGrad {
                    formula: own.formula.clone(),
                    x: f("gate", Read, &own.x),
                    dx: f("dgate", Write, &own.dx),
                    out: own.out.as_ref().map(|t| f("out", Write, t)),
                }),
                dx: f("dx", Write, &op.dx),
                partials: op.partials.as_ref().map(|t| f("partials", Write, t)),
            }),
            Op::Rope(op) => Op::Rope(op.map(f)),
            Op::RopeGrad(op) => Op::RopeGrad(RopeGrad {
                head_dim: op.head_dim,
                interleaved: op.interleaved,
                positions: f("positions", Read, &op.positions),
                table: f("table", Read, &op.table),
                x: op.x.as_ref().map(|t| f("x", Read, t)),
                dy: f("dy", Read, &op.dy),
                dx: f("dx", Write, &op.dx),
                partials: op.partials.as_ref().map(|t| f("partials", Write, t)),
                norm: op.norm.as_ref().map(|norm| norm.map(f)),
            }),
            Op::Attention(op) => Op::Attention(Attention {
                shape: op.shape,
                dropout: op.dropout.as_ref().map(|mask| mask.map(&mut f)),
                positions: f("positions", Read, &op.positions),
                q: f("q", Read, &op.q),
                k: f("k", Read, &op.k),
                v: f("v", Read, &op.v),
                sinks: op.sinks.as_ref().map(|t| f("sinks", Read, t)),
                out: f("out", Write, &op.out),
                stats: f("stats", Write, &op.stats),
                long: op.long.as_ref().map(|t| f("long", Scratch, t)),
            }),
            Op::AttentionGrad(op) => Op::AttentionGrad(AttentionGrad {
                shape: op.shape,
                dropout: op.dropout.as_ref().map(|mask| mask.map(&mut f)),
                positions: f("positions", Read, &op.positions),
                remaining: f("remaining", Read, &op.remaining),
                q: f("q", Read, &op.q),
                k: f("k", Read, &op.k),
                v: f("v", Read, &op.v),
                out: f("out", Read, &op.out),
                stats: f("stats", Read, &op.stats),
                dy: f("dy", Read, &op.dy),
                dq: f("dq", Write, &op.dq),
                dk: f("dk", Write, &op.dk),
                dv: f("dv", Write, &op.dv),
                sinks: op
                    .sinks
                    .as_ref()
                    .map(|[sinks, dsinks]| [f("sinks", Read, sinks), f("dsinks", Write, dsinks)]),
                scratch: f("scratch", Scratch, &op.scratch),
                partial_kv: op.partial_kv.as_ref().map(|t| f("partial_kv", Scratch, t)),
                pairs: op.pairs.as_ref().map(|t| f("pairs", Scratch, t)),
                long: op.long.as_ref().map(|t| f("long", Scratch, t)),
            }),
            Op::Head(op) => Op::Head(Head {
                rule: op.rule,
                depth: op.depth,
                ranks: op.ranks,
                vocab: op.vocab,
                chunk_rows: op.chunk_rows,
                transform: op.transform.clone(),
                loss: op.loss.clone(),
                z_loss: op.z_loss,
                label_smoothing: op.label_smoothing,
                x: f("x", Read, &op.x),
                weight: f("weight", Read, &op.weight),
                bias: op.bias.as_ref().map(|t| f("bias", Read, t)),
                rows: f("rows", Read, &op.rows),
                targets: f("targets", Read, &op.targets),
                logprobs: f("logprobs", Write, &op.logprobs),
                losses: f("losses", Write, &op.losses),
                correct: f("correct", Write, &op.correct),
                extras: std::array::from_fn(|at| {
                    let (column, operand) = (op.rule.columns().get(at)?, op.extras[at].as_ref()?);
                    Some(f(EXTRAS[at], if column.is_result() { Write } else { Read }, operand))
                }),
                scratch: f("scratch", Scratch, &op.scratch),
                gradients: op.gradients.as_ref().map(|g| HeadGradients {
                    weights: f("weights", Read, &g.weights),
                    dx: f("dx", Write, &g.dx),
                    dweight: g.dweight.as_ref().map(|t| f("dweight", Update, t)),
                    dbias: g.dbias.as_ref().map(|t| f("dbias", Update, t)),
                }),
                adapter: op.adapter.as_ref().map(|own| HeadAdapter {
                    x: f("narrow", Read, &own.x),
                    weight: f("adapter", Read, &own.weight),
                    dx: own.dx.as_ref().map(|t| f("dnarrow", Write, t)),
                }),
                fp8: op.fp8.as_ref().map(|fp8| Box::new(fp8.map(f))),
            }),
            Op::Scale { factor, x, out } => {
                Op::Scale { factor: *factor, x: f("x", Read, x), out: f("out", Write, out) }
            }
            Op::Dropout { mask, x, out } => {
                Op::Dropout { x: f("x", Read, x), mask: mask.map(&mut f), out: f("out", Write, out) }
            }
            Op::Columns { first, spread, heads, x, out } => Op::Columns {
                first: *first,
                spread: *spread,
                heads: *heads,
                x: f("x", Read, x),
                out: f("out", Write, out),
            },
            Op::LatentHeads(op) => Op::LatentHeads(op.map(f)),
            Op::Convolve(op) => Op::Convolve(op.map(f)),
            Op::Delta(op) => Op::Delta(op.map(f)),
            Op::Decode(op) => Op::Decode(op.map(f)),
            Op::Muon(op) => Op::Muon(op.map(f)),
            Op::Routing(op) => Op::Routing(op.map(f)),
            Op::Fp8(op) => Op::Fp8(op.map(f)),
            Op::Experts(op) => Op::Experts(op.map(f)),
            Op::Splice(op) => Op::Splice(op.map(f)),
            Op::Ferry(op) => Op::Ferry(op.map(f)),
            Op::Frame(op) => Op::Frame(op.map(f)),
            Op::Relay(op) => Op::Relay(op.map(f)),
            Op::Piece { ranks, spread, x, out } => {
                Op::Piece { ranks: *ranks, spread: *spread, x: f("x", Read, x), out: f("out", Write, out) }
            }
            Op::Collective(op) => Op::Collective(Collective {
                kind: op.kind,
                group: op.group.clone(),
                chunks: op.chunks,
                x: op.x.as_ref().map(|t| f("x", Read, t)),
                out: f("out", if op.x.is_some() { Write } else { Update }, &op.out),
            }),
            Op::Shuffle { how, parts, x, out } => {
                Op::Shuffle { how: *how, parts: *parts, x: f("x", Read, x), out: f("out", Write, out) }
            }
            Op::AdamW(op) => Op::AdamW(AdamW {
                part: op.part.clone(),
                hyper: f("hyper", Read, &op.hyper),
                clip: f("clip", Read, &op.clip),
                gradient: f("gradient", Read, &op.gradient),
                weight: f("weight", Update, &op.weight),
                first_moment: f("first_moment", Update, &op.first_moment),
                second_moment: f("second_moment", Update, &op.second_moment),
                compute: op.compute.as_ref().map(|t| f("compute", Write, t)),
            }),
        }
    }

    /// Whether it adds to parameters' gradients as it makes its input's, and so cannot put that off.
    pub fn gives_both_gradients(&self) -> bool {
        matches!(self, Op::Head(_) | Op::Experts(_) | Op::Convolve(_))
    }

    /// The formula that it applies to each element, if it has one.
    pub fn formula(&self) -> Option<&Formula> {
        match self {
            Op::Map(Map { formula, .. })
            | Op::GatedMatmul { formula, .. }
            | Op::GatedMatmulGrad { formula, .. }
            | Op::Experts(Experts { activation: formula, .. })
            | Op::Convolve(Convolve { activation: formula, .. })
            | Op::Fp8(
                Fp8::GatedMatmul { formula, .. }
                | Fp8::GatedQuantize { formula, .. }
                | Fp8::MatmulMeasure { formula, .. }
                | Fp8::Quantize { source: Source::Formula { formula, .. }, .. },
            ) => Some(formula),
            Op::Head(op) => op.loss.as_ref().or(op.transform.as_ref()),
            _ => None,
        }
    }

    /// The mask of dropout, if the op has one.
    pub fn mask(&self) -> Option<&Mask<T>> {
        match self {
            Op::Dropout { mask, .. } => Some(mask),
            Op::Attention(Attention { dropout, .. }) | Op::AttentionGrad(AttentionGrad { dropout, .. }) => {
                dropout.as_ref()
            }
            _ => None,
        }
    }

    pub fn operands(&self) -> Vec<(&'static str, Access, &T)> {
        let mut operands = Vec::with_capacity(16);
        self.map(|name, access, operand| operands.push((name, access, operand)));
        operands
    }

    /// The (output, input) pairs that may be the very same view, so that the op runs in place.
    pub fn may_alias(&self) -> &'static [(&'static str, &'static str)] {
        match self {
            Op::Add { .. } => &[("out", "a"), ("out", "b")],
            Op::Matmul(_) => &[("out", "addend")],
            Op::NormGrad(_) => &[("dx", "dy"), ("dx", "addend"), ("dgate", "gate")],
            Op::Rope(_) | Op::Dropout { .. } => &[("out", "x")],
            Op::RopeGrad(_) => &[("dx", "dy")],
            Op::Map(_) => &IN_PLACE,
            Op::GatedMatmulGrad { .. } => &[("dgate_up", "gate_up")],
            Op::Collective(Collective { kind: CollectiveKind::AllReduce, .. }) => &[("out", "x")],
            Op::Collective(_)
            | Op::Shuffle { .. }
            | Op::Routing(_)
            | Op::Fp8(_)
            | Op::Scale { .. }
            | Op::Columns { .. }
            | Op::LatentHeads(_)
            | Op::Convolve(_)
            | Op::Delta(_)
            | Op::Decode(_)
            | Op::Experts(_)
            | Op::Piece { .. }
            | Op::Splice(_)
            | Op::Frame(_)
            | Op::Relay(_)
            | Op::Ferry(_)
            | Op::Zero { .. }
            | Op::Copy { .. }
            | Op::ColumnSum { .. }
            | Op::Embed { .. }
            | Op::EmbedGrad { .. }
            | Op::Norm(_)
            | Op::Attention(_)
            | Op::AttentionGrad(_)
            | Op::GatedMatmul { .. }
            | Op::Head(_)
            | Op::Dequantize { .. }
            | Op::SumSquares { .. }
            | Op::ClipScale { .. }
            | Op::Muon(_)
            | Op::AdamW(_) => &[],
        }
    }
}
