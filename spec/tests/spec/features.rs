//! Experts, latent attention, MTP, LoRA, losses and assertions: what they mean, and what is refused.

use shardwright_spec::*;

use crate::{errors, model_with, parse, spec_with};

/// A dense layer and a sparse one with latent attention.
pub fn sparse(moe: &str, extra: &str) -> String {
    format!(
        "model m {{ vocab = 100, hidden = 64
           block dense {{ attention = mha(4), mlp = swiglu(128) }}
           block sparse {{
             attention = mla(2, q_rank = 24, kv_rank = 16, nope_dim = 8, rope_dim = 4, value_dim = 10)
             mlp = moe(8, top_k = 3, ffn = 32, {moe})
           }}
           layers = [dense, sparse]
           {extra}
         }}\n"
    )
}

fn shapes(parameters: &[Parameter]) -> String {
    let each =
        parameters.iter().map(|one| format!("{}{:?}", one.local_name().replace(".weight", ""), one.shape));
    each.collect::<Vec<_>>().join(" ").replace(", ", ",")
}

/// The names of the parameters that have `frozen`.
fn treated(spec: &Spec, frozen: bool) -> Vec<String> {
    let all = spec.model.parameters_with(&spec.model.heads()).into_iter();
    all.filter(|one| spec.treatment(one).frozen == frozen).map(|one| one.name).collect()
}

#[test]
fn a_sparse_layer_lists_its_parameters() {
    let model = parse(&sparse("shared_ffn = 40, shared_gate = true, selection_bias = true", "")).model;
    assert_eq!(
        shapes(&model.layer_parameters(1)),
        "attention_norm[64] attention.q_down[24,64] attention.q_norm[24] attention.q_up[24,24] \
         attention.kv_down[20,64] attention.kv_norm[16] attention.kv_up[36,16] attention.o[64,20] mlp_norm[64] \
         mlp.router[8,64] mlp.router.balance[8] mlp.experts.gate[8,32,64] mlp.experts.up[8,32,64] \
         mlp.experts.down[8,64,32] mlp.shared.gate[40,64] mlp.shared.up[40,64] mlp.shared.down[64,40] \
         mlp.shared_gate[1,64]"
    );
    assert_eq!(model.parameter_count().unwrap() - model.active_parameter_count().unwrap(), 5 * 3 * 32 * 64);
    assert_eq!(crate::rope_table(&model, 1).inverse_frequencies, [1.0, 0.01]);
}

#[test]
fn the_balance_has_no_gradient_and_moves_only_while_balancing() {
    let rate = |moe: &str, rest: &str| {
        let spec = parse(&(sparse(moe, "") + rest));
        let all = spec.model.parameters();
        let balance = all.iter().find(|one| one.kind == ParameterKind::Balance).unwrap();
        assert!(spec.treatment(balance).frozen);
        spec.balance_rate(balance)
    };
    assert_eq!(rate("balance = bias(0.01)", ""), Some(0.01));
    assert_eq!(rate("selection_bias = true", ""), None);
    assert_eq!(rate("balance = bias(0.01)", "train { freeze = [mlp.router] }"), None);
    assert_eq!(rate("balance = bias(0.01)", "lora { rank = 2, targets = [attention] }"), None);
}

#[test]
fn selectors_reach_the_mtp_head() {
    let frozen = |selector| {
        treated(
            &parse(&format!("{}train {{ freeze = [{selector}] }}", model_with("head mtp { depth = 2 }"))),
            true,
        )
    };
    assert_eq!(frozen("mtp.merge"), ["mtp.0.merge.weight", "mtp.1.merge.weight"]);
    assert_eq!(frozen("mtp.1.norm.weight"), ["mtp.1.norm.weight"]);
    assert_eq!(frozen("norm"), ["norm.weight"]);
    assert_eq!(
        (frozen("mtp[0]").len(), frozen("attention.q").len(), frozen("layers.attention.q").len()),
        (13, 6, 4)
    );
    assert_eq!(parse(&model_with("head mtp {}")).default_role().heads, [Head::Lm, Head::Mtp]);
}

#[test]
fn lora_trains_only_adapters_the_value_head_and_what_it_names() {
    let spec = parse(
        &(model_with("head value {}")
            + "lora { rank = 2, alpha = 8, targets = [layers[1].mlp.down], train = [norm] }"),
    );
    let [a, b] = ["a", "b"].map(|side| format!("layers.1.mlp.down.lora_{side}.weight"));
    assert_eq!(treated(&spec, false), [&a, &b, "norm.weight", "value.weight", "value.bias"]);
    let (model, layer) = (&spec.model, spec.model.layer_parameters(1));
    let [.., a, b] = &layer[..] else { panic!() };
    assert_eq!((&a.shape[..], model.init(a)), (&[2, 128][..], Init::Uniform { bound: 1.0 / 128f64.sqrt() }));
    assert_eq!((&b.shape[..], model.init(b)), (&[64, 2][..], Init::Constant(0.0)));
    assert_eq!(model.lora.as_ref().unwrap().scale(), 4.0);
    assert_eq!(model.parameter_count(), parse(&model_with("")).model.parameter_count());
}

