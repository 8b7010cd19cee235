//! A graph as text: one op a line, over the names of its values.

use std::fmt;

use shardwright_plan::Access;

use super::{Graph, OpId, ValueId};

impl Graph {
    /// Such as `h = matmul(attention, attention.o.weight', x)`. A prime marks a transposed operand.
    pub fn line(&self, id: OpId, result: impl Fn(ValueId) -> String) -> String {
        let op = self.op(id);
        let (mut reads, mut writes, mut updates) = (Vec::new(), Vec::new(), Vec::new());
        for (field, access, &value) in op.operands() {
            let prime = if op.transposes(field) { "'" } else { "" };
            match access {
                Access::Read => reads.push(format!("{}{prime}", self.value(value).name)),
                Access::Write => writes.push(result(value)),
                Access::Update => updates.push(result(value)),
                Access::Scratch => {}
            }
        }
        let targets = [(writes, "="), (updates, "+=")].into_iter().filter(|(names, _)| !names.is_empty());
        let targets: String = targets.map(|(names, sign)| format!("{} {sign} ", names.join(", "))).collect();
        format!("{targets}{}({})", op.name(), reads.join(", "))
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |id| {
            let value = self.value(id);
            let dtype = value.dtype.map(|dtype| dtype.to_string()).unwrap_or_default();
            let shape = value.shape.as_ref().map(ToString::to_string).unwrap_or_default();
            format!("{}: {dtype}{shape}", value.name)
        };
        for id in self.ops() {
            writeln!(f, "{:<9} {}", format!("{:?}", self.step(id).purpose), self.line(id, describe))?;
        }
        for whole in self.values().filter(|&value| !self.parts(value).is_empty()) {
            let parts: Vec<_> =
                self.parts(whole).iter().map(|&part| self.value(part).name.as_str()).collect();
            writeln!(f, "where {} = [{}]", self.value(whole).name, parts.join(" | "))?;
        }
        Ok(())
    }
}
