//! Carries the state's Hugging Face names into the plan, so that the runtime needs no spec.

use shardwright_plan::{Adapters, HfMapping, HfTensor, Peft};
use shardwright_spec::{Head, Lora, Model, OUTPUT_WEIGHT, Owner, Parameter, ParameterKind, Role, Spec, hf};

use crate::model::units::EMBEDDING_WEIGHT;

pub fn mapping(spec: &Spec, role: &Role) -> Result<HfMapping, String> {
    let (model, heads) = (&spec.model, &role.heads[..]);
    // Merged with its adapter, a tied output layer is a tensor of its own.
    let unties = model.lm_head.tied && heads.contains(&Head::Lm) && model.adapts_output();
    let mut merged = model.clone();
    merged.lm_head.tied &= !unties;
    let config = hf::config_with(&merged, heads).map_err(|why| why.to_string());
    let family = &hf::naming(model);
    let tensor = |parameter: &Parameter| {
        if parameter.kind == ParameterKind::Adapter {
            let (experts, matrix) = parameter.shape.split_at(parameter.shape.len() - 2);
            return Ok(HfTensor {
                total_rows: matrix[0],
                experts: experts.first().copied(),
                ..HfTensor::default()
            });
        }
        let tensor = hf::tensor(family, model, parameter)
            .ok_or_else(|| format!("{} has no place for {}", family.name(), parameter.name))?;
        Ok(HfTensor {
            codec: crate::layout::base::codec(spec, parameter),
            is_filter: parameter.owner == Owner::Convolution,
            ..mapped(tensor)
        })
    };
    let copies = if heads.contains(&Head::Mtp) { hf::mtp_copies(family, model) } else { Vec::new() };
    let copies: Vec<(_, String)> =
        copies.into_iter().map(|(name, parameter)| (name, parameter.into())).collect();
    let output = model.lm_head.tied.then(|| (hf::output_weight(family), EMBEDDING_WEIGHT.to_string()));
    Ok(HfMapping {
        config,
        tensors: model.parameters_with(heads).iter().map(tensor).collect::<Result<_, String>>()?,
        ignored_suffixes: family.ignored_suffixes().into(),
        tied: output.iter().chain(&copies).cloned().collect(),
        exported_copies: output.into_iter().filter(|_| unties).chain(copies).collect(),
        unused_prefixes: hf::unused_prefixes(family, model, heads),
        others: family.others().into(),
        adapters: model.lora.as_ref().map(|lora| adapters(model, lora, heads)),
    })
}

fn mapped(tensor: hf::Tensor) -> HfTensor {
    let hf::Tensor {
        name,
        alternatives,
        transposed,
        row_offset,
        total_rows,
        experts,
        groups,
        is_stack,
        is_wide,
    } = tensor;
    let names = [name].into_iter().chain(alternatives).collect();
    HfTensor {
        names,
        transposed,
        first_row: row_offset,
        total_rows,
        experts,
        groups,
        is_filter: false,
        codec: None,
        is_stack,
        is_wide,
    }
}

fn adapters(model: &Model, lora: &Lora, heads: &[Head]) -> Adapters {
    let weights = model.weights_with(heads).into_iter().filter(|weight| lora.adapts(model, weight));
    let key = |weight: &Parameter| match model.lm_head.tied && weight.name == OUTPUT_WEIGHT {
        true => hf::output_weight(&hf::naming(model)),
        false => weight.name.clone(),
    };
    let pairs = weights.map(|weight| (key(&weight), lora.adapters(model, &weight).map(|side| side.name)));
    let peft = hf::adapter(model, lora, heads).map(|hf::Adapter { config, tensors, joined_rows }| Peft {
        config: config.as_object().cloned().unwrap_or_default(),
        tensors,
        joined_rows: joined_rows.into_iter().map(|(name, rows)| (name, mapped(rows))).collect(),
    });
    Adapters { scale: lora.scale(), pairs: pairs.collect(), peft: peft.map_err(|why| why.to_string()) }
}
