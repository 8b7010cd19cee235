//! Renders templates into kernels, each distinct one once, and builds their launches.

use std::collections::HashMap;

use serde_json::{Value, json};
use shardwright_plan::cuda::{Arg, Blocks, Kernel, KernelId, Launch, Lowering, TensorMap, WAITING_BLOCKS};
use shardwright_plan::{Access, DType, Op, Span, Target, Tensor};
use tera::{Context, Tera};

pub const PRELUDE: &str = include_str!("prelude.cuh");

/// Each template's file name and text.
const TEMPLATES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/templates.rs"));

const HOPPER_SHARED_BYTES: u32 = Target::HOPPER.shared_bytes;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no CUDA kernel for {label}: {reason}")]
    Unsupported { label: String, reason: String },
    #[error("a kernel template failed to render: {0:?}")]
    Template(#[from] tera::Error),
}

/// What an op is lowered for.
#[derive(Clone, Copy)]
pub struct Setting {
    pub target: Target,
    /// No document crosses a multiple of this many tokens.
    pub seq: u64,
    pub deterministic: bool,
    /// Whether some call of the op in hand `lends` multiprocessors.
    pub lends: bool,
}

pub fn lowering(summary: &str, launches: Vec<Launch>) -> Lowering {
    Lowering { summary: summary.into(), launches, ..Lowering::default() }
}

/// A kernel to render: a template and its constants.
pub struct Source {
    template: &'static str,
    entry: String,
    constants: Value,
    threads: u32,
    shared_bytes: u32,
}

impl Source {
    pub fn new(template: &'static str, constants: Value) -> Self {
        Source { template, entry: template.into(), constants, threads: 256, shared_bytes: 0 }
    }

    /// The kernel's name in profiles, where the template's would not tell it from others.
    pub fn named(self, entry: &str) -> Self {
        Source { entry: entry.into(), ..self }
    }

    pub fn threads(self, threads: u32) -> Self {
        Source { threads, ..self }
    }

    /// Beside what the kernel declares.
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Source { shared_bytes, ..self }
    }

    /// A loading warpgroup and two that compute, alone on their multiprocessor, with MMAs of these widths.
    pub fn warp_specialised(self, mma_widths: &[u64]) -> Self {
        let source = self.with(json!({ "mma_widths": mma_widths, "shared_bytes": HOPPER_SHARED_BYTES }));
        Source { threads: 384, shared_bytes: HOPPER_SHARED_BYTES, ..source }
    }

    pub fn with(mut self, more: Value) -> Self {
        if let (Value::Object(constants), Value::Object(more)) = (&mut self.constants, more) {
            constants.extend(more);
        }
        self
    }
}

pub struct Kernels {
    tera: Tera,
    kernels: Vec<Kernel>,
    ids: HashMap<String, KernelId>,
    /// Whether a template's `follow` makes a chained kernel, as a sampler's on Hopper are.
    pub chains: bool,
}

const FOLLOW: &str = "let_next_start(), await_last();";

impl Kernels {
    /// `kernels` keep their ids.
    pub fn after(kernels: Vec<Kernel>) -> Self {
        let ids = (0..).zip(&kernels).map(|(id, kernel)| (kernel.source.clone(), KernelId(id))).collect();
        Kernels { tera: Tera::default(), kernels, ids, chains: false }
    }

    /// Parses a template and those that it includes. A plan uses few of them all.
    fn load(&mut self, name: &str) -> Result<(), Error> {
        let unknown = TEMPLATES.iter().find(|own| own.0 == name && self.tera.get_template(name).is_err());
        let Some(&(name, text)) = unknown else { return Ok(()) };
        self.tera.add_raw_template(name, text)?;
        text.split("include \"")
            .skip(1)
            .filter_map(|rest| rest.split('"').next())
            .try_for_each(|name| self.load(name))
    }

    pub fn launch(&mut self, source: Source, blocks: Blocks, args: Vec<Arg>) -> Result<Launch, Error> {
        let Source { template, entry, constants, threads, shared_bytes } = source;
        let mut context = Context::from_value(constants)?;
        context.insert("entry", &entry);
        context.insert("follow", if self.chains { FOLLOW } else { "" });
        let name = format!("{template}.cu.tera");
        self.load(&name)?;
        let source = self.tera.render(&name, &context)?;
        let kernel = *self.ids.entry(source).or_insert_with_key(|source| {
            let chained = source.contains("let_next_start()");
            self.kernels.push(Kernel { entry, source: source.clone(), threads, shared_bytes, chained });
            KernelId(self.kernels.len() as u32 - 1)
        });
        Ok(Launch::Kernel { kernel, blocks, args })
    }

