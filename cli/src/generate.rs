//! `shardwright generate`: one JSON line for each sample, in the file's order.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use shardwright_driver::Plan;
use shardwright_plan::{Envelope, Layout};
use shardwright_runtime::{PlanInternals, Sampler, Sampling};
use shardwright_spec::{Assertions, Head, Loss, Model, Positions, Role};

use crate::data_args::notice_unused;
use crate::inputs::Inputs;
use crate::machine::{Machine, Picks};
use crate::prompts::{self, Prompts, at_line};
use crate::source::Blueprint;
use crate::terminal;
use crate::train::non_negative;

const MAX_TOKENS: u64 = 256;
/// Prompts are read this many samples ahead of the last line.
const AHEAD: usize = 4096;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("data").required(true))]
pub struct Args {
    /// Prompts, in any format that `train` reads; their answers are left off
    #[arg(long = "data", value_name = "PATH", group = "data")]
    file: Option<PathBuf>,
    /// One prompt: the user's message if the model has a chat template, and else the start of a text
    #[arg(long, value_name = "TEXT", group = "data", allow_hyphen_values = true)]
    prompt: Option<String>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    inputs: Inputs,
}

#[derive(clap::Args)]
struct SamplingArgs {
    /// The most tokens of a sample [default: 256, or what the model has room for]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    max_tokens: Option<u64>,
    /// Divides the logits; 0 takes the likeliest token [default: the role's, or 1]
    #[arg(long, value_name = "X", value_parser = non_negative, allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Draw only from the K likeliest tokens
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u64).range(1..))]
    top_k: Option<u64>,
    /// Draw only from the fewest tokens that hold this share of the probability
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = share, allow_negative_numbers = true)]
    top_p: f64,
    /// How many samples each prompt gets
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=65536))]
    samples: u64,
    /// End a sample at this text; repeat it for more
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// End a sample at these ids, in place of the model's own; with none, only at its length
    #[arg(long, value_name = "ID,...", value_delimiter = ',', num_args = 0..=1, require_equals = true)]
    stop_tokens: Option<Vec<u32>>,
    /// Also give the log-probabilities of the prompt's tokens
    #[arg(long)]
    prompt_logprobs: bool,
    /// With each log-probability, give those of the N likeliest tokens in its place
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=64))]
    top_logprobs: u8,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&share| share > 0.0 && share <= 1.0)
        .ok_or("write a number above 0 and at most 1")
}

impl SamplingArgs {
    fn with_seed(self, seed: u64) -> Sampling {
        let Self {
            max_tokens,
            temperature,
            top_k,
            top_p,
            samples,
            stop,
            stop_tokens,
            prompt_logprobs,
            top_logprobs,
        } = self;
        let [max_tokens, top_k] = [max_tokens, top_k].map(|count| count.map(|count| count as usize));
        let (samples, seed) = (samples as usize, Some(seed));
        Sampling {
            max_tokens,
            temperature,
            top_k,
            top_p,
            samples,
            seed,
            stop_tokens,
            stop,
            prompt_logprobs,
            top_logprobs: top_logprobs.into(),
        }
    }
}

