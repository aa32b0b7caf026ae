//! Resource usage, both now and over time.
//!
//! Agents send samples of their nodes. Every few seconds the recorder combines the latest samples
//! with the state into a [`Survey`] of every object, multiplies each value by the time since the
//! last survey, and adds it to the current minute's [`Integrals`]. Each finished minute goes to the
//! store. Integrals can be added up, so the mean over any period is their sum divided by the time
//! that they cover.
//!
//! Samples are not in the log, so each projections service keeps a history of its own, which cannot
//! be rebuilt. A crash loses at most the current minute.

pub mod backup;
mod set_aside;
mod store;
mod survey;
mod values;

use std::{
    collections::BTreeMap,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use allot_bus::{clock::wall_clock, requests::Incoming};
use allot_bus_schemas::{
    NodeSample, Refusal,
    limits::SAMPLE_MS,
    subjects::{self, Verb},
};
use allot_domain::{NodeId, State, Time, access::authenticate};
use allot_event_log::hash;
use futures_util::StreamExt;
use store::{MINUTE, Store, share_of};
use tokio::{task::block_in_place, time::sleep};

use crate::{lock, no_space, queries::Sources};

pub use set_aside::warnings;
pub use store::Integrals;
pub use survey::{Detail, Key, Survey};

/// A sample is ignored once its node has missed this many intervals.
const STALE_AFTER: Duration = Duration::from_millis(3 * SAMPLE_MS);

/// This is enough for a node with a thousand pods.
const MAX_SAMPLE_BYTES: usize = 256 * allot_bus_schemas::limits::KIB;

/// A compromise: each failed try to open the store logs an error, but each minute without the store
/// is a gap in the history.
const MAX_OPEN_RETRY_DELAY: Duration = Duration::from_secs(30);

/// This is short, because backups and restores of the history also wait until the log is read.
const LOG_RETRY_DELAY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Usage {
    samples: Mutex<BTreeMap<NodeId, ReceivedSample>>,
    /// The recorder is opened in the background. A large store is slow to open, and only queries
    /// about the past need to wait for it.
    recorder: OnceLock<Mutex<Recorder>>,
}

struct ReceivedSample {
    sample: Arc<NodeSample>,
    received_at: Instant,
}

struct Recorder {
    store: Store,
    /// The time that `unwritten` covers. It always lies within a single calendar minute.
    span: Range<Time>,
    unwritten: Integrals,
    /// An error from the store. It ends the service, which inspects the store when it restarts.
    failure: Option<anyhow::Error>,
}

impl Usage {
    /// Returns the integrals over the period for these objects, under the keys that are wanted.
    pub fn read(
        &self,
        ids: &[u64],
        period: Range<Time>,
        is_wanted: &impl Fn(&Key) -> bool,
    ) -> Result<Integrals, Refusal> {
        let mut recorder = lock(self.recorder()?);
        recorder.read(ids, period, is_wanted).map_err(|error| {
            let refusal = Refusal::unavailable(format!(
                "the usage history cannot be read ({error}), and will be inspected; try again"
            ));
            recorder.failure = Some(error);
            refusal
        })
    }

    fn recorder(&self) -> Result<&Mutex<Recorder>, Refusal> {
        self.recorder.get().ok_or_else(|| no_space::not_open("the usage history"))
    }

    pub fn flush(&self) {
        if let Some(recorder) = self.recorder.get() {
            lock(recorder).flush();
        }
    }

    fn fresh_samples(&self) -> survey::Samples {
        let mut samples = lock(&self.samples);
        samples.retain(|_, received| received.received_at.elapsed() < STALE_AFTER);
        samples.iter().map(|(node, received)| (*node, received.sample.clone())).collect()
    }
}

impl Recorder {
    /// Retries until the store opens. Meanwhile the service answers queries that do not need it.
    async fn open(folder: &Path) -> Self {
        let mut delay = Duration::from_secs(1);
        let store = loop {
            match set_aside::open(folder) {
                Ok(store) => break store,
                Err(error) => tracing::error!(
                    "cannot open the usage history in {}: {error:#}",
                    folder.display()
                ),
            }
            sleep(delay).await;
            delay = MAX_OPEN_RETRY_DELAY.min(2 * delay);
        };
        let now = wall_clock();
        Self { store, span: now..now, unwritten: Integrals::default(), failure: None }
    }

    fn read(
        &self,
        ids: &[u64],
        period: Range<Time>,
        is_wanted: &impl Fn(&Key) -> bool,
    ) -> anyhow::Result<Integrals> {
        let unwritten_share = share_of(&period, &self.span);
        let pieces = self.store.pieces(period, self.span.start)?;
        let mut found = Integrals::default();
        for &id in ids {
            self.store.read(id, &pieces, is_wanted, &mut found)?;
            if unwritten_share > 0.0 {
                found.add_record(id, self.unwritten.record_of(id), unwritten_share, is_wanted);
            }
        }
        Ok(found)
    }

    /// Records the survey's values as having held since the previous survey. That time is split
    /// where a minute ends.
    ///
    /// If the service was held up or the clock has jumped, the survey counts for at most
    /// [`STALE_AFTER`].
    fn add_survey(&mut self, survey: &Survey, now: Time) {
        let mut since = self.span.end.clamp(now - STALE_AFTER.as_millis() as Time, now);
        while since < now {
            let follows_gap = since != self.span.end;
            let starts_minute = since % MINUTE == 0;
            if follows_gap || starts_minute {
                self.flush();
                self.span.start = since;
            }
            self.span.end = now.min(start_of_minute(since) + MINUTE);
            self.unwritten.add_survey(survey, (self.span.end - since) as f64);
            since = self.span.end;
        }
    }

    fn flush(&mut self) {
        let measured = std::mem::take(&mut self.unwritten);
        let minute = start_of_minute(self.span.start);
        self.span.start = self.span.end;
        if let Err(error) = self.store.write(minute, &measured) {
            tracing::warn!("a minute of the usage history is lost: {error}");
            self.failure = Some(error);
        }
    }
}

fn start_of_minute(time: Time) -> Time {
    time - time % MINUTE
}

impl Sources {
    pub(crate) fn survey(&self, state: &State, detail: Detail) -> Survey {
        let mut survey = Survey::take(state, &self.usage.fresh_samples(), detail, wall_clock());
        survey.add_traffic(state, &self.traffic(), wall_clock());
        survey
    }

    pub(crate) async fn receive_samples(self: Arc<Self>) -> anyhow::Result<()> {
        let mut messages = self.bus.public.subscribe(subjects::requests("*", Verb::Sample)).await?;
        while let Some(message) = messages.next().await {
            if let Some((node, sample)) = self.read_sample(message) {
                let received =
                    ReceivedSample { sample: Arc::new(sample), received_at: Instant::now() };
                lock(&self.usage.samples).insert(node, received);
            }
        }
        Ok(())
    }

    /// Returns `None` if the message is too large, is malformed, or is not from a node's agent.
    fn read_sample(&self, message: async_nats::Message) -> Option<(NodeId, NodeSample)> {
        let request = Incoming::from(message)?;
        if request.payload.len() > MAX_SAMPLE_BYTES {
            return None;
        }
        let sender = authenticate(&self.live.state(), &request.login, wall_clock()).ok()?;
        Some((sender.node()?, request.decode("NodeSample").ok()?))
    }

    /// Records usage and serves backups and restores of it, until the store fails.
    ///
    /// Nothing is recorded until the state has caught up with the log.
    pub(crate) async fn record_usage(
        self: Arc<Self>,
        folder: PathBuf,
        name: String,
    ) -> anyhow::Result<()> {
        let opened = Recorder::open(&folder).await;
        let recorder = self.usage.recorder.get_or_init(|| Mutex::new(opened));
        let first_commit_hash = loop {
            match (self.present().await, self.log.commit_at(1).await) {
                (Ok(_), Ok(Some(bytes))) => break hash(&bytes),
                _ => sleep(LOG_RETRY_DELAY).await,
            }
        };
        lock(recorder).store.bind_to_log(&first_commit_hash)?;
        let internal = &self.bus.internal;
        tokio::select! {
            failed = self.record_surveys(recorder) => failed,
            ended = self.usage.serve_backups(internal, &name) => ended,
            ended = self.usage.follow_restores(internal, &self.log) => ended,
        }
    }

    async fn record_surveys(&self, recorder: &Mutex<Recorder>) -> anyhow::Result<()> {
        loop {
            sleep(Duration::from_millis(SAMPLE_MS)).await;
            block_in_place(|| {
                let survey = self.survey(&self.live.state(), Detail::Sampled);
                lock(recorder).add_survey(&survey, wall_clock());
            });
            if let Some(error) = lock(recorder).failure.take() {
                return Err(error);
            }
        }
    }
}
