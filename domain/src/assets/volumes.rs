//! Choosing where a named volume's files are. It is chosen once, and pods then go to the nodes that have those files.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{ApplyAsset, Refusal, Volume};

use crate::{ClusterId, Transaction, name_some};

pub(super) fn place(
    tx: &Transaction,
    cluster: ClusterId,
    apply: &ApplyAsset,
    old: Option<&Volume>,
) -> Result<Volume, Refusal> {
    let (state, class) = (&tx.state, &apply.storage_class);
    let named =
        (!apply.node.is_empty()).then(|| state.find_node(cluster, &apply.node)).transpose()?;
    let nodes = state.nodes.values().filter(|node| {
        node.cluster == cluster && named.as_ref().is_none_or(|own| own.id == node.id)
    });
    let offered: BTreeSet<_> = nodes.flat_map(|node| &node.inventory.storage_classes).collect();
    if let Some(old) = old {
        let stays = (class.is_empty() || *class == old.storage_class)
            && (named.is_none() || offered.contains(&(&old.storage_class, &old.file_system)));
        return stays.then(|| old.clone()).ok_or_else(|| {
            Refusal::conflict("a volume cannot move; create another, and copy its files")
        });
    }
    let classes: BTreeSet<_> = offered.iter().map(|(class, _)| *class).collect();
    let mut volumes_on = BTreeMap::<_, usize>::new();
    for volume in state.assets.values().filter_map(|asset| asset.volume.as_ref()) {
        *volumes_on.entry(&volume.file_system).or_default() += 1;
    }
    let fitting =
        offered.iter().filter(|(own, _)| *own == class || (class.is_empty() && classes.len() == 1));
    let (class, file_system) =
        fitting.min_by_key(|(_, id)| volumes_on.get(id)).ok_or_else(|| {
            let problem = match name_some(classes.iter()) {
                Some(names) => format!("name one of those that the nodes have: {names}"),
                None => {
                    "no node has one; an operator declares one with `allot agent --storage-class`"
                        .to_owned()
                }
            };
            Refusal::invalid(problem).within("storageClass")
        })?;
    // The time keeps it apart from one that had this id before the log was restored, or in another account.
    let folder = format!("{}-{}-{}", apply.name, state.next_id(), tx.time);
    Ok(Volume { storage_class: (*class).clone(), file_system: (*file_system).clone(), folder })
}
