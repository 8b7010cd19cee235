//! A graph in Graphviz's language: ops are boxes, and each edge is a value.

use std::collections::BTreeMap;

use shardwright_plan::{Access, Op};

use super::{Graph, Home, OpId, Purpose, ValueId};

/// As a string of that language, in which nothing has a meaning but a new line.
fn quoted(text: &str) -> String {
    format!(
        "\"{}\"",
        text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;").replace('\n', "\\n")
    )
}

impl Graph {
    /// One cluster, without the ops that only scoring runs.
    pub fn graphviz(&self, name: &str) -> String {
        let ops: Vec<_> =
            self.ops().into_iter().filter(|&id| self.step(id).purpose != Purpose::Score).collect();
        let mut writers = BTreeMap::<ValueId, Vec<OpId>>::new();
        for &id in &ops {
            for (_, _, &value) in
                self.op(id).operands().into_iter().filter(|operand| operand.1 == Access::Write)
            {
                let wholes = self.values().filter(|&whole| self.parts(whole).contains(&value));
                for written in wholes.chain(self.parts(value)).chain([value]) {
                    writers.entry(written).or_default().push(id);
                }
            }
        }
        let node = |id: OpId| quoted(&format!("{name} op {}", id.0.index()));
        let mut lines =
            vec![format!("  subgraph {} {{\n    label={}", quoted(&format!("cluster {name}")), quoted(name))];
        for id in ops {
            let (step, op) = (self.step(id), self.op(id));
            let colour = match step.purpose {
                _ if matches!(op, Op::Collective(_)) => "#f6d6b3",
                Purpose::Forward | Purpose::Score | Purpose::Prepare => "#cfe2f6",
                Purpose::Backward => "#cdebdc",
                Purpose::Recompute => "#e3e3e3",
            };
            let label = quoted(&format!("{}\n{}", step.label, op.name()));
            lines.push(format!("    {} [label={label}, fillcolor=\"{colour}\"]", node(id)));
            for (_, access, &value) in op.operands() {
                let own = self.value(value);
                let dtype = own.dtype.map(|dtype| dtype.to_string()).unwrap_or_default();
                let shape = own.shape.as_ref().map(ToString::to_string).unwrap_or_default();
                let label = quoted(&format!("{}\n{dtype}{shape}", own.name));
                let outside = quoted(&format!("{name} value {}", value.0.index()));
                match (access, writers.get(&value)) {
                    (Access::Read, Some(from)) => lines.extend(
                        from.iter()
                            .map(|&from| format!("    {} -> {} [label={label}]", node(from), node(id))),
                    ),
                    _ if matches!(own.home, Home::Temporary | Home::Column(..) | Home::RopeTable(_)) => {}
                    _ => {
                        let (from, to) = if access == Access::Read {
                            (outside.clone(), node(id))
                        } else {
                            (node(id), outside.clone())
                        };
                        lines.push(format!(
                            "    {outside} [label={label}, shape=plain, style=\"\"]\n    {from} -> {to}"
                        ));
                    }
                }
            }
        }
        lines.join("\n") + "\n  }\n"
    }
}
