//! The verifier that runs after each pass over a graph. What it finds is a fault of the compiler, never of the spec.

use petgraph::algo::is_cyclic_directed;
use shardwright_plan::BaseRole;

use super::{Graph, Home, ValueId, signature};

impl Graph {
    pub fn check(&self) -> Result<(), String> {
        if is_cyclic_directed(&self.nodes) {
            return Err("the graph has a cycle".into());
        }
        for id in self.ops() {
            signature::infer(self, &self.op(id)).map_err(|why| format!("{}: {why}", self.step(id).label))?;
        }
        let typed = self.values().any(|value| self.value(value).dtype.is_some());
        self.values().try_for_each(|id| {
            self.check_value(id, typed).map_err(|why| format!("`{}` {why}", self.value(id).name))
        })
    }

    fn check_value(&self, id: ValueId, typed: bool) -> Result<(), &'static str> {
        let ensure = |holds: bool, why| if holds { Ok(()) } else { Err(why) };
        let value = self.value(id);
        let shape = value.shape.as_ref().ok_or("has no shape")?;
        ensure(value.dtype.is_some() == typed, "has no type")?;

        let (parts, origins) = (self.parts(id), self.origins(id).len());
        let joined = !parts.is_empty() && self.writers(id).is_empty();
        if !parts.is_empty() {
            let mut cols = 0u64;
            for part in parts.iter().map(|&part| self.value(part)) {
                let part_shape = part.shape.as_ref().ok_or("has a part with no shape")?;
                ensure(part_shape.rows == shape.rows && part.dtype == value.dtype, "differs from a part")?;
                cols = cols.saturating_add(part_shape.col_count());
            }
            ensure(cols == shape.col_count(), "is not as wide as its parts")?;
            ensure(!parts.iter().any(|&part| self.must_be_dense(part)), "has a part that must be dense")?;
        }

        let elements = |slots: &[usize]| {
            slots.iter().fold(0u64, |sum, &slot| sum.saturating_add(self.slots[slot].elements()))
        };
        match &value.home {
            Home::Temporary if joined => {
                ensure(parts.iter().all(|&part| self.writers(part).len() == 1), "has a part with no writer")
            }
            Home::Temporary | Home::Boundary(BaseRole::Output | BaseRole::InputGradient, _) => {
                ensure(origins == 1, "is not written exactly once")
            }
            Home::Statistics(_) | Home::Amax { given: false, .. } => {
                ensure(self.readers(id).is_empty(), "is read on the device")
            }
            Home::Boundary(..)
            | Home::RopeTable(_)
            | Home::StepLoad(_)
            | Home::Replay(_)
            | Home::DropoutKey
            | Home::Amax { given: true, .. } => ensure(origins == 0, "is written, but is an input"),
            Home::Column(column, _) => {
                ensure(origins == 0 || column.is_result(), "is written, but is an input")
            }
            Home::Weight(slots) => {
                ensure(origins == 0, "is written, but is a weight")?;
                ensure(elements(slots) == shape.elements(), "is not the size of its parameters")
            }
            Home::Gradient(slots) => {
                ensure(slots.iter().all(|&slot| self.slots[slot].trainable), "is of a frozen parameter")?;
                ensure(self.readers(id).is_empty(), "is read before the update")?;
                ensure(elements(slots) == shape.elements(), "is not the size of its parameters")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use shardwright_plan::Op;

    use super::*;
    use crate::ir::{Axis, Purpose, Shape};

    fn input(graph: &mut Graph, name: &str, axis: Axis) -> ValueId {
        graph.source(
            name,
            Home::Boundary(BaseRole::Input, 0),
            Shape::new(&[Axis::Tokens.of(4)], &[axis.of(8)]),
        )
    }

    fn check(build: impl Fn(&mut Graph, ValueId, ValueId) -> Vec<Op<ValueId>>, expected: &str) {
        let mut graph = Graph::new(Vec::new());
        let (x, out) = (input(&mut graph, "x", Axis::Hidden), graph.fresh("out"));
        for op in build(&mut graph, x, out) {
            graph.add("op", Purpose::Forward, op);
        }
        assert_eq!(graph.check().unwrap_err(), expected);
    }

    #[test]
    fn dimensions_of_equal_size_are_not_the_same() {
        check(
            |graph, a, out| vec![Op::Add { a, b: input(graph, "b", Axis::Width), out }],
            "op: `b` is [Tokens=4, Width=8], which does not fit `a:T,N b:T?,N out:T,N`",
        );
    }

    #[test]
    fn a_temporary_is_written_once_and_before_it_is_read() {
        check(|_, x, out| vec![Op::Copy { x, out }; 2], "`out` is not written exactly once");
        check(|_, a, out| vec![Op::Add { a, b: out, out }], "the graph has a cycle");
    }
}
