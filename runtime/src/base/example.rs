//! One document's tokens, and which of them the loss sees.

use std::collections::BTreeMap;

use shardwright_plan::task::{Rule, Seed, Task};

/// The columns that the library's losses read. Records may have them under any loss, so that roles can share records.
pub const LIBRARY_COLUMNS: [&str; 6] =
    ["advantages", "old_logprobs", "ref_logprobs", "importance_weights", "returns", "old_values"];

/// The likeliest tokens at one place: each id, with its log-probability.
pub type TopTokens = Vec<(u32, f32)>;

/// The label that keeps a token out of the loss.
pub const IGNORE: i32 = -100;

/// One document. `n` tokens give `n - 1` targets, and take `n - 1` places in a row.
#[derive(Clone, Debug, PartialEq)]
pub struct Example {
    tokens: Vec<u32>,
    labels: Option<Vec<i32>>,
    weights: Option<Vec<f32>>,
    columns: BTreeMap<String, Vec<f32>>,
    mtp_labels: Option<Vec<i32>>,
    /// Each list by rising id.
    teacher: Option<Vec<TopTokens>>,
    /// The count of layers, and the experts.
    routing: Option<(usize, Vec<i32>)>,
}

impl Example {
    /// An example in which every token after the first is a target.
    pub fn new(tokens: impl Into<Vec<u32>>) -> Self {
        Self {
            tokens: tokens.into(),
            labels: None,
            weights: None,
            columns: BTreeMap::new(),
            mtp_labels: None,
            teacher: None,
            routing: None,
        }
    }

    /// One label a token, unshifted: `labels[i]` is predicted from `tokens[..i]`. [`IGNORE`] masks it.
    pub fn with_labels(mut self, labels: impl Into<Vec<i32>>) -> Self {
        self.labels = Some(labels.into());
        self
    }

    /// One factor on the loss for each token after the first. A weight of 0 still counts in the divisor.
    pub fn with_weights(mut self, weights: impl Into<Vec<f32>>) -> Self {
        self.weights = Some(weights.into());
        self
    }

    /// An input of the loss, with one number for each token after the first, such as `advantages` or
    /// `old_logprobs`. A loss passes over those of the library's losses that it does not read, and refuses any other.
    /// A log-probability of minus infinity is kept as -1e30.
    pub fn with_column(mut self, name: &str, values: impl Into<Vec<f32>>) -> Self {
        let mut values = values.into();
        if name.ends_with("_logprobs") {
            values.iter_mut().filter(|value| **value == f32::NEG_INFINITY).for_each(|value| *value = -1e30);
        }
        self.columns.insert(name.into(), values);
        self
    }

    /// As [`Self::with_labels`], for an MTP head with `own_mask`.
    pub fn with_mtp_labels(mut self, labels: impl Into<Vec<i32>>) -> Self {
        self.mtp_labels = Some(labels.into());
        self
    }

    /// For distillation: the teacher's likeliest tokens in the place of each token after the first, in any order.
    /// Where the list is empty, only cross-entropy trains.
    pub fn with_teacher(mut self, mut teacher: Vec<TopTokens>) -> Self {
        teacher.iter_mut().for_each(|top| top.sort_unstable_by_key(|&(id, _)| id));
        self.teacher = Some(teacher);
        self
    }

    /// For a role with `replay_routing`: the experts that the rollout chose, as a row-major `[tokens - 1, layers, top_k]`
    /// over each token but the last and the `layers` that have experts. A list of -1 leaves that choice to the router.
    pub fn with_routing(mut self, layers: usize, experts: impl Into<Vec<i32>>) -> Self {
        self.routing = Some((layers, experts.into()));
        self
    }

    pub fn column(&self, name: &str) -> Option<&[f32]> {
        self.columns.get(name).map(Vec::as_slice)
    }

