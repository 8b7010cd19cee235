//! The sessions, models and samplers that clients have open. None outlives the server.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::watch;

use super::store::Run;
use crate::base::limits::{SAMPLERS, SESSIONS, SILENCE};
use crate::base::random;
use crate::base::refusal::{Answer, Kind, Refusal};
use crate::engine::job::{Job, Weights};
use crate::engine::queue::Queue;

pub struct Model {
    pub id: String,
    pub session: String,
    /// Once its creation has succeeded.
    pub run: std::sync::OnceLock<Run>,
    /// The number of the request that runs next. Its creation has 0.
    pub turn: watch::Sender<u64>,
}

#[derive(Clone)]
pub struct Sampler {
    pub weights: Weights,
    /// Where they are saved, if they are.
    pub path: Option<String>,
}

pub struct Clients {
    /// With when each was last heard of.
    sessions: HashMap<String, Instant>,
    models: HashMap<String, Arc<Model>>,
    most_models: usize,
    samplers: HashMap<String, Sampler>,
    /// The oldest first.
    sampler_ids: VecDeque<String>,
}

fn unknown(what: &str, id: &str) -> Refusal {
    Refusal::new(
        Kind::Unknown,
        format!("there is no {what} {id}; it has ended, or the server has started again since"),
    )
}

impl Clients {
    pub fn new(most_models: usize) -> Self {
        let (sessions, models, samplers) = Default::default();
        Clients { sessions, models, most_models, samplers, sampler_ids: VecDeque::new() }
    }

    pub fn open_session(&mut self, queue: &Queue) -> Answer<String> {
        if self.sessions.len() >= SESSIONS && !self.end_silent(|_, _| true, queue) {
            return Err(Refusal::new(Kind::Busy, format!("the server has {SESSIONS} sessions open")));
        }
        let id = format!("{:016x}", random() as u64);
        self.sessions.insert(id.clone(), Instant::now());
        Ok(id)
    }

    pub fn hear(&mut self, session: &str) -> Answer<()> {
        *self.sessions.get_mut(session).ok_or_else(|| unknown("session", session))? = Instant::now();
        Ok(())
    }

    /// Its samplers stay, since other processes may hold them.
    pub fn end_session(&mut self, session: &str, queue: &Queue) {
        self.sessions.remove(session);
        for (model, _) in self.models.extract_if(|_, model| model.session == session) {
            queue.submit(Job::Release { model });
        }
    }

    /// Ends the session that has been silent for longest, of those that are `wanted`. Returns whether there was one.
    fn end_silent(&mut self, wanted: impl Fn(&Self, &str) -> bool, queue: &Queue) -> bool {
        let silent =
            self.sessions.iter().filter(|(id, heard)| heard.elapsed() >= SILENCE && wanted(self, id));
        let oldest = silent.min_by_key(|(_, heard)| **heard).map(|(id, _)| id.clone());
        oldest.inspect(|id| self.end_session(id, queue)).is_some()
    }

    /// Asked again, it gives the same.
    pub fn open_model(&mut self, session: &str, number: u64, queue: &Queue) -> Answer<Arc<Model>> {
        self.hear(session)?;
        let id = format!("{session}:train:{number}");
        let has_model = |own: &Self, id: &str| own.models.values().any(|model| model.session == id);
        if !self.models.contains_key(&id)
            && self.models.len() >= self.most_models
            && !self.end_silent(has_model, queue)
        {
            let most = self.most_models;
            return Err(Refusal::invalid(format!(
                "the server has room for {most} models; end a session that has one"
            )));
        }
        let new = || Model {
            id: id.clone(),
            session: session.into(),
            run: Default::default(),
            turn: watch::Sender::new(0),
        };
        Ok(self.models.entry(id.clone()).or_insert_with(|| new().into()).clone())
    }

    /// Of one whose creation failed.
    pub fn forget_model(&mut self, id: &str) {
        self.models.remove(id);
    }

    pub fn model(&mut self, id: &str) -> Answer<Arc<Model>> {
        let model = self.models.get(id).cloned().ok_or_else(|| unknown("model", id))?;
        self.hear(&model.session).map(|()| model)
    }

    pub fn model_ids(&self) -> Vec<String> {
        self.models.keys().cloned().collect()
    }

    /// Asked again, it leaves the first as it is.
    pub fn open_sampler(&mut self, session: &str, number: u64, sampler: Sampler) -> Answer<String> {
        self.hear(session)?;
        let id = format!("{session}:sample:{number}");
        if !self.samplers.contains_key(&id) {
            self.samplers.insert(id.clone(), sampler);
            self.sampler_ids.push_back(id.clone());
        }
        for oldest in self.sampler_ids.drain(..self.samplers.len().saturating_sub(SAMPLERS)) {
            self.samplers.remove(&oldest);
        }
        Ok(id)
    }

    pub fn sampler(&self, id: &str) -> Answer<Sampler> {
        self.samplers.get(id).cloned().ok_or_else(|| unknown("sampler", id))
    }
}
