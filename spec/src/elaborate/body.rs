//! The statements of a layer or a loss, from the top down.

use super::Elaborator;
use super::definitions::{Definition, Sort};
use super::value::{Kind, Value};
use crate::Comparison;
use crate::base::diagnostic::suggest;
use crate::base::limits;
use crate::model::layer::{Node, Split, path};
use crate::syntax::{Body, Expr, Item, Name, RESERVED};

impl<'a> Elaborator<'a> {
    pub(super) fn body(&mut self, definition: Definition<'a>, items: &'a [Item<'a>]) -> Option<Value<'a>> {
        let (is_layer, mut out) = (definition.sort == Sort::Layer, None);
        let keys: &[&str] = match is_layer {
            true => &["let", "dim", "param", "out"],
            false => &["let", "input", "metric", "average", "temperature", "out"],
        };
        for item in items {
            let key = &item.key.whole;
            self.spend(&key.span).then_some(())?;
            if self.frame().bindings.len() > 2 * limits::LAYER_VALUES {
                let message = format!("a definition has at most {} names", 2 * limits::LAYER_VALUES);
                return self.refuse(&key.span, message, "");
            }
            let is_named = !matches!(key.text, "out" | "average" | "temperature");
            match (&item.body, &item.labels[..]) {
                _ if out.is_some() => self.refuse(&key.span, "nothing follows `out`", "move this above it"),
                (Body::Bound(comparison, limit), _) => self.require(key, *comparison, limit),
                _ if !keys.contains(&key.text) => {
                    let message =
                        format!("`{:.60}` is no statement of a {}", key.text, definition.item.key.whole.text);
                    let help = if item.labels.is_empty() {
                        format!("write `let {:.60} = ...`", key.text)
                    } else {
                        suggest(key.text, keys)
                    };
                    // It is most likely meant as a name, whose uses need no errors of their own.
                    self.define(
                        item.labels.first().and_then(Expr::word).unwrap_or(key.text),
                        Kind::Wrong.at(&key.span),
                    );
                    self.refuse(&key.span, message, &help)
                }
                (Body::Value(expr), []) if key.text == "out" => {
                    self.frame().statement = "";
                    out = Some(self.evaluate(expr));
                    Some(())
                }
                (Body::Value(expr), []) if !is_named => {
                    let value = self.evaluate(expr).given_as(key.text);
                    self.set_in_loss(key.text, &value)
                }
                (Body::Value(expr), [label]) if is_named && label.word().is_some() => {
                    self.statement(key.text, Name { text: label.word()?, span: label.span.clone() }, expr)
                }
                _ => {
                    let usage = format!("{}{} = ...", key.text, if is_named { " NAME" } else { "" });
                    self.refuse(&key.span, format!("`{}` is written as `{usage}`", key.text), "")
                }
            };
        }
        let name = definition.name;
        let out = out.or_else(|| {
            self.absent(&name.span, format!("`{}` has no `out`", name.text), "end it with `out = ...`")
        })?;
        if !is_layer {
            return Some(out);
        }
        let tensor = self.per_token(&Value { key: Some("out"), ..out.clone() })?;
        let label = path(&self.frame().prefix, "out");
        self.graph.label(&tensor, label, false);
        Some(out)
    }

    /// `kl >= 0` says what an argument must be, unless it is `none`.
    fn require(&mut self, key: &Name<'a>, comparison: Comparison, limit: &'a Expr<'a>) -> Option<()> {
        let Some(at) = self.frame().bindings.iter().rposition(|binding| binding.name == key.text) else {
            return self.absent(&key.span, format!("there is no `{:.60}` here", key.text), "");
        };
        let (value, limit) = (self.frame().bindings[at].value.clone(), self.evaluate(limit));
        let limit = self.number(&limit, "a number").filter(|_| !value.is_none())?;
        let range = match comparison {
            Comparison::Below => format!("below {limit}"),
            Comparison::AtMost => format!("{limit} or less"),
            Comparison::Above => format!("above {limit}"),
            Comparison::AtLeast => format!("{limit} or more"),
        };
        if self.real(&value, &range, |real| comparison.holds(real, limit.real())).is_none() {
            self.frame().bindings[at].value.kind = Kind::Wrong;
        }
        Some(())
    }

    fn statement(&mut self, key: &str, name: Name<'a>, expr: &'a Expr<'a>) -> Option<()> {
        if RESERVED.contains(&name.text) || name.text == "hidden" {
            return self.refuse(&name.span, format!("`{}` cannot be given a new meaning", name.text), "");
        }
        self.frame().statement = name.text;
        let value = self.evaluate(expr);
        let kind = match key {
            "metric" => return self.metric(&name, &value),
            "dim" => self.declare_dim(&name, value),
            "param" => self.declare_parameter(&name, &value.given_as(name.text)),
            "input" => self.declare_input(&name, &value.given_as(name.text)),
            _ => {
                if let Kind::Tensor(tensor) = &value.kind {
                    let label = path(&self.frame().prefix, name.text);
                    self.graph.label(tensor, label, true);
                }
                self.define(name.text, value);
                return Some(());
            }
        };
        self.define(name.text, kind.unwrap_or(Kind::Wrong).at(&name.span));
        Some(())
    }

    fn declare_dim(&mut self, name: &Name<'a>, value: Value<'a>) -> Option<Kind<'a>> {
        let (size, split) = match value.kind {
            Kind::Closure(_) => {
                let call = self.option(&value.given_as(name.text), &[("split", &["size"])])?;
                let size = self.need(&call, "size", "4096");
                (Value { key: size.key.filter(|&key| key != "size"), ..size }, Split::Width)
            }
            _ => (value, Split::Whole),
        };
        let size = size.given_as(name.text);
        let count = self.size(&size)?;
        let size = Value { span: self.shown(&size.span), ..size };
        Some(Kind::Dim(self.graph.add_dim(&size, name.text, count, split)))
    }

    fn declare_parameter(&mut self, name: &Name<'a>, value: &Value<'a>) -> Option<Kind<'a>> {
        if !matches!(value.kind, Kind::Closure(_)) {
            return self.must_be(value, "written as `tensor([DIMENSIONS], init = ...)`");
        }
        let call = self.option(value, &[("tensor", &["shape", "init", "trains"])])?;
        let [shape, init] =
            [("shape", "[hidden]"), ("init", "1")].map(|(key, example)| self.need(&call, key, example));
        let (dims, init) = (self.shape(&shape), self.init(&init));
        let trains = self.switch(&call, "trains", true)?;
        self.add_owner(dims?, Node::Parameter { init: init?, trains }, &name.span).map(|value| value.kind)
    }
}
