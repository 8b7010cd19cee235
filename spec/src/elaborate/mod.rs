//! Expands a spec's functions, layers and losses, and the library's, into graphs and formulas.
//!
//! Numbers, words and flags are worked out here, so an `if` on them picks its branch now. A mistake gives `Kind::Wrong`,
//! which passes through all else in silence. One that is found in the library is shown where the user called it.

mod arguments;
mod attention;
mod body;
mod calls;
mod definitions;
mod expressions;
mod finish;
mod graph;
mod loss;
mod mixture;
mod primitives;
mod read;
mod recurrent;
mod sharing;
mod value;

use std::collections::BTreeMap;
use std::sync::Arc;

use shardwright_formula::Formula;

pub use self::calls::built_in_names;
pub(crate) use self::definitions::{Definitions, Sort};
use self::graph::Graph;
pub(crate) use self::loss::CRITIC;
use self::loss::LossState;
pub(crate) use self::value::Value;
use self::value::{Closure, Kind};
use crate::base::diagnostic::{Diagnostic, Span};
use crate::base::limits;
use crate::model::layer::DimId;
use crate::syntax::Number;
use crate::syntax::library;
use crate::{BoundLayer, Function, Norm, Positions};

/// What a model's layers know of it. A setting that is wrong is `None`.
#[derive(Clone, Default)]
pub(crate) struct Trunk<'a> {
    pub vocab: Option<u64>,
    pub hidden: Option<u64>,
    pub positions: Option<Positions>,
    pub norm: Option<Norm>,
    pub own_norm: Option<Value<'a>>,
}

pub(crate) struct Elaborator<'a> {
    pub definitions: Definitions<'a>,
    pub constants: BTreeMap<String, Option<Number>>,
    pub trunk: Trunk<'a>,
    /// Each with whether it says that something is missing, which may lie in text that could not be read.
    pub errors: Vec<(Diagnostic, bool)>,
    /// Counts all of them, beyond those that are kept.
    mistakes: usize,
    frames: Vec<Frame<'a>>,
    graph: Graph,
    loss: Option<LossState<'a>>,
    expanded: usize,
    depth: usize,
}

/// A definition that is being expanded.
struct Frame<'a> {
    name: &'a str,
    /// The nearest call in the user's text.
    site: Span,
    is_library: bool,
    /// Whether it was handed in as an argument, and so may be the one that calls it.
    is_argument: bool,
    bindings: Vec<Binding<'a>>,
    /// The start of its parameters' names, and the name of the statement in hand.
    prefix: String,
    statement: &'a str,
}

struct Binding<'a> {
    name: &'a str,
    value: Value<'a>,
    is_argument: bool,
    is_read: bool,
}

impl<'a> Elaborator<'a> {
    pub fn new(definitions: Definitions<'a>, constants: BTreeMap<String, Option<Number>>) -> Self {
        Elaborator {
            definitions,
            constants,
            trunk: Trunk::default(),
            errors: Vec::new(),
            mistakes: 0,
            frames: Vec::new(),
            graph: Graph::of_scalars(),
            loss: None,
            expanded: 0,
            depth: 0,
        }
    }

    /// Applies a layer to the residual stream. A block's parameters all need names; another part's may take its own.
    pub fn part(&mut self, layer: &Value<'a>, is_block: bool) -> Option<BoundLayer> {
        let mistakes = self.mistakes;
        self.graph = Graph::of_layer(self.trunk.hidden.unwrap_or(1), is_block, layer.span.clone());
        let x = self.trunk.hidden.map_or(Kind::Wrong, |_| Kind::Tensor(self.graph.input()));
        let out = self.invoke(layer, vec![(None, x.at(&layer.span))], "");
        let graph = (self.mistakes == mistakes).then(|| self.finish(&out)).flatten();
        let Graph { applied, .. } = std::mem::replace(&mut self.graph, Graph::of_scalars());
        Some(BoundLayer { call: self.written(layer), layer: Arc::new(graph?), applied })
    }

    /// A function of so many numbers, for a tuned kernel to take.
    pub fn function(&mut self, function: &Value<'a>, inputs: u32) -> Option<Function> {
        if function.holds_tensor() {
            let message =
                format!("`{}` is a function of its inputs alone, and takes no tensor", function.key());
            return self.refuse(&function.span, message, "give it numbers");
        }
        let outer = std::mem::replace(&mut self.graph, Graph::of_scalars());
        let tensors: Vec<_> = (0..inputs).map(|input| self.graph.scalar(input)).collect();
        let arguments = tensors.iter().map(|tensor| (None, Kind::Tensor(tensor.clone()).at(&function.span)));
        let out = self.invoke(function, arguments.collect(), "");
        let out = self.tensor(&Value { key: function.key, span: function.span.clone(), ..out });
        let inner = std::mem::replace(&mut self.graph, outer);
        let formula =
            inner.builder.extract(&Vec::from_iter(tensors.iter().map(|input| input.term)), &[out?.term]);
        Some(Function { formula: self.within_limit(formula, function)?, call: self.written(function) })
    }

    fn within_limit(&mut self, formula: Formula, of: &Value<'a>) -> Option<Formula> {
        let (count, limit) = (formula.nodes.len(), limits::FORMULA_NODES);
        if count <= limit {
            return Some(formula);
        }
        self.refuse(&of.span, format!("this formula has {count} operations, and the limit is {limit}"), "")
    }

    /// Where a user can see it.
    fn shown(&self, span: &Span) -> Span {
        let site = || self.frames.last().map_or(self.graph.site.clone(), |frame| frame.site.clone());
        if span.start < library::START { span.clone() } else { site() }
    }

    fn report(&mut self, span: &Span, message: String, help: &str, is_absence: bool) {
        self.mistakes += 1;
        let error = Diagnostic::new(self.shown(span), message);
        let error = (if help.is_empty() { error } else { error.help(help) }, is_absence);
        if self.errors.len() <= 2 * limits::ERRORS && !self.errors.contains(&error) {
            self.errors.push(error);
        }
    }

    fn refuse<T>(&mut self, span: &Span, message: impl Into<String>, help: &str) -> Option<T> {
        self.report(span, message.into(), help, false);
        None
    }

    fn absent<T>(&mut self, span: &Span, message: impl Into<String>, help: &str) -> Option<T> {
        self.report(span, message.into(), help, true);
        None
    }

    /// Past the limit of errors, a search for near misses would be wasted.
    fn has_room_for_errors(&self) -> bool {
        self.errors.len() <= 2 * limits::ERRORS && self.mistakes <= 10 * limits::ERRORS
    }

    fn hidden(&self) -> Kind<'a> {
        self.trunk.hidden.map_or(Kind::Wrong, |_| Kind::Dim(DimId::HIDDEN))
    }
}

fn of_library() -> Elaborator<'static> {
    Elaborator::new(Definitions::library(), BTreeMap::new())
}

/// The library's function of that name, for a cap that is finite and above 0.
pub fn soft_cap(cap: f64) -> Function {
    let (mut elaborator, mut closure) = (of_library(), Closure::of("soft_cap", &(0..0)));
    closure.arguments.push(("cap", true, Kind::Number(Number::Real(cap)).at(&(0..0))));
    let function = Kind::Closure(closure.into()).at(&(0..0));
    elaborator.function(&function, 1).expect("the library's `soft_cap` is right")
}

impl crate::Role {
    /// With the library's loss.
    pub fn critic() -> Self {
        let loss = of_library().loss(&Value::word(CRITIC, &(0..0))).expect("the library's loss is right");
        Self { name: "critic".into(), heads: vec![crate::Head::Value], loss, replay_routing: false }
    }
}
