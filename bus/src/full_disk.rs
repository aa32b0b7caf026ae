//! Recognising that the bus has no space for a message.

use std::error::Error;

use allot_bus_schemas::Refusal;
use async_nats::jetstream::{self, ErrorCode};

/// How the bus shows that it cannot store a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// The server could not write to its disk.
    WriteFailed,
    /// The server has stored as much as its `max_file_store` allows.
    AtLimit,
    /// Newer servers answer neither the message that does not fit on their disk, nor any later one.
    Silence,
}

impl Sign {
    /// Looks for a sign in the error of a JetStream publish.
    pub fn in_answer(error: &(dyn Error + 'static)) -> Option<Self> {
        match error.source()?.downcast_ref::<jetstream::Error>()?.error_code() {
            ErrorCode::STREAM_STORE_FAILED => Some(Self::WriteFailed),
            ErrorCode::INSUFFICIENT_RESOURCES | ErrorCode::ACCOUNT_RESOURCES_EXCEEDED => {
                Some(Self::AtLimit)
            }
            _ => None,
        }
    }

    pub fn refusal(self) -> Refusal {
        Refusal::no_space(match self {
            Self::WriteFailed => {
                "the bus cannot write, because its disk is full or has failed; make room there, \
                 and try again"
            }
            Self::AtLimit => {
                "the bus has reached its storage limit; raise its `max_file_store`, and \
                 restart nats-server"
            }
            Self::Silence => {
                "the bus stores nothing, as when its disk is full; make room there, and restart \
                 nats-server"
            }
        })
    }
}
