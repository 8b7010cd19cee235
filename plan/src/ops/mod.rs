//! The instructions, and the implementation that each gets on a GPU.

pub mod codec;
pub mod collective;
pub mod decode;
pub mod dropout;
pub mod experts;
pub mod fp8;
pub mod fp8_attention;
pub mod fp8_experts;
pub mod fp8_head;
pub mod halo;
pub mod head;
pub mod latent;
pub mod long;
pub mod map;
pub mod muon;
pub mod norm;
pub mod op;
pub mod operands;
pub mod recurrent;
pub mod relay;
pub mod rounds;
pub mod routing;
pub mod target;
pub mod task;
