//! The primitives: what a layer can do beyond arithmetic on each element.

use shardwright_formula::Binary;

use super::Elaborator;
use super::graph::Tensor;
use super::value::{Closure, Kind, Value};
use crate::base::limits;
use crate::model::layer::{DimId, Node, Split, path};
use crate::syntax::Number;
use crate::{NormKind, Positions, Rope, RopeScaling};

/// Each with the names of its arguments.
pub(super) const PRIMITIVES: [(&str, &[&str]); 19] = [
    ("linear", &["x", "to", "bias", "init", "adapts"]),
    ("norm", &["x"]),
    ("rms", &["x", "over", "eps", "offset", "by_key_head"]),
    ("layer_norm", &["x", "over", "eps"]),
    ("sum", &["x", "over"]),
    ("mean", &["x", "over"]),
    ("take", &["x", "width", "first"]),
    ("dropout", &["x", "rate"]),
    ("rotate", &["x", "theta", "scaled", "interleaved"]),
    ("attend", &["q", "k", "v", "window", "scale", "cap", "sinks", "chunk"]),
    ("attend_latent", &["q", "keys_values", "shared", "value_dim", "interleaved", "window", "scale"]),
    ("convolve", &["x", "taps", "activation", "bias"]),
    ("delta_rule", &["q", "k", "v", "decay", "beta"]),
    ("scan", &["q", "k", "v", "decay", "beta"]),
    ("position", &["x"]),
    ("share", &["x", "name"]),
    ("shared", &["x", "name", "shape"]),
    ("lookup", &["x", "shape"]),
    ("mixture", super::mixture::KEYS),
];

