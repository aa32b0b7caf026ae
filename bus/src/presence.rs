//! Which components are alive. This is hearsay for `allot status`, and never enters the log.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use allot_bus_schemas::{
    Component, ComponentKind, LOG_VERSION, VERSION,
    limits::{HEARTBEAT_MS, PRESENCE_MS},
};
use async_nats::Client;
use futures_util::StreamExt;
use prost::Message;
use tokio::sync::watch;

const SUBJECT: &str = "allot.presence";

/// Asks every service to announce itself at once.
const ROLL_CALL: &str = "allot.roll-call";

/// Announces the component now, whenever it changes, and at intervals, for as long as its sender lives.
pub async fn announce(internal: Client, mut component: watch::Receiver<Component>) {
    let Ok(mut roll_calls) = internal.subscribe(ROLL_CALL).await else { return };
    loop {
        let payload = component.borrow_and_update().encode_to_vec();
        // The next announcement makes up for one that fails.
        internal.publish(SUBJECT, payload.into()).await.ok();
        tokio::select! {
            changed = component.changed() => if changed.is_err() { return },
            _ = roll_calls.next() => {}
            () = tokio::time::sleep(Duration::from_millis(PRESENCE_MS)) => {}
        }
    }
}

/// For a service that reads the log.
pub fn this_process(kind: ComponentKind, name: &str) -> Component {
    let (version, log_version) = (Some(VERSION.into()), Some(LOG_VERSION));
    Component {
        kind: kind.into(),
        name: name.to_owned(),
        pid: std::process::id(),
        version,
        log_version,
        ..Component::default()
    }
}

/// A component's kind, cluster and name.
type Key = (i32, Option<String>, String);

/// Each with the time at which it is forgotten.
#[derive(Default)]
pub struct Roster(Mutex<BTreeMap<Key, (Component, Instant)>>);

impl Roster {
    pub fn components(&self) -> Vec<Component> {
        let mut heard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        heard.retain(|_, (_, until)| now < *until);
        heard.values().map(|(component, _)| component.clone()).collect()
    }

    /// Returns the name of each service that reads the log, and the newest version that it can read.
    pub fn log_versions(&self) -> impl Iterator<Item = (String, u32)> {
        let components = self.components().into_iter();
        components.filter_map(|component| Some((component.name, component.log_version?)))
    }

    /// It may miss one of the messages that it sends this often.
    pub fn hear(&self, component: Component, every_ms: u64) {
        let until = Instant::now() + Duration::from_millis(2 * every_ms + 1_000);
        let key = (component.kind, component.cluster.clone(), component.name.clone());
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(key, (component, until));
    }

    /// Only to those in the services' account.
    pub async fn listen_to_services(self: Arc<Self>, internal: Client) -> anyhow::Result<()> {
        let mut services = internal.subscribe(SUBJECT).await?;
        internal.publish(ROLL_CALL, "".into()).await?;
        while let Some(message) = services.next().await {
            Component::decode(message.payload)
                .into_iter()
                .for_each(|component| self.hear(component, HEARTBEAT_MS));
        }
        Ok(())
    }
}
