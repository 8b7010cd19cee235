//! `score --top-k`: a teacher's plan, and the lines of data that it writes for a student.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use shardwright_driver::Plan;
use shardwright_plan::Envelope;
use shardwright_plan::task::Rule;
use shardwright_runtime::{
    Coverage, Document, Example, ModelFolder, PlanInternals, Projection, Scores, Tokenizer, TopTokens,
};
use shardwright_spec::{Assertions, Head, Loss, Role};

use crate::folders::Folders;
use crate::terminal;

/// The plan itself if it gives the `top_k` likeliest tokens; otherwise one with its model and layout that does.
pub fn plan(plan: Plan, top_k: u64) -> Result<Plan> {
    ensure!(
        !plan.is_critic(),
        "the plan has a value head, which ranks no tokens; compile a role with `heads = [lm]`"
    );
    ensure!(top_k <= plan.vocab() as u64, "{top_k} is more than the model's {} tokens", plan.vocab());
    if plan.body().task.rule == (Rule::LogProb { temperature: 1.0, top_k }) {
        return Ok(plan);
    }
    terminal::notice(format_args!(
        "compiling the plan again with `loss = none(top_k = {top_k})`, in the same layout"
    ));
    let (mut spec, layout) =
        (shardwright_spec::parse("the plan's spec", &plan.envelope().spec)?, plan.envelope().layout.clone());
    spec.roles = vec![Role {
        name: layout.role.clone(),
        heads: vec![Head::Lm],
        loss: Loss::None { temperature: 1.0, top_k },
        replay_routing: !plan.body().task.replay.is_empty(),
    }];
    spec.assertions = Assertions::default();
    Ok(Plan::from_compiled(shardwright_driver::compile_envelope(&Envelope {
        spec: shardwright_spec::print(&spec),
        layout,
    })?)?)
}

pub struct Student {
    projection: Projection,
    coverage: Coverage,
}

impl Student {
    pub fn open(folders: &Folders, student: &Path) -> Result<Self> {
        let load = |folder: &ModelFolder| {
            Tokenizer::load(folder)?.with_context(|| format!("{folder}: the model has no tokenizer.json"))
        };
        let teacher = folders.load_tokenizer()?;
        let teacher = teacher.context("--student needs the teacher's tokenizer; name it with --tokenizer")?;
        Ok(Student {
            projection: Projection::new(&teacher, &load(&ModelFolder::open(student)?)?),
            coverage: Coverage::default(),
        })
    }

    pub fn report(&self) {
        let (Coverage { targets, aligned, listed_mass, mapped_mass, twin_mass, .. }, [mapped, twins]) =
            (self.coverage, self.projection.mapped_shares());
        let percent =
            |part: f64, whole: f64| format!("{:.1}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 });
        terminal::notice(format_args!(
            "{} of the teacher's vocabulary maps to the student's, and {} exactly",
            percent(mapped, 1.0),
            percent(twins, 1.0)
        ));
        terminal::notice(format_args!(
            "{} of the student's {targets} targets have a teacher. There the top k hold {} of the probability, of which {} mapped, and {} exactly",
            percent(aligned as f64, targets as f64),
            percent(listed_mass, aligned as f64),
            percent(mapped_mass, listed_mass),
            percent(twin_mass, listed_mass)
        ));
    }
}

#[derive(Serialize)]
struct Line<'a> {
    input_ids: &'a [u32],
    #[serde(skip_serializing_if = "Option::is_none")]
    labels: Option<&'a [i32]>,
    /// The teacher's own, which fit only its own tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<Vec<f32>>,
    top_ids: Vec<Vec<u32>>,
    top_logprobs: Vec<Vec<f32>>,
}

pub fn line(document: &Document, scores: Vec<Scores>, student: Option<&mut Student>) -> Result<String> {
    ensure!(!document.is_pair, "a teacher scores single examples, and this line has `chosen` and `rejected`");
    // Each piece starts with the last token of the one before.
    let pieces = || document.pieces.iter().enumerate().map(|(at, piece)| (piece, at.min(1)));
    let mut example =
        Example::new(pieces().flat_map(|(piece, skip)| piece.tokens()[skip..].to_vec()).collect::<Vec<_>>());
    if let Some(labels) =
        pieces().map(|(piece, skip)| Some(&piece.labels()?[skip..])).collect::<Option<Vec<_>>>()
    {
        example = example.with_labels(labels.concat());
    }
    let mut logprobs = Some(scores.iter().flat_map(|piece| piece.scores.clone()).collect());
    let mut top: Vec<TopTokens> = scores.into_iter().flat_map(|piece| piece.top).flatten().collect();
    if let Some(Student { projection, coverage }) = student {
        example = projection.example(&example, &top, coverage)?;
        (top, logprobs) = (example.teacher().unwrap_or_default().to_vec(), None);
        top.iter_mut().for_each(|list| list.sort_by(|a, b| b.1.total_cmp(&a.1)));
    }
    let (top_ids, top_logprobs) =
        top.into_iter().map(|list| list.into_iter().unzip::<_, _, Vec<_>, Vec<_>>()).unzip();
    Ok(serde_json::to_string(&Line {
        input_ids: example.tokens(),
        labels: example.labels(),
        logprobs,
        top_ids,
        top_logprobs,
    })?)
}
