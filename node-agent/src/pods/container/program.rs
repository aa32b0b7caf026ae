//! What a container runs, and in which folder. The starter carries that out.

use std::{fs, io, os::unix::fs::PermissionsExt, path::PathBuf};

use allot_bus_schemas::WorkloadSpec;
use serde_json::Value;

use crate::pods::folder::Folder;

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

/// Returns the folder that holds it.
pub fn install_starter(run: &Folder) -> io::Result<PathBuf> {
    let folder = run.path().join(STARTER_FOLDER);
    fs::create_dir(&folder)?;
    fs::write(folder.join("starter"), STARTER)?;
    for path in [&folder.join("starter"), &folder] {
        fs::set_permissions(path, PermissionsExt::from_mode(0o755))?;
    }
    Ok(folder)
}
