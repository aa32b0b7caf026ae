//! Checks whether containers can be given the GPUs. That takes a Container Device Interface (CDI)
//! specification which names each GPU, and which the container engine can read.

use std::{collections::BTreeSet, fs};

use allot_bus_schemas::Finding;
use serde::Deserialize;

use super::{engine::Engine, paths_in};

pub const KIND: &str = "nvidia.com/gpu";
const FOLDERS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
const GENERATE_COMMAND: &str = "sudo nvidia-ctk cdi generate --output /etc/cdi/nvidia.yaml";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Specification {
    cdi_version: String,
    kind: String,
    devices: Vec<Device>,
}

#[derive(Deserialize)]
struct Device {
    name: String,
}

/// Returns why containers cannot be given the GPUs with these UUIDs, if they cannot.
pub fn find_problem<'a>(
    engine: &Engine,
    mut uuids: impl Iterator<Item = &'a String>,
) -> Option<Finding> {
    if engine.docker && !engine.reads_cdi {
        let remedy = "use Docker 28.2 or later, or turn on its feature `cdi`";
        return Some(finding("this Docker does not read CDI", remedy));
    }
    let mut named = BTreeSet::new();
    for path in FOLDERS.iter().flat_map(paths_in) {
        if !path.extension().is_some_and(|extension| extension == "yaml" || extension == "json") {
            continue;
        }
        let Ok(text) = fs::read_to_string(&path) else { continue };
        let Ok(specification) = serde_saphyr::from_str::<Specification>(&text) else { continue };
        if specification.kind != KIND {
            continue;
        }
        if !engine.docker && is_too_new_for_podman(engine, &specification, &text) {
            let cause = format!("{} is too new for this podman", path.display());
            let remedy = format!(
                "upgrade podman, or \
                 `{GENERATE_COMMAND} --feature-flag no-additional-gids-for-device-nodes`"
            );
            return Some(finding(&cause, &remedy));
        }
        named.extend(specification.devices.into_iter().map(|device| device.name));
    }
    let missing = uuids.find(|uuid| !named.contains(*uuid))?;
    let cause = format!("no CDI specification names {missing}");
    Some(finding(&cause, &format!("run `{GENERATE_COMMAND}`")))
}

fn is_too_new_for_podman(podman: &Engine, specification: &Specification, text: &str) -> bool {
    let podman_version = (podman.major, podman.minor);
    let is_old_format = ["0.3.0", "0.4.0", "0.5.0"].contains(&specification.cdi_version.as_str());
    (podman_version < (4, 4) && !is_old_format)
        || (podman_version < (5, 0) && text.contains("additionalGids"))
}

fn finding(cause: &str, remedy: &str) -> Finding {
    Finding::new("no-container-gpus", format!("{cause}, so containers get no GPUs"), remedy)
}
