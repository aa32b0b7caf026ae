//! Reads the additional networks that a workload names in an annotation.
//!
//! The annotation has either of the forms that Multus, the Kubernetes network plugin, reads: a
//! comma-separated list of `[NAMESPACE/]NAME[@INTERFACE]`, or a JSON list of objects.

use std::collections::BTreeSet;

use allot_bus_schemas::{NetworkAttachment, Refusal, WorkloadSpec, keys};
use serde::Deserialize;

use crate::names::{check_count, check_node_name};

const MAX_NETWORKS: usize = 32;

/// The longest name that Linux allows for a network interface.
const MAX_INTERFACE_BYTES: usize = 15;

/// One network in the annotation. An empty interface means that Allot chooses its name.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Selection {
    name: String,
    #[serde(default)]
    interface: String,
    /// The namespace is accepted and ignored, because a node has only one set of networks.
    #[serde(default, rename = "namespace")]
    _namespace: String,
}

pub(super) fn attachments(spec: &WorkloadSpec) -> Result<Vec<NetworkAttachment>, Refusal> {
    let annotation = spec.annotations.iter().rfind(|annotation| annotation.name == keys::NETWORKS);
    let Some(annotation) = annotation else { return Ok(Vec::new()) };
    parse(annotation.value.trim()).and_then(assign_interfaces).map_err(|refusal| {
        Refusal::invalid(format!("{}: {}", keys::NETWORKS, refusal.message)).within("annotations")
    })
}

fn parse(text: &str) -> Result<Vec<Selection>, Refusal> {
    if text.starts_with('[') {
        return serde_json::from_str(text).map_err(|error| {
            Refusal::invalid(format!(
                "{error}; give names with commas between them, or a JSON list of objects with a \
                 name"
            ))
        });
    }
    let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    Ok(items.map(parse_item).collect())
}

fn parse_item(item: &str) -> Selection {
    let (full_name, interface) = item.split_once('@').unwrap_or((item, ""));
    let (namespace, name) = full_name.rsplit_once('/').unwrap_or(("", full_name));
    Selection { name: name.into(), interface: interface.into(), _namespace: namespace.into() }
}

fn assign_interfaces(selections: Vec<Selection>) -> Result<Vec<NetworkAttachment>, Refusal> {
    check_count(selections.len(), MAX_NETWORKS, "networks")?;
    let mut taken = BTreeSet::from(["lo".to_owned(), "eth0".to_owned()]);
    let mut attachments = Vec::new();
    for (number, Selection { name, mut interface, .. }) in (1..).zip(selections) {
        if interface.is_empty() {
            interface = format!("net{number}");
        }
        check_node_name(&name)?;
        let is_valid =
            check_node_name(&interface).is_ok() && interface.len() <= MAX_INTERFACE_BYTES;
        if !is_valid || !taken.insert(interface.clone()) {
            return Err(Refusal::invalid(format!(
                "give each network an interface of its own, named with at most \
                 {MAX_INTERFACE_BYTES} letters and digits"
            )));
        }
        attachments.push(NetworkAttachment { name, interface });
    }
    Ok(attachments)
}
