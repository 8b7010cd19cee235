//! The values that pass from a layer to later ones beside the residual stream. `shared` reads the last `share` of its name
//! before its own layer.

use std::collections::{BTreeMap, BTreeSet};

use crate::Model;
use crate::model::layer::{Layer, Node, Split, Value};

/// By name, the elements that each has for a token.
pub type Carried = BTreeMap<String, u64>;

impl Layer {
    /// Those that it shares, or else those that it reads.
    fn passed(&self, shares: bool) -> impl Iterator<Item = (&str, &Value)> {
        let own = self.values.iter().filter(move |value| matches!(value.node, Node::Share { .. }) == shares);
        own.filter_map(|value| Some((value.node.shared_name()?, value)))
    }

    fn sizes(&self, value: &Value) -> Vec<u64> {
        value.dims.iter().map(|&dim| self.dim(dim).size).collect()
    }

    /// Whether its output needs the value that it shares.
    fn needs(&self, share: &Value) -> bool {
        let mut needed = BTreeSet::from([self.output()]);
        for (at, value) in self.values.iter().enumerate().rev() {
            if needed.iter().any(|id| id.0 == at) {
                needed.extend(value.node.operands());
            }
        }
        share.node.operands().iter().all(|x| needed.contains(x))
    }
}

impl Model {
    /// What passes into each layer, and last into the head, which is nothing.
    pub fn carried(&self) -> Vec<Carried> {
        let mut all = vec![Carried::new(); self.layers.len() + 1];
        for at in (0..self.layers.len()).rev() {
            let layer = self.layer(at).layer();
            let mut live = all[at + 1].clone();
            layer.passed(true).for_each(|(name, _)| _ = live.remove(name));
            live.extend(layer.passed(false).map(|(name, value)| (name.into(), layer.size(&value.dims))));
            all[at] = live;
        }
        all
    }

    pub fn shares_values(&self) -> bool {
        self.blocks.iter().any(|block| block.layer().passed(false).next().is_some())
    }

    /// What is wrong with them, and what would work.
    pub(crate) fn sharing_fault(&self) -> Option<(String, &'static str)> {
        let mtp = self.mtp.map(|mtp| self.block(mtp.block).layer());
        let is_apart = |value: &Value| value.node.shared_name().is_some() || value.node == Node::Lookup;
        let mut apart = mtp.into_iter().chain(self.own_norm.as_ref().map(|own| &*own.layer));
        if apart.any(|layer| layer.values.iter().any(is_apart)) {
            return Some((
                "the MTP block and the model's `norm` cannot call `share`, `shared` or `lookup`".into(),
                "",
            ));
        }
        let embedding = self.embedding.iter().map(|own| ("the embedding".into(), &*own.layer, 0));
        let layers = (0..self.layers.len()).map(|at| (format!("layer {at}"), self.layer(at).layer(), at + 1));
        let (mut known, carried) = (BTreeMap::new(), self.carried());
        for (place, layer, next) in embedding.chain(layers) {
            let mut dims = layer.passed(false).chain(layer.passed(true)).flat_map(|(_, value)| &value.dims);
            if let Some(&dim) = dims.find(|&&dim| matches!(layer.dim(dim).split, Split::Width | Split::Runs))
            {
                let message =
                    format!("{place} shares a value along `{}`, which is split", layer.dim(dim).name);
                return Some((message, "only attention's heads can be; declare it without `split`"));
            }
            for (name, value) in layer.passed(false) {
                let sizes = layer.sizes(value);
                match known.get(name) {
                    Some(shared) if *shared == sizes => {}
                    Some(shared) => {
                        return Some((
                            format!("{place} reads `{name}` as {sizes:?}, and it is {shared:?}"),
                            "",
                        ));
                    }
                    None => {
                        let message = format!("{place} reads `{name}`, which nothing before it shares");
                        return Some((
                            message,
                            "call `share` in an earlier layer, or in the model's `embedding`",
                        ));
                    }
                }
            }
            for (name, value) in layer.passed(true) {
                if !carried[next].contains_key(name) && !layer.needs(value) {
                    return Some((
                        format!("{place} makes `{name}` only to share it, and no later layer reads it"),
                        "",
                    ));
                }
                known.insert(name, layer.sizes(value));
            }
        }
        None
    }
}
