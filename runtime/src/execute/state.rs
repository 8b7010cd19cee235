//! Moves the state's logical tensors between the host and the ranks' arenas, a bounded piece at a time.

use std::borrow::Cow;
use std::ops::Range;

use half::bf16;
use rayon::prelude::*;
use safetensors::Dtype;
use shardwright_plan::{BaseRole, Body, Bucket, Codec, DType, Home, Init, Parameter, Place};

use crate::Result;
use crate::base::bytes::floats;
use crate::base::random::Key;
use crate::execute::executor::{Executor, is_first_among_equals};
use crate::execute::ranks::Ranks;
use crate::files::tensors::StoredTensor;

/// The elements that one thread makes at a time, and that go to or from the device at a time.
const BLOCK: u64 = 1 << 16;
const PIECE: u64 = 1 << 22;

/// Makes the elements of a logical tensor from `first` on. It is called from many threads.
pub(crate) trait Source: Fn(usize, &mut [f32]) + Sync {}
impl<F: Fn(usize, &mut [f32]) + Sync> Source for F {}

/// The tensors that hold a weight. Whoever writes one writes both.
pub(crate) const WEIGHT: &[BaseRole] = &[BaseRole::Weights, BaseRole::ComputeWeights];

/// What one rank has of one of a parameter's tensors.
pub(crate) struct Holding {
    /// Of the elements of the rank's slice.
    pub(crate) within: Range<u64>,
    /// Where the first of them lies in the arena.
    offset: u64,
    /// Of its values, once any codec has decoded them.
    pub(crate) dtype: DType,
    pub(crate) codec: Option<Codec>,
}

/// The bytes of a holding's values, from those of the arena.
pub(crate) fn decoded(codec: Option<Codec>, bytes: &[u8]) -> Cow<'_, [u8]> {
    let Some(codec) = codec else { return bytes.into() };
    let words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes));
    bytemuck::cast_slice(&codec.decode(&words)).to_vec().into()
}

impl Holding {
    /// All that the rank keeps. None if that is nothing.
    pub(crate) fn kept(body: &Body, parameter: &Parameter, role: BaseRole, rank: u32) -> Option<Self> {
        let home = parameter.homes.iter().find(|home| home.stage == body.mesh.pipeline().index(rank))?;
        let (bucket, place) = locate(body, home, role)?;
        Self::new(parameter, home, place, bucket.held(place, rank).start, bucket.held(place, rank))
    }

    /// What the rank answers for: it updates these elements, and no lower rank does.
    pub(crate) fn owned(body: &Body, parameter: &Parameter, role: BaseRole, rank: u32) -> Option<Self> {
        let pipeline = body.mesh.pipeline();
        let home = parameter.homes.first().filter(|home| home.stage == pipeline.index(rank))?;
        let (bucket, place) = locate(body, home, role)?;
        let spans = parameter.slice.0.iter().map(|extent| extent.ranks).chain([bucket.shards, pipeline]);
        is_first_among_equals(rank, spans).then_some(())?;
        Self::new(parameter, home, place, bucket.held(place, rank).start, bucket.piece(rank))
    }

    /// The elements `wanted` of a bucket, whose element `origin` lies at `place`.
    fn new(
        parameter: &Parameter,
        home: &Home,
        place: Place,
        origin: u64,
        wanted: Range<u64>,
    ) -> Option<Self> {
        let (start, end) =
            (wanted.start.max(home.first), wanted.end.min(home.first + parameter.slice.elements()));
        (start < end).then(|| Self {
            within: start - home.first..end - home.first,
            offset: place.offset + place.bytes(start - origin),
            dtype: place.value_type(),
            codec: place.codec,
        })
    }

    /// Where its elements lie in the arena, in order and without padding.
    pub(crate) fn ranges(&self, parameter: &Parameter, rank: u32) -> Vec<Range<u64>> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for run in parameter.slice.runs(rank, self.within.clone()) {
            let (start, end) = (self.offset(run.local), self.offset(run.local + run.count));
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => ranges.push(start..end),
            }
        }
        ranges
    }

    /// What so many elements take in the arena.
    pub(crate) fn bytes(&self, elements: u64) -> u64 {
        self.codec.map_or(elements, |codec| codec.words(elements)) * self.dtype.bytes()
    }

    fn offset(&self, element: u64) -> u64 {
        self.offset + self.bytes(element - self.within.start)
    }
}

