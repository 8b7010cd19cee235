//! How ranks divide attention's heads, which are `kv_heads x group`.

use std::collections::BTreeSet;

use shardwright_spec::{Block, Model};

/// Heads as `(kv_heads, group)`.
type Heads = (u64, u64);

/// Those that its layers and its MTP head use, each once.
pub fn blocks(model: &Model) -> impl Iterator<Item = &Block> {
    let runs = model.layers.chunk_by(PartialEq::eq).map(|run| run[0]);
    let used: BTreeSet<_> = runs.chain(model.mtp.map(|mtp| mtp.block)).collect();
    used.into_iter().map(|id| model.block(id))
}

pub fn heads(block: &Block) -> Option<Heads> {
    block.heads().map(|(heads, kv_heads)| (kv_heads, heads / kv_heads))
}

/// How many of `ranks` share each key head, and the heads that each is left with. A rank's queries are one run of
/// heads, so the queries of a key head are split only once no rank has two key heads.
pub fn split((kv_heads, group): Heads, ranks: u32) -> Option<(u32, Heads)> {
    let ranks = u64::from(ranks);
    if kv_heads.is_multiple_of(ranks) {
        return Some((1, (kv_heads / ranks, group)));
    }
    let sharing = ranks / kv_heads;
    (ranks.is_multiple_of(kv_heads) && group.is_multiple_of(sharing))
        .then(|| (sharing as u32, (1, group / sharing)))
}

pub fn splits_heads(block: &Block, ranks: u32) -> bool {
    heads(block).is_none_or(|heads| split(heads, ranks).is_some())
}

/// The least factor of `cp` that leaves a number over which the heads of every layer can be split. It is one for the
/// model, since it decides which tokens a rank has.
pub fn folded_ranks(model: &Model, tp: u32, cp: u32) -> u32 {
    let all: Vec<_> = blocks(model).filter_map(heads).collect();
    let takes =
        |ranks| all.iter().all(|&heads| split(heads, tp).and_then(|(_, left)| split(left, ranks)).is_some());
    (1..cp).find(|&folded| cp.is_multiple_of(folded) && takes(cp / folded)).unwrap_or(cp)
}
