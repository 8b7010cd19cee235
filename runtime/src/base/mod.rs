//! What every other folder shares: errors, the loaded plan, examples and what is reported of them.

pub mod bytes;
pub mod cache;
pub mod error;
pub mod example;
pub mod host_memory;
pub mod paths;
pub mod plan;
pub mod random;
pub mod report;
pub mod rows;
pub mod synthetic;
pub mod text;
