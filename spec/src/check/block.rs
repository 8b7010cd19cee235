//! Blocks. A derived block starts from its base's settings as they were written, so a default such
//! as `head_dim` follows an override of `heads`.

use super::fields::{Fields, Section, Shape};
use super::value::Field;
use super::{experts, latent};
use crate::diagnostic::{Diagnostic, one_of, suggest};
use crate::syntax::{Body, Expr, Item, Name, Segment};
use crate::{Attention, Block, Mlp, Positions, limits};

const BLOCK: Shape = Shape::of("block", &["attention", "mlp"]);
const ATTENTIONS: &[Shape] = &[
    Shape::of(
        "gqa",
        &["heads", "kv_heads", "head_dim", "qk_norm", "qkv_bias", "output_bias", "window", "scale"],
    )
    .later(LATER_IN_ATTENTION),
    Shape::of("mha", &["heads", "head_dim", "qk_norm", "qkv_bias", "output_bias", "window", "scale"])
        .later(LATER_IN_ATTENTION),
    latent::MLA,
];
pub(super) const LATER_IN_ATTENTION: &[&str] = &["sinks", "soft_cap"];
const MLPS: &[Shape] =
    &[Shape::of("swiglu", &["ffn", "bias"]), Shape::of("gelu", &["ffn", "bias", "tanh"]), experts::MOE];

/// The calls that make up a block; `None` where one is wrong.
#[derive(Clone, Default)]
struct Written<'a> {
    attention: Option<Fields<'a>>,
    mlp: Option<Fields<'a>>,
}

pub(super) fn blocks<'a>(
    sections: &[(Name<'a>, Section<'a>)],
    hidden: Option<u64>,
    positions: Option<&Positions>,
) -> Option<Vec<Block>> {
    let mut written: Vec<Written<'a>> = Vec::new();
    let mut blocks = Vec::new();
    for (name, section) in sections {
        let base = section.base.map(|base| find_base(base, *section, sections, &written));
        let calls = calls(*section, base);
        let attention = calls.attention.as_ref().and_then(|call| attention(call, hidden, positions));
        let mlp = calls.mlp.as_ref().and_then(mlp);
        blocks.push(attention.zip(mlp).map(|(attention, mlp)| Block {
            name: name.text.into(),
            attention,
            mlp,
        }));
        written.push(calls);
    }
    blocks.into_iter().collect()
}

fn find_base<'a>(
    base: &Name<'a>,
    section: Section<'a>,
    all: &[(Name<'a>, Section<'a>)],
    above: &[Written<'a>],
) -> Written<'a> {
    let error = |message: String| Diagnostic::new(base.span.clone(), message);
    match all.iter().position(|(name, _)| name.text == base.text) {
        Some(index) if index < above.len() => return above[index].clone(),
        Some(index) => section.checker.report(|| {
            error("a block's base must come before it".into())
                .related(all[index].0.span.clone(), "declared here")
        }),
        None => section.checker.absent(|| {
            let names: Vec<_> = all[..above.len()].iter().map(|(name, _)| name.text).collect();
            error(format!("there is no block `{}`", base.text)).help(suggest(base.text, &names))
        }),
    }
    Written::default()
}

/// `attention.window = 128`, as its part, key and value.
fn as_override<'a>(item: &'a Item<'a>) -> Option<(&'a str, &'a Name<'a>, &'a Expr<'a>)> {
    match (item.key.segments.as_slice(), &item.body) {
        ([Segment { name: part, index: None }, Segment { name: key, index: None }], Body::Value(value))
            if item.labels.is_empty() && BLOCK.settings.contains(&part.text) =>
        {
            Some((part.text, key, value))
        }
        _ => None,
    }
}

