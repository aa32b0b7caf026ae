//! Whose work may run as the owner of an `allot up`, who can read all of that cluster's keys.

use allot_bus_schemas::{Actor, Inventory, Refusal};

use super::Workload;
use crate::{ClusterId, State};

fn inventories(state: &State, cluster: ClusterId) -> impl Iterator<Item = &Inventory> {
    state.nodes.values().filter(move |node| node.cluster == cluster).map(|node| &*node.inventory)
}

fn trusts(inventory: &Inventory, name: &str) -> bool {
    inventory.trusted_users.iter().any(|trusted| trusted == name)
}

/// Whether this user's host processes run as the node's agent does.
pub(super) fn shares_user(inventory: &Inventory, name: &str) -> bool {
    inventory.shares_user && (inventory.trusted_users.is_empty() || trusts(inventory, name))
}

/// Refuses work that every node would turn away.
pub(super) fn check_submitter(
    state: &State,
    cluster: ClusterId,
    submitter: Actor,
) -> Result<(), Refusal> {
    let name = state.name_of(submitter);
    let mut inventories = inventories(state, cluster).peekable();
    if inventories.peek().is_some()
        && inventories.all(|node| node.refuses_untrusted && !trusts(node, &name))
    {
        return Err(Refusal::untrusted(&name));
    }
    Ok(())
}

/// Whoever enters a pod acts as its user, so only the trusted may enter the work of the trusted.
pub(crate) fn check_entry(state: &State, workload: &Workload, actor: Actor) -> Result<(), Refusal> {
    let name = state.name_of(actor);
    let would_gain = |node: &Inventory| {
        let runs_as_owner = workload.spec().image.is_empty() || node.refuses_untrusted;
        runs_as_owner && trusts(node, &workload.creator_name) && !trusts(node, &name)
    };
    if inventories(state, workload.cluster).any(would_gain) {
        return Err(Refusal::untrusted(&name));
    }
    Ok(())
}
