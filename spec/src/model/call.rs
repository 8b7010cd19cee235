//! What a spec says of a part of its model, beside what that means. Only the meaning counts when two are compared.

use std::sync::Arc;

use shardwright_formula::Formula;

use crate::model::layer::Layer;

/// A setting's value as it prints, with its arithmetic done: a number, a word, a list, or a name with arguments.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    /// Empty for a list.
    pub name: String,
    pub arguments: Vec<Argument>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    pub name: String,
    /// Whether the name is written.
    pub is_named: bool,
    pub value: Call,
}

impl Call {
    pub fn of(name: impl ToString) -> Self {
        Call { name: name.to_string(), arguments: Vec::new() }
    }

    pub fn with(mut self, name: &str, value: Call) -> Self {
        self.arguments.push(Argument { name: name.into(), is_named: true, value });
        self
    }

    pub fn get(&self, name: &str) -> Option<&Call> {
        self.arguments.iter().find(|argument| argument.name == name).map(|argument| &argument.value)
    }
}

/// A layer with its arguments, and the graph that it expands to.
#[derive(Clone, Debug, Default)]
pub struct BoundLayer {
    pub call: Call,
    pub layer: Arc<Layer>,
    /// The layers that it is made of, each before its own parts.
    pub applied: Vec<Applied>,
}

/// A call of a layer, with its defaults filled in.
#[derive(Clone, Debug)]
pub struct Applied {
    /// The start of its parameters' names.
    pub path: String,
    pub call: Call,
}

impl PartialEq for BoundLayer {
    fn eq(&self, other: &Self) -> bool {
        self.layer == other.layer
    }
}

/// A function with its arguments, and its formula.
#[derive(Clone, Debug)]
pub struct Function {
    pub call: Call,
    pub formula: Formula,
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.formula == other.formula
    }
}
