//! The layer list: `[first, [local * 3, global] * 6]`. Lengths are checked before anything is repeated.

use std::collections::BTreeMap;

use super::value::Field;
use crate::BlockId;
use crate::base::diagnostic::suggest;
use crate::base::limits;
use crate::syntax::Kind;

pub(super) fn layers(field: Field<'_>, blocks: &[&str]) -> Option<Vec<BlockId>> {
    let ids = blocks.iter().enumerate().rev().map(|(id, &name)| (name, BlockId(id))).collect();
    let (_, layers) = expand(field, &Blocks { names: blocks, ids }, true)?;
    if layers.is_empty() {
        return field.checker.refuse(|| field.error("a model needs at least one layer"));
    }
    Some(layers)
}

struct Blocks<'a> {
    names: &'a [&'a str],
    ids: BTreeMap<&'a str, BlockId>,
}

/// The number of layers, and the layers if they are `used`. What is repeated zero times is checked but not built.
fn expand(field: Field<'_>, blocks: &Blocks<'_>, used: bool) -> Option<(usize, Vec<BlockId>)> {
    let checker = field.checker;
    let too_many =
        || checker.refuse(|| field.error(format!("a model has at most {} layers", limits::LAYERS)));
    match (&field.expr.kind, field.expr.word()) {
        (_, Some(name)) => {
            let block = blocks.ids.get(name);
            if block.is_none() {
                checker.absent(|| {
                    let help = match blocks.names {
                        [] => format!("declare it: `block {name} {{ attention = ..., mlp = ... }}`"),
                        names => suggest(name, names),
                    };
                    field.error(format!("there is no block `{name}`")).help(help)
                });
            }
            block.map(|&block| (1, if used { vec![block] } else { Vec::new() }))
        }
        (Kind::List(elements), _) => {
            let (mut count, mut layers, mut sound) = (0, Vec::new(), true);
            for expr in elements {
                match expand(Field { expr, ..field }, blocks, used) {
                    Some((added, _)) if count + added > limits::LAYERS => return too_many(),
                    Some((added, more)) => {
                        count += added;
                        layers.extend(more);
                    }
                    None => sound = false,
                }
            }
            sound.then_some((count, layers))
        }
        (Kind::Chain(first, counts), _) if counts.iter().all(|&(operator, _)| operator == '*') => {
            let times =
                counts.iter().try_fold(1usize, |times, (_, expr)| {
                    Some(times.saturating_mul(
                        Field { checker, name: "count", expr }.whole(0, limits::SIZE)? as usize
                    ))
                });
            let used = used && times.is_some_and(|times| times > 0);
            let ((count, once), times) = expand(Field { expr: first, ..field }, blocks, used).zip(times)?;
            if count.saturating_mul(times) > limits::LAYERS {
                return too_many();
            }
            Some((count * times, if once.is_empty() { once } else { once.repeat(times) }))
        }
        _ => checker.refuse(|| {
            field
                .error("expected a block, a list, or either of them times a count")
                .help("write `[dense * 12]`, or with arithmetic `[dense * (depth - 2)]`")
        }),
    }
}
