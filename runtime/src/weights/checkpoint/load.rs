//! Reads a checkpoint's logical tensors under any layout. A process opens only the files that hold what its ranks keep,
//! and all processes have checked theirs before any arena is written.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use shardwright_plan::{BaseRole, Body};

use super::cut::{Cut, Stretch};
use super::{Checkpoint, Contents, Entry, MOMENTUM, Origin};
use crate::PlanInternals;
use crate::execute::ranks::Ranks;
use crate::execute::state::{Assembly, Source, Uploader, assemble, kept};
use crate::files::checksum::damaged;
use crate::files::manifest::{Kind, MANIFEST};
use crate::files::tensors::{StoredTensor, TensorFiles};
use crate::weights::pretrained::{Finder, Loading, new_parts, optional_part, verdict};
use crate::weights::vocabulary::NewTokens;
use crate::{Error, Plan, Result};

/// One kind of a checkpoint's tensors.
pub(super) struct Saved<'a> {
    checkpoint: &'a Checkpoint,
    kind: Kind,
    pub(super) cuts: BTreeMap<String, Cut>,
    /// Those that have been verified, by rank.
    files: BTreeMap<u32, TensorFiles>,
    /// The shapes of those that the base model holds.
    inherited: BTreeMap<String, Vec<usize>>,
    base: TensorFiles,
}

impl<'a> Saved<'a> {
    pub(super) fn open(checkpoint: &'a Checkpoint, kind: Kind) -> Result<Self> {
        let (cuts, files) = match &checkpoint.manifest.shards {
            Some(shards) => (shards.get(&kind).cloned().unwrap_or_default(), BTreeMap::new()),
            None => {
                let file = TensorFiles::open([checkpoint.verified(&kind.file(None))?])?;
                let cut = |name: &str| {
                    file.get(name).map(|stored| (name.into(), Cut::whole(stored.dtype, stored.shape)))
                };
                (file.names().filter_map(cut).collect::<BTreeMap<_, _>>(), [(0, file)].into())
            }
        };
        let inherited = if kind == Kind::Weights {
            checkpoint.manifest.origin.inherited.clone()
        } else {
            BTreeMap::new()
        };
        match cuts.iter().find(|(_, cut)| !cut.is_sound()) {
            Some((name, _)) => Err(damaged(
                &checkpoint.path.join(MANIFEST),
                &format!("`{name}` has an impossible shape or type"),
            )),
            None => Ok(Self { checkpoint, kind, cuts, files, inherited, base: TensorFiles::default() }),
        }
    }

    /// Finds the base model, if it holds any of the tensors. Returns the checkpoint's origin, with the place where it was.
    pub(super) fn open_base(&mut self, given: Option<&Path>) -> Result<Origin> {
        let (path, mut origin) = (&self.checkpoint.path, self.checkpoint.manifest.origin.clone());
        if let Some(base) = origin.base.as_mut().filter(|_| !self.inherited.is_empty()) {
            (*base, self.base) = base.open(path, given, "this checkpoint holds only what LoRA changed")?;
        }
        Ok(origin)
    }

    pub(super) fn shape(&self, name: &str) -> Option<Vec<usize>> {
        self.cuts.get(name).map(Cut::shape).or_else(|| self.inherited.get(name).cloned())
    }

