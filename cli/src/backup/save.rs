//! Bringing a backup up to the log's head, which is its newest commit.

use std::path::Path;

use allot_bus::service::Bus;
use allot_bus_schemas::{Commit, Refusal};
use allot_domain::{Head, State, Touched};
use allot_event_log::{
    Log, Stored, advance,
    backup::{Folder, segments::Writer, uploads},
    last_backup,
    uploads::Uploads,
};
use anyhow::{Context, bail};
use bytes::Bytes;
use prost::Message;

use super::{Summary, usage};
use crate::output;

pub async fn run(bus: &Bus, path: &Path) -> anyhow::Result<Summary> {
    let log = Log::open(bus).await?;
    let upload_store = Uploads::new(bus);
    log.refuse_if_half_restored().await?;
    if log.head().await? == 0 {
        bail!(Refusal::conflict("the log is empty; check that --config is the right cluster's"));
    }
    let mut folder = Folder::open_to_add(path)?;
    let (mut state, append_at) = folder.replay(None, |_| {})?;
    let start = state.head.position;
    let head = log.head().await?;
    check_continuation(&log, head, &state.head).await?;

    let unwritable = || {
        format!("cannot write in {}, where the backup is still sound; make room", path.display())
    };
    let mut writer = Writer::at(folder.log(), append_at).with_context(unwritable)?;
    let mut reader = log.read_after(start);
    let uploads = loop {
        let mut failure = None;
        while failure.is_none() && state.head.position < head {
            match apply_commit(&state, reader.next_soon().await) {
                Ok((next, bytes)) => {
                    writer
                        .add(next.head.position, &bytes, &next.head.hash)
                        .with_context(unwritable)?;
                    state = next;
                }
                Err(refusal) => failure = Some(refusal),
            }
            if writer.is_full() {
                break;
            }
        }
        writer.sync().with_context(unwritable)?;
        let uploads = uploads::save(&folder, &upload_store, &state).await?;
        folder.save(&state.head, uploads.absent.clone()).with_context(unwritable)?;
        match failure {
            Some(refusal) => {
                return Err(refusal).context(format!(
                    "the backup has got as far as position {}",
                    state.head.position
                ));
            }
            None if state.head.position == head => break uploads,
            None => {}
        }
    };
    for warning in log.replica_warnings() {
        output::note(&warning);
    }
    usage::save(&mut folder, bus).await.context("the log is saved, but not the usage history")?;
    if let Err(error) = last_backup::record(&log).await {
        output::note(&format!(
            "the backup is sound, but the bus has not recorded it for the metrics: {error:#}"
        ));
    }
    Ok(Summary::of(&state, &uploads, usage::count(&folder)?, head - start))
}

/// Applies the commit to a copy of the state. If that fails, the commits before it can still be
/// saved.
fn apply_commit(state: &State, stored: Result<Stored, Refusal>) -> Result<(State, Bytes), Refusal> {
    let stored = stored?;
    let mut next = state.clone();
    advance(&mut next, &stored, &mut Touched::default())?;
    Ok((next, stored.bytes))
}

/// Checks that the log continues the backup. If the log's copy of the backup's last commit is
/// damaged, the next commit can still prove the match, because it holds its predecessor's hash.
async fn check_continuation(log: &Log, head: u64, saved: &Head) -> Result<(), Refusal> {
    let position = saved.position;
    let problem = if head < position {
        format!("it ends at position {head}, and the backup at {position}")
    } else if log.holds(position, saved.hash).await? || next_commit_links_to(log, saved).await? {
        return Ok(());
    } else {
        format!("its commit at position {position} is another, or is damaged")
    };
    Err(Refusal::conflict(format!(
        "the log is no continuation of this backup, which is left as it was: {problem}. If the \
         log is another cluster's, or was restored to an earlier position, back it up into a new \
         folder. Otherwise it has lost commits or was rewritten, and this backup is the way back"
    )))
}

async fn next_commit_links_to(log: &Log, saved: &Head) -> Result<bool, Refusal> {
    let next =
        log.commit_at(saved.position + 1).await?.and_then(|bytes| Commit::decode(bytes).ok());
    Ok(next.is_some_and(|commit| commit.previous_hash == saved.hash))
}
