//! Filters, sorts and pages any list, by the fields of its items' JSON.

use std::{cmp::Ordering, collections::BTreeMap, ops::RangeInclusive};

use allot_bus_schemas::{Refusal, units::parse_time};
use allot_compat_runai::inline_schema;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::table::Outcome;

pub const FILTER_PARAMETERS: [&str; 2] = ["filterBy", "search"];
pub const PAGING_PARAMETERS: [&str; 4] = ["offset", "limit", "sortBy", "sortOrder"];

pub const DEFAULT_LIMIT: usize = 50;
pub const MAX_LIMIT: usize = 1_000;
const MAX_FILTERS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Operator {
    Equals,
    NotEquals,
    AtMost,
    AtLeast,
    Contains,
    NotContains,
    StartsWith,
    EndsWith,
}

const OPERATORS: [(&str, Operator); 8] = [
    ("==", Operator::Equals),
    ("!=", Operator::NotEquals),
    ("<=", Operator::AtMost),
    (">=", Operator::AtLeast),
    ("=@", Operator::Contains),
    ("!@", Operator::NotContains),
    ("=^", Operator::StartsWith),
    ("=$", Operator::EndsWith),
];

/// What a request's parameters ask of a list.
#[derive(Clone)]
pub struct Listing {
    filters: Vec<Filter>,
    /// The text to search for, in lower case. It is empty if there is nothing to search for.
    search: String,
    pub offset: usize,
    pub limit: Option<usize>,
    pub sort_by: Option<String>,
    pub descending: bool,
}

/// What a list's route has fetched.
pub enum Fetched<T> {
    /// Every item that might match. These have yet to be filtered, sorted and paged.
    All(Vec<T>),
    /// The wanted page, out of `total` items that match.
    Page { items: Vec<T>, total: usize },
}

impl<T> From<Vec<T>> for Fetched<T> {
    fn from(items: Vec<T>) -> Self {
        Self::All(items)
    }
}

/// One condition in `filterBy`, such as `phase==Running`.
#[derive(Clone)]
struct Filter {
    field: String,
    operator: Operator,
    value: String,
}

impl Listing {
    pub fn read(parameters: &BTreeMap<String, String>) -> Outcome<Self> {
        let mut filters = Vec::new();
        if let Some(conditions) = parameters.get("filterBy") {
            for condition in conditions.split(',').filter(|condition| !condition.is_empty()) {
                filters.push(Filter::read(condition)?);
            }
        }
        if filters.len() > MAX_FILTERS {
            let refusal = Refusal::too_large(format!("give at most {MAX_FILTERS} filters"));
            return Err(refusal.within("filterBy"));
        }

        let offset = read_number(parameters, "offset", 0..=u32::MAX as usize)?;
        let limit = read_number(parameters, "limit", 1..=MAX_LIMIT)?;
        let samples = read_number(parameters, "numberOfSamples", 1..=MAX_LIMIT)?;
        let sort_order = parameters.get("sortOrder").map(|order| order.to_lowercase());
        let descending = match sort_order.as_deref() {
            None | Some("asc") => false,
            Some("desc") => true,
            Some(_) => return Err(Refusal::invalid("give asc or desc").within("sortOrder")),
        };
        Ok(Self {
            filters,
            search: parameters.get("search").map(|text| text.to_lowercase()).unwrap_or_default(),
            offset: offset.unwrap_or(0),
            limit: limit.or(samples),
            sort_by: parameters.get("sortBy").cloned(),
            descending,
        })
    }

    /// Refuses to filter or sort by a field that is not in `known`, which [`fields_of`] gives.
    pub fn check_fields(&self, known: &[String]) -> Outcome<()> {
        for filter in &self.filters {
            check_field(&filter.field, known).map_err(|refusal| refusal.within("filterBy"))?;
        }
        if let Some(field) = &self.sort_by {
            check_field(field, known).map_err(|refusal| refusal.within("sortBy"))?;
        }
        Ok(())
    }

    /// Returns the value that a field must have, if the filters allow only one. A route can then
    /// ask the bus for fewer items.
    pub fn required_value(&self, field: &str) -> Option<&str> {
        let mut filters = self.equality_filters(field);
        match (filters.next(), filters.next()) {
            (Some(only), None) => Some(&only.value),
            _ => None,
        }
    }

    fn equality_filters(&self, field: &str) -> impl Iterator<Item = &Filter> {
        let filters = self.filters.iter();
        filters.filter(move |filter| filter.field == field && filter.operator == Operator::Equals)
    }

