//! Filling an empty log from a backup. Everything that will be copied is verified before anything
//! is written.

use std::{path::Path, sync::Arc, time::Duration};

use allot_bus::{presence::Roster, service::Bus};
use allot_bus_schemas::{
    Commit, ComponentKind, LogHead, Moment, Refusal, change::Kind, limits::PRESENCE_MS,
};
use allot_commands::restore::{copy, finish};
use allot_domain::{Head, State, list_first_names};
use allot_event_log::{
    Checkpoint, Log,
    backup::{
        Folder,
        segments::Reader,
        uploads::{self, Census},
    },
    uploads::Uploads,
    verify,
};
use anyhow::{Context, bail, ensure};
use indicatif::ProgressBar;
use prost::Message;

use super::{Summary, usage};
use crate::output;

/// A backup that has been read and verified, up to the commit at which the restore will stop.
pub struct Plan {
    pub folder: Folder,
    /// The cluster's state as of the last commit that will be copied.
    pub state: State,
    uploads: Census,
}

pub async fn open_log(bus: &Bus) -> anyhow::Result<Log> {
    let log = Log::open(bus).await?;
    log.ensure().await?;
    Ok(log)
}

fn not_empty(commits: u64) -> Refusal {
    Refusal::conflict(format!(
        "the log has {commits} commits, and a restore needs an empty one; to discard them, stop \
         the bus, move its store aside, and start only the bus again. With `allot up`, move the \
         folder `bus` and give --restore"
    ))
}

/// Refuses a log that is neither empty nor being restored. This is checked first, since reading the
/// backup may take long. A log on which a restore has just finished passes here, and is examined in
/// [`Plan::carry_out`].
pub async fn refuse_if_in_use(bus: &Bus) -> anyhow::Result<()> {
    let log = open_log(bus).await?;
    let head = log.head().await?;
    ensure!(
        head == 0
            || log.was_written_by_restore(head).await?
            || log.was_written_by_restore(head - 1).await?,
        not_empty(head)
    );
    Ok(())
}

impl Plan {
    pub fn read(path: &Path, to: Option<Moment>, head: Option<&LogHead>) -> anyhow::Result<Self> {
        let folder = Folder::open(path)?;
        let mut checkpoint = head.map(Checkpoint::new).transpose()?;
        ensure!(
            folder.manifest.position > 0,
            "the backup was interrupted before it held anything; take it again"
        );
        let (state, _) = folder.replay(to, |head| {
            if let Some(checkpoint) = &mut checkpoint {
                checkpoint.see(head);
            }
        })?;
        ensure!(
            state.head.position > 0,
            "the backup has no commit that early; give a later position or time"
        );
        if let Some(checkpoint) = checkpoint {
            checkpoint.verdict(state.head.position)?;
        }
        Ok(Self { uploads: uploads::verify(&folder, &state)?, folder, state })
    }

    pub fn summary(&self, commits_copied: u64) -> anyhow::Result<Summary> {
        Ok(Summary::of(&self.state, &self.uploads, usage::count(&self.folder)?, commits_copied))
    }

    /// Adds the usage history to a running cluster. Samples name objects by their ids, so the
    /// backup must have been taken from this same log.
    pub async fn restore_only_usage(self, bus: &Bus) -> anyhow::Result<Summary> {
        let log = Log::open(bus).await?;
        let head = self.state.head;
        if !log.holds(head.position, head.hash).await? {
            bail!(Refusal::conflict(
                "the log is no continuation of this backup; give one that was taken of this log"
            ));
        }
        ensure!(
            usage::count(&self.folder)? > 0,
            "the backup has no usage history; give a later one"
        );
        usage::restore(&self.folder, &log).await?;
        self.summary(0)
    }

    pub async fn carry_out(self, bus: &Bus) -> anyhow::Result<Summary> {
        let log = open_log(bus).await?;
        let end = self.state.head.position;
        let start = log.head().await?;
        if start == end + 1 && self.has_already_finished(&log).await? {
            return self.summary(0);
        }
        if start > 0 && !log.was_written_by_restore(start).await? {
            bail!(not_empty(start));
        }
        refuse_if_services_run(bus).await?;
        self.copy_after(&log, start).await?;
        uploads::restore(&self.folder, &Uploads::new(bus), &self.state).await?;
        // The cluster needs its log more than its charts.
        if let Err(error) = usage::restore(&self.folder, &log).await {
            output::note(&format!(
                "the usage history is not restored ({error:#}); try --usage-only afterwards"
            ));
        }
        let summary = self.summary(end - start)?;
        finish(&log, self.state, self.folder.manifest.position).await?;
        Ok(summary)
    }

    /// Returns whether this same restore has already finished in an earlier run of the command,
    /// whose user may not have seen the result.
    async fn has_already_finished(&self, log: &Log) -> Result<bool, Refusal> {
        let next = log
            .commit_at(self.state.head.position + 1)
            .await?
            .and_then(|bytes| Commit::decode(bytes).ok());
        let Some(next) = next.filter(|next| next.previous_hash == self.state.head.hash) else {
            return Ok(false);
        };
        let first = next.events.first().and_then(|event| event.change.as_ref()?.kind.as_ref());
        Ok(matches!(first, Some(Kind::LogRestored(_))))
    }

    /// Copies the commits after position `start`. An interrupted restore has already copied those
    /// up to and including `start`.
    async fn copy_after(&self, log: &Log, start: u64) -> anyhow::Result<()> {
        let other_restore = Refusal::conflict(format!(
            "the log is half restored, as far as position {start}, from another backup or beyond \
             where this restore would stop; finish that restore, or start again with an empty log"
        ));
        ensure!(start <= self.state.head.position, other_restore);
        let mut head = Head::default();
        let mut reader = Reader::new(self.folder.log());
        let progress = ProgressBar::new(self.state.head.position);
        let changed = "the backup has changed since it was verified; run the restore again";
        while head.position < self.state.head.position {
            let stored = reader.next_commit()?.context(changed)?;
            let (Commit { position, epoch, time, .. }, hash) =
                verify(&head, &stored).ok().context(changed)?;
            head = Head { position, epoch, time, hash };
            if position == start {
                ensure!(log.holds(position, hash).await?, other_restore);
            } else if position > start {
                copy(log, position, &stored.bytes).await?;
            }
            progress.inc(1);
        }
        progress.finish_and_clear();
        ensure!(head == self.state.head, changed);
        Ok(())
    }
}

/// Refuses to restore while a service runs. A control service would begin a new log, and a
/// projections service would send the agents outdated assignments from the half-restored one.
async fn refuse_if_services_run(bus: &Bus) -> anyhow::Result<()> {
    let roster = Arc::new(Roster::default());
    let listening = roster.clone().listen_to_services(bus.internal.clone());
    tokio::time::timeout(Duration::from_millis(PRESENCE_MS), listening).await.unwrap_or(Ok(()))?;
    let services =
        roster.components().into_iter().filter(|service| service.kind() != ComponentKind::Bus);
    match list_first_names(services.map(|service| service.name)) {
        Some(names) => bail!(Refusal::conflict(format!(
            "a restore needs every control and projections service stopped; stop {names}, and try \
             again"
        ))),
        None => Ok(()),
    }
}