    /// Opens and checks the files that hold these elements of these tensors.
    pub(super) fn verify<'n>(&mut self, wanted: impl Iterator<Item = (&'n str, Range<u64>)>) -> Result<()> {
        for (name, range) in wanted {
            let Some(cut) = self.cuts.get(name) else { continue };
            let range = range.start..range.end.min(cut.elements());
            for Stretch { rank, stored } in cut.stretches(range) {
                let file = || self.kind.file(Some(rank));
                if !self.files.contains_key(&rank) {
                    self.files.insert(rank, TensorFiles::open([self.checkpoint.verified(&file())?])?);
                }
                let holds = |found: StoredTensor| {
                    found.dtype == cut.dtype && found.shape.iter().product::<usize>() as u64 >= stored.end
                };
                if !self.files[&rank].get(name).is_some_and(holds) {
                    let cause = format!("this file lacks its part of `{name}`");
                    return Err(damaged(&self.checkpoint.path.join(file()), &cause));
                }
            }
        }
        Ok(())
    }

    /// Elements that have been verified, in order.
    fn pieces(&self, name: &str, range: Range<u64>) -> impl Iterator<Item = StoredTensor<'_>> {
        self.cuts[name].stretches(range).map(move |Stretch { rank, stored }| {
            let whole = self.files[&rank].get(name).expect("`verify` found it");
            let size = whole.dtype.bitsize() / 8;
            let bytes = &whole.bytes[stored.start as usize * size..stored.end as usize * size];
            StoredTensor { bytes, shape: &[], ..whole }
        })
    }

    /// Fills `out` with verified elements from `first` on.
    fn read(&self, name: &str, first: usize, mut out: &mut [f32]) {
        for piece in self.pieces(name, first as u64..(first + out.len()) as u64) {
            let (filled, rest) = out.split_at_mut(piece.bytes.len() * 8 / piece.dtype.bitsize());
            piece.read(0, filled);
            out = rest;
        }
    }

    /// Reads a tensor: the verified elements of one of its own, or one of the base model's.
    pub(super) fn source<'s>(&'s self, name: &'s str) -> Result<Box<dyn Source + 's>> {
        let (Some(shape), manifest) = (self.inherited.get(name), &self.checkpoint.manifest) else {
            return Ok(Box::new(move |first: usize, out: &mut [f32]| self.read(name, first, out)));
        };
        let at = manifest.parameters.iter().position(|parameter| parameter == name);
        let found = manifest.hugging_face.as_ref().ok().zip(at).and_then(|(mapping, at)| {
            let mut finder = Finder::new(&self.base, mapping, false);
            let source = finder.find(name, mapping.tensors.get(at)?.clone(), shape);
            finder.faults.is_empty().then_some(source)
        });
        found.ok_or_else(|| Error::file(&self.checkpoint.path, format!("the base model lacks `{name}`")))
    }

    /// Drops the heads that the plan's role lacks, and returns those that it has and the checkpoint lacks.
    fn fit_heads(&mut self, body: &Body, entries: &mut Vec<Entry>) -> Vec<&'static str> {
        let (is_critic, has_mtp) = (body.task.rule.is_value(), body.task.mtp.is_some());
        let unused = [("lm.", is_critic), ("value.", !is_critic), ("mtp.", !has_mtp)];
        let is_used = |name: &str| !unused.iter().any(|&(prefix, unused)| unused && name.starts_with(prefix));
        self.cuts.retain(|name, _| is_used(name));
        self.inherited.retain(|name, _| is_used(name));
        let new = new_parts(body, |at| self.shape(&body.state.parameters[at].name).is_some());
        entries.retain(|entry| !optional_part(&entry.name).is_some_and(|head| new.contains(&head)));
        new
    }

    fn faults(&self, entries: &[Entry], new_tokens: &NewTokens) -> Vec<String> {
        let fault = |Entry { name, parameter, .. }: &Entry| {
            let Some(found) = self.shape(name) else { return Some(format!("`{name}` is missing")) };
            let needed = new_tokens.stored_shape(parameter, found.first().copied());
            (found != needed).then(|| format!("`{name}` has shape {found:?}, but the plan needs {needed:?}"))
        };
        let names: BTreeSet<_> = entries.iter().map(|entry| &entry.name).collect();
        let extra = self.cuts.keys().chain(self.inherited.keys()).filter(|name| !names.contains(name));
        entries
            .iter()
            .filter_map(fault)
            .chain(extra.map(|name| format!("`{name}` has no place in the plan")))
            .collect()
    }
}

type Set<'a> = (Saved<'a>, Vec<Entry<'a>>);

impl Checkpoint {
    /// Writes the saved tensors to the arenas, once all of them are known to fit. Weights alone may be another role's; the
    /// heads that they lack are returned, and left as they are. Also returns the origin of the weights under this plan.
    pub(crate) fn restore(
        &self,
        ranks: &mut Ranks,
        plan: &Plan,
        contents: Contents,
        loading: &Loading,
    ) -> Result<(Vec<&'static str>, Origin)> {
        let (body, local): (_, Vec<_>) =
            (plan.body(), ranks.local.iter().map(|executor| executor.rank).collect());
        // A resumed run has had its new tokens since it started.
        let new_tokens =
            if contents == Contents::Weights { &loading.new_tokens } else { &NewTokens::default() };
        let open = || {
            let (mut sets, new) = self.sets(body, contents)?;
            let faults = sets.iter().flat_map(|(saved, entries)| saved.faults(entries, new_tokens)).collect();
            let differences =
                if loading.allow_change { Vec::new() } else { plan.differences_from_spec(self.spec()) };
            verdict(self.path.display(), differences, faults)?;
            let origin = sets[0].0.open_base(loading.base.as_deref())?;
            for (saved, entries) in &mut sets {
                for Entry { name, parameter, roles } in entries {
                    let runs = local
                        .iter()
                        .flat_map(|&rank| parameter.slice.runs(rank, kept(body, parameter, roles, rank)));
                    // New rows are the mean of all the old ones.
                    let whole = new_tokens.change(name).then(|| 0..parameter.elements());
                    let ranges = runs.map(|run| run.logical..run.logical + run.count).chain(whole);
                    saved.verify(ranges.map(|range| (name.as_str(), range)))?;
                }
            }
            Ok((sets, new, origin))
        };
        let digest = || crc32fast::hash(format!("{:?}", (self.progress(), &self.manifest.files)).as_bytes());
        let (sets, new, mut origin) = ranks.agree("read the checkpoint", digest, open())?;

        let entries =
            sets.iter().flat_map(|(saved, entries)| entries.iter().map(move |entry| (saved, entry)));
        let sources = entries.map(|(saved, entry)| {
            let rows = saved.shape(&entry.name).map_or(0, |shape| shape[0]);
            Ok((entry, new_tokens.over(entry.parameter, rows, saved.source(&entry.name)?)))
        });
        let sources: Vec<_> = ranks.agree("read the base model", || 0, sources.collect())?;
        ranks.each("load the checkpoint", |executor| {
            let mut uploader = Uploader::default();
            for (entry, source) in &sources {
                uploader.tensor(executor, entry.parameter, entry.roles, source)?;
            }
            executor.finish()
        })?;
        origin.narrow(body, |name| new_tokens.change(name));
        origin.longest_seq = origin.longest_seq.max(self.manifest.envelope.layout.seq);
        Ok((new, origin))
    }

