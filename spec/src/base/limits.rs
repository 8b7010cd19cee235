//! Limits on what a spec may ask for, far above real use. They bound the time, memory and stack of
//! the parser, and keep size arithmetic from overflowing.

/// Of a spec, and of a `config.json`.
pub const SOURCE_BYTES: usize = 1 << 20;
/// Of a name or a string.
pub const NAME_BYTES: usize = 200;
/// Brackets of all kinds, one inside another.
pub const NESTING: usize = 32;
pub const LAYERS: usize = 10_000;
pub const MTP_DEPTH: u64 = 64;
pub const BLOCKS: usize = 1_000;
pub const ROLES: usize = 1_000;
/// In all of a spec's sections.
pub const SELECTORS: usize = 1_000;
/// Any one size: a width, a vocabulary, a length, a number of rows or of GPUs.
pub const SIZE: u64 = 1 << 24;
pub const HEAD_DIM: u64 = 1 << 16;
/// The keys of the delta rule, whose state must fit a thread block's registers; and the taps of a convolution.
pub const DELTA_KEY_DIM: u64 = 128;
pub const TAPS: u64 = 8;
pub const STEPS: u64 = 1 << 40;
pub const PARAMETERS: u64 = 1 << 50;
/// How many errors are reported at once.
pub const ERRORS: usize = 20;
/// A spec and those that it includes, which share `SOURCE_BYTES`.
pub const FILES: usize = 64;
/// Expressions that are worked out inside definitions, over all of a spec.
pub const EXPANSION: usize = 1 << 20;
/// Expressions and calls, one inside another.
pub const EXPANSION_DEPTH: usize = 96;
/// The stored values of one block.
pub const LAYER_VALUES: usize = 256;
/// The operations of a formula that a tuned kernel takes, such as an activation or a loss.
pub const FORMULA_NODES: usize = 512;
/// The columns that a loss reads, and its metrics.
pub const LOSS_COLUMNS: usize = 16;
/// Projections, norms and `param`s, over all layers.
pub const MODULES: usize = 200_000;
/// Those of a spec's own, and the statements of each.
pub const FAMILIES: usize = 32;
pub const FAMILY_STATEMENTS: usize = 512;
