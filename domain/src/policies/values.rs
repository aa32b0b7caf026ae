//! The values in a policy: parsing each by its field's shape (its type), and comparing them.
//!
//! Parsing is lenient, so that policies written for Run:ai load as they are.

use allot_bus_schemas::{
    Refusal,
    fields::{Field, Shape},
    runai_fields, split_words, units,
};
use serde_json::{Map, Value, json};

use super::tree;

const MILLION: u64 = 1_000_000;

/// The number 1 as an [`amount`]. Amounts are in millionths, so that they compare as integers.
pub const ONE: u128 = MILLION as u128;

/// An unknown name is cut to this length before it is quoted or compared with the known names.
const MAX_NAME_CHARACTERS: usize = 100;

/// A known name is suggested for an unknown one if at most this many edits separate them.
const MAX_SUGGESTION_DISTANCE: usize = 3;

/// Returns the entries of a mapping, without those whose value is null. A list that holds exactly
/// one mapping is accepted in place of that mapping.
pub fn entries(value: &Value) -> Result<Vec<(&String, &Value)>, Refusal> {
    let value = if let [only] = tree::items(Some(value)) { only } else { value };
    match value {
        Value::Null => Ok(Vec::new()),
        Value::Object(mapping) => {
            Ok(mapping.iter().filter(|(_, value)| !value.is_null()).collect())
        }
        _ => Err(Refusal::invalid("give a mapping of `key: value` lines")),
    }
}

/// Returns the elements of a list. A single value is accepted in place of a list of one.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Finds a field by its name or an alias, in any letter case. For one of Run:ai's fields that Allot
/// does not have, this adds a warning and returns `None`.
pub fn field_named(
    fields: &'static [Field],
    name: &str,
    warnings: &mut Vec<String>,
) -> Result<Option<&'static Field>, Refusal> {
    let real_name = runai_fields::real_name(name);
    let find_in = |fields: &'static [Field]| {
        fields.iter().find(|field| field.name.eq_ignore_ascii_case(real_name))
    };
    if let Some(field) = find_in(fields) {
        return Ok(Some(field));
    }
    if let Some(known) = runai_fields::find_unsupported(name) {
        warnings.push(format!(
            "no workload has the field {known}, so what the policy says of it is left out"
        ));
        return Ok(None);
    }
    let name: String = name.chars().take(MAX_NAME_CHARACTERS).collect();
    let remedy = match fields.iter().find(|group| find_in(group.shape.fields()).is_some()) {
        Some(group) => format!("put it under {}", group.name),
        None => suggest_field(fields, &name),
    };
    Err(Refusal::invalid(format!("the field {name:?} is not known; {remedy}")))
}

/// Suggests the field whose name is closest to a misspelled one, or else lists all the fields.
fn suggest_field(fields: &[Field], misspelled: &str) -> String {
    let names: Vec<_> = fields.iter().map(|field| field.name).collect();
    match names.iter().map(|name| (strsim::osa_distance(misspelled, name), name)).min() {
        Some((distance, name)) if distance <= MAX_SUGGESTION_DISTANCE => {
            format!("did you mean {name:?}?")
        }
        _ => format!("the fields here are {}", names.join(", ")),
    }
}

/// Converts a policy's value to the form that the same field has in a spec's JSON. Any scalar may
/// be given as a string.
pub fn read(shape: Shape, value: &Value, warnings: &mut Vec<String>) -> Result<Value, Refusal> {
    Ok(match shape {
        Shape::Flag => read_flag(value)?.into(),
        Shape::Integer => {
            let text = scalar_text(value, "a whole number")?;
            let digits = text.trim().strip_suffix(".0").unwrap_or(text.trim());
            digits.parse::<u32>().map_err(|_| expected("a whole number, from 0"))?.into()
        }
        Shape::Number => {
            let text = scalar_text(value, "a number")?;
            let number = text.trim().parse().map_err(|_| expected("a number, such as 2 or 0.5"))?;
            from_amount(shape, units::from_decimal(number, MILLION)?.into())
        }
        Shape::Quantity => {
            let text = scalar_text(value, "a size")?;
            units::parse_bytes(&text)?;
            text.trim().into()
        }
        Shape::Text => scalar_text(value, "text")?.into(),
        Shape::Word(spell) => match scalar_text(value, "a word")?.trim() {
            "" => "".into(),
            word => spell(word).map_err(Refusal::invalid)?.into(),
        },
        Shape::Words if !value.is_array() => {
            split_words(&scalar_text(value, "a command line")?).map_err(Refusal::invalid)?.into()
        }
        Shape::Words | Shape::List => read_list(Shape::Text, value, warnings)?,
        Shape::Records(fields) | Shape::Items(fields) => {
            read_list(Shape::Group(fields), value, warnings)?
        }
        Shape::Group(fields) => read_group(fields, value, warnings)?,
    })
}

