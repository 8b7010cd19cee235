//! What the model writes for a few prompts as it trains. It changes nothing of the run.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use shardwright_driver::Plan;
use shardwright_runtime::{Sampling, Tokenizer, Trainer};

use crate::data_args::DataArgs;
use crate::folders::Folders;
use crate::prompts::{at_line, options, readable};

const PROMPTS: usize = 4;

#[derive(clap::Args)]
pub struct SampleArgs {
    /// Print the likeliest continuation of this data's first four prompts, before the first step and after the last
    #[arg(long, value_name = "PATH")]
    pub sample_data: Option<PathBuf>,
    /// Also print them after every N steps
    #[arg(long, value_name = "N", requires = "sample_data", value_parser = clap::value_parser!(u64).range(1..))]
    sample_every: Option<u64>,
    /// Their most tokens [default: 256, or what a row has room for]
    #[arg(long, value_name = "N", requires = "sample_data", value_parser = clap::value_parser!(u64).range(1..))]
    sample_tokens: Option<u64>,
}

pub struct Samples {
    pub every: Option<u64>,
    prompts: Vec<Vec<u32>>,
    sampling: Sampling,
    tokenizer: Option<Tokenizer>,
}

impl Samples {
    /// Refuses now what could not be sampled later.
    pub fn open(
        args: &SampleArgs,
        reading: &DataArgs,
        folders: &Folders,
        plan: &Plan,
        trainer: &mut Trainer,
    ) -> Result<Option<Self>> {
        let open = |path: &PathBuf| {
            let data = folders.dataset(path, plan, options(reading, plan)?.held_out())?;
            let max_tokens = args.sample_tokens.map(|count| count as usize);
            let sampling = Sampling { max_tokens, temperature: Some(0.0), ..Sampling::default() };
            let (tokenizer, mut prompts) = (folders.load_tokenizer()?, Vec::new());
            let sampler = trainer.sampler(tokenizer.as_ref())?;
            for document in readable(&data).take(PROMPTS) {
                let document = document?;
                let prompt = document.pieces[0].tokens();
                sampler.check(prompt, &sampling).map_err(|error| at_line(&document, error))?;
                prompts.push(prompt.into());
            }
            ensure!(!prompts.is_empty(), "there is no prompt");
            Ok(Samples { every: args.sample_every, prompts, sampling, tokenizer })
        };
        args.sample_data.as_ref().map(open).transpose().context("--sample-data")
    }

    /// A line for each. The text is quoted, so that nothing in it reaches the terminal as a command.
    pub fn take(&self, trainer: &mut Trainer) -> Result<String> {
        let samples = trainer.generate(&self.prompts, &self.sampling, self.tokenizer.as_ref())?;
        let lines = (1..).zip(samples.concat()).map(|(number, sample)| {
            let shown = sample.text.map_or(format!("{:?}", sample.tokens), |text| format!("{text:?}"));
            format!("step {}, sample {number}: {shown}", trainer.steps())
        });
        Ok(lines.collect::<Vec<_>>().join("\n"))
    }
}
