//! What every pass knows: the spec, the layout and the GPU.

use std::sync::Arc;

use shardwright_plan::{Batch, Layout, Mesh, Schedule, Span};
use shardwright_spec::{Head, Mixture, Mtp, Role, Spec};

use crate::target::{gpu, nodes};

/// A spec and a layout that are known to suit each other.
#[derive(Clone)]
pub struct Context<'a> {
    pub spec: &'a Spec,
    pub layout: &'a Layout,
    pub gpu: Arc<gpu::Gpu>,
    /// Whether the layout is for Megatron-LM to run.
    pub megatron: bool,
    /// A search only prices its layouts, so their passes go unchecked. The one that is chosen is compiled again.
    pub drafting: bool,
    /// Those of a sampler's pass, which stand in for the micro-batch.
    pub places: Option<u64>,
}

impl Context<'_> {
    pub fn batch(&self) -> Batch {
        let &Layout { seq, micro_batch, global_batch, .. } = self.layout;
        Batch { seq, micro_batch, global_batch, vocab: self.spec.model.vocab }
    }

    pub fn tokens(&self) -> u64 {
        self.places.unwrap_or(self.batch().tokens())
    }

    pub fn mesh(&self) -> Mesh {
        let &Layout { tp, cp, dp, pp, .. } = self.layout;
        Mesh { tp, cp, dp, pp }
    }

    pub fn schedule(&self) -> Schedule {
        Schedule {
            chunks: self.layout.vpp,
            zero_bubble: self.layout.zero_bubble,
            paired: self.layout.overlap,
        }
    }

    /// Experts refactor a stage's ranks: the fastest split an expert's width, the next the experts, and the rest are copies.
    pub fn expert_ranks(&self) -> Span {
        Span::new(1, self.layout.etp * self.layout.ep)
    }

    /// The nodes among those that get each token once, as `nodes::expert_nodes` decides. Megatron-LM sends each choice by itself.
    pub fn expert_nodes(&self, moe: &Mixture) -> Span {
        match self.megatron {
            true => Span::ONE,
            false => nodes::expert_nodes(&self.gpu, self.mesh(), self.expert_ranks(), self.layout.etp, moe),
        }
    }

    pub fn ferries(&self) -> bool {
        super::heads::blocks(&self.spec.model)
            .filter_map(|block| block.mixture())
            .any(|moe| !self.expert_nodes(moe).is_one())
    }

    pub fn role(&self) -> &Role {
        self.spec.role(&self.layout.role).expect("the layout's role was checked")
    }

    /// If the role has that head.
    pub fn mtp(&self) -> Option<Mtp> {
        self.spec.model.mtp.filter(|_| self.role().heads.contains(&Head::Mtp))
    }

    /// Of the pipeline.
    pub fn parts(&self) -> usize {
        (self.layout.pp * self.layout.vpp) as usize
    }

    /// Of a layout that differs only in its stages' layers and in recompute.
    pub fn with<'b>(&'b self, layout: &'b Layout) -> Context<'b> {
        Context { layout, ..self.clone() }
    }
}