fn expected(what: &str) -> Refusal {
    Refusal::invalid(format!("give {what}"))
}

/// Returns a string, a number or a boolean as text. `what` says what was expected, for a refusal.
fn scalar_text(value: &Value, what: &str) -> Result<String, Refusal> {
    match value {
        Value::Null | Value::Array(_) | Value::Object(_) => Err(expected(what)),
        scalar => Ok(tree::text(scalar)),
    }
}

/// Parses a boolean. The spellings of YAML 1.1 are accepted too, in any letter case.
fn read_flag(value: &Value) -> Result<bool, Refusal> {
    match scalar_text(value, "true or false")?.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(expected("true or false")),
    }
}

fn read_list(shape: Shape, value: &Value, warnings: &mut Vec<String>) -> Result<Value, Refusal> {
    list(value).iter().map(|element| read(shape, element, warnings)).collect()
}

fn read_group(
    fields: &'static [Field],
    mapping: &Value,
    warnings: &mut Vec<String>,
) -> Result<Value, Refusal> {
    let mut group = Map::new();
    for (name, value) in entries(mapping)? {
        let locate = |refusal: Refusal| refusal.within(name);
        let Some(field) = field_named(fields, name, warnings).map_err(locate)? else { continue };
        let value = read(field.shape, value, warnings).map_err(locate)?;
        // A spec's JSON leaves out an empty key or an empty enum, so it is left out here too. A
        // policy's value and a spec's then compare as equal.
        let is_unspecified = value == "" && (field.is_key || matches!(field.shape, Shape::Word(_)));
        if !is_unspecified {
            group.insert(field.name.to_owned(), value);
        }
    }
    Ok(group.into())
}

/// Returns a number or a size in millionths, or `None` for any other value.
pub fn amount(shape: Shape, value: &Value) -> Option<u128> {
    match shape {
        Shape::Integer => Some(u128::from(value.as_u64()?) * ONE),
        Shape::Number => units::from_decimal(value.as_f64()?, MILLION).ok().map(u128::from),
        Shape::Quantity => Some(u128::from(units::parse_bytes(value.as_str()?).ok()?) * ONE),
        _ => None,
    }
}

/// The inverse of [`amount`]. Integers and sizes are rounded down.
pub fn from_amount(shape: Shape, amount: u128) -> Value {
    let whole = u64::try_from(amount / ONE).unwrap_or(u64::MAX);
    match shape {
        Shape::Quantity => whole.to_string().into(),
        Shape::Number if !amount.is_multiple_of(ONE) => json!(units::to_decimal(amount, MILLION)),
        _ => whole.into(),
    }
}

/// Whether a value is absent, null, false or empty, or is a group of only such values.
pub fn is_blank(value: Option<&Value>) -> bool {
    match value {
        None | Some(Value::Null) => true,
        Some(Value::Bool(flag)) => !flag,
        Some(Value::Number(_)) => false,
        Some(Value::String(text)) => text.is_empty(),
        Some(Value::Array(elements)) => elements.is_empty(),
        Some(Value::Object(group)) => group.values().all(|inner| is_blank(Some(inner))),
    }
}

/// Whether two values mean the same. `1Gi` equals `1024Mi`, and a blank value equals an absent one.
pub fn same(shape: Shape, a: Option<&Value>, b: Option<&Value>) -> bool {
    let (Some(a), Some(b)) = (a, b) else { return is_blank(a) && is_blank(b) };
    match shape {
        Shape::Group(fields) => fields.iter().all(|field| {
            let (a, b) = (a.get(field.name), b.get(field.name));
            // A host path is read-only by default, so for `readOnly`, false differs from absent.
            if field.name == "readOnly" { a == b } else { same(field.shape, a, b) }
        }),
        Shape::Records(fields) | Shape::Items(fields) => {
            let (a, b) = (list(a), list(b));
            a.len() == b.len()
                && a.iter().zip(b).all(|(a, b)| same(Shape::Group(fields), Some(a), Some(b)))
        }
        _ => a == b || amount(shape, a).is_some_and(|first| amount(shape, b) == Some(first)),
    }
}
