//! Usual blocks as calls of the library, without the arguments that are at their defaults.

use std::fmt::Display;

use shardwright_spec::{
    self as spec, Balance, BalanceOver, BoundLayer, Call, Diagnostics, GroupScore, Spec, library,
};

use super::{Attention, Block, Latent, Mlp, Model, Moe, Scoring};

/// The checker has the last word, so the result meets every rule that a written model does.
pub fn checked(model: &Model) -> Result<spec::Model, Diagnostics> {
    let written = |block: &Block| {
        let call = Call::of(library::WIRING).with("attention", attention(&block.attention, model.hidden).0);
        let part = BoundLayer { call: call.with("mlp", mlp(block.mlp).0), ..BoundLayer::default() };
        spec::Block { name: block.name.clone(), part }
    };
    Ok(spec::parse(&model.name, &spec::print(&Spec::new(model.map_blocks(written))))?.model)
}

struct Written(Call);

impl Written {
    fn of(name: &str) -> Self {
        Written(Call::of(name))
    }

    fn first(self, name: &str, value: impl Display) -> Self {
        let mut call = self.set(name, value);
        call.0.arguments[0].is_named = false;
        call
    }

    fn set(self, name: &str, value: impl Display) -> Self {
        Written(self.0.with(name, Call::of(value)))
    }

    fn maybe(self, name: &str, value: Option<impl Display>) -> Self {
        value.into_iter().fold(self, |call, value| call.set(name, value))
    }

    fn flag(self, name: &str, value: bool) -> Self {
        self.maybe(name, value.then_some(true))
    }

    fn real(self, name: &str, value: f64, default: f64) -> Self {
        self.maybe(name, (value != default).then(|| real(value)))
    }
}

fn real(value: f64) -> String {
    format!("{value:?}").trim_end_matches(".0").into()
}

fn attention(attention: &Attention, hidden: u64) -> Written {
    let &Attention { heads, kv_heads, head_dim, .. } = attention;
    let call = match attention.latent {
        Some(latent) => Written::of("mla")
            .set("heads", heads)
            .maybe("q_rank", latent.q_rank)
            .set("kv_rank", latent.kv_rank)
            .set("nope_dim", head_dim - latent.rope_dim)
            .set("rope_dim", latent.rope_dim)
            .set("value_dim", latent.value_dim)
            .maybe("interleaved", (!latent.interleaved).then_some(false))
            .real("eps", latent.eps, Latent::DEFAULT_EPS),
        None => Written::of(if kv_heads == heads { "mha" } else { "gqa" })
            .set("heads", heads)
            .maybe("kv_heads", (kv_heads != heads).then_some(kv_heads))
            .maybe("head_dim", (heads.checked_mul(head_dim) != Some(hidden)).then_some(head_dim))
            .flag("qk_norm", attention.qk_norm)
            .flag("qkv_bias", attention.qkv_bias)
            .flag("output_bias", attention.output_bias),
    };
    call.maybe("window", attention.window).maybe("scale", attention.scale.map(real))
}

fn mlp(mlp: Mlp) -> Written {
    match mlp {
        Mlp::Swiglu { ffn, bias } => Written::of("swiglu").first("ffn", ffn).flag("bias", bias),
        Mlp::Gelu { ffn, bias, tanh } => {
            Written::of("gelu").first("ffn", ffn).flag("bias", bias).flag("tanh", tanh)
        }
        Mlp::Moe(experts) => moe(experts),
    }
}

fn moe(moe: Moe) -> Written {
    let balance = match moe.balance {
        Balance::None => None,
        Balance::Aux { weight, per } => Some(
            Written::of("aux")
                .first("weight", real(weight))
                .maybe("per", (per == BalanceOver::Batch).then_some("batch")),
        ),
        Balance::Bias { rate } => Some(Written::of("bias").first("rate", real(rate))),
    };
    let call = Written::of("moe")
        .set("experts", moe.experts)
        .set("top_k", moe.top_k)
        .set("ffn", moe.ffn)
        .maybe("router", (moe.router == Scoring::Sigmoid).then_some("sigmoid"))
        .maybe("groups", moe.groups.map(|groups| groups.count))
        .maybe("top_groups", moe.groups.map(|groups| groups.top))
        .maybe(
            "group_score",
            moe.groups.filter(|groups| groups.score == GroupScore::TopTwo).map(|_| "top_two"),
        )
        .flag("normalize", moe.normalize)
        .real("scale", moe.scale, 1.0)
        .maybe("shared_ffn", moe.shared.map(|shared| shared.ffn))
        .flag("shared_gate", moe.shared.is_some_and(|shared| shared.gated))
        .flag("selection_bias", moe.selection_bias);
    call.maybe("balance", balance.map(|balance| balance.0)).real("z_loss", moe.z_loss, 0.0).real(
        "capacity",
        moe.capacity,
        Moe::DEFAULT_CAPACITY,
    )
}
