//! Which components are alive, for `allot status`. None of this enters the log.
//!
//! Each service announces itself at intervals. A [`Roster`] keeps what it has heard, and forgets a
//! component that misses two announcements.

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

/// A message on this subject asks every service to announce itself at once.
const ROLL_CALL: &str = "allot.roll-call";

/// An announcement may be this late without its component being forgotten.
const GRACE_MS: u64 = 1_000;

/// Announces the component now, whenever it changes, and at intervals, until the watch channel's
/// sender is dropped. `internal` is the connection in the services' NATS account.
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

/// Describes this process, which is a service that reads the log.
pub fn this_process(kind: ComponentKind, name: &str) -> Component {
    Component {
        kind: kind.into(),
        name: name.to_owned(),
        pid: std::process::id(),
        version: Some(VERSION.into()),
        log_version: Some(LOG_VERSION),
        ..Component::default()
    }
}

#[derive(Default)]
pub struct Roster(Mutex<BTreeMap<Key, Entry>>);

/// Components are listed in the order of these fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    kind: i32,
    cluster: Option<String>,
    name: String,
}

struct Entry {
    component: Component,
    expires_at: Instant,
}

impl Roster {
    pub fn components(&self) -> Vec<Component> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        entries.retain(|_, entry| now < entry.expires_at);
        entries.values().map(|entry| entry.component.clone()).collect()
    }

    /// Returns the name of each service that reads the log, and the newest log format version that
    /// it supports.
    pub fn log_versions(&self) -> impl Iterator<Item = (String, u32)> {
        let components = self.components().into_iter();
        components.filter_map(|component| Some((component.name, component.log_version?)))
    }

    /// Records a component that announces itself at this interval.
    pub fn hear(&self, component: Component, interval_ms: u64) {
        let expires_at = Instant::now() + Duration::from_millis(2 * interval_ms + GRACE_MS);
        let key = Key {
            kind: component.kind,
            cluster: component.cluster.clone(),
            name: component.name.clone(),
        };
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.insert(key, Entry { component, expires_at });
    }

    /// Records the announcements of the control and projections services.
    pub async fn listen_to_services(self: Arc<Self>, internal: Client) -> anyhow::Result<()> {
        let mut announcements = internal.subscribe(SUBJECT).await?;
        internal.publish(ROLL_CALL, "".into()).await?;
        while let Some(message) = announcements.next().await {
            if let Ok(component) = Component::decode(message.payload) {
                self.hear(component, HEARTBEAT_MS);
            }
        }
        Ok(())
    }
}
