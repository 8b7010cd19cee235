//! Blocks as Megatron-LM knows them: attention and then an MLP, each behind a norm, from a short list of each.

mod read;
mod write;

use shardwright_spec::{Balance, ExpertGroups, Head, Mixture};

pub use self::read::of;
pub use self::write::checked;

pub type Model = shardwright_spec::Model<Block>;

#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub name: String,
    pub attention: Attention,
    pub mlp: Mlp,
    /// Whether the block computes something else, to which these are only the nearest.
    pub is_unusual: bool,
}

/// Whether it has a block, a norm or an embedding that Megatron-LM does not know.
pub fn is_unusual(model: &Model) -> bool {
    model.own_norm.is_some()
        || model.embedding.is_some()
        || model.blocks_with(&Head::ALL).any(|block| block.is_unusual)
}

/// Causal grouped-query attention. Query head `h` reads key head `h / (heads / kv_heads)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub heads: u64,
    /// Divides `heads`.
    pub kv_heads: u64,
    pub head_dim: u64,
    /// RMSNorm over each head of Q and of K, before RoPE, with one weight of `head_dim` for each.
    pub qk_norm: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// How many keys a query sees, its own included: `i - window < j <= i`.
    pub window: Option<u64>,
    /// Replaces the usual scale; read it through [`Attention::softmax_scale`].
    pub scale: Option<f64>,
    /// With this, `kv_heads` is `heads`, `head_dim` is that of Q and K, and there is no QK norm and no bias.
    pub latent: Option<Latent>,
}

/// Multi-head latent attention. With `nope_dim = head_dim - rope_dim`, and RMS norms:
///
/// - Q is `q x`, or `q_up(q_norm(q_down x))`. Each head is `nope_dim` plain elements, then `rope_dim` rotated ones.
/// - `kv_down x` is `kv_rank` elements `c`, then `rope_dim` elements that are rotated and end every head's key.
/// - Each head of `kv_up(kv_norm(c))` is the first `nope_dim` elements of its key, then its `value_dim` values.
/// - `o` takes the heads' outputs, of `value_dim` each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latent {
    pub q_rank: Option<u64>,
    pub kv_rank: u64,
    pub rope_dim: u64,
    pub value_dim: u64,
    /// Frequency `i` turns the pair `(2i, 2i + 1)`, and not `(i, i + rope_dim / 2)`.
    pub interleaved: bool,
    /// Of `q_norm` and `kv_norm`.
    pub eps: f64,
    /// Always the model's [`Rope::latent_score_gain`], which [`Attention::softmax_scale`] applies.
    pub score_gain: f64,
}

impl Latent {
    /// What transformers uses, whatever the epsilon of the other norms.
    pub const DEFAULT_EPS: f64 = 1e-6;

    pub fn attention(self, heads: u64, nope_dim: u64) -> Attention {
        Attention {
            heads,
            kv_heads: heads,
            head_dim: nope_dim + self.rope_dim,
            qk_norm: false,
            qkv_bias: false,
            output_bias: false,
            window: None,
            scale: None,
            latent: Some(self),
        }
    }
}

impl Attention {
    /// What multiplies Q·K before the softmax.
    pub fn softmax_scale(&self) -> f64 {
        let gain = self.latent.map_or(1.0, |latent| latent.score_gain);
        self.scale.unwrap_or_else(|| gain / (self.head_dim as f64).sqrt())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mlp {
    /// `down(silu(gate(x)) * up(x))`.
    Swiglu {
        ffn: u64,
        bias: bool,
    },
    /// `down(gelu(up(x)))`, with the tanh approximation or the exact erf.
    Gelu {
        ffn: u64,
        bias: bool,
        tanh: bool,
    },
    Moe(Moe),
}

impl Mlp {
    pub fn moe(&self) -> Option<Moe> {
        match *self {
            Mlp::Moe(moe) => Some(moe),
            Mlp::Swiglu { .. } | Mlp::Gelu { .. } => None,
        }
    }

    /// Of one expert, in a mixture.
    pub fn ffn(&self) -> u64 {
        match *self {
            Mlp::Swiglu { ffn, .. } | Mlp::Gelu { ffn, .. } | Mlp::Moe(Moe { ffn, .. }) => ffn,
        }
    }

    pub fn bias(&self) -> bool {
        match *self {
            Mlp::Swiglu { bias, .. } | Mlp::Gelu { bias, .. } => bias,
            Mlp::Moe(_) => false,
        }
    }
}

/// A [`Mixture`] of SwiGLU experts without biases.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moe {
    pub experts: u64,
    pub top_k: u64,
    pub ffn: u64,
    pub router: Scoring,
    pub groups: Option<ExpertGroups>,
    pub normalize: bool,
    pub scale: f64,
    pub shared: Option<SharedExpert>,
    pub selection_bias: bool,
    pub balance: Balance,
    pub z_loss: f64,
    pub capacity: f64,
}

impl Moe {
    pub const DEFAULT_CAPACITY: f64 = Mixture::DEFAULT_CAPACITY;

    /// Softmax routing with every option off.
    pub fn new(experts: u64, top_k: u64, ffn: u64) -> Self {
        Moe {
            experts,
            top_k,
            ffn,
            router: Scoring::Softmax,
            groups: None,
            normalize: false,
            scale: 1.0,
            shared: None,
            selection_bias: false,
            balance: Balance::None,
            z_loss: 0.0,
            capacity: Moe::DEFAULT_CAPACITY,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

/// An MLP that every token meets. [`Moe::scale`] does not apply to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedExpert {
    pub ffn: u64,
    /// Its output is multiplied by `sigmoid(mlp.shared_gate x)`.
    pub gated: bool,
}
