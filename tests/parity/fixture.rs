//! One folder of tests/fixtures: a tiny model, the documents, and what PyTorch made of them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use shardwright::runtime::{Example, ModelFolder, Trainer};
use shardwright_spec::{Spec, hf};

/// The optimizer of make.py.
const TRAIN: &str = "
train {
  optimizer = adamw(lr = 5e-3, betas = [0.9, 0.95], weight_decay = 0.3)
  clip = 0.25
  schedule = constant(warmup = 2)
}
";

pub type Tensors = BTreeMap<String, Vec<f32>>;

pub struct Fixture {
    folder: PathBuf,
    /// Saved by transformers, so its tensors have Hugging Face's names and layouts.
    hugging_face: bool,
    pub spec: Spec,
    /// Whether the spec is no longer that of the weights.
    pub is_changed: bool,
    pub examples: Vec<Example>,
    pub expected: Tensors,
    /// Each token's, whether or not the examples carry them.
    pub weights: Vec<Vec<f32>>,
}

impl Fixture {
    pub fn open(name: &str, weighted: bool) -> Result<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
        let folder = root.join(name);
        let hugging_face = folder.join("config.json").exists();
        let source = if hugging_face {
            let config = std::fs::read_to_string(folder.join("config.json"))?;
            let mut spec = hf::import(name, &config)?.spec;
            // PyTorch ran in evaluation mode, since it would draw other masks.
            spec.model.dropout = Default::default();
            shardwright_spec::print(&spec)
        } else {
            std::fs::read_to_string(folder.join("model.sw"))?
        };
        let mut expected = tensors(&folder.join("expected.safetensors"))?;
        if let Some(counts) = expected.remove("expert_counts") {
            let load = |step: &[f32]| {
                step.iter().fold(0.0, |a: f32, &b| a.max(b)) * step.len() as f32 / step.iter().sum::<f32>()
            };
            let loads = counts.chunks(counts.len() / expected["losses"].len()).map(load).collect();
            expected.insert("expert_loads".into(), loads);
        }
        Ok(Self {
            spec: shardwright_spec::parse(name, &(source + TRAIN))?,
            weights: examples(&root, true)?.iter().flat_map(Example::weights).map(Vec::from).collect(),
            examples: examples(
                if folder.join("documents.jsonl").exists() { &folder } else { &root },
                weighted,
            )?,
            is_changed: false,
            expected,
            folder,
            hugging_face,
        })
    }

    pub fn load_weights(&self, trainer: &mut Trainer) -> Result<()> {
        if self.hugging_face {
            return Ok(trainer.load_weights(&ModelFolder::open(&self.folder)?).map(drop)?);
        }
        trainer.init_weights()?;
        for (name, values) in tensors(&self.folder.join("weights.safetensors"))? {
            trainer.set_parameter(&name, &values)?;
        }
        Ok(())
    }

    /// Every gradient, named and laid out as PyTorch's.
    pub fn gradients(&self, trainer: &mut Trainer) -> Result<Tensors> {
        let (model, mut gradients) = (&self.spec.model, Tensors::new());
        let family = hf::naming(model);
        for parameter in model
            .parameters_with(&self.spec.default_role().heads)
            .into_iter()
            .filter(|p| !self.spec.treatment(p).frozen)
        {
            let values = trainer.gradient(&parameter.name)?;
            if !self.hugging_face {
                gradients.insert(format!("gradient/{}", parameter.name), values);
                continue;
            }
            let place = hf::tensor(&family, model, &parameter).context("no Hugging Face name")?;
            // PyTorch's name for it in memory may be any of those that files have.
            let key = |name: &String, expert: usize| {
                format!("gradient/{}", name.replace(hf::EXPERT, &expert.to_string()))
            };
            let name = place
                .alternatives
                .iter()
                .find(|name| self.expected.contains_key(&key(name, 0)))
                .unwrap_or(&place.name);
            let (experts, own_rows) =
                (place.experts.unwrap_or(1) as usize, parameter.shape[place.experts.iter().len()] as usize);
            let (rows, columns) = (place.total_rows as usize, values.len() / experts / own_rows);
            let (groups, stacked) =
                (place.groups.unwrap_or(1) as usize, if place.is_stack { experts } else { 1 });
            let each = own_rows / groups;
            for (expert, matrix) in values.chunks(own_rows * columns).enumerate() {
                let whole = gradients.entry(key(name, expert)).or_default();
                whole.resize(stacked * rows * columns, f32::NAN);
                let whole = &mut whole[expert % stacked * rows * columns..];
                for (index, &value) in matrix.iter().enumerate() {
                    let (row, column) = (index / columns, index % columns);
                    let row = row / each * (rows / groups) + place.row_offset as usize / groups + row % each;
                    whole[if place.transposed { column * rows + row } else { row * columns + column }] =
                        value;
                }
            }
        }
        Ok(gradients)
    }
}

fn examples(folder: &Path, weighted: bool) -> Result<Vec<Example>> {
    #[derive(Deserialize)]
    struct Document {
        input_ids: Vec<u32>,
        labels: Vec<i32>,
        weights: Vec<f32>,
        top_ids: Option<Vec<Vec<u32>>>,
        top_logprobs: Option<Vec<Vec<f32>>>,
        #[serde(flatten)]
        columns: Tensors,
    }

    let example = |line| {
        let document: Document = serde_json::from_str(line)?;
        // The weights serve as a critic's returns where there are no others.
        let mut example = Example::new(document.input_ids)
            .with_labels(document.labels)
            .with_column("returns", document.weights.clone());
        for (name, values) in document.columns {
            example = example.with_column(&name, values);
        }
        if let Some((ids, logprobs)) = document.top_ids.zip(document.top_logprobs) {
            let lists =
                ids.into_iter().zip(logprobs).map(|(ids, logprobs)| ids.into_iter().zip(logprobs).collect());
            example = example.with_teacher(lists.collect());
        }
        Ok(if weighted { example.with_weights(document.weights) } else { example })
    };
    std::fs::read_to_string(folder.join("documents.jsonl"))?.lines().map(example).collect()
}

fn tensors(path: &Path) -> Result<Tensors> {
    let bytes = std::fs::read(path).with_context(|| path.display().to_string())?;
    let mut tensors = Tensors::new();
    for (name, view) in SafeTensors::deserialize(&bytes)?.iter() {
        ensure!(view.dtype() == Dtype::F32, "`{name}` is {}", view.dtype());
        let words = view.data().as_chunks().0;
        tensors.insert(name.into(), words.iter().copied().map(f32::from_le_bytes).collect());
    }
    Ok(tensors)
}
