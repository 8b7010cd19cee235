//! What a kind of GPU is and how fast: its profile, and the measured kernels in it.

pub mod gpu;
pub mod nodes;
pub mod samples;
pub mod shapes;
