//! What is learned about a node: its agent's inventory, and whether the agent is still heard from.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    EndCause, EvictionRule, Gpu, GpuChange, GpuCondition, Inventory, Liveness, MarkNode,
    NodeInventoried, PodEnd, PodReport, Refusal, Withholding, change::Kind, keys::HARDWARE_PREFIX,
    units::MAX_BYTES,
};

use super::configure::MAX_LABELS;
use crate::{
    NodeId, Transaction,
    names::{check_count, check_label, check_label_key, tidy, tidy_finding},
    workloads::{self, displace_from, read_allowed},
};

const MAX_GPUS: usize = 256;
const MAX_FINDINGS: usize = 64;

/// Counting those that have been replaced, since numbers are never used again.
const MAX_GPUS_EVER: usize = 4_096;

pub(crate) fn report(
    tx: &mut Transaction,
    id: NodeId,
    inventory: &Inventory,
) -> Result<(), Refusal> {
    check_inventory(inventory)?;
    // Other nodes put it in variables and in commands.
    if !inventory.address.is_empty() && inventory.address.parse::<core::net::IpAddr>().is_err() {
        return Err(Refusal::invalid("give an IP address").within("address"));
    }
    let node = tx.state.node(id)?.clone();
    let mut inventory = inventory.clone();
    if std::mem::take(&mut inventory.gpus_unknown) {
        carry_over_gpus(&node.inventory, &mut inventory);
    }
    inventory.allow = read_allowed(&inventory.allow)?;
    inventory.findings.iter_mut().chain(&mut inventory.lacks).for_each(tidy_finding);
    let mut known = node.gpu_uuids.len();
    for gpu in &mut inventory.gpus {
        let number =
            node.gpu_uuids.iter().position(|uuid| **uuid == gpu.uuid).unwrap_or_else(|| {
                known += 1;
                known - 1
            });
        gpu.number = number as u32;
    }
    check_count(
        known,
        MAX_GPUS_EVER,
        "GPUs over this node's life (delete the node and enroll it again)",
    )?;
    // The driver may list the same GPUs in another order after a reboot.
    inventory.gpus.sort_by_key(|gpu| gpu.number);

    // A change of condition gets an event of its own, rather than hiding in a new inventory.
    let mut changes = Vec::new();
    for gpu in &mut inventory.gpus {
        let before = node.gpu(gpu.number).and_then(|old| old.withheld.clone());
        let mut withheld = std::mem::replace(&mut gpu.withheld, before);
        withheld.iter_mut().for_each(|withheld| tidy(&mut withheld.message));
        if withheld != gpu.withheld {
            let event = if withheld.is_some() { Kind::GpuWithheld } else { Kind::GpuRestored };
            changes.push(event(GpuChange { node_id: id.0, uuid: gpu.uuid.clone(), withheld }));
        }
    }
    if inventory != *node.inventory {
        changes.insert(
            0,
            Kind::NodeInventoried(NodeInventoried { node_id: id.0, inventory: Some(inventory) }),
        );
    }
    if !changes.is_empty() {
        changes.into_iter().try_for_each(|change| tx.emit(change))?;
        displace_from_gpus(tx, id)?;
    }
    if !node.ready {
        tx.emit(Kind::NodeReady(id.into()))?;
    }
    Ok(())
}

fn carry_over_gpus(old: &Inventory, new: &mut Inventory) {
    let message = "the driver does not answer".to_owned();
    let silent = Withholding { condition: GpuCondition::DriverSilent.into(), message };
    let withheld = |gpu: &Gpu| Gpu {
        withheld: gpu.withheld.clone().or_else(|| Some(silent.clone())),
        ..gpu.clone()
    };
    (new.gpus, new.labels) = (old.gpus.iter().map(withheld).collect(), old.labels.clone());
}

fn displace_from_gpus(tx: &mut Transaction, id: NodeId) -> Result<(), Refusal> {
    let node = tx.state.node(id)?.clone();
    let is_faulty = |gpu: &Gpu| {
        gpu.withheld.as_ref().is_some_and(|withheld| withheld.condition() == GpuCondition::Faulty)
    };
    displace_from(tx, id, EvictionRule::GpuFault, |_, pod| {
        pod.gpus.iter().filter_map(|gpu| node.gpu(*gpu)).any(is_faulty)
    })?;
    displace_from(tx, id, EvictionRule::Interrupted, |_, pod| {
        pod.gpus.iter().any(|gpu| node.gpu(*gpu).is_none())
    })
    .map(drop)
}

