//! What may be a name or a label, and finding objects by name.

use allot_bus_schemas::{
    DEFAULT, EntityType, Finding, Refusal, Word,
    limits::{NAME_CHARACTERS, USER_NAME_CHARACTERS},
    units::format_duration,
};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

/// As long as a DNS name, a slash and a name.
const LABEL_KEY_CHARACTERS: usize = 317;
const LABEL_VALUE_CHARACTERS: usize = 253;
const TEXT_CHARACTERS: usize = 256;

/// Names are unique within their type and parent: a workload's project, an access key's user, a cluster, or 0.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Names(OrdMap<(i32, u64, String), u64>);

impl Names {
    pub fn get(&self, kind: EntityType, parent: u64, name: &str) -> Option<u64> {
        self.0.get(&(kind.into(), parent, name.to_owned())).copied()
    }

    pub fn find(&self, kind: EntityType, parent: u64, name: &str) -> Result<u64, Refusal> {
        self.get(kind, parent, or_default(kind, name)).ok_or_else(|| missing(kind, name))
    }

    /// In order of name.
    pub fn children(&self, kind: EntityType, parent: u64) -> impl Iterator<Item = u64> {
        let kind = i32::from(kind);
        self.0
            .range((kind, parent, String::new())..(kind, parent + 1, String::new()))
            .map(|(_, id)| *id)
    }

    pub fn insert(&mut self, kind: EntityType, parent: u64, name: &str, id: u64) {
        self.0.insert((kind.into(), parent, name.to_owned()), id);
    }

    pub fn remove(&mut self, kind: EntityType, parent: u64, name: &str) {
        self.0.remove(&(kind.into(), parent, name.to_owned()));
    }
}

/// An empty name stands for `default`, in the types that have one.
fn or_default(kind: EntityType, name: &str) -> &str {
    use EntityType::{Cluster, Department, NodePool, Project};
    if name.is_empty() && matches!(kind, Cluster | Department | Project | NodePool) {
        DEFAULT
    } else {
        name
    }
}

/// For what does not exist, and equally for what is hidden from the caller.
pub fn missing(kind: EntityType, name: &str) -> Refusal {
    let (noun, name) = (kind.word().replace('-', " "), or_default(kind, name));
    let command = if kind == EntityType::NodePool { "nodepool" } else { kind.word() };
    let flag = if name == DEFAULT && kind != EntityType::NodePool {
        format!("name another with --{command}; ")
    } else {
        String::new()
    };
    Refusal::not_found(format!(
        "there is no {noun} {name:?}; {flag}`allot {command} list` shows those that you may see"
    ))
}

pub fn taken(name: &str) -> Refusal {
    Refusal::conflict(format!("the name {name} is taken; choose another"))
}

/// Finds an object whose name is its id.
pub fn id_in<T>(
    kind: EntityType,
    name: &str,
    get: impl FnOnce(u64) -> Option<T>,
) -> Result<T, Refusal> {
    name.parse().ok().and_then(get).ok_or_else(|| missing(kind, name))
}

/// Names go into host names, paths and subjects, so they are DNS labels.
pub fn check_name(name: &str) -> Result<(), Refusal> {
    check_characters(name, "-", " and hyphens", NAME_CHARACTERS)
}

/// Nodes are often named after their hosts.
pub fn check_node_name(name: &str) -> Result<(), Refusal> {
    check_characters(name, "-._", ", hyphens, dots and underscores", NAME_CHARACTERS)
}

/// Users are mostly named by their e-mail addresses.
pub fn check_user_name(name: &str) -> Result<(), Refusal> {
    check_characters(name, "-._+'#@", "and the marks - . _ + ' # @", USER_NAME_CHARACTERS)
}

/// For descriptions, people's names and the like.
pub fn check_text(text: &str) -> Result<(), Refusal> {
    if text.chars().count() > TEXT_CHARACTERS || text.chars().any(char::is_control) {
        return Err(Refusal::invalid(format!(
            "use at most {TEXT_CHARACTERS} characters, on one line"
        )));
    }
    Ok(())
}

/// For what an agent says in its own words, which is cut to size rather than refused.
pub fn tidy(text: &mut String) {
    const MAX_BYTES: usize = 400;
    text.truncate(text.floor_char_boundary(MAX_BYTES));
    *text = text.replace(char::is_control, " ");
}

pub fn tidy_finding(finding: &mut Finding) {
    [&mut finding.code, &mut finding.message, &mut finding.remedy].into_iter().for_each(tidy);
}

/// A `validForSeconds`, in milliseconds.
pub fn check_seconds(seconds: u32, longest_ms: i64) -> Result<i64, Refusal> {
    let problem =
        || Refusal::invalid(format!("give a time from 1s to {}", format_duration(longest_ms)));
    let time = Some(i64::from(seconds) * 1000).filter(|time| (1..=longest_ms).contains(time));
    time.ok_or_else(|| problem().within("validForSeconds"))
}

fn check_characters(
    name: &str,
    marks: &str,
    marks_in_words: &str,
    most: usize,
) -> Result<(), Refusal> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let problem = if name.is_empty() {
        "it is missing; give one".to_owned()
    } else if name.chars().count() > most {
        format!("it has {} characters; use at most {most}", name.chars().count())
    } else if name.starts_with(plain)
        && name.ends_with(plain)
        && name.chars().all(|c| plain(c) || marks.contains(c))
    {
        return Ok(());
    } else {
        format!(
            "{name:?} is not a valid name; use lower-case letters, digits{marks_in_words}, \
             and start and end with a letter or digit"
        )
    };
    Err(Refusal::invalid(problem).within("name"))
}

pub fn check_label_key(key: &str) -> Result<(), Refusal> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    if key.is_empty() || key.len() > LABEL_KEY_CHARACTERS || !key.chars().all(allowed) {
        return Err(Refusal::invalid(format!(
            "{key:?} is not a valid key; use 1 to {LABEL_KEY_CHARACTERS} letters, digits and the marks - _ . /"
        )));
    }
    Ok(())
}

pub fn check_label(key: &str, value: &str) -> Result<(), Refusal> {
    check_label_key(key)?;
    if value.chars().count() > LABEL_VALUE_CHARACTERS || value.chars().any(char::is_control) {
        return Err(Refusal::invalid(format!(
            "the value of {key} is not valid; use at most {LABEL_VALUE_CHARACTERS} characters, on one line"
        )));
    }
    Ok(())
}

/// Protobuf lets a sender put any number in an enum field.
pub fn check_word<E: Word>(number: i32, field: &str) -> Result<E, Refusal> {
    E::try_from(number).map_err(|_| {
        Refusal::invalid(format!("{number} is not a value that this version knows")).within(field)
    })
}

pub fn check_count(count: usize, most: usize, what: &str) -> Result<(), Refusal> {
    if count > most {
        return Err(Refusal::too_large(format!(
            "that makes {count} {what}; keep to {most} or fewer"
        )));
    }
    Ok(())
}

/// For messages: the first few names, and how many more there are.
pub fn name_some<T: AsRef<str>>(mut names: impl Iterator<Item = T>) -> Option<String> {
    let first: Vec<_> = names.by_ref().take(3).map(|name| name.as_ref().to_owned()).collect();
    match names.count() {
        _ if first.is_empty() => None,
        0 => Some(first.join(", ")),
        more => Some(format!("{} and {more} more", first.join(", "))),
    }
}
