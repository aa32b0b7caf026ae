//! Which components are alive. This is hearsay for `allot status`, and never enters the log.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use allot_bus_schemas::{
    Component, ComponentKind, Heartbeat, LOG_VERSION, VERSION,
    limits::{HEARTBEAT_MS, PRESENCE_MS},
    subjects::{self, Verb},
};
use allot_domain::{KnownVersions, access::authenticate};
use async_nats::Client;
use futures_util::StreamExt;
use prost::Message;
use tokio::sync::watch;

use crate::{bus::Bus, live::Live, requests::Incoming, wall_clock};

const SUBJECT: &str = "allot.presence";

/// Asks every service to announce itself at once.
const ROLL_CALL: &str = "allot.roll-call";

const FORGOTTEN_AFTER: Duration = Duration::from_millis(2 * HEARTBEAT_MS + 1_000);

/// An agent's is cut here.
const VERSION_CHARACTERS: usize = 64;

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

#[derive(Default)]
pub struct Roster(Mutex<BTreeMap<Key, (Component, Instant)>>);

impl Roster {
    pub fn components(&self) -> Vec<Component> {
        let mut heard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        heard.retain(|_, (_, when)| when.elapsed() < FORGOTTEN_AFTER);
        heard.values().map(|(component, _)| component.clone()).collect()
    }

    pub fn known_versions(&self) -> KnownVersions {
        KnownVersions::of(self.components().into_iter().filter_map(|own| Some((own.name, own.log_version?))))
    }

    fn hear(&self, component: Component) {
        let key = (component.kind, component.cluster.clone(), component.name.clone());
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(key, (component, Instant::now()));
    }

    /// Only to those in the services' account.
    pub async fn listen_to_services(self: Arc<Self>, internal: Client) -> anyhow::Result<()> {
        let mut services = internal.subscribe(SUBJECT).await?;
        internal.publish(ROLL_CALL, "".into()).await?;
        while let Some(message) = services.next().await {
            Component::decode(message.payload).into_iter().for_each(|component| self.hear(component));
        }
        Ok(())
    }

    pub(crate) async fn listen(self: Arc<Self>, bus: Bus, live: Arc<Live>) -> anyhow::Result<()> {
        let mut gateways = bus.public.subscribe(subjects::requests(subjects::GATEWAY, Verb::Presence)).await?;
        let mut agents = bus.public.subscribe(subjects::requests("*", Verb::Heartbeat)).await?;
        let mut services = std::pin::pin!(self.clone().listen_to_services(bus.internal));
        loop {
            let component = tokio::select! {
                ended = &mut services => return ended,
                Some(message) = gateways.next() => gateway(message),
                Some(message) = agents.next() => agent(message, &live),
            };
            component.into_iter().for_each(|component| self.hear(component));
        }
    }
}

fn gateway(message: async_nats::Message) -> Option<Component> {
    let component = Incoming::from(message)?.decode("Component").ok()?;
    Some(Component { kind: ComponentKind::Gateway.into(), leader: false, log_version: None, ..component })
}

fn agent(message: async_nats::Message, live: &Live) -> Option<Component> {
    let (request, state) = (Incoming::from(message)?, live.state());
    let node = state.nodes.get(&authenticate(&state, &request.login, wall_clock()).ok()?.node()?)?;
    let Heartbeat { pid, version } = request.decode("Heartbeat").ok()?;
    let version = (!version.is_empty()).then(|| version.chars().take(VERSION_CHARACTERS).collect());
    let (name, cluster) = (node.name.to_string(), Some(state.cluster_name(node.cluster.0).to_owned()));
    Some(Component { kind: ComponentKind::Agent.into(), name, cluster, pid, version, ..Component::default() })
}
