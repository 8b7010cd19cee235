//! The trainer.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use shardwright::runtime::{self, Pass, Update};
use shardwright_cli::api::{self, Keywords, Model, Session};

use crate::examples::{Array, Bytes, Given, Scored, bytes, inputs, numbers, scored};
use crate::generate::{self, Options, Sampled};
use crate::jobs::{Choices, chosen};
use crate::owner::{Job, Owner, rendezvous};
use crate::plan::Plan;

/// The fields of Python's `Pass` in order.
type Report = (f64, f64, u64, u64, BTreeMap<String, f64>);
/// Those of its `Update`.
type Updated = (u64, f64, f64, bool);
/// The tokens, the labels and any weights.
type Encoded<'py> = (Bytes<'py>, Bytes<'py>, Option<Bytes<'py>>);

#[derive(FromPyObject)]
enum Source<'py> {
    Compiled(Bound<'py, Plan>),
    Named(PathBuf),
}

#[pyclass(frozen, module = "shardwright._native")]
pub struct Trainer(Owner<Session>);

#[pyclass(module = "shardwright._native")]
pub struct WeightStream(runtime::WeightStream);

#[pymethods]
impl WeightStream {
    #[new]
    fn new(bucket_bytes: usize) -> Self {
        Self(runtime::WeightStream::new(bucket_bytes))
    }
}

fn report(pass: Pass) -> Report {
    pass.notices.iter().for_each(api::notice);
    (pass.loss, pass.accuracy, pass.tokens, pass.targets, pass.metrics)
}

fn updated(update: Update) -> Updated {
    (update.step, update.lr, update.grad_norm, update.skipped)
}

#[pymethods]
impl Trainer {
    #[new]
    fn new(py: Python, source: Source, keywords: Keywords, job: Option<Job>) -> PyResult<Self> {
        let model = match source {
            Source::Compiled(plan) => Model::Compiled(plan.get().0.clone()),
            Source::Named(path) => Model::Named(path),
        };
        Owner::open(py, "trainer", || Session::open(model, keywords, job.map(rendezvous).transpose()?))
            .map(Self)
    }

    fn close(&self, py: Python) {
        self.0.close(py);
    }

    fn plan(&self, py: Python) -> PyResult<Plan> {
        self.0.with(py, |session| Ok(Plan(session.plan().clone())))
    }

    fn offload(&self, py: Python) -> PyResult<()> {
        self.0.with(py, |session| Ok(session.trainer().offload()?))
    }

    fn reload(&self, py: Python) -> PyResult<()> {
        self.0.with(py, |session| Ok(session.trainer().reload()?))
    }

    fn steps(&self, py: Python) -> PyResult<u64> {
        self.0.with(py, |session| Ok(session.trainer().steps()))
    }

    fn set_lr(&self, py: Python, lr: f64) -> PyResult<()> {
        self.0.with(py, |session| Ok(session.trainer().set_lr(lr)?))
    }

    fn set_run_length(&self, py: Python, steps: u64) -> PyResult<()> {
        self.0.with(py, |session| {
            session.trainer().set_run_length(steps);
            Ok(())
        })
    }

    fn init_weights(&self, py: Python) -> PyResult<()> {
        self.0.with(py, Session::init_weights)
    }

    fn load_weights(&self, py: Python, model: PathBuf) -> PyResult<()> {
        self.0.with(py, |session| session.load_weights(&model))
    }

    fn load_adapter(&self, py: Python, adapter: PathBuf) -> PyResult<Vec<String>> {
        self.0.with(py, |session| session.load_adapter(&adapter))
    }

    fn save(&self, py: Python, folder: PathBuf, eval_loss: Option<f64>, force: bool) -> PyResult<()> {
        self.0.with(py, |session| session.save(&folder, eval_loss, force))
    }

    fn resume(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        self.0.with(py, |session| session.resume(&folder))
    }

    fn export(&self, py: Python, folder: PathBuf, choices: Choices) -> PyResult<()> {
        self.0.with(py, |session| session.export(&folder, chosen(choices)))
    }

