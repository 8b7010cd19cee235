//! Whether the parallel sizes suit each other and the model. A refusal names the nearest values that do.

use shardwright_plan::op::Collective;
use shardwright_plan::{Layout, MAX_EXPERTS, MAX_INDEX, MAX_RANKS, MAX_ROUTED_TOKENS};
use shardwright_spec::{Mixture, Model};

use super::{MOST_TOKEN_CHUNKS, require};
use crate::Error;
use crate::layout::heads::{blocks, folded_ranks, splits_heads};

pub fn check(model: &Model, layout: &Layout) -> Result<(), Error> {
    let &Layout { gpus, tp, pp, vpp, cp, ep, etp, dp, zero, replicas, .. } = layout;
    let sizes = [
        ("tp", tp),
        ("pp", pp),
        ("vpp", vpp),
        ("cp", cp),
        ("ep", ep),
        ("etp", etp),
        ("dp", dp),
        ("replicas", replicas),
        ("gpus", gpus),
    ];
    for (name, size) in sizes {
        require(size > 0, || format!("{name} = 0; it must be at least 1"))?;
        require(u64::from(size) <= MAX_RANKS, || {
            format!("{name} = {size}; a plan has at most {MAX_RANKS} ranks")
        })?;
    }
    require(zero <= 3, || format!("zero = {zero}; the ZeRO stage can be 0, 1, 2 or 3"))?;
    check_heads(model, tp)?;
    check_pipeline(model, layout)?;
    check_gpus(layout)?;
    require(replicas == 1 || zero > 0, || {
        format!(
            "replicas = {replicas} limits the ranks that ZeRO shards over, and zero = 0; set zero to 1, 2 or 3"
        )
    })?;
    require(dp.is_multiple_of(replicas), || {
        let divisors =
            nearest(replicas.into(), (1..=dp).filter(|&size| dp.is_multiple_of(size)).map(u64::from));
        format!("replicas = {replicas} does not divide dp = {dp}; replicas can be {divisors}")
    })?;
    check_experts(model, layout)?;
    check_tp_chunks(model, layout)?;
    let multiple = seq_multiple(model, layout);
    require(layout.seq.is_multiple_of(multiple), || {
        let seq = layout.seq;
        let near = [seq / multiple, seq / multiple + 1]
            .into_iter()
            .filter(|&count| count > 0)
            .map(|count| count.saturating_mul(multiple));
        let splitters = if tp_splits_tokens(model, layout) {
            format!("cp = {cp} and tp = {tp} cut")
        } else {
            format!("cp = {cp} cuts")
        };
        format!(
            "{splitters} a row into {multiple} equal parts, and seq = {seq} does not divide; seq can be {}",
            nearest(seq, near)
        )
    })
}

fn check_tp_chunks(model: &Model, layout: &Layout) -> Result<(), Error> {
    let Some(count) = layout.tp_chunks.filter(|&count| count != 1) else { return Ok(()) };
    let most = Collective::MOST_CHUNKS;
    require((1..=most).contains(&count), || format!("--tp-chunks {count}; it can be from 1 to {most}"))?;
    require(layout.tp > 1, || "--tp-chunks hides the collectives of tp, and tp = 1; leave it out".into())?;
    require(!layout.overlap && layout.chunk_tokens.is_none(), || {
        "--tp-chunks goes with neither --overlap nor --chunk-tokens; leave one out".into()
    })?;
    let (tokens, of_rank) =
        (layout.seq.saturating_mul(layout.micro_batch), count * if layout.sp { layout.tp } else { 1 });
    let parts = u64::from(of_rank) * u64::from(layout.cp);
    require(tokens.is_multiple_of(parts), || {
        format!(
            "--tp-chunks {count} cuts a micro-batch into {parts} equal parts, and it has {tokens} tokens; \
             change seq, micro_batch or the count"
        )
    })?;
    // The verifier follows every value, weights' copies too, in parts of that size.
    let least = model.hidden.div_ceil(1024).max((tokens / u64::from(layout.cp)).div_ceil(MOST_TOKEN_CHUNKS));
    require(tokens / parts >= least, || {
        format!(
            "--tp-chunks {count} makes parts of {} tokens, and they need at least {least}; take fewer",
            tokens / parts
        )
    })
}

