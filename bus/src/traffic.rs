//! The requests that the gateways have lately passed on to each inference workload. None of it enters the log.

use std::collections::{BTreeMap, VecDeque};

use allot_bus_schemas::{
    self as schemas, Load, LoadReport,
    latency::bound_of,
    subjects::{self, GATEWAY, Verb},
};
use futures_util::{Stream, StreamExt};
use prost::Message;

pub const KEPT_MS: i64 = 60_000;

/// A gateway that has said nothing for this long has no open requests.
const SILENT_AFTER_MS: i64 = 3_000;

pub async fn reports(
    public: &async_nats::Client,
) -> anyhow::Result<impl Stream<Item = LoadReport> + Unpin + use<>> {
    let messages = public.subscribe(subjects::requests(GATEWAY, Verb::Load)).await?;
    Ok(messages.filter_map(|message| std::future::ready(LoadReport::decode(message.payload).ok())))
}

#[derive(Default)]
pub struct Traffic {
    /// Oldest first.
    reports: VecDeque<(i64, String, BTreeMap<u64, Load>)>,
}

impl Traffic {
    pub fn take(&mut self, report: LoadReport, now: i64) {
        while self.reports.pop_front_if(|(time, ..)| now - *time >= KEPT_MS).is_some() {}
        let loads = report.loads.into_iter().map(|load| (load.workload_id, load)).collect();
        self.reports.push_back((now, report.gateway, loads));
    }

    /// Of all gateways, over so long before now.
    pub fn total(&self, id: u64, period: i64, now: i64) -> Load {
        let (mut total, mut open) = (Load::default(), BTreeMap::new());
        for (time, gateway, loads) in
            self.reports.iter().rev().take_while(|(time, ..)| now - time < period)
        {
            let load = loads.get(&id);
            open.entry(gateway).or_insert(
                load.filter(|_| now - time < SILENT_AFTER_MS).map_or(0, |load| load.open),
            );
            let Some(load) = load else { continue };
            total.requests += load.requests;
            total.failures += load.failures;
            total.open_microseconds += load.open_microseconds;
            total.latency_microseconds += load.latency_microseconds;
            load.latencies
                .iter()
                .for_each(|(bucket, count)| *total.latencies.entry(*bucket).or_default() += count);
        }
        Load { open: open.values().sum(), ..total }
    }

    pub fn view(&self, id: u64, now: i64) -> schemas::Traffic {
        let Load { requests, failures, open, latencies, .. } = self.total(id, KEPT_MS, now);
        let percentile = |percent: u64| {
            let mut below = 0;
            let (bucket, _) = latencies.iter().find(|(_, count)| {
                below += **count;
                below * 100 >= requests * percent
            })?;
            Some(bound_of(*bucket) as f64 / 1000.0)
        };
        let [latency_ms_p50, latency_ms_p95, latency_ms_p99] = [50, 95, 99].map(percentile);
        schemas::Traffic {
            requests,
            failures,
            open,
            latency_ms_p50,
            latency_ms_p95,
            latency_ms_p99,
        }
    }
}
