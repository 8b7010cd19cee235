//! The ranks that a trainer drives: the only one, all of them on a thread each, or one of a job of processes. Results
//! are combined in order of rank, so the three give the same answers by the same code.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use shardwright_plan::Body;

use crate::device::backend::Backend;
use crate::device::cuda::CudaBackend;
use crate::execute::executor::Executor;
use crate::job::link::{Bytes, Link};
use crate::{Device, Error, Rendezvous, Result};

pub(crate) struct Ranks {
    /// Those in this process, in order.
    pub(crate) local: Vec<Executor>,
    /// To the other processes, if there are any.
    pub(crate) job: Option<Link>,
    /// Some rank's arena may have no memory.
    pub(crate) offloaded: bool,
}

/// Releases the ranks that wait for this one, however its thread ends.
struct Farewell(Link);

impl Drop for Farewell {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.fail("it panicked");
        }
        self.0.leave();
    }
}

impl Ranks {
    pub(crate) fn of(local: Vec<Executor>) -> Self {
        Ranks { local, job: None, offloaded: false }
    }

    /// One rank of a job, on the GPU of number `gpu` if the device has such. It returns once all have joined with the same
    /// `subject`, which is names and what each must be on all.
    pub(crate) fn join(
        body: &Arc<Body>,
        (device, gpu): (Device, u32),
        rendezvous: Option<Rendezvous>,
        subject: Vec<(String, String)>,
    ) -> Result<Self> {
        let timeout = rendezvous.as_ref().map(|rendezvous| rendezvous.timeout);
        if let Some(timeout) = timeout
            .filter(|timeout| !(Duration::from_secs(1)..=Duration::from_secs(366 * 86_400)).contains(timeout))
        {
            return Err(Error::Request(format!(
                "the timeout is {timeout:?}; it must be from a second to a year"
            )));
        }
        let setting = [
            ("Shardwright", env!("CARGO_PKG_VERSION").to_owned()),
            ("device", format!("{device:?}").to_lowercase()),
        ];
        let setting = setting.map(|(name, value)| (name.into(), value)).into_iter().chain(subject).collect();
        let rendezvous = rendezvous.filter(|at| at.world_size > 1);
        if device == Device::Cuda && rendezvous.is_some() {
            crate::device::cuda::libraries::order_launches();
        }
        let link = rendezvous.map(|at| Link::join(at, setting)).transpose()?;
        let mut ranks = Ranks { job: link.clone(), ..Self::of(Vec::new()) };
        let backend: Box<dyn Backend> = match device {
            Device::Cpu => ranks.agree(
                "open the device",
                || 0,
                device.open(body.clone(), link.clone()).map_err(Error::from),
            )?,
            Device::Cuda => {
                let opened = CudaBackend::of_job(body.clone(), link.as_ref().map_or(0, Link::rank), gpu);
                let mut backend = ranks.agree("open the device", || 0, opened.map_err(Error::from))?;
                if let Some(link) = &link {
                    backend.connect(link.clone()).inspect_err(|cause| link.fail(cause))?;
                }
                Box::new(backend)
            }
        };
        ranks.local.push(ranks.agree("load the plan", || 0, Executor::new(body.clone(), link, backend))?);
        Ok(ranks)
    }

    pub(crate) fn require_memory(&self) -> Result<()> {
        if self.offloaded {
            Err(Error::Request("the trainer is offloaded; call `reload` first".into()))
        } else {
            Ok(())
        }
    }

    /// Whether this process has rank 0, and so does what is done once for the job.
    pub(crate) fn leads(&self) -> bool {
        self.local[0].rank == 0
    }

