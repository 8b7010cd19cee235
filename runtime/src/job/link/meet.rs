//! The start of a job: every rank connects to rank 0, which lets them go once all have come with the same key, from the
//! same launch, and with the same setting.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::door::{Caller, Door};
use super::frame::{Head, Hello};
use super::greet::{Line, Refusal};
use super::key::{ADVICE, Key, random_text};
use super::torchrun::Notice;
use super::watch::listed;
use crate::job::rendezvous::{Port, Rendezvous};

/// How long one call to rank 0 may take, and how much longer than rank 0 the others wait for its verdict.
const GREETING: Duration = Duration::from_secs(5);
/// A rank that is this much older than rank 0 may be left over from a launch that no variable tells from this one. Its
/// successor then gets as long as that lead to come, up to `SUCCESSION`.
const SUSPECT_LEAD: Duration = Duration::from_secs(1);
const SUCCESSION: Duration = Duration::from_secs(5);
const TICKET: &str = "ticket in torchrun's store";

/// What all ranks must have in common, each under the name that a refusal gives it.
pub(crate) type Setting = Vec<(String, String)>;

/// A connection to each other rank, or to rank 0 alone; and the job's timeout.
pub(super) fn meet(
    at: &Rendezvous,
    key: Key,
    setting: Setting,
) -> Result<(BTreeMap<u32, Line>, Duration), String> {
    let deadline = Instant::now() + at.timeout;
    match at.rank {
        0 => Ok((host(at, key, setting, deadline)?, at.timeout)),
        _ => visit(at, &key, &setting, deadline).map(|(line, timeout)| ([(0, line)].into(), timeout)),
    }
}

fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let mut addresses: Vec<_> = (host, port).to_socket_addrs()?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    if addresses.is_empty() { Err(ErrorKind::AddrNotAvailable.into()) } else { Ok(addresses) }
}

