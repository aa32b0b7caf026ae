//! Which agents have fallen silent. Only the transitions become commands, and so events.

use std::{collections::BTreeMap, sync::Arc};

use allot_bus_schemas::{Action, Liveness, MarkNode, action, limits::HEARTBEAT_MS};
use allot_domain::{NodeId, State, nodes::Node, organization::ClusterRules};

/// Giving up a node can write many events, so few go in one command.
const LOST_AT_ONCE: usize = 50;

/// Times are milliseconds on a clock that never jumps.
pub struct Watch {
    /// Silence counts from here at the earliest.
    listening_since: i64,
    /// With the login that was heard, which says nothing for a node that has been given another.
    heard: BTreeMap<NodeId, (i64, Arc<str>)>,
}

/// What an agent waits beyond the usual is no silence. One that gets no answer tries again at the usual interval.
fn silent_from(time: i64, interval_ms: u64) -> i64 {
    time.saturating_add_unsigned(interval_ms.saturating_sub(HEARTBEAT_MS))
}

impl Watch {
    pub fn new(now: i64) -> Self {
        Self { listening_since: now, heard: BTreeMap::new() }
    }

    /// After an outage of the bus or of the leader itself, nobody's silence says anything about their node.
    pub fn restart_clocks(&mut self, now: i64) {
        self.listening_since = now;
    }

    /// The interval is the one that the agent is told, which stands even if the cluster's patience is cut meanwhile.
    pub fn hear(&mut self, node: &Node, now: i64, interval_ms: u64) {
        self.heard.insert(node.id, (silent_from(now, interval_ms), node.login.clone()));
    }

    /// Each action is for a command of its own.
    pub fn transitions(&mut self, state: &State, now: i64) -> Vec<Action> {
        self.heard
            .retain(|id, (_, login)| state.nodes.get(id).is_some_and(|node| node.login == *login));
        let rules: BTreeMap<_, _> =
            state.clusters.keys().map(|id| (*id, ClusterRules::of(state, *id))).collect();
        let mut lost = 0;
        let transition = |node: &Arc<Node>| {
            let rules = rules.get(&node.cluster)?;
            let interval_ms = rules.heartbeat_ms(state.nodes.len());
            // A node that has only just reported may not have sent a heartbeat yet.
            if node.ready {
                self.heard
                    .entry(node.id)
                    .or_insert_with(|| (silent_from(now, interval_ms), node.login.clone()));
            }
            let heard = self.heard.get(&node.id).map(|(time, _)| *time);
            let silence =
                now - heard.unwrap_or(i64::MIN).max(silent_from(self.listening_since, interval_ms));
            let liveness = if !node.ready
                && heard.is_some_and(|heard| now - heard < rules.node_not_ready_after)
            {
                Liveness::Ready
            } else if silence >= rules.node_lost_after
                && !node.pods.is_empty()
                && lost < LOST_AT_ONCE
            {
                lost += 1;
                Liveness::Lost
            } else if silence >= rules.node_not_ready_after && node.ready {
                Liveness::Silent
            } else {
                return None;
            };
            Some(
                action::Kind::MarkNode(MarkNode { node_id: node.id.0, liveness: liveness.into() })
                    .into(),
            )
        };
        state.nodes.values().filter_map(transition).collect()
    }
}
