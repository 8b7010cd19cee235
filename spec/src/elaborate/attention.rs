//! Attention: grouped queries, or keys and values from a latent vector.

use std::collections::BTreeSet;

use shardwright_formula::Formula;

use super::Elaborator;
use super::graph::Tensor;
use super::value::{Closure, Value};
use crate::Positions;
use crate::base::diagnostic::one_of;
use crate::base::limits;
use crate::model::layer::{DimId, Node, Scores, Split, ValueId, path};

impl<'a> Elaborator<'a> {
    /// The heads of a tensor, and the elements of one.
    pub(super) fn heads(&mut self, call: &Closure<'a>, key: &str, x: &Tensor) -> Option<[DimId; 2]> {
        let &[heads, head] = &x.dims[..] else {
            let message = format!(
                "`{}` takes `{key}` as [heads, head_dim], and this is {}",
                call.name,
                self.graph.describe(&x.dims)
            );
            return self.refuse(&call.span, message, "make it with `linear(x, [h, d])`");
        };
        self.head_dim(head).map(|()| [heads, head])
    }

    fn head_dim(&mut self, dim: DimId) -> Option<()> {
        let (own, span) = (&self.graph.dims[dim.0], self.graph.origins[dim.0].span.clone());
        let message = format!("`{}` must be from 1 to {}, not {}", own.name, limits::HEAD_DIM, own.size);
        if own.size > limits::HEAD_DIM { self.refuse(&span, message, "") } else { Some(()) }
    }

    pub(super) fn operand(&mut self, call: &Closure<'a>, key: &str) -> Option<Tensor> {
        let value = self.need(call, key, key);
        self.per_token(&value)
    }

    /// Its scale is 0 if none is given.
    fn scores(&mut self, call: &Closure<'a>) -> Option<Scores> {
        let (window, scale) =
            (self.optional(call, "window", Self::size), self.optional(call, "scale", Self::positive));
        let (cap, chunk) =
            (self.optional(call, "cap", Self::positive), self.optional(call, "chunk", Self::size));
        let core = path(self.frames.last().map_or("", |frame| &frame.prefix), "core");
        Some(Scores { core, window: window?, scale: scale?.unwrap_or(0.0), cap: cap?, chunk: chunk? })
    }

    /// Gives two dimensions their parts in how a block's heads are divided among ranks.
    pub(super) fn share_heads(&mut self, call: &Closure<'a>, query: DimId, key: DimId) -> Option<()> {
        if !self.graph.is_block {
            return self.refuse(&call.span, format!("only a block can call `{}`", call.name), "");
        }
        if let Some(&whole) = [query, key].iter().find(|dim| self.graph.dims[dim.0].split == Split::Whole) {
            let name = self.graph.dim_name(whole).to_string();
            let help = format!("tensor parallelism divides heads; write `dim {name} = split(...)`");
            return self.refuse(&call.span, format!("the heads `{name}` are not split"), &help);
        }
        let [heads, kv_heads] = [query, key].map(|dim| self.graph.dims[dim.0].size);
        let [name, kv_name] = [query, key].map(|dim| self.graph.dims[dim.0].name.clone());
        if !heads.is_multiple_of(kv_heads) {
            let small = (1..=heads.isqrt()).filter(|&divisor| heads.is_multiple_of(divisor));
            let divisors: BTreeSet<_> = small.flat_map(|divisor| [divisor, heads / divisor]).collect();
            let help = format!("{kv_name} can be {}", one_of(&Vec::from_iter(divisors)));
            let span = self.graph.origins[key.0].span.clone();
            return self.refuse(
                &span,
                format!("{kv_name} = {kv_heads} does not divide {name} = {heads}"),
                &help,
            );
        }
        let earlier = self.graph.values.iter().find_map(|value| value.node.headed());
        let earlier =
            earlier.map(|both| both.map(|id| self.graph.dims[self.graph.values[id.0].dims[0].0].size));
        if let Some([other, kv_other]) = earlier.filter(|&earlier| earlier != [heads, kv_heads]) {
            let message = format!(
                "this attention has {heads} and {kv_heads} heads, and the block's first has {other} and {kv_other}"
            );
            return self.refuse(
                &call.span,
                message,
                "a block's heads are split in one way; give both the same, or a block each",
            );
        }
        self.graph.dims[key.0].split = Split::KeyHeads;
        self.graph.dims[query.0].split =
            if heads == kv_heads { Split::KeyHeads } else { Split::QueryHeads { kv_heads } };
        Some(())
    }

    pub(super) fn mismatch<T>(&mut self, call: &Closure<'a>, what: &str, sides: [&Tensor; 2]) -> Option<T> {
        let [a, b] = sides.map(|side| self.graph.describe(&side.dims));
        self.refuse(
            &call.span,
            format!("{what}, and they are {a} and {b}"),
            "dimensions match by name; use one `dim` for both",
        )
    }

