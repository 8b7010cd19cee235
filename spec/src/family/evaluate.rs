//! Works out a family's expressions, with the keys of a config or with those that a model comes to. A name is worked out
//! when it is first needed, and again for each layer only if it depends on the layer.

use std::collections::BTreeMap;

use super::operators::{self, truth};
use crate::base::limits;
use crate::model::family::{Binding, Declaration, Expression, Key, Table};
use crate::syntax::Number;

/// The most parts of one value.
const VALUE_PARTS: usize = 256;
const STEPS: usize = 1 << 23;

/// What is wrong with the family.
pub(super) type Outcome<T> = Result<T, String>;

/// Where the values of keys come from.
pub(super) trait Source<'a>: Sized {
    fn key(evaluator: &mut Evaluator<'a, Self>, name: &'a str, key: &'a Key) -> Outcome<Expression>;

    /// A setting of the model, such as `attention.window`.
    fn setting(evaluator: &mut Evaluator<'a, Self>, path: &str) -> Outcome<Expression>;
}

pub(super) struct Evaluator<'a, S> {
    pub family: &'a Declaration,
    pub source: S,
    pub layers: usize,
    layer: Option<usize>,
    /// Whether the value in hand depends on the layer.
    varies: bool,
    known: BTreeMap<&'a str, Expression>,
    known_of_layer: BTreeMap<&'a str, Expression>,
    open: Vec<&'a str>,
    depth: usize,
    steps: usize,
}

