//! Finds the usual block in a graph, and proves it by expanding that again.

use shardwright_spec::layer::{Layer, Node, Value};
use shardwright_spec::{self as spec, BlockId, LmHead};

use super::{Attention, Block, Latent, Mlp, Model, Moe, Scoring, SharedExpert, checked};

pub fn of(model: &spec::Model) -> Model {
    model.map_blocks(|block| self::block(model, block))
}

fn block(model: &spec::Model, block: &spec::Block) -> Block {
    let (name, attention) = (block.name.clone(), attention(block.layer()));
    let of = |mlp| Block { name: name.clone(), attention, mlp, is_unusual: false };
    let is_same = |usual: &Block| {
        let (blocks, layers, lm_head) = (vec![usual.clone()], vec![BlockId(0)], LmHead::default());
        let plain = Model {
            blocks,
            layers,
            lm_head,
            family: None,
            own_norm: None,
            embedding: None,
            mtp: None,
            lora: None,
            ..model.map_blocks(|_| usual.clone())
        };
        checked(&plain).is_ok_and(|model| model.blocks[0].layer().computes_as(block.layer()))
    };
    let candidates = mlps(block.layer());
    let found = candidates.iter().map(|&mlp| of(mlp)).find(is_same);
    found.unwrap_or_else(|| Block { is_unusual: true, ..of(candidates[0]) })
}

fn owner<'a>(layer: &'a Layer, name: &str) -> Option<&'a Value> {
    layer.values.iter().find(|value| value.name == name && value.node.owns_parameters())
}

fn width(layer: &Layer, name: &str) -> Option<u64> {
    owner(layer, name).map(|value| layer.size(&value.dims))
}

fn has_bias(layer: &Layer, name: &str) -> bool {
    matches!(owner(layer, name), Some(Value { node: Node::Linear { bias: true, .. }, .. }))
}

fn attention(layer: &Layer) -> Attention {
    let found = layer.values.iter().find_map(|value| Some((value, layer.heads(value)?)));
    let latent = found.and_then(|(value, heads)| {
        let Node::LatentAttention { ref rope, interleaved, shared, .. } = value.node else { return None };
        let eps = match owner(layer, "attention.kv_norm") {
            Some(&Value { node: Node::Norm { eps, .. }, .. }) => eps,
            _ => Latent::DEFAULT_EPS,
        };
        Some(Latent {
            q_rank: width(layer, "attention.q_down"),
            kv_rank: width(layer, "attention.kv_norm").unwrap_or(1),
            rope_dim: layer.size(&layer.value(shared).dims),
            value_dim: heads.value_dim,
            interleaved,
            eps,
            score_gain: rope.latent_score_gain(),
        })
    });
    let heads = found.map(|(_, heads)| heads);
    let unscaled = Attention {
        heads: heads.map_or(1, |own| own.heads),
        kv_heads: heads.map_or(1, |own| own.kv_heads),
        head_dim: heads.map_or(2, |own| own.head_dim),
        qk_norm: latent.is_none() && owner(layer, "attention.q_norm").is_some(),
        qkv_bias: has_bias(layer, "attention.q"),
        output_bias: has_bias(layer, "attention.o"),
        window: heads.and_then(|own| own.scores.window),
        scale: None,
        latent,
    };
    Attention {
        scale: heads.map(|own| own.scores.scale).filter(|&scale| scale != unscaled.softmax_scale()),
        ..unscaled
    }
}

/// Those that it may be, the likeliest first.
fn mlps(layer: &Layer) -> Vec<Mlp> {
    let (ffn, bias) = (width(layer, "mlp.up").unwrap_or(1), has_bias(layer, "mlp.up"));
    let Some(mixture) = layer.mixture() else {
        let plain = [true, false].map(|tanh| Mlp::Gelu { ffn, bias, tanh });
        let is_gated = owner(layer, "mlp.gate").is_some() || owner(layer, "mlp.up").is_none();
        return if is_gated { vec![Mlp::Swiglu { ffn, bias }] } else { plain.into() };
    };
    let gated = owner(layer, "mlp.shared_gate").is_some();
    vec![Mlp::Moe(Moe {
        router: if mixture.scores.is_some() { Scoring::Sigmoid } else { Scoring::Softmax },
        groups: mixture.groups,
        normalize: mixture.normalize,
        scale: mixture.scale,
        shared: width(layer, "mlp.shared.up").map(|ffn| SharedExpert { ffn, gated }),
        selection_bias: mixture.selection_bias,
        balance: mixture.balance,
        z_loss: mixture.z_loss,
        capacity: mixture.capacity,
        ..Moe::new(mixture.experts, mixture.top_k, mixture.ffn)
    })]
}
