//! What a layer has besides the residual stream: values that earlier layers pass on, and a table of its own for the tokens.

use super::Elaborator;
use super::graph::Tensor;
use super::value::{Closure, Kind, Value};
use crate::model::layer::{DimId, Node, Split};

impl<'a> Elaborator<'a> {
    /// Gives `x` back.
    pub(super) fn share(&mut self, call: Closure<'a>, x: Tensor) -> Option<Value<'a>> {
        let name = self.shared_name(&call, |node| matches!(node, Node::Share { .. }))?;
        self.in_vectors(&call, &x.dims)?;
        let id = self.store(&x, &call.span);
        self.add(self.module(), x.dims, Node::Share { name, x: id }, &call.span)?;
        Some(Kind::Tensor(self.graph.read(id)).at(&call.span))
    }

    pub(super) fn shared(&mut self, call: Closure<'a>) -> Option<Value<'a>> {
        let name = self.shared_name(&call, |node| matches!(node, Node::Shared { .. }));
        let dims = self.block_shape(&call)?;
        self.add(self.module(), dims, Node::Shared { name: name? }, &call.span)
    }

    pub(super) fn lookup(&mut self, call: Closure<'a>) -> Option<Value<'a>> {
        let dims = self.block_shape(&call)?;
        if self.graph.dims[dims[0].0].split != Split::Whole {
            let help = "tensor parallelism divides the table's rows; declare it without `split`";
            return self.refuse(&call.span, "`lookup` gives dimensions that are not split", help);
        }
        self.add_owner(dims, Node::Lookup, &call.span)
    }

    /// A word that no other such call of the layer has.
    fn shared_name(&mut self, call: &Closure<'a>, is_alike: fn(&Node) -> bool) -> Option<String> {
        let given = self.need(call, "name", "keys");
        let Some(name) = given.word.filter(|_| matches!(given.kind, Kind::Word) && !given.is_none()) else {
            return self.must_be(&given, "a word that names nothing else here, such as `keys`");
        };
        let mut nodes = self.graph.values.iter().map(|value| &value.node);
        if nodes.any(|node| is_alike(node) && node.shared_name() == Some(name)) {
            let message = format!("this layer has called `{}` for `{name}` already", call.name);
            return self.refuse(&call.span, message, "call it once, in a `let`");
        }
        Some(name.into())
    }

    fn block_shape(&mut self, call: &Closure<'a>) -> Option<Vec<DimId>> {
        if !self.graph.is_block {
            return self.refuse(&call.span, format!("only a block can call `{}`", call.name), "");
        }
        let shape = self.need(call, "shape", "[hidden]");
        let dims = self.shape(&shape)?;
        self.in_vectors(call, &dims).map(|()| dims)
    }

    fn in_vectors(&mut self, call: &Closure<'a>, dims: &[DimId]) -> Option<()> {
        let Some(last) = dims.last() else {
            return self.refuse(&call.span, format!("`{}` needs a dimension", call.name), "");
        };
        self.graph.dims[last.0].in_vectors = true;
        Some(())
    }
}
