//! Attention: warpgroup MMA kernels for BF16 on Hopper, `mma` for all other BF16, and a plain kernel for FP32.

pub mod fp8_attention;
pub mod long;
mod mma;

use serde_json::{Value, json};
use shardwright_plan::cuda::{Arg, Launch, Lowering};
use shardwright_plan::op::{Attention, AttentionGrad, AttentionShape, LatentHeads, Mask, stats_cols};
use shardwright_plan::{Op, Tensor};

use crate::Error;
use crate::base::dropout;
use crate::base::kernels::lowering;
use crate::base::kernels::{
    Kernels, Setting, Source, blocks, float, index, pointer, require_vectorised, tensor_map, unsupported,
    view,
};
use shardwright_plan::Implementation;

const HOPPER: &str = "fused attention on tensor cores (wgmma)";
const SPLIT: &str = "fused attention on tensor cores (wgmma), keys and queries apart, in a fixed order";

/// How much of the L2 cache the tiles in flight may count on.
const CACHED_BYTES: u64 = 16 << 20;

/// The summary of an op that the tensor cores' kernels cannot take.
fn plain(chosen: Implementation) -> Option<String> {
    let Implementation::Plain(need) = chosen else { return None };
    Some(format!("fused attention without tensor cores (slow; they need {need})"))
}

fn value_dim(shape: &AttentionShape, v: &Tensor) -> u64 {
    v.cols / shape.kv_heads
}

pub fn latent_heads(op: &LatentHeads, kernels: &mut Kernels) -> Result<Launch, Error> {
    let (whole, heads) = (Op::LatentHeads(op.clone()), op.q.cols / op.head_dim);
    require_vectorised([&op.queries, &op.keys_values, &op.shared, &op.q, &op.k, &op.v])?;
    if !op.head_dim.is_multiple_of(8) || !(op.v.cols / heads).is_multiple_of(8) {
        return unsupported("the parts of a latent head must be multiples of 8");
    }
    let mut constants = json!({ "heads": heads, "head_dim": op.head_dim, "interleaved": op.interleaved, "transposed": op.transposed });
    whole.operands().into_iter().for_each(|(name, _, tensor)| constants[name] = view(tensor));
    let args = whole.operands().into_iter().map(|(_, _, tensor)| pointer(tensor)).collect();
    kernels.launch(Source::new("latent_heads", constants).named(whole.name()), blocks(op.q.rows, 1)?, args)
}

pub fn constants(
    shape: &AttentionShape,
    dropout: Option<&Mask>,
    [q, k, v, out, stats]: [&Tensor; 5],
) -> Result<Value, Error> {
    require_vectorised([q, k, v, out])?;
    if shape.scale <= 0.0 {
        return unsupported("the softmax scale must be positive");
    }
    Ok(json!({
        "tokens": q.rows, "stats_cols": stats.cols, "heads": shape.heads, "kv_heads": shape.kv_heads,
        "head_dim": shape.head_dim, "value_dim": value_dim(shape, v), "scale": float(shape.scale),
        "padded_dim": padded(shape.head_dim), "padded_value": padded(value_dim(shape, v)),
        "window": shape.window.map_or(k.rows, |window| window.min(k.rows)), "folds": shape.folded.size,
        "q": view(q), "k": view(k), "v": view(v), "out": view(out), "dropout": dropout::constants(dropout),
        "cap": float(shape.cap.unwrap_or(0.0)),
    }))
}

/// What every kernel takes after its tensors.
fn last_arguments(shape: &AttentionShape, dropout: &Option<Mask>) -> impl Iterator<Item = Arg> {
    index(shape.folded).into_iter().chain(dropout::arguments(dropout.as_ref()))
}

/// TMA fills the columns past a head's end with zeros.
fn padded(width: u64) -> u64 {
    width.next_multiple_of(64)
}

/// The order of tiles, where each of `tile_heads` heads reads `token_bytes` for each token of its batch row.
/// Tiles that keep in step share what they read, and have no such bytes.
pub fn tile_order(tokens: u64, seq: u64, tile_rows: u64, tile_heads: u64, token_bytes: Option<u64>) -> Value {
    let whole_tiles = seq.is_multiple_of(128) && tokens.is_multiple_of(seq);
    let segment = if whole_tiles { seq } else { stats_cols(tokens) };
    let segments = tokens.div_ceil(segment);
    let segment_tiles = segment.div_ceil(tile_rows);
    let even = AttentionShape::ENOUGH_TILES / segment_tiles;
    let section =
        token_bytes.map_or(even, |bytes| CACHED_BYTES / (segment * bytes)).clamp(1, tile_heads * segments);
    let last_section = even.max(section);
    json!({
        "tile_heads": tile_heads, "segments": segments, "segment": segment, "segment_tiles": segment_tiles,
        "section": section, "last_section": last_section,
    })
}

/// Folded queries do not keep to the batch's rows.
pub fn for_queries(shape: &AttentionShape, q: &Tensor, seq: u64) -> u64 {
    if shape.folded.is_one() { seq } else { q.rows }
}

