//! Counting the requests at serving ports, for the autoscaler and for people.

use std::{sync::Arc, time::Duration};

use allot_bus_schemas::{
    Load, LoadReport, Refusal,
    latency::bucket_of,
    subjects::{self, Format, Verb},
};
use prost::Message;
use tokio::time::{Instant, sleep, timeout};

use super::pool::Pool;
use crate::{Gateway, lock};

const REPORT_EVERY: Duration = Duration::from_secs(1);

/// Between two reports, however many requests find no replica.
const MIN_PAUSE: Duration = Duration::from_millis(50);

/// For one port of one workload, counting those that wait.
const MAX_OPEN: u32 = 8_192;

pub struct Meter {
    load: Load,
    pub changed_at: Instant,
}

impl Default for Meter {
    fn default() -> Self {
        Self { load: Load::default(), changed_at: Instant::now() }
    }
}

impl Meter {
    fn change_open(&mut self, by: i32) {
        let since = std::mem::replace(&mut self.changed_at, Instant::now());
        self.load.open_microseconds +=
            u64::from(self.load.open) * (self.changed_at - since).as_micros() as u64;
        self.load.open = self.load.open.saturating_add_signed(by);
    }

    /// `None` if nothing has happened.
    fn take(&mut self) -> Option<Load> {
        (self.load != Load::default()).then(|| {
            self.change_open(0);
            let open = self.load.open;
            std::mem::replace(&mut self.load, Load { open, ..Load::default() })
        })
    }
}

/// A request, which is open until this is dropped.
pub struct Count {
    pool: Arc<Pool>,
    began: Instant,
}

impl Count {
    pub fn begin(pool: &Arc<Pool>) -> Result<Self, Refusal> {
        let mut meter = lock(&pool.meter);
        if meter.load.open >= MAX_OPEN {
            return Err(Refusal::busy(
                "too many requests are waiting for this workload; try again shortly",
            ));
        }
        meter.change_open(1);
        Ok(Self { pool: pool.clone(), began: meter.changed_at })
    }

    pub fn answer(&mut self, has_failed: bool) {
        let (load, latency) =
            (&mut lock(&self.pool.meter).load, self.began.elapsed().as_micros() as u64);
        load.requests += 1;
        load.failures += u64::from(has_failed);
        load.latency_microseconds += latency;
        *load.latencies.entry(bucket_of(latency)).or_default() += 1;
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        lock(&self.pool.meter).change_open(-1);
    }
}

/// Even with nothing to say, since silence would mean that nothing is known.
pub async fn report(gateway: Arc<Gateway>, name: String) {
    let subject = subjects::request(gateway.client.login(), Verb::Load, Format::Protobuf);
    loop {
        let load_of = |pool: &Arc<Pool>| {
            Some(Load { workload_id: pool.site.workload_id, ..lock(&pool.meter).take()? })
        };
        let loads = lock(&gateway.pools.all)
            .values()
            .filter(|pool| pool.site.port == 0)
            .filter_map(load_of)
            .collect();
        let report = LoadReport { gateway: name.clone(), loads };
        if gateway.client.is_connected() {
            gateway
                .client
                .nats()
                .publish(subject.clone(), report.encode_to_vec().into())
                .await
                .ok();
        }
        sleep(MIN_PAUSE).await;
        timeout(REPORT_EVERY - MIN_PAUSE, gateway.pools.wanting.notified()).await.ok();
    }
}
