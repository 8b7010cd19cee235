//! RoPE in a config: `rope_theta` beside `rope_scaling`, or both inside `rope_parameters`.

use serde_json::{Map, Value, json};

use super::config::{Config, brief, shown};
use crate::{Head, LongRope, Model, Positions, Rope, RopeScaling, Rotary, Yarn};

/// What a family assumes.
#[derive(Clone, Copy)]
pub(super) struct Defaults {
    pub theta: f64,
    /// The config's longest context.
    pub positions: u64,
    /// If the family can rotate part of a head.
    pub fraction: Option<f64>,
    /// Whether YaRN's `mscale_all_dim` multiplies attention's scores.
    pub scales_scores: bool,
    /// Whether its positions have axes for images. In text those are equal, and change nothing.
    pub axes: bool,
    /// Whether transformers assumes a scaling of its own where a config has none.
    pub needs_scaling: bool,
}

pub(super) const OBJECTS: [&str; 2] = ["rope_scaling", "rope_parameters"];
const ORIGINAL: &str = "original_max_position_embeddings";

/// The value of one of a family's keys that stands among RoPE's.
pub(super) fn take_inner(config: &mut Config, name: &str) -> Option<Value> {
    let found = OBJECTS.map(|key| {
        let object = config.unread.get_mut(key)?.as_object_mut()?;
        if name == ORIGINAL { object.get(name).cloned() } else { object.shift_remove(name) }
    });
    found.into_iter().flatten().find(|value| !value.is_null())
}

/// The reverse of `respell_by_kind`, for a family that has no older spelling.
pub(super) fn spell_by_kind(keys: &mut Map<String, Value>) {
    let [theta, local, scaling] =
        ["rope_theta", LOCAL_BASE, "rope_scaling"].map(|key| keys.shift_remove(key));
    let mut full = scaling.unwrap_or_default();
    full["rope_theta"] = json!(theta);
    let sliding = json!({ "rope_type": "default", "rope_theta": local.or(theta) });
    keys.insert("rope_parameters".into(), json!({ "full_attention": full, "sliding_attention": sliding }));
}

/// The base of the layers with a window, in the families that give them one.
pub(super) const LOCAL_BASE: &str = "rope_local_base_freq";

/// transformers 5 saves those families' `rope_parameters` for each kind of layer. This gives them their older spelling.
pub(super) fn respell_by_kind(config: &mut Config) {
    let Some(Value::Object(kinds)) = config.unread.get_mut("rope_parameters") else { return };
    let [full, sliding] = ["full_attention", "sliding_attention"].map(|kind| kinds.shift_remove(kind));
    kinds.extend(
        full.iter().filter_map(Value::as_object).flatten().map(|(key, value)| (key.clone(), value.clone())),
    );
    let Some(Value::Object(mut sliding)) = sliding else { return };
    let base = sliding.shift_remove("rope_theta");
    let was = base.clone().and_then(|base| config.unread.insert(LOCAL_BASE.into(), base));
    if was.is_some_and(|was| was.as_f64() != base.and_then(|base| base.as_f64())) {
        config.refuse(LOCAL_BASE, "disagrees with `rope_parameters`; keep one of the two");
    }
    if sliding.values().any(|value| !value.is_null() && value != "default") {
        config.refuse("rope_parameters", "scales the layers with a window, which is not supported");
    }
}

pub(super) fn import(config: &mut Config, family: Defaults) -> Rope {
    let outer = Rope {
        theta: theta(config).unwrap_or(family.theta),
        rotary: rotary(config, family).unwrap_or(Rotary::Fraction(family.fraction.unwrap_or(1.0))),
        scaling: RopeScaling::None,
    };
    let original = config.size(ORIGINAL);
    let [old, new] = OBJECTS.map(|key| {
        let entries = config
            .read(key, "an object", |value| value.as_object().cloned())
            .filter(|entries| !entries.is_empty())?;
        let mut inner = Config::new(entries, &format!("{key}."));
        inner.unread.retain(|key, _| {
            !(family.axes && ["mrope_section", "mrope_interleaved"].contains(&key.as_str()))
        });
        let theta = theta(&mut inner).unwrap_or(outer.theta);
        // That scaling has another use for the fraction.
        let is_proportional = inner.unread.get("rope_type").is_some_and(|kind| kind == "proportional");
        let rotary =
            if is_proportional { outer.rotary } else { rotary(&mut inner, family).unwrap_or(outer.rotary) };
        let all_dim =
            inner.unread.get("mscale_all_dim").and_then(Value::as_f64).is_some_and(|value| value != 0.0);
        let scaling = scaling(&mut inner, original, family.positions);
        // Latent attention would still scale its scores by it.
        if all_dim && family.scales_scores && matches!(scaling, RopeScaling::Yarn(Yarn { mscale: None, .. }))
        {
            inner.refuse("mscale_all_dim", "needs `mscale` beside it, and no `attention_factor`");
        }
        config.problems.append(&mut inner.problems);
        Some(Rope { theta, rotary, scaling })
    });
    // transformers 5 would drop all of `rope_parameters`, its theta included.
    if old.is_some() && new.is_some() && old != new {
        config.refuse("rope_scaling", "disagrees with `rope_parameters`; keep one of the two");
    }
    if family.needs_scaling && old.is_none() && new.is_none() {
        config.refuse(
            "rope_parameters",
            "is missing, and transformers would then assume a scaling; write it out",
        );
    }
    old.or(new).unwrap_or(outer)
}