    /// Returns the JSON of the items that pass the filters and the search.
    pub fn select(&self, items: impl IntoIterator<Item = impl Serialize>) -> Vec<Value> {
        items.into_iter().map(|item| json!(item)).filter(|item| self.matches(item)).collect()
    }

    fn matches(&self, item: &Value) -> bool {
        let passes_filters = self.filters.iter().all(|filter| match filter.operator {
            // Several `==` filters on one field are alternatives.
            Operator::Equals => self.equality_filters(&filter.field).any(|other| other.holds(item)),
            _ => filter.holds(item),
        });
        let is_found = |value: &Value| text_of(value).to_lowercase().contains(&self.search);
        passes_filters && (self.search.is_empty() || scalars_in(item).into_iter().any(is_found))
    }

    /// Sorts items that come oldest first. Without `sortBy`, they stay in order of age.
    pub fn sorted(&self, mut items: Vec<Value>) -> Vec<Value> {
        if let Some(field) = &self.sort_by {
            let key =
                |item: &Value| values_at(item, field).first().map(|value| Key::of(field, value));
            let mut keyed: Vec<_> = items.into_iter().map(|item| (key(&item), item)).collect();
            keyed.sort_by(|(a, _), (b, _)| a.partial_cmp(b).unwrap_or(Ordering::Equal));
            items = keyed.into_iter().map(|(_, item)| item).collect();
        }
        if self.descending {
            items.reverse();
        }
        items
    }

    /// Whether the filters are all `==`, at most one for each of these fields, and nothing is
    /// searched for.
    pub fn filters_only_by(&self, fields: &[&str]) -> bool {
        let is_plain = |filter: &Filter| {
            fields.contains(&filter.field.as_str())
                && filter.operator == Operator::Equals
                && self.required_value(&filter.field).is_some()
        };
        self.search.is_empty() && self.filters.iter().all(is_plain)
    }

    /// Sorts the items and makes the reply, which has one page of them under `key`.
    ///
    /// Without a key the reply is a bare array. An array cannot say that there is a further page,
    /// so it has no default limit.
    pub fn page(&self, key: Option<&str>, items: Vec<Value>) -> Value {
        let total = items.len();
        let limit = self.limit.unwrap_or(if key.is_some() { DEFAULT_LIMIT } else { usize::MAX });
        let shown: Vec<_> = self.sorted(items).into_iter().skip(self.offset).take(limit).collect();
        self.reply(key, shown, total)
    }

    /// Makes the reply from the items of the wanted page, out of `total`.
    pub fn reply(&self, key: Option<&str>, shown: Vec<Value>, total: usize) -> Value {
        let Some(key) = key else { return shown.into() };
        let next = self.offset + shown.len();
        let mut page = json!({"displayRecords": shown.len(), "totalRecords": total, key: shown});
        if next < total {
            page["next"] = next.into();
        }
        page
    }
}

fn read_number(
    parameters: &BTreeMap<String, String>,
    name: &str,
    range: RangeInclusive<usize>,
) -> Outcome<Option<usize>> {
    let Some(text) = parameters.get(name) else { return Ok(None) };
    match text.parse() {
        Ok(number) if range.contains(&number) => Ok(Some(number)),
        _ => {
            let message = format!("give a number from {} to {}", range.start(), range.end());
            Err(Refusal::invalid(message).within(name))
        }
    }
}

/// Lists the fields of a type, with dots between nested names. An entry that ends in a dot stands
/// for a mapping, such as `labels.`, beneath which any name is allowed.
pub fn fields_of<T: JsonSchema>() -> Vec<String> {
    let mut fields = Vec::new();
    collect_fields(&inline_schema::<T>(), "", &mut fields);
    fields
}

fn collect_fields(schema: &Value, prefix: &str, fields: &mut Vec<String>) {
    let schema = schema.get("items").unwrap_or(schema);
    if let Some(properties) = schema["properties"].as_object() {
        for (name, property) in properties {
            fields.push(format!("{prefix}{name}"));
            collect_fields(property, &format!("{prefix}{name}."), fields);
        }
    } else if schema.get("type").is_none_or(|types| types.to_string().contains("object")) {
        fields.push(prefix.to_owned());
    }
}

