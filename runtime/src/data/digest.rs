//! The SHA-256 by which a checkpoint knows its data. A long file is hashed on a thread beside the one that reads it.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use sha2::{Digest as _, Sha256};

const BLOCK_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Digest {
    block: Vec<u8>,
    worker: Option<(SyncSender<Vec<u8>>, JoinHandle<Sha256>)>,
}

impl Digest {
    pub(super) fn update(&mut self, bytes: &[u8]) {
        self.block.extend_from_slice(bytes);
        if self.block.len() >= BLOCK_BYTES {
            let (blocks, _) = self.worker.get_or_insert_with(|| {
                let (sender, blocks) = sync_channel(2);
                (sender, std::thread::spawn(|| blocks.into_iter().fold(Sha256::new(), Sha256::chain_update)))
            });
            blocks.send(std::mem::take(&mut self.block)).expect("the worker waits for blocks");
        }
    }

    /// In hexadecimal.
    pub(super) fn finish(self) -> String {
        let before = self.worker.map_or_else(Sha256::new, |(blocks, worker)| {
            drop(blocks);
            worker.join().expect("hashing does not panic")
        });
        format!("{:x}", before.chain_update(self.block).finalize())
    }
}

/// One digest stands for itself.
pub(super) fn join(digests: Vec<String>) -> String {
    if let [only] = &digests[..] { only.clone() } else { format!("{:x}", Sha256::digest(digests.concat())) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_change_no_digest() {
        let bytes: Vec<_> = (0..3 * BLOCK_BYTES + 5).map(|at| (at % 251) as u8).collect();
        let mut digest = Digest::default();
        bytes.chunks(1000).for_each(|line| digest.update(line));
        assert_eq!(digest.finish(), format!("{:x}", Sha256::digest(bytes)));
    }
}
