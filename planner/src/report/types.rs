//! The precision map: each module's type, with a run of equal layers as one entry.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use serde::Serialize;
use shardwright_spec::{Head, Model, Precision};

#[derive(Clone, Debug, Serialize)]
pub struct PlaceTypes {
    pub place: String,
    /// Empty outside the layers.
    #[serde(skip)]
    pub layers: Range<usize>,
    /// By their type.
    pub modules: BTreeMap<String, Vec<String>>,
}

pub fn precision_map(model: &Model, precision: &Precision, heads: &[Head]) -> Vec<PlaceTypes> {
    let mut layers = vec![BTreeMap::<_, Vec<_>>::new(); model.layers.len()];
    let mut others = BTreeMap::new();
    for (module, compute) in precision.map(model, heads) {
        let (types, name) = match module.layer {
            Some(layer) => (&mut layers[layer], module.local_name()),
            None => (&mut others, module.name.as_str()),
        };
        types.entry(compute.to_string()).or_default().push(name.into());
    }
    let mut end = 0;
    let runs = layers.chunk_by(PartialEq::eq).map(|run| {
        let layers = end..end + run.len();
        end = layers.end;
        PlaceTypes { place: format!("layers[{layers:?}]"), layers, modules: run[0].clone() }
    });
    runs.chain([PlaceTypes { place: "outside the layers".into(), layers: 0..0, modules: others }]).collect()
}

/// Indented lines, each after a line break.
impl fmt::Display for PlaceTypes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n  {}", self.place)?;
        self.modules
            .iter()
            .try_for_each(|(compute, modules)| write!(f, "\n    {compute}: {}", modules.join(", ")))
    }
}
