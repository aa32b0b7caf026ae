//! Whether containers can be given the GPUs: that takes a CDI specification that names them, and that the engine reads.

use std::{collections::BTreeSet, fs};

use allot_bus_schemas::Finding;
use serde::Deserialize;

use super::engine::Engine;

pub const KIND: &str = "nvidia.com/gpu";
const FOLDERS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
const GENERATE: &str = "sudo nvidia-ctk cdi generate --output /etc/cdi/nvidia.yaml";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Specification {
    cdi_version: String,
    kind: String,
    devices: Vec<Named>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

/// What stands in the way, if anything.
pub fn obstacle<'a>(
    engine: &Engine,
    mut uuids: impl Iterator<Item = &'a String>,
) -> Option<Finding> {
    let finding =
        |message: String, remedy: &str| Some(Finding::new("no-container-gpus", message, remedy));
    if engine.docker && !engine.reads_cdi {
        return finding(
            "this Docker does not read CDI, so containers get no GPUs".into(),
            "use Docker 28.2 or later, or turn on its feature `cdi`",
        );
    }
    let mut named = BTreeSet::new();
    for path in FOLDERS.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path())
    {
        let text = fs::read_to_string(&path).unwrap_or_default();
        let is_read = path.extension().is_some_and(|own| own == "yaml" || own == "json");
        let Some(own) = serde_saphyr::from_str::<Specification>(&text)
            .ok()
            .filter(|own| is_read && own.kind == KIND)
        else {
            continue;
        };
        let version = (engine.major, engine.minor);
        let too_new = (version < (4, 4)
            && !["0.3.0", "0.4.0", "0.5.0"].contains(&own.cdi_version.as_str()))
            || (version < (5, 0) && text.contains("additionalGids"));
        if too_new && !engine.docker {
            let remedy = format!(
                "upgrade podman, or `{GENERATE} --feature-flag no-additional-gids-for-device-nodes`"
            );
            return finding(
                format!("{} is too new for this podman, so containers get no GPUs", path.display()),
                &remedy,
            );
        }
        named.extend(own.devices.into_iter().map(|device| device.name));
    }
    let missing = uuids.find(|uuid| !named.contains(*uuid))?;
    finding(
        format!("no CDI specification names {missing}, so containers get no GPUs"),
        &format!("run `{GENERATE}`"),
    )
}
