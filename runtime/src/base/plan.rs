//! A loaded plan, as the library's users see it: opaque, so that the format stays free to change.

use std::sync::Arc;

use serde_json::{Map, Value};
use shardwright_plan::{Body, Envelope, Parameter, Sampler};

use crate::{Error, Result};

/// A compiled training step. Clones share one copy.
#[derive(Clone)]
pub struct Plan {
    envelope: Arc<Envelope>,
    body: Arc<Body>,
    language: Option<Language>,
}

type Config = Map<String, Value>;

/// The questions that only the compiler can answer, which the runtime does not know. The driver gives these.
#[derive(Clone, Copy)]
pub struct Language {
    /// How the maths of the first spec's model differ from the second's.
    pub differences_from_spec: fn(&str, &str) -> Vec<String>,
    /// The same, from a `config.json`.
    pub differences_from_config: fn(&str, &Config) -> Vec<String>,
    /// The keys of the second config that the first, which is the spec's, lacks, and that still hold for its model.
    pub carried_keys: fn(&str, &Config, &Config) -> Config,
    pub sampler: fn(&Envelope, &Body) -> Result<Sampler, String>,
}

impl Language {
    pub fn attach_to(self, plan: Plan) -> Plan {
        Plan { language: Some(self), ..plan }
    }
}

/// One entry of a plan's table of parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParameterInfo {
    /// The logical name, which no layout changes.
    pub name: String,
    /// Row-major, and without padding.
    pub shape: Vec<usize>,
    pub trainable: bool,
}

impl Plan {
    pub(crate) fn differences_from_spec(&self, spec: &str) -> Vec<String> {
        self.language
            .map_or(Vec::new(), |language| (language.differences_from_spec)(&self.envelope.spec, spec))
    }

    pub(crate) fn differences_from_config(&self, config: &Config) -> Vec<String> {
        self.language
            .map_or(Vec::new(), |language| (language.differences_from_config)(&self.envelope.spec, config))
    }

    pub(crate) fn carried_keys(&self, own: &Config, source: &Config) -> Config {
        self.language
            .map_or(Config::new(), |language| (language.carried_keys)(&self.envelope.spec, own, source))
    }

    pub(crate) fn sampler(&self) -> Result<Sampler> {
        let language =
            self.language.ok_or_else(|| Error::Plan("this plan has no compiler at hand".into()))?;
        (language.sampler)(&self.envelope, &self.body).map_err(Error::Request)
    }

    /// How many ranks run it together.
    pub fn ranks(&self) -> u32 {
        self.body.mesh.world().size
    }

    /// The places in a row. An example may have up to `seq + 1` tokens.
    pub fn seq(&self) -> usize {
        self.body.batch.seq as usize
    }

    /// The rows that a [`Dataset`](crate::Dataset) fills for each step.
    pub fn global_batch(&self) -> usize {
        self.body.batch.global_batch as usize
    }

    /// Token ids are below this.
    pub fn vocab(&self) -> usize {
        self.body.batch.vocab as usize
    }

    /// Whether the role has a value head, whose scores are values.
    pub fn is_critic(&self) -> bool {
        self.body.task.rule.is_value()
    }

    /// The inputs that the role's loss declares, which examples give by [`Example::with_column`](crate::Example::with_column).
    pub fn loss_columns(&self) -> &[String] {
        self.body.task.loss.as_ref().map_or(&[], |loss| &loss.columns)
    }

    pub fn parameters(&self) -> impl Iterator<Item = ParameterInfo> + '_ {
        self.body.state.parameters.iter().map(|parameter| ParameterInfo {
            name: parameter.name.clone(),
            shape: shape(parameter),
            trainable: parameter.training.is_some(),
        })
    }

    pub(crate) fn parameter(&self, name: &str) -> Result<&Parameter> {
        let parameters = &self.body.state.parameters;
        parameters.iter().find(|parameter| parameter.name == name).ok_or_else(|| {
            Error::Request(format!("the plan has no parameter `{name}`; `Plan::parameters` lists them"))
        })
    }
}

/// A plan in terms of its format. `shardwright` does not export this, so the format stays free to change.
pub trait PlanInternals: AsRef<Plan> + Sized {
    /// For plans that tests build by hand.
    fn unverified(plan: shardwright_plan::Plan) -> Self;

    fn from_compiled(plan: shardwright_plan::Plan) -> Result<Self> {
        shardwright_plan::verify(&plan.body)
            .map_err(|cause| Error::Plan(format!("the plan is not valid: {cause}; compile it again")))?;
        Ok(Self::unverified(plan))
    }

    fn envelope(&self) -> &Envelope {
        &self.as_ref().envelope
    }

    fn body(&self) -> &Arc<Body> {
        &self.as_ref().body
    }
}

impl PlanInternals for Plan {
    fn unverified(plan: shardwright_plan::Plan) -> Self {
        Self { envelope: Arc::new(plan.envelope), body: Arc::new(plan.body), language: None }
    }
}

/// The driver wraps a plan, and either kind can be given.
impl AsRef<Plan> for Plan {
    fn as_ref(&self) -> &Plan {
        self
    }
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Plan").field("layout", &self.envelope.layout).finish_non_exhaustive()
    }
}

pub(crate) fn shape(parameter: &Parameter) -> Vec<usize> {
    parameter.shape().iter().map(|&size| size as usize).collect()
}
