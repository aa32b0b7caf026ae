//! A spec as JSON, in which a field that is not stated is absent.

use allot_bus_schemas::{
    Refusal, WorkloadSpec,
    fields::{Field, SPEC, Shape},
};
use serde_json::{Map, Value};

pub const EXCLUDE: &str = "exclude";

/// It refuses what laying one spec over another would hide.
pub fn of(spec: &WorkloadSpec) -> Result<Value, Refusal> {
    let tree = serde_json::to_value(spec).unwrap_or_default();
    check(SPEC, &tree).map(|()| tree)
}

/// In the order of the fields. A group states few of them, so comparing names is quicker than hashing each field's.
fn stated<'a>(
    fields: &'a [Field],
    group: &'a Value,
) -> impl Iterator<Item = (&'a Field, &'a Value)> {
    let group = group.as_object().filter(|group| !group.is_empty());
    fields.iter().filter_map(move |field| {
        Some((field, group?.iter().find(|(name, _)| *name == field.name)?.1))
    })
}

fn check(fields: &[Field], group: &Value) -> Result<(), Refusal> {
    for (field, value) in stated(fields, group) {
        let checked = match field.shape {
            Shape::Number if value.is_null() => {
                Err(Refusal::invalid("it is no number; give one such as 0.5"))
            }
            Shape::Group(inner) => check(inner, value),
            Shape::Items(inner) => {
                let mut keys: Vec<_> =
                    items(Some(value)).iter().map(|item| key(inner, item)).collect();
                keys.sort_unstable();
                let twice = keys.array_windows().find(|[a, b]| a == b);
                twice.map_or(Ok(()), |[key, _]| {
                    Err(Refusal::invalid(format!("{key} is listed twice; list it once")))
                })
            }
            _ => Ok(()),
        };
        checked.map_err(|refusal| refusal.within(field.name))?;
    }
    Ok(())
}

pub fn into_spec(tree: Value) -> Result<WorkloadSpec, Refusal> {
    serde_json::from_value(tree).map_err(|error| Refusal::invalid(error.to_string()))
}

pub fn get<'a>(tree: &'a Value, path: &str) -> Option<&'a Value> {
    path.split('.').try_fold(tree, |inner, name| inner.get(name))
}

pub fn get_mut<'a>(tree: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    path.split('.').try_fold(tree, |inner, name| inner.get_mut(name))
}

/// A tree that has only this.
pub fn with(path: &str, value: Value) -> Value {
    path.rsplit('.').fold(value, |inner, name| Map::from_iter([(name.to_owned(), inner)]).into())
}

pub fn items(list: Option<&Value>) -> &[Value] {
    list.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// An item without one is known by all that it says.
pub fn key(fields: &[Field], item: &Value) -> String {
    let stated = fields.iter().filter(|field| field.is_key).find_map(|field| item.get(field.name));
    let whole = || {
        let parts = fields
            .iter()
            .filter(|field| field.name != EXCLUDE)
            .filter_map(|field| item.get(field.name));
        format!("({})", parts.map(text).collect::<Vec<_>>().join(" "))
    };
    stated.map_or_else(whole, text)
}

pub fn is_excluded(item: &Value) -> bool {
    item[EXCLUDE] == true
}

/// What `top` states wins, field by field and item by item.
pub fn overlay(fields: &[Field], base: &mut Value, top: &Value) {
    if !base.is_object() {
        *base = Map::new().into();
    }
    let Some(base) = base.as_object_mut() else { return };
    let stated = || stated(fields, top);
    if stated().any(|(field, _)| field.choice.is_some()) {
        let is_other = |field: &&Field| {
            field.choice.is_some() && stated().all(|(own, _)| own.choice != field.choice)
        };
        fields.iter().filter(is_other).for_each(|field| drop(base.shift_remove(field.name)));
    }
    base.shift_remove(EXCLUDE);
    for (field, value) in stated() {
        let below = base.entry(field.name).or_insert(Value::Null);
        match field.shape {
            Shape::Group(inner) => overlay(inner, below, value),
            Shape::Items(inner) => overlay_items(inner, below, items(Some(value))),
            _ => below.clone_from(value),
        }
    }
}

fn overlay_items(fields: &[Field], base: &mut Value, top: &[Value]) {
    let mut all = if let Value::Array(all) = base.take() { all } else { Vec::new() };
    let keys: Vec<_> = all.iter().map(|item| key(fields, item)).collect();
    for item in top {
        let own = key(fields, item);
        match keys.iter().position(|other| *other == own) {
            Some(place) => overlay(fields, &mut all[place], item),
            None => all.push(item.clone()),
        }
    }
    *base = all.into();
}

pub fn drop_excluded(fields: &[Field], group: &mut Value) {
    for (name, value) in group.as_object_mut().into_iter().flatten() {
        match (fields.iter().find(|field| field.name == name).map(|field| field.shape), value) {
            (Some(Shape::Group(inner)), value) => drop_excluded(inner, value),
            (Some(Shape::Items(_)), Value::Array(all)) => all.retain(|item| !is_excluded(item)),
            _ => {}
        }
    }
}
