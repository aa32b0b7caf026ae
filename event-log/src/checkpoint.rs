//! Checking the history against a checkpoint: a commit's position (its number in the log) and hash,
//! which were kept outside the log.
//!
//! The hash chain cannot reveal that the whole log was rewritten. A checkpoint can.

use allot_bus_schemas::{LogHead, Refusal};
use allot_domain::Head;

#[derive(Clone, Copy)]
pub struct Checkpoint {
    position: u64,
    hash: [u8; 32],
    /// Whether the log's commit at `position` has this hash. It is `None` until that commit has
    /// been read.
    agrees: Option<bool>,
}

impl Checkpoint {
    pub fn new(head: &LogHead) -> Result<Self, Refusal> {
        Ok(Self { position: head.position, hash: head.hash()?, agrees: None })
    }

    /// Call this after each commit that is read, with that commit as `head`.
    pub fn see(&mut self, head: &Head) {
        if head.position == self.position {
            self.agrees = Some(head.hash == self.hash);
        }
    }

    /// Returns an error unless the log matched the checkpoint. `end` is the last position that was
    /// read.
    pub fn verdict(self, end: u64) -> Result<(), Refusal> {
        let position = self.position;
        match self.agrees {
            Some(true) => Ok(()),
            Some(false) => Err(Refusal::conflict(format!(
                "the commit at position {position} has another hash than --head gives, so the \
                 history was rewritten or restored at or before there, or is another cluster's; \
                 earlier heads show how far it is the same"
            ))),
            None => Err(Refusal::conflict(format!(
                "the history ends at position {end}, before the {position} of --head; unless --to \
                 ends it there, commits have been lost, or it was restored from an older backup"
            ))),
        }
    }
}