pub fn forward(
    op: &Attention,
    chosen: Implementation,
    setting @ Setting { seq, .. }: Setting,
    kernels: &mut Kernels,
) -> Result<Lowering, Error> {
    let Attention { shape, dropout, positions, q, k, v, sinks, out, stats, long } = op;
    let mut constants = constants(shape, dropout.as_ref(), [q, k, v, out, stats])?;
    (constants["sinks"], constants["leaves_long"]) = (json!(sinks.as_ref().map(view)), json!(long.is_some()));
    if let Some(summary) = plain(chosen) {
        let source = Source::new("attention_plain", constants).with(json!({ "gradient": false }));
        let args = [q, k, v, out, positions, stats]
            .into_iter()
            .chain(sinks)
            .map(pointer)
            .chain(last_arguments(shape, dropout))
            .collect();
        return Ok(lowering(&summary, vec![kernels.launch(source, blocks(q.rows * shape.heads, 8)?, args)?]));
    }
    if chosen == Implementation::Untuned {
        return Ok(lowering(mma::SUMMARY, mma::forward(op, &constants, setting, kernels)?));
    }
    let (value, group) = (value_dim(shape, v), shape.heads / shape.kv_heads);
    let widths = padded(shape.head_dim) + padded(value);
    // A narrow head spends longer on its softmax than on its MMAs, and has the registers for a third warpgroup.
    let warpgroups = if widths == 128 && shape.folded.is_one() { 3 } else { 2 };
    let (rows, token_bytes) = (64 * warpgroups, Some((2 * widths).div_ceil(group)));
    let block_keys = if shape.is_wide(v.cols) { 64 } else { 128 };
    let source = Source::new("attention_hopper", constants)
        .warp_specialised(&[64, 128, 192, 256])
        .threads(128 + 128 * warpgroups)
        .with(tile_order(q.rows, for_queries(shape, q, seq), rows.into(), shape.heads, token_bytes))
        .with(json!({ "stages": (512 / widths).max(2), "warpgroups": warpgroups, "block_keys": block_keys }));
    let mut args =
        vec![tensor_map(q, shape.head_dim, rows, 64), tensor_map(k, shape.head_dim, block_keys, 64)];
    args.extend([tensor_map(v, value, block_keys, 64), tensor_map(out, value, 16, 64)]);
    args.extend(
        [positions, stats].into_iter().chain(sinks).map(pointer).chain(last_arguments(shape, dropout)),
    );
    Ok(lowering(HOPPER, vec![kernels.lending(source, q.rows.div_ceil(rows.into()) * shape.heads, args)?]))
}

