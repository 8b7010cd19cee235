//! Rank 0's port while a job gathers. Each connection is greeted on a thread of its own, so none holds up another, and
//! only those that prove the key come through.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::frame::{Head, Hello};
use super::greet::{Line, Refusal};
use super::key::Key;

/// How many connections may be in their greeting at once. One more ends the oldest; a rank then calls again.
pub(super) const MOST_GREETINGS: usize = 256;

pub(super) enum Caller {
    Rank(Hello, Box<Line>),
    OtherKey(IpAddr),
}

pub(super) struct Door {
    listener: TcpListener,
    key: Key,
    deadline: Instant,
    /// The oldest first. Each is known for as long as its thread greets it.
    greetings: VecDeque<Weak<Arc<TcpStream>>>,
    callers: (Sender<Caller>, Receiver<Caller>),
}

/// Where to listen for a `host` that has these addresses, the best first. Every interface comes last, for a name that
/// does not say which one the others reach: one that stands for loopback only here, or for a router in front.
fn interfaces(host: &str, addresses: &[SocketAddr]) -> Vec<SocketAddr> {
    let (near, far): (Vec<_>, Vec<SocketAddr>) = addresses.iter().partition(|one| one.ip().is_loopback());
    if far.is_empty() && (host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()) {
        return near;
    }
    let every = |one: &SocketAddr| {
        let any = if one.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        SocketAddr::new(any, one.port())
    };
    far.into_iter().chain(addresses.first().map(every)).collect()
}

impl Door {
    pub(super) fn open(
        host: &str,
        addresses: &[SocketAddr],
        key: Key,
        deadline: Instant,
    ) -> io::Result<Self> {
        let elsewhere = |error: &io::Error| error.kind() == ErrorKind::AddrNotAvailable;
        let mut tries = interfaces(host, addresses).into_iter().map(TcpListener::bind);
        let listener = tries.find(|bound| !bound.as_ref().is_err_and(elsewhere));
        let listener = listener.ok_or(ErrorKind::AddrNotAvailable)??;
        listener.set_nonblocking(true)?;
        Ok(Door { listener, key, deadline, greetings: VecDeque::new(), callers: channel() })
    }

    pub(super) fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Returns within a few milliseconds.
    pub(super) fn next(&mut self) -> io::Result<Option<Caller>> {
        self.greetings.retain(|greeting| greeting.strong_count() > 0);
        let pause = match self.listener.accept().and_then(|(stream, from)| self.greet(stream, from.ip())) {
            Ok(()) => Duration::ZERO,
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {
                Duration::from_millis(5)
            }
            // It may be strangers that hold the open files.
            Err(_) if self.end_oldest() => Duration::from_millis(5),
            Err(error) => return Err(error),
        };
        Ok(self.callers.1.recv_timeout(pause).ok())
    }

    fn greet(&mut self, stream: TcpStream, from: IpAddr) -> io::Result<()> {
        if self.greetings.len() == MOST_GREETINGS {
            self.end_oldest();
        }
        stream.set_nonblocking(false)?;
        let greeting = Arc::new(Arc::new(stream));
        self.greetings.push_back(Arc::downgrade(&greeting));
        let (key, deadline, callers) = (self.key.clone(), self.deadline, self.callers.0.clone());
        let work = move || {
            let caller = match Line::answer(Arc::clone(&greeting), &key, deadline) {
                Ok(mut line) => match line.receive() {
                    Ok(Head::Hello(hello)) => Caller::Rank(hello, line.into()),
                    _ => return,
                },
                Err(Refusal::OtherKey) => Caller::OtherKey(from),
                Err(Refusal::Cut(_) | Refusal::Foreign) => return,
            };
            // Unless the door has just taken hold of it, to end it.
            if Arc::try_unwrap(greeting).is_ok() {
                let _ = callers.send(caller);
            }
        };
        thread::Builder::new().name("door".into()).stack_size(256 << 10).spawn(work).map(drop)
    }

    fn end_oldest(&mut self) -> bool {
        let Some(oldest) = self.greetings.pop_front() else { return false };
        if let Some(stream) = oldest.upgrade() {
            let _ = stream.shutdown(Shutdown::Both);
        }
        true
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        while self.end_oldest() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(host: &str, addresses: &[&str], expected: &str) {
        let addresses: Vec<_> = addresses.iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 7)).collect();
        assert_eq!(format!("{:?}", interfaces(host, &addresses)), expected);
    }

    #[test]
    fn the_named_interface_comes_before_all() {
        check("node1", &["10.0.0.5"], "[10.0.0.5:7, 0.0.0.0:7]");
        check("node1", &["127.0.1.1", "10.0.0.5"], "[10.0.0.5:7, 0.0.0.0:7]");
        check("fd00::5", &["fd00::5"], "[[fd00::5]:7, [::]:7]");
        check("node1", &["127.0.1.1"], "[0.0.0.0:7]");
        check("localhost", &["127.0.0.1", "::1"], "[127.0.0.1:7, [::1]:7]");
        check("127.0.0.1", &["127.0.0.1"], "[127.0.0.1:7]");
    }
}
