//! `shardwright score`: one JSON line of log-probabilities or values for each example, in the file's order.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use shardwright_runtime::{DataCounts, Document, Overlong, PlanInternals, Scores, Trainer};

use crate::data_args::{notice_counts, notice_unused};
use crate::inputs::Inputs;
use crate::machine::Picks;
use crate::teacher::{self, Student};
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines, Parquet, plain text, Megatron's .bin/.idx, or a folder of them
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// Accepted as `train` accepts it; scores are always in the file's order
    #[arg(long)]
    no_shuffle: bool,
    /// Write data for distillation: each example's tokens, and the K likeliest in the place of each
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u64).range(1..))]
    top_k: Option<u64>,
    /// Write that data in the tokens of this model's tokenizer
    #[arg(long, value_name = "DIR|ID", requires = "top_k")]
    student: Option<PathBuf>,
    #[command(flatten)]
    inputs: Inputs,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Line {
    LogProbs {
        logprobs: Vec<f32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        entropy: Option<Vec<f32>>,
    },
    Values {
        values: Vec<f32>,
    },
    Pair {
        chosen: Box<Line>,
        rejected: Box<Line>,
    },
}

impl Line {
    /// Of the pieces of one example.
    fn joined(pieces: &[Scores], is_critic: bool) -> Self {
        let scores = pieces.iter().flat_map(|piece| piece.scores.clone()).collect();
        let entropy =
            pieces.iter().map(|piece| piece.entropy.clone()).reduce(|a, b| Some([a?, b?].concat())).flatten();
        if is_critic { Line::Values { values: scores } } else { Line::LogProbs { logprobs: scores, entropy } }
    }
}

pub fn run(Args { inputs, data, no_shuffle: _, top_k, student }: Args) -> Result<()> {
    let mut setup = inputs.setup()?;
    let folders = inputs.folders(&setup.blueprint)?;
    folders.fit_vocabulary(&mut setup.blueprint, false)?;
    setup.blueprint.freeze_for_base();
    let mut plan = setup.blueprint.compile(&setup.machine, Picks::Layout)?;
    if let Some(top_k) = top_k {
        plan = teacher::plan(plan, top_k).context("--top-k")?;
    }
    let mut student = student.map(|student| Student::open(&folders, &student)).transpose()?;
    // Data for training ends its texts as `train` would.
    let top_k =
        plan.body().task.rule.top_k() > 0 && plan.body().task.seed == shardwright_plan::task::Seed::None;
    let mut options = inputs.reading.data_options(&plan)?.append_eos(top_k).only_scored();
    if inputs.reading.overlong.is_none() {
        // Every token gets a score.
        options = options.overlong(Overlong::Split);
    }
    let (mut trainer, dataset) =
        setup.open_device_during(&plan, || folders.dataset(&data, &plan, options))?;
    notice_unused(&dataset.survey().unused_keys);
    let seed = inputs.seed.unwrap_or(0);
    inputs.prepare_loading(&mut trainer);
    folders.notice_random_weights(seed);
    folders.give_weights(&mut trainer, seed)?;

    // The likeliest tokens are large, so the host holds only enough of them to fill the pipelines.
    let body = plan.body();
    let rows = if top_k {
        (body.batch.micro_batch * u64::from(body.mesh.dp * body.mesh.pp)) as usize
    } else {
        plan.global_batch()
    };
    let (mut documents, mut counts) = (dataset.documents(), DataCounts::default());
    while let Some(group) = next_tokens(rows * plan.seq(), &mut documents, &mut counts)? {
        let examples: Vec<_> = group.iter().flat_map(|document| document.pieces.clone()).collect();
        let (mut scores, mut has_reader) = (trainer.score_fully(&examples)?.into_iter(), true);
        for document in &group {
            let scores: Vec<_> = scores.by_ref().take(document.pieces.len()).collect();
            let line = require_finite(&scores, plan.is_critic()).and_then(|()| match top_k {
                true => teacher::line(document, scores, student.as_mut()),
                false => line(document, &scores, plan.is_critic()),
            });
            let line = line.with_context(|| format!("{}:{}", document.path.display(), document.line))?;
            has_reader = has_reader && terminal::try_print(line)?;
        }
        if trainer.highest((!has_reader).into())? > 0 {
            return Ok(());
        }
    }
    notice_counts(counts, &plan);
    student.iter().for_each(Student::report);
    Ok(())
}

/// About a step's worth of documents, unless none is left.
pub fn next_group(
    trainer: &Trainer,
    documents: &mut impl Iterator<Item = shardwright_runtime::Result<Document>>,
    counts: &mut DataCounts,
) -> Result<Option<Vec<Document>>> {
    next_tokens(trainer.plan().seq() * trainer.plan().global_batch(), documents, counts)
}

/// About `places` tokens of documents.
fn next_tokens(
    places: usize,
    documents: &mut impl Iterator<Item = shardwright_runtime::Result<Document>>,
    counts: &mut DataCounts,
) -> Result<Option<Vec<Document>>> {
    let (mut group, mut tokens) = (Vec::new(), 0);
    while tokens < places
        && let Some(document) = documents.next().transpose()?
    {
        tokens += document.pieces.iter().map(|piece| piece.tokens().len()).sum::<usize>().max(1);
        *counts += document.counts;
        group.push(document);
    }
    Ok((!group.is_empty()).then_some(group))
}

fn require_finite(pieces: &[Scores], is_critic: bool) -> Result<()> {
    ensure!(
        pieces.iter().flat_map(|piece| &piece.scores).all(|score| score.is_finite()),
        "a {} is not finite; check the weights for NaN or infinity",
        if is_critic { "value" } else { "log-probability" }
    );
    Ok(())
}

fn line(document: &Document, scores: &[Scores], is_critic: bool) -> Result<String> {
    let side = |at: usize| Box::new(Line::joined(&scores[at..=at], is_critic));
    let line = if document.is_pair {
        Line::Pair { chosen: side(0), rejected: side(1) }
    } else {
        Line::joined(scores, is_critic)
    };
    Ok(serde_json::to_string(&line)?)
}
