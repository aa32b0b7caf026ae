//! Full disks: the bus's, and a projections service's own.

use std::{error::Error, io::Write, path::Path, time::Duration};

use allot_bus_schemas::{Refusal, limits::MIB};
use async_nats::jetstream::{self, ErrorCode};
use tokio::{task::block_in_place, time::sleep};

/// With less than this free, a service that started again would soon be out of room again.
const ROOM_BYTES: usize = MIB;
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// How the bus shows that it has no room for a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sign {
    WriteFailed,
    AtLimit,
    /// Newer servers do not answer a message that their disk has no room for, nor any after it.
    Silence,
}

impl Sign {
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
                "the bus cannot write, because its disk is full or has failed; make room there, and try again"
            }
            Self::AtLimit => {
                "the bus has stored all that it is set to; raise its `max_file_store`, and restart nats-server"
            }
            Self::Silence => {
                "the bus stores nothing, as when its disk is full; make room there, and restart nats-server"
            }
        })
    }
}

pub(crate) fn not_open(name: &str) -> Refusal {
    Refusal::unavailable(format!(
        "{name} is not open yet; try again, and if it lasts, see whether the disk of projections is full"
    ))
}

pub(crate) fn has_room(folder: &Path) -> bool {
    block_in_place(|| tempfile::tempfile_in(folder)?.write_all(&vec![1; ROOM_BYTES])).is_ok()
}

/// Returns once files can be written in the folder.
pub(crate) async fn wait_for_room(folder: &Path) {
    while !has_room(folder) {
        sleep(LOOK_EVERY).await;
    }
}
