//! torchrun's agent keeps `MASTER_PORT` for a key-value store that it offers to its workers. So rank 0 listens on any
//! free port, and leaves a notice of it in the store. This is the little of PyTorch's TCPStore protocol that it takes.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use serde::{Deserialize, Serialize};

use super::meet::connect;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3c85_f7ce;
const READY: u8 = 0;
const KEY: &[u8] = b"/shardwright/notice";
const LONGEST_NOTICE: u64 = 1 << 10;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Store {
    pub(crate) host: String,
    pub(crate) port: u16,
}

fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

fn answer<const N: usize>(mut stream: &TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

/// Anyone who reaches the store can read it, so it holds no secret.
#[derive(Serialize, Deserialize)]
pub(super) struct Notice {
    pub(super) port: u16,
    /// Random. It tells this start from all others, which torchrun's variables do not.
    pub(super) ticket: String,
}

/// One connection serves a rank's whole wait, so that a rank which outlives its agent never reads the next one's store.
pub(super) struct Board(TcpStream);

impl Board {
    fn has_key(&mut self) -> io::Result<bool> {
        self.0.write_all(&[&[CHECK][..], &1u64.to_ne_bytes(), &counted(KEY)].concat())?;
        Ok(answer(&self.0)? == [READY])
    }

    /// None withdraws the notice, since the agent's next workers use the same store.
    pub(super) fn publish(&mut self, notice: Option<&Notice>) -> io::Result<()> {
        self.0.write_all(&[vec![SET], counted(KEY), counted(&serde_json::to_vec(&notice)?)].concat())?;
        // Setting has no answer, so ask for one.
        self.has_key()?.then_some(()).ok_or_else(|| io::Error::other("it did not keep a key"))
    }

    pub(super) fn look_up(&mut self) -> io::Result<Option<Notice>> {
        if !self.has_key()? {
            return Ok(None);
        }
        self.0.write_all(&[vec![GET], counted(KEY)].concat())?;
        let length = u64::from_ne_bytes(answer(&self.0)?).min(LONGEST_NOTICE);
        serde_json::from_reader((&self.0).take(length))
            .map_err(|_| io::Error::other("it holds something else than a port"))
    }
}

impl Store {
    pub(super) fn open(&self) -> io::Result<Board> {
        let mut stream = connect(&self.host, self.port)?;
        stream.set_nodelay(true)?;
        stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat()).map(|()| Board(stream))
    }

    pub(super) fn unusable(&self, cause: &io::Error) -> String {
        format!(
            "cannot use torchrun's store at {}:{}: {cause}; set SHARDWRIGHT_PORT to a free port of rank 0's machine",
            self.host, self.port
        )
    }
}
