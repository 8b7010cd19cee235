//! The checked description of a model, as plain data: names are resolved and defaults filled in.
//! The modules beside this one hold the rest of it.

use crate::{Assertions, Cluster, Head, Lora, Moe, Parallel, Precision, Role, Rope, RopeTable, Train};

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub model: Model,
    /// Never empty: a spec that names no role has [`Model::implied_role`].
    pub roles: Vec<Role>,
    pub precision: Precision,
    pub train: Train,
    pub cluster: Cluster,
    pub parallel: Parallel,
    pub assertions: Assertions,
}

impl Spec {
    /// A spec with the default role and default settings.
    pub fn new(model: Model) -> Self {
        Spec {
            roles: vec![model.implied_role()],
            model,
            precision: Precision::default(),
            train: Train::default(),
            cluster: Cluster::default(),
            parallel: Parallel::default(),
            assertions: Assertions::default(),
        }
    }

    pub fn role(&self, name: &str) -> Option<&Role> {
        self.roles.iter().find(|role| role.name == name)
    }

    /// The role that is compiled when none is asked for: `actor`, or else the first.
    pub fn default_role(&self) -> &Role {
        self.role("actor").unwrap_or(&self.roles[0])
    }
}

/// A pre-norm decoder: embedding, layers, a final norm, heads.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub name: String,
    /// The Hugging Face family that the model is exported as. `import` sets it.
    pub family: Option<Family>,
    pub pretrained: Pretrained,
    pub vocab: u64,
    pub hidden: u64,
    /// Of new matrices and embeddings; read it through [`Model::init`].
    pub init_std: f64,
    pub positions: Positions,
    /// The context that the model was made for. Only learned positions set a hard limit.
    pub max_positions: Option<u64>,
    /// Used before attention, before the MLP and after the last layer.
    pub norm: Norm,
    pub dropout: Dropout,
    /// May hold blocks that no layer uses, such as the base of a derived block.
    pub blocks: Vec<Block>,
    pub layers: Vec<BlockId>,
    pub lm_head: LmHead,
    /// Whether `head value {}` is declared.
    pub value_head: bool,
    pub mtp: Option<Mtp>,
    /// From the `lora` section.
    pub lora: Option<Lora>,
}

/// Whether a run starts from a model's weights unless it asks for random ones. `import` sets it.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Pretrained {
    #[default]
    No,
    /// The run must name them.
    Yes,
    /// A hub id or a folder.
    From(String),
}

impl Pretrained {
    /// `Yes` where a spec's string could not hold `source`.
    pub fn of(source: &str) -> Self {
        let fits = source.len() <= crate::limits::NAME_BYTES
            && !source.contains(|c: char| c == '"' || c == '\\' || c.is_control());
        if fits { Pretrained::From(source.into()) } else { Pretrained::Yes }
    }
}

/// The share of each kind of value that training sets to zero. Only roles whose loss [takes
/// dropout](crate::Loss::takes_dropout) have it, and scoring never does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Dropout {
    /// Of the first layer's input.
    pub embedding: f64,
    /// Of attention's probabilities.
    pub attention: f64,
    /// Of what attention and the MLP add to the residual stream.
    pub residual: f64,
    /// Of the value head's input.
    pub value: f64,
}

impl Dropout {
    pub const NAMES: [&str; 4] = ["embedding", "attention", "residual", "value"];

    /// In the order of [`Self::NAMES`].
    pub fn rates(self) -> [f64; 4] {
        [self.embedding, self.attention, self.residual, self.value]
    }
}

impl Model {
    pub const DEFAULT_INIT_STD: f64 = 0.02;

