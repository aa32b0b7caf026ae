//! Noticing that the log has lost commits, and halting until an administrator has dealt with it.
//!
//! A log that was cut short still has a valid hash chain, and a missing log looks like a new one.
//! So each control and projections service remembers the newest head (a commit's position and hash)
//! that it saw, and checks that the log still has it: at its start, and every second.
//!
//! A running service that finds a loss exits. When it starts again it is halted: it refuses every
//! request with the reason, and broadcasts the lost head. The other services check that head too,
//! so a service that remembers only an older head halts as well.
//!
//! The halt ends when the log has the commit again, or when the log itself shows that an
//! administrator chose to go on: a restore and `--accept-loss` both raise the log's incarnation
//! number. So even a service that was down at the time knows that it may go on.

use std::{path::Path, sync::Arc, time::Duration};

use allot_bus::service::Bus;
use allot_bus_schemas::Refusal;
use allot_domain::{Head, State};
use async_nats::Client;
use futures_util::StreamExt;
use tokio::{
    task::block_in_place,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    Log, SeenHead,
    past::{Cutoff, Past},
    seen_head::HeadFile,
    snapshots::Snapshots,
};

const LOST_HEADS: &str = "allot.lost-head";
const BROADCAST_EVERY: Duration = Duration::from_millis(250);
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// A replica that has just become the stream's leader may lag for a moment, so a loss must be seen
/// twice, this far apart.
const CONFIRM_AFTER: Duration = Duration::from_secs(1);

/// Returns the newest head that a service has seen, from the head file in its `folder`.
///
/// If the head file is missing, the newest snapshot of any release is used. A snapshot's name does
/// not give the incarnation, so that is taken as 0.
pub fn remembered_head(folder: &Path, snapshots: &Snapshots) -> SeenHead {
    let of_snapshot =
        |head: Head| SeenHead { incarnation: 0, position: head.position, hash: head.hash };
    SeenHead::read(folder).or_else(|| snapshots.newest_head().map(of_snapshot)).unwrap_or_default()
}

/// Returns the heads that halted services are waiting for. It listens for several broadcasts.
pub async fn lost_heads(internal: &Client) -> anyhow::Result<Vec<SeenHead>> {
    let mut broadcasts = internal.subscribe(LOST_HEADS).await?;
    let deadline = Instant::now() + 8 * BROADCAST_EVERY;
    let mut heads = Vec::new();
    while let Ok(Some(message)) = timeout_at(deadline, broadcasts.next()).await {
        heads.push(serde_json::from_slice(&message.payload)?);
    }
    Ok(heads)
}

impl Log {
    /// Returns the state at the log's head.
    pub async fn read_state(&self, snapshots: &Snapshots) -> Result<State, Refusal> {
        let head = Head { position: self.head().await?, ..Head::default() };
        let cutoff = Cutoff::new(None, &head)?;
        Past::new(self.clone(), snapshots.clone()).rebuild(cutoff, State::default()).await
    }

    /// Says what has been lost. Returns `None` if the log has the head `seen`, or if an
    /// administrator has since chosen to go on without it.
    ///
    /// While the bus does not answer, this keeps trying.
    pub async fn confirm_loss(&self, seen: SeenHead, snapshots: &Snapshots) -> Option<Refusal> {
        let mut was_lost = false;
        loop {
            match self.find_loss(seen, snapshots).await {
                Ok(None) => return None,
                Ok(Some(loss)) if was_lost => return Some(loss),
                Ok(Some(_)) => {
                    was_lost = true;
                    sleep(CONFIRM_AFTER).await;
                }
                Err(_) => {
                    was_lost = false;
                    sleep(BROADCAST_EVERY).await;
                }
            }
        }
    }

