//! Checks a pod's environment variables.
//!
//! No refusal here may quote a value, because refusals are kept in the log without being encrypted.

use allot_bus_schemas::{EnvironmentVariable, limits::KIB};

use super::fault::Fault;
use crate::names::check_count;

const MAX_VARIABLES: usize = 512;
const MAX_NAME_BYTES: usize = 253;

/// Linux takes at most 128 KiB for one variable, including its name.
const MAX_VALUE_BYTES: usize = 127 * KIB;

/// The fields of a pod that a variable can take its value from, as Kubernetes names them.
const POD_FIELDS: [&str; 3] = ["metadata.name", "metadata.namespace", "spec.nodeName"];

pub(super) fn normalise(
    variables: &mut Vec<EnvironmentVariable>,
    warnings: &mut Vec<String>,
) -> Result<(), Fault> {
    check_count(variables.len(), MAX_VARIABLES, "environment variables")?;
    variables.iter().try_for_each(check)?;
    for variable in variables.extract_if(.., |variable| is_reserved(&variable.name)) {
        warnings.push(format!("the variable {} is left out: it is Allot's to set", variable.name));
    }
    Ok(())
}

fn is_reserved(name: &str) -> bool {
    name == "CUDA_VISIBLE_DEVICES" || name.starts_with("ALLOT_")
}

fn check(variable: &EnvironmentVariable) -> Result<(), Fault> {
    let EnvironmentVariable { name, value, secret, config_map, pod_field_ref, .. } = variable;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    if name.is_empty() || name.len() > MAX_NAME_BYTES || !name.chars().all(is_allowed) {
        return Err(Fault::invalid(format!(
            "a name is not valid; use 1 to {MAX_NAME_BYTES} letters, digits and the marks _ - ."
        )));
    }
    if variable.sealed {
        return Err(Fault::invalid(format!(
            "{name} was hidden where it was copied from; give its value, and remove `sealed`"
        )));
    }
    let sources =
        [value.is_some(), secret.is_some(), config_map.is_some(), pod_field_ref.is_some()];
    let source_count = sources.into_iter().filter(|is_specified| *is_specified).count();
    if source_count == 0 {
        return Err(Fault::incomplete(format!(
            "{name} has no value; give it one, or a secret, a configMap or a podFieldRef"
        )));
    }
    if source_count > 1 {
        return Err(Fault::invalid(format!("{name} has several sources; keep one")));
    }
    if let Some(value) = value
        && (value.contains('\0') || value.len() > MAX_VALUE_BYTES)
    {
        return Err(Fault::invalid(format!(
            "{name} has a NUL character or is over 127 KiB; put it in a file"
        )));
    }
    if let Some(source) = secret.as_ref().or(config_map.as_ref())
        && (source.name.is_empty() || source.key.is_empty())
    {
        return Err(Fault::incomplete(format!(
            "the source of {name} needs a name and a key; give both"
        )));
    }
    if let Some(field) = pod_field_ref
        && !POD_FIELDS.contains(&field.path.as_str())
    {
        return Err(Fault::invalid(format!(
            "{name} names a field that pods lack; use one of {}",
            POD_FIELDS.join(", ")
        )));
    }
    Ok(())
}
