//! The further networks that a workload names in its annotation, in either of the forms that Multus reads.

use std::collections::BTreeSet;

use allot_bus_schemas::{NetworkAttachment, Refusal, WorkloadSpec, keys};
use serde::Deserialize;

use crate::names::{check_count, check_node_name};

const MAX_NETWORKS: usize = 32;
const INTERFACE_BYTES: usize = 15;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Selection {
    name: String,
    #[serde(default)]
    interface: String,
    /// A node has one set of networks, so this says nothing.
    #[serde(default, rename = "namespace")]
    _namespace: String,
}

pub(super) fn networks(spec: &WorkloadSpec) -> Result<Vec<NetworkAttachment>, Refusal> {
    let stated = spec.annotations.iter().rfind(|annotation| annotation.name == keys::NETWORKS);
    let attachments = stated.map_or(Ok(Vec::new()), |stated| read(stated.value.trim()));
    attachments.map_err(|refusal| {
        Refusal::invalid(format!("{}: {}", keys::NETWORKS, refusal.message)).within("annotations")
    })
}

fn read(text: &str) -> Result<Vec<NetworkAttachment>, Refusal> {
    let pairs: Vec<(String, String)> = if text.starts_with('[') {
        let selections: Vec<Selection> = serde_json::from_str(text).map_err(|error| {
            Refusal::invalid(format!(
                "{error}; give names with commas between them, or a JSON list of objects with a name"
            ))
        })?;
        selections.into_iter().map(|selection| (selection.name, selection.interface)).collect()
    } else {
        let pair = |item: &str| {
            let (name, interface) = item.split_once('@').unwrap_or((item, ""));
            (name.rsplit('/').next().unwrap_or_default().to_owned(), interface.to_owned())
        };
        text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(pair).collect()
    };
    check_count(pairs.len(), MAX_NETWORKS, "networks")?;
    let mut taken = BTreeSet::from(["lo".to_owned(), "eth0".to_owned()]);
    let attachment = |(number, (name, interface)): (u32, (String, String))| {
        let interface = if interface.is_empty() { format!("net{number}") } else { interface };
        check_node_name(&name)?;
        if check_node_name(&interface).is_err()
            || interface.len() > INTERFACE_BYTES
            || !taken.insert(interface.clone())
        {
            return Err(Refusal::invalid(format!(
                "give each network an interface of its own, named with at most {INTERFACE_BYTES} letters and digits"
            )));
        }
        Ok(NetworkAttachment { name, interface })
    };
    (1..).zip(pairs).map(attachment).collect()
}
