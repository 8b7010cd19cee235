//! Where each logical parameter lies in a Hugging Face checkpoint.

use std::collections::BTreeSet;

use crate::model::family::{Declaration, Place, Turns};
use crate::model::layer::path;
use crate::{Family, Head, Model, Owner, Parameter, ParameterKind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// The name to write, and the first to look for.
    pub name: String,
    /// Other names of the same tensor.
    pub alternatives: Vec<String>,
    /// The file holds `[in, out]`.
    pub transposed: bool,
    /// The parameter is rows `row_offset..row_offset + shape[0]` of a tensor of `total_rows`. Rows run
    /// along the parameter's first dimension, so they are columns of a transposed tensor.
    pub row_offset: u64,
    pub total_rows: u64,
    /// The parameter is `[experts, out, in]`, and the rows are those of one expert. The names hold [`EXPERT`] in place
    /// of its index, unless `is_stack`.
    pub experts: Option<u64>,
    /// The tensor is this many groups of rows, and each has an equal part of each of its parameters.
    pub groups: Option<u64>,
    /// The experts' matrices, or their biases, lie one after another in one tensor, and the names hold no [`EXPERT`].
    pub is_stack: bool,
    /// Each group of rows is one row of the file's tensor.
    pub is_wide: bool,
}

pub const EXPERT: &str = "{expert}";

fn first_name(family: &Declaration, module: &str) -> String {
    family.places.get(module).map_or(module, |place| &place.names[0]).into()
}

/// What files call the output layer, which some hold beside the embedding that it is tied to.
pub fn output_weight(family: &Family) -> String {
    first_name(&family.0, "lm") + ".weight"
}

/// The start of the names in a layer, or in a module of the MTP head, which files number as further layers.
fn prefix(family: &Declaration, model: &Model, scope: &str, index: usize) -> String {
    let layer = if scope == "mtp" { model.layers.len() + index } else { index };
    let pattern = family
        .places
        .get(scope)
        .map_or(format!("{}{scope}.{index}", family.trunk), |place| place.names[0].clone());
    pattern.replace("{layer}", &layer.to_string()).replace("{depth}", &index.to_string())
}

fn mtp_prefixes<'a>(family: &'a Family, model: &'a Model) -> impl Iterator<Item = String> {
    (0..model.mtp.map_or(0, |mtp| mtp.depth)).map(|depth| prefix(&family.0, model, "mtp", depth))
}

/// The starts of the names of tensors that files may hold and that a role with `heads` has no use for: those of
/// the other heads.
pub fn unused_prefixes(family: &Family, model: &Model, heads: &[Head]) -> Vec<String> {
    let unused = model.heads().into_iter().filter(|head| !heads.contains(head));
    let modules = unused.flat_map(|head| match head {
        Head::Lm | Head::Value => {
            family.0.places.get(head.name()).map_or(vec![head.name().into()], |place| place.names.clone())
        }
        Head::Mtp => mtp_prefixes(family, model).collect(),
    });
    modules.map(|module| module + ".").collect()
}

/// Files may repeat the embedding and the output layer in each MTP module: each copy's name, and its parameter's.
pub fn mtp_copies(family: &Family, model: &Model) -> Vec<(String, &'static str)> {
    let output = if model.lm_head.tied { "embedding.weight" } else { "lm.weight" };
    let copies = [("mtp.embedding", "embedding.weight"), ("mtp.lm", output)];
    let copies: Vec<_> = copies
        .into_iter()
        .filter_map(|(key, parameter)| Some((family.0.places.get(key)?, parameter)))
        .collect();
    let each = |prefix: String| {
        copies
            .iter()
            .map(move |(place, parameter)| (format!("{prefix}.{}.weight", place.names[0]), *parameter))
    };
    mtp_prefixes(family, model).flat_map(each).collect()
}

/// The family's entry for a parameter, with what follows its names: nothing if the entry is the parameter's own.
fn place<'a, 'p>(family: &'a Declaration, parameter: &'p Parameter) -> Option<(&'a str, &'a Place, &'p str)> {
    let local = parameter.local_name();
    let scopes: &[&str] = match (parameter.layer, parameter.depth) {
        (Some(_), _) => &["layers"],
        (_, Some(_)) => &["mtp", "layers"],
        _ => &[""],
    };
    let names = [Some((local, "")), local.rsplit_once('.')].into_iter().flatten();
    let mut entries = names.flat_map(|(name, leaf)| {
        scopes.iter().filter_map(move |scope| {
            family.places.entry(&path(scope, name)).map(|(key, place)| (key, place, leaf))
        })
    });
    entries.find(|(_, place, _)| !place.names[0].contains(EXPERT) || parameter.shape.len() == 3)
}

/// How many kinds of module the family has no name for.
pub(super) fn unnamed(family: &Family, model: &Model) -> usize {
    let parameters = model.parameters();
    let unnamed = parameters.iter().filter(|parameter| place(&family.0, parameter).is_none());
    unnamed.map(Parameter::local_name).collect::<BTreeSet<_>>().len()
}

