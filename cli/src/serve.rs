//! `shardwright serve`: makes a plan that trains clients' adapters and samples, and hands its trainer to the server.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use shardwright_driver::Plan;
use shardwright_runtime::{Checkpoint, Device};
use shardwright_server::{KEY_FILE, KEY_VARIABLE, Listener, Served};
use shardwright_spec::{Assertions, Head, Layers, Lora, Pretrained, Selector, Spec};

use crate::generate::{most_places, with_cache, without_training};
use crate::inputs::Inputs;
use crate::machine::{Machine, Picks};
use crate::overrides::OptimizerArg;
use crate::source::{Blueprint, Source};
use crate::train::output::plain_name;
use crate::{rank, terminal};

/// Tinker's own defaults.
const RANK: u64 = 32;
const ALPHA: f64 = 32.0;
/// The name of the role, and of its loss in the library.
const ROLE: &str = "served";

#[derive(clap::Args)]
// The flags that concern a tokenizer need a command's data, which here is whatever clients send.
#[command(group = clap::ArgGroup::new("data").arg("plan"))]
#[command(mut_arg("lora", |flag| flag.help("The largest rank of the clients' adapters [default: 32]")))]
#[command(mut_arg("lora_alpha", |flag| flag.help("Their alpha, whatever their rank [default: 32]")))]
pub struct Args {
    /// The port to listen on; 0 takes any that is free
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
    /// The address to listen on. Traffic is not encrypted
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// The folder of the key and of all that clients save [default: runs/MODEL-served]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// What clients call the model, besides MODEL
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Only sample, with no memory or time spent on adapters for clients
    #[arg(long, conflicts_with_all = ["lora", "lora_alpha"])]
    no_training: bool,
    #[command(flatten)]
    inputs: Inputs,
}

pub fn run(Args { port, host, out, name, no_training, mut inputs }: Args) -> Result<()> {
    let reading = &inputs.reading;
    ensure!(
        reading.columns.is_empty() && reading.overlong.is_none() && !reading.skip_bad_records,
        "--columns, --overlong and --skip-bad-records are for files, and `serve` reads none"
    );
    let (rank, alpha) = (inputs.overrides.lora.take(), inputs.overrides.lora_alpha.take());
    let mut setup = inputs.setup()?;
    ensure!(
        inputs.overrides.optimizer != Some(OptimizerArg::Muon),
        "--optimizer muon: Tinker's clients ask for AdamW"
    );
    // A run's own optimizer is not its clients'.
    setup.blueprint.spec.train.muon = None;
    let folders = inputs.folders(&setup.blueprint)?;
    folders.fit_vocabulary(&mut setup.blueprint, false)?;
    let no_training = why_not_train(&setup.blueprint, no_training)?;
    match no_training {
        Some(cause) => {
            ensure!(rank.is_none(), "--lora sizes the clients' adapters, and they get none: {cause}");
            without_training(&mut setup.blueprint)?;
        }
        None => with_adapters(&mut setup.blueprint, rank, alpha)?,
    }

    let out = out.unwrap_or_else(|| {
        let model = inputs.plan.file_name().unwrap_or_default().to_string_lossy();
        Path::new("runs").join(plain_name(&model) + "-served")
    });
    let key = std::env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().into_owned());
    let weights = setup.blueprint.pretrained_weights().ok().flatten();
    weights
        .iter()
        .chain([&inputs.plan])
        .try_for_each(|input| shardwright_runtime::keep_input(&out, input))?;
    let listener = rank::leads().then(|| Listener::open(&host, port, &out, key.as_deref())).transpose()?;
    let address = listener.as_ref().map(Listener::address).transpose()?;

    allow_many_connections();
    let plan = fitted(&mut setup.blueprint, &setup.machine)?;
    let (mut trainer, tokenizer) = setup.open_device_during(&plan, || folders.load_tokenizer())?;
    inputs.prepare_loading(&mut trainer);
    folders.notice_random_weights(inputs.seed.unwrap_or(0));
    let (loaded, notices) =
        terminal::collect_notices(|| folders.give_weights(&mut trainer, inputs.seed.unwrap_or(0)));
    let expected = shardwright_runtime::Notice::NewAdapters.to_string();
    notices.into_iter().filter(|notice| *notice != expected).for_each(terminal::notice);
    loaded?;
    folders.give_tokenizer(&mut trainer, true)?;

    let absolute = |path: &Path| path.canonicalize().unwrap_or(path.into()).display().to_string();
    let mut names =
        Vec::from_iter(name.into_iter().chain([inputs.plan.display().to_string(), absolute(&inputs.plan)]));
    if let Pretrained::From(place) = &setup.blueprint.spec.model.pretrained
        && weights.as_deref() == Some(place.as_ref())
    {
        names.push(place.clone());
    }
    // A run's folder holds its tokenizer in each checkpoint.
    let source = inputs.reading.tokenizer.clone().or(weights).filter(|_| tokenizer.is_some());
    let source = source
        .map(|place| Checkpoint::find(&place).ok().flatten().map_or(place, |found| found.path().into()));
    let tokenizer_source = source.as_deref().map(absolute);
    let (model, seq) = (names[0].clone(), plan.seq());
    let ready = || {
        let Some(address) = address else { return };
        if !address.ip().is_loopback() {
            terminal::notice("other machines can connect, and the key travels unencrypted");
        }
        let key =
            key.map_or(format!("in {}", out.join(KEY_FILE).display()), |_| format!("that of {KEY_VARIABLE}"));
        let tinker = no_training.map_or(String::new(), |cause| format!(", only for sampling: {cause}"));
        terminal::status(format_args!(
            "serving {model} at http://{address}, with a context of {seq} tokens{tinker}\n\
             Give that to Tinker's client as TINKER_BASE_URL, or with /v1 to OpenAI's. The key is {key}"
        ));
    };
    shardwright_server::serve(
        trainer,
        Served { names, tokenizer, tokenizer_source, no_training },
        listener,
        ready,
    )
}

