//! Models and checkpoints as files, on disk or on the hub. Nothing here knows a plan's parameters.

pub mod checksum;
pub mod disk;
pub mod fingerprint;
pub mod folder;
pub mod history;
pub mod hub;
pub mod lock;
pub mod manifest;
pub mod names;
pub mod scaled;
pub mod store;
pub mod tensors;
