//! Who a process is in a job, and where it meets the others: given by the caller, or read from a launcher's variables.

use std::fmt;
use std::time::{Duration, Instant};

use crate::job::link::{Hook, Setting, Store};
use crate::{Error, Result};

/// A process's place in a job, for [`Trainer::join`](crate::Trainer::join).
pub struct Rendezvous {
    pub(crate) rank: u32,
    pub(crate) world_size: u32,
    pub(crate) local_rank: u32,
    /// Rank 0's.
    pub(crate) host: String,
    pub(crate) port: Port,
    /// The variables that tell apart a user's launches on one port. They are no secret.
    pub(crate) launch: Setting,
    pub(crate) born: Instant,
    pub(crate) timeout: Duration,
    pub(crate) on_failure: Option<Hook>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Port {
    Fixed(u16),
    InStore(Store),
}

/// A launcher's variables.
struct Launcher {
    rank: &'static str,
    world_size: &'static str,
    local_rank: &'static str,
    /// The ranks on this machine.
    local_size: &'static str,
}

/// torchrun and mpirun come before Slurm, since they are often started by it. A batch script has `SLURM_PROCID` too, but
/// only `srun` sets the size of a step.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        world_size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: "LOCAL_WORLD_SIZE",
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        world_size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
    },
    Launcher {
        rank: "PMI_RANK",
        world_size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: "MPI_LOCALNRANKS",
    },
    Launcher {
        rank: "SLURM_PROCID",
        world_size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
    },
];

const LOOPBACK: &str = "127.0.0.1";
/// The user's own name for a launch.
const JOB: &str = "SHARDWRIGHT_JOB";

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn values(names: &[&str], get: Variables) -> Setting {
    names.iter().filter_map(|&name| Some((name.into(), get(name)?))).collect()
}

/// Only what the launcher itself gives alike to all ranks. Each of torchrun's agents counts its own restarts.
fn launch(get: Variables, [by_mpirun, by_srun, one_machine]: [bool; 3]) -> Setting {
    let names: &[_] = match get("TORCHELASTIC_RUN_ID") {
        Some(_) if one_machine => &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
        Some(_) => &["TORCHELASTIC_RUN_ID"],
        None if by_mpirun => &["PMIX_NAMESPACE"],
        None if by_srun => &["SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID"],
        None => &["SLURM_JOB_ID"],
    };
    values(&[names, &[JOB]].concat(), get)
}

impl Rendezvous {
    /// `address` is `host:port`, where rank 0 listens and the others connect. The local rank is 0, and the timeout
    /// ten minutes. All ranks need the user's key: a home folder in common, or one `SHARDWRIGHT_KEY`.
    pub fn new(rank: u32, world_size: u32, address: &str) -> Result<Self> {
        let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let refusal =
            || Error::Request(format!("`{address}` is not an address; write one such as `node1:29500`"));
        let (host, port) = parts.filter(|&(host, port)| !host.is_empty() && port != 0).ok_or_else(refusal)?;
        Self::at(rank, world_size, host, Port::Fixed(port))
    }

    fn at(rank: u32, world_size: u32, host: &str, port: Port) -> Result<Self> {
        if rank >= world_size {
            return Err(Error::Request(format!(
                "a job of {world_size} has no rank {rank}; ranks count from 0"
            )));
        }
        let (host, timeout) = (host.trim_matches(['[', ']']).into(), Duration::from_secs(600));
        Ok(Self {
            rank,
            world_size,
            local_rank: 0,
            host,
            port,
            launch: values(&[JOB], &variable),
            born: Instant::now(),
            timeout,
            on_failure: None,
        })
    }

    /// Reads what torchrun, mpirun (Open MPI or MPICH) or Slurm's srun has set. `None` if none started this process.
    pub fn from_env() -> Result<Option<Self>> {
        Self::from_variables(&variable)
    }

