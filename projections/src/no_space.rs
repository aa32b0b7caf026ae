//! Full disks: the bus's, and a projections service's own.

use std::{error::Error, io::Write, path::Path, time::Duration};

use allot_bus_schemas::{Refusal, limits::MIB};
use async_nats::jetstream::{self, ErrorCode};
use tokio::{task::block_in_place, time::sleep};

/// With less than this free, a service that started again would soon be out of room again.
const ROOM_BYTES: usize = MIB;
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// What to tell a caller, if the bus has turned a message away for lack of room.
pub fn in_answer(error: &(dyn Error + 'static)) -> Option<Refusal> {
    let (cause, remedy) = match error.source()?.downcast_ref::<jetstream::Error>()?.error_code() {
        ErrorCode::STREAM_STORE_FAILED => {
            ("the bus cannot write, because its disk is full or has failed", "make room there, and try again")
        }
        ErrorCode::INSUFFICIENT_RESOURCES | ErrorCode::ACCOUNT_RESOURCES_EXCEEDED => {
            ("the bus has stored all that it is set to", "raise its `max_file_store`, and restart it")
        }
        _ => return None,
    };
    Some(Refusal::no_space(format!("{cause}; {remedy}")))
}

/// Newer servers do not answer a message that their disk has no room for, nor any after it.
pub fn in_silence() -> Refusal {
    Refusal::no_space("the bus stores nothing, as when its disk is full; make room there, and restart nats-server")
}

/// Returns once files can be written in the folder.
pub(crate) async fn wait_for_room(folder: &Path) {
    while block_in_place(|| tempfile::tempfile_in(folder)?.write_all(&vec![1; ROOM_BYTES])).is_err() {
        sleep(LOOK_EVERY).await;
    }
}
