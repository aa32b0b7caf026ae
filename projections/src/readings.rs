//! The metrics that a projections service reports about itself and about the state.

use std::{collections::BTreeMap, time::Duration};

use allot_bus_schemas::{Phase, Reading, Readings, Word};

use crate::queries::Sources;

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
