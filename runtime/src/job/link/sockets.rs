//! A job's TCP connections. They form a star: rank 0 passes on what the others send each other, and watches them all,
//! while they watch it. Threads read and write each connection, so a rank answers whatever its own work is doing.

use std::collections::BTreeMap;
use std::io::{self, BufReader, ErrorKind, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::frame::{Frame, Head};
use super::greet::Line;
use super::inbox::{Inbox, Message, Wait};
use super::seal::Seal;
use super::watch::{Pulse, blame};

/// How long a failed job waits for its last words to be read.
const PARTING: Duration = Duration::from_secs(1);

/// Leaves the job when dropped.
pub(super) struct Sockets(Arc<Star>);

struct Star {
    rank: u32,
    timeout: Duration,
    inbox: Arc<Inbox>,
    peers: BTreeMap<u32, Peer>,
    leaving: AtomicBool,
}

struct Peer {
    stream: Arc<TcpStream>,
    outgoing: Sender<Frame>,
    /// Counted in beats, so that time which this process spent suspended is held against no one.
    silent_beats: AtomicU32,
    wait: Mutex<Option<Wait>>,
    /// Whether its last frame has been read, and whether ours has been written.
    heard_out: AtomicBool,
    written_out: AtomicBool,
}

/// Any byte is a sign of life, since a long message holds up the beats behind it.
impl Read for &Peer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self.stream).read(buffer).inspect(|_| self.silent_beats.store(0, SeqCst))
    }
}

impl Peer {
    /// What follows a connection's last frame is dropped.
    fn send(&self, frame: impl Into<Frame>) {
        let _ = self.outgoing.send(frame.into());
    }

    fn write_all(&self, queue: Receiver<Frame>, mut seal: Seal) {
        for frame in queue {
            // The reader finds out why a write failed.
            if frame.write(seal.over(&*self.stream)).is_err()
                || matches!(frame.head, Head::Failed(_) | Head::Left)
            {
                break;
            }
        }
        self.written_out.store(true, SeqCst);
    }
}

impl Sockets {
    pub(super) fn start(
        rank: u32,
        lines: BTreeMap<u32, Line>,
        timeout: Duration,
        inbox: Arc<Inbox>,
    ) -> io::Result<Self> {
        let (mut peers, mut queues) = (BTreeMap::new(), Vec::new());
        for (other, Line { stream, sending, receiving }) in lines {
            stream.set_read_timeout(None)?;
            let (outgoing, queue) = channel();
            let (silent_beats, wait, heard_out, written_out) = Default::default();
            peers.insert(other, Peer { stream, outgoing, silent_beats, wait, heard_out, written_out });
            queues.push((other, queue, sending, receiving));
        }
        let star = Arc::new(Star { rank, timeout, inbox, peers, leaving: AtomicBool::new(false) });
        let spawn = |work: Box<dyn FnOnce(&Star) + Send>| {
            let star = star.clone();
            thread::Builder::new()
                .name("link".into())
                .stack_size(256 << 10)
                .spawn(move || work(&star))
                .map(drop)
        };
        let started = queues.into_iter().try_for_each(|(other, queue, sending, receiving)| {
            spawn(Box::new(move |star| star.peers[&other].write_all(queue, sending)))?;
            spawn(Box::new(move |star| star.read_all(other, receiving)))
        });
        let started = started.and_then(|()| spawn(Box::new(Star::watch)));
        let sockets = Sockets(star);
        started
            .inspect_err(|cause| sockets.end(&format!("rank {rank} cannot start a thread: {cause}")))
            .map(|()| sockets)
    }

    pub(super) fn send(&self, to: u32, Message { what, bytes }: Message) {
        self.0.route(Frame { head: Head::Message { from: self.0.rank, to, what }, bytes });
    }

    pub(super) fn end(&self, cause: &str) {
        self.0.end(cause);
    }

    /// Returns once the others have read all that was sent, since a connection that closes earlier can lose it.
    pub(super) fn leave(&self) {
        let star = &self.0;
        if star.leaving.swap(true, SeqCst) {
            return;
        }
        star.peers.values().for_each(|peer| peer.send(Head::Left));
        let deadline = Instant::now() + if star.inbox.check().is_ok() { star.timeout } else { PARTING };
        for peer in star.peers.values() {
            while !(peer.heard_out.load(SeqCst) && peer.written_out.load(SeqCst)) && Instant::now() < deadline
            {
                thread::sleep(Duration::from_millis(1));
            }
            let _ = peer.stream.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        if thread::panicking() {
            self.end(&format!("rank {} failed: it panicked", self.0.rank));
        }
        self.leave();
    }
}

impl Star {
    fn route(&self, frame: Frame) {
        match frame.head {
            Head::Message { from, to, what } if to == self.rank => {
                self.inbox.deliver(from, Message { what, bytes: frame.bytes })
            }
            Head::Message { to, .. } => self
                .peers
                .get(&if self.rank == 0 { to } else { 0 })
                .into_iter()
                .for_each(|peer| peer.send(frame.clone())),
            _ => {}
        }
    }

    fn end(&self, cause: &str) {
        // The cause goes out before this rank can hear of it, and leave.
        self.inbox
            .close(cause, || self.peers.values().for_each(|peer| peer.send(Head::Failed(cause.into()))));
    }

    fn read_all(&self, other: u32, mut seal: Seal) {
        let peer = &self.peers[&other];
        let mut reader = seal.over(BufReader::new(peer));
        loop {
            match Frame::read(&mut reader) {
                Ok(Frame { head: Head::Beat(wait), .. }) => {
                    *peer.wait.lock().unwrap_or_else(PoisonError::into_inner) = wait
                }
                Ok(Frame { head: Head::Failed(cause), .. }) => break self.end(&cause),
                Ok(Frame { head: Head::Left, .. }) => break self.inbox.mark_left(other),
                Ok(frame) => self.route(frame),
                Err(_) if self.leaving.load(SeqCst) => break,
                Err(cause) if cause.kind() == ErrorKind::InvalidData => {
                    break self.end(&format!("rank {} cannot trust rank {other}: {cause}", self.rank));
                }
                Err(_) => {
                    break self.end(&format!("rank {other} died: its connection closed without a word"));
                }
            }
        }
        peer.send(Head::Left);
        peer.heard_out.store(true, SeqCst);
    }

    fn watch(&self) {
        let beat = (self.timeout / 10).min(Duration::from_secs(1));
        while !self.leaving.load(SeqCst) && self.inbox.check().is_ok() {
            let wait = self.inbox.wait();
            // Only rank 0 sees all ranks, and so can tell who holds up a wait.
            let judged = |wait: Option<Wait>| wait.filter(|_| self.rank == 0);
            let mut pulses = vec![Pulse { rank: self.rank, silent: Duration::ZERO, wait: judged(wait) }];
            for (&rank, peer) in self.peers.iter().filter(|(_, peer)| !peer.heard_out.load(SeqCst)) {
                peer.send(Head::Beat(wait));
                let wait = judged(*peer.wait.lock().unwrap_or_else(PoisonError::into_inner));
                pulses.push(Pulse { rank, silent: beat * peer.silent_beats.fetch_add(1, SeqCst), wait });
            }
            match blame(&pulses, self.timeout) {
                Some(cause) => self.end(&cause),
                None => thread::sleep(beat),
            }
        }
    }
}
