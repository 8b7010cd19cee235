//! Saved weights. `tinker://MODEL/KIND/NAME` is the folder `MODEL/KIND/NAME`, which holds an ordinary checkpoint, and all that
//! the server knows of it is in that checkpoint.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardwright_runtime::{Checkpoint, CheckpointInternals, OutputLock};

use crate::base::now;
use crate::base::refusal::{Answer, Kind, Refusal, require};
use crate::engine::job::Lora;

pub const TRAINING: &str = "weights";
pub const SAMPLING: &str = "sampler_weights";

/// Each part is one file name, which is not hidden.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    model: String,
    kind: &'static str,
    name: String,
}

fn check_name(name: &str) -> Answer<()> {
    let is_odd = |c: char| c.is_control() || "/\\".contains(c);
    require((1..=200).contains(&name.len()) && !name.starts_with('.') && !name.contains(is_odd), || {
        format!("{name:?} cannot be a name, which has from 1 to 200 bytes, no slash, and no dot at its start")
    })
}

impl Address {
    pub fn new(model: &str, kind: &str, name: &str) -> Answer<Self> {
        let unknown = || Refusal::invalid(format!("{kind:?} is neither `{TRAINING}` nor `{SAMPLING}`"));
        let kind = [TRAINING, SAMPLING].into_iter().find(|own| *own == kind).ok_or_else(unknown)?;
        check_name(model).and(check_name(name))?;
        Ok(Address { model: model.into(), kind, name: name.into() })
    }

    pub fn parse(path: &str) -> Answer<Self> {
        match path.strip_prefix("tinker://").map(|rest| Vec::from_iter(rest.split('/'))).as_deref() {
            Some([model, kind, name]) => Self::new(model, kind, name),
            _ => Err(Refusal::invalid(format!("{path:?} is not of the form tinker://MODEL/{TRAINING}/NAME"))),
        }
    }

    pub fn kind(&self) -> &'static str {
        self.kind
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tinker://{}/{}/{}", self.model, self.kind, self.name)
    }
}

/// What a model was created with.
#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub lora: Lora,
    pub metadata: Value,
}

/// Times are in seconds since 1970.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub run: Run,
    pub metadata: Value,
    pub saved_at: i64,
    pub expires_at: Option<i64>,
}

impl Record {
    pub fn settings(&self) -> Value {
        json!({ "served": self })
    }
}

pub struct Store {
    lock: OutputLock,
}

fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}

impl Store {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        anyhow::ensure!(folder.to_str().is_some(), "the name of {} is not UTF-8", folder.display());
        Ok(Store { lock: OutputLock::take(folder)? })
    }

    pub fn folder(&self, Address { model, kind, name }: &Address) -> PathBuf {
        self.lock.as_ref().join(model).join(kind).join(name)
    }

    pub fn read(&self, address: &Address) -> Answer<Record> {
        let found = Checkpoint::find(self.folder(address))?;
        let record = found.and_then(|found| Record::deserialize(&found.run_settings()?["served"]).ok());
        record.ok_or_else(|| Refusal::new(Kind::Unknown, format!("nothing is saved at {address}")))
    }

    /// A model's, the oldest first.
    pub fn list(&self, model: &str) -> Answer<Vec<(Address, Record)>> {
        check_name(model)?;
        let of_kind = |kind| {
            let all = names(&self.lock.as_ref().join(model).join(kind));
            all.filter_map(move |name| Address::new(model, kind, &name).ok())
        };
        let addresses = [TRAINING, SAMPLING].into_iter().flat_map(of_kind);
        let mut all = Vec::from_iter(
            addresses.filter_map(|address| Some((address.clone(), self.read(&address).ok()?))),
        );
        all.sort_by(|a, b| (a.1.saved_at, &a.0.name).cmp(&(b.1.saved_at, &b.0.name)));
        Ok(all)
    }

    pub fn list_all(&self) -> Vec<(Address, Record)> {
        names(self.lock.as_ref()).flat_map(|model| self.list(&model).unwrap_or_default()).collect()
    }

    /// Only the files that a server saved. A kill during an overwrite leaves two checkpoints.
    pub fn remove(&self, address: &Address) -> Answer<()> {
        let folder = self.folder(address);
        self.read(address)?;
        while self.read(address).is_ok() {
            Checkpoint::open(&folder)?.remove()?;
        }
        // It stays if anything else is in it.
        _ = fs::remove_dir(folder);
        Ok(())
    }

    pub fn remove_expired(&self) -> Answer<()> {
        let mut expired =
            self.list_all().into_iter().filter(|(_, own)| own.expires_at.is_some_and(|at| at <= now()));
        expired.try_for_each(|(address, _)| self.remove(&address))
    }
}

#[cfg(test)]
mod tests {
    use super::Address;

    #[test]
    fn no_path_leaves_the_folder() {
        let good = "tinker://a:train:0/weights/step 10.é";
        assert_eq!(Address::parse(good).unwrap().to_string(), good);
        for bad in [
            "../weights/a",
            "a/weights/..",
            "a/../a",
            "/weights/a",
            "a/weights/",
            "a/weights/b/c",
            "a/weights/b\0",
        ] {
            assert!(Address::parse(&format!("tinker://{bad}")).is_err(), "{bad}");
        }
        assert!(Address::new("a", "weights", "/etc").is_err() && Address::parse("a/weights/b").is_err());
    }
}
