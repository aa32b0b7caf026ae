//! What a container runs. The starter carries that out.

use allot_bus_schemas::WorkloadSpec;
use serde_json::Value;

/// `image` is the engine's description, which fills the spec's gaps as the engine would.
pub fn words(spec: WorkloadSpec, image: &Value) -> Vec<String> {
    let of_image = |key: &str| {
        serde_json::from_value::<Vec<String>>(image["Config"][key].clone()).unwrap_or_default()
    };
    let args =
        if spec.command.is_empty() && spec.args.is_empty() { of_image("Cmd") } else { spec.args };
    let command = if spec.command.is_empty() { of_image("Entrypoint") } else { spec.command };
    [command, args].concat()
}
