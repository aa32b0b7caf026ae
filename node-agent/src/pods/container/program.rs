//! What a container runs, and in which folder. The starter carries that out.

use allot_bus_schemas::WorkloadSpec;
use serde_json::Value;

use crate::pods::upload;

/// `image` is the engine's description, which fills the spec's gaps as the engine would.
pub fn words(spec: WorkloadSpec, image: &Value) -> Vec<String> {
    let of_image = |key: &str| serde_json::from_value::<Vec<String>>(image["Config"][key].clone()).unwrap_or_default();
    let args = if spec.command.is_empty() && spec.args.is_empty() { of_image("Cmd") } else { spec.args };
    let command = if spec.command.is_empty() { of_image("Entrypoint") } else { spec.command };
    [command, args].concat()
}

pub fn folder(spec: &WorkloadSpec, image: &Value) -> String {
    let of_upload = if spec.upload.is_some() { upload::IN_CONTAINER } else { "" };
    let folders = [&spec.working_dir, of_upload, image["Config"]["WorkingDir"].as_str().unwrap_or_default()];
    folders.into_iter().find(|folder| !folder.is_empty()).unwrap_or("/").to_owned()
}
