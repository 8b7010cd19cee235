//! The start of a job: every rank connects to rank 0, which lets them go once all have come with the same setting.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::frame::{Frame, Head};
use super::watch::listed;
use crate::rendezvous::{Port, Rendezvous};

/// How long a new connection has to say who it is, and how much longer than rank 0 the others wait for its verdict.
const GREETING: Duration = Duration::from_secs(5);

/// What all ranks must have in common, each under the name that a refusal gives it.
pub(crate) type Setting = Vec<(String, String)>;

/// A connection to each other rank, or to rank 0 alone; and the job's timeout.
pub(super) fn meet(
    at: &Rendezvous,
    setting: Setting,
) -> Result<(BTreeMap<u32, TcpStream>, Duration), String> {
    let deadline = Instant::now() + at.timeout;
    match at.rank {
        0 => Ok((host(at, setting, deadline)?, at.timeout)),
        _ => visit(at, setting, deadline).map(|(stream, timeout)| ([(0, stream)].into(), timeout)),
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

/// A name may stand for loopback here and for this machine elsewhere, so only an address narrows the interfaces.
fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    let mut address = resolve(host, port)?[0];
    if host != "localhost" && !(host.parse() == Ok(address.ip()) && address.ip().is_loopback()) {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        });
    }
    let listener = TcpListener::bind(address)?;
    listener.set_nonblocking(true).map(|()| listener)
}

fn host(at: &Rendezvous, setting: Setting, deadline: Instant) -> Result<BTreeMap<u32, TcpStream>, String> {
    let (host, port) = (&at.host, if let Port::Fixed(port) = at.port { port } else { 0 });
    let deaf = |cause| {
        format!("rank 0 cannot listen at {host}:{port}: {cause}; choose another address or MASTER_PORT")
    };
    let listener = listen(host, port).map_err(deaf)?;
    let announce = |port: Option<u16>| match &at.port {
        Port::Fixed(_) => Ok(()),
        Port::InStore(store) => store.publish(port).map_err(|cause| store.unusable(&cause)),
    };
    announce(Some(listener.local_addr().map_err(deaf)?.port()))?;

    let (mut streams, mut settings) = (BTreeMap::new(), BTreeMap::from([(0, setting)]));
    while settings.len() < at.world_size as usize && Instant::now() < deadline {
        let stream = match listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {
                sleep(Duration::from_millis(5));
                continue;
            }
            Err(cause) => {
                return Err(format!("rank 0 cannot accept a rank: {cause}; it needs an open file for each"));
            }
        };
        let greeting = stream.set_nonblocking(false).and_then(|()| stream.set_read_timeout(Some(GREETING)));
        // A stranger is no reason to end the job.
        let Ok(Frame { head: Head::Hello { job, rank, setting }, .. }) =
            greeting.and_then(|()| Frame::read(&stream))
        else {
            continue;
        };
        let refusal = if job != at.job {
            format!("{host}:{port} is in use by another job; choose another address or MASTER_PORT")
        } else if rank >= at.world_size {
            format!("rank {rank} is not among the {} ranks that rank 0 expects", at.world_size)
        } else if let Entry::Vacant(place) = settings.entry(rank) {
            place.insert(setting);
            streams.insert(rank, stream);
            continue;
        } else {
            format!(
                "{host}:{port} has a rank {rank} already; give each process its own, and each job its own port"
            )
        };
        let _ = Frame::from(Head::Failed(refusal)).write(&stream);
    }
    announce(None)?;

    let missing: Vec<_> = (0..at.world_size).filter(|rank| !settings.contains_key(rank)).collect();
    let absence = (!missing.is_empty()).then(|| {
        format!(
            "{} did not arrive within {:?}; check that each rank starts, and can reach {host}",
            listed(&missing),
            at.timeout
        )
    });
    let failure = difference(&settings).or(absence);
    let verdict = Frame::from(failure.clone().map_or(Head::Welcome(at.timeout), Head::Failed));
    // A rank that has died since it arrived is found once its connection is read.
    streams.values().for_each(|stream| _ = verdict.write(stream));
    failure.map_or(Ok(streams), Err)
}

/// Names the ranks that differ from most.
fn difference(settings: &BTreeMap<u32, Setting>) -> Option<String> {
    settings[&0].iter().find_map(|(name, _)| {
        let mut holders = BTreeMap::<_, Vec<u32>>::new();
        for (&rank, setting) in settings {
            holders
                .entry(setting.iter().find(|(key, _)| key == name).map_or("none", |(_, value)| value))
                .or_default()
                .push(rank);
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

fn visit(at: &Rendezvous, setting: Setting, deadline: Instant) -> Result<(TcpStream, Duration), String> {
    let (host, mut pause) = (&at.host, Duration::from_millis(5));
    let stream = loop {
        let port = match &at.port {
            Port::Fixed(port) => Some(*port),
            Port::InStore(store) => store.look_up().map_err(|cause| store.unusable(&cause))?,
        };
        let cause = match port.map(|port| (port, connect(host, port))) {
            Some((_, Ok(stream))) => break stream,
            Some((port, Err(cause))) => format!("{host}:{port}: {cause}"),
            None => "it has told torchrun no port".into(),
        };
        if Instant::now() >= deadline {
            return Err(format!("rank 0 did not arrive within {:?} ({cause})", at.timeout));
        }
        sleep(pause);
        pause = (2 * pause).min(Duration::from_millis(500));
    };
    let hello = Frame::from(Head::Hello { job: at.job.clone(), rank: at.rank, setting });
    let sent = hello.write(&stream).and_then(|()| stream.set_read_timeout(Some(at.timeout + GREETING)));
    match sent.and_then(|()| Frame::read(&stream)).map(|frame| frame.head) {
        Ok(Head::Welcome(timeout)) => Ok((stream, timeout)),
        Ok(Head::Failed(cause)) => Err(cause),
        Ok(other) => Err(format!("rank 0 answered {other:?}; give every rank the same Shardwright")),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
            Err(format!("rank 0 at {host} did not start the job within {:?}", at.timeout))
        }
        Err(cause) => Err(format!(
            "rank 0 died before the job began, or another program has its port at {host}: {cause}"
        )),
    }
}
