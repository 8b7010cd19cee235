//! Keeps outputs away from inputs, however their paths are spelled or linked.

use std::path::{Component, Path, PathBuf};

use crate::{Error, Result};

/// Refuses an `output` that is `input`, holds it or lies inside it. The output need not exist yet.
/// An input that is neither a file nor a folder, such as a pipe or a hub id, has nothing to lose.
pub fn keep_input(output: &Path, input: &Path) -> Result<()> {
    let Ok(source) = input.canonicalize() else { return Ok(()) };
    if !source.is_file() && !source.is_dir() {
        return Ok(());
    }
    // A link has two places, its own and its target's. The files of a model in the hub's cache are all links.
    let (places, sources) = ([resolve(output, 0), beside(output)], [source.clone(), beside(input)]);
    let any = |test: fn(&Path, &Path) -> bool| places.iter().any(|at| sources.iter().any(|of| test(at, of)));
    let entries = || source.read_dir().into_iter().flatten().flatten();
    let shown = input.display();
    let cause = if any(|at, of| at == of) || is_same_file(output, input) {
        "this is an input, and would be overwritten".into()
    } else if any(|at, of| of.starts_with(at)) {
        format!("this holds the input {shown}, which must stay as it is")
    } else if output.is_file() && any(|at, of| at.starts_with(of)) {
        format!("this is part of the input {shown}, and would be overwritten")
    } else if any(|at, of| at.starts_with(of)) {
        format!("this lies inside the input {shown}, which must stay as it is")
    } else if entries().any(|entry| is_same_file(output, &entry.path())) {
        format!("the input {shown} links to this, and would be overwritten")
    } else {
        return Ok(());
    };
    Err(Error::file(output, format!("{cause}; name another place")))
}

/// The absolute path without links, as it would be once its missing folders were made.
fn resolve(path: &Path, links: u32) -> PathBuf {
    const MOST_LINKS: u32 = 40;
    let mut resolved = PathBuf::new();
    for part in std::path::absolute(path).unwrap_or_else(|_| path.to_owned()).components() {
        if part == Component::ParentDir {
            resolved.pop();
            continue;
        }
        resolved.push(part);
        if let Ok(real) = resolved.canonicalize() {
            resolved = real;
        } else if let Some(target) = resolved.read_link().ok().filter(|_| links < MOST_LINKS) {
            resolved = resolve(&resolved.with_file_name("").join(target), links + 1);
        }
    }
    resolved
}

/// As `resolve`, but a link at the end is not followed.
fn beside(path: &Path) -> PathBuf {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => resolve(&Path::new(".").join(parent), 0).join(name),
        _ => resolve(path, 0),
    }
}

/// Hard links included.
#[cfg(unix)]
fn is_same_file(a: &Path, b: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(a).is_some_and(|a| Some(a) == identity(b))
}

#[cfg(not(unix))]
fn is_same_file(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

/// The way from the folder `from` to `to`. Both are canonical.
pub(crate) fn relative(from: &Path, to: &Path) -> PathBuf {
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    from.components().skip(shared).map(|_| Component::ParentDir).chain(to.components().skip(shared)).collect()
}