impl<'a> Elaborator<'a> {
    pub(super) fn primitive(&mut self, call: Closure<'a>) -> Option<Value<'a>> {
        if !self.graph.is_layer() {
            let message = format!("`{}` works only inside a layer", call.name);
            return self.refuse(
                &call.span,
                message,
                "an activation, a router's scoring and a loss see one number at a time",
            );
        }
        let keys = PRIMITIVES.iter().find(|(name, _)| *name == call.name)?.1;
        let first = self.need(&call, keys[0], "x");
        if let Some(own) = self.trunk.own_norm.clone().filter(|_| call.name == "norm") {
            return Some(self.invoke(&own, vec![(None, first)], ""));
        }
        let x = self.per_token(&first);
        match call.name {
            "linear" => self.linear(call, x),
            "norm" => self.norm(call, x, self.trunk.norm?.kind),
            "rms" => self.norm(call, x, NormKind::Rms),
            "layer_norm" => self.norm(call, x, NormKind::Layer),
            "sum" | "mean" => self.sum(call, x?),
            "take" => self.take(call, x),
            "dropout" => self.dropout(call, x),
            "rotate" => self.rotate(call, x?),
            "attend" => self.attend(call, x),
            "attend_latent" => self.attend_latent(call, x),
            "convolve" => self.convolve(call, x),
            "delta_rule" | "scan" => self.delta_rule(call, x),
            "position" => x.and(self.add(self.module(), Vec::new(), Node::Position, &call.span)),
            "share" => self.share(call, x?),
            "shared" => x.and(self.shared(call)),
            "lookup" => x.and(self.lookup(call)),
            _ => self.mixture(call, x),
        }
    }

    /// `None` if the argument is wrong, and `Some(None)` if there is none.
    pub(super) fn optional<T>(
        &mut self,
        call: &Closure<'a>,
        key: &str,
        read: impl FnOnce(&mut Self, &Value<'a>) -> Option<T>,
    ) -> Option<Option<T>> {
        call.get(key).map_or(Some(None), |value| read(self, &value).map(Some))
    }

    pub(super) fn switch(&mut self, call: &Closure<'a>, key: &str, default: bool) -> Option<bool> {
        let given = call.arguments.iter().find(|(name, ..)| *name == key);
        given.map_or(Some(default), |(_, _, value)| self.flag(value))
    }

    fn linear(&mut self, call: Closure<'a>, x: Option<Tensor>) -> Option<Value<'a>> {
        let to = self.need(&call, "to", "[hidden]");
        let (dims, bias, init) =
            (self.shape(&to), self.switch(&call, "bias", false), self.optional(&call, "init", Self::init));
        let (x, dims) = (x?, dims?);
        let split =
            |dims: &[DimId]| dims.first().copied().filter(|dim| self.graph.dims[dim.0].split != Split::Whole);
        if let Some((from, to)) = split(&x.dims).zip(split(&dims)) {
            let [from, to] = [from, to].map(|dim| self.graph.dim_name(dim));
            let message = format!("a `linear` from `{from}` to `{to}` cannot have both of them split");
            return self.refuse(
                &call.span,
                message,
                &format!("declare `{to}` without `split`, or pass through a dimension that is whole"),
            );
        }
        let adapts = self.switch(&call, "adapts", true)?;
        let node = Node::Linear { x: self.store(&x, &call.span), bias: bias?, init: init?, adapts };
        self.add_owner(dims, node, &call.span)
    }

    /// How many of its last dimensions `over` names.
    fn over(&mut self, call: &Closure<'a>, x: &Tensor) -> Option<usize> {
        let shape = self.graph.describe(&x.dims);
        let Some(over) = call.get("over") else {
            let refusal = || {
                self.refuse(
                    &call.span,
                    format!("`{}` needs a dimension, and this has one number a token", call.name),
                    "",
                )
            };
            return (!x.dims.is_empty()).then_some(1).or_else(refusal);
        };
        let dims = self.shape(&over)?;
        if dims.is_empty() || !x.dims.ends_with(&dims) {
            return self.must_be(&over, &format!("the last dimensions of {shape}"));
        }
        Some(dims.len())
    }

    fn norm(&mut self, call: Closure<'a>, x: Option<Tensor>, kind: NormKind) -> Option<Value<'a>> {
        let (eps, x) = (self.optional(&call, "eps", Self::positive), x?);
        let (over, eps) = (self.over(&call, &x)?, eps?.unwrap_or(self.trunk.norm?.eps));
        let (offset, by_key_head) =
            (self.switch(&call, "offset", false)?, self.switch(&call, "by_key_head", false)?);
        let is_shared =
            |dim: &DimId| matches!(self.graph.dims[dim.0].split, Split::KeyHeads | Split::QueryHeads { .. });
        if by_key_head && !(over == 2 && x.dims.first().is_some_and(is_shared)) {
            let help = "norm the result of `attend`, `delta_rule` or `scan`, over both its dimensions";
            return self.refuse(&call.span, "`by_key_head` needs heads that share key heads", help);
        }
        let node = Node::Norm { kind, offset, eps, over, by_key_head, x: self.store(&x, &call.span) };
        self.add_owner(x.dims, node, &call.span)
    }

    fn sum(&mut self, call: Closure<'a>, x: Tensor) -> Option<Value<'a>> {
        let (kept, summed) = x.dims.split_at(x.dims.len() - self.over(&call, &x)?);
        let sum =
            self.add(path(&self.module(), call.name), kept.into(), self.graph.formula(&x), &call.span)?;
        let count = summed.iter().map(|dim| self.graph.dims[dim.0].size as i64).product();
        let count = Kind::Number(Number::Whole(if call.name == "mean" { count } else { 1 })).at(&call.span);
        self.binary(Binary::Divide, &sum, &count, &call.span)
    }

    fn take(&mut self, call: Closure<'a>, x: Option<Tensor>) -> Option<Value<'a>> {
        let width = self.need(&call, "width", "64");
        let (dim, first) = (
            self.dim(&width),
            self.optional(&call, "first", |this, first| this.whole(first, 0, limits::SIZE)),
        );
        let (x, dim, first) = (x?, dim?, first?.unwrap_or(0));
        let is_whole = |dim: DimId| self.graph.dims[dim.0].split == Split::Whole;
        if !matches!(x.dims[..], [all] if is_whole(all) && is_whole(dim)) {
            let message = format!(
                "`take` cuts one dimension that is not split, and this is {}",
                self.graph.describe(&x.dims)
            );
            return self.refuse(
                &call.span,
                message,
                "give each part a `linear` of its own; they are joined into one GEMM",
            );
        }
        let [all, size] = [x.dims[0], dim].map(|dim| self.graph.dims[dim.0].size);
        if first + size > all {
            return self.refuse(
                &call.span,
                format!("elements {first} to {} lie outside {all}", first + size),
                "",
            );
        }
        [x.dims[0], dim].iter().for_each(|dim| self.graph.dims[dim.0].in_vectors = true);
        let node = Node::Take { first, x: self.store(&x, &call.span) };
        self.add(self.module(), vec![dim], node, &call.span)
    }

    fn dropout(&mut self, call: Closure<'a>, x: Option<Tensor>) -> Option<Value<'a>> {
        let rate = self.optional(&call, "rate", |this, rate| {
            this.real(rate, "0 or more and below 1", |rate| (0.0..1.0).contains(&rate))
        });
        let (x, rate) = (x?, rate?);
        let id = self.store(&x, &call.span);
        let name = path(&self.graph.values[id.0].name, "dropout");
        self.add(name, x.dims, Node::Dropout { rate, x: id }, &call.span)
    }

    pub(super) fn fits_factors(&mut self, call: &Closure<'a>, rope: &Rope, dims: u64) -> Option<()> {
        let mut counts =
            rope.long().into_iter().flat_map(|own| [own.short_factors.len(), own.long_factors.len()]);
        match counts.find(|&count| count as u64 != dims / 2) {
            Some(count) => self.refuse(
                &call.span,
                format!("`longrope` has {count} factors for {} rotated pairs", dims / 2),
                "",
            ),
            None => Some(()),
        }
    }

    /// Without RoPE in the model, and no `theta` of its own, it changes nothing.
    fn rotate(&mut self, call: Closure<'a>, x: Tensor) -> Option<Value<'a>> {
        let theta =
            self.optional(&call, "theta", |this, theta| this.real(theta, "above 1", |theta| theta > 1.0))?;
        let (is_scaled, interleaved) =
            (self.switch(&call, "scaled", true)?, self.switch(&call, "interleaved", false)?);
        let rope = match (self.trunk.positions.clone()?, theta) {
            (Positions::Rope(rope), theta) => {
                let scaling = if is_scaled { rope.scaling } else { RopeScaling::None };
                Rope { theta: theta.unwrap_or(rope.theta), scaling, ..rope }
            }
            (_, Some(theta)) => Rope { theta, ..Rope::default() },
            (_, None) => return Some(Kind::Tensor(x).at(&call.span)),
        };
        let [_, head] = self.heads(&call, "x", &x)?;
        let head_dim = self.graph.dims[head.0].size;
        let dims = rope.rotary_dims(head_dim);
        if dims == 0 || dims % 2 == 1 || head_dim % 2 == 1 || dims > head_dim {
            let help =
                "it rotates pairs: change `head_dim`, or give `rope` an even `dims` that fits in the head";
            let span = self.graph.origins[head.0].span.clone();
            return self.refuse(
                &span,
                format!("RoPE cannot rotate {dims} dimensions of a head of {head_dim}"),
                help,
            );
        }
        self.fits_factors(&call, &rope, dims)?;
        let node = Node::Rotate { rope, interleaved, x: self.store(&x, &call.span) };
        self.add(self.module(), x.dims, node, &call.span)
    }
}
