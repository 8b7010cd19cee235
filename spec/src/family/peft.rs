//! A role's adapters as PEFT stores them: `adapter_config.json`, and the tensors of `adapter_model.safetensors`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::tensors::experts_module;
use super::{ExportError, Tensor, naming, tensor};
use crate::{Family, Head, Layers, Lora, Model, Owner, Parameter, ParameterKind, Selector};

#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    /// The caller adds `base_model_name_or_path`.
    pub config: Value,
    /// Each parameter's name, and its tensor's. The file holds them whole and not transposed.
    pub tensors: Vec<(String, String)>,
    /// Where each `B` of routed experts, or of a part of a joined module, lies among its tensor's rows.
    pub joined_rows: Vec<(String, Tensor)>,
}

/// How PEFT holds the adapter of one of routed experts' matrices.
struct OfExperts {
    /// transformers' parameter, which has all the experts, and gate with up.
    target: String,
    /// The start of the adapter's names. The one on `down` wraps the other.
    start: String,
    rows: Tensor,
}

fn of_experts(family: &Family, model: &Model, weight: &Parameter) -> Option<OfExperts> {
    let (module, own) = (experts_module(family, model, weight)?, tensor(family, model, weight)?);
    let (rows, is_down) = (weight.shape[1], weight.name.ends_with(".down.weight"));
    let is_joined = !is_down && weight.block(model)?.mixture()?.is_gated();
    let leaf = if is_joined {
        "gate_up_proj"
    } else if is_down {
        "down_proj"
    } else {
        "up_proj"
    };
    let row_offset = if is_joined && !weight.is_experts_gate() { rows } else { 0 };
    Some(OfExperts {
        target: format!("{module}.{leaf}"),
        start: if is_down { module } else { module + ".base_layer" },
        rows: Tensor { row_offset, total_rows: rows << u32::from(is_joined), ..own },
    })
}

