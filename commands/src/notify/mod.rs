//! Sending notifications about workloads and nodes.
//!
//! The leading control service follows the log, and puts each resulting notice in an outbox on the
//! bus. A channel is a destination: a webhook, Slack or e-mail. One task for each channel sends
//! that channel's notices in order, and removes each once it is delivered. The outbox and its
//! cursor, which says how far the log has been read, survive a restart or a change of leader, so
//! each notice is sent at least once.

mod notices;
mod outbox;
mod send;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use allot_bus::clock::wall_clock;
use allot_bus_schemas::Asset;
use allot_domain::{State, Time, Touched};
use allot_event_log::{
    Log,
    past::{Cutoff, Past},
    verify,
};
use notices::Addressed;
use outbox::{Cursor, Outbox};
use send::{Failure, Tries};
use tokio::{
    sync::{Notify, watch},
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep, timeout},
};

use crate::{
    Sealer,
    readings::{ChannelHealth, Meters},
};

const TICK: Duration = Duration::from_secs(1);

/// The cursor is saved after every new notice, and otherwise at this interval.
const SAVE_EVERY: Duration = Duration::from_secs(30);

/// The pause after a failed attempt doubles from here, up to the maximum.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(300);

pub struct Notifier {
    pub log: Log,
    pub past: Arc<Past>,
    pub sealer: Arc<Sealer>,
    pub meters: Arc<Meters>,
    pub state: watch::Receiver<State>,
}

impl Notifier {
    /// Never returns, because a problem with notifications must not end the leader's term.
    pub async fn run(self) -> anyhow::Result<()> {
        let outbox = Outbox::new(&self.log);
        let filled = Arc::new(Notify::new());
        let fill = async {
            let mut quiet = None;
            loop {
                if let Err(error) = self.fill(&outbox, &filled, &mut quiet).await {
                    tracing::warn!("notifications are held up: {error:#}");
                    sleep(TICK).await;
                }
            }
        };
        tokio::join!(fill, self.keep_senders(&outbox, &filled)).0
    }

    /// Follows the log into the outbox, and returns when the last channel has been deleted.
    ///
    /// While there is no channel, the log is not read. The latest state without a channel is kept
    /// in `quiet`, and reading starts from there when one is created.
    async fn fill(
        &self,
        outbox: &Outbox,
        filled: &Notify,
        quiet: &mut Option<State>,
    ) -> anyhow::Result<()> {
        let mut committed = self.state.clone();
        let mut present = committed.borrow_and_update().clone();
        if present.channels.is_empty() {
            outbox.forget_cursor().await?;
        }
        while present.channels.is_empty() {
            *quiet = Some(present);
            committed.changed().await?;
            present = committed.borrow_and_update().clone();
        }
        let saved =
            outbox.cursor().await?.filter(|cursor| cursor.position <= present.head.position);
        let (mut state, mut warned_until) = match saved {
            Some(Cursor { position, warned_until }) => (
                self.past.rebuild(Cutoff::at(position, &present.head)?, State::default()).await?,
                warned_until,
            ),
            None => (quiet.clone().unwrap_or(present), wall_clock()),
        };
        outbox.save_cursor(Cursor { position: state.head.position, warned_until }).await?;
        *quiet = None;

        let mut reader = self.log.read_after(state.head.position);
        let mut saved_at = Instant::now();
        loop {
            let mut found = Addressed::new();
            let mut warn_until = |state: &State, time: Time| {
                found.extend(notices::warnings(state, warned_until..time.max(warned_until)));
                warned_until = warned_until.max(time);
            };
            match timeout(TICK, reader.next()).await {
                Ok(stored) => {
                    let (commit, hash) = verify(&state.head, &stored?)?;
                    let before = state.clone();
                    let mut touched = Touched::default();
                    warn_until(&state, commit.time);
                    state.apply_commit(&commit, hash, &mut touched)?;
                    found.extend(notices::of_commit(
                        &before,
                        &state,
                        &commit,
                        &touched,
                        warned_until,
                    ));
                }
                Err(_) if state.head.position == committed.borrow().head.position => {
                    warn_until(&state, wall_clock())
                }
                Err(_) => {}
            }
            outbox.add(&found).await?;
            if !found.is_empty() || saved_at.elapsed() >= SAVE_EVERY {
                filled.notify_waiters();
                outbox.save_cursor(Cursor { position: state.head.position, warned_until }).await?;
                saved_at = Instant::now();
            }
            if state.channels.is_empty() && committed.borrow().channels.is_empty() {
                return Ok(());
            }
        }
    }

