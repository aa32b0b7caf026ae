//! A commit's position and hash, as they are kept apart from the log.

use crate::{LogHead, Refusal};

impl LogHead {
    pub fn hash(&self) -> Result<[u8; 32], Refusal> {
        let mut hash = [0; 32];
        if self.position == 0 || hex::decode_to_slice(&self.commit_hash, &mut hash).is_err() {
            return Err(Refusal::invalid(
                "give a position from 1, and a hash of 64 hexadecimal digits",
            ));
        }
        Ok(hash)
    }
}
