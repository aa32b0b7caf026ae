//! The node's CNI networks, from the operator's folder of configurations.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use allot_bus_schemas::Finding;
use anyhow::{Context, ensure};
use serde_json::{Map, Value, json};

use super::nics::Nic;
use crate::Settings;

#[derive(Clone)]
pub struct Network {
    /// If set, each attachment takes one of the pod's NICs of this resource.
    pub resource: Option<String>,
    /// Each with the network's name and version in it.
    plugins: Vec<Map<String, Value>>,
}

pub fn find_plugin(cni_path: &str, kind: &str) -> Option<PathBuf> {
    std::env::split_paths(cni_path).map(|folder| folder.join(kind)).find(|path| path.is_file())
}

/// Those that can be used, by name, and findings on the others.
pub fn read_all(settings: &Settings) -> (BTreeMap<String, Network>, Option<Finding>) {
    let entries = fs::read_dir(&settings.networks_dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let mut paths: Vec<_> = entries
        .filter(|path| {
            path.extension()
                .is_some_and(|own| ["conf", "conflist", "json"].iter().any(|known| own == *known))
        })
        .collect();
    paths.sort();
    let (mut networks, mut problems) = (BTreeMap::new(), Vec::new());
    for path in paths {
        match read(&path, settings) {
            Ok((name, _)) if networks.contains_key(&name) => {
                problems.push(format!("{}: an earlier file has the name {name}", path.display()))
            }
            Ok((name, network)) => drop(networks.insert(name, network)),
            Err(error) => problems.push(format!("{}: {error:#}", path.display())),
        }
    }
    let remedy = "correct the file; until then, pods that name that network go to other nodes";
    (
        networks,
        (!problems.is_empty())
            .then(|| Finding::new("network-unusable", problems.join("; "), remedy)),
    )
}

fn read(path: &Path, settings: &Settings) -> anyhow::Result<(String, Network)> {
    let text = fs::read_to_string(path)?;
    let mut whole: Map<String, Value> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .context("it is no JSON object")?;
    let resource = whole
        .remove("resourceName")
        .map(serde_json::from_value::<String>)
        .transpose()
        .context("resourceName")?;
    let is_name = |name: &&str| {
        !name.is_empty()
            && name
                .chars()
                .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_.".contains(c))
    };
    let name = whole
        .get("name")
        .and_then(Value::as_str)
        .filter(is_name)
        .context("give it a name, in lower case")?
        .to_owned();
    let version = whole
        .get("cniVersion")
        .filter(|version| version.is_string())
        .context("give it a cniVersion, in quotes")?
        .clone();
    let mut plugins = match whole.remove("plugins") {
        Some(list) => serde_json::from_value(list).context("plugins")?,
        None => vec![whole],
    };
    ensure!(!plugins.is_empty(), "it has no plugin");
    for plugin in &mut plugins {
        let kind = plugin.get("type").and_then(Value::as_str).context("a plugin has no type")?;
        for kind in [kind, "loopback"]
            .into_iter()
            .chain(plugin.get("ipam").and_then(|ipam| ipam["type"].as_str()))
        {
            find_plugin(&settings.cni_path, kind)
                .with_context(|| format!("the plugin {kind} is not in {}", settings.cni_path))?;
        }
        plugin
            .extend([("name".to_owned(), json!(name)), ("cniVersion".to_owned(), version.clone())]);
    }
    if let Some(resource) = &resource {
        ensure!(
            settings.nic.iter().any(|(offered, _)| offered == resource),
            "no --nic offers {resource}"
        );
    }
    Ok((name, Network { resource, plugins }))
}

impl Network {
    /// What each of its plugins is given, in order. The NIC goes to the first, under the keys that Multus uses.
    pub fn configurations(&self, nic: Option<&Nic>) -> Vec<String> {
        let mut plugins = self.plugins.clone();
        if let Some((first, nic)) = plugins.first_mut().zip(nic) {
            if first["type"] == "host-device" && !nic.interface.is_empty() {
                first.insert("device".into(), json!(nic.interface));
            } else {
                first.extend(["deviceID", "pciBusID"].map(|key| (key.to_owned(), json!(nic.id()))));
                first.insert("runtimeConfig".into(), json!({"deviceID": nic.id()}));
            }
        }
        plugins.into_iter().map(|plugin| Value::Object(plugin).to_string()).collect()
    }
}
