//! Records that are in memory already, read exactly as those of a file are.

use serde_json::Value;

use super::document::Encoder;
use super::{DataOptions, Document, Limits};
use crate::{Error, Plan, Result};

/// Makes examples for a plan from JSON records, in any of the formats that a data file may hold.
#[derive(Clone, Debug)]
pub struct RecordReader {
    limits: Limits,
    options: DataOptions,
    clock: i64,
}

impl RecordReader {
    /// Of `options`, it reads those that concern one record: the tokenizer, the columns' names, the choice for
    /// over-long examples, [`DataOptions::append_eos`] and [`DataOptions::only_scored`].
    pub fn new(plan: &impl AsRef<Plan>, options: DataOptions) -> Self {
        let (plan, clock) = (plan.as_ref(), chrono::Local::now().naive_local().and_utc().timestamp());
        Self { limits: Limits::of(plan), options: options.for_plan(plan).settled(), clock }
    }

    /// The examples are the document's `pieces`. If there is none, its `counts` say why. It has no path or line.
    pub fn read(&self, record: Value) -> Result<Document> {
        let encoder = Encoder { limits: self.limits, options: &self.options, clock: self.clock };
        encoder.record(record).map_err(Error::Request)
    }
}
