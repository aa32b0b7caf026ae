//! What an agent is told in reply to a heartbeat.

use allot_bus_schemas::{Generation, HeartbeatReply};

use crate::{State, nodes::Node, organization::ClusterRules};

/// Returns the version of the node's list of pods. An agent that has a different generation must
/// fetch the list again. The incarnation in it changes when the log is restored.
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