    pub fn teacher(&self) -> Option<&[TopTokens]> {
        self.teacher.as_deref()
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn labels(&self) -> Option<&[i32]> {
        self.labels.as_deref()
    }

    pub fn weights(&self) -> Option<&[f32]> {
        self.weights.as_deref()
    }

    /// The places that it takes in a row.
    pub(crate) fn places(&self) -> usize {
        self.tokens.len().saturating_sub(1)
    }

    /// The experts of the tokens in a range of places. Empty if it has none.
    pub(crate) fn routing(&self, places: std::ops::Range<usize>) -> &[i32] {
        let experts = self.routing.as_ref().map_or(&[][..], |(_, experts)| experts);
        let width = experts.len() / self.places().max(1);
        &experts[places.start * width..places.end * width]
    }

    /// The label of token `at`, for the trunk or for an MTP head that has its own. None if it is masked.
    pub(crate) fn label(&self, at: usize, own_mask: bool) -> Option<u32> {
        let labels = if own_mask { &self.mtp_labels } else { &self.labels };
        labels.as_ref().map_or(Some(self.tokens[at]), |labels| labels[at].try_into().ok())
    }

    pub(crate) fn digest(&self, hasher: &mut crc32fast::Hasher) {
        hasher.update(&(self.tokens.len() as u64).to_le_bytes());
        hasher.update(bytemuck::cast_slice(&self.tokens));
        [&self.labels, &self.mtp_labels]
            .into_iter()
            .flatten()
            .for_each(|labels| hasher.update(bytemuck::cast_slice(labels)));
        self.weights
            .iter()
            .chain(self.columns.values())
            .for_each(|values| hasher.update(bytemuck::cast_slice(values)));
        self.routing.iter().for_each(|(_, experts)| hasher.update(bytemuck::cast_slice(experts)));
        for top in self.teacher.iter().flatten() {
            let words: Vec<_> = top.iter().flat_map(|&(id, logprob)| [id, logprob.to_bits()]).collect();
            hasher.update(bytemuck::cast_slice(&words));
        }
    }

    /// The tokens in `range`, as an example of their own.
    pub(crate) fn slice(&self, range: std::ops::Range<usize>) -> Self {
        let targets = || range.start..range.end - 1;
        Self {
            tokens: self.tokens[range.clone()].to_vec(),
            labels: self.labels.as_ref().map(|labels| labels[range.clone()].to_vec()),
            weights: self.weights.as_ref().map(|weights| weights[targets()].to_vec()),
            columns: self
                .columns
                .iter()
                .map(|(name, values)| (name.clone(), values[targets()].to_vec()))
                .collect(),
            mtp_labels: self.mtp_labels.as_ref().map(|labels| labels[range.clone()].to_vec()),
            teacher: self.teacher.as_ref().map(|teacher| teacher[targets()].to_vec()),
            routing: self.routing.as_ref().map(|&(layers, _)| (layers, self.routing(targets()).to_vec())),
        }
    }

    /// With a factor on the loss of each token after the first, by its index. A factor of 0 masks it.
    pub(crate) fn weighted(mut self, factor: impl Fn(usize) -> f32) -> Self {
        let mut labels =
            self.labels.take().unwrap_or_else(|| self.tokens.iter().map(|&id| id as i32).collect());
        let mut weights = self.weights.take().unwrap_or_else(|| vec![1.0; self.places()]);
        for (at, (label, weight)) in (1..).zip(labels.iter_mut().skip(1).zip(&mut weights)) {
            match factor(at) {
                0.0 => *label = IGNORE,
                factor => *weight *= factor,
            }
        }
        labels.iter_mut().take(1).for_each(|first| *first = IGNORE);
        Self { labels: Some(labels), weights: weights.iter().any(|&w| w != 1.0).then_some(weights), ..self }
    }

    /// Refuses labels and columns that do not line up with the tokens.
    pub(crate) fn check_lengths(&self) -> Result<(), String> {
        let count = self.tokens.len();
        for (what, labels) in [("label", &self.labels), ("MTP label", &self.mtp_labels)] {
            if let Some(given) = labels.as_ref().map(Vec::len).filter(|&given| given != count) {
                return Err(format!("{given} {what}s for {count} tokens; give one a token, unshifted"));
            }
        }
        for (name, values) in &self.columns {
            self.check_per_target("value", values).map_err(|cause| format!("`{name}`: {cause}"))?;
        }
        if let Some(given) = self.teacher.as_ref().map(Vec::len).filter(|&given| given != self.places()) {
            return Err(format!(
                "the teacher has {given} lists for {count} tokens; give one for each token after the first"
            ));
        }
        self.weights.as_deref().map_or(Ok(()), |weights| self.check_per_target("weight", weights))
    }

    /// Refuses whatever would index out of bounds in a kernel, or spoil the gradients.
    pub(crate) fn check(&self, vocab: usize) -> Result<(), String> {
        self.check_lengths()?;
        if let Some(at) = self.tokens.iter().position(|&id| id as usize >= vocab) {
            let id = self.tokens[at];
            return Err(format!("token {at} has id {id}, but the model's ids are 0 to {}", vocab - 1));
        }
        for (what, labels) in [("label", &self.labels), ("MTP label", &self.mtp_labels)] {
            let Some(labels) = labels else { continue };
            let known = |id: i32| id == IGNORE || usize::try_from(id).is_ok_and(|id| id < vocab);
            if let Some(at) = labels.iter().position(|&id| !known(id)) {
                let (id, last) = (labels[at], vocab - 1);
                return Err(format!(
                    "{what} {at} is {id}, but the model's ids are 0 to {last}, and -100 masks"
                ));
            }
        }
        self.teacher.as_deref().map_or(Ok(()), |teacher| Self::check_teacher(teacher, vocab))
    }

    fn check_teacher(teacher: &[TopTokens], vocab: usize) -> Result<(), String> {
        let fault = |top: &TopTokens| {
            if let Some((id, _)) = top.last().filter(|&&(id, _)| id as usize >= vocab) {
                return Some(format!(
                    "has id {id}, but the model's ids are 0 to {}; project the teacher onto this vocabulary",
                    vocab - 1
                ));
            }
            let twice = top
                .windows(2)
                .find(|pair| pair[0].0 == pair[1].0)
                .map(|pair| format!("has id {} twice", pair[0].0));
            let wrong = top.iter().find(|(_, logprob)| logprob.is_nan() || *logprob == f32::INFINITY);
            twice.or(wrong.map(|(id, logprob)| format!("gives id {id} the log-probability {logprob}")))
        };
        let first = teacher
            .iter()
            .enumerate()
            .find_map(|(at, top)| Some(format!("the teacher's list {at} {}", fault(top)?)));
        first.map_or(Ok(()), Err)
    }

    /// Refuses a column that may be misspelt: neither the role's loss nor any of the library's reads it.
    pub(crate) fn check_names(&self, task: &Task) -> Result<(), String> {
        let known = || inputs(task).filter(|name| !LIBRARY_COLUMNS.contains(name)).chain(LIBRARY_COLUMNS);
        match self.columns.keys().find(|own| known().all(|name| name != *own)) {
            Some(own) => {
                Err(format!("there is no column `{own}`; there are {}", Vec::from_iter(known()).join(", ")))
            }
            None => Ok(()),
        }
    }

    /// Refuses an example that lacks what the role's own loss reads.
    pub(crate) fn check_inputs(&self, task: &Task) -> Result<(), String> {
        if let Some(name) = inputs(task).find(|name| self.column(name).is_none()) {
            return Err(format!(
                "the loss needs the column `{name}`, with a number for each token after the first"
            ));
        }
        self.check_weights(task)?;
        let Rule::Distill { top_k, .. } = task.rule else { return Ok(()) };
        let advice =
            "the loss needs the teacher's `top_ids` and `top_logprobs`, which `score --top-k` writes";
        match self.teacher().ok_or(advice)?.iter().map(Vec::len).max().filter(|&most| most as u64 > top_k) {
            Some(most) => Err(format!(
                "the teacher gives {most} tokens at one place, and the loss has top_k = {top_k}; raise it"
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn check_weights(&self, task: &Task) -> Result<(), String> {
        match matches!(task.seed, Seed::Dpo { .. }) && self.weights.is_some() {
            true => Err("`dpo` has no use for token weights; mask tokens through the labels".into()),
            false => Ok(()),
        }
    }

    pub(crate) fn check_mtp_labels(&self, task: &Task) -> Result<(), String> {
        match task.mtp.filter(|mtp| mtp.own_mask && self.mtp_labels.is_none()) {
            Some(_) => Err("the MTP head has `own_mask`, and so needs `mtp_labels`".into()),
            None => Ok(()),
        }
    }

    /// A router would add a token up twice for an expert that it has twice.
    pub(crate) fn check_routing(&self, task: &Task) -> Result<(), String> {
        let (places, layers, top_k) = (self.places(), task.replay.len(), task.replay_top_k() as usize);
        let shape = || {
            format!(
                "[{places}, {layers}, {top_k}]: each token but the last, each layer of experts, and `top_k`"
            )
        };
        let experts = match &self.routing {
            None if layers == 0 => return Ok(()),
            None => {
                return Err(format!(
                    "the role has `replay_routing`, and so needs `routing` of shape {}",
                    shape()
                ));
            }
            Some(_) if layers == 0 => {
                return Err("`routing` is for a role with `replay_routing = true`".into());
            }
            Some((given, experts))
                if experts.len() == places * layers * top_k && (*given == layers || places == 0) =>
            {
                experts
            }
            Some((given, experts)) => {
                return Err(format!(
                    "`routing` has {} entries for {given} layers, and needs shape {}",
                    experts.len(),
                    shape()
                ));
            }
        };
        for (at, (list, layer)) in experts.chunks(top_k).zip(task.replay.iter().cycle()).enumerate() {
            let (chosen, rest) = list.split_at(layer.top_k as usize);
            let fits = |(before, expert): (usize, &i32)| {
                (0..layer.experts as i32).contains(expert) && !chosen[..before].contains(expert)
            };
            let unused = if chosen.iter().enumerate().all(fits) { rest } else { list };
            if unused.iter().any(|&expert| expert != -1) {
                let (token, index, last) = (at / layers, at % layers, layer.experts - 1);
                return Err(format!(
                    "`routing[{token}][{index}]` is {list:?}; give {} different experts from 0 to {last}, or only -1",
                    layer.top_k
                ));
            }
        }
        Ok(())
    }

    /// Checks a column that has one value for each token after the first.
    pub(crate) fn check_per_target(&self, what: &str, values: &[f32]) -> Result<(), String> {
        if values.len() != self.places() {
            let (given, count) = (values.len(), self.tokens.len());
            return Err(format!(
                "{given} {what}s for {count} tokens; give one for each token after the first"
            ));
        }
        match values.iter().position(|value| !value.is_finite()) {
            Some(at) => Err(format!("{what} {at} is {}; it must be finite", values[at])),
            None => Ok(()),
        }
    }
}

/// The columns that a role's loss reads, in the order of `Column::Inputs`.
pub(crate) fn inputs(task: &Task) -> impl Iterator<Item = &str> {
    let own = task.loss.iter().flat_map(|loss| &loss.columns).map(String::as_str);
    own.chain(matches!(task.seed, Seed::Dpo { .. }).then_some("ref_logprobs"))
}
