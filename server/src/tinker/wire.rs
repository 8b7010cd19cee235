//! The protobuf messages of passes and samples. Arrays are little-endian bytes.

use std::collections::BTreeMap;

use prost::Message;
use shardwright_runtime::{Sample, StopReason, TopTokens};

use crate::base::limits::TARGETS_A_TOKEN;
use crate::base::refusal::{Answer, Refusal, require};
use crate::engine::losses;

const F32: i32 = 1;
const I64: i32 = 2;
pub const ONLY_TEXT: &str = "this server takes only text, and no images or audio";

#[derive(Message)]
pub struct PassRequest {
    #[prost(string, tag = "1")]
    pub model_id: String,
    #[prost(uint64, tag = "2")]
    pub seq_id: u64,
    #[prost(message, repeated, tag = "3")]
    pub data: Vec<Datum>,
    #[prost(string, tag = "4")]
    pub loss_fn: String,
    #[prost(btree_map = "string, double", tag = "5")]
    pub settings: BTreeMap<String, f64>,
    #[prost(bool, tag = "6")]
    pub forward_only: bool,
    /// The same again, with any that are text.
    #[prost(btree_map = "string, message", tag = "7")]
    pub all_settings: BTreeMap<String, Setting>,
}

#[derive(PartialEq, Message)]
pub struct Setting {
    #[prost(double, optional, tag = "1")]
    pub number: Option<f64>,
}

#[derive(Message)]
pub struct Datum {
    #[prost(message, repeated, tag = "1")]
    chunks: Vec<Chunk>,
    #[prost(btree_map = "string, message", tag = "2")]
    inputs: BTreeMap<String, Tensor>,
}

#[derive(Message)]
struct Chunk {
    #[prost(message, optional, tag = "1")]
    text: Option<Text>,
}

#[derive(Message)]
struct Text {
    #[prost(bytes, tag = "1")]
    tokens: Vec<u8>,
}

#[derive(PartialEq, Message)]
struct Tensor {
    #[prost(bytes, tag = "1")]
    dense: Vec<u8>,
    #[prost(message, optional, tag = "2")]
    sparse: Option<Sparse>,
    #[prost(int32, tag = "3")]
    dtype: i32,
    #[prost(uint64, repeated, tag = "4")]
    shape: Vec<u64>,
}

/// Compressed rows.
#[derive(PartialEq, Message)]
struct Sparse {
    #[prost(bytes, tag = "1")]
    values: Vec<u8>,
    #[prost(bytes, tag = "2")]
    row_starts: Vec<u8>,
    #[prost(bytes, tag = "3")]
    columns: Vec<u8>,
}

fn numbers<const N: usize, T>(bytes: &[u8], read: impl Fn([u8; N]) -> T) -> Answer<Vec<T>> {
    let (whole, rest) = bytes.as_chunks();
    require(rest.is_empty(), || "an array ends inside a number".into())
        .map(|()| whole.iter().copied().map(read).collect())
}

impl Tensor {
    /// Its elements, whatever its layout. Nothing is expanded to find that.
    fn count(&self) -> usize {
        match self.sparse {
            Some(_) => self.shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size as usize)),
            None => self.dense.len() / if self.dtype == F32 { 4 } else { 8 },
        }
    }

    /// Dense, of so many rows.
    fn values(&self, rows: usize) -> Answer<Vec<f64>> {
        let read = |bytes| match self.dtype {
            F32 => numbers(bytes, |own| f32::from_le_bytes(own).into()),
            I64 => numbers(bytes, |own| i64::from_le_bytes(own) as f64),
            _ => Err(Refusal::invalid("it is neither float32 nor int64")),
        };
        let (count, shape) = (self.count(), &self.shape);
        let width = if shape.len() == 2 { shape[1] as usize } else { 1 };
        require((1..=TARGETS_A_TOKEN).contains(&width), || {
            format!("a token has from 1 to {TARGETS_A_TOKEN} targets")
        })?;
        require(shape.len() <= 2 && count == rows * width, || {
            format!("it has {count} numbers in the shape {shape:?}, for {rows} tokens")
        })?;
        let Some(sparse) = &self.sparse else { return read(&self.dense) };
        let [starts, columns] =
            [&sparse.row_starts, &sparse.columns].map(|own| numbers(own, usize::from_le_bytes));
        let (starts, columns, values, mut dense) =
            (starts?, columns?, read(&sparse.values)?, vec![0.0; count]);
        let is_sound = starts.len() == rows + 1
            && starts.is_sorted()
            && [starts[0], starts[rows], columns.len()] == [0, values.len(), values.len()]
            && columns.iter().all(|&column| column < width);
        require(is_sound, || "its sparse rows do not fit its shape".into())?;
        for (row, own) in starts.windows(2).enumerate() {
            (own[0]..own[1]).for_each(|at| dense[row * width + columns[at]] += values[at]);
        }
        Ok(dense)
    }
}

impl Datum {
    /// Those that it holds once it is read.
    pub fn numbers(&self) -> usize {
        self.inputs.values().fold(0, |count, tensor| count.saturating_add(tensor.count()))
    }

