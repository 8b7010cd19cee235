//! From the graph in hand to a `Layer`: only what its output needs, and no parameter that could never train.

use super::Elaborator;
use super::value::Value;
use crate::model::layer::{DimId, Layer, Node, ValueId};

impl<'a> Elaborator<'a> {
    pub(super) fn finish(&mut self, out: &Value<'a>) -> Option<Layer> {
        let tensor = self.per_token(&Value { key: Some("out"), ..out.clone() })?;
        if tensor.dims != [DimId::HIDDEN] {
            let message =
                format!("this layer gives {}, and must give [hidden]", self.graph.describe(&tensor.dims));
            return self.refuse(&self.graph.site.clone(), message, "end it with `linear(..., [hidden])`");
        }
        let mut last = self.store(&tensor, &out.span);
        let shared = |at: usize| {
            if let Node::Share { x, .. } = self.graph.values[at].node { Some((at, x)) } else { None }
        };
        let shares: Vec<_> = (0..self.graph.values.len()).filter_map(shared).collect();
        if last == ValueId(0) || shares.iter().any(|&(_, x)| x > last) {
            let copy = self.graph.formula(&tensor);
            last = self.graph.push("out".into(), tensor.dims, copy, self.graph.site.clone());
        }
        // Whether the output reads each value, and whether its gradient reaches it.
        let mut uses = vec![(false, false); self.graph.values.len()];
        (uses[0].0, uses[last.0]) = (true, (true, true));
        shares.into_iter().for_each(|(at, _)| uses[at] = (true, true));
        for (at, value) in self.graph.values.iter().enumerate().rev() {
            let (is_read, trains) = uses[at];
            for (place, operand) in value.node.operands().into_iter().enumerate() {
                let passes =
                    !matches!(&value.node, Node::Formula { formula, .. } if !formula.passes_gradient(place));
                uses[operand.0] = (uses[operand.0].0 || is_read, uses[operand.0].1 || (trains && passes));
            }
        }
        // The last is the cause, if several lead to one another.
        let idle = (0..uses.len()).rfind(|&at| self.graph.values[at].node.owns_parameters() && !uses[at].1);
        if let Some(at) = idle {
            let (name, span) = (self.graph.values[at].name.clone(), self.graph.spans[at].clone());
            return match uses[at].0 {
                false => self.refuse(
                    &span,
                    format!("`{name}` has parameters, and is never used"),
                    "use it on the way to `out`, or remove it",
                ),
                true => self.refuse(
                    &span,
                    format!(
                        "no gradient reaches `{name}`, since it passes only through `detach` or a comparison"
                    ),
                    "take it out of that; `freeze` keeps a parameter as it starts",
                ),
            };
        }
        Some(self.renumbered(|at| uses[at].0))
    }

    fn renumbered(&self, keeps: impl Fn(usize) -> bool) -> Layer {
        let (mut values, mut places, mut dims) = (Vec::new(), Vec::new(), vec![DimId::HIDDEN]);
        let mut renumber = |dim: &mut DimId| {
            dims.extend(Some(*dim).filter(|dim| !dims.contains(dim)));
            *dim = DimId(dims.iter().position(|known| known == dim).expect("it was just added"));
        };
        for (at, value) in self.graph.values.iter().enumerate() {
            places.push(ValueId(values.len()));
            if keeps(at) {
                let mut value = value.clone();
                value.node.operands_mut().into_iter().for_each(|operand| *operand = places[operand.0]);
                if let Node::Formula { space, .. } = &mut value.node {
                    space.iter_mut().for_each(&mut renumber);
                }
                value.dims.iter_mut().for_each(&mut renumber);
                values.push(value);
            }
        }
        Layer { dims: dims.iter().map(|dim| self.graph.dims[dim.0].clone()).collect(), values }
    }
}
