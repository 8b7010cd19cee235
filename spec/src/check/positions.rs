//! `positions = ...`: RoPE and its scalings, learned positions, or none.

use super::fields::{Fields, Shape};
use super::value::Field;
use crate::{LongRope, Positions, Rope, RopeScaling, Rotary, Yarn};

const POSITIONS: &[Shape] = &[
    Shape::of("rope", &["theta", "fraction", "dims", "scaling"]),
    Shape::of("learned", &["count"]),
    Shape::of("none", &[]),
];
const SCALINGS: &[Shape] = &[
    Shape::of("none", &[]),
    Shape::of("linear", &["factor"]),
    Shape::of("proportional", &["fraction"]),
    Shape::of("longrope", &["original_positions", "attention_factor", "short_factors", "long_factors"]),
    Shape::of("llama3", &["factor", "original_positions", "low_freq_factor", "high_freq_factor"]),
    Shape::of(
        "yarn",
        &[
            "factor",
            "original_positions",
            "attention_factor",
            "mscale",
            "mscale_all_dim",
            "beta_fast",
            "beta_slow",
            "truncate",
        ],
    ),
];

pub(super) fn positions(field: Field<'_>) -> Option<Positions> {
    let call = field.call(POSITIONS, &["alibi"])?;
    match call.shape.name {
        "rope" => rope(&call).map(Positions::Rope),
        "learned" => Some(Positions::Learned { count: call.need("count", "1024")?.size()? }),
        _ => Some(Positions::None),
    }
}

fn rope(call: &Fields<'_>) -> Option<Rope> {
    let default = Rope::default();
    let theta =
        call.get("theta").map_or(Some(default.theta), |field| field.real("above 1", |theta| theta > 1.0));
    let rotary = match (call.get("fraction"), call.get("dims")) {
        (None, None) => Some(default.rotary),
        (Some(field), None) => fraction(field).map(Rotary::Fraction),
        (None, Some(field)) => field.size().map(Rotary::Dims),
        (Some(_), Some(field)) => {
            call.checker.refuse(|| field.error("`rope` takes `fraction` or `dims`, not both"))
        }
    };
    let scaling = call.get("scaling").map_or(Some(default.scaling), scaling);
    Some(Rope { theta: theta?, rotary: rotary?, scaling: scaling? })
}

fn fraction(field: Field<'_>) -> Option<f64> {
    field.real("above 0 and at most 1", |part| part > 0.0 && part <= 1.0)
}

fn long(call: &Fields<'_>) -> Option<LongRope> {
    let [short_factors, long_factors] = ["short_factors", "long_factors"].map(|key| {
        call.need(key, "[1, 1.5]")?.list()?.into_iter().map(Field::positive).collect::<Option<_>>()
    });
    let original_positions = call.need("original_positions", "4096").and_then(Field::size);
    let attention_factor = call.get("attention_factor").map_or(Some(1.0), Field::positive)?;
    Some(LongRope {
        short_factors: short_factors?,
        long_factors: long_factors?,
        original_positions: original_positions?,
        attention_factor,
    })
}

fn scaling(field: Field<'_>) -> Option<RopeScaling> {
    let call = field.call(SCALINGS, &["dynamic"])?;
    match call.shape.name {
        "none" => return Some(RopeScaling::None),
        "longrope" => return long(&call).map(RopeScaling::Long),
        "proportional" => {
            return Some(RopeScaling::Proportional { fraction: fraction(call.need("fraction", "0.25")?)? });
        }
        _ => {}
    }
    let factor = call.need("factor", "8").and_then(|field| field.real("1 or more", |factor| factor >= 1.0));
    if call.shape.name == "linear" {
        return Some(RopeScaling::Linear { factor: factor? });
    }
    let original = call.need("original_positions", "8192").and_then(Field::size);
    if call.shape.name == "llama3" {
        let (low_freq_factor, high_freq_factor) =
            ordered(&call, ("low_freq_factor", 1.0), ("high_freq_factor", 4.0))?;
        return Some(RopeScaling::Llama3 {
            factor: factor?,
            low_freq_factor,
            high_freq_factor,
            original_positions: original?,
        });
    }
    let default = Yarn::new(1.0, 1);
    let attention_factor = call.get("attention_factor").and_then(Field::positive);
    let mscale = match (call.get("mscale"), call.get("mscale_all_dim")) {
        (None, None) => None,
        (Some(field), _) | (_, Some(field)) if attention_factor.is_some() => call
            .checker
            .refuse(|| field.error(format!("`{}` has no effect beside `attention_factor`", field.name))),
        (Some(mscale), Some(all_dim)) => mscale.positive().zip(all_dim.positive()),
        (Some(field), None) | (None, Some(field)) => {
            call.checker.refuse(|| field.error("`mscale` and `mscale_all_dim` work only as a pair"))
        }
    };
    let truncate = call.get("truncate").and_then(Field::flag).unwrap_or(default.truncate);
    let (beta_slow, beta_fast) =
        ordered(&call, ("beta_slow", default.beta_slow), ("beta_fast", default.beta_fast))?;
    let yarn = Yarn {
        factor: factor?,
        original_positions: original?,
        attention_factor,
        mscale,
        beta_fast,
        beta_slow,
        truncate,
    };
    Some(RopeScaling::Yarn(yarn))
}

/// Two settings, with their defaults, of which the first must not be the larger.
fn ordered(call: &Fields<'_>, low: (&str, f64), high: (&str, f64)) -> Option<(f64, f64)> {
    let [small, large] =
        [low, high].map(|(key, default)| call.get(key).map_or(Some(default), Field::positive));
    let (small, large) = (small?, large?);
    if small <= large {
        return Some((small, large));
    }
    let field = call.get(low.0).or(call.get(high.0))?;
    call.checker
        .refuse(|| field.error(format!("`{}` = {small} must not be above `{}` = {large}", low.0, high.0)))
}
