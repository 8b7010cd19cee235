//! An export as a shell script, which has what arguments cannot hold: the environment and the launch.

use shardwright_plan::Layout;

use super::Arguments;
use crate::Error;
use crate::target::gpu;

impl Arguments {
    /// A line of shell for each variable that Megatron-LM needs set or unset.
    pub fn environment(&self) -> impl Iterator<Item = String> {
        self.variables.iter().map(|(name, value)| match value {
            Some(value) => format!("export {name}={value}"),
            None => format!("unset {name}"),
        })
    }

    /// To be run on each node, in Megatron-LM's folder. Its own arguments go last, and so win.
    pub fn script(&self, layout: &Layout) -> Result<String, Error> {
        let node_gpus = gpu::of(layout)?.node_gpus;
        let each = (1..=node_gpus).rfind(|&each| layout.gpus.is_multiple_of(each)).unwrap_or(1);
        let (place, meeting) = match layout.gpus / each {
            1 => ("one node".into(), "--standalone".into()),
            nodes => (
                format!("each of {nodes} nodes, with MASTER_ADDR and NODE_RANK set"),
                format!(
                    r#"--nnodes {nodes} --node-rank "${{NODE_RANK:?}}" --master-addr "${{MASTER_ADDR:?}}" --master-port "${{MASTER_PORT:-29500}}""#
                ),
            ),
        };
        let mut lines = vec![
            "#!/bin/sh".into(),
            format!("# Run this in Megatron-LM's folder, on {place}."),
            r#": "${1:?give the length, the data and the tokenizer, such as --train-iters 1000 --mock-data --tokenizer-type NullTokenizer}""#.into(),
        ];
        lines.extend(self.environment());
        lines.push(format!("exec torchrun {meeting} --nproc-per-node {each} pretrain_gpt.py \\"));
        let flags = self.words.chunk_by(|_, next| !next.starts_with("--"));
        lines.extend(flags.map(|flag| format!("  {} \\", super::quoted(flag))));
        Ok(lines.join("\n") + "\n  \"$@\"\n")
    }
}
