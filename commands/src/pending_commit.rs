//! A commit that is being assembled from events and receipts. A receipt stores the reply to a
//! command, so that a repeat of the command gets the same reply.

use allot_bus_schemas::{Commit, Event, Receipt};
use allot_domain::{State, Time};
use allot_event_log::hash;
use bytes::Bytes;
use prost::Message;

/// Protobuf puts a tag and a length before each item, which take at most this much in a commit.
const FRAMING_BYTES: usize = 4;

#[derive(Default)]
pub struct PendingCommit {
    events: Vec<Event>,
    receipts: Vec<Receipt>,
    bytes: usize,
}

impl PendingCommit {
    /// Returns the encoded size of the events and receipts so far.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn add(&mut self, events: impl IntoIterator<Item = Event>) {
        for event in events {
            self.bytes += event.encoded_len() + FRAMING_BYTES;
            self.events.push(event);
        }
    }

    pub fn add_receipt(&mut self, receipt: Receipt) {
        self.bytes += receipt.encoded_len() + FRAMING_BYTES;
        self.receipts.push(receipt);
    }

    /// Encodes the commit and records it in `state` as the newest commit. The commit's events must
    /// have been applied already.
    ///
    /// Receipts older than `forget_before` are forgotten with this commit.
    pub fn finalize(self, state: &mut State, epoch: u64, time: Time, forget_before: Time) -> Bytes {
        let head = state.head;
        let commit = Commit {
            min_version: state.log_version,
            position: head.position + 1,
            epoch,
            time,
            previous_hash: if head.position == 0 { Vec::new() } else { head.hash.to_vec() },
            events: self.events,
            receipts: self.receipts,
            forget_before,
        };
        let bytes = Bytes::from(commit.encode_to_vec());
        state.finalize_commit(&commit, hash(&bytes));
        bytes
    }
}
