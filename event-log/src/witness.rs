//! A commit's hash that was kept apart from the log. The chain cannot show that all of it was rewritten, and this does.

use allot_bus_schemas::{LogHead, Refusal};
use allot_domain::Head;

#[derive(Clone, Copy)]
pub struct Witness {
    position: u64,
    hash: [u8; 32],
    /// Unknown until the position has been passed.
    agrees: Option<bool>,
}

impl Witness {
    pub fn new(head: &LogHead) -> Result<Self, Refusal> {
        Ok(Self { position: head.position, hash: head.hash()?, agrees: None })
    }

    /// To be shown each commit that is read.
    pub fn see(&mut self, head: &Head) {
        if head.position == self.position {
            self.agrees = Some(head.hash == self.hash);
        }
    }

    /// `end` is the last position that was read.
    pub fn verdict(self, end: u64) -> Result<(), Refusal> {
        let position = self.position;
        match self.agrees {
            Some(true) => Ok(()),
            Some(false) => Err(Refusal::conflict(format!(
                "the commit at position {position} has another hash than --head gives, so the history was rewritten or \
                 restored at or before there, or is another cluster's; earlier heads show how far it is the same"
            ))),
            None => Err(Refusal::conflict(format!(
                "the history ends at position {end}, before the {position} of --head; unless --to ends it there, commits \
                 have been lost, or it was restored from an older backup"
            ))),
        }
    }
}
