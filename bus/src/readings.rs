//! The services tell each other their readings, so that any projections service can answer for all.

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
pub struct Heard(Mutex<BTreeMap<(i32, String), (Readings, Instant)>>);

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
