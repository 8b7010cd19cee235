//! `shardwright compile` and `explain`, which give the same report.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use shardwright_plan::Plan;
use shardwright_planner::{self as planner, Printed, human_bytes};
use shardwright_runtime::PlanInternals;

use crate::overrides::OverrideArgs;
use crate::{files, source, terminal};

#[derive(clap::Args)]
pub struct CompileArgs {
    /// A spec; or a config.json, a model's folder or a hub id
    spec: PathBuf,
    /// The plan to write [default: the spec's name, with .plan]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the file if it holds something else
    #[arg(long)]
    force: bool,
    /// Print the report of `explain --json`
    #[arg(long)]
    json: bool,
    /// Print what each pass makes of each kind of block
    #[arg(long, conflicts_with = "json")]
    print_passes: bool,
    #[command(flatten)]
    overrides: OverrideArgs,
}

#[derive(clap::Args)]
pub struct ExplainArgs {
    /// The plan
    plan: PathBuf,
    /// Print the whole report as JSON
    #[arg(long, group = "view")]
    json: bool,
    /// Also list each op, with its estimated time and its kernel
    #[arg(long, group = "view")]
    ops: bool,
    /// Print the plan's instructions and offsets instead
    #[arg(long, group = "view")]
    instructions: bool,
    /// Print the spec that the plan holds instead
    #[arg(long, group = "view")]
    spec: bool,
    /// Write the report as one self-contained web page instead
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the predicted step as a trace for Perfetto instead
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write each kind of block's graph for Graphviz instead
    #[arg(long, value_name = "FILE")]
    dot: Option<PathBuf>,
    /// Replace those files if they hold something else
    #[arg(long)]
    force: bool,
}

pub fn compile(args: CompileArgs) -> Result<()> {
    let (spec, overrides, profile) = source::spec_to_plan(&args.spec, &args.overrides)?;
    let output = args.output.unwrap_or_else(|| match args.spec.is_file() {
        true => args.spec.with_extension("plan"),
        false => format!("{}.plan", args.spec.file_name().unwrap_or("model".as_ref()).display()).into(),
    });
    files::keep_inputs(&output, profile.as_deref().into_iter().chain([args.spec.as_path()]))?;
    if args.print_passes {
        for Printed { kind, pass, text } in planner::print_passes(&spec, &overrides)? {
            terminal::print(format_args!("== {kind}: {pass} ==\n{text}"))?;
        }
    }
    let plan = shardwright_driver::compile(&spec, &overrides)?;
    files::write(&output, &plan.to_bytes()?, args.force)?;
    if args.json {
        return terminal::print_json(&planner::explain_fully(&plan.envelope, &plan.body));
    }
    let report = planner::explain(&plan);
    terminal::status(format_args!(
        "wrote {}: {} of memory, and an estimated {:.3} s a step on {} x {}",
        output.display(),
        human_bytes(report.peak_bytes),
        report.estimate.step_seconds,
        report.layout.gpus,
        report.layout.gpu
    ));
    Ok(())
}

pub fn explain(args: ExplainArgs) -> Result<()> {
    let plan = files::read_plan(&args.plan)?;
    let whole = Plan { envelope: plan.envelope().clone(), body: (**plan.body()).clone() };
    type View = fn(&Plan) -> Result<String, planner::Error>;
    let views: [(_, View); 3] = [
        (&args.html, planner::html),
        (&args.trace, planner::predicted_trace),
        (&args.dot, |plan| planner::graphviz(&plan.envelope)),
    ];
    let views: Vec<_> = views.into_iter().filter_map(|(path, view)| Some((path.as_ref()?, view))).collect();
    for (index, (path, _)) in views.iter().enumerate() {
        files::keep_inputs(path, [args.plan.as_path()])?;
        ensure!(
            views[..index].iter().all(|(other, _)| other != path),
            "{}: two views name this file",
            path.display()
        );
    }
    let texts = views.iter().map(|(path, view)| {
        let text = view(&whole)?;
        files::keep_different(path, text.as_bytes(), args.force).map(|()| (path, text))
    });
    for (path, text) in texts.collect::<Result<Vec<_>>>()? {
        files::write(path, text.as_bytes(), args.force)?;
        terminal::status(format_args!("wrote {}", path.display()));
    }
    if args.instructions {
        return terminal::print(plan.body());
    }
    if args.spec {
        return terminal::print(&plan.envelope().spec);
    }
    let report = planner::explain_fully(&whole.envelope, &whole.body);
    match (args.json, args.ops) {
        (true, _) => terminal::print_json(&report),
        (false, true) => terminal::print(format_args!(
            "{report}
{}",
            report.ops()
        )),
        (false, false) if views.is_empty() => terminal::print(report),
        (false, false) => Ok(()),
    }
}