    /// As [`Self::restore`], for the parameters that train alone. The others must be those that the ranks hold, whose
    /// origin is `own`.
    pub(crate) fn restore_trained(
        &self,
        ranks: &mut Ranks,
        plan: &Plan,
        contents: Contents,
        own: &Origin,
    ) -> Result<()> {
        let (body, origin) = (plan.body(), &self.manifest.origin);
        let other_base = || Error::file(&self.path, "this checkpoint was trained on other frozen weights");
        let open = || {
            let (mut sets, new) = self.sets(body, contents)?;
            let faults =
                sets.iter().flat_map(|(saved, entries)| saved.faults(entries, &NewTokens::default()));
            let faults = faults.chain(new.iter().map(|part| format!("it has no {part}"))).collect();
            verdict(self.path.display(), plan.differences_from_spec(self.spec()), faults)?;
            let [ours, theirs] =
                [own, origin].map(|origin| origin.base.as_ref().map(|base| &base.fingerprint));
            if !origin.inherited.keys().all(|name| ours == theirs && own.inherited.contains_key(name)) {
                return Err(other_base());
            }
            for (saved, entries) in &mut sets {
                entries.retain(|entry| !saved.inherited.contains_key(&entry.name));
                saved.verify(
                    entries.iter().map(|entry| (entry.name.as_str(), 0..entry.parameter.elements())),
                )?;
            }
            Ok(sets)
        };
        let sets = ranks.agree("read the checkpoint", || 0, open())?;
        let entries =
            sets.iter().flat_map(|(saved, entries)| entries.iter().map(move |entry| (saved, entry)));
        let (trained, frozen): (Vec<_>, Vec<_>) =
            entries.partition(|(_, entry)| entry.parameter.training.is_some());
        for (saved, Entry { name, parameter, .. }) in frozen {
            let mut values = vec![0.0; parameter.elements() as usize];
            saved.read(name, 0, &mut values);
            if values != assemble(ranks, parameter, BaseRole::Weights, Assembly::Owned)? {
                return Err(other_base());
            }
        }
        ranks.each("load the checkpoint", |executor| {
            let mut uploader = Uploader::default();
            for (saved, entry) in &trained {
                uploader.tensor(executor, entry.parameter, entry.roles, saved.source(&entry.name)?)?;
            }
            executor.finish()
        })?;
        Ok(())
    }

    /// The weights first, and the optional parts that they lack.
    fn sets<'a>(&'a self, body: &'a Body, contents: Contents) -> Result<(Vec<Set<'a>>, Vec<&'static str>)> {
        let kinds =
            Kind::ALL.into_iter().filter(|&kind| kind == Kind::Weights || contents == Contents::Everything);
        let mut sets = kinds
            .map(|kind| Ok((Saved::open(self, kind)?, kind.entries(body))))
            .collect::<Result<Vec<_>>>()?;
        if let [_, (saved, entries)] = &sets[..]
            && let was = saved.cuts.keys().any(|name| name.ends_with(MOMENTUM))
            && was != entries.iter().any(|entry| entry.name.ends_with(MOMENTUM))
        {
            let name = if was { "Muon" } else { "AdamW" };
            return Err(Error::file(
                &self.path,
                format!("this run uses {name}; to change the optimizer, start a new run from its weights"),
            ));
        }
        let new = match &mut sets[..] {
            [(saved, entries)] if contents == Contents::Weights => saved.fit_heads(body, entries),
            _ => Vec::new(),
        };
        Ok((sets, new))
    }
}
