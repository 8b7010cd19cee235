//! A role's adapters as PEFT stores them: `adapter_config.json`, and the tensors of `adapter_model.safetensors`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{ExportError, naming, tensor};
use crate::{Head, Lora, Model, Parameter, ParameterKind};

#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    /// The caller adds `base_model_name_or_path`.
    pub config: Value,
    /// Each parameter's name, and its tensor's. The file holds them whole and not transposed.
    pub tensors: Vec<(String, String)>,
}

/// The adapters, the value head, and the whole of each module that `lora.train` names.
pub fn adapter(model: &Model, lora: &Lora, heads: &[Head]) -> Result<Adapter, ExportError> {
    let family = naming(model);
    // PEFT sees a transformers module: no part of one, no single expert, and no MTP head.
    let module = |parameter: &Parameter| {
        let whole = tensor(family, model, parameter)
            .filter(|tensor| tensor.total_rows == parameter.shape[0] && tensor.experts.is_none());
        let module = whole.filter(|_| parameter.depth.is_none()).and_then(|tensor| {
            let (module, _) = tensor.name.rsplit_once('.')?;
            Some((module.to_string(), tensor.transposed))
        });
        module.ok_or_else(|| ExportError::NoAdapter(format!("`{}`", parameter.name)))
    };
    let mut parameters = model.parameters_with(heads);
    parameters.retain(|parameter| parameter.kind != ParameterKind::Adapter);
    let owner = |parameter: &Parameter| parameter.name.rsplit_once('.').map(|(owner, _)| owner.to_string());
    let trains = |parameter: &&Parameter| {
        parameter.name.starts_with("value.")
            || lora.train.iter().any(|selector| selector.matches(model, parameter))
    };
    let trained: BTreeSet<_> = parameters.iter().filter(trains).map(owner).collect();
    let (mut tensors, mut targets, mut saved, mut transposed) =
        (Vec::new(), Vec::new(), BTreeSet::new(), false);
    for parameter in &parameters {
        let (adapted, kept) = (lora.adapts(model, parameter), trained.contains(&owner(parameter)));
        if !adapted && !kept {
            continue;
        }
        let (module, flipped) = module(parameter)?;
        // PEFT would untie the output layer from a trained embedding.
        let tied = parameter.name == "embedding.weight" && model.lm_head.tied && heads.contains(&Head::Lm);
        if kept && (adapted || flipped || tied || parameter.local_name().starts_with("mlp.router.")) {
            return Err(ExportError::NoAdapter(format!("the trained `{}`", parameter.name)));
        }
        if adapted {
            let sides = lora.adapters(parameter).into_iter().zip(["A", "B"]);
            tensors.extend(sides.map(|(adapter, side)| {
                (adapter.name, format!("base_model.model.{module}.lora_{side}.weight"))
            }));
            targets.push(module);
            transposed |= flipped;
        } else {
            let leaf = parameter.name.rsplit('.').next().unwrap_or_default();
            tensors.push((parameter.name.clone(), format!("base_model.model.{module}.{leaf}")));
            saved.insert(module);
        }
    }
    let config = json!({
        "peft_type": "LORA",
        "task_type": if heads.contains(&Head::Value) { "TOKEN_CLS" } else { "CAUSAL_LM" },
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "fan_in_fan_out": transposed,
        "target_modules": targets,
        "modules_to_save": (!saved.is_empty()).then_some(saved),
    });
    Ok(Adapter { config, tensors })
}
