//! Counts the requests of each pool (the pods behind one port of one workload), and reports the
//! load on inference workloads' serving ports. The autoscaler acts on these reports, and users see
//! them as a workload's traffic.

use std::{mem, sync::Arc, time::Duration};

use allot_bus_schemas::{
    Load, LoadReport, Refusal,
    latency::bucket_of,
    subjects::{self, Format, Verb},
};
use axum::http::StatusCode;
use prost::Message;
use tokio::time::{Instant, sleep, timeout};

use super::pool::{Pool, Pools};
use crate::{Gateway, lock};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// A request that finds no pod brings the next report forward, but never closer than this to the
/// last one.
const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(50);

/// The limit for one port of one workload. It includes the requests that wait for a pod.
const MAX_OPEN_REQUESTS: u32 = 8_192;

pub struct Meter {
    /// The load since the last report.
    load: Load,
    /// The time up to which `load.open_microseconds` has been summed.
    updated_at: Instant,
}

impl Default for Meter {
    fn default() -> Self {
        Self { load: Load::default(), updated_at: Instant::now() }
    }
}

impl Meter {
    pub fn has_been_idle_for(&self, duration: Duration) -> bool {
        self.load.open == 0 && self.updated_at.elapsed() >= duration
    }

    /// Brings the integral of the open requests up to date. Call this before their number changes.
    fn integrate(&mut self) {
        let now = Instant::now();
        let elapsed_us = (now - self.updated_at).as_micros() as u64;
        self.load.open_microseconds += u64::from(self.load.open) * elapsed_us;
        self.updated_at = now;
    }

    /// Returns the load since the last call, or `None` if there was none.
    fn take(&mut self) -> Option<Load> {
        if self.load == Load::default() {
            return None;
        }
        self.integrate();
        let next_period = Load { open: self.load.open, ..Load::default() };
        Some(mem::replace(&mut self.load, next_period))
    }
}

/// A request counts as open, and keeps its pool from being removed, until this is dropped.
pub struct MeteredRequest {
    pub pool: Arc<Pool>,
    pub started_at: Instant,
}

impl MeteredRequest {
    pub fn begin(pool: &Arc<Pool>) -> Result<Self, Refusal> {
        let mut meter = lock(&pool.meter);
        if meter.load.open >= MAX_OPEN_REQUESTS {
            return Err(Refusal::busy(
                "too many requests are waiting for this workload; try again shortly",
            ));
        }
        meter.integrate();
        meter.load.open += 1;
        Ok(Self { pool: pool.clone(), started_at: meter.updated_at })
    }

    /// Records that the head of the workload's response has arrived.
    pub fn record_response(&self, status: StatusCode) {
        self.record(u64::from(status.is_server_error()));
    }

    /// Records that the request got no response from the workload.
    pub fn record_failure(&self) {
        self.record(1);
    }

    fn record(&self, failures: u64) {
        let latency_us = self.started_at.elapsed().as_micros() as u64;
        let load = &mut lock(&self.pool.meter).load;
        load.requests += 1;
        load.failures += failures;
        load.latency_microseconds += latency_us;
        *load.latencies.entry(bucket_of(latency_us)).or_default() += 1;
    }
}

impl Drop for MeteredRequest {
    fn drop(&mut self) {
        let mut meter = lock(&self.pool.meter);
        meter.integrate();
        meter.load.open -= 1;
    }
}

/// Publishes reports for as long as the gateway runs. Empty ones are sent too, because silence
/// would mean that the load is unknown, not that it is zero.
pub async fn report_load(gateway: Arc<Gateway>, gateway_name: String) {
    let client = &gateway.client;
    let subject = subjects::request(client.login(), Verb::Load, Format::Protobuf);
    loop {
        let report =
            LoadReport { gateway: gateway_name.clone(), loads: take_loads(&gateway.pools) };
        if client.is_connected() {
            client.nats().publish(subject.clone(), report.encode_to_vec().into()).await.ok();
        }
        sleep(MIN_REPORT_INTERVAL).await;
        let pod_needed = gateway.pools.pod_needed.notified();
        timeout(REPORT_INTERVAL - MIN_REPORT_INTERVAL, pod_needed).await.ok();
    }
}

fn take_loads(pools: &Pools) -> Vec<Load> {
    let mut loads = Vec::new();
    for pool in lock(&pools.by_site).values() {
        if pool.is_serving_port()
            && let Some(load) = lock(&pool.meter).take()
        {
            loads.push(Load { workload_id: pool.site.workload_id, ..load });
        }
    }
    loads
}
