//! Writing a backup's commits to a log, and the commit that resumes a log after a restore or after
//! commits were lost. A commit's position is its number in the log.

use std::time::Duration;

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{ActorType, Recovery, Refusal};
use allot_domain::{State, Transaction, begin_log, record_accepted_loss, record_restore};
use allot_event_log::{
    Log, SeenHead,
    append::{Appender, Halt, Provenance},
};
use bytes::Bytes;

use crate::pending_commit::PendingCommit;

/// Each commit must be stored within this time. A restore that gives up can be resumed.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Copies one commit from a backup. From then until [`finish`], no service will use the log.
pub async fn copy(log: &Log, position: u64, commit: &Bytes) -> Result<(), Refusal> {
    store(log, position, commit.clone(), Provenance::Backup).await
}

/// Ends a restore. `state` is as of the last commit copied, and the backup ends at
/// `backup_position`.
pub async fn finish(log: &Log, state: State, backup_position: u64) -> Result<(), Refusal> {
    let mut tx = begin(state);
    record_restore(&mut tx, backup_position)?;
    store_as_next_epoch(log, tx).await
}

/// Lets the log go on from `state`, which is as of the newest commit that the log still has. `lost`
/// names the later commits that services have seen, but that are gone.
///
/// If the log is empty, `admin_login` becomes the first administrator's public key.
pub async fn accept_loss(
    log: &Log,
    state: State,
    lost: &[SeenHead],
    admin_login: &str,
) -> Result<Recovery, Refusal> {
    let mut tx = begin(state);
    if tx.state.head.position == 0 {
        begin_log(&mut tx, admin_login)?;
    }
    let newest = lost.iter().max().copied().unwrap_or_default();
    record_accepted_loss(&mut tx, newest.position, newest.incarnation)?;
    let recovery = tx.state.last_recovery.unwrap_or_default();
    store_as_next_epoch(log, tx).await?;
    Ok(recovery)
}

fn begin(state: State) -> Transaction {
    let time = wall_clock().max(state.head.time);
    Transaction::by(ActorType::Control, state, time)
}

async fn store_as_next_epoch(log: &Log, mut tx: Transaction) -> Result<(), Refusal> {
    let head = tx.state.head;
    let mut pending = PendingCommit::default();
    pending.add(tx.events);
    let commit = pending.finalize(&mut tx.state, head.epoch + 1, tx.time, 0);
    store(log, head.position + 1, commit, Provenance::Writer).await
}

async fn store(
    log: &Log,
    position: u64,
    commit: Bytes,
    provenance: Provenance,
) -> Result<(), Refusal> {
    let storing = log.store(Appender::new(position, commit), provenance);
    match tokio::time::timeout(TIMEOUT, storing).await {
        Ok(Ok(())) => Ok(()),
        Ok(Err(Halt::Full(full))) => Err(full.refusal),
        Ok(Err(Halt::Fenced)) => Err(Refusal::conflict(format!(
            "something else has written position {position}; stop every control service and any \
             other restore, and start again with an empty log"
        ))),
        Err(_) => Err(Refusal::unavailable(format!(
            "the bus has not stored commit {position}; check that it is up, and run the restore \
             again to go on from there"
        ))),
    }
}
