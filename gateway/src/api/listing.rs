//! Filtering, sorting and paging any list, by the fields of its items' JSON.

use std::{cmp::Ordering, collections::BTreeMap};

use allot_bus_schemas::{Refusal, units::parse_time};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::Serialize;
use serde_json::{Value, json};

use super::table::Outcome;

pub const FILTERS: [&str; 2] = ["filterBy", "search"];
pub const PAGING: [&str; 4] = ["offset", "limit", "sortBy", "sortOrder"];

pub const DEFAULT_LIMIT: usize = 50;
pub const MAX_LIMIT: usize = 1_000;
const MAX_FILTERS: usize = 64;

const OPERATORS: [&str; 8] = ["==", "!=", "<=", ">=", "=@", "!@", "=^", "=$"];

#[derive(Clone)]
struct Filter {
    field: String,
    operator: &'static str,
    value: String,
}

#[derive(Clone, Default)]
pub struct Listing {
    filters: Vec<Filter>,
    search: String,
    pub offset: usize,
    /// Where a list has a `next`, it is [`DEFAULT_LIMIT`] when unset.
    pub limit: Option<usize>,
    pub sort_by: Option<String>,
    pub descending: bool,
}

/// With dots between nested names. One that ends in a dot may have any name beneath it.
pub fn fields_of<T: JsonSchema>() -> Vec<String> {
    fn beneath(schema: &Value, above: &str) -> Vec<String> {
        let schema = schema.get("items").unwrap_or(schema);
        let Some(all) = schema["properties"].as_object() else {
            let is_open = *schema == true
                || schema.get("type").is_none_or(|kind| kind.to_string().contains("object"));
            return is_open.then(|| above.to_owned()).into_iter().collect();
        };
        let of = |(name, own)| {
            [format!("{above}{name}")].into_iter().chain(beneath(own, &format!("{above}{name}.")))
        };
        all.iter().flat_map(of).collect()
    }
    let settings = SchemaSettings::default().with(|own| own.inline_subschemas = true);
    beneath(settings.into_generator().root_schema_for::<T>().as_value(), "")
}

impl Filter {
    fn read(text: &str) -> Outcome<Self> {
        let found = OPERATORS
            .into_iter()
            .filter_map(|operator| Some((text.find(operator)?, operator)))
            .min();
        let (place, operator) = found.ok_or_else(|| {
            let problem = format!(
                "{text:?} is no filter; write a field, one of {}, and a value",
                OPERATORS.join(" ")
            );
            Refusal::invalid(problem).within("filterBy")
        })?;
        Ok(Self {
            field: text[..place].trim().to_owned(),
            operator,
            value: text[place + 2..].trim().to_owned(),
        })
    }

    /// A list holds if any of its entries does, and for the two negations if none would without them.
    fn holds(&self, item: &Value) -> bool {
        let wanted = self.value.to_lowercase();
        let fits = |value: &&Value| {
            let order = || Key::of(&self.field, value).compare_to(&self.value);
            let text = || text_of(value).to_lowercase();
            match self.operator {
                "==" | "!=" => order() == Some(Ordering::Equal),
                "<=" => order().is_some_and(Ordering::is_le),
                ">=" => order().is_some_and(Ordering::is_ge),
                "=^" => text().starts_with(&wanted),
                "=$" => text().ends_with(&wanted),
                _ => text().contains(&wanted),
            }
        };
        at(item, &self.field).iter().any(fits) != self.operator.starts_with('!')
    }
}

/// How a value is compared. That follows from its field and its type, so a name such as `007` is never a number.
#[derive(PartialEq, PartialOrd)]
enum Key {
    Number(f64),
    Time(i64),
    Text(String),
}

impl Key {
    fn of(field: &str, value: &Value) -> Self {
        let text = text_of(value);
        if (value.is_number() || is_id(field))
            && let Ok(number) = text.parse()
        {
            return Self::Number(number);
        }
        parse_time(&text).map_or_else(|_| Self::Text(text.to_lowercase()), Self::Time)
    }

    /// `None` if the text is not of this key's type.
    fn compare_to(&self, text: &str) -> Option<Ordering> {
        match self {
            Self::Number(number) => number.partial_cmp(&text.parse().ok()?),
            Self::Time(time) => Some(time.cmp(&parse_time(text).ok()?)),
            Self::Text(lower_case) => Some(lower_case.cmp(&text.to_lowercase())),
        }
    }
}

/// Ids are numbers, but are sent as text where Run:ai has a UUID. A rule's `subjectId` is a name.
fn is_id(field: &str) -> bool {
    let name = field.rsplit('.').next().unwrap_or(field);
    let is_named_so = ["id", "uuid"].contains(&name)
        || ["Id", "Uuid", "_id"].iter().any(|end| name.ends_with(end));
    is_named_so && name != "subjectId" && !field.starts_with("labels.")
}

/// In a list, it is that of each entry.
fn at<'a>(item: &'a Value, field: &str) -> Vec<&'a Value> {
    match (item, item.get(field), field.split_once('.')) {
        (Value::Array(all), ..) => all.iter().flat_map(|own| at(own, field)).collect(),
        (_, None, Some((name, rest))) => at(&item[name], rest),
        (_, own, _) => own.map(plain_values).unwrap_or_default(),
    }
}