    fn from_variables(get: Variables) -> Result<Option<Self>> {
        let number = |name: &str, range: std::ops::RangeInclusive<u32>| {
            let parse = |text: String| {
                let refusal = || {
                    Error::Request(format!(
                        "{name} is `{text}`; it must be from {} to {}",
                        range.start(),
                        range.end()
                    ))
                };
                text.trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(refusal)
            };
            get(name).map(parse).transpose()
        };
        // Under `srun --mpi=pmi2`, the local rank is Slurm's.
        let is_here = |launcher: &&Launcher| {
            let complete = get(launcher.local_rank).is_some()
                || launcher.rank != "PMI_RANK"
                || get("SLURM_STEP_NUM_TASKS").is_none();
            get(launcher.rank).is_some() && get(launcher.world_size).is_some() && complete
        };
        let Some(launcher) = LAUNCHERS.iter().find(is_here) else { return Ok(None) };
        let count =
            |name| number(name, 0..=shardwright_plan::MAX_RANKS as u32).map(Option::unwrap_or_default);
        let (rank, world_size) = (count(launcher.rank)?, count(launcher.world_size)?);
        let port = |name| number(name, 1..=u16::MAX.into()).map(|port| port.map(|port| port as u16));
        // A wrapper may copy a launcher's rank and size to other names. The rest of what that launcher says still holds.
        let says = |name, number: u32| get(name).is_some_and(|text| text.trim() == number.to_string());
        let alike = LAUNCHERS.iter().filter(|one| says(one.rank, rank) && says(one.world_size, world_size));
        let launchers: Vec<_> = std::iter::once(launcher).chain(alike).collect();
        let first = |name: fn(&Launcher) -> &'static str| {
            launchers.iter().map(|one| name(one)).find(|name| get(name).is_some())
        };
        let [by_mpirun, is_slurm] =
            ["OMPI_COMM_WORLD_RANK", "SLURM_PROCID"].map(|name| launchers.iter().any(|one| one.rank == name));
        // Ranks fill one machine after another, and take its GPUs in turn.
        let local_rank = first(|one| one.local_rank).map_or(Ok(rank), count)?;

        let one_machine =
            world_size == 1 || first(|one| one.local_size).is_some_and(|name| says(name, world_size));
        let named = get("MASTER_ADDR")
            .or_else(|| get("SLURM_STEP_NODELIST").filter(|_| is_slurm).map(|list| first_node(&list)));
        let host = if one_machine { Some(LOOPBACK.into()) } else { named.clone() };
        let host = host.ok_or_else(|| {
            Error::Request(
                "the ranks are on several machines; set MASTER_ADDR to the name of rank 0's".into(),
            )
        })?;
        let slurm_step =
            ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| get(name).and_then(|id| id.parse::<u32>().ok()));
        let in_store = get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True");
        let port = match (port("SHARDWRIGHT_PORT")?, port("MASTER_PORT")?, slurm_step) {
            (None, Some(port), _) if in_store => {
                Port::InStore(Store { host: named.unwrap_or(host.clone()), port })
            }
            (Some(port), ..) | (None, Some(port), _) => Port::Fixed(port),
            // Jobs that share a machine get different ports, below those that the system hands out.
            (None, None, [Some(job), step]) => {
                let step = step.filter(|_| is_slurm).unwrap_or(0);
                Port::Fixed((20_000 + (u64::from(job) * 101 + u64::from(step)) % 9_000) as u16)
            }
            (None, None, _) => Port::Fixed(29_500),
        };
        let launch = launch(get, [by_mpirun, is_slurm, one_machine]);
        Ok(Some(Self { launch, ..Self::at(rank, world_size, &host, port)?.local_rank(local_rank) }))
    }

    /// Chooses the GPU among those that `CUDA_VISIBLE_DEVICES` leaves. More ranks than GPUs take them in turn.
    pub fn local_rank(self, local_rank: u32) -> Self {
        Self { local_rank, ..self }
    }

    /// The longest that a rank waits for another, at the start and at any time after. It must be longer than a step, a
    /// save, and whatever one rank does alone between two calls. From a second to a year.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Is called once, with the cause, if the job fails after it began. A rank that is stuck outside the trainer
    /// hears of it in no other way. It runs on any thread, and must not block.
    pub fn on_failure(self, hook: impl FnOnce(&str) + Send + 'static) -> Self {
        Self { on_failure: Some(Box::new(hook)), ..self }
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The rank among those on this machine, which chooses the GPU.
    pub fn rank_on_machine(&self) -> u32 {
        self.local_rank
    }

    pub fn world_size(&self) -> u32 {
        self.world_size
    }
}

