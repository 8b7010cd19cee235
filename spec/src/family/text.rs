//! A family's model, for one config, as the text of a spec. The checker then has the last word, so an imported model
//! meets every rule that a written one does.

use std::ops::Range;

use super::evaluate::{Evaluator, Outcome};
use super::operators;
use super::read::Reader;
use crate::base::limits;
use crate::check::family::expression;
use crate::elaborate::Definitions;
use crate::model::family::Expression;
use crate::syntax::{self, Number};

type Settings = Vec<(String, Expression)>;

#[derive(Default)]
pub(super) struct Text {
    pub text: String,
    /// Where the value of a key stands.
    pub keys: Vec<(Range<usize>, String)>,
}

pub(super) fn text<'a>(evaluator: &mut Evaluator<'a, Reader<'a>>) -> Outcome<Text> {
    let family = evaluator.family;
    let section = |evaluator: &mut Evaluator<'a, Reader<'a>>, section: &str| {
        let own = family.settings.iter().filter_map(|(path, value)| {
            let (around, name) = path.split_once('.').unwrap_or(("", path));
            (around == section).then_some((name, value))
        });
        let values = own.map(|(name, value)| Ok((name.to_string(), evaluator.evaluate(value)?)));
        let is_set = |(name, value): &(String, Expression)| !value.is_none() || name == "positions";
        values
            .collect::<Outcome<Settings>>()
            .map(|values| values.into_iter().filter(is_set).collect::<Settings>())
    };
    let mut trunk = section(evaluator, "")?;
    let count = take(&mut trunk, "layers").unwrap_or(Expression::none());
    evaluator.layers = match (count.number().map(|count| count.whole(1, limits::LAYERS as u64)), &count) {
        (Some(Ok(layers)), _) => layers as usize,
        (Some(Err(range)), Expression::Keyed(key, _)) => {
            evaluator.source.config.refuse(key, format!("must be {range}"));
            1
        }
        _ if !evaluator.source.config.problems.is_empty() => 1,
        _ => return Err(format!("`layers` is {count}, and must be a number of layers")),
    };
    let (mut blocks, mut layers) = (Vec::<(Settings, String)>::new(), Vec::new());
    for layer in 0..evaluator.layers {
        let mut block = evaluator.at(Some(layer), |evaluator| section(evaluator, "block"))?;
        let name = take(&mut block, "name").map_or("dense".into(), |name| name.to_string());
        layers.push(blocks.iter().position(|(known, _)| *known == block).unwrap_or(blocks.len()));
        if layers[layer] == blocks.len() {
            let is_taken = blocks.iter().any(|(_, known)| *known == name);
            blocks.push((block, if is_taken { format!("{name}_{layer}") } else { name }));
        }
        if blocks.len() > limits::BLOCKS {
            return Err(format!("it makes more than {} kinds of block", limits::BLOCKS));
        }
    }

    let context = family.definitions.join("\n\n");
    let items = syntax::parse(&context, 0).items;
    let hidden = trunk
        .iter()
        .find(|(name, _)| name == "hidden")
        .map_or(Expression::none(), |(_, value)| value.clone());
    let mut writer = Writer {
        definitions: Definitions::of(items.iter(), &[], &mut Vec::new()).0,
        hidden,
        out: Text::default(),
    };
    writer.out.text = format!("{context}\nmodel imported {{\nfamily = {}\nhead value {{}}\n", family.name);
    writer.settings(&trunk);
    let mut others: Vec<_> =
        family.settings.iter().filter_map(|(path, _)| Some(path.split_once('.')?.0)).collect();
    others.sort();
    others.dedup();
    for name in others.into_iter().filter(|&name| name != "block") {
        let settings = section(evaluator, name)?;
        let has_depth = settings
            .iter()
            .any(|(name, depth)| name == "depth" && !depth.equals(&Expression::Number(Number::Whole(0))));
        if name != "mtp" || has_depth {
            writer.section(&format!("{}{name}", if name == "dropout" { "" } else { "head " }), &settings);
        }
    }
    blocks.iter().for_each(|(settings, name)| writer.section(&format!("block {name}"), settings));
    let runs = layers.chunk_by(|a, b| a == b).map(|run| format!("{} * {},", blocks[run[0]].1, run.len()));
    writer.out.text += &format!("layers = [{}]\n}}\n", runs.collect::<String>());
    Ok(writer.out)
}

fn take(settings: &mut Settings, name: &str) -> Option<Expression> {
    Some(settings.remove(settings.iter().position(|(own, _)| own == name)?).1)
}

struct Writer<'a> {
    definitions: Definitions<'a>,
    hidden: Expression,
    out: Text,
}

impl Writer<'_> {
    fn section(&mut self, heading: &str, settings: &Settings) {
        self.out.text += &format!("{heading} {{\n");
        self.settings(settings);
        self.out.text += "}\n";
    }

    fn settings(&mut self, settings: &Settings) {
        for (name, value) in settings {
            self.out.text += &format!("{name} = ");
            self.value(value);
            self.out.text += "\n";
        }
    }

    fn value(&mut self, value: &Expression) {
        match value {
            Expression::Keyed(key, value) => {
                let start = self.out.text.len();
                self.value(value);
                self.out.keys.push((start..self.out.text.len(), key.clone()));
            }
            Expression::List(elements) => {
                self.bracket("[", elements.iter().map(|element| ("", element)).collect(), "]")
            }
            Expression::Call(name, arguments) => {
                let given =
                    arguments.iter().filter(|(key, value)| !self.is_default(name, key, value, arguments));
                let given = given.map(|(key, value)| (key.as_str(), value)).collect();
                self.bracket(&format!("{name}("), given, ")")
            }
            Expression::Number(_) | Expression::Text(_) | Expression::Word(_) => {
                self.out.text += &value.to_string()
            }
        }
    }

    fn bracket(&mut self, open: &str, elements: Vec<(&str, &Expression)>, close: &str) {
        self.out.text += open;
        for (name, value) in elements {
            self.out.text.extend([name, if name.is_empty() { "" } else { " = " }]);
            self.value(value);
            self.out.text += ", ";
        }
        self.out.text += close;
    }

    /// Such an argument is left out, so that the spec reads as a person would write it.
    fn is_default(&self, callee: &str, key: &str, value: &Expression, arguments: &Settings) -> bool {
        let definition = self.definitions.get(callee);
        let default =
            definition.and_then(|definition| definition.parameters().find(|(name, _)| *name == key)?.1);
        default
            .and_then(|default| self.fold(&expression(default).ok()?, arguments))
            .is_some_and(|default| default.equals(value))
    }

    fn fold(&self, default: &Expression, arguments: &Settings) -> Option<Expression> {
        match default {
            Expression::Word(word) if word == "hidden" => Some(self.hidden.clone()),
            Expression::Word(word) => Some(
                arguments.iter().find(|(name, _)| name == word).map_or(default, |(_, value)| value).clone(),
            ),
            Expression::Call(name, operands) => {
                let values: Option<Vec<_>> =
                    operands.iter().map(|(_, operand)| self.fold(operand, arguments)).collect();
                operators::apply(name, &Vec::from_iter(&values?))?.ok()
            }
            _ => Some(default.clone()),
        }
    }
}