impl<'a, S: Source<'a>> Evaluator<'a, S> {
    pub fn new(family: &'a Declaration, source: S) -> Self {
        let (known, known_of_layer) = Default::default();
        Evaluator {
            family,
            source,
            layers: 0,
            layer: None,
            varies: false,
            known,
            known_of_layer,
            open: Vec::new(),
            depth: 0,
            steps: 0,
        }
    }

    /// The layer in hand, on which the result then depends.
    pub fn layer(&mut self) -> Option<usize> {
        self.varies |= self.layer.is_some();
        self.layer
    }

    pub fn index(&mut self, what: &str) -> Outcome<usize> {
        self.layer().ok_or_else(|| format!("`{what}` differs between layers, and is used outside a block"))
    }

    pub fn at<T>(&mut self, layer: Option<usize>, work: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        let outer = (
            std::mem::replace(&mut self.layer, layer),
            self.varies,
            std::mem::take(&mut self.known_of_layer),
        );
        let result = work(self);
        (self.layer, self.varies, self.known_of_layer) = outer;
        result
    }

    pub fn each_layer(&mut self, expression: &'a Expression) -> Outcome<Vec<Expression>> {
        (0..self.layers).map(|layer| self.at(Some(layer), |this| this.evaluate(expression))).collect()
    }

    pub fn option(&mut self, key: &'a Key, name: &str) -> Outcome<Option<Expression>> {
        key.options.get(name).map(|option| self.evaluate(option)).transpose()
    }

    /// The name and the text of each statement that gives a text, in any layer.
    pub fn remarks(&mut self, statements: &'a Table<Expression>) -> Outcome<Vec<(&'a str, String)>> {
        let mut remarks = Vec::new();
        for (name, statement) in statements.iter() {
            for layer in 0..self.layers {
                let (value, varies) = self.at(Some(layer), |this| {
                    this.varies = false;
                    Ok((this.evaluate(statement)?, this.varies))
                })?;
                match value.plain() {
                    Expression::Text(text) => remarks.push((name, text.clone())),
                    _ if !value.is_none() => {
                        return Err(format!(
                            "the statement on `{name}` gives {value}, and not a text or `none`"
                        ));
                    }
                    _ if varies => continue,
                    _ => {}
                }
                break;
            }
        }
        Ok(remarks)
    }

    pub fn evaluate(&mut self, expression: &'a Expression) -> Outcome<Expression> {
        self.steps += 1;
        if self.steps > STEPS || self.depth >= limits::EXPANSION_DEPTH {
            return Err(format!(
                "it takes over {STEPS} steps, or nests more than {} deep",
                limits::EXPANSION_DEPTH
            ));
        }
        self.depth += 1;
        let value = match expression {
            Expression::Word(word) => self.look_up(word),
            Expression::List(all) => {
                all.iter().map(|one| self.evaluate(one)).collect::<Outcome<_>>().map(Expression::List)
            }
            Expression::Call(name, arguments) => self.call(name, arguments),
            Expression::Number(_) | Expression::Text(_) | Expression::Keyed(..) => Ok(expression.clone()),
        };
        self.depth -= 1;
        value.and_then(|value| {
            if value.parts() > VALUE_PARTS {
                Err(format!("a value has more than {VALUE_PARTS} parts"))
            } else {
                Ok(value)
            }
        })
    }

    /// A name that is nothing else is a word of the spec, such as `sigmoid`.
    pub fn look_up(&mut self, word: &str) -> Outcome<Expression> {
        let Some((name, binding)) = self.family.names.entry(word) else {
            return match word {
                "index" => self.index(word).map(Expression::whole),
                _ if word.contains('.') => S::setting(self, word),
                _ => Ok(Expression::word(word)),
            };
        };
        if let Some(value) = self.known.get(name) {
            return Ok(value.clone());
        }
        if let Some(value) = self.known_of_layer.get(name) {
            self.varies = true;
            return Ok(value.clone());
        }
        if self.open.contains(&name) {
            return Err(format!("`{name}` depends on itself"));
        }
        self.open.push(name);
        let varied = std::mem::take(&mut self.varies);
        let value = match binding {
            Binding::Let(expression) => self.evaluate(expression),
            Binding::Key(key) => S::key(self, name, key)
                .map(|value| Expression::Keyed(name.into(), value.plain().clone().into())),
        };
        self.open.pop();
        let value =
            value.map_err(
                |cause| if cause.starts_with("in `") { cause } else { format!("in `{name}`: {cause}") },
            )?;
        if self.varies { &mut self.known_of_layer } else { &mut self.known }.insert(name, value.clone());
        self.varies |= varied;
        Ok(value)
    }

    /// Any other call is one of the spec, and keeps its arguments.
    fn call(&mut self, name: &str, arguments: &'a [(String, Expression)]) -> Outcome<Expression> {
        let operands: Vec<_> = arguments.iter().map(|(_, value)| value).collect();
        match (name, &operands[..]) {
            ("if", [condition, yes, no]) => {
                let holds = truth(&self.evaluate(condition)?)?;
                self.evaluate(if holds { yes } else { no })
            }
            ("when", [condition, value]) => {
                if truth(&self.evaluate(condition)?)? {
                    self.evaluate(value)
                } else {
                    Ok(Expression::none())
                }
            }
            ("all" | "any", _) => {
                for operand in operands {
                    if truth(&self.evaluate(operand)?)? == (name == "any") {
                        return Ok(Expression::word(name == "any"));
                    }
                }
                Ok(Expression::word(name == "all"))
            }
            ("count" | "leading", [condition]) => {
                let holds = self.each_layer(condition)?.iter().map(truth).collect::<Outcome<Vec<_>>>()?;
                let counted =
                    holds.iter().take_while(|&&holds| holds || name == "count").filter(|&&holds| holds);
                Ok(Expression::Number(Number::Whole(counted.count() as i64)))
            }
            ("first", [value]) => Ok(self
                .each_layer(value)?
                .into_iter()
                .find(|own| !own.is_none())
                .unwrap_or(Expression::none())),
            ("if" | "when" | "count" | "leading" | "first", _) => {
                Err(format!("`{name}` cannot take {} values", operands.len()))
            }
            _ => {
                let values = operands
                    .into_iter()
                    .map(|operand| self.evaluate(operand))
                    .collect::<Outcome<Vec<_>>>()?;
                operators::apply(name, &Vec::from_iter(&values)).unwrap_or_else(|| {
                    Ok(Expression::Call(
                        name.into(),
                        arguments.iter().map(|(name, _)| name.clone()).zip(values.clone()).collect(),
                    ))
                })
            }
        }
    }
}

/// The keys that the family has a use for. One that it only inherits, and has no use for, is no key of it.
pub(super) fn used_keys(family: &Declaration) -> Vec<(&str, &Key)> {
    use crate::model::family::KeyKind::{Any, Choice};
    let statements = [&family.settings, &family.refusals, &family.notices];
    let mut open: Vec<_> =
        statements.into_iter().flat_map(|table| table.iter().map(|(_, value)| value)).collect();
    let mut used = std::collections::BTreeSet::new();
    while let Some(expression) = open.pop() {
        open.extend(expression.inner());
        let Expression::Word(word) = expression else { continue };
        match family.names.get(word).filter(|_| used.insert(word.as_str())) {
            Some(Binding::Let(value)) => open.push(value),
            Some(Binding::Key(key)) => open.extend(
                key.options
                    .iter()
                    .filter(|(name, _)| !["also", "write"].contains(name))
                    .map(|(_, value)| value),
            ),
            None => {}
        }
    }
    let keys = family
        .names
        .iter()
        .filter_map(|(name, binding)| if let Binding::Key(key) = binding { Some((name, key)) } else { None });
    keys.filter(|(name, key)| used.contains(name) || matches!(key.kind, Any | Choice)).collect()
}
