//! Taking values out of an object, and naming what was not taken. Every plain value in it is text.

use allot_bus_schemas::Refusal;
use serde_json::{Map, Value};

/// If `value` is no mapping, this is `value` itself, in which nothing will be found either.
pub fn at<'a>(value: &'a mut Value, name: &str) -> &'a mut Value {
    match value {
        Value::Object(entries) => entries.entry(name).or_insert(Value::Null),
        other => other,
    }
}

pub fn take(value: &mut Value, name: &str) -> Value {
    value.get_mut(name).map(Value::take).unwrap_or_default()
}

pub fn take_text(value: &mut Value, name: &str) -> Option<String> {
    let text = value.get(name)?.as_str()?.to_owned();
    take(value, name);
    Some(text)
}

/// Each under its second name.
pub fn take_as(value: &mut Value, names: &[(&str, &str)]) -> Value {
    names
        .iter()
        .map(|(theirs, ours)| ((*ours).to_owned(), take(value, theirs)))
        .collect::<Map<_, _>>()
        .into()
}

pub fn take_all(value: &mut Value, names: &[&str]) -> Value {
    take_as(value, &names.iter().map(|name| (*name, *name)).collect::<Vec<_>>())
}

pub fn list<'a>(value: &'a mut Value, name: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    value
        .get_mut(name)
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter(|item| !item.is_null())
}

/// Says of each refusal which key it is under.
pub fn each(
    mapping: &mut Value,
    mut read: impl FnMut(&str, &mut Value) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let mut entries =
        mapping.as_object_mut().into_iter().flatten().filter(|(_, value)| !value.is_null());
    entries.try_for_each(|(name, value)| read(name, value).map_err(|refusal| refusal.within(name)))
}

/// Returns whether it was so.
pub fn take_flag(value: &mut Value, name: &str) -> bool {
    take_text(value, name).is_some_and(|text| {
        ["true", "yes", "on"].iter().any(|yes| text.trim().eq_ignore_ascii_case(yes))
    })
}

pub fn count(value: &mut Value, name: &str, usual: u32) -> Result<u32, Refusal> {
    let number = match take(value, name) {
        Value::Null => Some(usual),
        stated => {
            stated.as_str().and_then(|text| text.trim().parse().ok()).filter(|number| *number > 0)
        }
    };
    number.ok_or_else(|| Refusal::invalid("give a whole number, from 1").within(name))
}

pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::Object(entries) => entries.values().all(is_empty),
        Value::Array(items) => items.iter().all(is_empty),
        plain => plain.is_null(),
    }
}

pub fn refuse_if_stated(value: &Value, name: &str, problem: &str) -> Result<(), Refusal> {
    if is_empty(&value[name]) { Ok(()) } else { Err(Refusal::invalid(problem).within(name)) }
}

/// The paths of what `left` still has of `whole`. A part of which nothing was taken is named as one.
pub fn left_over(whole: &Value, left: &Value) -> Vec<String> {
    fn leaves(value: &Value) -> usize {
        match value {
            Value::Object(entries) => entries.values().map(leaves).sum(),
            Value::Array(items) => items.iter().map(leaves).sum(),
            plain => (!plain.is_null()).into(),
        }
    }
    fn walk(path: String, whole: &Value, left: &Value, found: &mut Vec<String>) {
        match left {
            _ if is_empty(left) => {}
            Value::Object(entries) if leaves(left) < leaves(whole) => {
                let path = |name: &str| {
                    if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") }
                };
                entries
                    .iter()
                    .for_each(|(name, inner)| walk(path(name), &whole[name], inner, found));
            }
            Value::Array(items) if leaves(left) < leaves(whole) => {
                (0..).zip(items).for_each(|(place, inner)| {
                    walk(format!("{path}[{place}]"), &whole[place], inner, found)
                });
            }
            _ => found.push(path),
        }
    }
    let mut found = Vec::new();
    walk(String::new(), whole, left, &mut found);
    found
}