/// What `seq` must be a multiple of. A fold cuts each of its shares in two.
pub fn seq_multiple(model: &Model, layout: &Layout) -> u64 {
    let parts = u64::from(layout.cp) * u64::from(if tp_splits_tokens(model, layout) { layout.tp } else { 1 });
    let folded = u64::from(folded_ranks(model, layout.tp, layout.cp));
    if folded > 1 && !(parts / folded).is_multiple_of(2) { 2 * parts } else { parts }
}

/// Under sequence parallelism, and always on the way to experts and in what layers share.
fn tp_splits_tokens(model: &Model, layout: &Layout) -> bool {
    layout.tp > 1 && (layout.sp || mixtures(model).next().is_some() || model.shares_values())
}

fn mixtures(model: &Model) -> impl Iterator<Item = &Mixture> {
    let runs = model.layers.chunk_by(PartialEq::eq).map(|run| run[0]);
    runs.chain(model.mtp.map(|mtp| mtp.block)).filter_map(|id| model.block(id).mixture())
}

fn check_experts(model: &Model, layout: &Layout) -> Result<(), Error> {
    let &Layout { tp, cp, dp, ep, etp, replicas, seq, micro_batch, .. } = layout;
    let Some(most) = mixtures(model).map(|moe| moe.experts).max() else {
        return require(ep == 1 && etp == 1, || {
            format!("ep = {ep} and etp = {etp} split experts, and the model has none; leave both at 1")
        });
    };
    require(most <= MAX_EXPERTS, || format!("a layer has {most} experts; it can have up to {MAX_EXPERTS}"))?;
    let ranks = tp * cp * dp / replicas;
    let stage = if replicas > 1 { "tp * cp * dp / replicas" } else { "tp * cp * dp" };
    require(ranks.is_multiple_of(etp), || {
        let divisors = (1..=ranks).filter(|&size| ranks.is_multiple_of(size)).map(u64::from);
        format!("etp = {etp} does not divide {stage} = {ranks}; etp can be {}", nearest(etp.into(), divisors))
    })?;
    if let Some(lora) = model.lora.as_ref().filter(|lora| etp > 1 || lora.dropout > 0.0) {
        let adapted = |weight: &shardwright_spec::Parameter| {
            weight.experts_module().is_some() && lora.adapts(model, weight)
        };
        require(!model.parameters_with(&model.heads()).iter().any(adapted), || {
            "adapters on routed experts need etp = 1, and as in PEFT, no dropout".into()
        })?;
    }
    // The experts' kernels leave padding to the activation.
    let is_padded = |moe: &Mixture, etp: u32| !moe.ffn.is_multiple_of(u64::from(etp) * super::WIDTH_MULTIPLE);
    if let Some(moe) = mixtures(model).find(|moe| is_padded(moe, etp) && !moe.activation.keeps_zeros()) {
        let working =
            (1..=ranks).filter(|&size| ranks.is_multiple_of(size) && !is_padded(moe, size)).map(u64::from);
        return Err(Error::Invalid(format!(
            "etp = {etp} would pad the experts' ffn = {} with zeros, which their activation does not keep; etp can be {}",
            moe.ffn,
            nearest(etp.into(), working)
        )));
    }
    let undivided =
        |ep: u64| mixtures(model).map(|moe| moe.experts).find(|experts| !experts.is_multiple_of(ep));
    let works = |ep: &u64| u64::from(ranks / etp).is_multiple_of(*ep) && undivided(*ep).is_none();
    require(works(&ep.into()), || {
        let why = match undivided(ep.into()) {
            Some(experts) => format!("ep = {ep} does not divide experts = {experts}"),
            None => format!("ep = {ep} times etp = {etp} does not divide {stage} = {ranks}"),
        };
        format!("{why}; ep can be {}", nearest(ep.into(), (1..=most).filter(works)))
    })?;
    // A round's rows are at most every choice of every token of the ranks that share the experts.
    let choices =
        mixtures(model).map(|moe| moe.top_k.next_multiple_of(8)).max().unwrap_or(1) * u64::from(ep * etp);
    let (tokens, limit) =
        (seq.saturating_mul(micro_batch) / u64::from(tp * cp), MAX_ROUTED_TOKENS.min(MAX_INDEX / choices));
    require(tokens <= limit, || {
        format!(
            "a rank would route {tokens} tokens at a time, and can route {limit}; lower seq or micro_batch"
        )
    })
}

