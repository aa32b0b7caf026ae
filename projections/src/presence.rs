//! Keeping the roster of live components, from services' announcements and agents' heartbeats.

use std::{pin::pin, sync::Arc};

use allot_bus::{clock::wall_clock, presence::Roster, requests::Incoming, service::Bus};
use allot_bus_schemas::{
    Component, ComponentKind, Heartbeat,
    limits::HEARTBEAT_MS,
    subjects::{self, Verb},
};
use allot_domain::{access::authenticate, heartbeats};
use futures_util::StreamExt;

use crate::live::Live;

/// An agent's version is only shown, so a longer one is truncated.
const VERSION_CHARACTERS: usize = 64;

/// Runs until the bus closes a subscription.
pub async fn listen(roster: Arc<Roster>, bus: Bus, live: Arc<Live>) -> anyhow::Result<()> {
    let gateway_subject = subjects::requests(subjects::GATEWAY, Verb::Presence);
    let mut gateways = bus.public.subscribe(gateway_subject).await?;
    let mut agents = bus.public.subscribe(subjects::requests("*", Verb::Heartbeat)).await?;
    let mut services = pin!(roster.clone().listen_to_services(bus.internal));
    loop {
        tokio::select! {
            ended = &mut services => return ended,
            Some(message) = gateways.next() => {
                if let Some(component) = gateway(message) {
                    roster.hear(component, HEARTBEAT_MS);
                }
            }
            Some(message) = agents.next() => {
                if let Some((component, interval_ms)) = agent(message, &live) {
                    roster.hear(component, interval_ms);
                }
            }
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
    Some((component, heartbeats::interval_ms(&state, node)))
}
