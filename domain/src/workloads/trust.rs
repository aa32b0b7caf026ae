//! Who may run work as the Unix user that started `allot up`.
//!
//! That user can read all the cluster's keys. An agent without root runs host processes (pods
//! without a container image) as that user. So a node with such an agent lists the users that it
//! trusts, and may refuse the work of all others.

use allot_bus_schemas::{Actor, Inventory, Refusal};

use super::Workload;
use crate::{ClusterId, State};

fn inventories(state: &State, cluster: ClusterId) -> impl Iterator<Item = &Inventory> {
    state.nodes.values().filter(move |node| node.cluster == cluster).map(|node| &*node.inventory)
}

fn trusts(node: &Inventory, user_name: &str) -> bool {
    node.trusted_users.iter().any(|trusted| trusted == user_name)
}

/// Returns whether this user's host processes run as the same Unix user as the node's agent.
pub(super) fn shares_user(node: &Inventory, user_name: &str) -> bool {
    node.shares_user && (node.trusted_users.is_empty() || trusts(node, user_name))
}

/// Refuses a submitter whose work every node of the cluster would turn away.
pub(super) fn check_submitter(
    state: &State,
    cluster: ClusterId,
    submitter: Actor,
) -> Result<(), Refusal> {
    let name = state.name_of(submitter);
    let mut nodes = inventories(state, cluster).peekable();
    if nodes.peek().is_some() && nodes.all(|node| node.refuses_untrusted && !trusts(node, &name)) {
        return Err(Refusal::untrusted(&name));
    }
    Ok(())
}

/// Checks that an actor may open an exec session in the workload. Such a session acts as the pod's
/// user, so only a trusted user may enter the work of a trusted user.
pub(crate) fn check_entry(state: &State, workload: &Workload, actor: Actor) -> Result<(), Refusal> {
    let name = state.name_of(actor);
    let would_gain_trust = |node: &Inventory| {
        let runs_as_owner = workload.spec().image.is_empty() || node.refuses_untrusted;
        runs_as_owner && trusts(node, &workload.creator_name) && !trusts(node, &name)
    };
    if inventories(state, workload.cluster).any(would_gain_trust) {
        return Err(Refusal::untrusted(&name));
    }
    Ok(())
}
