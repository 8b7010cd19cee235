//! The primitives besides attention that mix tokens: the causal convolution, the gated delta rule, and its scan.

use shardwright_formula::Formula;

use super::Elaborator;
use super::graph::Tensor;
use super::value::{Closure, Value};
use crate::base::limits;
use crate::model::layer::Node;

impl<'a> Elaborator<'a> {
    pub(super) fn convolve(&mut self, call: Closure<'a>, x: Option<Tensor>) -> Option<Value<'a>> {
        let taps = self.need(&call, "taps", "4");
        let taps = self.whole(&taps, 1, limits::TAPS);
        let activation = self.optional(&call, "activation", |this, activation| {
            let formula = this.function(activation, 1)?.formula;
            // Padded channels are zeros, and must stay so.
            let at_zero = formula.with_slopes(1).evaluate(&[0.0]);
            if at_zero[0] == 0.0 && at_zero[1].is_finite() {
                Some(formula)
            } else {
                this.must_be(activation, "0 at 0, with a finite slope; apply any other to the result")
            }
        });
        let (x, taps, activation) = (x?, taps?, activation?.unwrap_or_else(Formula::identity));
        if !self.graph.is_block {
            return self.refuse(&call.span, "only a block can have a convolution", "");
        }
        if x.dims.is_empty() {
            return self.refuse(
                &call.span,
                "`convolve` needs a dimension, and this has one number a token",
                "",
            );
        }
        let bias = self.switch(&call, "bias", false)?;
        let node = Node::Convolve { taps, bias, activation, x: self.store(&x, &call.span) };
        self.add_owner(x.dims, node, &call.span)
    }

    pub(super) fn delta_rule(&mut self, call: Closure<'a>, q: Option<Tensor>) -> Option<Value<'a>> {
        let [k, v, decay, beta] = ["k", "v", "decay", "beta"].map(|key| self.operand(&call, key));
        let (q, k, v, decay, beta) = (q?, k?, v?, decay?, beta?);
        let ([key_heads, key], [heads, value]) = (self.heads(&call, "k", &k)?, self.heads(&call, "v", &v)?);
        if q.dims != k.dims {
            return self.mismatch(&call, "`q` and `k` must have one shape", [&q, &k]);
        }
        if let Some((name, gate)) =
            [("decay", &decay), ("beta", &beta)].into_iter().find(|(_, gate)| gate.dims != [heads])
        {
            return self.mismatch(
                &call,
                &format!("`{name}` must have a number for each head of `v`"),
                [gate, &v],
            );
        }
        let own = &self.graph.dims[key.0];
        if own.size > limits::DELTA_KEY_DIM {
            let message =
                format!("`{}` must be from 1 to {}, not {}", own.name, limits::DELTA_KEY_DIM, own.size);
            return self.refuse(&self.graph.origins[key.0].span.clone(), message, "");
        }
        self.share_heads(&call, heads, key_heads)?;
        [key, value].iter().for_each(|dim| self.graph.dims[dim.0].in_vectors = true);
        let dims = v.dims.clone();
        let operands = [q, k, v, decay, beta].map(|operand| self.store(&operand, &call.span));
        self.add(
            self.module(),
            dims,
            Node::Delta { corrects: call.name == "delta_rule", operands },
            &call.span,
        )
    }
}
