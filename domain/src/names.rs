//! What may be a name or a label, and finding objects by name.

use allot_bus_schemas::{DEFAULT, EntityType, Refusal, Word, limits::NAME_CHARACTERS};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

/// As long as a DNS name, a slash and a name.
const LABEL_KEY_CHARACTERS: usize = 317;
const LABEL_VALUE_CHARACTERS: usize = 253;

/// Names are unique within their type and parent: a workload's project, or anything else's cluster.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Names(OrdMap<(i32, u64, String), u64>);

impl Names {
    pub fn get(&self, kind: EntityType, parent: u64, name: &str) -> Option<u64> {
        self.0.get(&(kind.into(), parent, name.to_owned())).copied()
    }

    /// An empty name stands for `default`.
    pub fn find(&self, kind: EntityType, parent: u64, name: &str) -> Result<u64, Refusal> {
        let name = if name.is_empty() { DEFAULT } else { name };
        self.get(kind, parent, name).ok_or_else(|| {
            let (noun, command) = (kind.word().replace('-', " "), kind.word().replace('-', ""));
            Refusal::not_found(format!("there is no {noun} {name:?}; `allot {command} list` shows those that exist"))
        })
    }

    /// In order of name.
    pub fn children(&self, kind: EntityType, parent: u64) -> impl Iterator<Item = u64> {
        let kind = i32::from(kind);
        self.0.range((kind, parent, String::new())..(kind, parent + 1, String::new())).map(|(_, id)| *id)
    }

    pub fn insert(&mut self, kind: EntityType, parent: u64, name: &str, id: u64) {
        self.0.insert((kind.into(), parent, name.to_owned()), id);
    }

    pub fn remove(&mut self, kind: EntityType, parent: u64, name: &str) {
        self.0.remove(&(kind.into(), parent, name.to_owned()));
    }
}

/// Names go into host names, paths and subjects, so they are DNS labels.
pub fn check_name(name: &str) -> Result<(), Refusal> {
    check_characters(name, "-", "and hyphens")
}

/// Nodes are often named after their hosts.
pub fn check_node_name(name: &str) -> Result<(), Refusal> {
    check_characters(name, "-._", "hyphens, dots and underscores")
}

fn check_characters(name: &str, marks: &str, marks_in_words: &str) -> Result<(), Refusal> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let problem = if name.is_empty() {
        "it is missing; give one".to_owned()
    } else if name.chars().count() > NAME_CHARACTERS {
        format!("it has {} characters; use at most {NAME_CHARACTERS}", name.chars().count())
    } else if name.starts_with(plain) && name.ends_with(plain) && name.chars().all(|c| plain(c) || marks.contains(c)) {
        return Ok(());
    } else {
        format!(
            "{name:?} is not a valid name; use lower-case letters, digits {marks_in_words}, \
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
    E::try_from(number)
        .map_err(|_| Refusal::invalid(format!("{number} is not a value that this version knows")).within(field))
}

pub fn check_count(count: usize, most: usize, what: &str) -> Result<(), Refusal> {
    if count > most {
        return Err(Refusal::too_large(format!("that makes {count} {what}; keep to {most} or fewer")));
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
