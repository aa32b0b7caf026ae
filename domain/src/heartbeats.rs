//! What an agent is told in reply to a heartbeat.

use allot_bus_schemas::{Generation, HeartbeatReply};

use crate::{State, nodes::Node, organization::ClusterRules};

/// Identifies the current set of the node's pods. An agent that knows another must fetch them.
pub fn generation(state: &State, node: &Node) -> Generation {
    Generation { incarnation: state.incarnation, number: node.generation }
}

pub fn heartbeat_reply(state: &State, node: &Node) -> HeartbeatReply {
    HeartbeatReply {
        generation: Some(generation(state, node)),
        report_revision: node.report_revision,
        interval_ms: interval_ms(state, node),
        refusal: None,
    }
}

/// Returns how often the node's agent should send a heartbeat.
pub fn interval_ms(state: &State, node: &Node) -> u64 {
    ClusterRules::of(state, node.cluster).heartbeat_ms(state.nodes.len())
}