/// A parameter that the family does not name goes by its own name. An adapter has no place.
pub fn tensor(family: &Family, model: &Model, parameter: &Parameter) -> Option<Tensor> {
    (parameter.kind != ParameterKind::Adapter).then_some(())?;
    let (family, found) = (&*family.0, place(&family.0, parameter));
    let scope =
        parameter.layer.map(|layer| ("layers", layer)).or(parameter.depth.map(|depth| ("mtp", depth)));
    let start = scope.map_or(String::new(), |(scope, index)| prefix(family, model, scope, index));
    let under = |name: &str| name.strip_prefix('/').map_or_else(|| path(&start, name), String::from);
    let mut names: Vec<_> = match found {
        Some((_, place, leaf)) => place.names.iter().map(|name| under(&path(name, leaf))).collect(),
        None if scope.is_some() => vec![under(parameter.local_name())],
        None => vec![format!("{}{}", family.trunk, parameter.name)],
    };
    let name = names.remove(0);
    let of_experts =
        parameter.shape.len() == 3 || (parameter.kind == ParameterKind::Bias && parameter.shape.len() == 2);
    let (experts, is_stack) = (of_experts.then(|| parameter.shape[0]), of_experts && !name.contains(EXPERT));
    let rows = *parameter.shape.get(experts.iter().len())?;
    let by_layer = found.is_some_and(|(_, place, _)| place.turns == Some(Turns::Layers));
    let (row_offset, total_rows) = match by_layer {
        true => (parameter.layer? as u64 * rows, model.layers.len() as u64 * rows),
        false => found
            .and_then(|(key, place, _)| joined(family, model, parameter, key, place))
            .unwrap_or((0, rows)),
    };
    let is_wide = by_layer && parameter.kind == ParameterKind::Embedding;
    let transposed = found.is_some_and(|(_, place, _)| place.transposed)
        && parameter.shape.len() == 2 + experts.iter().len();
    // Modules that disagree about the order of their one tensor would read each other's rows.
    let agrees = |own: &Place| {
        family.places.iter().all(|(_, other)| other.names[0] != own.names[0] || other.turns == own.turns)
    };
    found.is_none_or(|(_, place, _)| agrees(place)).then_some(())?;
    let groups = found.and_then(|(_, place, _)| match place.turns? {
        Turns::Heads => Some(parameter.block(model)?.heads()?.0),
        Turns::KeyHeads => Some(parameter.block(model)?.heads()?.1),
        Turns::Rows => Some(rows),
        Turns::Layers => is_wide.then_some(rows),
    });
    let divides =
        |groups: u64| [rows, row_offset, total_rows].iter().all(|count| count.is_multiple_of(groups));
    groups.is_none_or(divides).then_some(())?;
    let alternatives = respelt(family, &name).into_iter().chain(names).collect();
    Some(Tensor {
        name,
        alternatives,
        transposed,
        row_offset,
        total_rows,
        experts,
        groups,
        is_stack,
        is_wide,
    })
}

/// What transformers calls the module of a matrix's routed experts, if PEFT can adapt that.
pub(super) fn experts_module(family: &Family, model: &Model, parameter: &Parameter) -> Option<String> {
    let place = family.0.places.get(&path("layers", parameter.experts_module()?))?;
    let start = prefix(&family.0, model, "layers", parameter.layer?);
    Some(path(&start, &place.names[0]))
}

/// A name in a file of the trunk alone, and in files that start the trunk's names otherwise.
fn respelt(family: &Declaration, name: &str) -> Vec<String> {
    let Some(bare) = name.strip_prefix(&family.trunk).filter(|_| !family.trunk.is_empty()) else {
        return Vec::new();
    };
    [bare.into()]
        .into_iter()
        .chain(family.other_trunks.iter().map(|trunk| format!("{trunk}{bare}")))
        .collect()
}

/// The modules of a block that have one name are the rows of one tensor, in the order of their entries. This is a
/// module's first row, and the rows of all.
fn joined(
    family: &Declaration,
    model: &Model,
    parameter: &Parameter,
    key: &str,
    place: &Place,
) -> Option<(u64, u64)> {
    let (layer, mut first, mut total) = (parameter.block(model)?.layer(), None, 0);
    for (other, _) in family.places.iter().filter(|(_, other)| other.names[0] == place.names[0]) {
        first = first.or((other == key).then_some(total));
        let module = other.strip_prefix("layers.")?;
        let value = layer.values.iter().find(|value| value.name == module && value.node.owns_parameters());
        let of_experts =
            layer.mixture().filter(|_| parameter.owner == Owner::Experts).map(|mixture| mixture.ffn);
        total += of_experts.or(value.map(|value| layer.size(&value.dims))).unwrap_or(0);
    }
    let is_shared = family.places.iter().any(|(other, own)| other != key && own.names[0] == place.names[0]);
    first.filter(|_| is_shared).map(|first| (first, total))
}
