//! From compiled units to a whole plan: stages, arenas and programs, held against the GPU.

pub mod advice;
pub mod arena;
pub mod draft;
pub mod fit;
pub mod hugging_face;
pub mod link;
pub mod muon;
pub mod offload;
pub mod optimizer;
pub mod pipeline;
pub mod sampler;
pub mod stages;
