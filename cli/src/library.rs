//! `shardwright library`: the functions, layers, losses and families that every spec can use.

use anyhow::{Result, anyhow};
use shardwright_spec::library::{self, FILES};

use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// A file of the library, or a function, layer or loss in it, to print [default: list them all]
    name: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    let Some(name) = args.name else { return terminal::print(listing()) };
    let file = FILES
        .iter()
        .find(|(own, _)| own.rsplit('/').next() == name.trim_end_matches(".sw").rsplit('/').next())
        .map(|(_, text)| text.trim_end());
    let text = file.or_else(|| library::entries().find(|entry| entry.name == name).map(|entry| entry.text));
    terminal::print(text.ok_or_else(|| anyhow!("the library has no `{name}`; it has\n{}", listing()))?)
}

fn listing() -> String {
    let entries: Vec<_> = library::entries().collect();
    let group = |entry: &library::Entry| (entry.file.split('/').next().unwrap_or_default(), entry.kind);
    let line = |run: &[library::Entry]| {
        let names: Vec<_> = run.iter().map(|entry| entry.name).collect();
        format!("{:<11}{:<8}{}", group(&run[0]).0, run[0].kind, names.join(", "))
    };
    let built_in = ["fn", "layer"].into_iter().zip(shardwright_spec::built_in_names());
    let built_in = built_in.map(|(kind, names)| format!("{:<11}{kind:<8}{}", "built in", names.join(", ")));
    entries.chunk_by(|a, b| group(a) == group(b)).map(line).chain(built_in).collect::<Vec<_>>().join("\n")
}
