//! A connection's bytes as numbered records under ChaCha20-Poly1305. Without its key none can be read, and none that is
//! changed, repeated or out of order is accepted.

use std::io::{self, ErrorKind, Read, Write};

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac::Tag;

const LONGEST_RECORD: usize = 1 << 16;
const TAG_BYTES: usize = 16;

/// One direction of one connection.
pub(super) struct Seal {
    key: LessSafeKey,
    records: u64,
    record: Vec<u8>,
    /// How much of an opened record has been handed out.
    taken: usize,
}

/// Reads or writes `stream` under a seal.
pub(super) struct Sealed<'a, S> {
    seal: &'a mut Seal,
    stream: S,
}

impl Seal {
    /// `key` must serve nothing else.
    pub(super) fn new(key: Tag) -> Self {
        let key = UnboundKey::new(&CHACHA20_POLY1305, key.as_ref()).expect("SHA-256 gives 32 bytes");
        Seal { key: LessSafeKey::new(key), records: 0, record: Vec::new(), taken: 0 }
    }

    pub(super) fn over<S>(&mut self, stream: S) -> Sealed<'_, S> {
        Sealed { seal: self, stream }
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = [0; NONCE_LEN];
        nonce[..8].copy_from_slice(&self.records.to_le_bytes());
        self.records += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

impl<S: Write> Write for Sealed<'_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(bytes) = bytes.chunks(LONGEST_RECORD).next() else { return Ok(0) };
        let (nonce, Seal { key, record, .. }) = (self.seal.next_nonce(), &mut *self.seal);
        // Its length less one, so that any two bytes are a length that is allowed.
        let length = ((bytes.len() - 1) as u16).to_le_bytes();
        record.clear();
        record.extend(length);
        record.extend(bytes);
        let tag = key.seal_in_place_separate_tag(nonce, Aad::empty(), &mut record[length.len()..]);
        record.extend(tag.expect("a record is short").as_ref());
        self.stream.write_all(record).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

impl<S: Read> Read for Sealed<'_, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let seal = &mut *self.seal;
        if seal.taken == seal.record.len() {
            // It goes back only once it is opened.
            let (mut record, mut length) = (std::mem::take(&mut seal.record), [0; 2]);
            seal.taken = 0;
            self.stream.read_exact(&mut length)?;
            let length = usize::from(u16::from_le_bytes(length)) + 1;
            record.resize(length + TAG_BYTES, 0);
            self.stream.read_exact(&mut record)?;
            let (nonce, forged) = (seal.next_nonce(), "what it sent was changed on the way");
            let opened = seal.key.open_in_place(nonce, Aad::empty(), &mut record);
            opened.map_err(|_| io::Error::new(ErrorKind::InvalidData, forged))?;
            record.truncate(length);
            seal.record = record;
        }
        (&seal.record[seal.taken..]).read(buffer).inspect(|count| seal.taken += count)
    }
}

#[cfg(test)]
mod tests {
    use ring::hmac;

    use super::*;

    fn seal(name: &str) -> Seal {
        Seal::new(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b""), name.as_bytes()))
    }

    fn open(name: &str, wire: &[u8], count: usize) -> Result<Vec<u8>, ErrorKind> {
        let mut bytes = vec![0; count];
        seal(name).over(wire).read_exact(&mut bytes).map(|()| bytes).map_err(|error| error.kind())
    }

    #[test]
    fn only_what_was_sent_is_read() {
        let long: Vec<_> = (0..3 * LONGEST_RECORD + 5).map(|at| (at % 251) as u8).collect();
        let mut wire = Vec::new();
        seal("a").over(&mut wire).write_all(&long).unwrap();
        assert_eq!(open("a", &wire, long.len()), Ok(long.clone()));
        assert!(!wire.windows(16).any(|window| window == &long[..16]));
        assert_eq!(open("b", &wire, 1), Err(ErrorKind::InvalidData));

        let (first, rest) = wire.split_at(2 + LONGEST_RECORD + TAG_BYTES);
        assert_eq!(open("a", rest, 1), Err(ErrorKind::InvalidData));
        assert_eq!(open("a", &first.repeat(2), LONGEST_RECORD + 1), Err(ErrorKind::InvalidData));
        for at in [0, 2, 1000, wire.len() - 1] {
            let mut changed = wire.clone();
            changed[at] ^= 1;
            assert_eq!(open("a", &changed, long.len()), Err(ErrorKind::InvalidData));
        }
    }
}