/// A shell's usual limit of 1,024 open files is below what one client opens. Past the limit, connections wait.
fn allow_many_connections() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a pointer to a live `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(1 << 14));
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

fn why_not_train(blueprint: &Blueprint, is_asked: bool) -> Result<Option<&'static str>> {
    let is_checkpoint = blueprint.weights.as_ref().map(Checkpoint::find).transpose()?.flatten().is_some();
    let has_adapters = blueprint.spec.model.lora.is_some() && (is_checkpoint || blueprint.adapter.is_some());
    let causes = [
        (is_asked, "it was started with --no-training"),
        (blueprint.source == Source::Plan, "a plan is fixed; name the model or its spec"),
        (
            has_adapters,
            "the model has adapters already; merge them with `shardwright export hf`, and serve that",
        ),
    ];
    Ok(causes.into_iter().find(|cause| cause.0).map(|cause| cause.1))
}

/// On all that can have one, unless the spec's `lora` says otherwise.
fn with_adapters(blueprint: &mut Blueprint, rank: Option<u64>, alpha: Option<f64>) -> Result<()> {
    let Blueprint { spec, flags, .. } = blueprint;
    ensure!(flags.role.is_none(), "each request names its own loss; leave out --role, or give --no-training");
    let (model, train) = (&mut spec.model, &spec.train);
    let lora = model.lora.take().unwrap_or_else(|| {
        let named = |path: &str| Selector {
            path: path.split('.').map(String::from).collect(),
            ..Selector::default()
        };
        let parameters = model.parameters();
        let experts =
            std::collections::BTreeSet::from_iter(parameters.iter().filter_map(|own| own.experts_module()));
        let layers = Selector { layers: Some(Layers::ALL), ..Selector::default() };
        let targets = [layers, named("lm")].into_iter().chain(experts.into_iter().map(named)).collect();
        Lora { rank: RANK, alpha: ALPHA, dropout: 0.0, targets, train: Vec::new() }
    });
    let is_balanced =
        model.blocks_with(&[Head::Lm]).any(|block| block.mixture().is_some_and(|moe| moe.has_loss()));
    let extras = [
        (!lora.train.is_empty(), "`train` in `lora`"),
        (lora.dropout > 0.0, "`dropout` in `lora`"),
        (!train.freeze.is_empty(), "`freeze`"),
        (!train.groups.is_empty(), "`group`s"),
        (is_balanced, "routers' auxiliary loss or z-loss"),
    ];
    if let Some((_, extra)) = extras.into_iter().find(|extra| extra.0) {
        return Err(anyhow!(
            "clients alone say what trains and by which loss; take the spec's {extra} out (`shardwright import` writes a \
             model's spec), or give --no-training"
        ));
    }
    model.lora = Some(Lora { rank: rank.unwrap_or(lora.rank), alpha: alpha.unwrap_or(lora.alpha), ..lora });
    spec.roles.retain(|role| role.name != ROLE);
    let text = shardwright_spec::print(&Spec { assertions: Assertions::default(), ..spec.clone() });
    let checked = shardwright_spec::parse("the spec", &format!("{text}\nrole {ROLE} {{ loss = {ROLE} }}\n"));
    *spec =
        checked.map_err(|found| anyhow!("{}", found.errors()[0].message)).context("the clients' adapters")?;
    flags.role = Some(ROLE.into());
    Ok(())
}

/// A pass costs a whole row however few tokens it has, so a CPU gets shorter ones.
fn fitted(blueprint: &mut Blueprint, machine: &Machine) -> Result<Plan> {
    let (seq, sequences) = if machine.device == Device::Cuda { (8192, 256) } else { (2048, 32) };
    if blueprint.spec.train.seq.is_none() {
        blueprint.flags.seq.get_or_insert(most_places(&blueprint.spec.model, seq));
    }
    let plan = blueprint.compile(machine, Picks::Layout)?;
    with_cache(blueprint, plan, machine, sequences)
}
