//! A commit that is being put together.

use allot_bus_schemas::{Commit, Event, Receipt};
use allot_domain::{State, Time};
use allot_event_log::hash;
use bytes::Bytes;
use prost::Message;

#[derive(Default)]
pub struct Draft {
    pub events: Vec<Event>,
    pub receipts: Vec<Receipt>,
    pub bytes: usize,
}

impl Draft {
    pub fn add(&mut self, events: impl IntoIterator<Item = Event>) {
        for event in events {
            self.bytes += event.encoded_len() + 4;
            self.events.push(event);
        }
    }

    /// Makes it the head of the state, to which its events have been applied.
    pub fn seal(self, state: &mut State, epoch: u64, time: Time, forget_before: Time) -> Bytes {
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
        state.seal(&commit, hash(&bytes));
        bytes
    }
}
