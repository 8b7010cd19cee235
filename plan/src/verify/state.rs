//! The table of state: names are unique, each tensor has memory of its own, and the Hugging Face names fit it.

use std::collections::{BTreeMap, BTreeSet};

use super::calls::{address, categories};
use super::stage::{disjoint, region_of};
use super::{Checked, Within, ensure, ranks};
use crate::{
    BUCKET_MULTIPLE, BaseRole, Body, Bucket, Call, Category, Codec, DType, HYPER_WIDTH, HfMapping, Home,
    Init, Parameter, Place, Stage, Tensor,
};

pub fn check_table(body: &Body) -> Checked {
    let crate::Optimizer { beta1, beta2, eps, .. } = body.optimizer;
    ensure!([beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta)), "a beta is outside [0, 1)");
    ensure!(eps.is_finite() && eps >= 0.0, "`eps` is {eps}");
    let mut names = BTreeSet::new();
    for parameter in &body.state.parameters {
        let name = parameter.name.as_str();
        ensure!(names.insert(name), "two parameters are named {name}");
        check_parameter(body, parameter).within(name)?;
        if let Init::Normal { std } | Init::Uniform { bound: std } = parameter.init {
            ensure!(std.is_finite() && std >= 0.0, "{name} starts with a deviation of {std}");
        }
    }
    body.hugging_face
        .as_ref()
        .map_or(Ok(()), |mapping| check_mapping(body, mapping, &names))
        .within("Hugging Face names")
}

fn check_parameter(body: &Body, parameter: &Parameter) -> Checked {
    ranks::tiles(&parameter.slice)?;
    ranks::slice_spans(&parameter.slice).try_for_each(|span| ranks::inside_stage(&body.mesh, span))?;
    ensure!(!parameter.homes.is_empty(), "it is on no stage");
    ensure!(parameter.homes.is_sorted_by(|a, b| a.stage < b.stage), "its stages are not in order");
    for Home { stage, bucket, first, hyper } in &parameter.homes {
        let found = body.stages.get(*stage as usize);
        let found = found.ok_or_else(|| format!("it is on stage {stage}, which does not exist"))?;
        let found = found.buckets.get(*bucket as usize);
        let found = found.ok_or_else(|| format!("it is in bucket {bucket}, which does not exist"))?;
        let end = first.saturating_add(parameter.slice.elements());
        ensure!(end <= found.elements, "it ends at element {end} of a bucket of {}", found.elements);
        let mut rows = parameter.slice.0.last().into_iter().flat_map(|row| [row.size, row.local, *first]);
        ensure!(
            found.places().iter().all(|(_, place)| place.codec.is_none())
                || rows.all(|size| size.is_multiple_of(Codec::BLOCK)),
            "its rows are not whole blocks"
        );
        let trains = parameter.training.is_some();
        ensure!(
            found.training.is_some() == trains && hyper.is_some() == trains,
            "it and its home disagree on whether it trains"
        );
        let muon = parameter.training.and_then(|training| training.muon);
        ensure!(muon.is_none_or(|momentum| (0.0..1.0).contains(&momentum)), "its momentum is outside [0, 1)");
        ensure!(
            found.training.is_none_or(|training| training.second_moment.is_none() == muon.is_some()),
            "it and its home disagree on the optimizer"
        );
    }
    Ok(())
}

/// The parameters of a stage, each with its home there.
pub type Residents<'a> = Vec<(&'a Parameter, &'a Home)>;

/// By stage, for a table that has passed `check_table`.
pub fn residents(body: &Body) -> Vec<Residents<'_>> {
    let mut stages = vec![Vec::new(); body.stages.len()];
    for parameter in &body.state.parameters {
        parameter.homes.iter().for_each(|home| stages[home.stage as usize].push((parameter, home)));
    }
    stages
}

fn check_mapping(body: &Body, mapping: &HfMapping, names: &BTreeSet<&str>) -> Checked {
    let (has, needs) = (mapping.tensors.len(), body.state.parameters.len());
    ensure!(has == needs, "there are {has} for {needs} parameters");
    ensure!(mapping.config.iter().all(serde_json::Value::is_object), "the config is not an object");
    for (tensor, parameter) in mapping.tensors.iter().zip(&body.state.parameters) {
        ensure!(
            !tensor.names.is_empty() || crate::is_adapter(&parameter.name),
            "{} has none",
            parameter.name
        );
        let shape = parameter.shape();
        ensure!(
            tensor.experts == (shape.len() == 3 || (tensor.is_stack && shape.len() == 2)).then_some(shape[0]),
            "{} differs in its experts",
            parameter.name
        );
        let rows = shape[usize::from(tensor.experts.is_some())];
        let inside = tensor.first_row.checked_add(rows).is_some_and(|end| end <= tensor.total_rows)
            && tensor.experts <= Some(super::MAX_EXPERTS);
        let in_groups = [rows, tensor.first_row, tensor.total_rows];
        let divides = |groups: u64| groups > 0 && in_groups.iter().all(|count| count.is_multiple_of(groups));
        let inside = inside && tensor.groups.is_none_or(divides);
        ensure!(
            inside && tensor.total_rows <= super::MAX_INDEX,
            "{} is not inside its tensor",
            parameter.name
        );
    }
    for (_, parameter) in &mapping.tied {
        ensure!(names.contains(parameter.as_str()), "the tied parameter {parameter} does not exist");
    }
    Ok(())
}