fn theta(config: &mut Config) -> Option<f64> {
    config.real("rope_theta", "above 1", |theta| theta > 1.0)
}

fn part(config: &mut Config) -> Option<f64> {
    config.real("partial_rotary_factor", "above 0 and at most 1", |part| part > 0.0 && part <= 1.0)
}

/// Most families ignore the factor with plain RoPE and fail on it with scaled RoPE, so neither
/// reading of it can be trusted.
fn rotary(config: &mut Config, family: Defaults) -> Option<Rotary> {
    if family.fraction.is_some() {
        return part(config).map(Rotary::Fraction);
    }
    if let Some(fraction) = config.positive("partial_rotary_factor").filter(|&fraction| fraction != 1.0) {
        let reason = format!(
            "is {fraction}, but transformers rotates the whole head in this family; remove the key, and if part of \
             the head is meant, write `rope(fraction = {fraction})` in the spec"
        );
        config.refuse("partial_rotary_factor", reason);
    }
    None
}

fn scaling(config: &mut Config, outer_original: Option<u64>, max_positions: u64) -> RopeScaling {
    let (new, old) = (config.text("rope_type"), config.text("type"));
    let key = if new.is_some() { "rope_type" } else { "type" };
    let kind = new.or(old).unwrap_or("default".into());
    let inner_original = config.size(ORIGINAL);
    let original_positions = outer_original.or(inner_original).unwrap_or(max_positions);
    let scaling = match kind.as_str() {
        "default" => RopeScaling::None,
        "linear" => RopeScaling::Linear { factor: required(config, "factor", factor) },
        "llama3" => {
            let factor = required(config, "factor", factor);
            let before = config.problems.len();
            let low_freq_factor = required(config, "low_freq_factor", Config::positive);
            let high_freq_factor = required(config, "high_freq_factor", Config::positive);
            if config.problems.len() == before && low_freq_factor > high_freq_factor {
                config.refuse("high_freq_factor", "must not be below `low_freq_factor`");
            }
            RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_positions }
        }
        "yarn" => RopeScaling::Yarn(yarn(config, original_positions, max_positions)),
        // Phi-3's first configs call it `su`.
        "longrope" | "su" => RopeScaling::Long(long(config, original_positions, max_positions)),
        "proportional" => RopeScaling::Proportional { fraction: part(config).unwrap_or(1.0) },
        other => {
            config.refuse(
                key,
                format!(
                    "is \"{}\", which is not supported; use default, linear, llama3, longrope, proportional or yarn",
                    shown(other)
                ),
            );
            return RopeScaling::None;
        }
    };
    for (key, value) in std::mem::take(&mut config.unread) {
        // These two only matter to dynamic scalings, and a factor of 1 stretches nothing.
        let is_idle = ["finetuned", "max_position_embeddings"].contains(&key.as_str());
        if !(value.is_null() || is_idle || (key == "factor" && value.as_f64() == Some(1.0))) {
            config.refuse(&key, format!("is {}, which is not supported with {kind} RoPE", brief(&value)));
        }
    }
    scaling
}

fn factor(config: &mut Config, key: &str) -> Option<f64> {
    config.real(key, "of 1 or more", |factor| factor >= 1.0)
}

fn required(config: &mut Config, key: &str, read: fn(&mut Config, &str) -> Option<f64>) -> f64 {
    if config.unread.get(key).is_none_or(Value::is_null) {
        config.refuse(key, "is missing");
    }
    read(config, key).unwrap_or(1.0)
}

