//! A report as text.

use std::fmt::{self, Formatter};

use shardwright_plan::op::PAGE;
use shardwright_plan::{Layout, Recompute, SamplerMemory};

use super::{MemoryUse, Report};
use crate::base::bytes::human;

/// Stages beyond this many are left out from the middle.
const STAGE_ROWS: usize = 16;

/// The summary. `Report::ops` has the long table.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let layout = &self.layout;
        let lower = |value: &dyn fmt::Debug| format!("{value:?}").to_lowercase();
        writeln!(f, "Role {} on {} x {}", layout.role, layout.gpus, layout.gpu)?;
        writeln!(f, "  parameters  {}, of which {} train", self.parameters, self.trainable_parameters)?;
        let residual = if layout.fp32_residual { ", fp32 residual stream" } else { "" };
        writeln!(
            f,
            "  precision   {} compute, {} state{residual}",
            lower(&layout.precision),
            lower(&layout.state)
        )?;
        writeln!(
            f,
            "  batch       {} rows of {} tokens a step, {} at a time",
            layout.global_batch, layout.seq, layout.micro_batch
        )?;
        writeln!(f, "  recompute   {}", recompute_runs(&layout.recompute))?;
        layout.chunk_tokens.iter().try_for_each(|size| writeln!(f, "  chunks      of {size} tokens"))?;
        if self.tp_in_chunks {
            writeln!(f, "  chunks      of tp's collectives, each beside a part of its GEMM")?;
        }
        if !layout.offload.is_none() {
            writeln!(f, "  offload     {}", layout.offload)?;
        }
        if layout.gpus > 1 {
            writeln!(f, "  layout      {}, in {} micro-batches", sizes(layout), self.micro_batches)?;
            writeln!(f, "\nMesh, the closest ranks first:")?;
            self.mesh
                .iter()
                .try_for_each(|axis| writeln!(f, "  {:<4}{:>6}  {}", axis.name, axis.size, axis.place))?;
        }

        if !self.reach.is_empty() {
            writeln!(f, "\nGradients reach:")?;
            self.reach.iter().try_for_each(|loss| writeln!(f, "{loss}"))?;
        }
        if !self.precision.is_empty() {
            writeln!(
                f,
                "\nPrecision:{}",
                self.precision.iter().map(ToString::to_string).collect::<String>()
            )?;
        }

        let of = self.gpu_memory_bytes.map(|bytes| format!(", of {}", human(bytes))).unwrap_or_default();
        let (peak, reserve) = (human(self.peak_bytes), human(self.reserve_bytes));
        writeln!(f, "\nMemory: {peak}, and an estimated reserve of {reserve}{of}")?;
        parts(&self.memory, f)?;
        self.generation.iter().try_for_each(|memory| generation(memory, f))?;
        if self.host_bytes > 0 {
            writeln!(f, "\nHost memory: {}, pinned, for each GPU", human(self.host_bytes))?;
            parts(&self.host_memory, f)?;
        }
        self.times(f)?;
        self.pipeline(f)?;
        self.collectives(f)?;

        writeln!(f, "\nFusions:{}", if self.fusions.is_empty() { " none" } else { "" })?;
        self.fusions
            .iter()
            .try_for_each(|fusion| writeln!(f, "  {:<20}{}", fusion.pattern, fusion.description))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "\nNote: {note}"))
    }
}

fn parts(memory: &[MemoryUse], f: &mut Formatter<'_>) -> fmt::Result {
    memory
        .iter()
        .try_for_each(|part| writeln!(f, "  {:<20}{:>12}", part.category.to_string(), human(part.bytes)))
}

fn generation(memory: &SamplerMemory, f: &mut Formatter<'_>) -> fmt::Result {
    let (cache, passes) = (human(memory.cache_bytes), human(memory.pass_bytes));
    writeln!(
        f,
        "
Generation takes {cache} of that for its cache, and {passes} for its passes, between steps:"
    )?;
    writeln!(f, "  {} sequences at once", memory.sequences)?;
    memory.pools.iter().try_for_each(|pool| {
        let layers = pool.window.map_or("full attention".into(), |window| format!("a window of {window}"));
        writeln!(f, "  {} tokens in each layer of {layers}", pool.pages * PAGE)
    })
}