/// The adapters, the value head, and the whole of each module that `lora.train` names.
pub fn adapter(model: &Model, lora: &Lora, heads: &[Head]) -> Result<Adapter, ExportError> {
    let family = naming(model);
    // PEFT sees a transformers module: no part of one, no single expert, and no MTP head.
    let module = |parameter: &Parameter| {
        let whole = tensor(&family, model, parameter)
            .filter(|tensor| tensor.total_rows == parameter.shape[0] && tensor.experts.is_none());
        let module = whole.filter(|_| parameter.depth.is_none()).and_then(|tensor| {
            let (module, _) = tensor.name.rsplit_once('.')?;
            Some((module.to_string(), tensor.transposed))
        });
        module.ok_or_else(|| ExportError::NoAdapter(format!("`{}`", parameter.name)))
    };
    let mut parameters = Model { lora: Some(lora.clone()), ..model.clone() }.weights_with(heads);
    parameters.retain(|parameter| parameter.kind != ParameterKind::Adapter);
    let owner = |parameter: &Parameter| parameter.name.rsplit_once('.').map(|(owner, _)| owner.to_string());
    let trains = |parameter: &&Parameter| {
        parameter.name.starts_with("value.")
            || lora.train.iter().any(|selector| selector.matches(model, parameter))
    };
    let trained: BTreeSet<_> = parameters.iter().filter(trains).map(owner).collect();
    let (mut tensors, mut targets, mut saved, mut transposed) =
        (Vec::new(), Vec::new(), BTreeSet::new(), false);
    let (mut expert_targets, mut joined_rows) = (BTreeSet::new(), Vec::new());
    let pair = |weight, start: &str| {
        let name = |(adapter, side): (Parameter, _)| {
            (adapter.name, format!("base_model.model.{start}.lora_{side}.weight"))
        };
        Vec::from_iter(lora.adapters(model, weight).into_iter().zip(["A", "B"]).map(name))
    };
    for parameter in &parameters {
        let (adapted, kept) = (lora.adapts(model, parameter), trained.contains(&owner(parameter)));
        if let Some(own) = (adapted && !kept).then(|| of_experts(&family, model, parameter)).flatten() {
            let pair = pair(parameter, &own.start);
            joined_rows.push((pair[1].0.clone(), own.rows));
            expert_targets.insert(own.target);
            tensors.extend(pair.into_iter().skip(usize::from(parameter.is_experts_gate())));
            continue;
        }
        let is_part =
            adapted && !kept && parameter.depth.is_none() && !lora.sharing(model, parameter).is_empty();
        if let Some(rows) = is_part.then(|| tensor(&family, model, parameter)).flatten() {
            let module = rows.name.trim_end_matches(".weight").to_string();
            let (pair, is_first) = (pair(parameter, &module), rows.row_offset == 0);
            tensors.extend(pair.iter().skip(usize::from(!is_first)).cloned());
            targets.extend(is_first.then_some(module));
            transposed |= rows.transposed;
            joined_rows.push((pair[1].0.clone(), rows));
            continue;
        }
        if !adapted && !kept {
            continue;
        }
        let (module, flipped) = module(parameter)?;
        // PEFT would untie the output layer from a trained embedding.
        let tied = parameter.name == "embedding.weight" && model.lm_head.tied && heads.contains(&Head::Lm);
        if kept && (adapted || flipped || tied || parameter.owner == Owner::Router) {
            return Err(ExportError::NoAdapter(format!("the trained `{}`", parameter.name)));
        }
        if adapted && family.0.not_in_peft.iter().any(|ending| module.ends_with(ending)) {
            return Err(ExportError::NoAdapter(format!("`{}`", parameter.name)));
        }
        if adapted {
            tensors.extend(pair(parameter, &module));
            targets.push(module);
            transposed |= flipped;
        } else {
            let leaf = parameter.name.rsplit('.').next().unwrap_or_default();
            tensors.push((parameter.name.clone(), format!("base_model.model.{module}.{leaf}")));
            saved.insert(module);
        }
    }
    let mut config = json!({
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
    if !expert_targets.is_empty() {
        config["target_parameters"] = json!(expert_targets);
    }
    Ok(Adapter { config, tensors, joined_rows })
}

/// The `lora` section that has a place for exactly the `tensors` of an adapter's file, or why there is none.
pub fn lora(model: &Model, rank: u64, alpha: f64, dropout: f64, tensors: &[String]) -> Result<Lora, String> {
    let (family, mut parameters) = (naming(model), model.parameters_with(&model.heads()));
    let output = super::tensors::output_weight(&family).replace(".weight", ".lora_A.weight");
    let is_apart = model.lm_head.tied && tensors.iter().any(|name| name.ends_with(&output));
    parameters.extend(is_apart.then(|| model.output_weight()));
    let mut left: BTreeSet<_> =
        tensors.iter().map(|name| name.trim_start_matches("base_model.model.")).collect();
    let (mut adapted, mut trained) = (Vec::new(), Vec::new());
    let all = left.clone();
    let sides = |start: &str| ["A", "B"].map(|side| format!("{start}.lora_{side}.weight"));
    for parameter in parameters.iter().filter(|parameter| parameter.depth.is_none()) {
        if let Some((module, own)) =
            experts_module(&family, model, parameter).zip(of_experts(&family, model, parameter))
        {
            if [module.clone() + ".base_layer", module]
                .iter()
                .flat_map(|start| sides(start))
                .all(|name| all.contains(&*name))
            {
                sides(&own.start).iter().for_each(|side| _ = left.remove(side.as_str()));
                adapted.push(parameter);
            }
            continue;
        }
        let Some(Tensor { name, total_rows, .. }) = tensor(&family, model, parameter) else { continue };
        let module = parameter.local_name().trim_end_matches(".weight");
        let is_whole = total_rows == parameter.shape[0];
        let fits = is_whole
            || parameter.block(model).is_some_and(|block| !model.joined(block.layer(), module).is_empty());
        let sides = sides(name.trim_end_matches(".weight"));
        let is_adaptable = parameter.adaptable() || parameter.name == crate::OUTPUT_WEIGHT;
        if fits && is_adaptable && sides.iter().all(|side| all.contains(side.as_str())) {
            sides.iter().for_each(|side| _ = left.remove(side.as_str()));
            adapted.push(parameter);
        }
        // A value head always trains.
        if is_whole && left.remove(name.as_str()) && !parameter.name.starts_with("value.") {
            trained.push(parameter);
        }
    }
    let merge = "if that is its base model, PEFT's merge_and_unload makes a model that loads";
    if let Some(name) = left.first() {
        return Err(format!("no spec of {} has a place for the adapter's `{name}`; {merge}", model.name));
    }
    if adapted.is_empty() {
        return Err("the adapter has no LoRA matrices".into());
    }
    let [targets, train] = [adapted, trained].map(|chosen| selectors(model, &parameters, &chosen));
    let lora = Lora { rank, alpha, dropout, targets, train };
    adapter(model, &lora, &[Head::Lm]).map(|_| lora).map_err(|cause| match cause {
        ExportError::NoAdapter(what) => format!("the adapter cannot be loaded with {what}; {merge}"),
        cause => cause.to_string(),
    })
}

/// For the modules of the `chosen` parameters: one selector where all layers have it chosen, and else one a layer.
fn selectors(model: &Model, all: &[Parameter], chosen: &[&Parameter]) -> Vec<Selector> {
    let module = |parameter: &Parameter| parameter.name.rsplit_once('.').map(|(module, _)| module.to_owned());
    let (modules, mut selectors): (BTreeSet<_>, Vec<Selector>) =
        (chosen.iter().map(|one| module(one)).collect(), Vec::new());
    for parameter in chosen {
        if selectors.iter().any(|selector| selector.matches(model, parameter)) {
            continue;
        }
        let mut path: Vec<_> = parameter.local_name().split('.').map(String::from).collect();
        path.truncate(path.len() - 1 - usize::from(parameter.experts_module().is_some()));
        let everywhere = Selector { path, ..Selector::default() };
        let is_exact =
            all.iter().all(|other| !everywhere.matches(model, other) || modules.contains(&module(other)));
        let layers = parameter.layer.filter(|_| !is_exact).map(|layer| Layers::Index(layer as i64));
        selectors.push(Selector { layers, ..everywhere });
    }
    selectors
}
