//! Helpers for JSON whose shape is not certain. None of them panics on an unexpected shape.

use allot_bus_schemas::{Refusal, limits::MIB};
use allot_documents::Node;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const MAX_OBJECT_BYTES: usize = MIB;

/// Returns a string, a number or a boolean as text, and anything else as an empty text. Run:ai
/// writes the same id as a number in one response and as a string in another.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(_) | Value::Bool(_) => value.to_string(),
        _ => String::new(),
    }
}

/// Returns the text of the first of these fields that has any, or else an empty text.
pub fn first_text(object: &Value, fields: &[&str]) -> String {
    let mut texts = fields.iter().map(|field| text(&object[field]));
    texts.find(|text| !text.is_empty()).unwrap_or_default()
}

/// Removes a field and returns its value, which is null if the field is not there.
pub fn take(object: &mut Value, field: &str) -> Value {
    object.as_object_mut().and_then(|fields| fields.shift_remove(field)).unwrap_or_default()
}

/// Returns a list's items. A null has none, and any other value stands for a list of one.
pub fn into_items(value: Value) -> Vec<Value> {
    match value {
        Value::Array(items) => items,
        Value::Null => Vec::new(),
        only => vec![only],
    }
}

/// Replaces anything but an object by an empty object, so that fields can be assigned to it.
pub fn into_object(value: Value) -> Value {
    if value.is_object() { value } else { Value::Object(Map::new()) }
}

/// Returns an object's fields. Any other value has none.
pub fn fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

pub fn fields_mut(value: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    value.as_object_mut().into_iter().flatten()
}

/// Removes null and empty fields at any depth. An empty `value` stays, since an environment
/// variable can be set to an empty text on purpose.
pub fn prune(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(prune),
        Value::Object(fields) => fields.retain(|name, value| {
            prune(value);
            match value {
                Value::Null => false,
                Value::String(text) => !text.is_empty() || name == "value",
                Value::Array(items) => !items.is_empty(),
                Value::Object(fields) => !fields.is_empty(),
                Value::Bool(_) | Value::Number(_) => true,
            }
        }),
        _ => {}
    }
}

pub fn child_path(parent: &str, field: &str) -> String {
    if parent.is_empty() { field.into() } else { format!("{parent}.{field}") }
}

pub fn to_node(value: &Value) -> Result<Node, Refusal> {
    if value.is_null() {
        return Err(Refusal::invalid("it is missing; save the whole object"));
    }
    let node = Node::from_json(value).map_err(|problem| problem.refusal)?;
    if node.size() > MAX_OBJECT_BYTES {
        let message = format!("it is over {} MiB; split it", MAX_OBJECT_BYTES / MIB);
        return Err(Refusal::too_large(message));
    }
    Ok(node)
}

/// Reads a typed value by the same lenient rules as the REST API does.
pub fn read<T: DeserializeOwned>(value: &Value) -> Result<T, Refusal> {
    to_node(value)?.read().map_err(|problem| problem.refusal)
}
