//! What passes under the seal of a job's TCP connections: two lengths, a head in JSON, and a message's bytes.

use std::io::{self, ErrorKind, Read, Write};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::inbox::Wait;
use super::{Bytes, Setting};

const LONGEST_HEAD: u64 = 1 << 20;

/// Its fields never change, so that any two versions can tell each other apart.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) rank: u32,
    pub(super) launch: Setting,
    pub(super) setting: Setting,
    /// Since the process learnt of its rank.
    pub(super) age: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Head {
    Hello(Hello),
    /// All have arrived. Rank 0's timeout holds for the job.
    Welcome(Duration),
    Message {
        from: u32,
        to: u32,
        what: String,
    },
    Beat(Option<Wait>),
    Failed(String),
    Left,
}

#[derive(Clone)]
pub(super) struct Frame {
    pub(super) head: Head,
    pub(super) bytes: Bytes,
}

impl From<Head> for Frame {
    fn from(head: Head) -> Self {
        Frame { head, bytes: Bytes::default() }
    }
}

impl Frame {
    pub(super) fn write(&self, mut to: impl Write) -> io::Result<()> {
        let head = serde_json::to_vec(&self.head)?;
        let lengths = [head.len(), self.bytes.len()].map(|length| (length as u64).to_le_bytes());
        to.write_all(&[lengths.as_flattened(), &head].concat())?;
        to.write_all(&self.bytes)
    }

    /// Memory grows only with what really arrives, and only a message has bytes.
    pub(super) fn read(mut from: impl Read) -> io::Result<Self> {
        let foreign = || io::Error::new(ErrorKind::InvalidData, "what it sends is not Shardwright's");
        let mut lengths = [[0; 8]; 2];
        from.read_exact(lengths.as_flattened_mut())?;
        let [head, bytes] = lengths.map(u64::from_le_bytes);
        let mut exactly = |count: u64| {
            let mut read = Vec::with_capacity(count.min(1 << 24) as usize);
            let whole = from.by_ref().take(count).read_to_end(&mut read)? as u64 == count;
            if whole { Ok(read) } else { Err(io::Error::from(ErrorKind::UnexpectedEof)) }
        };
        if head > LONGEST_HEAD {
            return Err(foreign());
        }
        match serde_json::from_slice(&exactly(head)?).map_err(|_| foreign())? {
            head @ Head::Message { .. } => Ok(Frame { head, bytes: exactly(bytes)?.into() }),
            head if bytes == 0 => Ok(head.into()),
            _ => Err(foreign()),
        }
    }
}
