//! The checked description of a model, as plain data: names are resolved and defaults filled in.
//! The modules beside this one hold the rest of it.

pub mod assertion;
pub mod call;
pub mod experts;
pub mod family;
pub mod layer;
pub mod lora;
pub mod parameters;
pub mod precision;
pub mod role;
pub mod rope;
pub mod select;
pub mod sharing;
pub mod train;

use crate::model::layer::Layer;
use crate::{
    Assertions, BoundLayer, Cluster, Family, Function, Head, Lora, Mixture, Parallel, Precision, Role, Rope,
    Train,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    /// The text of its own functions, layers, losses and families, after that of the constants which they name.
    pub definitions: Vec<String>,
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
            definitions: Vec::new(),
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

/// A decoder: embedding, layers, a final norm, heads.
#[derive(Clone, Debug, PartialEq)]
pub struct Model<B = Block> {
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
    /// What a layer's `norm` does, and what follows the last layer; unless there is `own_norm`.
    pub norm: Norm,
    pub own_norm: Option<BoundLayer>,
    /// What becomes of a token's row of the embedding, before any learned position is added.
    pub embedding: Option<BoundLayer>,
    pub dropout: Dropout,
    /// May hold blocks that no layer uses, such as the base of a derived block.
    pub blocks: Vec<B>,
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
        let fits = source.len() <= crate::base::limits::NAME_BYTES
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

impl<B> Model<B> {
    pub const DEFAULT_INIT_STD: f64 = 0.02;

    pub fn map_blocks<C>(&self, f: impl FnMut(&B) -> C) -> Model<C> {
        Model {
            name: self.name.clone(),
            family: self.family.clone(),
            pretrained: self.pretrained.clone(),
            vocab: self.vocab,
            hidden: self.hidden,
            init_std: self.init_std,
            positions: self.positions.clone(),
            max_positions: self.max_positions,
            norm: self.norm,
            own_norm: self.own_norm.clone(),
            embedding: self.embedding.clone(),
            dropout: self.dropout,
            blocks: self.blocks.iter().map(f).collect(),
            layers: self.layers.clone(),
            lm_head: self.lm_head.clone(),
            value_head: self.value_head,
            mtp: self.mtp,
            lora: self.lora.clone(),
        }
    }

    pub fn block(&self, id: BlockId) -> &B {
        &self.blocks[id.0]
    }

    /// The block of layer `index`.
    pub fn layer(&self, index: usize) -> &B {
        self.block(self.layers[index])
    }

    /// The blocks of the layers in order, then that of the MTP head if it is among `heads`.
    pub fn blocks_with(&self, heads: &[Head]) -> impl Iterator<Item = &B> {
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
}

impl Model {
    /// Each RoPE that its layers use, with the width that it turns; once.
    pub fn rope_tables(&self) -> Vec<(&Rope, u64)> {
        let parts = self.blocks.iter().map(|block| &block.part).chain(&self.own_norm).chain(&self.embedding);
        let mut tables = Vec::new();
        for table in
            parts.flat_map(|part| part.layer.values.iter().filter_map(|value| part.layer.rope(value)))
        {
            tables.extend((!tables.contains(&table)).then_some(table));
        }
        tables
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

/// A kind of layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub name: String,
    /// Its call is that of its wiring, whose arguments are the block's settings.
    pub part: BoundLayer,
}

impl Block {
    pub fn layer(&self) -> &Layer {
        &self.part.layer
    }

    pub fn mixture(&self) -> Option<&Mixture> {
        self.layer().mixture()
    }

    /// Its query heads and its key heads, if it has attention. Under the delta rule, the first are those of the values.
    pub fn heads(&self) -> Option<(u64, u64)> {
        let layer = self.layer();
        let both = layer.values.iter().find_map(|value| value.node.headed())?;
        Some(both.map(|id| layer.dim(layer.value(id).dims[0]).size).into())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LmHead {
    /// The output layer uses `embedding.weight`, and there is no `lm.weight`.
    pub tied: bool,
    pub bias: bool,
    /// What becomes of each logit, after the bias.
    pub logits: Option<Function>,
    /// The stored vocabulary is a multiple of this; `None` leaves it to the planner. Parameters keep
    /// their logical `vocab` rows, and the padding never takes probability.
    pub pad_multiple: Option<u64>,
}

/// Multi-token prediction: a chain of `depth` modules, `mtp.0` and on, after the trunk.
///
/// In a document `x` of `n` tokens, module `d` has the positions `i < n - d - 2`. It computes
///
/// `h[i] = norm(block(merge(concat(embedding_norm(embedding[x[i + d + 1]]), hidden_norm(previous[i])))))`
///
/// and predicts `x[i + d + 2]` from `h[i]` through the model's output layer, its bias and its function of the logits included. `previous`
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
