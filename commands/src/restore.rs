//! Writing a backup's commits to a log, and the commit that ends that.

use std::time::Duration;

use allot_bus_schemas::{ActorType, Refusal};
use allot_domain::{State, Transaction, record_restore};
use allot_projections::{log::Log, wall_clock};
use bytes::Bytes;

use crate::{
    append::{Append, Halt},
    draft::Draft,
};

/// For each commit. A restore that gives up can be resumed.
const PATIENCE: Duration = Duration::from_secs(30);

/// From then until [`finish`], no service will use the log.
pub async fn copy(log: &Log, position: u64, commit: &Bytes) -> Result<(), Refusal> {
    store(Append { log, position, commit, is_copy: true }).await
}

/// `state` is that of the last commit that was copied, and `backup_position` is the backup's last.
pub async fn finish(log: &Log, state: State, backup_position: u64) -> Result<(), Refusal> {
    let (head, mut draft) = (state.head, Draft::default());
    let mut tx = Transaction::by(ActorType::Control, state, wall_clock().max(head.time));
    record_restore(&mut tx, backup_position)?;
    draft.add(tx.events);
    let commit = draft.seal(&mut tx.state, head.epoch + 1, tx.time, 0);
    store(Append { log, position: head.position + 1, commit: &commit, is_copy: false }).await
}

async fn store(append: Append<'_>) -> Result<(), Refusal> {
    let position = append.position;
    match tokio::time::timeout(PATIENCE, append.run(true)).await {
        Ok(Ok(())) => Ok(()),
        Ok(Err(Halt::Full(full))) => Err(full.refusal),
        Ok(Err(Halt::Fenced)) => Err(Refusal::conflict(format!(
            "something else has written position {position}; stop every control service and any other restore, and start \
             again with an empty log"
        ))),
        Err(_) => Err(Refusal::unavailable(format!(
            "the bus has not stored commit {position}; check that it is up, and run the restore again to go on from there"
        ))),
    }
}
