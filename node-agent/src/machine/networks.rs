//! Reads the node's additional networks from the operator's folder of CNI configurations.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use allot_bus_schemas::Finding;
use anyhow::{Context, ensure};
use serde_json::{Map, Value, json};

use super::{nics::Nic, paths_in};
use crate::Settings;

type Object = Map<String, Value>;

#[derive(Clone)]
pub struct Network {
    /// The name of an extended resource under which `--nic` offers NICs. If this is set, attaching
    /// a pod to the network uses one of the NICs that the pod was given under that name.
    pub resource: Option<String>,
    /// The configuration of each plugin, with the network's name and CNI version filled in.
    plugins: Vec<Object>,
}

pub fn find_plugin(cni_path: &str, kind: &str) -> Option<PathBuf> {
    std::env::split_paths(cni_path).map(|folder| folder.join(kind)).find(|path| path.is_file())
}

/// Returns the usable networks by name, and one finding for all the files that are unusable.
pub fn read_all(settings: &Settings) -> (BTreeMap<String, Network>, Option<Finding>) {
    let mut paths = paths_in(&settings.networks_dir);
    paths.retain(|path| is_configuration(path));
    paths.sort();

    let mut networks = BTreeMap::new();
    let mut problems = Vec::new();
    for path in paths {
        match read(&path, settings) {
            Ok((name, _)) if networks.contains_key(&name) => {
                problems.push(format!("{}: an earlier file has the name {name}", path.display()));
            }
            Ok((name, network)) => {
                networks.insert(name, network);
            }
            Err(error) => problems.push(format!("{}: {error:#}", path.display())),
        }
    }
    if problems.is_empty() {
        return (networks, None);
    }
    let remedy = "correct the file; until then, pods that name that network go to other nodes";
    (networks, Some(Finding::new("network-unusable", problems.join("; "), remedy)))
}

fn is_configuration(path: &Path) -> bool {
    let extension = path.extension().and_then(|extension| extension.to_str());
    matches!(extension, Some("conf" | "conflist" | "json"))
}

fn is_valid_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_.".contains(c);
    !name.is_empty() && name.chars().all(is_allowed)
}

/// Reads one file, and returns the network with its name.
fn read(path: &Path, settings: &Settings) -> anyhow::Result<(String, Network)> {
    let text = fs::read_to_string(path)?;
    let without_byte_order_mark = text.trim_start_matches('\u{feff}');
    let mut file: Object =
        serde_json::from_str(without_byte_order_mark).context("it is no JSON object")?;
    let resource: Option<String> = match file.remove("resourceName") {
        Some(value) => Some(serde_json::from_value(value).context("resourceName")?),
        None => None,
    };
    let name = file.get("name").and_then(Value::as_str).filter(|name| is_valid_name(name));
    let name = name.context("give it a name, in lower case")?.to_owned();
    let version = file.get("cniVersion").filter(|version| version.is_string());
    let version = version.context("give it a cniVersion, in quotes")?.clone();

    // A file holds either a list of plugins, or the configuration of just one.
    let mut plugins = match file.remove("plugins") {
        Some(list) => serde_json::from_value(list).context("plugins")?,
        None => vec![file],
    };
    ensure!(!plugins.is_empty(), "it has no plugin");
    for plugin in &mut plugins {
        check_installed(plugin, &settings.cni_path)?;
        plugin.insert("name".to_owned(), json!(name));
        plugin.insert("cniVersion".to_owned(), version.clone());
    }
    if let Some(resource) = &resource {
        let is_offered = settings.nic.iter().any(|(offered, _)| offered == resource);
        ensure!(is_offered, "no --nic offers {resource}");
    }
    Ok((name, Network { resource, plugins }))
}

/// Checks that the node has every program that attaching a pod through this plugin runs.
fn check_installed(plugin: &Object, cni_path: &str) -> anyhow::Result<()> {
    let kind = plugin.get("type").and_then(Value::as_str).context("a plugin has no type")?;
    let mut kinds = vec![kind, "loopback"];
    if let Some(ipam_kind) = plugin.get("ipam").and_then(|ipam| ipam["type"].as_str()) {
        kinds.push(ipam_kind);
    }
    for kind in kinds {
        ensure!(find_plugin(cni_path, kind).is_some(), "the plugin {kind} is not in {cni_path}");
    }
    Ok(())
}

impl Network {
    /// Returns the configuration to give to each plugin, in order. The NIC is named to the first
    /// plugin, under the keys that Multus uses.
    pub fn configurations(&self, nic: Option<&Nic>) -> Vec<String> {
        let mut plugins = self.plugins.clone();
        if let Some(nic) = nic
            && let Some(first) = plugins.first_mut()
        {
            if first["type"] == "host-device" && !nic.interface.is_empty() {
                first.insert("device".into(), json!(nic.interface));
            } else {
                first.insert("deviceID".into(), json!(nic.id()));
                first.insert("pciBusID".into(), json!(nic.id()));
                first.insert("runtimeConfig".into(), json!({"deviceID": nic.id()}));
            }
        }
        plugins.into_iter().map(|plugin| Value::Object(plugin).to_string()).collect()
    }
}
