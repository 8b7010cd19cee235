//! The plan file: three lines of JSON, which are a header, the envelope and the body. The header holds the versions
//! and a checksum of the rest, so a damaged or newer file is refused before any of it is used.

pub mod envelope;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Body, Envelope};

const FORMAT: &str = "shardwright-plan";
const ENVELOPE_VERSION: u32 = 1;
/// Raised whenever the body's types or an op's contract change.
pub const BODY_VERSION: u32 = 11;
/// Bounds the time and memory that opening a plan takes.
pub const MAX_FILE_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub envelope: Envelope,
    pub body: Body,
}

#[derive(Debug)]
pub enum Opened {
    Current(Box<Plan>),
    /// The body is of an earlier version. Compiling the envelope gives a current one.
    Outdated {
        envelope: Box<Envelope>,
        body_version: u32,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("this is not a plan; `shardwright compile` writes one from a spec")]
    NotAPlan,
    #[error(
        "the plan was written by a newer Shardwright (format {envelope}.{body}); upgrade, or compile it again"
    )]
    Newer { envelope: u32, body: u32 },
    #[error("the plan is truncated or corrupted: its checksum does not match; compile it again")]
    Checksum,
    #[error("a plan has at most {} MiB, and this has more", MAX_FILE_BYTES >> 20)]
    TooLong,
    #[error("the plan is malformed: {0}")]
    Malformed(#[from] serde_json::Error),
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
    body_version: u32,
    sha256: String,
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn split_line(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').map_or(bytes.len(), |end| end + 1))
}

impl Plan {
    pub fn to_bytes(&self) -> Result<Vec<u8>, FileError> {
        self.to_bytes_as(BODY_VERSION)
    }

    /// As `to_bytes`, under another body version: what tests of migration need.
    pub fn to_bytes_as(&self, body_version: u32) -> Result<Vec<u8>, FileError> {
        Self::file(&self.envelope, &self.body, body_version)
    }

    /// As `to_bytes`, for parts that are held apart.
    pub fn bytes_of(envelope: &Envelope, body: &Body) -> Result<Vec<u8>, FileError> {
        Self::file(envelope, body, BODY_VERSION)
    }

    fn file(envelope: &Envelope, body: &Body, body_version: u32) -> Result<Vec<u8>, FileError> {
        let rest = format!("{}\n{}\n", serde_json::to_string(envelope)?, serde_json::to_string(body)?);
        let sha256 = checksum(rest.as_bytes());
        let header = Header { format: FORMAT.into(), version: ENVELOPE_VERSION, body_version, sha256 };
        let bytes = format!("{}\n{rest}", serde_json::to_string(&header)?).into_bytes();
        if bytes.len() > MAX_FILE_BYTES { Err(FileError::TooLong) } else { Ok(bytes) }
    }

    /// Reads a plan. It has yet to be verified.
    pub fn from_bytes(bytes: &[u8]) -> Result<Opened, FileError> {
        let (header, rest) = split_line(bytes);
        let header: Header = serde_json::from_slice(header).map_err(|_| FileError::NotAPlan)?;
        if header.format != FORMAT {
            return Err(FileError::NotAPlan);
        }
        if header.version > ENVELOPE_VERSION || header.body_version > BODY_VERSION {
            return Err(FileError::Newer { envelope: header.version, body: header.body_version });
        }
        if bytes.len() > MAX_FILE_BYTES {
            return Err(FileError::TooLong);
        }
        if header.sha256 != checksum(rest) {
            return Err(FileError::Checksum);
        }
        let (envelope, body) = split_line(rest);
        let envelope = serde_json::from_slice(envelope)?;
        Ok(match header.body_version {
            BODY_VERSION => Opened::Current(Box::new(Plan { envelope, body: serde_json::from_slice(body)? })),
            body_version => Opened::Outdated { envelope: Box::new(envelope), body_version },
        })
    }
}
