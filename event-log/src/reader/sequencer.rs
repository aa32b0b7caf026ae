//! Deciding what a JetStream consumer's deliveries and silences mean, as a state machine without
//! I/O.
//!
//! A reader consumes the stream without acknowledgements, so a delivery is lost whenever the
//! connection breaks. The sequencer accepts only the commit at the next position in the log. After
//! a gap it tells the reader to open a new consumer at that position. The gap is the log's fault
//! only if a consumer's very first message lies beyond that position, because then the server
//! itself has skipped the commit.

use std::time::Duration;

use crate::Stored;

/// A consumer dies silently with its server, so after this much silence the reader asks for the
/// log's last position.
pub const SILENCE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Sequencer {
    wanted: u64,
    is_replicated: bool,
    /// Whether anything has arrived from the current consumer.
    has_delivered: bool,
}

/// What to do with a delivery.
#[derive(Debug, PartialEq, Eq)]
pub enum OnDelivery {
    /// It is the next commit.
    Accept,
    /// It has been read already.
    Skip,
    /// A delivery was lost, so a new consumer must be opened.
    Reopen,
    /// The consumer's replica lacks an intact copy of the next commit. The others may have one.
    AskOtherReplicas,
    /// The log lacks the next commit.
    Missing,
}

/// What to do when a consumer has been silent.
#[derive(Debug, PartialEq, Eq)]
pub enum OnSilence {
    /// There is nothing new.
    Wait,
    Reopen,
    /// If the stream has no commit at `position`, the one at `missing` is reported as lost.
    /// Otherwise a new consumer must be opened.
    Probe {
        position: u64,
        missing: u64,
    },
}

impl Sequencer {
    pub fn new(after_position: u64, replicas: usize) -> Self {
        Self { wanted: after_position + 1, is_replicated: replicas > 1, has_delivered: false }
    }

    /// Returns the position of the next commit, which is where a new consumer must start.
    pub fn wanted(&self) -> u64 {
        self.wanted
    }

    pub fn consumer_opened(&mut self) {
        self.has_delivered = false;
    }

    /// Records that the next commit was obtained without the consumer.
    pub fn fetched(&mut self) {
        self.wanted += 1;
    }

    /// `delivery_number` counts what the server has sent for this consumer, from 1.
    pub fn on_delivery(&mut self, stored: &Stored, delivery_number: u64) -> OnDelivery {
        self.has_delivered = true;
        if stored.position < self.wanted {
            OnDelivery::Skip
        } else if stored.position == self.wanted && self.is_best_copy(stored) {
            self.wanted += 1;
            OnDelivery::Accept
        } else if delivery_number > 1 {
            OnDelivery::Reopen
        } else if self.is_replicated {
            OnDelivery::AskOtherReplicas
        } else {
            OnDelivery::Missing
        }
    }

    /// `head` is the stream's last position, or `None` if the stream does not answer.
    pub fn on_silence(&self, head: Option<u64>) -> OnSilence {
        let Some(head) = head else { return OnSilence::Reopen };
        let last_read = self.wanted - 1;
        if head == last_read {
            OnSilence::Wait
        } else if head < last_read {
            // A replica that has just taken over may lag for a moment, so its head proves nothing.
            OnSilence::Probe { position: last_read, missing: head + 1 }
        } else if self.has_delivered {
            OnSilence::Reopen
        } else {
            // The server skips a message whose checksum is wrong. If that is the last message,
            // no gap shows it.
            OnSilence::Probe { position: self.wanted, missing: self.wanted }
        }
    }

    /// Whether no other replica could have a better copy. With only one server that is true of any
    /// copy, even if it is damaged.
    pub(super) fn is_best_copy(&self, stored: &Stored) -> bool {
        !self.is_replicated || stored.is_intact()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_is_damage_only_in_the_first_message_that_the_server_sent() {
        let beyond = Stored { position: 6, bytes: "commit".into(), stated_hash: None };
        assert_eq!(Sequencer::new(4, 1).on_delivery(&beyond, 2), OnDelivery::Reopen);
        assert_eq!(Sequencer::new(4, 1).on_delivery(&beyond, 1), OnDelivery::Missing);
        assert_eq!(Sequencer::new(4, 3).on_delivery(&beyond, 1), OnDelivery::AskOtherReplicas);
    }
}
