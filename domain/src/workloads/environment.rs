//! Checks a pod's environment variables. No refusal here may quote a value, since refusals are kept in the log.

use allot_bus_schemas::{EnvironmentVariable, Refusal, limits::KIB};

use super::needs::incomplete;
use crate::names::check_count;

const MAX_VARIABLES: usize = 512;

/// The kernel takes no more in one variable.
const VARIABLE_BYTES: usize = 127 * KIB;

const POD_FIELDS: [&str; 3] = ["metadata.name", "metadata.namespace", "spec.nodeName"];

pub(super) fn normalise(
    variables: &mut Vec<EnvironmentVariable>,
    warnings: &mut Vec<String>,
) -> Result<(), Refusal> {
    check_count(variables.len(), MAX_VARIABLES, "environment variables")?;
    variables.iter().try_for_each(check)?;
    let is_allots = |own: &mut EnvironmentVariable| {
        own.name == "CUDA_VISIBLE_DEVICES" || own.name.starts_with("ALLOT_")
    };
    let dropped = variables.extract_if(.., is_allots);
    warnings.extend(
        dropped.map(|own| format!("the variable {} is left out: it is Allot's to set", own.name)),
    );
    Ok(())
}

fn check(variable: &EnvironmentVariable) -> Result<(), Refusal> {
    let EnvironmentVariable { name, value, secret, config_map, pod_field_ref, sealed, .. } =
        variable;
    if name.is_empty()
        || name.len() > 253
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
    {
        return Err(Refusal::invalid(
            "a name is not valid; use 1 to 253 letters, digits and the marks _ - .",
        ));
    }
    let problem = |problem: &str| Err(Refusal::invalid(format!("{name} {problem}")));
    let sources =
        [value.is_some(), secret.is_some(), config_map.is_some(), pod_field_ref.is_some()];
    match sources.into_iter().filter(|stated| *stated).count() {
        _ if *sealed => {
            problem("was hidden where it was copied from; give its value, and remove `sealed`")
        }
        0 => Err(incomplete(format!(
            "{name} has no value; give it one, or a secret, a configMap or a podFieldRef"
        ))),
        2.. => problem("has several sources; keep one"),
        _ if value
            .as_ref()
            .is_some_and(|text| text.contains('\0') || text.len() > VARIABLE_BYTES) =>
        {
            problem("has a NUL character or is over 127 KiB; put it in a file")
        }
        _ if secret
            .iter()
            .chain(config_map)
            .any(|source| source.name.is_empty() || source.key.is_empty()) =>
        {
            Err(incomplete(format!("the source of {name} needs a name and a key; give both")))
        }
        _ if pod_field_ref
            .as_ref()
            .is_some_and(|field| !POD_FIELDS.contains(&field.path.as_str())) =>
        {
            problem(&format!("names a field that pods lack; use one of {}", POD_FIELDS.join(", ")))
        }
        _ => Ok(()),
    }
}
