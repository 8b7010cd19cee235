//! How both ends of a new connection prove that they hold the key, without sending it. Each contributes a random
//! challenge; the proofs, and the seals of all that follows, are HMACs of the two.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use ring::hmac;

use super::frame::{Frame, Head};
use super::key::{Key, random};
use super::seal::Seal;

/// Opens what each end says. Another greeting would take another number.
const MAGIC: &[u8; 16] = b"shardwright v1\r\n";

type Challenge = [u8; 32];
type Proof = [u8; 32];

/// A connection to a process that holds the key.
pub(super) struct Line {
    pub(super) stream: Arc<TcpStream>,
    pub(super) sending: Seal,
    pub(super) receiving: Seal,
}

pub(super) enum Refusal {
    /// It closed, or said too little in time.
    Cut(io::Error),
    Foreign,
    OtherKey,
}

impl From<io::Error> for Refusal {
    fn from(cause: io::Error) -> Self {
        Refusal::Cut(cause)
    }
}

/// Rank 0's challenge, then the visitor's.
struct Challenges<'a>(&'a Key, [Challenge; 2]);

impl Challenges<'_> {
    fn text(&self, purpose: &str) -> Vec<u8> {
        [MAGIC, self.1.as_flattened(), purpose.as_bytes()].concat()
    }

    fn sign(&self, purpose: &str) -> hmac::Tag {
        hmac::sign(&self.0.secret, &self.text(purpose))
    }

    fn verify(&self, purpose: &str, proof: &Proof) -> Result<(), Refusal> {
        hmac::verify(&self.0.secret, &self.text(purpose), proof).map_err(|_| Refusal::OtherKey)
    }

    fn line(&self, stream: Arc<TcpStream>, directions: [&str; 2]) -> Line {
        let [sending, receiving] = directions.map(|direction| Seal::new(self.sign(direction)));
        Line { stream, sending, receiving }
    }
}

/// The deadline holds for all of the bytes, however slowly they come.
fn read<const N: usize>(mut stream: &TcpStream, deadline: Instant) -> io::Result<[u8; N]> {
    let (mut bytes, mut filled) = ([0; N], 0);
    while filled < N {
        let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        stream.set_read_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
        match stream.read(&mut bytes[filled..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => filled += count,
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(bytes)
}

fn read_challenge(stream: &TcpStream, deadline: Instant) -> Result<Challenge, Refusal> {
    if read(stream, deadline)? == *MAGIC { Ok(read(stream, deadline)?) } else { Err(Refusal::Foreign) }
}

impl Line {
    /// Rank 0's side. It proves itself second, so that a stranger gets nothing to try keys on.
    pub(super) fn answer(stream: Arc<TcpStream>, key: &Key, deadline: Instant) -> Result<Self, Refusal> {
        let ours: Challenge = random()?;
        stream.set_nodelay(true)?;
        (&*stream).write_all(&[&MAGIC[..], &ours].concat())?;
        let both = Challenges(key, [ours, read_challenge(&stream, deadline)?]);
        let verdict = both.verify("visitor", &read(&stream, deadline)?);
        match verdict {
            Ok(()) => (&*stream).write_all(both.sign("host").as_ref())?,
            Err(_) => (&*stream).write_all(&Proof::default())?,
        }
        verdict.map(|()| both.line(stream, ["from the host", "to the host"]))
    }

    pub(super) fn call(stream: TcpStream, key: &Key, deadline: Instant) -> Result<Self, Refusal> {
        let both = Challenges(key, [read_challenge(&stream, deadline)?, random()?]);
        stream.set_nodelay(true)?;
        (&stream).write_all(&[&MAGIC[..], &both.1[1], both.sign("visitor").as_ref()].concat())?;
        both.verify("host", &read(&stream, deadline)?)?;
        Ok(both.line(stream.into(), ["to the host", "from the host"]))
    }

    pub(super) fn send(&mut self, head: Head) -> io::Result<()> {
        Frame::from(head).write(self.sending.over(&*self.stream))
    }

    pub(super) fn receive(&mut self) -> io::Result<Head> {
        Ok(Frame::read(self.receiving.over(&*self.stream))?.head)
    }
}
