//! Finds the fields of a Kubernetes object that were not converted. The conversion removes each
//! value that it uses, so these are the fields that remain.

use serde_json::Value;

/// Returns the paths of the values that `remaining` still has, in the order of the file.
///
/// If nothing at all was taken from a mapping or a list, its path stands for all that is in it.
pub fn paths(original: &Value, remaining: &Value) -> Vec<String> {
    let mut paths = Vec::new();
    collect_paths(String::new(), original, remaining, &mut paths);
    paths
}

fn collect_paths(path: String, original: &Value, remaining: &Value, paths: &mut Vec<String>) {
    let remaining_count = count_scalars(remaining);
    if remaining_count == 0 {
        return;
    }
    if remaining_count >= count_scalars(original) {
        paths.push(path);
        return;
    }
    match (original, remaining) {
        (Value::Array(items), _) => {
            for (index, item) in items.iter().enumerate() {
                collect_paths(format!("{path}[{index}]"), item, &remaining[index], paths);
            }
        }
        // The file has a single item where a list belongs, and it was read as a list of one.
        (_, Value::Array(_)) => collect_paths(path, original, &remaining[0], paths),
        (Value::Object(fields), _) => {
            for (name, value) in fields {
                let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
                collect_paths(path, value, &remaining[name], paths);
            }
        }
        _ => paths.push(path),
    }
}

/// Whether a value has nothing in it but nulls, empty lists and empty mappings.
pub fn is_empty(value: &Value) -> bool {
    count_scalars(value) == 0
}

fn count_scalars(value: &Value) -> usize {
    match value {
        Value::Null => 0,
        Value::Object(fields) => fields.values().map(count_scalars).sum(),
        Value::Array(items) => items.iter().map(count_scalars).sum(),
        _ => 1,
    }
}
