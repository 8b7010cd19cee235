//! Chooses one split of one subset among a data set's files, so that test data is never trained on unasked.

use std::collections::BTreeSet;

use super::files::ending;

/// Each split, with the words by which `datasets` knows it in a path.
const SPLITS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "val", "dev"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
/// The subset of the files at the top, and the one that a card names as its default.
pub(super) const DEFAULT: &str = "";

#[derive(Clone, Debug)]
pub(super) struct Member {
    /// From the data set's top.
    pub(super) path: String,
    pub(super) subset: String,
    pub(super) split: Option<String>,
}

fn split_of_word(word: &str) -> Option<&'static str> {
    SPLITS.iter().find(|(_, words)| words.contains(&&*word.to_lowercase())).map(|(split, _)| *split)
}

/// The split that a file's or a folder's name tells of. Shards keep a longer name, as in `train_sft-00000-of-00003`.
fn split_of(name: &str) -> Option<String> {
    let shards = name.split_once("-of-").and_then(|(start, _)| Some(start.rsplit_once('-')?.0));
    if let Some(own) =
        shards.filter(|own| own.split_once('_').is_some_and(|(a, _)| split_of_word(a).is_some()))
    {
        return Some(own.into());
    }
    name.rsplit(|c: char| !c.is_alphabetic()).find_map(split_of_word).map(String::from)
}

impl Member {
    /// Its subset is its folder, up to one that is named as a split.
    pub(super) fn named(path: &str) -> Self {
        let mut folders: Vec<_> = path.split('/').collect();
        let own = folders.pop().and_then(split_of);
        let at = folders.iter().position(|folder| split_of_word(folder).is_some());
        let split = at.and_then(|at| split_of(folders[at])).or(own);
        Self { path: path.into(), subset: folders[..at.unwrap_or(folders.len())].join("/"), split }
    }

    fn is_in_split(&self, name: &str) -> bool {
        self.split.as_deref() == Some(name)
    }
}

fn listed<'a>(names: impl Iterator<Item = &'a String>) -> String {
    const MOST: usize = 20;
    let names: Vec<_> = names.filter(|name| *name != DEFAULT).map(String::as_str).collect();
    names[..names.len().min(MOST)].join(", ") + if names.len() > MOST { ", ..." } else { "" }
}

/// The paths to read, and the names of their subset and split where there were others. `words` are what the user named.
pub(super) fn choose(
    mut members: Vec<Member>,
    words: &[&str],
    held_out: bool,
) -> Result<(Vec<String>, Vec<String>), String> {
    let is_split = |word| split_of_word(word).is_some() || members.iter().any(|file| file.is_in_split(word));
    let (subset, split) = match *words {
        _ if words.len() > 2 || words.contains(&"") => {
            return Err("after the name come `:SPLIT`, `:SUBSET` or `:SUBSET:SPLIT`".into());
        }
        [subset, split] => (Some(subset), Some(split)),
        [word] if is_split(word) => (None, Some(word)),
        _ => (words.first().copied(), None),
    };
    let chosen = [keep_subset(&mut members, subset)?, keep_split(&mut members, split, held_out)?];
    Ok((members.into_iter().map(|file| file.path).collect(), chosen.into_iter().flatten().collect()))
}

fn keep_subset(members: &mut Vec<Member>, named: Option<&str>) -> Result<Option<String>, String> {
    let subsets: BTreeSet<_> = members.iter().map(|file| file.subset.clone()).collect();
    let Some(name) = named else {
        if subsets.len() > 1 && !subsets.contains(DEFAULT) {
            let (names, first) = (listed(subsets.iter()), &members[0].subset);
            return Err(format!("it has the subsets {names}; add one to its name, such as `:{first}`"));
        }
        members.retain(|file| subsets.len() == 1 || file.subset == DEFAULT);
        return Ok(None);
    };
    let splits: BTreeSet<_> = members.iter().filter_map(|file| file.split.clone()).collect();
    // A folder is named by any part of its path, and then holds its subfolders.
    members.retain(|file| match subsets.contains(name) {
        true => file.subset == name,
        false => format!("/{}/", file.subset).contains(&format!("/{name}/")),
    });
    match listed(subsets.iter().chain(&splits)) {
        _ if !members.is_empty() => Ok(Some(name.into())),
        names if names.is_empty() => Err(format!("it has no subsets or splits, so no `{name}`")),
        names => Err(format!("it has no subset or split `{name}`, but has {names}")),
    }
}