    /// Of a kernel that includes `lending.cuh`, and whose last parameter is `residents`.
    pub fn lending(&mut self, source: Source, shifts: u64, mut args: Vec<Arg>) -> Result<Launch, Error> {
        args.push(Arg::Residents);
        let blocks = Blocks::Lending { shifts: shifts.min(1 << 20) as u32 };
        self.launch(source.with(json!({ "waiting_blocks": WAITING_BLOCKS })), blocks, args)
    }

    pub fn finish(self) -> Vec<Kernel> {
        self.kernels
    }
}

pub fn unsupported<T>(reason: impl Into<String>) -> Result<T, Error> {
    Err(Error::Unsupported { label: String::new(), reason: reason.into() })
}

/// Enough blocks for `items`, at `per_block` each.
pub fn blocks(items: u64, per_block: u64) -> Result<Blocks, Error> {
    match i32::try_from(items.div_ceil(per_block).max(1)) {
        Ok(blocks) => Ok(Blocks::Fixed(blocks as u32)),
        Err(_) => unsupported("it needs more than 2^31 thread blocks; lower the micro-batch"),
    }
}

/// What a template knows of an operand.
pub fn view(tensor: &Tensor) -> Value {
    let name = match tensor.dtype {
        DType::F32 => "f32",
        DType::Bf16 => "bf16",
        DType::I32 => "int",
        DType::E4m3 | DType::E5m2 => "unsigned char",
    };
    json!({ "type": name, "rows": tensor.rows, "cols": tensor.cols, "stride": tensor.stride })
}

/// For a kernel that takes all of an op's operands: each one's view under its name, their declarations as `parameters`,
/// and the arguments. `loose_parameters` may alias, and so no read of them moves ahead of a wait.
pub fn operands(op: &Op) -> (Value, Vec<Arg>) {
    let (mut constants, mut parameters) = (json!({}), Vec::new());
    for (name, access, tensor) in op.operands() {
        constants[name] = view(tensor);
        let (read, dtype) = (if access == Access::Read { "const " } else { "" }, &constants[name]["type"]);
        parameters.push(format!("{read}{}* __restrict__ {name}", dtype.as_str().unwrap_or_default()));
    }
    constants["parameters"] = parameters.join(", ").into();
    constants["loose_parameters"] = parameters.join(", ").replace("__restrict__ ", "").into();
    (constants, op.operands().into_iter().map(|(.., tensor)| pointer(tensor)).collect())
}

/// A C++ literal of exactly this value.
pub fn float(value: f32) -> String {
    format!("{value:e}f")
}

pub fn pointer(tensor: &Tensor) -> Arg {
    Arg::Pointer(Some(*tensor))
}

/// The last argument of a kernel that is rendered for several ranks.
pub fn index(ranks: Span) -> Option<Arg> {
    (!ranks.is_one()).then_some(Arg::Index(ranks))
}

pub fn tensor_map(tensor: &Tensor, group_cols: u64, box_rows: u32, box_cols: u32) -> Arg {
    Arg::TensorMap(TensorMap { tensor: *tensor, group_cols, box_rows, box_cols, window: None })
}

/// Boxes of 64 columns in windows of 64 rows.
pub fn windows(tensor: &Tensor, box_rows: u32) -> Arg {
    let (tensor, group_cols) = (*tensor, tensor.cols);
    Arg::TensorMap(TensorMap { tensor, group_cols, box_rows, box_cols: 64, window: Some(64) })
}

/// Whether every row starts on 16 bytes and is a whole number of 8-element vectors.
pub fn is_vectorised(tensor: &Tensor) -> bool {
    tensor.offset.is_multiple_of(16)
        && tensor.cols.is_multiple_of(8)
        && (tensor.rows <= 1 || tensor.stride.is_multiple_of(8))
}

/// How many elements a thread can move at once.
pub fn vector_width<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> u64 {
    if tensors.into_iter().all(is_vectorised) { 8 } else { 1 }
}

pub fn require_vectorised<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<(), Error> {
    match tensors.into_iter().find(|tensor| !is_vectorised(tensor)) {
        Some(tensor) => {
            unsupported(format!("rows of {} elements are not aligned multiples of 8", tensor.cols))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    /// Where the condition is false, NVRTC 13.0 then drops the next unrolled loop as well, without a word.
    #[test]
    fn no_unrolled_range_is_the_whole_of_an_if_constexpr() {
        let is_dropped = |line: &&str| {
            let rest =
                line.split_once("if constexpr").and_then(|(_, rest)| rest.split_once(") UNROLL for ("));
            rest.is_some_and(|(_, head)| head.split(')').next().is_some_and(|head| head.contains(" : ")))
        };
        assert!(is_dropped(&"if constexpr (TURNS) UNROLL for (Pair& x : heads) {"));
        assert_eq!(super::TEMPLATES.iter().flat_map(|(_, text)| text.lines()).find(is_dropped), None);
    }
}
