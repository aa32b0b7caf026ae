//! What a container runs, and in which folder. The starter carries that out.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, thread};

use allot_bus_schemas::WorkloadSpec;
use nix::{sys::stat::Mode, unistd::mkfifo};
use serde_json::Value;

use crate::pods::{secrets, shepherd::Pod};

const STARTER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/starter"));

/// In the run's folder.
pub const STARTER_FOLDER: &str = "start";

/// The starter's arguments. `image` is the engine's description, which fills the spec's gaps as the engine would.
pub fn words(spec: WorkloadSpec, image: &Value) -> Vec<String> {
    let of_image = |key: &str| serde_json::from_value::<Vec<String>>(image["Config"][key].clone()).unwrap_or_default();
    let args = if spec.command.is_empty() && spec.args.is_empty() { of_image("Cmd") } else { spec.args };
    let command = if spec.command.is_empty() { of_image("Entrypoint") } else { spec.command };
    let folders = [&spec.working_dir, image["Config"]["WorkingDir"].as_str().unwrap_or_default()];
    let folder = folders.into_iter().find(|folder| !folder.is_empty()).unwrap_or("/");
    [vec![folder.to_owned()], command, args].concat()
}

/// Returns the folder that holds it. The spec's variables reach it by a pipe, so the engine never sees or stores them.
pub fn install_starter(pod: &Pod) -> anyhow::Result<PathBuf> {
    let folder = pod.folder.path().join(STARTER_FOLDER);
    let (starter, pipe) = (folder.join("starter"), folder.join("environment"));
    fs::create_dir(&folder)?;
    fs::write(&starter, STARTER)?;
    mkfifo(&pipe, Mode::empty())?;
    for path in [&starter, &pipe, &folder] {
        fs::set_permissions(path, PermissionsExt::from_mode(0o755))?;
    }
    let entry = |(name, value): (String, Vec<u8>)| [name.as_bytes(), b"=", &value, b"\0"].concat();
    let entries: Vec<_> = secrets::environment(&pod.launch, &pod.secrets)?.into_iter().flat_map(entry).collect();
    thread::spawn(move || fs::write(pipe, entries));
    Ok(folder)
}