fn check_inventory(inventory: &Inventory) -> Result<(), Refusal> {
    check_count(inventory.gpus.len(), MAX_GPUS, "GPUs in one node")?;
    let entries = inventory
        .labels
        .len()
        .max(inventory.extended_resources.len())
        .max(inventory.features.len());
    check_count(entries, MAX_LABELS, "labels, resources or features on one node")?;
    check_count(
        inventory
            .networks
            .len()
            .max(inventory.findings.len().max(inventory.lacks.len()))
            .max(inventory.storage_classes.len()),
        MAX_FINDINGS,
        "networks, storage classes or findings on one node",
    )?;
    check_count(
        inventory.other_addresses.len(),
        allot_bus_schemas::limits::OTHER_ADDRESSES,
        "addresses of one node",
    )?;
    if inventory.other_addresses.iter().any(|address| address.parse::<std::net::IpAddr>().is_err())
    {
        return Err(Refusal::invalid("give only IP addresses").within("otherAddresses"));
    }
    check_count(inventory.trusted_users.len(), MAX_LABELS, "trusted users")?;
    inventory.labels.iter().try_for_each(|(key, value)| check_label(key, value))?;
    // Labels steer work to a node, so an agent that could claim any would draw other teams' work to itself.
    if let Some(key) = inventory.labels.keys().find(|key| !key.starts_with(HARDWARE_PREFIX)) {
        return Err(Refusal::forbidden(format!(
            "an agent reports only labels that start with {HARDWARE_PREFIX}; an administrator can set {key} with `allot node label`"
        )));
    }
    inventory
        .extended_resources
        .keys()
        .chain(&inventory.features)
        .chain(&inventory.networks)
        .chain(inventory.storage_classes.iter().flat_map(|(class, id)| [class, id]))
        .try_for_each(|key| check_label_key(key))?;

    let mut uuids = BTreeSet::new();
    for gpu in &inventory.gpus {
        check_label(&gpu.uuid, &gpu.model).map_err(|refusal| refusal.within("gpus"))?;
        check_label(&gpu.uuid, &gpu.mig_profile).map_err(|refusal| refusal.within("gpus"))?;
        if !uuids.insert(&gpu.uuid) || gpu.memory_bytes == 0 {
            return Err(Refusal::invalid(format!(
                "GPU {} is listed twice or has no memory; report each once, with its memory",
                gpu.uuid
            )));
        }
    }
    let sizes = inventory
        .gpus
        .iter()
        .map(|gpu| &gpu.memory_bytes)
        .chain(inventory.extended_resources.values());
    if sizes
        .chain([&inventory.memory_bytes, &inventory.cpu_millicores])
        .any(|size| *size > MAX_BYTES)
    {
        return Err(Refusal::invalid("an amount is beyond 2^60; report what the node really has"));
    }
    Ok(())
}

pub(crate) fn mark(tx: &mut Transaction, mark: &MarkNode) -> Result<(), Refusal> {
    // It may have been deleted while this waited its turn.
    let Some(node) = tx.state.nodes.get(&NodeId(mark.node_id)).cloned() else { return Ok(()) };
    let ready = mark.liveness() == Liveness::Ready;
    if ready != node.ready {
        tx.emit(if ready {
            Kind::NodeReady(node.id.into())
        } else {
            Kind::NodeNotReady(node.id.into())
        })?;
    }
    if mark.liveness() == Liveness::Lost {
        give_up_pods(tx, node.id)?;
    }
    Ok(())
}

/// Ends the node's pods in the log. They may still run; the agent stops them when it is next heard from.
pub(super) fn give_up_pods(tx: &mut Transaction, id: NodeId) -> Result<(), Refusal> {
    displace_from(tx, id, EvictionRule::NodeLost, |_, _| true)?;
    let runs: Vec<_> =
        tx.state.pods_on(tx.state.node(id)?).map(|(workload, pod)| workload.run_of(pod)).collect();
    for run in runs {
        let end = Some(PodEnd { cause: EndCause::Lost.into(), ..PodEnd::default() });
        workloads::record_report(
            tx,
            id,
            &PodReport { run: Some(run), end, ..PodReport::default() },
        )?;
    }
    Ok(())
}