fn check_field(field: &str, known: &[String]) -> Outcome<()> {
    let allows =
        |known: &String| known == field || (known.ends_with('.') && field.starts_with(known));
    if known.iter().any(allows) {
        return Ok(());
    }
    Err(Refusal::invalid(format!("{field:?} is not a field here; use one of {}", known.join(", "))))
}

impl Filter {
    fn read(text: &str) -> Outcome<Self> {
        // The value may contain an operator too, so the first one counts.
        for (offset, _) in text.char_indices() {
            for (symbol, operator) in OPERATORS {
                if let Some(value) = text[offset..].strip_prefix(symbol) {
                    let field = text[..offset].trim().to_owned();
                    return Ok(Self { field, operator, value: value.trim().to_owned() });
                }
            }
        }
        let symbols = OPERATORS.map(|(symbol, _)| symbol).join(" ");
        let message =
            format!("{text:?} is not a filter; write a field, one of {symbols}, and a value");
        Err(Refusal::invalid(message).within("filterBy"))
    }

    /// A field can have several values, if it is a list or lies inside one. The filter then holds
    /// if any of them matches, and a negated filter holds if none does.
    fn holds(&self, item: &Value) -> bool {
        let wanted = self.value.to_lowercase();
        let is_match = |value: &Value| {
            let order = || Key::of(&self.field, value).compare_to(&self.value);
            let text = || text_of(value).to_lowercase();
            match self.operator {
                Operator::Equals | Operator::NotEquals => order() == Some(Ordering::Equal),
                Operator::AtMost => order().is_some_and(Ordering::is_le),
                Operator::AtLeast => order().is_some_and(Ordering::is_ge),
                Operator::Contains | Operator::NotContains => text().contains(&wanted),
                Operator::StartsWith => text().starts_with(&wanted),
                Operator::EndsWith => text().ends_with(&wanted),
            }
        };
        let any_matches = values_at(item, &self.field).into_iter().any(is_match);
        match self.operator {
            Operator::NotEquals | Operator::NotContains => !any_matches,
            _ => any_matches,
        }
    }
}

/// A value in the form in which it is compared. The form follows from the field and the JSON type,
/// so a name such as `007` is never compared as a number.
#[derive(PartialEq, PartialOrd)]
enum Key {
    Number(f64),
    Time(i64),
    LowerCaseText(String),
}

impl Key {
    fn of(field: &str, value: &Value) -> Self {
        let text = text_of(value);
        if (value.is_number() || is_id(field))
            && let Ok(number) = text.parse()
        {
            return Self::Number(number);
        }
        match parse_time(&text) {
            Ok(time) => Self::Time(time),
            Err(_) => Self::LowerCaseText(text.to_lowercase()),
        }
    }

    /// Returns `None` if the text cannot be read as this key's type.
    fn compare_to(&self, text: &str) -> Option<Ordering> {
        match self {
            Self::Number(number) => number.partial_cmp(&text.parse().ok()?),
            Self::Time(time) => Some(time.cmp(&parse_time(text).ok()?)),
            Self::LowerCaseText(key) => Some(key.cmp(&text.to_lowercase())),
        }
    }
}

/// Whether a field holds an id, which is a number even where it is sent as text. An access rule's
/// `subjectId` holds a name, and a label holds whatever its author likes.
fn is_id(field: &str) -> bool {
    let name = field.rsplit('.').next().unwrap_or(field);
    let has_id_name = ["id", "uuid"].contains(&name)
        || ["Id", "Uuid", "_id"].iter().any(|suffix| name.ends_with(suffix));
    has_id_name && name != "subjectId" && !field.starts_with("labels.")
}

/// Returns the scalars at a dotted path. Where the path meets a list, it continues in every item.
fn values_at<'a>(value: &'a Value, path: &str) -> Vec<&'a Value> {
    if let Value::Array(items) = value {
        return items.iter().flat_map(|item| values_at(item, path)).collect();
    }
    // A label's key may have dots in it, so the whole path is tried as a key first.
    if let Some(child) = value.get(path) {
        return scalars_in(child);
    }
    match path.split_once('.') {
        Some((name, rest)) => values_at(&value[name], rest),
        None => Vec::new(),
    }
}

fn scalars_in(value: &Value) -> Vec<&Value> {
    match value {
        Value::Null => Vec::new(),
        Value::Array(items) => items.iter().flat_map(scalars_in).collect(),
        Value::Object(fields) => fields.values().flat_map(scalars_in).collect(),
        scalar => vec![scalar],
    }
}

fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