fn plain_values(value: &Value) -> Vec<&Value> {
    match value {
        Value::Null => Vec::new(),
        Value::Array(all) => all.iter().flat_map(plain_values).collect(),
        Value::Object(all) => all.values().flat_map(plain_values).collect(),
        plain => vec![plain],
    }
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

impl Listing {
    pub fn read(query: &BTreeMap<String, String>) -> Outcome<Self> {
        let number = |name: &str, least: usize, most: usize| {
            let wrong =
                || Refusal::invalid(format!("give a number from {least} to {most}")).within(name);
            let read = |text: &String| {
                text.parse().ok().filter(|own| (least..=most).contains(own)).ok_or_else(wrong)
            };
            query.get(name).map(read).transpose()
        };
        let stated = query
            .get("filterBy")
            .into_iter()
            .flat_map(|all| all.split(','))
            .filter(|own| !own.is_empty());
        let filters: Vec<_> = stated.map(Filter::read).collect::<Outcome<_>>()?;
        if filters.len() > MAX_FILTERS {
            return Err(Refusal::too_large(format!("give at most {MAX_FILTERS} filters"))
                .within("filterBy"));
        }
        Ok(Self {
            filters,
            search: query.get("search").map(|own| own.to_lowercase()).unwrap_or_default(),
            offset: number("offset", 0, u32::MAX as usize)?.unwrap_or(0),
            limit: number("limit", 1, MAX_LIMIT)?.or(number("numberOfSamples", 1, MAX_LIMIT)?),
            sort_by: query.get("sortBy").cloned(),
            descending: match query.get("sortOrder").map(|own| own.to_lowercase()).as_deref() {
                None | Some("asc") => false,
                Some("desc") => true,
                Some(_) => return Err(Refusal::invalid("give asc or desc").within("sortOrder")),
            },
        })
    }

    pub fn check(&self, fields: &[String]) -> Outcome<()> {
        let named = self
            .filters
            .iter()
            .map(|own| ("filterBy", &own.field))
            .chain(self.sort_by.iter().map(|own| ("sortBy", own)));
        let mut unknown = named.filter(|(_, path)| {
            !fields.iter().any(|own| own == *path || (own.ends_with('.') && path.starts_with(own)))
        });
        unknown.next().map_or(Ok(()), |(parameter, field)| {
            Err(Refusal::invalid(format!(
                "{field:?} is no field here; use one of {}",
                fields.join(", ")
            ))
            .within(parameter))
        })
    }

    /// The one value that this field must have, by which a route can ask for less.
    pub fn equal(&self, field: &str) -> Option<&str> {
        let mut all = self.filters.iter().filter(|own| own.field == field && own.operator == "==");
        all.next().filter(|_| all.next().is_none()).map(|own| own.value.as_str())
    }

    /// Of several `==` on one field, any one will do.
    pub fn keeps(&self, item: impl Serialize) -> Option<Value> {
        let item = serde_json::to_value(item).ok()?;
        let holds = |filter: &Filter| match filter.operator {
            "==" => self
                .filters
                .iter()
                .any(|own| own.field == filter.field && own.operator == "==" && own.holds(&item)),
            _ => filter.holds(&item),
        };
        let is_found = || {
            self.search.is_empty()
                || plain_values(&item)
                    .into_iter()
                    .any(|value| text_of(value).to_lowercase().contains(&self.search))
        };
        (self.filters.iter().all(holds) && is_found()).then_some(item)
    }

    pub fn select(&self, items: Vec<impl Serialize>) -> Vec<Value> {
        items.into_iter().filter_map(|item| self.keeps(item)).collect()
    }

    /// Without a field they go by age.
    pub fn sorted(&self, items: Vec<Value>) -> Vec<Value> {
        let key = |item: &Value| {
            let field = self.sort_by.as_deref()?;
            at(item, field).first().map(|value| Key::of(field, value))
        };
        let mut keyed: Vec<_> = items.into_iter().map(|item| (key(&item), item)).collect();
        keyed.sort_by(|(one, _), (other, _)| one.partial_cmp(other).unwrap_or(Ordering::Equal));
        if self.descending {
            keyed.reverse();
        }
        keyed.into_iter().map(|(_, item)| item).collect()
    }

    /// A bare array cannot say that there is more, so it is whole unless it has a limit.
    pub fn page(&self, key: &str, items: Vec<Value>) -> Value {
        let (total, usual) = (items.len(), if key.is_empty() { usize::MAX } else { DEFAULT_LIMIT });
        let shown: Vec<_> = self
            .sorted(items)
            .into_iter()
            .skip(self.offset)
            .take(self.limit.unwrap_or(usual))
            .collect();
        if key.is_empty() {
            return shown.into();
        }
        let next = self.offset + shown.len();
        let mut page = json!({"displayRecords": shown.len(), "totalRecords": total, key: shown});
        if next < total {
            page["next"] = next.into();
        }
        page
    }
}
