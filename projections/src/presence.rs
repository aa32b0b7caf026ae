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

use crate::{bus::Bus, feed, live::Live, requests::Incoming, wall_clock};

const SUBJECT: &str = "allot.presence";

/// Asks every service to announce itself at once.
const ROLL_CALL: &str = "allot.roll-call";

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

    pub fn known_versions(&self) -> KnownVersions {
        KnownVersions::of(
            self.components().into_iter().filter_map(|own| Some((own.name, own.log_version?))),
        )
    }

    /// It may miss one of the messages that it sends this often.
    fn hear(&self, component: Component, every_ms: u64) {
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

    pub(crate) async fn listen(self: Arc<Self>, bus: Bus, live: Arc<Live>) -> anyhow::Result<()> {
        let mut gateways =
            bus.public.subscribe(subjects::requests(subjects::GATEWAY, Verb::Presence)).await?;
        let mut agents = bus.public.subscribe(subjects::requests("*", Verb::Heartbeat)).await?;
        let mut services = std::pin::pin!(self.clone().listen_to_services(bus.internal));
        loop {
            let heard = tokio::select! {
                ended = &mut services => return ended,
                Some(message) = gateways.next() => gateway(message).map(|component| (component, HEARTBEAT_MS)),
                Some(message) = agents.next() => agent(message, &live),
            };
            heard.into_iter().for_each(|(component, every_ms)| self.hear(component, every_ms));
        }
    }
}

fn gateway(message: async_nats::Message) -> Option<Component> {
    let component = Incoming::from(message)?.decode("Component").ok()?;
    Some(Component {
        kind: ComponentKind::Gateway.into(),
        leader: false,
        log_version: None,
        ..component
    })
}

fn agent(message: async_nats::Message, live: &Live) -> Option<(Component, u64)> {
    let (request, state) = (Incoming::from(message)?, live.state());
    let node =
        state.nodes.get(&authenticate(&state, &request.login, wall_clock()).ok()?.node()?)?;
    let Heartbeat { pid, version } = request.decode("Heartbeat").ok()?;
    let version = (!version.is_empty()).then(|| version.chars().take(VERSION_CHARACTERS).collect());
    let (name, cluster) =
        (node.name.to_string(), Some(state.cluster_name(node.cluster.0).to_owned()));
    let component = Component {
        kind: ComponentKind::Agent.into(),
        name,
        cluster,
        pid,
        version,
        ..Component::default()
    };
    Some((component, feed::heartbeat_ms(&state, node)))
}
