//! A workload's spec as a JSON tree, in which a field that is not specified is absent.
//!
//! Templates, policies and submissions are combined in this form by [`overlay`], because it can
//! treat every field alike. A path such as `compute.cpuCoreLimit` addresses one field.
//!
//! A group is a field that holds other fields, such as `compute`. An itemized list is a list whose
//! items each have a key, such as `environmentVariables`.

use allot_bus_schemas::{
    Refusal, WorkloadSpec,
    fields::{Field, SPEC, Shape},
};
use serde_json::{Map, Value};

/// An item with `exclude: true` removes the item with the same key from the layers beneath it.
pub const EXCLUDE: &str = "exclude";

/// Converts a spec to a tree. This refuses repeated keys and numbers that are not finite, because
/// [`overlay`] would hide those mistakes from the later checks.
pub fn of(spec: &WorkloadSpec) -> Result<Value, Refusal> {
    let tree = serde_json::to_value(spec).map_err(|error| Refusal::invalid(error.to_string()))?;
    check_group(SPEC, &tree)?;
    Ok(tree)
}

pub fn into_spec(tree: Value) -> Result<WorkloadSpec, Refusal> {
    serde_json::from_value(tree).map_err(|error| Refusal::invalid(error.to_string()))
}

/// Returns the fields that a group specifies, with their values, in the order of `fields`.
fn specified<'a>(
    fields: &'a [Field],
    group: &'a Value,
) -> impl Iterator<Item = (&'a Field, &'a Value)> {
    let group = group.as_object();
    fields.iter().filter_map(move |field| {
        // A group specifies few fields, so scanning its keys is quicker than hashing each name.
        let (_, value) = group?.iter().find(|(name, _)| *name == field.name)?;
        Some((field, value))
    })
}

fn check_group(fields: &[Field], group: &Value) -> Result<(), Refusal> {
    for (field, value) in specified(fields, group) {
        let checked = match field.shape {
            // JSON has no NaN or infinity, so those were converted to null.
            Shape::Number if value.is_null() => {
                Err(Refusal::invalid("it is not a finite number; give one such as 0.5"))
            }
            Shape::Group(inner) => check_group(inner, value),
            Shape::Items(item_fields) => check_unique_keys(item_fields, items(Some(value))),
            _ => Ok(()),
        };
        checked.map_err(|refusal| refusal.within(field.name))?;
    }
    Ok(())
}

fn check_unique_keys(item_fields: &[Field], items: &[Value]) -> Result<(), Refusal> {
    let mut keys: Vec<_> = items.iter().map(|item| key(item_fields, item)).collect();
    keys.sort_unstable();
    if let Some([key, _]) = keys.array_windows().find(|[a, b]| a == b) {
        return Err(Refusal::invalid(format!("{key} is listed twice; list it once")));
    }
    Ok(())
}

pub fn get<'a>(tree: &'a Value, path: &str) -> Option<&'a Value> {
    path.split('.').try_fold(tree, |inner, name| inner.get(name))
}

pub fn get_mut<'a>(tree: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    path.split('.').try_fold(tree, |inner, name| inner.get_mut(name))
}

/// Returns a tree that holds only this value, at this path.
pub fn nest(path: &str, value: Value) -> Value {
    path.rsplit('.').fold(value, |inner, name| Map::from_iter([(name.to_owned(), inner)]).into())
}

/// Whether `path` is `ancestor` or lies beneath it. Every path lies beneath the empty path.
pub fn is_within(path: &str, ancestor: &str) -> bool {
    match path.strip_prefix(ancestor) {
        Some(rest) => ancestor.is_empty() || rest.is_empty() || rest.starts_with('.'),
        None => false,
    }
}

/// Returns the elements of a list, or none if the value is absent or is not a list.
pub fn items(list: Option<&Value>) -> &[Value] {
    list.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// Returns a string without its quotes, and any other value as JSON.
pub fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Returns the key that identifies an item within its list: the first of its key fields that is
/// set. An item with no such field is identified by all of its values.
pub fn key(item_fields: &[Field], item: &Value) -> String {
    let mut key_fields = item_fields.iter().filter(|field| field.is_key);
    if let Some(key) = key_fields.find_map(|field| item.get(field.name)) {
        return text(key);
    }
    let fields = item_fields.iter().filter(|field| field.name != EXCLUDE);
    let values: Vec<_> = fields.filter_map(|field| item.get(field.name)).map(text).collect();
    format!("({})", values.join(" "))
}

pub fn is_excluded(item: &Value) -> bool {
    item[EXCLUDE] == true
}

/// Lays `top` over `base`. Whatever `top` specifies wins: groups are merged field by field,
/// itemized lists are merged item by item, and any other value is replaced.
pub fn overlay(fields: &[Field], base: &mut Value, top: &Value) {
    if !base.is_object() {
        *base = Map::new().into();
    }
    let Some(base) = base.as_object_mut() else { return };
    drop_other_choices(fields, base, top);
    // Specifying an item again brings it back, even if a lower layer excluded it.
    base.shift_remove(EXCLUDE);
    for (field, value) in specified(fields, top) {
        let base_value = base.entry(field.name).or_insert(Value::Null);
        match field.shape {
            Shape::Group(inner) => overlay(inner, base_value, value),
            Shape::Items(item_fields) => overlay_items(item_fields, base_value, items(Some(value))),
            _ => base_value.clone_from(value),
        }
    }
}

/// Some fields of a group are alternatives, such as a variable's `value` and its `secret`. If `top`
/// chooses one alternative, this removes the fields of the others from `base`.
fn drop_other_choices(fields: &[Field], base: &mut Map<String, Value>, top: &Value) {
    let chosen: Vec<_> = specified(fields, top).filter_map(|(field, _)| field.choice).collect();
    if chosen.is_empty() {
        return;
    }
    for field in fields {
        if field.choice.is_some_and(|choice| !chosen.contains(&choice)) {
            base.shift_remove(field.name);
        }
    }
}

fn overlay_items(item_fields: &[Field], base: &mut Value, top: &[Value]) {
    let mut merged = if let Value::Array(items) = base.take() { items } else { Vec::new() };
    let base_keys: Vec<_> = merged.iter().map(|item| key(item_fields, item)).collect();
    for item in top {
        let item_key = key(item_fields, item);
        match base_keys.iter().position(|base_key| *base_key == item_key) {
            Some(index) => overlay(item_fields, &mut merged[index], item),
            None => merged.push(item.clone()),
        }
    }
    *base = merged.into();
}

/// Removes every item that is marked as excluded, at any depth of groups.
pub fn drop_excluded(fields: &[Field], group: &mut Value) {
    let Some(group) = group.as_object_mut() else { return };
    for (name, value) in group {
        let Some(field) = fields.iter().find(|field| field.name == name) else { continue };
        match (field.shape, value) {
            (Shape::Group(inner), value) => drop_excluded(inner, value),
            (Shape::Items(_), Value::Array(items)) => items.retain(|item| !is_excluded(item)),
            _ => {}
        }
    }
}