impl Report {
    fn times(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let time = &self.estimate;
        writeln!(
            f,
            "\nTime: {:.3} s a step, {:.0} tokens/s, {:.1}% MFU ({})",
            time.step_seconds,
            time.tokens_per_s,
            100.0 * time.mfu,
            self.time_basis
        )?;
        let line = |f: &mut Formatter<'_>, name: &str, seconds: f64, rest: &str| {
            writeln!(
                f,
                "  {name:<22}{:>10.2} ms{:>7.1}%{rest}",
                seconds * 1e3,
                100.0 * seconds / time.step_seconds
            )
        };
        for kind in self.time.iter().filter(|kind| kind.seconds > 0.0) {
            line(f, kind.op, kind.seconds, &format!("{:>9} ops", kind.count))?;
        }
        let waits = [
            ("exposed communication", time.exposed_communication_seconds),
            ("pipeline bubble", time.bubble_seconds),
        ];
        waits
            .into_iter()
            .filter(|&(_, seconds)| seconds > 0.0)
            .try_for_each(|(name, seconds)| line(f, name, seconds, ""))
    }

    fn pipeline(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let count = self.stages.len();
        if count == 1 {
            return Ok(());
        }
        writeln!(f, "\nStages:\n  stage      memory  slots  bubble  recomputed  layers")?;
        for (index, stage) in self.stages.iter().enumerate() {
            if (STAGE_ROWS / 2..count.saturating_sub(STAGE_ROWS / 2)).contains(&index) {
                if index == STAGE_ROWS / 2 {
                    writeln!(f, "  ({} more, which --json lists)", count - STAGE_ROWS)?;
                }
                continue;
            }
            let bubble = 100.0 * stage.bubble_seconds / self.estimate.step_seconds.max(f64::MIN_POSITIVE);
            let (bytes, layers) = (human(stage.bytes), stage.layer_text());
            writeln!(
                f,
                "  {index:>5}{bytes:>12}{:>7}{bubble:>7.1}%{:>12}  {layers}",
                stage.slots, stage.recomputed_layers
            )?;
        }
        Ok(())
    }

    fn collectives(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some((stage, rows)) = self.busiest_traffic() else { return Ok(()) };
        writeln!(f, "\nSent in a step by a rank of stage {stage}, which spends longest on it:")?;
        rows.iter().try_for_each(|row| {
            writeln!(
                f,
                "  {:<15}{:<12}{:>6} ranks  {:<8}{:>8} x{:>12}{:>10.2} ms  {}",
                row.kind,
                row.axes,
                row.ranks,
                row.link,
                row.count,
                human(row.sent_bytes / row.count.max(1)),
                row.seconds * 1e3,
                if row.overlapped { "beside the computing" } else { "in line" }
            )
        })
    }

    /// Every routine's ops, with their estimated times and their implementations.
    pub fn ops(&self) -> String {
        let mut text = String::new();
        for routine in &self.routines {
            text += &format!("{} ({} calls a step)\n", routine.name, routine.calls);
            for op in &routine.ops {
                let cuda = op.cuda.as_deref().unwrap_or("");
                let line = format!("  {:<27} {:<19} {:>10.1} us  {cuda}", op.label, op.op, op.seconds * 1e6);
                text += line.trim_end();
                text += "\n";
            }
        }
        text
    }
}

/// Such as `full x 3, none x 29`; or, where that would be long, the count of each.
pub fn recompute_runs(layers: &[Recompute]) -> String {
    let mut sorted = layers.to_vec();
    let scattered = layers.chunk_by(PartialEq::eq).count() > 4;
    if scattered {
        sorted.sort_by(|a, b| b.cmp(a));
    }
    let run = |run: &[Recompute]| format!("{:?} x {}", run[0], run.len()).to_lowercase();
    let runs: Vec<_> = sorted.chunk_by(PartialEq::eq).map(run).collect();
    runs.join(", ") + if scattered { " in all" } else { "" }
}

/// The parallel settings that are not at their defaults, such as `tp 8, sp, dp 4, zero 1`.
pub fn sizes(layout: &Layout) -> String {
    let size = |name: &str, size: u32| (size > 1).then(|| format!("{name} {size}"));
    let words = [
        size("tp", layout.tp),
        layout.sp.then(|| "sp".into()),
        size("cp", layout.cp),
        size("pp", layout.pp),
        size("vpp", layout.vpp),
        layout.zero_bubble.then(|| "zero_bubble".into()),
        layout.overlap.then(|| "overlap".into()),
        layout.tp_chunks.filter(|&count| count > 1).map(|count| format!("{count} chunks")),
        size("ep", layout.ep),
        size("etp", layout.etp),
        size("dp", layout.dp),
        (layout.zero > 0).then(|| format!("zero {}", layout.zero)),
        size("replicas", layout.replicas),
    ];
    let words: Vec<_> = words.into_iter().flatten().collect();
    if words.is_empty() { "one GPU".into() } else { words.join(", ") }
}