impl fmt::Debug for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, world_size, local_rank, host, port, launch, .. } = self;
        write!(f, "rank {rank} of {world_size}, local {local_rank}, at {host} {port:?}")?;
        launch.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

/// The first name of a list such as `gpu[03-05,08],big1`.
fn first_node(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    loop {
        let end = rest.find(['[', ',']).unwrap_or(rest.len());
        name += &rest[..end];
        let Some((range, after)) = rest[end..].strip_prefix('[').and_then(|rest| rest.split_once(']')) else {
            return name;
        };
        name += range.split([',', '-']).next().unwrap_or_default();
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(variables: &str, expected: &str) {
        let get = |name: &str| {
            variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        let found = Rendezvous::from_variables(&get)
            .map_or_else(|error| error.to_string(), |found| format!("{found:?}"));
        assert!(found.contains(expected), "{found}");
    }

    #[test]
    fn each_launcher_is_read() {
        check("SLURM_PROCID=0 SLURM_NTASKS=8", "None");
        let torchrun = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=7";
        let srun = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_JOB_ID=1 SLURM_STEP_ID=2";
        check(&format!("{torchrun} {srun}"), "rank 5 of 8, local 1, at a Fixed(7)");
        check(
            &format!("{torchrun} TORCHELASTIC_USE_AGENT_STORE=True"),
            "at a InStore(Store { host: \"a\", port: 7 })",
        );
        check(&format!("{torchrun} TORCHELASTIC_USE_AGENT_STORE=True SHARDWRIGHT_PORT=9"), "at a Fixed(9)");
        check(
            &format!("{srun} SLURM_STEP_NODELIST=r[2-3]n[03,08],b PMI_RANK=3 PMI_SIZE=4"),
            "rank 3 of 4, local 1, at r2n03 Fixed(20103)",
        );
        check(
            "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
            "rank 1 of 2, local 1, at 127.0.0.1 Fixed(29500)",
        );
        check(
            "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1",
            "set MASTER_ADDR",
        );
        check("RANK=x WORLD_SIZE=2", "RANK is `x`");
        check("RANK=2 WORLD_SIZE=2 MASTER_ADDR=a", "a job of 2 has no rank 2");
        check("RANK=1 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "from 1 to 65535");
    }

    const SRUN: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_STEP_NODELIST=n[1-2] \
                        SLURM_JOB_ID=1 SLURM_STEP_ID=2 SLURM_RESTART_COUNT=3";

    #[test]
    fn ranks_without_a_local_rank_get_a_gpu_each() {
        check(&format!("RANK=5 WORLD_SIZE=8 {SRUN}"), "rank 5 of 8, local 1, at n1 Fixed(20103)");
        let mpirun = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=2";
        check(&format!("RANK=5 WORLD_SIZE=8 MASTER_ADDR=a {mpirun}"), "local 2");
        check("RANK=5 WORLD_SIZE=8 MASTER_ADDR=a", "local 5");
        // Each task has started several ranks.
        check(&format!("RANK=21 WORLD_SIZE=32 MASTER_ADDR=a {SRUN}"), "local 21");
    }

    #[test]
    fn a_launch_is_known_by_what_all_its_ranks_share() {
        check(SRUN, ") SLURM_JOB_ID=1 SLURM_RESTART_COUNT=3 SLURM_STEP_ID=2)");
        check(&format!("RANK=5 WORLD_SIZE=8 {SRUN}"), "SLURM_STEP_ID=2)");
        check(
            &format!("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a SHARDWRIGHT_JOB=x {SRUN}"),
            ") SLURM_JOB_ID=1 SHARDWRIGHT_JOB=x)",
        );
        let mpirun = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 MASTER_ADDR=a PMIX_NAMESPACE=p";
        check(&format!("{mpirun} {SRUN}"), ") PMIX_NAMESPACE=p)");
        let torchrun =
            "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=1";
        check(&format!("{torchrun} LOCAL_WORLD_SIZE=1 {SRUN}"), ") TORCHELASTIC_RUN_ID=none)");
        check(&format!("{torchrun} LOCAL_WORLD_SIZE=2"), "=none TORCHELASTIC_RESTART_COUNT=1)");
    }
}
