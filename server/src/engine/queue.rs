//! The way from handlers to the engine. Its handlers' end admits a bounded amount of work, and its engine's end gives
//! every rank the same jobs in the same order.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use shardwright_runtime::{Drawn, Error, Result};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::job::{Event, Job, Outcome, Weights};
use crate::base::limits::{LEAST_NUMBERS, QUEUE_NUMBERS, REQUEST_NUMBERS};
use crate::base::refusal::{Answer, Kind, Refusal, require};

/// An idle rank 0 tells the others so this often, or they would take it for hung.
const PULSE: Duration = Duration::from_millis(250);

type Submitted = (u64, Job, Option<UnboundedSender<Event>>);

pub struct Queue {
    sender: mpsc::Sender<Submitted>,
    room: Arc<Semaphore>,
    count: AtomicU64,
}

/// A request's share of the queue, until it is dropped.
pub type Admission = OwnedSemaphorePermit;

/// Dropping one cancels its job, if that samples.
pub struct Ticket {
    events: UnboundedReceiver<Event>,
    cancel: Option<(u64, mpsc::Sender<Submitted>)>,
}

pub struct Inbox {
    /// In rank 0.
    receiver: Option<mpsc::Receiver<Submitted>>,
    has_followers: bool,
    pub waiting: VecDeque<(u64, Job)>,
    replies: HashMap<u64, UnboundedSender<Event>>,
}

pub fn open(leads: bool, has_followers: bool) -> (Queue, Inbox) {
    let (sender, receiver) = mpsc::channel();
    let queue = Queue { sender, room: Semaphore::new(QUEUE_NUMBERS).into(), count: 0.into() };
    let receiver = leads.then_some(receiver);
    (queue, Inbox { receiver, has_followers, waiting: VecDeque::new(), replies: HashMap::new() })
}

pub fn check_size(numbers: usize) -> Answer<()> {
    require(numbers <= REQUEST_NUMBERS, || {
        format!(
            "the request and its answer come to {numbers} numbers, and the limit is {REQUEST_NUMBERS}; divide it"
        )
    })
}

impl Queue {
    pub fn admit(&self, numbers: usize) -> Answer<Admission> {
        check_size(numbers)?;
        let share = self.room.clone().try_acquire_many_owned(numbers.max(LEAST_NUMBERS) as u32);
        share.map_err(|_| Refusal::new(Kind::Busy, "the server's queue is full; try again soon"))
    }

    pub fn submit(&self, job: Job) -> Ticket {
        let (id, (reply, events)) = (self.count.fetch_add(1, Ordering::Relaxed), unbounded_channel());
        let cancel = matches!(job, Job::Sample { .. }).then(|| (id, self.sender.clone()));
        // If the engine has ended, so has the ticket.
        _ = self.sender.send((id, job, Some(reply)));
        Ticket { events, cancel }
    }
}

impl Ticket {
    async fn next(&mut self) -> Event {
        let event = self.events.recv().await;
        let event =
            event.unwrap_or_else(|| Event::Ended(Err(Refusal::new(Kind::Server, "the server has stopped"))));
        self.cancel.take_if(|_| matches!(event, Event::Ended(_)));
        event
    }

    /// None once all its samples have ended, after which it must not be asked again.
    pub async fn token(&mut self) -> Answer<Option<Drawn>> {
        match self.next().await {
            Event::Token(drawn) => Ok(Some(*drawn)),
            Event::Ended(outcome) => outcome.map(|_| None),
        }
    }

    /// In order.
    pub async fn samples(mut self) -> Answer<Vec<shardwright_runtime::Sample>> {
        let mut samples = std::collections::BTreeMap::new();
        while let Some(drawn) = self.token().await? {
            samples.extend(drawn.finished.map(|sample| (drawn.sample, sample)));
        }
        Ok(samples.into_values().collect())
    }

    pub async fn outcome(mut self) -> Answer<Outcome> {
        loop {
            if let Event::Ended(outcome) = self.next().await {
                return outcome;
            }
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some((id, sender)) = &self.cancel {
            _ = sender.send((*id, Job::Cancel(*id), None));
        }
    }
}

impl Inbox {
    /// Takes in the jobs that have come. Returns those that were cancelled and no longer wait.
    pub fn collect(
        &mut self,
        may_wait: bool,
        broadcast: impl FnOnce(Vec<u8>) -> Result<Vec<u8>>,
    ) -> Result<Vec<u64>> {
        let mut jobs = Vec::new();
        if let Some(receiver) = &self.receiver {
            let first = may_wait.then(|| receiver.recv_timeout(PULSE).ok()).flatten();
            for (id, job, reply) in first.into_iter().chain(receiver.try_iter()) {
                self.replies.extend(reply.map(|reply| (id, reply)));
                jobs.push((id, job));
            }
        }
        if self.has_followers {
            let fault = |cause| Error::Job(format!("the ranks cannot share a request: {cause}"));
            let bytes = broadcast(serde_json::to_vec(&jobs).map_err(fault)?)?;
            jobs = serde_json::from_slice(&bytes).map_err(fault)?;
        }
        let mut cancelled = Vec::new();
        for (id, job) in jobs {
            if let Job::Cancel(id) = job {
                self.waiting.retain(|(other, _)| *other != id);
                self.replies.remove(&id);
                cancelled.push(id);
            } else {
                self.waiting.push_back((id, job));
            }
        }
        Ok(cancelled)
    }

    /// Takes out the jobs that sample from these weights. With `if_alone`, it takes none while any other job waits.
    pub fn take_samples(&mut self, of: &Weights, if_alone: bool) -> VecDeque<(u64, Job)> {
        let joins = |(_, job): &(u64, Job)| matches!(job, Job::Sample { weights, .. } if weights == of);
        if if_alone && !self.waiting.iter().all(joins) {
            return VecDeque::new();
        }
        let (taken, left) = self.waiting.drain(..).partition(joins);
        self.waiting = left;
        taken
    }

    pub fn send(&self, id: u64, drawn: Drawn) {
        self.replies.get(&id).inspect(|reply| _ = reply.send(Event::Token(drawn.into())));
    }

    pub fn end(&mut self, id: u64, outcome: Answer<Outcome>) {
        self.replies.remove(&id).inspect(|reply| _ = reply.send(Event::Ended(outcome)));
    }
}
