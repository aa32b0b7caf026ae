//! How much is used: now, from the agents' samples, and over time. Each projections service keeps its own.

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

use allot_bus_schemas::{
    NodeSample, Refusal,
    limits::SAMPLE_MS,
    subjects::{self, Verb},
};
use allot_domain::{NodeId, State, Time, access::authenticate};
use anyhow::Context;
use futures_util::StreamExt;
pub use store::Integrals;
use store::{MINUTE, Store, TIER_BYTES, share_of};
pub use survey::{Detail, Key, Survey};
use tokio::{task::block_in_place, time::sleep};

use crate::{log::hash, no_space, queries::Sources, requests::Incoming, wall_clock};

const STALE_AFTER: Duration = Duration::from_millis(3 * SAMPLE_MS);

/// Enough for a thousand pods.
const SAMPLE_BYTES: usize = 256 * allot_bus_schemas::limits::KIB;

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
        let recorder = self.recorder.get().ok_or_else(|| no_space::not_open("the usage history"))?;
        let Recorder { store, span, unwritten, .. } = &*lock(recorder);
        let read = || {
            let (pieces, mut found) = (store.pieces(period.clone(), span.start)?, Integrals::default());
            for id in ids {
                store.read(*id, &pieces, is_wanted, &mut found)?;
                if share_of(&period, span) > 0.0 {
                    found.add_record(*id, unwritten.of(*id), share_of(&period, span), is_wanted);
                }
            }
            anyhow::Ok(found)
        };
        read().map_err(|error| {
            Refusal::unavailable(format!("the usage history cannot be read ({error}); restart projections"))
        })
    }

    pub fn flush(&self) {
        if let Some(recorder) = self.recorder.get() {
            lock(recorder).flush();
        }
    }
}

impl Recorder {
    fn open(folder: &Path) -> anyhow::Result<Self> {
        let store = Store::open(folder, TIER_BYTES).with_context(|| {
            format!("cannot open the usage history in {}; move it away to start without it", folder.display())
        })?;
        Ok(Self { store, span: wall_clock()..wall_clock(), unwritten: Integrals::default(), failure: None })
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
            let heard = Incoming::from(message).filter(|own| own.payload.len() <= SAMPLE_BYTES).and_then(|own| {
                let node = authenticate(&self.live.state(), &own.login, wall_clock()).ok()?.node()?;
                Some((node, (Arc::new(own.decode("NodeSample").ok()?), Instant::now())))
            });
            lock(&self.usage.samples).extend(heard);
        }
        Ok(())
    }

    /// Until the store fails. Nothing is recorded until the state has caught up with the log.
    pub(crate) async fn record_usage(self: Arc<Self>, folder: PathBuf) -> anyhow::Result<()> {
        let opened = block_in_place(|| Recorder::open(&folder))?;
        let recorder = self.usage.recorder.get_or_init(|| Mutex::new(opened));
        let every = Duration::from_millis(SAMPLE_MS);
        let first_commit = loop {
            match (self.present().await, self.log.commit_at(1).await) {
                (Ok(_), Ok(Some(bytes))) => break hash(&bytes),
                _ => sleep(every).await,
            }
        };
        lock(recorder).store.keep_for(&first_commit)?;
        loop {
            sleep(every).await;
            block_in_place(|| {
                let survey = self.survey(&self.live.state(), Detail::Sampled);
                lock(recorder).take(&survey, wall_clock());
            });
            lock(recorder).failure.take().map_or(Ok(()), Err)?;
        }
    }
}
