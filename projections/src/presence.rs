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

use crate::{live::Live, views::non_empty};

/// An agent's version is only shown, so one that is longer than this is truncated.
const MAX_VERSION_CHARACTERS: usize = 64;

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
                if let Some(component) = read_gateway_announcement(message) {
                    roster.hear(component, HEARTBEAT_MS);
                }
            }
            Some(message) = agents.next() => {
                if let Some((component, interval_ms)) = read_heartbeat(message, &live) {
                    roster.hear(component, interval_ms);
                }
            }
        }
    }
}

/// Decodes the announcement, and overrides the fields with which a gateway could pass for a control
/// service.
fn read_gateway_announcement(message: async_nats::Message) -> Option<Component> {
    let component = Incoming::from(message)?.decode("Component").ok()?;
    Some(Component {
        kind: ComponentKind::Gateway.into(),
        leader: false,
        log_version: None,
        ..component
    })
}

/// Returns the agent that sent the heartbeat, and the milliseconds between its heartbeats.
fn read_heartbeat(message: async_nats::Message, live: &Live) -> Option<(Component, u64)> {
    let request = Incoming::from(message)?;
    let state = live.state();
    let sender = authenticate(&state, &request.login, wall_clock()).ok()?;
    let node = state.nodes.get(&sender.node()?)?;
    let Heartbeat { pid, version } = request.decode("Heartbeat").ok()?;
    let version = non_empty(version.chars().take(MAX_VERSION_CHARACTERS).collect());
    let component = Component {
        kind: ComponentKind::Agent.into(),
        name: node.name.to_string(),
        cluster: Some(state.cluster_name(node.cluster.0).to_owned()),
        pid,
        version,
        ..Component::default()
    };
    Some((component, heartbeats::interval_ms(&state, node)))
}
