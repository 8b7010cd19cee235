//! The values that pass between units beside the residual stream. They lie after it, in the order of their names, and each
//! rank of a stage's `tp` and `cp` has its own tokens of them.

use shardwright_plan::{BaseRole, Op};

use super::Builder;
use crate::Context;
use crate::base::bytes::Bump;
use crate::ir::{Axis, Dim, Home, Purpose, Shape, ValueId};
use crate::model::units::Kind;
use crate::passes::precision::Policy;

/// Each by its name, with its elements for a token and its first byte.
pub type Places<'a> = std::collections::BTreeMap<&'a str, (u64, u64)>;

/// In the unit's input, and in its output.
pub fn places<'a>(context: &Context, kind: &'a Kind) -> [Places<'a>; 2] {
    let layout = context.layout;
    let bytes = |cols: u64, tp: u32| {
        let rows = context.tokens() / u64::from(layout.cp * tp);
        rows.saturating_mul(cols).saturating_mul(Policy::of(layout).compute.bytes())
    };
    kind.carried.each_ref().map(|carried| {
        let mut bump = Bump::default();
        bump.take(bytes(context.spec.model.hidden, if layout.sp { layout.tp } else { 1 }));
        carried
            .iter()
            .map(|(name, &cols)| (name.as_str(), (cols, bump.take(bytes(cols, layout.tp)))))
            .collect()
    })
}

impl Builder<'_> {
    pub(super) fn shared(&mut self, name: &str, cols: &[Dim]) -> ValueId {
        let home = Home::Boundary(BaseRole::Input, self.carried[0][name].1);
        self.graph
            .find(&home)
            .unwrap_or_else(|| self.graph.source(name, home, Shape::new(&[self.tokens], cols)))
    }

    /// If a later unit reads it.
    pub(super) fn share(&mut self, name: &str, x: ValueId) {
        if let Some((_, offset)) = self.carried[1].remove(name) {
            let (home, shape) = (Home::Boundary(BaseRole::Output, offset), self.graph.shape(x).clone());
            let out = self.graph.source(format!("{name}_on"), home, shape);
            self.graph.add(format!("{name}.share"), Purpose::Forward, Op::Copy { x, out });
        }
    }

    /// Those that the unit has not made anew.
    pub(super) fn pass_on(&mut self) {
        for (name, (cols, _)) in self.carried[1].clone() {
            let x = self.shared(name, &[Axis::Whole.of(cols)]);
            self.share(name, x);
        }
    }
}
