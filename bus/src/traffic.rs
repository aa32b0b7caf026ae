//! The recent requests to each inference workload, as the gateways report them.
//!
//! The autoscaler and the answers to queries use these figures. They never enter the log.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use allot_bus_schemas::{
    self as schemas, Load, LoadReport,
    latency::bound_of,
    subjects::{self, GATEWAY, Verb},
};
use futures_util::{Stream, StreamExt};
use prost::Message;

/// A workload's view shows the traffic of the last minute.
pub const KEPT_MS: i64 = 60_000;

/// A gateway that has sent no report for this long is assumed to have no open requests.
const SILENT_AFTER_MS: i64 = 3_000;

pub async fn reports(
    public: &async_nats::Client,
) -> anyhow::Result<impl Stream<Item = LoadReport> + Unpin + use<>> {
    let messages = public.subscribe(subjects::requests(GATEWAY, Verb::Load)).await?;
    Ok(messages.filter_map(|message| std::future::ready(LoadReport::decode(message.payload).ok())))
}

#[derive(Default)]
pub struct Traffic {
    /// The oldest report comes first.
    reports: VecDeque<Report>,
}

struct Report {
    received_at: i64,
    gateway: String,
    load_by_workload: BTreeMap<u64, Load>,
}

impl Traffic {
    /// Records a gateway's report, and drops the reports that are older than [`KEPT_MS`].
    pub fn take(&mut self, report: LoadReport, now: i64) {
        while self.reports.pop_front_if(|old| now - old.received_at >= KEPT_MS).is_some() {}
        self.reports.push_back(Report {
            received_at: now,
            gateway: report.gateway,
            load_by_workload: report
                .loads
                .into_iter()
                .map(|load| (load.workload_id, load))
                .collect(),
        });
    }

    /// Adds up a workload's load on all gateways, over the period that ends now.
    pub fn total(&self, workload_id: u64, period_ms: i64, now: i64) -> Load {
        let mut total = Load::default();
        let mut gateways_seen = BTreeSet::new();
        for report in self.reports.iter().rev() {
            let age_ms = now - report.received_at;
            if age_ms >= period_ms {
                break;
            }
            let is_gateways_latest = gateways_seen.insert(&report.gateway);
            let Some(load) = report.load_by_workload.get(&workload_id) else { continue };
            if is_gateways_latest && age_ms < SILENT_AFTER_MS {
                total.open += load.open;
            }
            total.requests += load.requests;
            total.failures += load.failures;
            total.open_microseconds += load.open_microseconds;
            total.latency_microseconds += load.latency_microseconds;
            for (bucket, count) in &load.latencies {
                *total.latencies.entry(*bucket).or_default() += count;
            }
        }
        total
    }

    pub fn view(&self, workload_id: u64, now: i64) -> schemas::Traffic {
        let load = self.total(workload_id, KEPT_MS, now);
        schemas::Traffic {
            requests: load.requests,
            failures: load.failures,
            open: load.open,
            latency_ms_p50: latency_percentile_ms(&load, 50),
            latency_ms_p95: latency_percentile_ms(&load, 95),
            latency_ms_p99: latency_percentile_ms(&load, 99),
        }
    }
}

/// Returns the upper bound of the histogram bucket in which the percentile falls.
fn latency_percentile_ms(load: &Load, percent: u64) -> Option<f64> {
    let mut requests_so_far = 0;
    for (bucket, count) in &load.latencies {
        requests_so_far += count;
        if requests_so_far * 100 >= load.requests * percent {
            return Some(bound_of(*bucket) as f64 / 1000.0);
        }
    }
    None
}