pub(crate) fn locate<'a>(body: &'a Body, home: &Home, role: BaseRole) -> Option<(&'a Bucket, Place)> {
    let bucket = &body.stages[home.stage as usize].buckets[home.bucket as usize];
    Some((bucket, bucket.places().into_iter().find(|&(of, _)| of == role)?.1))
}

/// The elements of its slice that a rank keeps in any of `roles`.
pub(crate) fn kept(body: &Body, parameter: &Parameter, roles: &[BaseRole], rank: u32) -> Range<u64> {
    let holdings = roles.iter().filter_map(|&role| Holding::kept(body, parameter, role, rank));
    holdings
        .map(|holding| holding.within)
        .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
        .unwrap_or(0..0)
}

/// Writes tensors to an arena, through buffers that it keeps from one to the next.
#[derive(Default)]
pub(crate) struct Uploader {
    full: Vec<f32>,
    rounded: Vec<bf16>,
}

impl Uploader {
    /// Writes the rank's part of a logical tensor in each of `roles`. `source` is asked for that part alone.
    pub(crate) fn tensor(
        &mut self,
        executor: &mut Executor,
        parameter: &Parameter,
        roles: &[BaseRole],
        source: impl Source,
    ) -> Result<()> {
        let (body, rank) = (&executor.body, executor.rank);
        let within = kept(body, parameter, roles, rank);
        let holdings: Vec<_> =
            roles.iter().filter_map(|&role| Holding::kept(body, parameter, role, rank)).collect();
        let row = parameter.slice.0.iter().skip(1).next_back().map_or(1, |extent| extent.local.max(1));
        let block = BLOCK.next_multiple_of(row);
        let piece = PIECE.next_multiple_of(block);
        let rounds = holdings.iter().any(|holding| holding.dtype == DType::Bf16);
        let needed = self.full.len().max(piece.min(within.end - within.start) as usize);
        self.full.resize(needed, 0.0);
        self.rounded.resize(needed, bf16::ZERO);

        for first in within.clone().step_by(piece as usize) {
            let end = within.end.min(first + piece);
            let count = (end - first) as usize;
            let (full, rounded) = (&mut self.full[..count], &mut self.rounded[..count]);
            let blocks = full.par_chunks_mut(block as usize).zip(rounded.par_chunks_mut(block as usize));
            blocks.enumerate().for_each(|(number, (full, rounded))| {
                let start = first + number as u64 * block;
                full.fill(0.0);
                for run in parameter.slice.runs(rank, start..start + full.len() as u64) {
                    source(
                        run.logical as usize,
                        &mut full[(run.local - start) as usize..][..run.count as usize],
                    );
                }
                if rounds {
                    rounded.iter_mut().zip(full).for_each(|(half, full)| *half = bf16::from_f32(*full));
                }
            });
            for holding in &holdings {
                let (from, to) = (first.max(holding.within.start), end.min(holding.within.end));
                if from < to {
                    let (offset, part) =
                        (holding.offset(from), (from - first) as usize..(to - first) as usize);
                    if let Some(codec) = holding.codec {
                        let runs = full[part].par_chunks(BLOCK as usize).map(|run| codec.encode(run));
                        executor.write(offset, &runs.collect::<Vec<_>>().concat())?;
                        continue;
                    }
                    match holding.dtype {
                        DType::Bf16 => executor.write(offset, &rounded[part])?,
                        DType::F32 => executor.write(offset, &full[part])?,
                        DType::I32 | DType::E4m3 | DType::E5m2 => unreachable!("state is F32 or BF16"),
                    }
                }
            }
        }
        Ok(())
    }
}

/// Standard normal numbers to repeat. Their count is a prime, so that a matrix's rows differ.
pub(crate) struct Normals(Vec<f32>);

impl Normals {
    const COUNT: usize = 1_000_003;

    pub(crate) fn draw(seed: u64) -> Self {
        let mut normals = vec![0.0; Self::COUNT];
        Key::new(seed, "normals").normals(0, 1.0, &mut normals);
        Self(normals)
    }

    pub fn times(self, factor: f32) -> Self {
        Normals(self.0.into_iter().map(|normal| factor * normal).collect())
    }

