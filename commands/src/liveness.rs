//! Tracking which agents have fallen silent. Heartbeats are not recorded in the log. Only a change
//! in a node's liveness is.
//!
//! A node is marked silent after `nodeNotReadyAfter` without a heartbeat, and lost after
//! `nodeLostAfter`. Silence proves something only while the leading control service could have
//! heard the agent. So no node is marked while the leader cannot renew its lease, and every node's
//! silence is counted afresh after such an outage.
//!
//! Nothing here does I/O. Times are milliseconds on a monotonic clock, unless they are a `Time`.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use allot_bus_schemas::{Action, HeartbeatReply, Liveness, MarkNode, Refusal, action};
use allot_domain::{
    NodeId, State, Time, access::authenticate, heartbeats, nodes::Node, organization::ClusterRules,
};

/// Marking a node as lost can write many events, so only this many are marked in one round.
const MAX_LOST_AT_ONCE: usize = 50;

/// The lease is renewed several times a second. A gap this long means that the leader or the bus
/// was out.
const OUTAGE_MS: i64 = 3_000;

pub struct Watch {
    /// When the leader last began to listen. A node's silence before this time does not count.
    listening_since: i64,
    lease_renewed_at: i64,
    heard: BTreeMap<NodeId, LastHeartbeat>,
}

struct LastHeartbeat {
    at: i64,
    /// The agent was told to send its next heartbeat after this long.
    interval_ms: u64,
    /// The key with which the agent was signed in. The heartbeat stops counting if the node is
    /// given another one.
    login: Arc<str>,
}

/// A [`Watch`] that several threads share. Heartbeats and lease renewals are handled on other
/// threads than the writer's, so that a long scheduling pass delays neither.
#[derive(Clone)]
pub struct SharedWatch(Arc<Mutex<Watch>>);

impl SharedWatch {
    pub fn new(now: i64) -> Self {
        Self(Arc::new(Mutex::new(Watch::new(now))))
    }

    pub fn lock(&self) -> MutexGuard<'_, Watch> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Watch {
    /// The caller has just taken the lease.
    pub fn new(now: i64) -> Self {
        Self { listening_since: now, lease_renewed_at: now, heard: BTreeMap::new() }
    }

    /// Counts every node's silence from now.
    pub fn restart_clocks(&mut self, now: i64) {
        self.listening_since = now;
    }

    pub fn lease_renewed(&mut self, now: i64) {
        if !self.is_bus_up(now) {
            self.restart_clocks(now);
        }
        self.lease_renewed_at = now;
    }

    pub fn is_bus_up(&self, now: i64) -> bool {
        now - self.lease_renewed_at < OUTAGE_MS
    }

    /// Records a heartbeat, and returns the reply to send.
    ///
    /// A leader that is cut off from the log sends none, so that the agent tries another server.
    pub fn answer_heartbeat(
        &mut self,
        state: &State,
        login: &str,
        date: Time,
        now: i64,
    ) -> Option<HeartbeatReply> {
        if !self.is_bus_up(now) {
            return None;
        }
        let node = match node_of(state, login, date) {
            Ok(node) => node,
            Err(refusal) => return Some(refused_heartbeat(refusal)),
        };
        let reply = heartbeats::heartbeat_reply(state, node);
        self.hear(node, now, reply.interval_ms);
        Some(reply)
    }

    /// Records a heartbeat. `interval_ms` is how long the agent is told to wait before its next
    /// heartbeat.
    pub fn hear(&mut self, node: &Node, now: i64, interval_ms: u64) {
        self.heard
            .insert(node.id, LastHeartbeat { at: now, interval_ms, login: node.login.clone() });
    }

    /// Returns an action for each node whose liveness has changed. Each is a separate command.
    pub fn transitions(&mut self, state: &State, now: i64) -> Vec<Action> {
        self.heard
            .retain(|id, heard| state.nodes.get(id).is_some_and(|node| node.login == heard.login));
        let rules_by_cluster: BTreeMap<_, _> =
            state.clusters.keys().map(|id| (*id, ClusterRules::of(state, *id))).collect();

        let mut actions = Vec::new();
        let mut lost_nodes = 0;
        for node in state.nodes.values() {
            let Some(rules) = rules_by_cluster.get(&node.cluster) else { continue };
            let interval_ms = rules.heartbeat_ms(state.nodes.len());
            // A node also becomes ready when its agent reports the inventory, which may be before
            // the agent's first heartbeat.
            if node.ready && !self.heard.contains_key(&node.id) {
                self.hear(node, now, interval_ms);
            }
            let heard_at = self.heard_at(node.id, interval_ms);
            let was_heard_lately =
                heard_at.is_some_and(|heard_at| now - heard_at < rules.node_not_ready_after);
            let silence_ms = now - heard_at.unwrap_or(i64::MIN).max(self.listening_since);
            let is_lost = silence_ms >= rules.node_lost_after && !node.pods.is_empty();

            let liveness = if !node.ready && was_heard_lately {
                Liveness::Ready
            } else if is_lost && lost_nodes < MAX_LOST_AT_ONCE {
                lost_nodes += 1;
                Liveness::Lost
            } else if node.ready && silence_ms >= rules.node_not_ready_after {
                Liveness::Silent
            } else {
                continue;
            };
            let mark = MarkNode { node_id: node.id.0, liveness: liveness.into() };
            actions.push(action::Kind::MarkNode(mark).into());
        }
        actions
    }

    /// Returns the time from which the node's silence counts.
    ///
    /// If the cluster's timeout has been shortened since the last heartbeat, the agent is still
    /// waiting out the longer interval that it was told. The difference between the intervals does
    /// not count as silence.
    fn heard_at(&self, node: NodeId, current_interval_ms: u64) -> Option<i64> {
        let heard = self.heard.get(&node)?;
        let allowance_ms = heard.interval_ms.saturating_sub(current_interval_ms);
        Some(heard.at.saturating_add_unsigned(allowance_ms))
    }
}

fn node_of<'a>(state: &'a State, login: &str, date: Time) -> Result<&'a Node, Refusal> {
    let sender = authenticate(state, login, date)?;
    match sender.node().and_then(|id| state.nodes.get(&id)) {
        Some(node) => Ok(node),
        None => Err(Refusal::forbidden("only a node's agent sends heartbeats")),
    }
}

pub(crate) fn refused_heartbeat(refusal: Refusal) -> HeartbeatReply {
    HeartbeatReply { refusal: Some(refusal), ..HeartbeatReply::default() }
}
