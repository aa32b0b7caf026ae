//! How much is used: now, from the agents' samples, and over time. Each projections service keeps its own.

pub mod backup;
mod set_aside;
mod store;
mod survey;
mod values;

use std::{
    collections::BTreeMap,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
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

use crate::{no_space, queries::Sources};

pub use set_aside::warnings;
pub use store::Integrals;
pub use survey::{Detail, Key, Survey};

const STALE_AFTER: Duration = Duration::from_millis(3 * SAMPLE_MS);

/// Enough for a thousand pods.
const SAMPLE_BYTES: usize = 256 * allot_bus_schemas::limits::KIB;

/// Each try logs an error, and each minute without the store is a gap in the history.
const MAX_OPEN_PAUSE: Duration = Duration::from_secs(30);

/// Short, since backups and restores of the history wait for this too.
const WAIT_FOR_THE_LOG: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Usage {
    samples: Mutex<BTreeMap<NodeId, (Arc<NodeSample>, Instant)>>,
    /// Opening its store takes the longer the more it holds, and only questions about the past wait for that.
    recorder: OnceLock<Mutex<Recorder>>,
}

struct Recorder {
    store: Store,
    /// What has been measured in this span, which lies within one minute, and is not in the store yet.
    span: Range<Time>,
    unwritten: Integrals,
    failure: Option<anyhow::Error>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Usage {
    /// The integrals of the objects' wanted parts.
    pub fn read(
        &self,
        ids: &[u64],
        period: Range<Time>,
        is_wanted: &impl Fn(&Key) -> bool,
    ) -> Result<Integrals, Refusal> {
        let Recorder { store, span, unwritten, failure } = &mut *lock(self.recorder()?);
        let read = || {
            let (pieces, mut found) =
                (store.pieces(period.clone(), span.start)?, Integrals::default());
            for id in ids {
                store.read(*id, &pieces, is_wanted, &mut found)?;
                if share_of(&period, span) > 0.0 {
                    found.add_record(*id, unwritten.of(*id), share_of(&period, span), is_wanted);
                }
            }
            anyhow::Ok(found)
        };
        read().map_err(|error| {
            let refusal = format!(
                "the usage history cannot be read ({error}), and will be inspected; try again"
            );
            *failure = Some(error);
            Refusal::unavailable(refusal)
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
}

impl Recorder {
    /// Other queries do not need the usage history, so the service goes on for as long as it cannot be opened.
    async fn open(folder: &Path) -> Self {
        let mut pause = Duration::from_secs(1);
        let store = loop {
            match set_aside::open(folder) {
                Ok(store) => break store,
                Err(error) => tracing::error!(
                    "cannot open the usage history in {}: {error:#}",
                    folder.display()
                ),
            }
            sleep(pause).await;
            pause = MAX_OPEN_PAUSE.min(2 * pause);
        };
        let now = wall_clock();
        Self { store, span: now..now, unwritten: Integrals::default(), failure: None }
    }

    /// The survey stands for the time since the last one, unless the service has been held up or the clock has jumped.
    fn take(&mut self, survey: &Survey, now: Time) {
        let mut since = self.span.end.clamp(now - STALE_AFTER.as_millis() as Time, now);
        while since < now {
            if since != self.span.end || since % MINUTE == 0 {
                self.flush();
                self.span.start = since;
            }
            self.span.end = now.min(since - since % MINUTE + MINUTE);
            self.unwritten.add_survey(survey, (self.span.end - since) as f64);
            since = self.span.end;
        }
    }

    fn flush(&mut self) {
        let (measured, start) = (std::mem::take(&mut self.unwritten), self.span.start);
        self.span.start = self.span.end;
        if let Err(error) = self.store.write(start - start % MINUTE, &measured) {
            tracing::warn!("a minute of the usage history is lost: {error}");
            self.failure = Some(error);
        }
    }
}

impl Sources {
    pub(crate) fn survey(&self, state: &State, detail: Detail) -> Survey {
        let samples = {
            let mut heard = lock(&self.usage.samples);
            heard.retain(|_, (_, when)| when.elapsed() < STALE_AFTER);
            heard.iter().map(|(node, (sample, _))| (*node, sample.clone())).collect()
        };
        let mut survey = Survey::take(state, &samples, detail, wall_clock());
        survey.add_traffic(state, &self.traffic(), wall_clock());
        survey
    }

    pub(crate) async fn hear_samples(self: Arc<Self>) -> anyhow::Result<()> {
        let mut messages = self.bus.public.subscribe(subjects::requests("*", Verb::Sample)).await?;
        while let Some(message) = messages.next().await {
            let heard = Incoming::from(message)
                .filter(|own| own.payload.len() <= SAMPLE_BYTES)
                .and_then(|own| {
                    let node =
                        authenticate(&self.live.state(), &own.login, wall_clock()).ok()?.node()?;
                    Some((node, (Arc::new(own.decode("NodeSample").ok()?), Instant::now())))
                });
            lock(&self.usage.samples).extend(heard);
        }
        Ok(())
    }

    /// Until the store fails. Nothing is recorded until the state has caught up with the log.
    pub(crate) async fn record_usage(
        self: Arc<Self>,
        folder: PathBuf,
        name: String,
    ) -> anyhow::Result<()> {
        let opened = Recorder::open(&folder).await;
        let recorder = self.usage.recorder.get_or_init(|| Mutex::new(opened));
        let first_commit = loop {
            match (self.present().await, self.log.commit_at(1).await) {
                (Ok(_), Ok(Some(bytes))) => break hash(&bytes),
                _ => sleep(WAIT_FOR_THE_LOG).await,
            }
        };
        lock(recorder).store.keep_for(&first_commit)?;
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
                lock(recorder).take(&survey, wall_clock());
            });
            lock(recorder).failure.take().map_or(Ok(()), Err)?;
        }
    }
}
