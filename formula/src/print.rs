//! A formula as text. Its inputs are `a`, `b` and so on, and what is used twice gets a name first.

use std::fmt;

use crate::{Binary, Formula, Node, Term, Unary};

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut uses = vec![0; self.nodes.len()];
        let operands = self.nodes.iter().flat_map(|node| node.operands());
        operands.chain(self.outputs.iter().copied()).for_each(|term| uses[term.index()] += 1);
        // Each node's text, and whether it needs brackets beside an operator.
        let (mut texts, mut named): (Vec<(String, bool)>, _) = (Vec::new(), 0);
        for (node, uses) in self.nodes.iter().zip(uses) {
            let bare = |term: Term| &texts[term.index()].0;
            let operand = |term: Term| {
                if texts[term.index()].1 { format!("({})", bare(term)) } else { bare(term).clone() }
            };
            let (text, is_loose) = match *node {
                Node::Input(input) => (char::from(b'a' + (input % 26) as u8).into(), false),
                Node::Constant(value) => (value.to_string(), value < 0.0),
                Node::Unary(Unary::Negate, x) => (format!("-{}", operand(x)), true),
                Node::Unary(op, x) => (format!("{}({})", op.name(), bare(x)), false),
                Node::Binary(op @ (Binary::Min | Binary::Max), a, b) => {
                    (format!("{}({}, {})", op.symbol(), bare(a), bare(b)), false)
                }
                Node::Binary(op, a, b) => (format!("{} {} {}", operand(a), op.symbol(), operand(b)), true),
                Node::Select(condition, a, b) => {
                    (format!("if({}, {}, {})", bare(condition), bare(a), bare(b)), false)
                }
            };
            if (uses > 1 || text.len() > 200) && !node.operands().is_empty() {
                named += 1;
                write!(f, "t{named} = {text}; ")?;
                texts.push((format!("t{named}"), false));
            } else {
                texts.push((text, is_loose));
            }
        }
        let outputs: Vec<_> = self.outputs.iter().map(|term| texts[term.index()].0.as_str()).collect();
        f.write_str(&outputs.join(", "))
    }
}
