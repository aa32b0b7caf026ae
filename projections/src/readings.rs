//! The metrics that a projections service reports about itself and about the state.

use std::{collections::BTreeMap, time::Duration};

use allot_bus_schemas::{Phase, Reading, Readings, Word};

use crate::queries::Sources;

impl Sources {
    pub(crate) async fn service_readings(&self) -> Vec<Reading> {
        let query_seconds =
            self.query_timings.read("query_seconds", "Answering a query, waits included", &[]);
        let mut readings = vec![query_seconds];
        // The log's newest position is read first, so that commits made meanwhile do not count as
        // lag.
        let Ok(head) = self.log.head().await else { return readings };
        for (name, progress) in [("state", &self.live.progress), ("audit", &self.audit.progress)] {
            // A projection that has stopped at damage counts as lagging by the whole log.
            let position = progress.wait(0, Duration::ZERO).await.unwrap_or(0);
            readings.push(Reading::gauge(
                "projection_lag_commits",
                "How far it is behind the log",
                &[("projection", name)],
                head.saturating_sub(position) as f64,
            ));
        }
        readings
    }

    /// Counts the workloads in each phase. That visits them all, so it is done only on request.
    pub(crate) fn state_readings(&self) -> Readings {
        let state = self.live.state();
        let mut counts = BTreeMap::new();
        for cluster in state.clusters.keys() {
            for (_, phase) in Phase::WORDS {
                counts.insert((cluster.0, *phase), 0.0);
            }
        }
        for workload in state.workloads.values().filter(|workload| workload.member_of.is_none()) {
            *counts.entry((workload.cluster.0, workload.phase().word())).or_default() += 1.0;
        }

        let mut readings = Vec::new();
        for ((cluster, phase), count) in counts {
            let labels = [("cluster", state.cluster_name(cluster)), ("phase", phase)];
            readings.push(Reading::gauge("workloads", "Listed workloads", &labels, count));
        }
        let position = state.head.position as f64;
        readings.push(Reading::gauge("log_position", "Commits in the log", &[], position));
        Readings { readings, ..Readings::default() }
    }
}
