//! Takes in the inventory that a node's agent reports: its GPUs, CPUs, memory and features.
//!
//! An agent is not trusted, so its report is checked and its free text is truncated. The report is
//! then compared with the stored inventory, and only the differences become events. Pods on a GPU
//! that has failed or disappeared are evicted.

use std::{collections::BTreeSet, net::IpAddr};

use allot_bus_schemas::{
    EvictionRule, Gpu, GpuChange, GpuCondition, Inventory, NodeInventoried, Refusal, Withholding,
    change::Kind, keys::HARDWARE_PREFIX, limits::OTHER_ADDRESSES, units::MAX_BYTES,
};

use super::{Node, configure::MAX_LABELS};
use crate::{
    NodeId, Transaction,
    names::{check_count, check_label, check_label_key, shorten_to_line, tidy_finding},
    workloads::{displace_from, read_allowed},
};

const MAX_GPUS: usize = 256;

/// The most findings (problems, each with a remedy) that a node reports. Its networks and storage
/// classes have the same bound.
const MAX_FINDINGS: usize = 64;

/// The most GPUs over a node's life. Replaced GPUs count, because a GPU's number is never reused.
const MAX_GPUS_EVER: usize = 4_096;

pub(crate) fn report(
    tx: &mut Transaction,
    id: NodeId,
    inventory: &Inventory,
) -> Result<(), Refusal> {
    check_inventory(inventory)?;
    let node = tx.state.node(id)?.clone();
    let mut inventory = inventory.clone();
    if inventory.gpus_unknown {
        inventory.gpus_unknown = false;
        carry_over_gpus(&node.inventory, &mut inventory);
    }
    inventory.allow = read_allowed(&inventory.allow)?;
    for finding in inventory.findings.iter_mut().chain(&mut inventory.lacks) {
        tidy_finding(finding);
    }
    number_gpus(&node, &mut inventory.gpus)?;

    let gpu_events = take_condition_changes(&node, &mut inventory.gpus);
    let mut events = Vec::new();
    if inventory != *node.inventory {
        let inventoried = NodeInventoried { node_id: id.0, inventory: Some(inventory) };
        events.push(Kind::NodeInventoried(inventoried));
    }
    events.extend(gpu_events);
    if !events.is_empty() {
        for event in events {
            tx.emit(event)?;
        }
        evict_from_unusable_gpus(tx, id)?;
    }
    if !node.ready {
        tx.emit(Kind::NodeReady(id.into()))?;
    }
    Ok(())
}

/// Keeps the stored GPUs and hardware labels when the agent cannot reach the driver. The GPUs are
/// withheld from new pods, but the pods that are on them are not evicted.
fn carry_over_gpus(old: &Inventory, new: &mut Inventory) {
    new.labels = old.labels.clone();
    new.gpus = old.gpus.clone();
    for gpu in &mut new.gpus {
        gpu.withheld.get_or_insert_with(|| Withholding {
            condition: GpuCondition::DriverSilent.into(),
            message: "the driver does not answer".to_owned(),
        });
    }
}

/// Gives each known GPU the number that its UUID has always had, and each new GPU the next number.
/// Then sorts by number, because the driver may list the GPUs in another order after a reboot.
fn number_gpus(node: &Node, gpus: &mut [Gpu]) -> Result<(), Refusal> {
    let mut next_number = node.gpu_uuids.len();
    for gpu in gpus.iter_mut() {
        if let Some(number) = node.gpu_uuids.iter().position(|uuid| **uuid == gpu.uuid) {
            gpu.number = number as u32;
        } else {
            gpu.number = next_number as u32;
            next_number += 1;
        }
    }
    gpus.sort_by_key(|gpu| gpu.number);
    let what = "GPUs over this node's life (delete the node and enroll it again)";
    check_count(next_number, MAX_GPUS_EVER, what)
}

/// Resets each GPU's condition to the stored one, and returns an event for each that was reported
/// differently. The history thus shows a fault as an event, not as a detail of a new inventory.
fn take_condition_changes(node: &Node, gpus: &mut [Gpu]) -> Vec<Kind> {
    let mut events = Vec::new();
    for gpu in gpus {
        let mut withheld = gpu.withheld.take();
        if let Some(withheld) = &mut withheld {
            shorten_to_line(&mut withheld.message);
        }
        gpu.withheld = node.gpu(gpu.number).and_then(|stored| stored.withheld.clone());
        if withheld != gpu.withheld {
            let event = if withheld.is_some() { Kind::GpuWithheld } else { Kind::GpuRestored };
            events.push(event(GpuChange { node_id: node.id.0, uuid: gpu.uuid.clone(), withheld }));
        }
    }
    events
}

