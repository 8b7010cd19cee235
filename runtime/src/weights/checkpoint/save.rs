//! Fills a checkpoint that is not yet published. Each element is written once, by the rank that owns it; the leader
//! adds the manifest once every rank's files are on the disk. Files are written straight from the arenas, or by a thread
//! from copies in host memory.

use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde_json::Value;
use shardwright_plan::{Body, Codec, Parameter};

use super::cut::Cut;
use super::{Entry, Manifest, Origin, Progress};
use crate::PlanInternals;
use crate::base::plan::shape;
use crate::execute::background::BackgroundTask;
use crate::execute::executor::Executor;
use crate::execute::ranks::Ranks;
use crate::execute::snapshot::Snapshot;
use crate::execute::state::{Holding, decoded, download, file_dtype};
use crate::files::checksum::{self, Checksum, Files};
use crate::files::disk;
use crate::files::history::Lineage;
use crate::files::manifest::{Header, Kind, MANIFEST};
use crate::files::names::CONFIG;
use crate::files::store::Pending;
use crate::files::tensors::TensorWriter;
use crate::weights::companions::Companions;
use crate::{Error, Plan, Result};

const WRITE: &str = "write the checkpoint";

/// Takes the checkpoint that the leader has begun in `folder`, and returns it with its path as this process sees it.
pub(crate) fn share(
    ranks: &Ranks,
    folder: &Path,
    pending: Result<Option<Pending>>,
) -> Result<(Option<Pending>, PathBuf)> {
    let pending = ranks.agree("begin a checkpoint", || 0, pending)?;
    let name = pending.as_ref().and_then(|pending| pending.path().file_name()).unwrap_or_default();
    let name =
        ranks.combine("name the checkpoint", vec![Vec::new()], |_| name.as_encoded_bytes().to_vec())?;
    let partial = folder.join(&*String::from_utf8_lossy(&name));
    let unseen = "rank 0's files do not show here; save into a folder that all ranks share";
    let seen = if partial.is_dir() { Ok(()) } else { Err(Error::file(folder, unseen)) };
    ranks.agree("find the checkpoint", || 0, seen).map(|()| (pending, partial))
}

type TensorHeader = Vec<(String, Dtype, Vec<usize>)>;

/// One rank's file of one kind.
struct Shard<'a> {
    kind: Kind,
    name: String,
    header: TensorHeader,
    holdings: Vec<(&'a Parameter, Holding)>,
}

impl<'a> Shard<'a> {
    /// A rank that owns nothing has no file, but for rank 0, whose weights mark the folder as a checkpoint.
    fn all(body: &'a Body, origin: &Origin, rank: u32) -> impl Iterator<Item = Self> {
        let sharded = body.mesh.ranks() > 1;
        Kind::ALL.into_iter().filter_map(move |kind| {
            let owned = kind.own_entries(body, origin).filter_map(|Entry { name, parameter, roles }| {
                let holding = Holding::owned(body, parameter, roles[0], rank)?;
                let count: u64 =
                    parameter.slice.runs(rank, holding.within.clone()).map(|run| run.count).sum();
                let shape = if sharded { vec![count as usize] } else { shape(parameter) };
                (count > 0).then_some(((name, file_dtype(holding.dtype), shape), (parameter, holding)))
            });
            let (header, holdings): (Vec<_>, _) = owned.unzip();
            let name = kind.file(sharded.then_some(rank));
            (rank == 0 || !header.is_empty()).then_some(Shard { kind, name, header, holdings })
        })
    }

    fn write(self, executor: &mut Executor, folder: &Path) -> Result<(String, Checksum)> {
        let (mut writer, mut non_finite) =
            (TensorWriter::create(folder.join(&self.name), self.header)?, false);
        for (parameter, holding) in &self.holdings {
            download(executor, parameter, holding, |bytes| {
                non_finite |= self.kind == Kind::Weights && has_non_finite(file_dtype(holding.dtype), bytes);
                writer.write(bytes)
            })?;
        }
        finish(self.name, writer, non_finite)
    }
}

fn finish(name: String, writer: TensorWriter, non_finite: bool) -> Result<(String, Checksum)> {
    let mut checksum = writer.finish()?;
    checksum.non_finite = non_finite;
    Ok((name, checksum))
}

/// FP32 and BF16 have their exponent in the same place, and all its bits are set in a NaN or an infinity.
fn has_non_finite(dtype: Dtype, bytes: &[u8]) -> bool {
    let is_full = |top: u16| top & 0x7f80 == 0x7f80;
    match dtype {
        Dtype::BF16 => {
            bytes.as_chunks().0.iter().fold(false, |any, &half| any | is_full(u16::from_le_bytes(half)))
        }
        _ => bytes
            .as_chunks()
            .0
            .iter()
            .fold(false, |any, &word| any | is_full((u32::from_le_bytes(word) >> 16) as u16)),
    }
}

/// Returns all ranks' files, in the leader.
pub(crate) fn write_tensors(ranks: &mut Ranks, body: &Body, origin: &Origin, folder: &Path) -> Result<Files> {
    let written = ranks.each(WRITE, |executor| {
        Shard::all(body, origin, executor.rank).map(|shard| shard.write(executor, folder)).collect()
    })?;
    list(ranks, written)
}

/// Takes the files of each local rank.
fn list(ranks: &Ranks, written: Vec<Files>) -> Result<Files> {
    let parts = written.iter().map(|files| serde_json::to_vec(files).expect("checksums are plain data"));
    let mut lists = Vec::new();
    ranks.combine("list the checkpoint", parts.collect(), |parts| {
        lists = parts.iter().map(|part| serde_json::from_slice::<Files>(part)).collect();
        Vec::new()
    })?;
    let lists = lists.into_iter().collect::<Result<Vec<_>, _>>();
    Ok(lists
        .map_err(|cause| Error::Job(format!("a rank listed no files: {cause}")))?
        .into_iter()
        .flatten()
        .collect())
}

