//! A plan as text, for people and for tests. Nothing reads it back, and a body need not be valid to print.

use std::fmt::{self, Display, Formatter};

use crate::{
    Access, BaseId, BaseRole, Body, Category, Constant, Listing, Op, Phase, Program, Routine, Stage, Stream,
    Tensor,
};

/// Prints each variant as the plan file spells it.
macro_rules! display_in_snake_case {
    ($($name:ty),*) => {$(
        impl Display for $name {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                let name = serde_json::to_value(self).map_err(|_| fmt::Error)?;
                f.pad(name.as_str().ok_or(fmt::Error)?)
            }
        }
    )*};
}

display_in_snake_case!(BaseRole, Category, Phase, Program, crate::Column);

impl<T> Op<T> {
    /// Whether the op reads this operand of a `Matmul` transposed.
    pub fn transposes(&self, field: &str) -> bool {
        matches!(self, Op::Matmul(op) if (field == "a" && op.transpose_a) || (field == "b" && op.transpose_b))
    }
}

impl Routine {
    /// A base's role, with its index if another base has that role too.
    pub fn base_name(&self, id: BaseId) -> String {
        match self.bases.get(usize::from(id.0)) {
            Some(base) if self.bases.iter().filter(|other| other.role == base.role).count() == 1 => {
                base.role.to_string()
            }
            Some(base) => format!("{}{}", base.role, id.0),
            None => format!("?{}", id.0),
        }
    }

    /// Such as `saved+4096:bf16[64x32/96]`, where 96 is the stride.
    fn operand(&self, tensor: &Tensor) -> String {
        let Tensor { base, offset, dtype, rows, cols, stride } = *tensor;
        let offset = if offset > 0 { format!("+{offset}") } else { String::new() };
        let stride = if tensor.is_dense() { String::new() } else { format!("/{stride}") };
        format!("{}{offset}:{dtype}[{rows}x{cols}{stride}]", self.base_name(base))
    }
}

/// An op's inputs come before its arrow. A prime marks a transposed operand, and `+=` one that is updated.
impl Display for Routine {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let bases =
            (0..).zip(&self.bases).map(|(id, base)| format!("{} {}", self.base_name(BaseId(id)), base.bytes));
        writeln!(f, "routine {} [{}] ({})", self.name, self.phase, bases.collect::<Vec<_>>().join(", "))?;
        let overlaps: Vec<_> = crate::overlaps(&self.ops).collect();
        for (index, (op, label)) in self.ops.iter().zip(&self.labels).enumerate() {
            let (mut inputs, mut outputs) = (String::new(), String::new());
            for (field, access, tensor) in op.operands() {
                let side = if access == Access::Read { &mut inputs } else { &mut outputs };
                let prime = if op.transposes(field) { "'" } else { "" };
                let sign = if access == Access::Update { "+=" } else { "=" };
                *side += &format!(" {field}{prime}{sign}{}", self.operand(tensor));
            }
            let group = match op {
                Op::Collective(op) if op.chunks > 1 => format!(" over {} in {} chunks", op.group, op.chunks),
                Op::Collective(op) => format!(" over {}", op.group),
                _ => String::new(),
            };
            let beside = overlaps.iter().find(|ops| ops.start == index);
            let beside =
                beside.map(|ops| format!(" (beside the next {})", ops.len() - 1)).unwrap_or_default();
            // One from a file need not be sound.
            let formula =
                op.formula().filter(|formula| formula.is_valid(formula.inputs, formula.outputs.len()));
            let formula = formula.map(|formula| format!(" {{{formula}}}")).unwrap_or_default();
            writeln!(f, "  {label}: {}{group}{inputs} ->{outputs}{formula}{beside}", op.name())?;
        }
        Ok(())
    }
}

impl Display for Body {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (mesh, batch) = (&self.mesh, &self.batch);
        writeln!(f, "mesh tp {} cp {} dp {} pp {}, {:?}", mesh.tp, mesh.cp, mesh.dp, mesh.pp, self.schedule)?;
        writeln!(
            f,
            "batch {} x {} tokens, {} rows a step",
            batch.micro_batch, batch.seq, batch.global_batch
        )?;
        writeln!(f, "state")?;
        for parameter in &self.state.parameters {
            write!(f, "  {} {:?}", parameter.name, parameter.shape())?;
            for home in &parameter.homes {
                write!(f, " stage {} bucket {}+{}", home.stage, home.bucket, home.first)?;
            }
            writeln!(f)?;
        }
        self.routines.iter().try_for_each(|routine| routine.fmt(f))?;
        self.stages.iter().enumerate().try_for_each(|(index, stage)| self.print_stage(f, index, stage))
    }
}

impl Body {
    fn print_stage(&self, f: &mut Formatter<'_>, index: usize, stage: &Stage) -> fmt::Result {
        writeln!(f, "stage {index}, {} bytes, {} slots", stage.arena_bytes, stage.slots)?;
        for bucket in &stage.buckets {
            write!(
                f,
                "  bucket of {} in {} pieces, {} copies:",
                bucket.elements,
                bucket.shards.size,
                bucket.copies.size()
            )?;
            for (role, place) in bucket.places() {
                write!(
                    f,
                    " {role}@{}:{}{}",
                    place.offset,
                    place.dtype,
                    if place.sharded { "/piece" } else { "" }
                )?;
            }
            writeln!(f)?;
        }
        for region in &stage.regions {
            let place = if stage.is_on_host(region) { " of host memory" } else { "" };
            writeln!(f, "  region {}@{}, {} bytes{place}", region.category, region.offset, region.bytes)?;
        }
        for place in &stage.columns {
            writeln!(f, "  column {}@{}", place.column, place.at.offset)?;
        }
        for table @ Constant::RopeTable { offset, frequencies, .. } in &stage.constants {
            writeln!(f, "  constant rope_table@{offset} [{}x{}]", table.rows(), 2 * frequencies.len())?;
        }
        for Listing { program, chunk, calls } in &stage.programs {
            writeln!(f, "  program {program} of chunk {chunk}")?;
            for call in calls {
                let Some(routine) = self.routines.get(call.routine.0 as usize) else {
                    writeln!(f, "    {}: ?{}", call.unit, call.routine.0)?;
                    continue;
                };
                write!(f, "    {}: {}", call.unit, routine.name)?;
                for (id, binding) in (0..).zip(&call.bindings) {
                    write!(f, " {}@{}", routine.base_name(BaseId(id)), binding.offset)?;
                    binding.staged.iter().try_for_each(|buffer| write!(f, "->{buffer}"))?;
                }
                if call.stream == Stream::Communication {
                    write!(f, " in the background")?;
                }
                if let Some(after) = call.after {
                    write!(f, " after call {after}")?;
                }
                writeln!(f)?;
            }
        }
        Ok(())
    }
}