pub fn check_places(body: &Body, index: u32, stage: &Stage, residents: &Residents) -> Checked {
    let (mut taken, mut hypers) = (Vec::new(), None);
    for (number, bucket) in stage.buckets.iter().enumerate() {
        let name = format!("bucket {number}");
        check_bucket(body, index, bucket).within(&name)?;
        for (role, place) in bucket.places() {
            let bytes = place.bytes(bucket.held(place, 0).end);
            region_of(stage, place.offset, bytes, categories(role))
                .within(format_args!("{role} of {name}"))?;
            taken.push((place.offset..place.offset + bytes, name.clone()));
        }
    }
    let mut slices = vec![Vec::new(); stage.buckets.len()];
    for (Parameter { name, slice, .. }, home) in residents {
        slices[home.bucket as usize].push((home.first..home.first + slice.elements(), name));
        let Some(offset) = home.hyper else { continue };
        let bytes = 4 * HYPER_WIDTH;
        let region =
            region_of(stage, offset, bytes, &[Category::Control]).within(format_args!("hyper of {name}"))?;
        ensure!(
            *hypers.get_or_insert(region) == region,
            "hyper of {name} is not in the region of the others"
        );
        taken.push((offset..offset + bytes, name.clone()));
    }
    slices.into_iter().try_for_each(disjoint).and(disjoint(taken)).within("state")
}

fn check_bucket(body: &Body, stage: u32, bucket: &Bucket) -> Checked {
    ranks::inside_stage(&body.mesh, bucket.shards)?;
    ranks::stages(&body.mesh, &bucket.copies, stage)?;
    let (elements, pieces) = (bucket.elements, u64::from(bucket.shards.size));
    ensure!(
        elements > 0 && (pieces == 1 || elements.is_multiple_of(pieces * BUCKET_MULTIPLE)),
        "its {elements} elements are not {pieces} aligned pieces"
    );
    if bucket.weight.codec.is_some() {
        let is_whole =
            elements.is_multiple_of(pieces * Codec::BLOCK) && (bucket.weight.sharded || pieces == 1);
        ensure!(
            is_whole && bucket.places().len() == 1 && bucket.weight.dtype == DType::I32,
            "it is not just whole blocks"
        );
        return Ok(());
    }
    let suits = |(role, place): (BaseRole, Place)| match place.codec {
        None => matches!(place.dtype, DType::F32 | DType::Bf16),
        codec => {
            (codec, place.dtype) == (role.moment_codec(), DType::I32)
                && elements.is_multiple_of(pieces * Codec::BLOCK)
        }
    };
    ensure!(bucket.places().into_iter().all(suits), "it holds integers or FP8");
    Ok(())
}

/// The tensors of a stage's buckets by their first byte, once they have passed `check_places`.
pub struct Places<'a>(BTreeMap<u64, (usize, &'a Bucket, Place)>);

impl<'a> Places<'a> {
    pub fn of(stage: &'a Stage) -> Self {
        let of_bucket = |(index, bucket): (usize, &'a Bucket)| {
            bucket.places().into_iter().map(move |(_, place)| (place.offset, (index, bucket, place)))
        };
        Places(stage.buckets.iter().enumerate().flat_map(of_bucket).collect())
    }

    /// The one that holds an operand, with its bucket and that one's index.
    pub fn find(&self, call: &Call, tensor: &Tensor) -> Checked<(usize, &'a Bucket, Place)> {
        let start = address(call, tensor);
        let found =
            self.0.range(..=start).next_back().map(|(_, found)| *found).filter(|&(_, bucket, place)| {
                let end = place.offset + place.bytes(bucket.held(place, 0).end);
                place.dtype == tensor.dtype && start + tensor.extent_bytes() <= end
            });
        found.ok_or_else(|| format!("byte {start} does not start a run of {} inside a bucket", tensor.dtype))
    }
}

fn covers(call: &Call, tensor: &Tensor, place: Place, elements: u64) -> bool {
    tensor.is_dense()
        && (address(call, tensor), tensor.dtype, tensor.elements())
            == (place.offset, place.dtype, place.stored(elements))
}

pub fn is_whole(call: &Call, tensor: &Tensor, bucket: &Bucket, place: Place) -> bool {
    covers(call, tensor, place, bucket.elements) && call.bindings[usize::from(tensor.base.0)].piece.is_none()
}

/// Whether each rank has its own piece there.
pub fn is_piece(call: &Call, tensor: &Tensor, bucket: &Bucket, place: Place) -> bool {
    let due = (!place.sharded && !bucket.shards.is_one()).then_some((bucket.shards, tensor.extent_bytes()));
    covers(call, tensor, place, bucket.piece(0).end) && call.bindings[usize::from(tensor.base.0)].piece == due
}