    fn add_attention(&mut self, call: &Closure<'a>, dims: [DimId; 2], node: Node) -> Option<Value<'a>> {
        let prefix = self.frames.last().map(|frame| frame.prefix.clone()).filter(|prefix| !prefix.is_empty());
        self.add(prefix.unwrap_or("attend".into()), dims.into(), node, &call.span)
    }

    pub(super) fn attend(&mut self, call: Closure<'a>, q: Option<Tensor>) -> Option<Value<'a>> {
        let ([k, v], scores) = (["k", "v"].map(|key| self.operand(&call, key)), self.scores(&call));
        let (q, k, v) = (q?, k?, v?);
        let [heads, head] = self.heads(&call, "q", &q)?;
        let ([kv_heads, key], [value_heads, value]) =
            (self.heads(&call, "k", &k)?, self.heads(&call, "v", &v)?);
        if head != key {
            return self.mismatch(&call, "`q` and `k` must have heads of one width", [&q, &k]);
        }
        if kv_heads != value_heads {
            return self.mismatch(&call, "`k` and `v` must have the same heads", [&k, &v]);
        }
        self.share_heads(&call, heads, kv_heads)?;
        let scores = scores?.or_scale(1.0 / (self.graph.dims[head.0].size as f64).sqrt());
        let [q, k, v] = [q, k, v].map(|operand| self.store(&operand, &call.span));
        let sinks = self.optional(&call, "sinks", |this, sinks| this.sinks(sinks, heads))?;
        self.add_attention(&call, [heads, value], Node::Attention { scores, q, k, v, sinks })
    }

    /// A parameter is repeated for each token, and then moves between ranks as the queries do.
    fn sinks(&mut self, sinks: &Value<'a>, heads: DimId) -> Option<ValueId> {
        let Some(tensor) = self.tensor(sinks).filter(|tensor| tensor.dims == [heads]) else {
            return self.must_be(sinks, &format!("a tensor of {}", self.graph.describe(&[heads])));
        };
        if tensor.is_per_token {
            return Some(self.store(&tensor, &sinks.span));
        }
        let Node::Formula { formula, mut inputs, space } = self.graph.formula(&tensor) else { return None };
        let (name, span) = (path(&self.module(), "sinks"), self.shown(&sinks.span));
        inputs.push(self.graph.push(name.clone(), Vec::new(), Node::Position, span.clone()));
        let formula = Formula::of(inputs.len(), |builder, own| builder.call(&formula, own));
        Some(self.graph.push(name, space.clone(), Node::Formula { formula, inputs, space }, span))
    }

    pub(super) fn attend_latent(&mut self, call: Closure<'a>, q: Option<Tensor>) -> Option<Value<'a>> {
        let [keys_values, shared] = ["keys_values", "shared"].map(|key| self.operand(&call, key));
        let (value, interleaved) =
            (self.need(&call, "value_dim", "128"), self.switch(&call, "interleaved", true));
        let (value, scores) = (self.dim(&value), self.scores(&call));
        let (q, keys_values, shared, value) = (q?, keys_values?, shared?, value?);
        let ([heads, head], [kv_heads, joined]) =
            (self.heads(&call, "q", &q)?, self.heads(&call, "keys_values", &keys_values)?);
        if heads != kv_heads {
            return self.mismatch(
                &call,
                "`q` and `keys_values` must have the same heads",
                [&q, &keys_values],
            );
        }
        let is_whole = |dim: DimId| self.graph.dims[dim.0].split == Split::Whole;
        let Some(&[turned]) =
            Some(&shared.dims[..]).filter(|dims| dims.iter().chain([&value]).all(|&dim| is_whole(dim)))
        else {
            return self.refuse(
                &call.span,
                "`shared` and `value_dim` must each have one dimension that is not split",
                "",
            );
        };
        self.head_dim(value).and(self.head_dim(turned))?;
        [head, joined, turned, value].iter().for_each(|dim| self.graph.dims[dim.0].in_vectors = true);
        let [head_dim, joined, rope_dim, value_dim] =
            [head, joined, turned, value].map(|dim| self.graph.dims[dim.0].size);
        if rope_dim % 2 == 1 {
            let (span, name) = (self.graph.origins[turned.0].span.clone(), &self.graph.dims[turned.0].name);
            return self.refuse(&span, format!("`{name}` must be even, since RoPE rotates pairs"), "");
        }
        if rope_dim >= head_dim || joined != head_dim - rope_dim + value_dim {
            let message = format!(
                "a head of `keys_values` has {joined} elements, and not {head_dim} - {rope_dim} + {value_dim}"
            );
            return self.refuse(
                &call.span,
                message,
                "it holds the part of the key that is not rotated, and then the value",
            );
        }
        let rope = match self.trunk.positions.clone()? {
            Positions::Rope(rope) if rope.rotary_dims(rope_dim) == rope_dim => rope,
            Positions::Rope(_) | Positions::Learned { .. } | Positions::None => {
                let help = "set `positions = rope(...)`, without `fraction` or `dims`";
                return self.refuse(
                    &call.span,
                    "latent attention rotates all of its `rope_dim` elements",
                    help,
                );
            }
        };
        self.fits_factors(&call, &rope, rope_dim).and(self.share_heads(&call, heads, heads))?;
        let (scores, interleaved) =
            (scores?.or_scale(rope.latent_score_gain() / (head_dim as f64).sqrt()), interleaved?);
        let [q, keys_values, shared] =
            [q, keys_values, shared].map(|operand| self.store(&operand, &call.span));
        self.add_attention(
            &call,
            [heads, value],
            Node::LatentAttention { scores, rope, interleaved, q, keys_values, shared },
        )
    }
}

impl Scores {
    fn or_scale(self, usual: f64) -> Self {
        Scores { scale: if self.scale == 0.0 { usual } else { self.scale }, ..self }
    }
}