fn calls<'a>(section: Section<'a>, base: Option<Written<'a>>) -> Written<'a> {
    let checker = section.checker;
    let fields = checker.fields(
        &BLOCK,
        section.span(),
        section.items.iter().filter(|item| as_override(item).is_none()),
    );
    let derived = base.is_some();
    let part = |part: &str,
                example: &str,
                inherited: Option<Fields<'a>>,
                shapes: &'static [Shape],
                later: &[&str]| {
        let field = if derived { fields.get(part) } else { fields.need(part, example) };
        let mut call = field.map_or(inherited, |field| field.call(shapes, later))?;
        let mut seen: Vec<&Name<'_>> = Vec::new();
        for (_, key, value) in section.items.iter().filter_map(as_override).filter(|found| found.0 == part) {
            match seen.iter().find(|first| first.text == key.text) {
                Some(first) => checker.twice(&format!("`{part}.{}`", key.text), &key.span, &first.span),
                None if call.shape.settings.contains(&key.text) => seen.push(key),
                None => {}
            }
            call.replace(key, value);
        }
        Some(call)
    };
    let base = base.unwrap_or_default();
    Written {
        attention: part(
            "attention",
            "gqa(heads = 16, kv_heads = 4)",
            base.attention,
            ATTENTIONS,
            &["linear_attention"],
        ),
        mlp: part("mlp", "swiglu(8192)", base.mlp, MLPS, &["geglu"]),
    }
}

fn attention(call: &Fields<'_>, hidden: Option<u64>, positions: Option<&Positions>) -> Option<Attention> {
    if call.shape.name == "mla" {
        return latent::attention(call, positions);
    }
    let heads = call.need("heads", "16").and_then(Field::size);
    let kv_heads = if call.shape.name == "gqa" { kv_heads(call, heads) } else { heads };
    let head_dim = head_dim(call, heads, hidden);
    if let (Some(head_dim), Some(Positions::Rope(rope))) = (head_dim, positions) {
        let dims = rope.rotary_dims(head_dim);
        if dims == 0 || dims % 2 == 1 || dims > head_dim {
            let span = call.get("head_dim").map_or(call.span.clone(), |field| field.expr.span.clone());
            call.checker.report(|| {
                Diagnostic::new(span, format!("RoPE cannot rotate {dims} dimensions of a head of {head_dim}"))
                    .help("it rotates pairs: change `head_dim`, or give `rope` an even `dims` that fits in the head")
            });
        }
    }
    let [qk_norm, qkv_bias, output_bias] = ["qk_norm", "qkv_bias", "output_bias"].map(|key| call.flag(key));
    let window = call.get("window").and_then(Field::unless_none).and_then(Field::size);
    let scale = call.get("scale").and_then(Field::positive);
    Some(Attention {
        heads: heads?,
        kv_heads: kv_heads?,
        head_dim: head_dim?,
        qk_norm,
        qkv_bias,
        output_bias,
        window,
        scale,
        latent: None,
    })
}

fn kv_heads(call: &Fields<'_>, heads: Option<u64>) -> Option<u64> {
    let field = call.need("kv_heads", "4")?;
    let (kv_heads, heads) = (field.size()?, heads?);
    if heads.is_multiple_of(kv_heads) {
        return Some(kv_heads);
    }
    call.checker.refuse(|| {
        let small = (1..=heads.isqrt()).filter(|&divisor| heads.is_multiple_of(divisor));
        let divisors: std::collections::BTreeSet<_> =
            small.flat_map(|divisor| [divisor, heads / divisor]).collect();
        field
            .error(format!("kv_heads = {kv_heads} does not divide heads = {heads}"))
            .help(format!("kv_heads can be {}", one_of(&Vec::from_iter(divisors))))
    })
}

fn head_dim(call: &Fields<'_>, heads: Option<u64>, hidden: Option<u64>) -> Option<u64> {
    if let Some(field) = call.get("head_dim") {
        return field.whole(1, limits::HEAD_DIM);
    }
    let (heads, hidden) = (heads?, hidden?);
    let problem = match hidden / heads {
        _ if !hidden.is_multiple_of(heads) => format!("heads = {heads} does not divide hidden = {hidden}"),
        head_dim if head_dim > limits::HEAD_DIM => {
            format!("hidden / heads is over the limit of {}", limits::HEAD_DIM)
        }
        head_dim => return Some(head_dim),
    };
    let field = call.get("heads")?;
    call.checker.refuse(|| field.error(problem).help("change `heads`, or set `head_dim`"))
}

fn mlp(call: &Fields<'_>) -> Option<Mlp> {
    if call.shape.name == "moe" {
        return experts::moe(call).map(Mlp::Moe);
    }
    let ffn = call.need("ffn", "8192").and_then(Field::size);
    let bias = call.flag("bias");
    match call.shape.name {
        "swiglu" => Some(Mlp::Swiglu { ffn: ffn?, bias }),
        _ => Some(Mlp::Gelu { tanh: call.flag("tanh"), ffn: ffn?, bias }),
    }
}