/// A rank's files, and the host memory that holds their tensors end to end.
struct Staged {
    /// Each tensor with its codec.
    files: Vec<(Kind, String, TensorHeader, Vec<Option<Codec>>)>,
    ranges: Vec<Range<u64>>,
    snapshot: Snapshot,
}

impl Staged {
    fn reserve(executor: &mut Executor, body: &Body, origin: &Origin) -> Result<Self> {
        let (rank, mut files, mut ranges) = (executor.rank, Vec::new(), Vec::new());
        for Shard { kind, name, header, holdings } in Shard::all(body, origin, rank) {
            ranges.extend(holdings.iter().flat_map(|(parameter, holding)| holding.ranges(parameter, rank)));
            files.push((kind, name, header, holdings.iter().map(|(_, holding)| holding.codec).collect()));
        }
        let size = ranges.iter().map(|range| (range.end - range.start) as usize).sum();
        Ok(Staged { files, ranges, snapshot: Snapshot::of(executor, size)? })
    }

    fn write(self, folder: &Path) -> Result<Files> {
        let copy = self.snapshot.bytes();
        let mut rest = &copy[..];
        let write = |(kind, name, header, codecs): (Kind, String, TensorHeader, Vec<Option<Codec>>)| {
            let (mut writer, mut non_finite) =
                (TensorWriter::create(folder.join(&name), header.clone())?, false);
            for ((_, dtype, shape), codec) in header.into_iter().zip(codecs) {
                let count = shape.iter().product::<usize>();
                let count = codec.map_or(count, |codec| codec.words(count as u64) as usize);
                let (bytes, later) = rest.split_at(count * dtype.bitsize() / 8);
                let bytes = decoded(codec, bytes);
                non_finite |= kind == Kind::Weights && has_non_finite(dtype, &bytes);
                writer.write(&bytes)?;
                rest = later;
            }
            finish(name, writer, non_finite)
        };
        self.files.into_iter().map(write).collect()
    }
}

/// The thread that writes the local ranks' files.
pub(crate) struct Writing(BackgroundTask<Vec<Files>>);

impl Writing {
    /// Gets the host memory that `start` needs.
    pub(crate) fn reserve(ranks: &mut Ranks, body: &Body, origin: &Origin) -> Result<()> {
        ranks.each("reserve memory for saving", |executor| Staged::reserve(executor, body, origin)).map(drop)
    }

    /// Returns once the tensors are in host memory.
    pub(crate) fn start(ranks: &mut Ranks, body: &Body, origin: &Origin, folder: PathBuf) -> Result<Self> {
        let copies = ranks.each("copy the checkpoint", |executor| {
            let staged = Staged::reserve(executor, body, origin)?;
            staged.snapshot.take(executor, &staged.ranges).map(|()| staged)
        })?;
        let write_all = move || copies.into_iter().map(|staged| staged.write(&folder)).collect();
        BackgroundTask::start(ranks, WRITE, write_all).map(Self)
    }

    pub(crate) fn is_done(&self) -> bool {
        self.0.is_done()
    }

    /// As `write_tensors`.
    pub(crate) fn finish(self, ranks: &Ranks) -> Result<Files> {
        list(ranks, self.0.finish(ranks)?)
    }
}

/// What a manifest says of the run, as it stood when its tensors were copied.
pub(crate) struct Record {
    pub(crate) progress: Progress,
    pub(crate) origin: Origin,
    pub(crate) settings: Option<Value>,
    pub(crate) eval_loss: Option<f64>,
}

/// Adds the companions and the manifest to the ranks' `files`, and makes the checkpoint the folder's latest.
pub(crate) fn publish(
    pending: Pending,
    mut files: Files,
    plan: &Plan,
    Record { progress, mut origin, settings, eval_loss }: Record,
    companions: Companions,
    lineage: &mut Lineage,
) -> Result<()> {
    let (folder, body) = (pending.path(), plan.body());
    let non_finite = files.values().any(|file| file.non_finite);
    if non_finite && pending.header.follows_finite {
        let cause =
            "some weights are not finite, so they are not saved, and the last checkpoint stays the latest";
        return Err(Error::Request(cause.into()));
    }
    let (written, config) = companions.write(folder, false)?;
    files.extend(written);
    files.insert(CONFIG.into(), disk::write_json(&folder.join(CONFIG), &config)?);

    let cut = |Entry { name, parameter, roles }| Some((name, Cut::of(body, parameter, roles[0])?));
    let cuts = |kind: Kind| (kind, kind.own_entries(body, &origin).filter_map(cut).collect());
    let shards = (plan.ranks() > 1).then(|| Kind::ALL.map(cuts).into());
    origin.base.iter_mut().for_each(|base| base.seen_from(folder));
    let name = pending.name(progress.step);
    let manifest = Manifest {
        header: Header { name: Some(name.clone()), eval_loss, non_finite, ..pending.header.clone() },
        progress,
        origin,
        settings,
        files,
        envelope: plan.envelope().clone(),
        parameters: body.state.parameters.iter().map(|parameter| parameter.name.clone()).collect(),
        hugging_face: body.hugging_face.clone(),
        shards,
    };
    let path = folder.join(MANIFEST);
    let text = serde_json::to_string_pretty(&manifest).map_err(|cause| Error::file(&path, cause))?;
    disk::write_file(&path, checksum::seal(&text).as_bytes())?;
    pending.publish(&name).map(|path| lineage.published(&path, &manifest.header))
}