    /// Keeps one sending task for each channel, and restarts it when the channel is changed.
    async fn keep_senders(&self, outbox: &Outbox, filled: &Arc<Notify>) {
        let mut tasks = JoinSet::new();
        let mut senders = BTreeMap::<u64, (Arc<Asset>, AbortHandle)>::new();
        loop {
            let state = self.state.borrow().clone();
            for (id, (_, task)) in
                senders.extract_if(.., |id, (old, _)| state.assets.get(id) != Some(old))
            {
                task.abort();
                self.meters.channels().remove(&id);
            }
            for asset in state.channels.iter().filter_map(|id| state.assets.get(id)) {
                let sender = || {
                    keep_sending(
                        asset.clone(),
                        outbox.clone(),
                        filled.clone(),
                        self.sealer.clone(),
                        self.meters.clone(),
                    )
                };
                senders.entry(asset.id).or_insert_with(|| (asset.clone(), tasks.spawn(sender())));
            }
            drop(state);
            while tasks.try_join_next().is_some() {}
            sleep(TICK).await;
        }
    }
}

/// Sends a channel's notices in order. One that cannot be sent yet holds back the later ones.
async fn keep_sending(
    asset: Arc<Asset>,
    outbox: Outbox,
    filled: Arc<Notify>,
    sealer: Arc<Sealer>,
    meters: Arc<Meters>,
) {
    let mut tries = Tries::default();
    let mut tried_sequence = 0;
    let mut health = ChannelHealth { name: asset.name.clone(), ..ChannelHealth::default() };
    loop {
        meters.channels().insert(asset.id, health.clone());
        let more = filled.notified();
        let outcome = async {
            let Some((sequence, notice)) = outbox.first(asset.id).await? else {
                // With nothing to send, only a dropped notice still counts against the channel.
                health.failed_tries = health.failed_tries.min(health.dropped_notices);
                timeout(SAVE_EVERY, more).await.ok();
                return Ok(());
            };
            if std::mem::replace(&mut tried_sequence, sequence) != sequence {
                tries.finished.clear();
            }
            let channel = asset.clone();
            let sealer = sealer.clone();
            let mut so_far = tries.clone();
            let sent;
            (sent, tries) = tokio::task::spawn_blocking(move || {
                (send::send(&channel, &sealer, &notice, &mut so_far), so_far)
            })
            .await?;
            match sent {
                Err(Failure::Transient(cause)) => anyhow::bail!(cause),
                Err(Failure::Permanent(cause)) => {
                    tracing::warn!("the channel {} has refused a notice: {cause}", asset.name);
                    health.failed_tries += 1;
                    health.dropped_notices += 1;
                }
                Ok(()) => health.failed_tries = 0,
            }
            outbox.remove(sequence).await
        };
        let outcome = outcome.await;
        tries.failed = if outcome.is_ok() { 0 } else { tries.failed + 1 };
        if let Err(error) = outcome {
            health.failed_tries += 1;
            meters.channels().insert(asset.id, health.clone());
            tracing::warn!("the channel {} will be tried again: {error:#}", asset.name);
            let doublings = (tries.failed - 1).min(16);
            sleep((FIRST_PAUSE * (1 << doublings)).min(MAX_PAUSE)).await;
        }
    }
}
