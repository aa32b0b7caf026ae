//! The services broadcast their metrics, called readings, so that any projections service can
//! answer a query about every service.

use std::{
    collections::BTreeMap,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use allot_bus_schemas::{ComponentKind, Reading, Readings, limits::PRESENCE_MS};
use async_nats::Client;
use futures_util::StreamExt;
use prost::Message;

const SUBJECT: &str = "allot.readings";

/// A service's readings are dropped when it has missed several broadcasts.
const FORGOTTEN_AFTER: Duration = Duration::from_millis(5 * PRESENCE_MS);

/// Publishes this service's readings at intervals. It never returns.
pub async fn publish<F: Future<Output = Vec<Reading>>>(
    internal: Client,
    kind: ComponentKind,
    name: String,
    read: impl Fn() -> F,
) {
    loop {
        let readings = Readings { kind: kind.into(), name: name.clone(), readings: read().await };
        // The next round makes up for one that fails.
        internal.publish(SUBJECT, readings.encode_to_vec().into()).await.ok();
        tokio::time::sleep(Duration::from_millis(PRESENCE_MS)).await;
    }
}

/// The latest readings of each service and when they came, by the service's kind and name.
#[derive(Default)]
pub struct LatestReadings(Mutex<BTreeMap<(i32, String), (Readings, Instant)>>);

impl LatestReadings {
    pub async fn listen(&self, internal: Client) -> anyhow::Result<()> {
        let mut messages = internal.subscribe(SUBJECT).await?;
        while let Some(message) = messages.next().await {
            let Ok(readings) = Readings::decode(message.payload) else { continue };
            let service = (readings.kind, readings.name.clone());
            let mut heard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            heard.insert(service, (readings, Instant::now()));
        }
        Ok(())
    }

    pub fn all(&self) -> Vec<Readings> {
        let mut heard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        heard.retain(|_, (_, heard_at)| heard_at.elapsed() < FORGOTTEN_AFTER);
        heard.values().map(|(readings, _)| readings.clone()).collect()
    }
}