    async fn find_loss(
        &self,
        seen: SeenHead,
        snapshots: &Snapshots,
    ) -> Result<Option<Refusal>, Refusal> {
        let problem = match self.holds(seen.position, seen.hash).await {
            Ok(true) => return Ok(None),
            Err(_) if self.is_missing().await => "there is no log".to_owned(),
            Err(refusal) => return Err(refusal),
            Ok(false) => match self.read_state(snapshots).await {
                Ok(state)
                    if state.last_recovery.is_some() && state.incarnation > seen.incarnation =>
                {
                    return Ok(None);
                }
                Ok(state) if state.head.position == 0 => "the log is empty".to_owned(),
                Ok(state) if state.head.position < seen.position => {
                    format!("the log ends at position {}", state.head.position)
                }
                Ok(_) => "the log has another commit there".to_owned(),
                Err(refusal) if refusal.is_transient() => return Err(refusal),
                Err(damage) => return Ok(Some(damage)),
            },
        };
        Ok(Some(Refusal::conflict(format!(
            "the log has lost commits: a service saw position {}, but {problem}. Put the bus's \
             store back, or restore a backup. To go on without those commits, an administrator \
             runs `allot restore --accept-loss`, or starts `allot up` with --accept-loss",
            seen.position
        ))))
    }
}

pub struct LossGuard {
    bus: Bus,
    log: Log,
    snapshots: Snapshots,
    file: HeadFile,
}

impl LossGuard {
    pub fn new(bus: &Bus, log: &Log, snapshots: &Snapshots, folder: &Path) -> Self {
        let file = HeadFile::new(folder, remembered_head(folder, snapshots));
        Self { bus: bus.clone(), log: log.clone(), snapshots: snapshots.clone(), file }
    }

    /// Call this with each new head, once the log has passed [`Self::halt_while_lost`] or
    /// [`Self::check`].
    pub fn remember(&self, head: SeenHead) {
        self.file.advance(head);
    }

    pub fn is_ahead_of(&self, state: &State) -> bool {
        self.file.head() > SeenHead::of(state)
    }

    pub fn warning(&self) -> Option<String> {
        self.file.warning()
    }

    /// Holds up a starting service for as long as there is a loss. Meanwhile it runs `refuse`,
    /// which should answer every request with the given reason.
    pub async fn halt_while_lost(
        &self,
        refuse: impl AsyncFn(&Refusal) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let seen = self.file.head();
        loop {
            let position = self.log.head().await.ok();
            let Some(loss) = self.log.confirm_loss(seen, &self.snapshots).await else {
                return Ok(());
            };
            // A half-restored log is not expected to have the head yet.
            if let Err(refusal) = self.log.refuse_if_half_restored().await
                && !refusal.is_transient()
            {
                return Err(refusal.into());
            }
            tracing::error!("this service is halted: {loss}");
            let log_changes = async {
                while self.log.head().await.ok() == position {
                    sleep(CHECK_EVERY).await;
                }
            };
            tokio::select! {
                ended = refuse(&loss) => ended?,
                ended = self.broadcast(seen) => ended?,
                () = log_changes => {}
            }
        }
    }

    /// Fails if the log has lost the remembered head.
    pub async fn check(&self) -> Result<(), Refusal> {
        self.log.confirm_loss(self.file.head(), &self.snapshots).await.map_or(Ok(()), Err)
    }

    /// Returns only with an error, once this service or another has found a loss.
    pub async fn watch(self: Arc<Self>) -> anyhow::Result<()> {
        let mut broadcasts = self.bus.internal.subscribe(LOST_HEADS).await?;
        let mut last_broadcast = SeenHead::default();
        let mut ticks = tokio::time::interval(CHECK_EVERY);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let head = tokio::select! {
                _ = ticks.tick() => self.file.head(),
                Some(notice) = broadcasts.next() => match serde_json::from_slice(&notice.payload) {
                    Ok(head) if head != last_broadcast => {
                        last_broadcast = head;
                        head
                    }
                    _ => continue,
                },
            };
            block_in_place(|| self.file.sync());
            if let Some(loss) = self.log.confirm_loss(head, &self.snapshots).await {
                self.file.pin(head);
                block_in_place(|| self.file.sync());
                return Err(loss.into());
            }
        }
    }

    async fn broadcast(&self, lost: SeenHead) -> anyhow::Result<()> {
        loop {
            self.bus.internal.publish(LOST_HEADS, serde_json::to_vec(&lost)?.into()).await?;
            sleep(BROADCAST_EVERY).await;
        }
    }
}
