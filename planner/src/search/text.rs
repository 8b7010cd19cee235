//! A ranking as text and as JSON.

use std::fmt;

use serde::{Serialize, Serializer};
use serde_json::json;
use shardwright_plan::{Layout, Recompute};

use super::{Candidate, Ranking};
use crate::base::bytes::human;
use crate::report::{recompute_runs, sizes};

impl Candidate {
    /// What `--recompute` would be. Where layers differ, they are as `auto` or the spec's rules leave them.
    fn recompute(&self) -> Option<Recompute> {
        let layers = &self.layout.recompute;
        let all = || layers.iter().chain(&self.layout.mtp_recompute);
        layers.first().copied().filter(|&first| all().all(|&layer| layer == first))
    }

    /// With these, `compile` gives this layout.
    pub fn flags(&self) -> String {
        let l = &self.layout;
        let mut flags = format!(
            "--gpus {} --tp {} --cp {} --pp {} --vpp {} --dp {}",
            l.gpus, l.tp, l.cp, l.pp, l.vpp, l.dp
        );
        flags += &format!(" --ep {} --etp {} --sp={} --zero-bubble={}", l.ep, l.etp, l.sp, l.zero_bubble);
        flags += &format!(" --zero {} --replicas {} --seq {}", l.zero, l.replicas, l.seq);
        flags += &format!(" --micro-batch {} --global-batch {}", l.micro_batch, l.global_batch);
        flags += &match self.recompute() {
            Some(all) => format!(" --recompute {all:?}").to_lowercase(),
            None if self.automatic => " --auto recompute".into(),
            None => String::new(),
        };
        flags.extend(l.overlap.then_some(" --overlap"));
        flags.extend(l.tp_chunks.map(|count| format!(" --tp-chunks {count}")));
        flags.extend(l.chunk_tokens.map(|size| format!(" --chunk-tokens {size}")));
        if !l.offload.is_none() {
            flags += &format!(" --offload={}", l.offload);
        }
        flags + if self.megatron { " --for megatron" } else { "" }
    }
}

/// The layout's flags as keys, beside `explain`'s figures.
impl Serialize for Candidate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut keys = json!(Layout { gpu_profile: None, ..self.layout.clone() });
        keys["layer_recompute"] = keys["recompute"].take();
        keys["recompute"] =
            self.recompute().map_or(json!(self.automatic.then_some("auto")), |all| json!(all));
        keys["flags"] = json!(self.flags());
        keys["peak_bytes"] = json!(self.peak_bytes);
        keys["host_bytes"] = json!(self.host_bytes);
        keys["reserve_bytes"] = json!(self.reserve_bytes);
        for (key, figure) in json!(self.estimate).as_object().into_iter().flatten() {
            keys[key] = figure.clone();
        }
        keys.serialize(serializer)
    }
}

impl fmt::Display for Ranking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(best) = self.candidates.first() else { return Ok(()) };
        let Layout { gpus, gpu, global_batch, seq, .. } = &best.layout;
        writeln!(f, "{gpus} x {gpu}, {global_batch} rows of {seq} tokens a step ({})\n", self.time_basis)?;
        writeln!(f, "       step     MFU  exposed  bubble      memory  rows  layout")?;
        for (place, candidate) in (1..).zip(&self.candidates) {
            let (time, layout) = (candidate.estimate, &candidate.layout);
            let [exposed, bubble] = [time.exposed_communication_seconds, time.bubble_seconds]
                .map(|part| 100.0 * part / time.step_seconds);
            write!(
                f,
                "{place:<2}{:>7.3} s{:>7.1}%{exposed:>8.1}%{bubble:>7.1}%",
                time.step_seconds,
                100.0 * time.mfu
            )?;
            write!(f, "{:>12}{:>6}  {}", human(candidate.peak_bytes), layout.micro_batch, sizes(layout))?;
            match candidate.recomputed() {
                0 => writeln!(f)?,
                _ => writeln!(f, "; recompute {}", recompute_runs(&layout.recompute))?,
            }
        }
        if best.host_bytes > 0 {
            let (parts, bytes) = (best.layout.offload, human(best.host_bytes));
            writeln!(f, "\nThese offload {parts}. The first keeps {bytes} in host memory for each GPU.")?;
        }
        if !self.rivals.is_empty() {
            writeln!(f, "\nWhy not:")?;
        }
        self.rivals.iter().try_for_each(|rival| writeln!(f, "  {:<25}{}", rival.name, rival.why))?;
        writeln!(f, "\nThe first, as flags: {}", best.flags())
    }
}