pub(super) fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut failure = io::Error::from(ErrorKind::ConnectionRefused);
    for address in resolve(host, port)? {
        match TcpStream::connect_timeout(&address, GREETING) {
            // Where no one listens yet, a local socket can be given the very port that it dials.
            Ok(stream) if stream.local_addr()? == address => {}
            Ok(stream) => return stream.set_read_timeout(Some(GREETING)).map(|()| stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// A rank that has come.
struct Guest {
    line: Line,
    setting: Setting,
    /// The seconds by which it is older than rank 0.
    lead: f64,
}

fn host(
    at: &Rendezvous,
    key: Key,
    setting: Setting,
    deadline: Instant,
) -> Result<BTreeMap<u32, Line>, String> {
    let (host, port) = (&at.host, if let Port::Fixed(port) = at.port { port } else { 0 });
    let deaf = |cause| {
        format!("rank 0 cannot listen at {host}:{port}: {cause}; choose another address or MASTER_PORT")
    };
    let door = resolve(host, port).and_then(|addresses| Door::open(host, &addresses, key, deadline));
    let mut door = door.map_err(deaf)?;
    let (address, mut launch) = (door.address().map_err(deaf)?, at.launch.clone());
    let announce = |notice: Option<&Notice>| match &at.port {
        Port::Fixed(_) => Ok(()),
        Port::InStore(store) => {
            store.open().and_then(|mut board| board.publish(notice)).map_err(|cause| store.unusable(&cause))
        }
    };
    if matches!(at.port, Port::InStore(_)) {
        let notice = Notice { port: address.port(), ticket: random_text().map_err(deaf)? };
        announce(Some(&notice))?;
        launch.push((TICKET.into(), notice.ticket));
    }

    let (mut guests, mut other_key, opened) = (BTreeMap::new(), None, Instant::now());
    let is_settled = |guest: &Guest| {
        guest.lead < SUSPECT_LEAD.as_secs_f64()
            || opened.elapsed().as_secs_f64() >= guest.lead.min(SUCCESSION.as_secs_f64())
    };
    while !(guests.len() + 1 == at.world_size as usize && guests.values().all(is_settled))
        && Instant::now() < deadline
    {
        let caller = door.next().map_err(|cause| {
            format!("rank 0 cannot accept a rank: {cause}; it needs an open file for each")
        })?;
        match caller {
            Some(Caller::Rank(hello, line)) => admit(at, &launch, &mut guests, hello, *line),
            // A stranger is no reason to end the job.
            Some(Caller::OtherKey(from)) => other_key = Some(from),
            None => {}
        }
    }
    drop(door);
    announce(None)?;

    let missing: Vec<_> = (1..at.world_size).filter(|rank| !guests.contains_key(rank)).collect();
    let absence = (!missing.is_empty()).then(|| {
        let advice = match other_key {
            Some(from) => format!("a process at {from} came with another key: {ADVICE}"),
            None => {
                format!("check that each rank starts, and can reach {host}; rank 0 listened at {address}")
            }
        };
        format!("{} did not arrive within {:?}; {advice}", listed(&missing), at.timeout)
    });
    let settings = guests.iter().map(|(&rank, guest)| (rank, &guest.setting)).chain([(0, &setting)]);
    let failure = difference(&settings.collect()).or(absence);
    let verdict = failure.clone().map_or(Head::Welcome(at.timeout), Head::Failed);
    // A rank that has died since it arrived is found once its connection is read.
    guests.values_mut().for_each(|guest| _ = guest.line.send(verdict.clone()));
    failure.map_or(Ok(guests.into_iter().map(|(rank, guest)| (rank, guest.line)).collect()), Err)
}

/// Of two that claim one rank, the younger stays.
fn admit(at: &Rendezvous, launch: &Setting, guests: &mut BTreeMap<u32, Guest>, hello: Hello, line: Line) {
    let Hello { rank, launch: theirs, setting, age } = hello;
    let mut guest = Guest { line, setting, lead: age.as_secs_f64() - at.born.elapsed().as_secs_f64() };
    let mut names = launch.iter().chain(&theirs).map(|(name, _)| name);
    let refusal = if let Some(name) = names.find(|name| value(launch, name) != value(&theirs, name)) {
        format!(
            "rank 0 at {} is of another launch: its {name} is {}, and this rank's is {}; end what is left of the \
             earlier one, or choose another address or MASTER_PORT",
            at.host,
            value(launch, name),
            value(&theirs, name)
        )
    } else if !(1..at.world_size).contains(&rank) {
        format!("rank {rank} is not among the {} ranks that rank 0 expects", at.world_size)
    } else if let Some(rival) = guests.get_mut(&rank) {
        if guest.lead < rival.lead {
            std::mem::swap(rival, &mut guest);
        }
        format!(
            "a process that started later is rank {rank} at {}; unless this one is left over from an earlier \
             launch, give each process its own rank, and each job its own port",
            at.host
        )
    } else {
        guests.insert(rank, guest);
        return;
    };
    let _ = guest.line.send(Head::Failed(refusal));
}

fn value<'a>(setting: &'a Setting, name: &str) -> &'a str {
    setting.iter().find(|(key, _)| key == name).map_or("none", |(_, value)| value)
}

/// Names the ranks that differ from most.
fn difference(settings: &BTreeMap<u32, &Setting>) -> Option<String> {
    settings[&0].iter().find_map(|(name, _)| {
        let mut holders = BTreeMap::<_, Vec<u32>>::new();
        for (&rank, setting) in settings {
            holders.entry(value(setting, name)).or_default().push(rank);
        }
        let mut holders: Vec<_> = holders.into_iter().collect();
        holders.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
        let [(usual, most), (odd, few), ..] = &holders[..] else { return None };
        Some(format!(
            "the {name} of {} ({odd}) is not that of {} ({usual}); give every rank the same",
            listed(few),
            listed(most)
        ))
    })
}

fn visit(
    at: &Rendezvous,
    key: &Key,
    setting: &Setting,
    deadline: Instant,
) -> Result<(Line, Duration), String> {
    let (host, mut pause, mut board) = (&at.host, Duration::from_millis(5), None);
    loop {
        let mut launch = at.launch.clone();
        let port = match &at.port {
            Port::Fixed(port) => Some(*port),
            Port::InStore(store) => {
                let unusable = |cause| store.unusable(&cause);
                let open = board.take().map_or_else(|| store.open(), Ok).map_err(unusable)?;
                board.insert(open).look_up().map_err(unusable)?.map(|Notice { port, ticket }| {
                    launch.push((TICKET.into(), ticket));
                    port
                })
            }
        };
        let call = |port| Line::call(connect(host, port)?, key, Instant::now() + GREETING);
        let cause = match port.map(|port| (port, call(port))) {
            Some((_, Ok(line))) => {
                let hello = Hello { rank: at.rank, launch, setting: setting.clone(), age: at.born.elapsed() };
                return await_verdict(at, line, hello);
            }
            Some((port, Err(Refusal::Cut(cause)))) => format!("{host}:{port}: {cause}"),
            Some((port, Err(Refusal::Foreign))) => {
                return Err(format!(
                    "another program has {host}:{port}; choose another address or MASTER_PORT"
                ));
            }
            Some((port, Err(Refusal::OtherKey))) => {
                return Err(format!(
                    "rank 0 at {host}:{port} has another key than this rank's {}; {ADVICE}. If it is another user's \
                     job, choose another MASTER_PORT",
                    key.source
                ));
            }
            None => "it has told torchrun no port".into(),
        };
        if Instant::now() >= deadline {
            return Err(format!("rank 0 did not arrive within {:?} ({cause})", at.timeout));
        }
        sleep(pause);
        pause = (2 * pause).min(Duration::from_millis(500));
    }
}

fn await_verdict(at: &Rendezvous, mut line: Line, hello: Hello) -> Result<(Line, Duration), String> {
    let sent = line.send(Head::Hello(hello));
    let patient = sent.and_then(|()| line.stream.set_read_timeout(Some(at.timeout + GREETING)));
    match patient.and_then(|()| line.receive()) {
        Ok(Head::Welcome(timeout)) => Ok((line, timeout)),
        Ok(Head::Failed(cause)) => Err(cause),
        Ok(other) => Err(format!("rank 0 answered {other:?}; give every rank the same Shardwright")),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
            Err(format!("rank 0 at {} did not start the job within {:?}", at.host, at.timeout))
        }
        Err(cause) => Err(format!("rank 0 at {} died, or began the job without this rank: {cause}", at.host)),
    }
}

#[cfg(test)]
mod tests;
