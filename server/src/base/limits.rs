//! The bounds on what clients can make the server hold. docs/serving.md states them.

use std::time::Duration;

pub const BODY_BYTES: usize = 16 << 20;
/// Of all bodies that are being read.
pub const READING_BYTES: usize = 256 << 20;
pub const READING_TIME: Duration = Duration::from_secs(60);

/// A request counts for the numbers that it and its answer hold, and for no less than the least.
pub const LEAST_NUMBERS: usize = 1 << 13;
pub const REQUEST_NUMBERS: usize = 1 << 24;
pub const QUEUE_NUMBERS: usize = 1 << 26;

/// Of one request.
pub const SAMPLES: usize = 1024;
pub const STOPS: usize = 64;
pub const STOP_BYTES: usize = 1024;
pub const TARGETS_A_TOKEN: usize = 64;
/// Of one model, between two of its updates.
pub const STEP_TOKENS: usize = 1 << 25;

/// Of answers that wait to be fetched, or fetched again.
pub const ANSWER_BYTES: usize = 512 << 20;
pub const ANSWERS: usize = 1 << 17;
/// For a model's request whose successor has come.
pub const GAP_TIME: Duration = Duration::from_secs(120);

pub const SESSIONS: usize = 4096;
pub const SAMPLERS: usize = 1 << 16;
/// After which a session gives way to others, if they need its room.
pub const SILENCE: Duration = Duration::from_secs(120);
pub const METADATA_BYTES: usize = 1 << 16;
/// Live models, and copies of weights for samplers, each take at most a quarter of the host's free memory.
pub const COPIES: std::ops::RangeInclusive<u64> = 2..=64;
