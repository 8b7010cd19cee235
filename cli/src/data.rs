//! `shardwright data`: examples as the model will see them. No weights are read.

use std::io::{IsTerminal, stdout};
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use shardwright_driver::Plan;
use shardwright_runtime::{Dataset, Document, Example, IGNORE, PlanInternals, Tokenizer};

use crate::data_args::DataArgs;
use crate::folders::Folders;
use crate::machine::{DeviceArg, Machine, Picks};
use crate::overrides::OverrideArgs;
use crate::source::Blueprint;
use crate::terminal::{self, counted};
use crate::train::sizes::Open;
use crate::train::{Data, header};

const SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// What `train` would be given: a plan, a spec, a model's folder or a hub id
    #[arg(value_name = "PLAN|SPEC|MODEL")]
    source: PathBuf,
    /// The data, as for `train`
    #[arg(long, value_name = "[WEIGHT=]PATH", required = true)]
    data: Vec<PathBuf>,
    /// A model's folder, a checkpoint or a hub id, of which only the tokenizer is read [default: MODEL]
    #[arg(long, value_name = "DIR|ID")]
    weights: Option<PathBuf>,
    /// Print a line an example, with `input_ids` and `labels` (unshifted; -100 masks)
    #[arg(long)]
    json: bool,
    /// Show the examples of this many records, from the first on [default: 5, or all with --json]
    #[arg(long, value_name = "N")]
    records: Option<usize>,
    #[command(flatten)]
    reading: DataArgs,
    #[command(flatten)]
    overrides: OverrideArgs,
}

#[derive(Serialize)]
struct Line<'a> {
    input_ids: &'a [u32],
    labels: Vec<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    weights: Option<&'a [f32]>,
    /// Of a pair.
    #[serde(skip_serializing_if = "Option::is_none")]
    side: Option<&'a str>,
    file: String,
    line: u64,
}

pub fn run(args: Args) -> Result<()> {
    let mut blueprint = Blueprint::open(&args.source, &args.overrides, args.weights.as_deref(), None)?;
    // Another --tokenizer may stand in for weights that are elsewhere.
    let weights = blueprint
        .pretrained_weights()
        .or_else(|error| args.reading.tokenizer.as_ref().map(|_| None).ok_or(error))?;
    let folders = Folders::open(weights.as_deref(), None, &args.reading, false)?;
    folders.fit_vocabulary(&mut blueprint, false)?;
    let tokenizer = folders.load_tokenizer()?;
    let (plan, dataset) = open(&args, &blueprint, &folders)?;

    let count = args.records.unwrap_or(if args.json { usize::MAX } else { SHOWN });
    let mut has_pairs = false;
    for document in dataset.documents().take(count) {
        let document = document?;
        has_pairs |= document.is_pair;
        let text = if args.json { lines(&document)? } else { shown(&document, tokenizer.as_ref())? };
        if !text.is_empty() && !terminal::try_print(text)? {
            return Ok(());
        }
    }
    header::data("data", dataset.survey(), &plan);
    terminal::status(format_args!("rows: {} tokens", plan.seq()));
    if has_pairs && !matches!(plan.body().task.seed, shardwright_plan::task::Seed::Dpo { .. }) {
        terminal::notice("pairs are trained only by a role with `loss = dpo`");
    }
    Ok(())
}

/// The plan that `train` would run, and so the length of its rows, with the data as that plan reads it.
fn open(args: &Args, blueprint: &Blueprint, folders: &Folders) -> Result<(Plan, Dataset)> {
    let machine = Machine::find(DeviceArg::Cpu, None)?;
    let draft = blueprint.compile(&machine, Picks::Memory)?;
    let (data, options) = (Data::new(&args.data)?, args.reading.data_options(&draft)?.allow_pairs());
    let dataset = folders.with_tokenizer(options, |options| data.open(&draft, options))?;
    Open::of(blueprint, !folders.is_random(), &args.reading).fit(
        blueprint,
        (&machine, Picks::Memory),
        draft,
        dataset,
    )
}

fn sides(document: &Document) -> impl Iterator<Item = (Option<&str>, &Example)> {
    let side = |at: usize| document.is_pair.then(|| ["chosen", "rejected"][at]);
    document.pieces.iter().enumerate().map(move |(at, example)| (side(at), example))
}

/// Nothing predicts the first token.
pub fn labels(example: &Example) -> Vec<i32> {
    let label = |(at, &id): (usize, &u32)| match example.labels() {
        _ if at == 0 => IGNORE,
        Some(labels) => labels[at],
        None => id as i32,
    };
    example.tokens().iter().enumerate().map(label).collect()
}

fn lines(document: &Document) -> Result<String> {
    let line = |(side, example): (_, &Example)| {
        serde_json::to_string(&Line {
            input_ids: example.tokens(),
            labels: labels(example),
            weights: example.weights(),
            side,
            file: document.path.display().to_string(),
            line: document.line,
        })
    };
    Ok(sides(document).map(line).collect::<Result<Vec<_>, _>>()?.join("\n"))
}

/// Trained tokens stand between « and », and are green on a terminal.
pub fn shown(document: &Document, tokenizer: Option<&Tokenizer>) -> Result<String> {
    let place = format!("{}:{}", document.path.display(), document.line);
    if document.pieces.is_empty() {
        let cause = match document.counts {
            counts if counts.skipped > 0 => "it cannot be read".into(),
            counts if counts.too_long > 0 => format!("its {} tokens do not fit a row", document.length),
            _ => "it has nothing to train".into(),
        };
        return Ok(format!("── {place}: left out, since {cause}"));
    }
    let has_color =
        stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let [open, close] = if has_color { ["\x1b[32m«", "»\x1b[0m"] } else { ["«", "»"] };
    let mut text = String::new();
    for (side, example) in sides(document) {
        let (labels, tokens) = (labels(example), example.tokens());
        let trained = labels.iter().filter(|&&label| label != IGNORE).count();
        let side = side.map_or(String::new(), |side| format!(", {side}"));
        text += &format!("── {place}{side}: {}, {trained} trained\n", counted(tokens.len() as u64, "token"));
        let mut at = 0;
        for run in labels.chunk_by(|a, b| (*a == IGNORE) == (*b == IGNORE)) {
            let words = spelled(tokenizer, &tokens[at - at.min(1)..at], &tokens[at..at + run.len()])?;
            text.extend(if run[0] == IGNORE { ["", &words, ""] } else { [open, &words, close] });
            at += run.len();
        }
        text += if text.ends_with('\n') { "" } else { "\n" };
    }
    Ok(text)
}

/// A decoder may drop the space that starts a text, so the token before is decoded too. Control characters are escaped.
fn spelled(tokenizer: Option<&Tokenizer>, before: &[u32], ids: &[u32]) -> Result<String> {
    let Some(tokenizer) = tokenizer else {
        return Ok(ids.iter().map(|id| format!("[{id}]")).collect());
    };
    let joined = tokenizer.decode(&[before, ids].concat())?;
    let text = match joined.strip_prefix(&tokenizer.decode(before)?) {
        Some(text) => text.into(),
        None => tokenizer.decode(ids)?,
    };
    let shown = |c: char| match c.is_control() && !matches!(c, '\n' | '\t') {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    Ok(text.chars().map(shown).collect())
}
