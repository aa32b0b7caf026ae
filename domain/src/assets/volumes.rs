//! Choosing where a named volume's files are kept.
//!
//! Each node offers storage classes, and each class is on a file system that may be local to the
//! node or shared by many. A volume gets a folder on one file system when it is created, and never
//! moves. Its pods are then placed only on nodes that have that file system.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{ApplyAsset, Refusal, Volume};

use crate::{ClusterId, State, Transaction, names::list_first_names};

/// A storage class on one file system.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Offer<'a> {
    class: &'a str,
    file_system: &'a str,
}

/// Returns the location for a new volume. For an existing one, `old`, this only checks that `apply`
/// does not ask for another location.
pub(super) fn choose_location(
    tx: &Transaction,
    cluster: ClusterId,
    apply: &ApplyAsset,
    old: Option<&Volume>,
) -> Result<Volume, Refusal> {
    let offers = offers(&tx.state, cluster, &apply.node)?;
    if let Some(old) = old {
        let current = Offer { class: &old.storage_class, file_system: &old.file_system };
        let keeps_class = apply.storage_class.is_empty() || apply.storage_class == current.class;
        let keeps_node = apply.node.is_empty() || offers.contains(&current);
        if !(keeps_class && keeps_node) {
            let problem = "a volume cannot move; create another, and copy its files";
            return Err(Refusal::conflict(problem));
        }
        return Ok(old.clone());
    }
    let offer = least_used(&tx.state, &offers, &apply.storage_class)?;
    Ok(Volume {
        storage_class: offer.class.to_owned(),
        file_system: offer.file_system.to_owned(),
        // Ids are reused after the log is restored, and by other accounts on the same storage.
        // Adding the time keeps two volumes with the same id from sharing a folder.
        folder: format!("{}-{}-{}", apply.name, tx.state.next_id(), tx.time),
    })
}

/// Returns what the named node offers, or what the whole cluster offers if the name is empty.
fn offers<'a>(
    state: &'a State,
    cluster: ClusterId,
    node_name: &str,
) -> Result<BTreeSet<Offer<'a>>, Refusal> {
    let only_node =
        if node_name.is_empty() { None } else { Some(state.find_node(cluster, node_name)?.id) };
    let mut offers = BTreeSet::new();
    for node in state.nodes.values() {
        if node.cluster == cluster && only_node.is_none_or(|id| id == node.id) {
            for (class, file_system) in &node.inventory.storage_classes {
                offers.insert(Offer { class, file_system });
            }
        }
    }
    Ok(offers)
}

/// Picks the file system of this class that has the fewest volumes. The class may be left empty if
/// only one is on offer.
fn least_used<'a>(
    state: &State,
    offers: &BTreeSet<Offer<'a>>,
    class: &str,
) -> Result<Offer<'a>, Refusal> {
    let mut volume_counts = BTreeMap::<&str, usize>::new();
    for volume in state.assets.values().filter_map(|asset| asset.volume.as_ref()) {
        *volume_counts.entry(&volume.file_system).or_default() += 1;
    }
    let classes: BTreeSet<_> = offers.iter().map(|offer| offer.class).collect();
    let any_class = class.is_empty() && classes.len() == 1;
    let candidates = offers.iter().filter(|offer| any_class || offer.class == class);
    if let Some(offer) = candidates.min_by_key(|offer| volume_counts.get(offer.file_system)) {
        return Ok(*offer);
    }
    let problem = match list_first_names(classes.iter()) {
        Some(names) => format!("name one of the storage classes that the nodes have: {names}"),
        None => "no node has a storage class; an operator declares one with `allot agent \
             --storage-class`"
            .into(),
    };
    Err(Refusal::invalid(problem).within("storageClass"))
}