    pub fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id.0]
    }

    /// The block of layer `index`.
    pub fn layer(&self, index: usize) -> &Block {
        self.block(self.layers[index])
    }

    /// The blocks of the layers in order, then that of the MTP head if it is among `heads`.
    pub fn blocks_with(&self, heads: &[Head]) -> impl Iterator<Item = &Block> {
        let mtp = self.mtp.filter(|_| heads.contains(&Head::Mtp)).map(|mtp| mtp.block);
        self.layers.iter().copied().chain(mtp).map(|block| self.block(block))
    }

    /// The heads that a role can have.
    pub fn heads(&self) -> Vec<Head> {
        let declared = |head: &Head| match head {
            Head::Lm => true,
            Head::Mtp => self.mtp.is_some(),
            Head::Value => self.value_head,
        };
        Head::ALL.into_iter().filter(declared).collect()
    }

    /// The role of a spec that names none: `actor`, which also trains the MTP head if there is one.
    pub fn implied_role(&self) -> Role {
        Role {
            heads: self.heads().into_iter().filter(|&head| head != Head::Value).collect(),
            ..Role::actor()
        }
    }

    /// A block's rotary frequencies, or `None` if the model does not use RoPE.
    pub fn rope_table(&self, block: &Block) -> Option<RopeTable> {
        match &self.positions {
            Positions::Rope(rope) => Some(
                rope.table(block.attention.latent.map_or(block.attention.head_dim, |latent| latent.rope_dim)),
            ),
            Positions::Learned { .. } | Positions::None => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Gpt2,
    Mixtral,
    Qwen2Moe,
    Qwen3Moe,
    DeepseekV2,
    DeepseekV3,
    Glm4Moe,
}

impl Family {
    pub const ALL: [Family; 11] = [
        Family::Llama,
        Family::Mistral,
        Family::Qwen2,
        Family::Qwen3,
        Family::Gpt2,
        Family::Mixtral,
        Family::Qwen2Moe,
        Family::Qwen3Moe,
        Family::DeepseekV2,
        Family::DeepseekV3,
        Family::Glm4Moe,
    ];

    /// The `model_type` of a `config.json`, and the family's name in a spec.
    pub fn name(self) -> &'static str {
        match self {
            Family::Llama => "llama",
            Family::Mistral => "mistral",
            Family::Qwen2 => "qwen2",
            Family::Qwen3 => "qwen3",
            Family::Gpt2 => "gpt2",
            Family::Mixtral => "mixtral",
            Family::Qwen2Moe => "qwen2_moe",
            Family::Qwen3Moe => "qwen3_moe",
            Family::DeepseekV2 => "deepseek_v2",
            Family::DeepseekV3 => "deepseek_v3",
            Family::Glm4Moe => "glm4_moe",
        }
    }

    pub(crate) fn has_experts(self) -> bool {
        !matches!(self, Family::Llama | Family::Mistral | Family::Qwen2 | Family::Qwen3 | Family::Gpt2)
    }

    pub(crate) fn has_latent_attention(self) -> bool {
        matches!(self, Family::DeepseekV2 | Family::DeepseekV3)
    }

    pub(crate) fn has_mtp(self) -> bool {
        matches!(self, Family::DeepseekV3 | Family::Glm4Moe)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Positions {
    Rope(Rope),
    /// A table of `count` rows, added to the token embedding. No row of a batch may be longer.
    Learned {
        count: u64,
    },
    None,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub kind: NormKind,
    /// Also the epsilon of QK norm.
    pub eps: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// A weight and no bias.
    Rms,
    /// A weight and a bias.
    Layer,
}

/// An index into [`Model::blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub usize);

/// `x += attention(norm(x)); x += mlp(norm(x))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub name: String,
    pub attention: Attention,
    pub mlp: Mlp,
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

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LmHead {
    /// The output layer uses `embedding.weight`, and there is no `lm.weight`.
    pub tied: bool,
    pub bias: bool,
    /// Logits become `cap * tanh(logits / cap)`.
    pub soft_cap: Option<f64>,
    /// The stored vocabulary is a multiple of this; `None` leaves it to the planner. Parameters keep
    /// their logical `vocab` rows, and the padding never takes probability.
    pub pad_multiple: Option<u64>,
}

/// Multi-token prediction as in DeepSeek-V3: a chain of `depth` modules, `mtp.0` and on, after the trunk.
///
/// In a document `x` of `n` tokens, module `d` has the positions `i < n - d - 2`. It computes
///
/// `h[i] = norm(block(merge(concat(embedding_norm(embedding[x[i + d + 1]]), hidden_norm(previous[i])))))`
///
/// and predicts `x[i + d + 2]` from `h[i]` through the model's output layer, bias and soft cap included. `previous`
/// is the `h` of the module before, and for the first the trunk's output after its final norm. Attention stays in
/// the document, RoPE takes `i` as the position, and learned positions are not added again.
///
/// A module's loss is its plain cross-entropy, averaged over its own unmasked targets of the step, with no token
/// weights. The role's loss gains `weight` times the mean of these over the modules.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mtp {
    pub depth: usize,
    pub block: BlockId,
    pub weight: f64,
    /// No gradient passes into the trunk's output, the embedding or the output layer. It still passes from each
    /// module to the one before.
    pub detach: bool,
    /// A token is a target where the batch's `mtp_labels` has it, and not where `labels` has.
    pub own_mask: bool,
}

impl Mtp {
    pub const DEFAULT_WEIGHT: f64 = 0.1;

    pub fn new(depth: usize, block: BlockId) -> Self {
        Mtp { depth, block, weight: Mtp::DEFAULT_WEIGHT, detach: false, own_mask: false }
    }
}