    /// Work in which ranks wait for each other. A failure in it ends the job. Returns the results of the local ranks.
    /// Processes must meet after it, since one that left early could cut off what the others still exchange.
    pub(crate) fn run<T: Send>(
        &mut self,
        work: impl Fn(&mut Executor) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.require_memory()?;
        let work = |executor: &mut Executor| {
            work(executor).map_err(|error| match &executor.link {
                Some(link) => {
                    link.fail(&error);
                    link.check().map_or_else(Error::from, |()| error)
                }
                None => error,
            })
        };
        if let [only] = &mut self.local[..] {
            return Ok(vec![work(only)?]);
        }
        let links: Vec<_> = self.local.iter().filter_map(|executor| executor.link.clone()).collect();
        links.iter().for_each(Link::expect_all);
        thread::scope(|scope| {
            let start = |(executor, link): (_, &Link)| {
                let (work, farewell) = (&work, Farewell(link.clone()));
                let thread = thread::Builder::new().name(format!("rank {}", link.rank()));
                let started = thread.spawn_scoped(scope, move || {
                    let _farewell = farewell;
                    work(executor)
                });
                started.inspect_err(|cause| link.fail(format_args!("its thread cannot start: {cause}")))
            };
            let threads: Vec<_> = self.local.iter_mut().zip(&links).map(start).collect();
            let no_thread = |cause| Error::Job(format!("cannot start a thread for each rank: {cause}"));
            let results: Vec<_> =
                threads.into_iter().map(|thread| join(thread.map_err(no_thread)?)).collect();
            results.into_iter().collect()
        })
    }

    /// Work that each rank does by itself. If any fails, all get an error that names it, and the job goes on.
    pub(crate) fn each<T: Send>(
        &mut self,
        what: &str,
        work: impl Fn(&mut Executor) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let several = self.local.len() > 1;
        let named = |executor: &mut Executor| {
            let rank = executor.rank;
            Ok(work(executor)
                .map_err(|cause| if several { Error::Job(format!("rank {rank}: {cause}")) } else { cause }))
        };
        let outcome = self.run(named)?.into_iter().collect();
        self.agree(what, || 0, outcome)
    }

    /// Meets the other processes. All go on only if each has an `outcome`, and the same `digest` of its arguments.
    pub(crate) fn agree<T>(&self, what: &str, digest: impl FnOnce() -> u32, outcome: Result<T>) -> Result<T> {
        let Some(link) = &self.job else { return outcome };
        let part = match &outcome {
            Ok(_) => [&[0][..], &digest().to_le_bytes()].concat(),
            Err(error) => format!("\x01{error}").into_bytes(),
        };
        let verdict = link.combine(what, part, |parts| {
            let failed = parts.iter().enumerate().find_map(|(rank, part)| {
                Some(format!("rank {rank}: {}", String::from_utf8_lossy(part.strip_prefix(&[1])?)))
            });
            let differs = || {
                let rank = parts.iter().position(|part| *part != parts[0])?;
                Some(format!(
                    "rank {rank} and rank 0 differ in what they were given for `{what}`; every rank takes the same \
                     settings and files, and the whole step's examples"
                ))
            };
            failed.or_else(differs).unwrap_or_default().into_bytes()
        });
        let (value, verdict) = (outcome?, verdict?);
        if verdict.is_empty() { Ok(value) } else { Err(Error::Job(String::from_utf8_lossy(&verdict).into())) }
    }

    /// Takes a part from each local rank. Every process gets what `whole` makes of all ranks' parts, in the leader.
    pub(crate) fn combine(
        &self,
        what: &str,
        mut parts: Vec<Vec<u8>>,
        whole: impl FnOnce(&[Bytes]) -> Vec<u8>,
    ) -> Result<Bytes> {
        match &self.job {
            Some(link) => Ok(link.combine(what, parts.remove(0), whole)?),
            None => Ok(whole(&parts.into_iter().map(Bytes::new).collect::<Vec<_>>()).into()),
        }
    }
}

/// A caller on a thread of the pool keeps working for it, since the ranks' kernels need that pool.
fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    while !thread.is_finished() {
        match rayon::yield_now() {
            None => break,
            Some(rayon::Yield::Idle) => thread::sleep(Duration::from_micros(50)),
            Some(rayon::Yield::Executed) => {}
        }
    }
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
