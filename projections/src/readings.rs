//! The services tell each other their readings, so that any projections service can answer for all.

use std::{
    collections::BTreeMap,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use allot_bus_schemas::{ComponentKind, Phase, Reading, Readings, Word, limits::PRESENCE_MS};
use async_nats::Client;
use futures_util::StreamExt;
use prost::Message;

use crate::queries::Sources;

const SUBJECT: &str = "allot.readings";
const FORGOTTEN_AFTER: Duration = Duration::from_millis(5 * PRESENCE_MS);

/// For ever.
pub async fn publish<F: Future<Output = Vec<Reading>>>(
    internal: Client,
    kind: ComponentKind,
    name: String,
    read: impl Fn() -> F,
) {
    loop {
        let readings = Readings { kind: kind.into(), name: name.clone(), readings: read().await };
        internal.publish(SUBJECT, readings.encode_to_vec().into()).await.ok();
        tokio::time::sleep(Duration::from_millis(PRESENCE_MS)).await;
    }
}

/// By kind and name.
#[derive(Default)]
pub(crate) struct Heard(Mutex<BTreeMap<(i32, String), (Readings, Instant)>>);

impl Heard {
    pub async fn listen(&self, internal: Client) -> anyhow::Result<()> {
        let mut messages = internal.subscribe(SUBJECT).await?;
        while let Some(message) = messages.next().await {
            let heard = Readings::decode(message.payload)
                .map(|own| ((own.kind, own.name.clone()), (own, Instant::now())));
            self.0.lock().unwrap_or_else(PoisonError::into_inner).extend(heard);
        }
        Ok(())
    }

    pub fn all(&self) -> Vec<Readings> {
        let mut heard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        heard.retain(|_, (_, when)| when.elapsed() < FORGOTTEN_AFTER);
        heard.values().map(|(own, _)| own.clone()).collect()
    }
}

impl Sources {
    pub(crate) async fn own_readings(&self) -> Vec<Reading> {
        let mut all = vec![self.query_timings.read(
            "query_seconds",
            "Answering a query, waits included",
            &[],
        )];
        // Before the projections' own positions, so that what is committed meanwhile is not taken for a lag.
        if let Ok(head) = self.log.head().await {
            for (name, progress) in
                [("state", &self.live.progress), ("audit", &self.audit.progress)]
            {
                // One that has stopped at damage has got nowhere.
                let lag = head.saturating_sub(progress.wait(0, Duration::ZERO).await.unwrap_or(0));
                all.push(Reading::gauge(
                    "projection_lag_commits",
                    "How far it is behind the log",
                    &[("projection", name)],
                    lag as f64,
                ));
            }
        }
        all
    }

    /// It goes through every workload, so it is worked out only when it is asked for.
    pub(crate) fn census(&self) -> Readings {
        let state = self.live.state();
        let phases = state
            .clusters
            .keys()
            .flat_map(|id| Phase::WORDS.iter().map(move |(_, word)| ((id.0, *word), 0.0)));
        let mut counts: BTreeMap<_, _> = phases.collect();
        for workload in state.workloads.values().filter(|own| own.member_of.is_none()) {
            *counts.entry((workload.cluster.0, workload.phase().word())).or_default() += 1.0;
        }
        let count = |((cluster, phase), count)| {
            Reading::gauge(
                "workloads",
                "Listed workloads",
                &[("cluster", state.cluster_name(cluster)), ("phase", phase)],
                count,
            )
        };
        let position =
            Reading::gauge("log_position", "Commits in the log", &[], state.head.position as f64);
        Readings {
            readings: counts.into_iter().map(count).chain([position]).collect(),
            ..Readings::default()
        }
    }
}
