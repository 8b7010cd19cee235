//! A family: how the `config.json` and the tensors of one `model_type` stand for a model. Its base's statements are
//! folded in.

use std::fmt;
use std::sync::Arc;

use crate::syntax::Number;

#[derive(Clone)]
pub struct Family(pub(crate) Arc<Declaration>);

impl Family {
    /// As a spec names it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// As a `config.json` names it.
    pub fn model_type(&self) -> &str {
        &self.0.model_type
    }

    /// The text of the functions, layers and families that were defined with it. A family of the library has none.
    pub fn definitions(&self) -> &[String] {
        &self.0.definitions
    }

    /// The endings of the names of tensors that its files may hold, and that are no weights.
    pub fn ignored_suffixes(&self) -> &[String] {
        &self.0.ignored
    }

    /// The starts of the names of tensors that its files may hold beside the model's, such as a vision tower's.
    pub fn others(&self) -> &[String] {
        &self.0.others
    }
}

impl PartialEq for Family {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Declaration {
    pub name: String,
    pub model_type: String,
    /// Whether a model that names no family can have this one. Adding a family must not rename a model's weights.
    pub is_implied: bool,
    /// How many families it derives from.
    pub depth: usize,
    pub definitions: Vec<String>,
    /// The classes of transformers: `lm`, and perhaps `value` and `trunk`.
    pub classes: Table<String>,
    pub names: Table<Binding>,
    /// Each gives its text, or `none`.
    pub refusals: Table<Expression>,
    pub notices: Table<Expression>,
    pub lacks: Table<Expression>,
    /// Those of the model, such as `hidden`, `lm.tied` and `block.attention`.
    pub settings: Table<Expression>,
    /// By the name of a module or a parameter, with `layers.` or `mtp.` in place of one layer's.
    pub places: Table<Place>,
    /// The start of the trunk's names, which a file of the trunk alone leaves out.
    pub trunk: String,
    /// What other files have in its place.
    pub other_trunks: Vec<String>,
    pub ignored: Vec<String>,
    /// Endings of the names of modules that PEFT refuses to adapt.
    pub not_in_peft: Vec<String>,
    pub others: Vec<String>,
    /// Of a multimodal family: the `model_type` of the config within its own.
    pub text_model: Option<String>,
}

/// Names in the order in which they were first set.
#[derive(Clone, PartialEq)]
pub(crate) struct Table<T>(pub Vec<(String, T)>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Table(Vec::new())
    }
}

impl<T> Table<T> {
    pub fn entry(&self, name: &str) -> Option<(&str, &T)> {
        self.iter().find(|(own, _)| *own == name)
    }

    pub fn get(&self, name: &str) -> Option<&T> {
        self.entry(name).map(|(_, value)| value)
    }

    pub fn set(&mut self, name: &str, value: T) {
        match self.0.iter_mut().find(|(own, _)| own == name) {
            Some(entry) => entry.1 = value,
            None => self.0.push((name.into(), value)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }
}

#[derive(Clone, PartialEq)]
pub(crate) enum Binding {
    Let(Expression),
    Key(Key),
}

#[derive(Clone, PartialEq)]
pub(crate) struct Key {
    pub kind: KeyKind,
    pub options: Table<Expression>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum KeyKind {
    /// A size that every real config has, so that a default which is a plain number deserves a notice.
    Size,
    Whole,
    Number,
    Flag,
    Choice,
    /// A choice for each layer.
    Each,
    /// A list of layers; for each, whether it is listed.
    Indices,
    /// The whole number of this name that `per_layer_config` gives each layer.
    Layered,
    /// The start of a range that has no end.
    LowerLimit,
    Any,
    /// All the keys of RoPE, in their old and new spellings.
    Rope,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Place {
    /// An export writes the first.
    pub names: Vec<String>,
    /// The file holds a matrix as `[in, out]`.
    pub transposed: bool,
    /// Modules of one name take turns in the tensor's rows, and do not lie end to end.
    pub turns: Option<Turns>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Turns {
    Heads,
    KeyHeads,
    Rows,
    /// Not the modules of a layer, but one module of all layers. Matrices lie end to end, and tables side by side.
    Layers,
}

/// As written, and also once it is worked out.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Expression {
    Number(Number),
    Text(String),
    /// With dots, a setting of the model that is being exported.
    Word(String),
    List(Vec<Expression>),
    /// An operator too. An argument's name may be empty.
    Call(String, Vec<(String, Expression)>),
    /// The value of this key, so that an error in it can name the key.
    Keyed(String, Box<Expression>),
}

impl Expression {
    pub fn word(word: impl ToString) -> Self {
        Expression::Word(word.to_string())
    }

    pub fn none() -> Self {
        Expression::word("none")
    }

    pub fn whole(whole: usize) -> Self {
        Expression::Number(Number::Whole(whole as i64))
    }

    pub fn plain(&self) -> &Self {
        if let Expression::Keyed(_, value) = self { value.plain() } else { self }
    }

    pub fn is(&self, word: &str) -> bool {
        matches!(self.plain(), Expression::Word(own) if own == word)
    }

    pub fn is_none(&self) -> bool {
        self.is("none")
    }

    pub fn number(&self) -> Option<Number> {
        if let Expression::Number(number) = self.plain() { Some(*number) } else { None }
    }

    pub fn equals(&self, other: &Self) -> bool {
        self.number().zip(other.number()).map_or(self.plain() == other.plain(), |(a, b)| a.real() == b.real())
    }

    pub fn inner(&self) -> Vec<&Expression> {
        match self {
            Expression::List(elements) => elements.iter().collect(),
            Expression::Call(_, arguments) => arguments.iter().map(|(_, value)| value).collect(),
            Expression::Keyed(_, value) => vec![value],
            Expression::Number(_) | Expression::Text(_) | Expression::Word(_) => Vec::new(),
        }
    }

    /// Those that it is made of, itself included.
    pub fn parts(&self) -> usize {
        1 + self.inner().iter().map(|inner| inner.parts()).sum::<usize>()
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.plain() {
            Expression::Number(number) => write!(f, "{number}"),
            Expression::Text(text) => write!(f, "\"{text}\""),
            Expression::Word(word) => f.write_str(word),
            Expression::Call(name, _) => write!(f, "{name}(...)"),
            Expression::List(_) | Expression::Keyed(..) => f.write_str("a list"),
        }
    }
}
