//! The library's plan: the runtime's own, opened with the compiler at hand so that an outdated one still runs.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use shardwright_plan::{MAX_FILE_BYTES, Opened};
use shardwright_runtime::{self as runtime, Error, Language, PlanInternals, Result};
use shardwright_spec::{Family, Model, hf};

use crate::compiler;

const LANGUAGE: Language = Language {
    differences_from_spec: |own, other| differences(own, model(other)),
    differences_from_config: |own, config| {
        let families = [hf::families(), family(own).as_slice()].concat();
        let imported =
            hf::import_as(&families, "model", &serde_json::Value::from(config.clone()).to_string());
        let unknown = |cause| format!("its config.json is of a model that no spec computes: {cause}");
        differences(own, imported.map(|imported| imported.spec.model).map_err(unknown))
    },
    carried_keys: |spec, own, source| hf::carried_keys(family(spec).as_ref(), own, source),
    sampler: |envelope, body| compiler::compile_sampler(envelope, body).map_err(|cause| cause.to_string()),
};

fn model(spec: &str) -> Result<Model, String> {
    let parsed = shardwright_spec::parse("the spec", spec);
    parsed.map(|spec| spec.model).map_err(|cause| format!("the spec cannot be read: {cause}"))
}

fn family(spec: &str) -> Option<Family> {
    model(spec).ok()?.family
}

/// A model that cannot be read is not known to be the same.
fn differences(own: &str, other: Result<Model, String>) -> Vec<String> {
    model(own).and_then(|own| Ok(own.differences(&other?))).unwrap_or_else(|cause| vec![cause])
}

/// A compiled training step. Clones share one copy.
#[derive(Clone, Debug)]
pub struct Plan {
    plan: runtime::Plan,
    migrated: bool,
}

impl Plan {
    /// Reads a file that `shardwright compile` wrote. One from an older version is compiled again from the spec and
    /// layout that it holds, and the file stays as it is. A plan holds code: trust it as you would a program.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let read =
            File::open(path).and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map_err(|cause| Error::Io { path: path.into(), cause })?;
        Self::from_bytes(&bytes).map_err(|cause| Error::Plan(format!("{}: {cause}", path.display())))
    }

    /// As [`Plan::load`], from the file's contents.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match shardwright_plan::Plan::from_bytes(bytes).map_err(|cause| Error::Plan(cause.to_string()))? {
            Opened::Current(plan) => Self::from_compiled(*plan),
            Opened::Outdated { envelope, body_version } => {
                let plan = compiler::migrate(&envelope).map_err(|cause| {
                    Error::Plan(format!(
                        "the plan is from an older Shardwright (body version {body_version}), and cannot be \
                         compiled again: {cause}"
                    ))
                })?;
                Ok(Self { migrated: true, ..Self::from_compiled(plan)? })
            }
        }
    }

    /// Whether it came from an older version and was compiled again, so that its kernels and memory may differ, and if it
    /// no longer fitted, its means of saving memory.
    pub fn migrated(&self) -> bool {
        self.migrated
    }
}

impl PlanInternals for Plan {
    fn unverified(plan: shardwright_plan::Plan) -> Self {
        Self { plan: LANGUAGE.attach_to(runtime::Plan::unverified(plan)), migrated: false }
    }
}

impl AsRef<runtime::Plan> for Plan {
    fn as_ref(&self) -> &runtime::Plan {
        &self.plan
    }
}

impl std::ops::Deref for Plan {
    type Target = runtime::Plan;

    fn deref(&self) -> &runtime::Plan {
        &self.plan
    }
}
