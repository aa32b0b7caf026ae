//! The values in a policy: reading them by their fields' shapes, and comparing them.

use allot_bus_schemas::{
    Refusal,
    fields::{Field, Shape},
    split_words,
    units::{self, GPU},
};
use serde_json::{Map, Value, json};

use super::tree;

/// Amounts of every shape are compared in millionths.
pub const ONE: u128 = GPU as u128;

/// Other spellings that Run:ai's manual has.
const ALIASES: [(&str, &str); 4] = [
    ("gpuDeviceRequest", "gpuDevicesRequest"),
    ("configMapVolumes", "configMapVolume"),
    ("nfsServer", "server"),
    ("secretName", "passwordSecret"),
];

/// Run:ai's fields that no workload here can have. A policy that names one still loads.
const LACKING: &str = "ephemeral mountPropagation mpiLauncherCreationPolicy multiNode ngcAuthSecret podAffinity \
    podAffinitySchedulingRule podAffinityTopology relatedUrls replicas scaleWindowSeconds sshAuthMountPath \
    startupPolicy url username workers";

/// The entries of a mapping, without those that are left empty. A list of one mapping stands for that.
pub fn entries(value: &Value) -> Result<impl Iterator<Item = (&String, &Value)>, Refusal> {
    let value = if let [only] = tree::items(Some(value)) { only } else { value };
    if !value.is_null() && !value.is_object() {
        return Err(Refusal::invalid("give a mapping of `key: value` lines"));
    }
    Ok(value.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()))
}

/// A single value may stand for a list of one.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// In any letter case. `None`, with a warning, for a field that Allot lacks.
pub fn field_named(
    fields: &'static [Field],
    name: &str,
    warnings: &mut Vec<String>,
) -> Result<Option<&'static Field>, Refusal> {
    let meant = ALIASES
        .iter()
        .find(|(alias, _)| alias.eq_ignore_ascii_case(name))
        .map_or(name, |(_, meant)| meant);
    let is_it = |field: &&Field| field.name.eq_ignore_ascii_case(meant);
    if let Some(field) = fields.iter().find(is_it) {
        return Ok(Some(field));
    }
    if let Some(known) = LACKING.split(' ').find(|known| known.eq_ignore_ascii_case(name)) {
        warnings.push(format!(
            "no workload has the field {known}, so what the policy says of it is left out"
        ));
        return Ok(None);
    }
    let short: String = name.chars().take(100).collect();
    let nearest =
        fields.iter().map(|field| (strsim::osa_distance(&short, field.name), field.name)).min();
    let remedy = match (
        fields.iter().find(|group| group.shape.fields().iter().any(|own| is_it(&own))),
        nearest,
    ) {
        (Some(group), _) => format!("put it under {}", group.name),
        (None, Some((0..=3, nearest))) => format!("did you mean {nearest:?}?"),
        _ => format!(
            "the fields here are {}",
            fields.iter().map(|own| own.name).collect::<Vec<_>>().join(", ")
        ),
    };
    Err(Refusal::invalid(format!("the field {short:?} is not known; {remedy}")))
}

/// In the form that a spec's JSON has. Any plain value may come as text.
pub fn read(shape: Shape, value: &Value, warnings: &mut Vec<String>) -> Result<Value, Refusal> {
    let wanted = |what: &str| Refusal::invalid(format!("give {what}"));
    let plain = |what| match value {
        Value::Null | Value::Array(_) | Value::Object(_) => Err(wanted(what)),
        plain => Ok(tree::text(plain)),
    };
    Ok(match shape {
        Shape::Flag => match plain("true or false")?.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => true.into(),
            "false" | "no" | "off" => false.into(),
            _ => return Err(wanted("true or false")),
        },
        Shape::Integer => {
            let text = plain("a whole number")?;
            let text = text.trim();
            text.strip_suffix(".0")
                .unwrap_or(text)
                .parse::<u32>()
                .map_err(|_| wanted("a whole number, from 0"))?
                .into()
        }
        Shape::Number => {
            let number = plain("a number")?
                .trim()
                .parse()
                .map_err(|_| wanted("a number, such as 2 or 0.5"))?;
            of_amount(shape, units::from_decimal(number, GPU)?.into())
        }
        Shape::Quantity => plain("a size")
            .and_then(|text| units::parse_bytes(&text).map(|_| text.trim().into()))?,
        Shape::Text => plain("text")?.into(),
        Shape::Word(spell) => match plain("a word")?.trim() {
            "" => "".into(),
            word => spell(word).map_err(Refusal::invalid)?.into(),
        },
        Shape::Words if !value.is_array() => {
            split_words(&plain("a command line")?).map_err(Refusal::invalid)?.into()
        }
        Shape::Words | Shape::List => list(value)
            .iter()
            .map(|own| read(Shape::Text, own, warnings))
            .collect::<Result<_, _>>()?,
        Shape::Records(fields) | Shape::Items(fields) => list(value)
            .iter()
            .map(|own| read(Shape::Group(fields), own, warnings))
            .collect::<Result<_, _>>()?,
        Shape::Group(fields) => {
            let mut group = Map::new();
            for (name, value) in entries(value)? {
                let at = |refusal: Refusal| refusal.within(name);
                let Some(field) = field_named(fields, name, warnings).map_err(at)? else {
                    continue;
                };
                let value = read(field.shape, value, warnings).map_err(at)?;
                let is_unstated =
                    value == "" && (field.is_key || matches!(field.shape, Shape::Word(_)));
                group.extend((!is_unstated).then(|| (field.name.to_owned(), value)));
            }
            group.into()
        }
    })
}

pub fn amount(shape: Shape, value: &Value) -> Option<u128> {
    match shape {
        Shape::Integer => Some(u128::from(value.as_u64()?) * ONE),
        Shape::Number => units::from_decimal(value.as_f64()?, GPU).ok().map(u128::from),
        Shape::Quantity => Some(u128::from(units::parse_bytes(value.as_str()?).ok()?) * ONE),
        _ => None,
    }
}

/// Rounded down.
pub fn of_amount(shape: Shape, amount: u128) -> Value {
    let whole = u64::try_from(amount / ONE).unwrap_or(u64::MAX);
    match shape {
        Shape::Quantity => whole.to_string().into(),
        Shape::Number if !amount.is_multiple_of(ONE) => json!(units::to_decimal(amount, GPU)),
        _ => whole.into(),
    }
}

/// To be false or empty is as good as not being there.
pub fn is_void(value: Option<&Value>) -> bool {
    value.is_none_or(|value| match value {
        Value::Object(group) => group.values().all(|inner| is_void(Some(inner))),
        Value::Array(all) => all.is_empty(),
        plain => plain.is_null() || *plain == false || *plain == "",
    })
}

pub fn same(shape: Shape, a: Option<&Value>, b: Option<&Value>) -> bool {
    let Some((a, b)) = a.zip(b) else { return is_void(a) && is_void(b) };
    match shape {
        Shape::Group(fields) => fields.iter().all(|field| {
            let (a, b) = (a.get(field.name), b.get(field.name));
            // Inside an item, false need not be the default: a host path is read-only unless it says so.
            same(field.shape, a, b) && (field.name != "readOnly" || a == b)
        }),
        Shape::Records(fields) | Shape::Items(fields) => {
            let (a, b) = (list(a), list(b));
            a.len() == b.len()
                && a.iter().zip(b).all(|(a, b)| same(Shape::Group(fields), Some(a), Some(b)))
        }
        _ => a == b || amount(shape, a).is_some_and(|own| amount(shape, b) == Some(own)),
    }
}