#[test]
fn losses_have_their_defaults() {
    let loss = |text: &str| parse(&spec_with(&format!("role r {{ loss = {text} }}"))).roles.remove(0).loss;
    assert_eq!(
        loss("ppo(0.1, clip_high = 0.3)"),
        loss("ppo(clip_low = 0.1, clip_high = 0.3, kl = 0, entropy = 0, average = token, temperature = 1)")
    );
    assert_eq!(loss("grpo"), loss("ppo(clip = 0.2, average = sequence)"));
    assert_eq!(loss("dpo"), Loss::Dpo { beta: 0.1 });
    assert_eq!(loss("distill(8)"), Loss::Distill(Distill { top_k: 8, temperature: 1.0, cross_entropy: 0.0 }));
    assert_eq!(loss("none"), Loss::None { temperature: 1.0, top_k: 0 });
    assert_eq!(loss("none(top_k = 8)"), Loss::None { temperature: 1.0, top_k: 8 });
}

#[test]
fn assertions_judge_parameters_and_values() {
    let spec =
        parse(&(model_with("head mtp {}") + "assert { reach mtp = [mtp], mtp_loss < 1, accuracy >= 0.5 }"));
    let Assertions { reaches, bounds } = &spec.assertions;
    let all = spec.model.parameters_with(&[Head::Lm, Head::Mtp]);
    assert!(all.iter().all(|one| reaches[0].allows(&spec.model, one) == one.name.starts_with("mtp.")));
    assert_eq!([0.5, 1.0, f64::NAN].map(|value| bounds[0].holds(value)), [true, false, false]);
    assert_eq!([0.4, 0.5, f64::NAN].map(|value| bounds[1].holds(value)), [false, true, false]);
}

#[test]
fn refusals() {
    let moe = |settings| sparse(settings, "");
    let cases = [
        (moe("").replace("top_k = 3", "top_k = 9"), "`top_k` must be from 1 to 8, not 9"),
        (moe("groups = 3, top_groups = 1"), "`groups` must be a divisor of experts = 8, not 3"),
        (
            moe("groups = 4, top_groups = 1"),
            "`top_groups` must be at least 2, for groups of 2 to hold top_k = 3",
        ),
        (moe("groups = 8, top_groups = 4, group_score = top_two"), "`groups` must be at most 4"),
        (moe("top_groups = 2"), "`top_groups` has no effect without `groups`"),
        (moe("shared_gate = true"), "`shared_gate` has no effect in `moe` with these arguments"),
        (moe("balance = bias(0.1), selection_bias = false"), "`selection_bias` must be true"),
        (moe("capacity = 0.5"), "`capacity` must be 1 or more"),
        (moe("").replace("rope_dim = 4", "rope_dim = 3"), "`rope_dim` must be even"),
        (sparse("", "positions = none"), "latent attention rotates all of its `rope_dim` elements"),
        (model_with("head mtp { block = dens }"), "`block` cannot be `dens`; did you mean `dense`?"),
        (model_with("head mtp {}") + "train { freeze = [mtp.1] }", "`mtp` must be from 0 to 0, not 1"),
        (model_with("head mtp {}") + "train { recompute mtp = full }", "`recompute` applies to whole layers"),
        (spec_with("role r { heads = [lm, mtp] }"), "the model has no mtp head"),
        (
            moe("") + "lora { rank = 2, targets = [mlp.router] }",
            "this selector matches no matrix that can take",
        ),
        (spec_with("lora { rank = 2, targets = [] }"), "`targets` must be a list of at least one"),
        (
            spec_with("lora { rank = 2, targets = [layers[0]] }\ntrain { freeze = [layers[1].adapters] }"),
            "`adapters` matches no parameter",
        ),
        (spec_with("role r { loss = distill(101) }"), "`top_k` must be from 1 to 100"),
        (spec_with("role r { loss = ppo(0.1, clip_low = 0.1, clip_high = 0.1) }"), "`clip` has no effect"),
        (
            model_with("head value {}") + "role r { heads = [value], loss = none(2) }",
            "`loss` must be without a temp",
        ),
        (spec_with("assert { mtp_loss < 1 }"), "no role logs `mtp_loss`"),
        (spec_with("assert { loss = 1 }"), "a metric is bounded with"),
        (spec_with("assert { reach balance = [all] }"), "no role has the `balance` loss"),
        (spec_with("train { seq < 8 }"), "`seq` is written as `seq = ...`"),
        (
            spec_with("parallel { stage_layers = [1, 2] }"),
            "`stage_layers` must be counts that add up to the model's 4",
        ),
    ];
    for (source, expected) in cases {
        let found = errors(&source);
        assert!(found.starts_with(expected) && !found.contains('\n'), "{expected}\n{found}");
    }
}