    fn fill(&self, first: usize, std: f32, out: &mut [f32]) {
        let start = first % Self::COUNT;
        let (head, rest) = out.split_at_mut(out.len().min(Self::COUNT - start));
        let later = rest.chunks_mut(Self::COUNT).map(|part| (part, &self.0[..]));
        for (part, normals) in [(head, &self.0[start..])].into_iter().chain(later) {
            part.iter_mut().zip(normals).for_each(|(value, normal)| *value = std * normal);
        }
    }
}

/// A parameter's initial values, which depend on the seed, its name and each element's index alone.
pub(crate) fn initial_values(parameter: &Parameter, seed: u64, drawn: Option<&Normals>) -> impl Source {
    let (init, key) = (parameter.init, Key::new(seed, &parameter.name));
    move |first: usize, out: &mut [f32]| match init {
        Init::Constant { value } => out.fill(value),
        Init::Uniform { bound } => {
            let unit = |index: u64| (key.bits(index) >> 40) as f32 / (1 << 23) as f32 - 1.0;
            (first as u64..).zip(out).for_each(|(index, value)| *value = bound * unit(index));
        }
        Init::Normal { std } => {
            if let Some(drawn) = drawn {
                return drawn.fill(key.bits(0) as usize % Normals::COUNT + first, std, out);
            }
            key.normals(first, std, out);
        }
    }
}

pub(crate) fn file_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::Bf16 => Dtype::BF16,
        DType::I32 => Dtype::I32,
        DType::E4m3 => Dtype::F8_E4M3,
        DType::E5m2 => Dtype::F8_E5M2,
    }
}

/// Hands `sink` the bytes of a rank's holding, in order and without padding.
pub(crate) fn download(
    executor: &mut Executor,
    parameter: &Parameter,
    holding: &Holding,
    mut sink: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let size = holding.dtype.bytes();
    holding.within.clone().step_by(PIECE as usize).try_for_each(|first| {
        let end = holding.within.end.min(first + PIECE);
        let bytes =
            executor.device(|device| device.read(holding.offset(first), holding.bytes(end - first)))?;
        let bytes = decoded(holding.codec, &bytes);
        let mut runs = parameter.slice.runs(executor.rank, first..end);
        runs.try_for_each(|run| {
            sink(&bytes[((run.local - first) * size) as usize..][..(run.count * size) as usize])
        })
    })
}

/// How the ranks' holdings make up a logical tensor.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Assembly {
    /// Each element is with its owner.
    Owned,
    /// Each is the sum of all that ranks keep of it.
    Summed,
}

/// The logical tensor, on every rank.
pub(crate) fn assemble(
    ranks: &mut Ranks,
    parameter: &Parameter,
    role: BaseRole,
    how: Assembly,
) -> Result<Vec<f32>> {
    let body = ranks.local[0].body.clone();
    let holding = |rank| match how {
        Assembly::Owned => Holding::owned(&body, parameter, role, rank),
        Assembly::Summed => Holding::kept(&body, parameter, role, rank),
    };
    let what = format!("{role:?} of {}", parameter.name);
    let parts = ranks.each(&what, |executor| {
        let mut part = Vec::new();
        if let Some(holding) = holding(executor.rank) {
            download(executor, parameter, &holding, |bytes| {
                part.extend_from_slice(bytes);
                Ok(())
            })?;
        }
        Ok(part)
    })?;
    let whole = ranks.combine(&what, parts, |parts| {
        // Adding to negative zero changes no number, not even a zero's sign.
        let (mut values, mut terms) = (vec![-0.0f32; parameter.elements() as usize], Vec::new());
        for (rank, bytes) in (0..).zip(parts) {
            let Some(Holding { within, dtype, .. }) = holding(rank) else { continue };
            let (stored, mut read) = (StoredTensor { dtype: file_dtype(dtype), shape: &[], bytes }, 0);
            for run in parameter.slice.runs(rank, within) {
                for values in values[run.logical as usize..][..run.count as usize].chunks_mut(BLOCK as usize)
                {
                    terms.resize(values.len(), 0.0);
                    stored.read(read, &mut terms);
                    values.iter_mut().zip(&terms).for_each(|(value, term)| *value += term);
                    read += terms.len();
                }
            }
        }
        bytemuck::cast_slice(&values).to_vec()
    })?;
    Ok(floats(&whole).collect())
}
