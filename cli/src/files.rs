//! Reads specs and plans, and writes files whole or not at all, never over an input, and over nothing else unasked.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use shardwright_driver::Plan;
use shardwright_planner::Overrides;
use shardwright_planner::gpu::Gpu;
use shardwright_runtime::text;
use shardwright_spec::{Diagnostics, Family, Included, Spec, hf, limits};

use crate::overrides::OverrideArgs;
use crate::terminal;

pub const PLAN_START: &[u8] = br#"{"format":"shardwright-plan""#;

/// The text of a spec or a config. A file that is too long to be one is not read to its end.
pub fn read_source(path: &Path) -> Result<String> {
    let (name, limit) = (path.display(), limits::SOURCE_BYTES);
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| name.to_string())?;
    ensure!(!bytes.starts_with(PLAN_START), "{name}: this is a plan; `shardwright explain` describes one");
    ensure!(bytes.len() <= limit, "{name}: a spec or a config has at most {limit} bytes, and this has more");
    Ok(text::decode(path, bytes)?)
}

type Include<'a> = &'a mut dyn FnMut(&str, &str) -> Result<Included, String>;

/// What `parse` makes of a file and of those that it includes, and the texts of all of them.
fn read_with_includes<T>(
    path: &Path,
    parse: impl FnOnce(&str, &str, Include) -> Result<T, Diagnostics>,
) -> Result<(T, Vec<String>)> {
    let (name, source) = (path.display().to_string(), read_source(path)?);
    ensure!(
        !source.trim_start().starts_with('{'),
        "{name}: this is JSON, not a spec; `shardwright import` writes a spec from a config.json"
    );
    // A file is known by its real path, and called by the first name that it was given.
    let mut names = BTreeMap::from_iter(path.canonicalize().map(|real| (real, name.clone())));
    let mut texts = vec![source.clone()];
    let mut include = |from: &str, name: &str| {
        let path = Path::new(from).with_file_name("").join(name);
        let real = path.canonicalize().with_context(|| path.display().to_string())?;
        ensure!(real.is_file(), "{} is not a file", path.display());
        let (origin, text) =
            (names.entry(real).or_insert(path.display().to_string()).clone(), read_source(&path)?);
        texts.push(text.clone());
        Ok(Included { origin, text })
    };
    let parsed =
        parse(&name, &source, &mut |from, name| include(from, name).map_err(|error| format!("{error:#}")))?;
    Ok((parsed, texts))
}

pub fn read_spec(path: &Path) -> Result<Spec> {
    let (spec, texts) =
        read_with_includes(path, |name, text, include| shardwright_spec::parse_with(name, text, include))?;
    // An included file may hold more than this spec needs.
    let headings = spec.idle_definitions().into_iter().filter_map(|text| text.split(['(', '{', ':']).next());
    for heading in headings.map(str::trim_end).filter(|heading| texts[0].contains(heading)) {
        terminal::notice(format_args!("{}: nothing names `{heading}`, so it has no effect", path.display()));
    }
    Ok(spec)
}

/// Those of a spec, or of a family's file, and of all that it includes.
pub fn read_texts(path: &Path) -> Result<Vec<String>> {
    let read = read_with_includes(path, |name, text, include| {
        Ok(shardwright_spec::parse_families(name, text, include).is_ok())
    });
    Ok(read?.1)
}

/// Those of the file that `--family` names, or else the library's.
pub fn read_families(path: Option<&Path>) -> Result<Vec<Family>> {
    let Some(path) = path else { return Ok(hf::families().into()) };
    Ok(read_with_includes(path, |name, text, include| shardwright_spec::parse_families(name, text, include))?
        .0)
}

/// A spec, its overrides, and the file of the GPU's profile if either names one. A spec's path is from its own folder.
pub fn read_spec_with(path: &Path, flags: &OverrideArgs) -> Result<(Spec, Overrides, Option<PathBuf>)> {
    with_overrides(read_spec(path)?, path, flags)
}

pub fn with_overrides(
    mut spec: Spec,
    path: &Path,
    flags: &OverrideArgs,
) -> Result<(Spec, Overrides, Option<PathBuf>)> {
    let families = flags.family.as_deref().map_or(Ok(Vec::new()), |path| read_families(Some(path)))?;
    if let Some(last) =
        families.last().filter(|_| !spec.model.family.as_ref().is_some_and(|own| families.contains(own)))
    {
        spec = spec.with_family(last)?;
    }
    let beside_spec = || spec.cluster.gpu.as_ref().map(|name| path.with_file_name("").join(name));
    let file = flags.gpu.as_ref().map(PathBuf::from).or_else(beside_spec).filter(|name| is_profile(name));
    let gpu_profile = file.as_deref().map(read_profile).transpose()?;
    Ok((flags.apply(spec)?, Overrides { gpu_profile, ..flags.overrides() }, file))
}

pub fn is_profile(name: &Path) -> bool {
    name.extension().is_some_and(|end| end == "json")
}

pub fn read_profile(path: &Path) -> Result<Gpu> {
    Gpu::parse(&read_source(path)?).with_context(|| path.display().to_string())
}

pub fn read_plan(path: &Path) -> Result<Plan> {
    let plan = Plan::load(path)?;
    if plan.migrated() {
        terminal::notice(format_args!(
            "{} is from an older Shardwright, so it is compiled again from the spec and layout that it holds, \
             with more recompute or other savings of memory if it needs them",
            path.display()
        ));
    }
    Ok(plan)
}

/// Refuses an output that holds anything, unless the user has allowed it.
pub fn keep_existing(output: &Path, force: bool) -> Result<()> {
    let holds_data = output.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
    ensure!(
        force || !holds_data,
        "{} exists; replace it with --force, or name another file",
        output.display()
    );
    Ok(())
}

/// As `keep_existing`, but a file that holds `bytes` already loses nothing.
pub fn keep_different(output: &Path, bytes: &[u8], force: bool) -> Result<()> {
    let same_length = output.metadata().is_ok_and(|file| file.is_file() && file.len() == bytes.len() as u64);
    keep_existing(output, force || (same_length && fs::read(output).is_ok_and(|held| held == bytes)))
}

/// Refuses an output, file or folder, that is one of the inputs, holds one or lies inside one, by whatever path.
pub fn keep_inputs<'a>(output: &Path, inputs: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    Ok(inputs.into_iter().try_for_each(|input| shardwright_runtime::keep_input(output, input))?)
}

/// Creates the folder that `path` is to be in, and returns it.
pub fn make_parent(path: &Path) -> std::io::Result<&Path> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref());
    fs::create_dir_all(parent).map(|()| parent)
}

/// Replaces a file by one rename. A link is followed, and a device or a pipe is written in place.
pub fn write(path: &Path, bytes: &[u8], force: bool) -> Result<()> {
    keep_different(path, bytes, force)?;
    let write = || {
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return fs::write(path, bytes);
        }
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        // Unlike a temporary file's, the permissions are those of any new file.
        let create = |path: &Path| fs::File::create_new(path);
        let mut file =
            tempfile::Builder::new().prefix(".shardwright-").make_in(make_parent(&target)?, create)?;
        file.write_all(bytes)?;
        file.persist(&target).map(drop).map_err(|error| error.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