    fn encode<'py>(&self, py: Python<'py>, all: Vec<Given>) -> PyResult<Vec<Encoded<'py>>> {
        let encoded = |(tokens, labels, weights): api::Encoded| {
            (bytes(py, &tokens), bytes(py, &labels), weights.map(|weights| bytes(py, &weights)))
        };
        Ok(self.0.with(py, |session| session.encode(inputs(all)?))?.into_iter().map(encoded).collect())
    }

    fn show(&self, py: Python, all: Vec<Given>) -> PyResult<String> {
        self.0.with(py, |session| session.show(inputs(all)?))
    }

    fn score<'py>(&self, py: Python<'py>, all: Vec<Given>) -> PyResult<Vec<Scored<'py>>> {
        let scores = self.0.with(py, |session| session.score(inputs(all)?))?;
        Ok(scores.into_iter().map(|one| scored(py, one)).collect())
    }

    fn generate<'py>(
        &self,
        py: Python<'py>,
        all: Vec<Given>,
        options: Options,
        each: Py<PyAny>,
    ) -> PyResult<Vec<Vec<Sampled<'py>>>> {
        let mut raised = Ok(());
        let goes_on = |drawn: &[runtime::Drawn]| {
            raised = generate::report(&each, drawn);
            raised.is_ok()
        };
        let groups = self.0.with(py, |session| session.generate(inputs(all)?, &options.into(), goes_on));
        let group = |(prompt, samples): (Vec<u32>, Vec<_>)| {
            samples.into_iter().map(|one| generate::sampled(py, &prompt, one)).collect()
        };
        Ok(raised.and(groups)?.into_iter().map(group).collect())
    }

    fn score_reference(&self, py: Python, all: Vec<Given>) -> PyResult<()> {
        self.0.with(py, |session| session.score_reference(inputs(all)?))
    }

    fn evaluate(&self, py: Python, all: Vec<Given>) -> PyResult<(f64, u64, BTreeMap<String, f64>)> {
        let evaluation = self.0.with(py, |session| session.evaluate(inputs(all)?))?;
        Ok((evaluation.loss, evaluation.targets, evaluation.metrics))
    }

    fn step(&self, py: Python, all: Vec<Given>) -> PyResult<(Report, Updated)> {
        self.0.with(py, |session| {
            session.step(inputs(all)?).map(|step| (report(step.pass), updated(step.update)))
        })
    }

    fn forward_backward(&self, py: Python, all: Vec<Given>) -> PyResult<Report> {
        self.0.with(py, |session| session.forward_backward(inputs(all)?).map(report))
    }

    fn forward_backward_scored<'py>(
        &self,
        py: Python<'py>,
        all: Vec<Given>,
    ) -> PyResult<(Report, Vec<Scored<'py>>)> {
        let (report, scores) = self.0.with(py, |session| {
            session.forward_backward_scored(inputs(all)?).map(|(pass, scores)| (report(pass), scores))
        })?;
        Ok((report, scores.into_iter().map(|one| scored(py, one)).collect()))
    }

    fn backward(
        &self,
        py: Python,
        all: Vec<Given>,
        scores: Vec<Array>,
        entropies: Option<Vec<Array>>,
    ) -> PyResult<Report> {
        let lists = |arrays: Vec<Array>| arrays.iter().map(numbers).collect::<Vec<Vec<f32>>>();
        let (scores, entropies) = (lists(scores), entropies.map(lists));
        self.0.with(py, |session| session.backward(inputs(all)?, &scores, entropies.as_deref()).map(report))
    }

    fn optimizer_step(&self, py: Python) -> PyResult<Updated> {
        self.0.with(py, |session| Ok(updated(session.trainer().optimizer_step()?)))
    }

    fn discard_gradients(&self, py: Python) -> PyResult<()> {
        self.0.with(py, |session| {
            session.trainer().discard_gradients();
            Ok(())
        })
    }

    fn gradient<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bytes<'py>> {
        Ok(bytes(py, &self.0.with(py, |session| Ok(session.trainer().gradient(name)?))?))
    }

    fn next_weights<'py>(
        &self,
        py: Python<'py>,
        stream: &mut WeightStream,
    ) -> PyResult<Vec<(String, Vec<usize>, Bytes<'py>)>> {
        let bucket = self.0.with(py, |session| Ok(session.loaded()?.next_weights(&mut stream.0)?))?;
        Ok(bucket.into_iter().map(|weight| (weight.name, weight.shape, bytes(py, &weight.values))).collect())
    }
}