    pub fn read(mut self, vocab: usize) -> Answer<losses::Datum> {
        let text = |chunk: &Chunk| {
            numbers(&chunk.text.as_ref().ok_or(Refusal::invalid(ONLY_TEXT))?.tokens, u32::from_le_bytes)
        };
        let tokens = self.chunks.iter().map(text).collect::<Answer<Vec<_>>>()?.concat();
        require(!tokens.is_empty(), || "it has no token".into())?;
        let values = |name: &str, tensor: &Tensor| {
            tensor
                .values(tokens.len())
                .map_err(|refusal| Refusal::invalid(format!("`{name}`: {}", refusal.message)))
        };
        let targets =
            self.inputs.remove("target_tokens").ok_or(Refusal::invalid("it lacks `target_tokens`"))?;
        let id = |id: f64| {
            let is_token = id.fract() == 0.0 && (0.0..vocab as f64).contains(&id);
            require(is_token, || format!("its target {id} is not in the vocabulary of {vocab}"))
                .map(|()| id as u32)
        };
        let targets = values("target_tokens", &targets)?.into_iter().map(id).collect::<Answer<_>>()?;
        let input = |(name, tensor): (&String, _)| {
            Ok((name.clone(), values(name, tensor)?.iter().map(|&x| x as f32).collect()))
        };
        let inputs = self.inputs.iter().map(input).collect::<Answer<_>>()?;
        Ok(losses::Datum { tokens, targets, inputs })
    }

    /// What follows the tokens in its targets' shape.
    pub fn trailing_shape(&self) -> Vec<u64> {
        self.inputs.get("target_tokens").and_then(|targets| targets.shape.get(1..)).unwrap_or_default().into()
    }
}

#[derive(Message)]
pub struct PassOutput {
    #[prost(string, tag = "1")]
    type_name: String,
    #[prost(message, repeated, tag = "2")]
    records: Vec<Record>,
    #[prost(btree_map = "string, double", tag = "3")]
    metrics: BTreeMap<String, f64>,
}

#[derive(Message)]
struct Record {
    #[prost(btree_map = "string, message", tag = "2")]
    fields: BTreeMap<String, Batched>,
    #[prost(uint64, tag = "3")]
    datums: u64,
}

#[derive(PartialEq, Message)]
struct Batched {
    #[prost(bytes, tag = "1")]
    data: Vec<u8>,
    /// In bytes.
    #[prost(bytes, tag = "2")]
    offsets: Vec<u8>,
    #[prost(int32, tag = "3")]
    dtype: i32,
    #[prost(uint64, repeated, tag = "4")]
    trailing_shape: Vec<u64>,
}

fn bytes<T: bytemuck::Pod>(values: &[T]) -> Vec<u8> {
    bytemuck::cast_slice(values).into()
}

impl PassOutput {
    /// A record for each datum, since their shapes may differ.
    pub fn new(loss: f64, logprobs: Vec<Vec<f32>>, shapes: Vec<Vec<u64>>) -> Self {
        let record = |(own, trailing_shape): (Vec<f32>, _)| {
            let (data, offsets) = (bytes(&own), bytes(&[0, 4 * own.len() as u64]));
            Record {
                fields: [("logprobs".into(), Batched { data, offsets, dtype: F32, trailing_shape })].into(),
                datums: 1,
            }
        };
        let records = logprobs.into_iter().zip(shapes).map(record).collect();
        PassOutput { type_name: "ArrayRecord".into(), records, metrics: [("loss:sum".into(), loss)].into() }
    }
}

#[derive(Message)]
pub struct Samples {
    #[prost(message, repeated, tag = "1")]
    sequences: Vec<Sequence>,
    #[prost(bytes, tag = "2")]
    prompt_logprobs: Vec<u8>,
    #[prost(message, optional, tag = "3")]
    prompt_top: Option<Top>,
}

#[derive(Message)]
struct Sequence {
    #[prost(bool, tag = "1")]
    ran_out: bool,
    #[prost(bytes, tag = "2")]
    tokens: Vec<u8>,
    #[prost(bytes, tag = "3")]
    logprobs: Vec<u8>,
    #[prost(message, optional, tag = "4")]
    top: Option<Top>,
}

#[derive(Message)]
struct Top {
    #[prost(bytes, tag = "1")]
    ids: Vec<u8>,
    #[prost(bytes, tag = "2")]
    logprobs: Vec<u8>,
    #[prost(uint64, tag = "3")]
    width: u64,
    #[prost(uint64, tag = "4")]
    length: u64,
}

impl Top {
    /// After so many `empty` rows.
    fn new(empty: usize, rows: &[TopTokens], width: usize) -> Option<Self> {
        let cells = rows.iter().flat_map(|row| row[..width].iter().copied());
        let (ids, logprobs): (Vec<u32>, Vec<f32>) =
            std::iter::repeat_n((0, -99999.0), empty * width).chain(cells).unzip();
        let length = (empty + rows.len()) as u64;
        (width > 0).then(|| Top { ids: bytes(&ids), logprobs: bytes(&logprobs), width: width as u64, length })
    }
}

/// What a client wants of the log-probabilities that the samples have.
pub struct Wanted {
    pub prompt_logprobs: bool,
    /// The prompt's first tokens, which get none.
    pub unscored: usize,
    pub prompt_top: usize,
    pub top: usize,
}

impl Samples {
    pub fn new(samples: &[Sample], Wanted { prompt_logprobs, unscored, prompt_top, top }: Wanted) -> Self {
        let sequence = |one: &Sample| Sequence {
            ran_out: one.stop_reason == StopReason::Length,
            tokens: bytes(&one.tokens),
            logprobs: bytes(&one.logprobs),
            top: Top::new(0, &one.top, top),
        };
        let scored = samples[0].prompt_logprobs.as_ref().filter(|_| prompt_logprobs);
        Samples {
            sequences: samples.iter().map(sequence).collect(),
            prompt_logprobs: scored
                .map_or(Vec::new(), |own| bytes(&[&vec![f32::NAN; unscored], &own[unscored - 1..]].concat())),
            prompt_top: samples[0]
                .prompt_top
                .get(unscored - 1..)
                .and_then(|rows| Top::new(unscored, rows, prompt_top)),
        }
    }
}