fn long(config: &mut Config, original_positions: u64, max_positions: u64) -> LongRope {
    let [short_factors, long_factors] = ["short_factor", "long_factor"].map(|key| {
        if config.unread.get(key).is_none_or(Value::is_null) {
            config.refuse(key, "is missing");
        }
        let each =
            |all: &Value| all.as_array()?.iter().map(|one| one.as_f64().filter(|&one| one > 0.0)).collect();
        config.read(key, "a list of numbers above 0", each).unwrap_or_default()
    });
    let stretch =
        config.positive("factor").unwrap_or(max_positions as f64 / original_positions as f64).max(1.0);
    let usual = (1.0 + stretch.ln() / (original_positions.max(2) as f64).ln()).sqrt();
    let attention_factor = config.positive("attention_factor").unwrap_or(usual);
    LongRope { short_factors, long_factors, original_positions, attention_factor }
}

fn yarn(config: &mut Config, original_positions: u64, max_positions: u64) -> Yarn {
    if config.is_null("factor") {
        config.unread["factor"] = json!(max_positions as f64 / original_positions as f64);
    }
    let default = Yarn::new(required(config, "factor", factor), original_positions);
    // transformers tests these for truth, so 0 means absent, and a null `truncate` is false.
    let [mscale, all_dim, beta_fast, beta_slow] = ["mscale", "mscale_all_dim", "beta_fast", "beta_slow"]
        .map(|key| config.real(key, "of 0 or more", |real| real >= 0.0).filter(|&real| real != 0.0));
    let truncate = config.flag("truncate", !config.is_null("truncate"));
    let attention_factor = config.positive("attention_factor");
    let (beta_fast, beta_slow) =
        (beta_fast.unwrap_or(default.beta_fast), beta_slow.unwrap_or(default.beta_slow));
    if beta_fast < beta_slow {
        config.refuse("beta_fast", "must not be below `beta_slow`");
    }
    let mscale = mscale.zip(all_dim).filter(|_| attention_factor.is_none());
    Yarn { attention_factor, mscale, beta_fast, beta_slow, truncate, ..default }
}

/// In the spelling that old and new versions of transformers both read.
pub(super) fn export(model: &Model, has_fraction: bool, needs_scaling: bool) -> Vec<(String, Value)> {
    let Positions::Rope(rope) = &model.positions else { return Vec::new() };
    let head_dim = model
        .blocks_with(&[Head::Lm])
        .flat_map(|block| block.layer().attentions())
        .next()
        .map_or(1, |heads| heads.head_dim);
    let fraction = has_fraction.then(|| ("partial_rotary_factor", json!(fraction(rope.rotary, head_dim))));
    let scaling = match scaling_key(&rope.scaling) {
        Value::Null if needs_scaling => json!({ "rope_type": "default" }),
        scaling => scaling,
    };
    // Phi-3's own key of this name wins over the scaling's, and has a default.
    let original = rope.long().map(|own| (ORIGINAL, json!(own.original_positions)));
    let keys = [("rope_theta", json!(rope.theta)), ("rope_scaling", scaling)];
    keys.into_iter().chain(original).chain(fraction).map(|(key, value)| (key.into(), value)).collect()
}

/// transformers rounds its product with `head_dim` down.
fn fraction(rotary: Rotary, head_dim: u64) -> f64 {
    match rotary {
        Rotary::Fraction(fraction) => fraction,
        Rotary::Dims(dims) => {
            let fraction = dims as f64 / head_dim as f64;
            if (fraction * head_dim as f64) < dims as f64 { fraction.next_up() } else { fraction }
        }
    }
}

fn scaling_key(scaling: &RopeScaling) -> Value {
    match *scaling {
        RopeScaling::Long(ref own) => json!({
            "rope_type": "longrope",
            "type": "longrope",
            "short_factor": own.short_factors,
            "long_factor": own.long_factors,
            "attention_factor": own.attention_factor,
        }),
        RopeScaling::Proportional { fraction } => {
            json!({ "rope_type": "proportional", "partial_rotary_factor": fraction })
        }
        RopeScaling::None => Value::Null,
        RopeScaling::Linear { factor } => json!({ "rope_type": "linear", "factor": factor }),
        RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_positions } => json!({
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": low_freq_factor,
            "high_freq_factor": high_freq_factor,
            "original_max_position_embeddings": original_positions,
        }),
        RopeScaling::Yarn(yarn) => {
            let mut value = json!({
                "rope_type": "yarn",
                "factor": yarn.factor,
                "original_max_position_embeddings": yarn.original_positions,
                "beta_fast": yarn.beta_fast,
                "beta_slow": yarn.beta_slow,
                "truncate": yarn.truncate,
            });
            if let Some(factor) = yarn.attention_factor {
                value["attention_factor"] = json!(factor);
            }
            if let Some((mscale, all_dim)) = yarn.mscale {
                value["mscale"] = json!(mscale);
                value["mscale_all_dim"] = json!(all_dim);
            }
            value
        }
    }
}