pub fn run(Args { file, prompt, sampling, inputs }: Args) -> Result<()> {
    ensure!(inputs.reading.overlong.is_none(), "a prompt is never cut or split; leave out --overlong");
    let mut setup = inputs.setup()?;
    let folders = inputs.folders(&setup.blueprint)?;
    folders.fit_vocabulary(&mut setup.blueprint, false)?;
    without_training(&mut setup.blueprint)?;
    let draft = setup.blueprint.compile(&setup.machine, Picks::Memory)?;
    let prompts = Prompts::open(
        file.as_deref(),
        prompt.as_deref(),
        &folders,
        &draft,
        prompts::options(&inputs.reading, &draft)?,
    )?;
    let (mut count, mut longest, mut unused) = (0, 0, BTreeSet::new());
    for document in prompts.all() {
        let document = document?;
        (count, longest) = (count + 1, longest.max(document.length as u64));
        unused.extend(document.unused);
    }
    notice_unused(&Vec::from_iter(unused));
    if let Prompts::File(data) = &prompts
        && inputs.reading.skip_bad_records
        && let skipped @ 1.. = data.documents().count() as u64 - count
    {
        terminal::notice(format_args!("passed over {}", terminal::counted(skipped, "bad record")));
    }
    ensure!(count > 0, "there is no prompt");

    let places = longest.saturating_add(sampling.max_tokens.unwrap_or(MAX_TOKENS));
    let seq = most_places(&setup.blueprint.spec.model, places.min(1 << 30).next_multiple_of(128));
    setup.blueprint.flags.seq.get_or_insert(seq);
    let plan = setup.blueprint.compile(&setup.machine, Picks::None)?;
    let plan = with_cache(&setup.blueprint, plan, &setup.machine, count.saturating_mul(sampling.samples))?;
    let (mut trainer, tokenizer) = setup.open_device_during(&plan, || folders.load_tokenizer())?;
    let sampling = sampling.with_seed(inputs.seed.unwrap_or(0));
    inputs.prepare_loading(&mut trainer);
    folders.notice_random_weights(inputs.seed.unwrap_or(0));
    folders.give_weights(&mut trainer, inputs.seed.unwrap_or(0))?;
    let mut sampler = trainer.sampler(tokenizer.as_ref())?;
    for document in prompts.all() {
        let document = document?;
        sampler.check(document.pieces[0].tokens(), &sampling).map_err(|error| at_line(&document, error))?;
    }
    print(&mut sampler, &prompts, &sampling)
}

fn print(sampler: &mut Sampler, prompts: &Prompts, sampling: &Sampling) -> Result<()> {
    let (mut documents, mut lines, mut submitted, mut printed) = (prompts.all(), BTreeMap::new(), 0, 0);
    loop {
        while submitted - printed < AHEAD
            && let Some(document) = documents.next().transpose()?
        {
            sampler.submit(document.pieces[0].tokens(), sampling)?;
            submitted += sampling.samples;
        }
        if sampler.is_idle() {
            return Ok(());
        }
        let ended = sampler.step()?.into_iter();
        lines.extend(
            ended.filter_map(|one| Some((one.request * sampling.samples + one.sample, one.finished?))),
        );
        let (before, mut has_reader) = (printed, true);
        while let Some(sample) = lines.remove(&printed) {
            has_reader = has_reader && terminal::try_print(serde_json::to_string(&sample)?)?;
            printed += 1;
        }
        if printed > before && sampler.any_rank(!has_reader)? {
            return Ok(());
        }
    }
}

/// Gives a spec a role with no gradients or moments, and the temperature of the one that it had.
pub fn without_training(blueprint: &mut Blueprint) -> Result<()> {
    blueprint.freeze_for_base();
    let Blueprint { spec, flags, plan: None, .. } = blueprint else { return Ok(()) };
    let Some(role) = flags.role.as_ref().map_or(Some(spec.default_role()), |name| spec.role(name)) else {
        return Ok(());
    };
    let rule = shardwright_planner::head_rule(role);
    ensure!(!rule.is_value(), "the role `{}` has a value head, which writes no tokens", role.name);
    let loss = Loss::None { temperature: rule.score_temperature().into(), top_k: 0 };
    spec.roles = vec![Role { name: role.name.clone(), heads: vec![Head::Lm], loss, replay_routing: false }];
    spec.assertions = Assertions::default();
    flags.micro_batch.get_or_insert(1);
    Ok(())
}

/// So many, or as many as the model has positions for.
pub fn most_places(model: &Model, places: u64) -> u64 {
    let learned = if let Positions::Learned { count } = model.positions { Some(count) } else { None };
    [learned, model.max_positions].into_iter().flatten().fold(places, u64::min)
}

/// The plan, with room for as many of so many sequences as the machine holds, unless its size was given.
pub fn with_cache(blueprint: &Blueprint, plan: Plan, machine: &Machine, sequences: u64) -> Result<Plan> {
    if blueprint.plan.is_some() || blueprint.flags.sampler_bytes.is_some() {
        return Ok(plan);
    }
    let envelope = plan.envelope();
    let wanted = shardwright_planner::sampler_bytes(envelope, sequences)?;
    let layout =
        Layout { sampler_bytes: Some(wanted.min(machine.spare_bytes(&plan)?)), ..envelope.layout.clone() };
    Ok(Plan::from_compiled(shardwright_driver::compile_envelope(&Envelope { layout, ..envelope.clone() })?)?)
}