/// Evicts the pods whose GPU is faulty, or is no longer in the node.
fn evict_from_unusable_gpus(tx: &mut Transaction, id: NodeId) -> Result<(), Refusal> {
    let node = tx.state.node(id)?.clone();
    let is_faulty = |gpu: &Gpu| {
        gpu.withheld.as_ref().is_some_and(|withheld| withheld.condition() == GpuCondition::Faulty)
    };
    displace_from(tx, id, EvictionRule::GpuFault, |_, pod| {
        pod.gpus.iter().filter_map(|number| node.gpu(*number)).any(is_faulty)
    })?;
    displace_from(tx, id, EvictionRule::Interrupted, |_, pod| {
        pod.gpus.iter().any(|number| node.gpu(*number).is_none())
    })?;
    Ok(())
}

fn check_inventory(inventory: &Inventory) -> Result<(), Refusal> {
    check_lengths(inventory)?;
    check_addresses(inventory)?;
    check_labels(inventory)?;
    check_gpus(&inventory.gpus)?;
    let mut amounts = vec![inventory.memory_bytes, inventory.cpu_millicores];
    amounts.extend(inventory.gpus.iter().map(|gpu| gpu.memory_bytes));
    amounts.extend(inventory.extended_resources.values());
    if amounts.iter().any(|amount| *amount > MAX_BYTES) {
        return Err(Refusal::invalid("an amount is beyond 2^60; report what the node really has"));
    }
    Ok(())
}

fn check_lengths(inventory: &Inventory) -> Result<(), Refusal> {
    check_count(inventory.gpus.len(), MAX_GPUS, "GPUs in one node")?;
    for count in
        [inventory.labels.len(), inventory.extended_resources.len(), inventory.features.len()]
    {
        check_count(count, MAX_LABELS, "labels, resources or features on one node")?;
    }
    for count in [
        inventory.networks.len(),
        inventory.storage_classes.len(),
        inventory.findings.len(),
        inventory.lacks.len(),
    ] {
        check_count(count, MAX_FINDINGS, "networks, storage classes or findings on one node")?;
    }
    check_count(inventory.other_addresses.len(), OTHER_ADDRESSES, "addresses of one node")?;
    check_count(inventory.trusted_users.len(), MAX_LABELS, "trusted users")
}

/// Accepts only IP addresses, because other nodes put them into variables and command lines.
fn check_addresses(inventory: &Inventory) -> Result<(), Refusal> {
    let is_ip_address = |text: &String| text.parse::<IpAddr>().is_ok();
    if !inventory.other_addresses.iter().all(is_ip_address) {
        return Err(Refusal::invalid("give only IP addresses").within("otherAddresses"));
    }
    if !inventory.address.is_empty() && !is_ip_address(&inventory.address) {
        return Err(Refusal::invalid("give an IP address").within("address"));
    }
    Ok(())
}

/// Checks the labels, and the other names that must have the form of a label's key.
fn check_labels(inventory: &Inventory) -> Result<(), Refusal> {
    for (key, value) in &inventory.labels {
        check_label(key, value)?;
    }
    // Labels steer workloads to nodes. An agent that could claim any label could draw other teams'
    // workloads to its node.
    if let Some(key) = inventory.labels.keys().find(|key| !key.starts_with(HARDWARE_PREFIX)) {
        return Err(Refusal::forbidden(format!(
            "an agent reports only labels that start with {HARDWARE_PREFIX}; an administrator can \
             set {key} with `allot node label`"
        )));
    }
    let resources = inventory.extended_resources.keys();
    for name in resources.chain(&inventory.features).chain(&inventory.networks) {
        check_label_key(name)?;
    }
    for (class, file_system) in &inventory.storage_classes {
        check_label_key(class)?;
        check_label_key(file_system)?;
    }
    Ok(())
}

fn check_gpus(gpus: &[Gpu]) -> Result<(), Refusal> {
    let mut uuids = BTreeSet::new();
    for gpu in gpus {
        check_label(&gpu.uuid, &gpu.model).map_err(|refusal| refusal.within("gpus"))?;
        check_label(&gpu.uuid, &gpu.mig_profile).map_err(|refusal| refusal.within("gpus"))?;
        if !uuids.insert(&gpu.uuid) || gpu.memory_bytes == 0 {
            return Err(Refusal::invalid(format!(
                "GPU {} is listed twice or has no memory; report each once, with its memory",
                gpu.uuid
            )));
        }
    }
    Ok(())
}