fn check_heads(model: &Model, tp: u32) -> Result<(), Error> {
    let unsplit = |tp| blocks(model).find(|block| !splits_heads(block, tp));
    let Some(block) = unsplit(tp) else { return Ok(()) };
    let (name, (heads, kv_heads)) = (&block.name, block.heads().unwrap_or((1, 1)));
    let why = match heads.is_multiple_of(tp.into()) {
        true => format!("neither divides nor is a multiple of kv_heads = {kv_heads}"),
        false => format!("does not divide heads = {heads}"),
    };
    let working = (1..=heads.min(MAX_RANKS) as u32).filter(|&tp| unsplit(tp).is_none()).map(u64::from);
    Err(Error::Invalid(format!(
        "tp = {tp} {why} in block `{name}`; tp can be {}",
        nearest(tp.into(), working)
    )))
}

fn check_pipeline(model: &Model, layout: &Layout) -> Result<(), Error> {
    let &Layout { pp, vpp, zero_bubble, ref stage_layers, .. } = layout;
    require(pp > 1 || vpp == 1, || {
        format!("vpp = {vpp} interleaves pipeline stages, and pp = 1; raise pp, or set vpp = 1")
    })?;
    require(pp > 1 || !zero_bubble, || {
        "zero_bubble is a pipeline schedule, and pp = 1; raise pp, or turn it off".into()
    })?;
    if layout.overlap {
        require([layout.tp, layout.cp, layout.ep, layout.etp] != [1; 4], || {
            "--overlap hides the collectives of tp, cp and ep, and there are none; leave it out".into()
        })?;
        require(!zero_bubble && layout.offload.is_none(), || {
            "--overlap goes with neither zero_bubble nor --offload; leave one out".into()
        })?;
    }
    // The embedding and the head can each be a part.
    let (parts, layers) = (u64::from(pp) * u64::from(vpp), model.layers.len() as u64);
    require(parts <= layers + 2, || {
        let most = match (layers + 2) / u64::from(pp) {
            0 => format!("pp can be up to {}, with vpp = 1", layers + 2),
            vpp => format!("at this pp, vpp can be up to {vpp}"),
        };
        format!(
            "pp = {pp} and vpp = {vpp} make {parts} parts of {layers} layers, an embedding and a head; {most}"
        )
    })?;
    if stage_layers.is_empty() {
        return Ok(());
    }
    let (given, sum) =
        (stage_layers.len() as u64, stage_layers.iter().map(|&count| u64::from(count)).sum::<u64>());
    require((given, sum) == (parts, layers), || {
        format!(
            "stage_layers puts {sum} layers in {given} parts; it needs {parts} numbers (pp * vpp) that add up to {layers}"
        )
    })?;
    require(!stage_layers.iter().rev().skip(1).rev().skip(1).any(|&count| count == 0), || {
        "stage_layers leaves a part empty; only the first and the last, which have the embedding and the head, can be 0".into()
    })
}

fn check_gpus(layout: &Layout) -> Result<(), Error> {
    let &Layout { gpus, tp, pp, cp, dp, .. } = layout;
    let replica = u64::from(tp) * u64::from(cp) * u64::from(pp);
    let needed = replica.saturating_mul(dp.into());
    require(needed == u64::from(gpus), || {
        let other = match u64::from(gpus).is_multiple_of(replica) {
            true => format!("dp = {}", u64::from(gpus) / replica),
            false => format!("sizes whose product divides {gpus}"),
        };
        format!(
            "tp = {tp}, cp = {cp}, pp = {pp} and dp = {dp} take {needed} GPUs, and gpus = {gpus}; use gpus = {needed}, or {other}"
        )
    })
}

/// Up to six of `values`, those nearest to `asked`, such as `1, 2 or 4`.
fn nearest(asked: u64, values: impl Iterator<Item = u64>) -> String {
    let mut values: Vec<_> = values.collect();
    values.sort_by_key(|value| value.abs_diff(asked));
    values.truncate(6);
    values.sort_unstable();
    let words: Vec<_> = values.iter().map(u64::to_string).collect();
    match words.split_last() {
        Some((last, rest @ [_, ..])) => format!("{} or {last}", rest.join(", ")),
        _ => words.concat(),
    }
}