fn keep_split(
    members: &mut Vec<Member>,
    named: Option<&str>,
    held_out: bool,
) -> Result<Option<String>, String> {
    let splits: BTreeSet<_> = members.iter().filter_map(|file| file.split.clone()).collect();
    let find = |name: &str| {
        let synonym = || {
            splits.iter().find(|own| split_of_word(own).is_some_and(|own| Some(own) == split_of_word(name)))
        };
        splits.get(name).or_else(synonym)
    };
    let names = listed(splits.iter());
    let split = match named {
        Some(name) if splits.is_empty() => return Err(format!("it has no splits, so no `{name}`")),
        Some(name) => find(name).ok_or_else(|| format!("it has no split `{name}`, but has {names}"))?,
        None if splits.len() <= 1 && (held_out || splits.iter().all(|split| split == "train")) => {
            return Ok(None);
        }
        None => {
            let first = members.iter().find(|file| file.split.is_some()).expect("there is a split");
            let is_alike = |file: &&Member| ending(file.path.as_ref()) == ending(first.path.as_ref());
            if let Some(other) = members.iter().filter(is_alike).find(|file| file.split.is_none()) {
                return Err(format!(
                    "{} is named as a split and {} is not; name the files to read, or add `:SPLIT` to its name",
                    first.path, other.path
                ));
            }
            let usual = if held_out { find("validation").or(find("test")) } else { find("train") };
            usual.or(splits.first().filter(|_| splits.len() == 1)).ok_or_else(|| {
                let last = splits.last().expect("there is a split");
                format!("it has the splits {names}; add one to its name, such as `:{last}`")
            })?
        }
    };
    let before = members.len();
    members.retain(|file| file.is_in_split(split));
    Ok((members.len() < before).then(|| split.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(files: &str, words: &[&str], expected: &str) {
        let chosen = choose(files.split(' ').map(Member::named).collect(), words, false);
        let outcome = chosen.map_or_else(|cause| cause, |(paths, _)| paths.join(" "));
        assert!(
            outcome == expected || (expected.ends_with(';') && outcome.starts_with(expected)),
            "{outcome}"
        );
    }

    #[test]
    fn names_tell_subsets_and_splits() {
        check("a.csv latest.csv", &[], "a.csv latest.csv");
        check("extra.csv train.csv", &[], "extra.csv train.csv");
        check("test.csv", &[], "test.csv");
        check("my_Test.csv my_train1.csv notes.txt train-2.csv", &[], "my_train1.csv train-2.csv");
        check("dev.csv train.csv", &["validation"], "dev.csv");
        check("test/a.csv train/b/eval.csv", &[], "train/b/eval.csv");
        check("a.csv old/train.csv", &[], "a.csv");
        check("a.csv test.csv", &[], "test.csv is named as a split and a.csv is not;");
        check("test.csv train.csv", &["val"], "it has no split `val`, but has test, train");

        let shards = "d/test_sft-00-of-01.csv d/train_gen-00-of-01.csv d/train_sft-00-of-01-ab.csv";
        check(shards, &[], "it has the splits test_sft, train_gen, train_sft;");
        check(shards, &["train_sft"], "d/train_sft-00-of-01-ab.csv");

        let subsets = "d/de/train.csv d/en/test.csv d/en/train.csv";
        check(subsets, &[], "it has the subsets d/de, d/en;");
        check(subsets, &["en"], "d/en/train.csv");
        check(subsets, &["d/en", "test"], "d/en/test.csv");
        check(subsets, &["fr"], "it has no subset or split `fr`, but has d/de, d/en, test, train");
    }
}
