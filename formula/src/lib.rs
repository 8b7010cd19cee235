//! A formula is a small scalar program. A spec writes it once; its gradient, its CPU code and its CUDA code all follow
//! from that.

mod builder;
mod derivative;
mod formula;
mod node;
mod print;
mod scalar;

pub use builder::Builder;
pub use formula::{Formula, MAX_NODES};
pub use node::{Node, Term};
pub use scalar::{Binary, Unary};
