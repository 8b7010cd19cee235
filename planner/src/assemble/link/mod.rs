//! Puts the body together: the table of state, and for each stage the programs whose calls bind routines to its arena.

mod calls;
mod programs;
mod routers;
mod scales;
mod state;
mod task;

use shardwright_plan::{Body, ColumnPlace, Constant, Routine, Stage, cuda};

use self::calls::Routines;
use crate::assemble::arena::Arena;
use crate::assemble::optimizer;
use crate::assemble::stages::Contents;
use crate::model::units::Chain;
use crate::passes::Compiled;
use crate::passes::lower::Key;
use crate::{Context, Draft, Error};

/// One stage of a draft.
#[derive(Clone, Copy)]
struct Site<'a> {
    context: &'a Context<'a>,
    chain: &'a Chain,
    /// For each unit of the model.
    units: &'a [&'a Compiled],
    contents: &'a Contents,
    arena: &'a Arena,
    /// Whether only its time is wanted.
    is_sketch: bool,
}

fn sites<'a>(context: &'a Context, draft: &'a Draft, units: &'a [&'a Compiled]) -> Vec<Site<'a>> {
    let chain = &draft.chain;
    draft
        .stages
        .iter()
        .map(|(contents, arena)| Site { context, chain, units, contents, arena, is_sketch: false })
        .collect()
}

/// All of a body that a step's time depends on.
pub fn stages(context: &Context, draft: &Draft) -> Result<(Vec<Routine>, Vec<Stage>), Error> {
    let (routines, stages) = stages_with(context, draft, true)?;
    Ok((routines.all, stages))
}

fn stages_with(context: &Context, draft: &Draft, is_sketch: bool) -> Result<(Routines, Vec<Stage>), Error> {
    let (units, mut routines) = (draft.units(), Routines::default());
    let stages = sites(context, draft, &units)
        .into_iter()
        .map(|site| stage(Site { is_sketch, ..site }, &mut routines))
        .collect();
    if context.layout.tp_chunks > Some(1) && routines.chunk_rows.is_none() {
        let why = "no GEMM of this plan can hide a collective by --tp-chunks; leave it out. \
                   Under sp that takes a dense MLP with no dropout inside it, and in FP8 one scale a tensor";
        return Err(Error::Invalid(why.into()));
    }
    Ok((routines, stages))
}

pub fn link(context: &Context, draft: &Draft) -> Result<Body, Error> {
    let units = draft.units();
    let (sites, (Routines { all: routines, chunk_rows, .. }, mut stages)) =
        (sites(context, draft, &units), stages_with(context, draft, false)?);
    for (pairs, stage) in context.prices().pairs(&routines, &stages).into_iter().zip(&mut stages) {
        stage.pairs = pairs;
    }
    Ok(Body {
        mesh: context.mesh(),
        batch: context.batch(),
        schedule: context.schedule(),
        optimizer: optimizer::settings(&context.spec.train),
        routers: routers::table(&sites),
        task: task::of(context, &draft.chain),
        delayed_scales: scales::table(&sites),
        routines,
        chunk_rows: context.layout.chunk_tokens.or(chunk_rows),
        stages,
        hugging_face: crate::assemble::hugging_face::mapping(context.spec, context.role()),
        cuda: cuda::Table {
            capability: context.gpu.capability,
            deterministic: context.layout.deterministic,
            reserve_bytes: crate::cost::reserve::reserve_bytes(context.spec, context.layout),
            ..cuda::Table::default()
        },
        state: state::table(&sites),
    })
}

fn stage(site: Site, routines: &mut Routines) -> Stage {
    let Site { context, units, contents, arena, .. } = site;
    let (mut columns, mut constants) = (Vec::new(), Vec::new());
    for (key, &offset) in &arena.common {
        if let Key::Column(column, share) = *key {
            columns.push(ColumnPlace { column, share, at: arena.binding(offset) });
        }
        if let &Key::RopeTable(index) = key {
            let (rope, head_dim) = context.spec.model.rope_tables()[index];
            let table = rope.table(head_dim);
            let (frequencies, factor, seq) =
                (table.inverse_frequencies, table.attention_factor, context.layout.seq);
            constants.push(Constant::RopeTable {
                offset,
                positions: seq,
                long: table.long.filter(|(most, _)| seq > *most).map(|(_, long)| long).unwrap_or_default(),
                frequencies,
                factor,
            });
        }
    }
    Stage {
        arena_bytes: arena.bytes(),
        regions: arena.regions.clone(),
        slots: contents.slots,
        buckets: if site.is_sketch { Vec::new() } else { state::buckets(site) },
        columns,
        constants,
        dropout_keys: arena.dropout_keys(),
        max_norm: arena.common[&Key::MaxNorm],
        gradient_norm: arena.common[&Key::Clip],
        ports: contents.chunks.iter().map(|chunk| arena.ports(chunk, units)).collect(),
        programs: programs::all(site, routines),
        pairs: Vec::new(),
    }
}
