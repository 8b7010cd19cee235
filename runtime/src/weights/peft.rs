//! Loads a LoRA in PEFT's format into the plan's adapters. Every fault is found before anything is written.

use serde_json::{Map, Value};
use shardwright_plan::{Body, HfTensor, Parameter, Peft, is_adapter};

use crate::base::plan::shape;
use crate::execute::ranks::Ranks;
use crate::execute::state::{Uploader, WEIGHT};
use crate::files::disk::read_json;
use crate::files::names::{ADAPTER_CONFIG, ADAPTER_TENSORS};
use crate::files::tensors::{StoredTensor, TensorFiles};
use crate::weights::pretrained::agree_on;
use crate::{Error, ModelFolder, Result};

/// The settings under which the same tensors compute something other than `W + scale B A`.
const VARIANTS: [&str; 10] = [
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "rank_pattern",
    "trainable_token_indices",
    "use_dora",
    "use_qalora",
];
/// Under any other named `init_lora_weights`, such as PiSSA, PEFT changes the base model as it loads.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

const MOST_ROWS: u64 = 1 << 26;
const MERGE: &str = "PEFT's merge_and_unload makes a model that loads";

/// What a LoRA in PEFT's format says of itself: all that is needed to compile a plan for it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdapterConfig {
    /// A folder or a hub id, with `@revision` if it names one.
    pub base_model: Option<String>,
    pub rank: u64,
    /// As a spec would give it: under rsLoRA, times the square root of the rank.
    pub alpha: f64,
    pub dropout: f64,
    /// Whether it is for a token classifier, as a critic is.
    pub is_critic: bool,
    /// The names of its tensors. They show its targets and whole modules exactly, where the config may have a pattern.
    pub tensors: Vec<String>,
}

impl AdapterConfig {
    /// `None` if the folder holds no adapter. A variant that cannot be loaded is refused.
    pub fn read(folder: &ModelFolder) -> Result<Option<Self>> {
        let Some(path) = folder.file(ADAPTER_CONFIG)? else { return Ok(None) };
        let config: Map<String, Value> = read_json(&path)?;
        let (rank, alpha) = rank_and_alpha(&config).map_err(|cause| Error::file(&path, cause))?;
        let text = |key: &str| config.get(key).and_then(Value::as_str).filter(|text| !text.is_empty());
        let pinned = |name: &str| match text("revision").filter(|_| !std::path::Path::new(name).exists()) {
            Some(revision) => format!("{name}@{revision}"),
            None => name.into(),
        };
        Ok(Some(Self {
            base_model: text("base_model_name_or_path").map(pinned),
            rank: rank as u64,
            alpha,
            dropout: config.get("lora_dropout").and_then(Value::as_f64).unwrap_or(0.0),
            is_critic: text("task_type") == Some("TOKEN_CLS"),
            tensors: TensorFiles::open([folder.required(ADAPTER_TENSORS)?])?
                .names()
                .map(String::from)
                .collect(),
        }))
    }
}

/// That of a parameter's tensor. None if its rows do not lie inside that.
pub(super) fn file_shape(peft: &Peft, parameter: &str, shape: &[usize]) -> Option<Vec<usize>> {
    let (experts, matrix) = (shape.iter().rev().skip(2).product::<usize>(), shape.last_chunk());
    match (matrix, peft.joined_rows.get(parameter)) {
        (Some(&[outputs, rank]), Some(rows)) => {
            let fits =
                rows.groups != Some(0) && rows.total_rows <= MOST_ROWS && rows.first_row <= rows.total_rows;
            (fits && rows.row(outputs, outputs - 1) < rows.total_rows as usize)
                .then(|| vec![rows.total_rows as usize, rank * experts])
        }
        (Some(&[rank, inputs]), None) => Some(vec![experts * rank, inputs]),
        (None, rows) => rows.is_none().then(|| shape.into()),
    }
}

/// Where PEFT's tensor has each element of a `B` that lies among others: of `[outputs, rank]`, for each of any experts.
pub(super) fn joined_place<'a>(rows: &'a HfTensor, shape: &[usize]) -> impl Fn(usize) -> usize + use<'a> {
    let (experts, matrix) = shape.split_at(shape.len() - 2);
    let (experts, outputs, rank) = (experts.iter().product::<usize>(), matrix[0], matrix[1]);
    move |at| (rows.row(outputs, at / rank % outputs) * rank + at % rank) * experts + at / rank / outputs
}

/// Returns the names of the parameters that it wrote.
pub(crate) fn load(ranks: &mut Ranks, body: &Body, folder: &ModelFolder) -> Result<Vec<String>> {
    let (peft, files) = ranks.agree("open the adapter", || 0, open(body, folder))?;
    agree_on(ranks, "adapters", folder, &files.fingerprint())?;
    let sources = resolve(&body.state.parameters, peft, &files)
        .map_err(|faults| Error::Weights { origin: folder.to_string(), faults });
    let sources = ranks.agree("check the adapter", || 0, sources)?;
    let upload = ranks.each("load the adapter", |executor| {
        let mut uploader = Uploader::default();
        sources.iter().try_for_each(|(parameter, stored)| {
            let place =
                peft.joined_rows.get(&parameter.name).map(|rows| joined_place(rows, &shape(parameter)));
            uploader.tensor(executor, parameter, WEIGHT, |first: usize, out: &mut [f32]| match &place {
                Some(place) => {
                    (first..).zip(out.chunks_mut(1)).for_each(|(at, one)| stored.read(place(at), one))
                }
                None => stored.read(first, out),
            })
        })
    });
    upload.map(|_| sources.iter().map(|(parameter, _)| parameter.name.clone()).collect())
}