pub fn gradient(
    op: &AttentionGrad,
    chosen: Implementation,
    setting @ Setting { seq, .. }: Setting,
    kernels: &mut Kernels,
) -> Result<Lowering, Error> {
    let AttentionGrad {
        shape,
        dropout,
        positions,
        remaining,
        q,
        k,
        v,
        out,
        stats,
        dy,
        dq,
        dk,
        dv,
        sinks,
        scratch,
        partial_kv,
        pairs,
        long,
    } = op;
    require_vectorised([dy, dq, dk, dv])?;
    let mut constants = constants(shape, dropout.as_ref(), [q, k, v, out, stats])?;
    constants["leaves_long"] = json!(long.is_some());
    let source = |template| {
        Source::new(template, constants.clone()).with(
            json!({ "dy": view(dy), "dk": view(dk), "dv": view(dv), "pairs": pairs.as_ref().map(view) }),
        )
    };
    let (plain, value) = (plain(chosen), value_dim(shape, v));
    let at_once = chosen == Implementation::Tuned;
    let clears = at_once || chosen == Implementation::Untuned && op.is_one_mma_kernel(setting.deterministic);

    let team = (value.max(if clears { shape.head_dim } else { 0 }) / 8).next_power_of_two();
    let deltas = kernels.launch(
        source("attention_delta").with(json!({
            "team": team, "clears": clears, "sinks": sinks.map(|both| both.each_ref().map(view)),
            "in_base_two": at_once || chosen == Implementation::SplitBackward,
        })),
        blocks(stats.elements(), 256 / team)?,
        [out, dy, scratch, dq, stats].into_iter().chain(sinks.iter().flatten()).map(pointer).collect(),
    )?;
    if let Some(summary) = plain {
        let source =
            source("attention_plain").named("attention_grad_plain").with(json!({ "gradient": true }));
        let args = [q, k, v, dy, dq, dk, dv, positions, remaining, stats, scratch]
            .map(pointer)
            .into_iter()
            .chain(last_arguments(shape, dropout))
            .collect();
        let grid = blocks(q.rows * shape.heads + k.rows * shape.kv_heads, 8)?;
        return Ok(lowering(&summary, vec![deltas, kernels.launch(source, grid, args)?]));
    }

    let (dim, widths) = (padded(shape.head_dim), padded(shape.head_dim) + padded(value));
    let maps = |x, y, rows| [tensor_map(x, shape.head_dim, rows, 64), tensor_map(y, value, rows, 64)];
    let (shares, key_heads) = (op.shares(), op.shares() * shape.kv_heads);
    let by_key = tile_order(k.rows, seq, 128, key_heads, (!at_once).then_some(2 * widths));
    let tiles =
        |keys: bool| if keys { k.rows.div_ceil(128) * key_heads } else { q.rows.div_ceil(128) * shape.heads };
    let for_keys =
        |source: Source| source.with(by_key.clone()).with(json!({ "kv_heads": key_heads, "shares": shares }));
    let [dk_partial_kv, dv_partial_kv] = partial_kv.map_or([*dk, *dv], |partial_kv| {
        [partial_kv.columns(0, shares * dk.cols), partial_kv.columns(shares * dk.cols, shares * dv.cols)]
    });
    let (results, mut launches) = (maps(&dk_partial_kv, &dv_partial_kv, 16), vec![deltas]);
    if chosen == Implementation::Untuned {
        launches.extend(mma::gradient(op, [dk_partial_kv, dv_partial_kv], &constants, setting, kernels)?);
    } else if at_once {
        let source = for_keys(source("attention_grad_hopper").warp_specialised(&[64, 128]));
        let ([q, dy], [k, v]) = (maps(q, dy, (8192 / dim) as u32), maps(k, v, 128));
        let mut args = vec![q, k, v, dy, tensor_map(dq, shape.head_dim, 64, 32)];
        args.extend(results.into_iter().chain([remaining, stats, scratch].map(pointer)));
        launches.push(kernels.lending(source, tiles(true), args)?);
    } else {
        let token_bytes = Some((2 * widths).div_ceil(shape.heads / shape.kv_heads));
        let by_query = tile_order(q.rows, for_queries(shape, q, seq), 128, shape.heads, token_bytes);
        let is_wide = shape.is_wide(v.cols);
        // Each with its one result, if it has no registers for two.
        let (of_keys, of_values, of_queries) =
            (("keys", Some(dk_partial_kv)), ("values", Some(dv_partial_kv)), ("queries", Some(*dq)));
        let sides = match pairs {
            Some(_) => vec![of_values],
            None if is_wide => vec![of_keys, of_values, of_queries],
            None => vec![("keys", None), of_queries],
        };
        for (side, result) in sides {
            let keys = side != "queries";
            // Two wide tiles of a block's own leave little room for their partners.
            let (partners, stages) = match side {
                "values" => (64, 2),
                _ => (if is_wide { 32 } else { 64 }, 3),
            };
            let source = source("attention_grad_split")
                .named(&format!("attention_grad_{side}"))
                .warp_specialised(&[32, 64, 128, 192, 256])
                .with(json!({
                    "keys": keys, "shares": 1, "partners": partners, "stages": stages, "result": result.as_ref().map(view),
                    "with_x": side != "values", "with_y": side == "values" || result.is_none(),
                }));
            let (source, mut args, limits) = match keys {
                true => (for_keys(source), [maps(k, v, 128), maps(q, dy, partners)].concat(), remaining),
                false => (
                    source.with(by_query.clone()),
                    [maps(q, dy, 128), maps(k, v, partners)].concat(),
                    positions,
                ),
            };
            args.extend(result.map_or(results.to_vec(), |result| vec![pointer(&result)]));
            args.extend(
                [limits, stats, scratch]
                    .into_iter()
                    .chain(pairs)
                    .map(pointer)
                    .chain(last_arguments(shape, dropout)),
            );
            launches.push(kernels.lending(source, tiles(keys), args)?);
        }
        if let Some(pairs) = pairs {
            if shape.pairs(k.rows, v.cols, seq) != Some([pairs.rows, pairs.cols]) {
                return unsupported("its room for pairs does not fit its rows");
            }
            let side = |name: &str, result: &Tensor, stages: u64| {
                let own =
                    json!({ "keys": name == "keys", "shares": 1, "stages": stages, "result": view(result) });
                source("attention_grad_pairs")
                    .named(&format!("attention_grad_{name}"))
                    .warp_specialised(&[64, 128, 192, 256])
                    .with(own)
            };
            let ([q, dy], [k, _], [_, v]) = (maps(q, dy, 64), maps(k, v, 64), maps(k, v, 128));
            for (source, mut args, rest, keys) in [
                (
                    for_keys(side("keys", &dk_partial_kv, 2)),
                    vec![v, dy, q],
                    [&dk_partial_kv, remaining],
                    true,
                ),
                (side("queries", dq, 4).with(by_query), vec![k], [dq, positions], false),
            ] {
                args.extend(rest.into_iter().chain([scratch, pairs]).map(pointer));
                launches.push(kernels.lending(source, tiles(keys), args)?);
            }
        }
    }
    if let Some(partial_kv) = partial_kv {
        let source = source("attention_partial_kv").with(json!({ "shares": shares }));
        let grid = blocks(k.rows * (dk.cols + dv.cols) / 8, 256)?;
        launches.push(kernels.launch(source, grid, [partial_kv, dk, dv].map(pointer).into())?);
    }
    let summary = match chosen {
        Implementation::Tuned => HOPPER,
        Implementation::Untuned => mma::SUMMARY,
        _ => SPLIT,
    };
    Ok(lowering(summary, launches))
}