fn open<'a>(body: &'a Body, folder: &ModelFolder) -> Result<(&'a Peft, TensorFiles)> {
    let path = folder.required(ADAPTER_CONFIG)?;
    let (rank, alpha) = rank_and_alpha(&read_json(&path)?).map_err(|cause| Error::file(&path, cause))?;
    let refuse = |cause: &str| folder.error(format!("the adapter cannot be loaded into this plan: {cause}"));
    let mapping = body.hugging_face.as_ref().map_err(|cause| refuse(cause))?;
    let fits = |scale: f64| (scale - alpha / rank).abs() <= 1e-6 * scale.abs();
    let adapters = mapping.adapters.as_ref().filter(|adapters| fits(adapters.scale));
    let peft = adapters.map(|adapters| adapters.peft.as_ref()).transpose().map_err(|cause| refuse(cause))?;
    let peft =
        peft.filter(|peft| peft.config.get("r").and_then(Value::as_f64) == Some(rank)).ok_or_else(|| {
            refuse(&format!(
                "the spec needs `lora {{ rank = {rank}, alpha = {alpha} }}`, with the adapter's targets"
            ))
        })?;
    Ok((peft, TensorFiles::open([folder.required(ADAPTER_TENSORS)?])?))
}

/// As a spec would give them.
fn rank_and_alpha(config: &Map<String, Value>) -> Result<(f64, f64), String> {
    let get = |key: &str| config.get(key).unwrap_or(&Value::Null);
    let is_set = |key: &str| match get(key) {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    };
    let changes_base = get("init_lora_weights").as_str().is_some_and(|start| !PLAIN_STARTS.contains(&start));
    let others = [("peft_type", *get("peft_type") != "LORA"), ("init_lora_weights", changes_base)];
    if let Some((key, _)) = others.into_iter().chain(VARIANTS.map(|key| (key, is_set(key)))).find(|one| one.1)
    {
        return Err(format!("`{key}` is {}, and only a plain LoRA loads; {MERGE}", get(key)));
    }
    let [rank, alpha] = ["r", "lora_alpha"].map(|key| {
        get(key)
            .as_f64()
            .filter(|&value| value > 0.0)
            .ok_or_else(|| format!("`{key}` must be a positive number"))
    });
    let rank = rank?;
    Ok((rank, alpha? * if is_set("use_rslora") { rank.sqrt() } else { 1.0 }))
}

/// A module that the plan trains whole may be absent, and then keeps its weights.
fn resolve<'a>(
    parameters: &'a [Parameter],
    peft: &Peft,
    files: &'a TensorFiles,
) -> Result<Vec<(&'a Parameter, StoredTensor<'a>)>, Vec<String>> {
    let (mut sources, mut faults) = (Vec::new(), Vec::new());
    for parameter in parameters {
        let Some((_, name)) = peft.tensors.iter().find(|(own, _)| *own == parameter.name) else { continue };
        match files.get(name) {
            Some(stored) => {
                faults.extend(
                    stored.fault(
                        name,
                        &file_shape(peft, &parameter.name, &shape(parameter)).unwrap_or_default(),
                    ),
                );
                sources.push((parameter, stored));
            }
            None if is_adapter(&parameter.name) => {
                faults.push(format!("`{name}` is missing; take its module out of `targets`"));
            }
            None => {}
        }
    }
    let extra = files.names().filter(|name| peft.tensors.iter().all(|(_, known)| known != name));
    faults.extend(extra.map(|name| format!("`{name}` has no place in the plan; {}", advice(name))));
    if faults.is_empty() { Ok(sources) } else { Err(faults) }
}

/// What would give a place to one of an adapter's tensors.
fn advice(tensor: &str) -> String {
    let has = |parts: &[&str]| tensor.split('.').any(|part| parts.contains(&part));
    // The embeddings, the heads, routers, routed experts, and GPT-2's joined QKV.
    let unadaptable = [
        "embed_tokens",
        "wte",
        "wpe",
        "lm_head",
        "score",
        "classifier",
        "gate",
        "shared_expert_gate",
        "experts",
        "c_attn",
    ];
    if has(&["base_layer"])
        || (tensor.contains(".lora_") && (has(&unadaptable) || !tensor.ends_with(".weight")))
    {
        format!("no spec can adapt its module in this way, but {MERGE}")
    } else if tensor.contains(".lora_") {
        "add its module to `targets`".into()
    } else if has(&["gate", "experts"]) {
        format!("an adapter cannot bring a router or experts, but {MERGE}")
    } else {
        format!("add its module to `train`, or if that is refused, {MERGE}")
    }
}
