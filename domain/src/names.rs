//! Finding objects by name, and the checks on names, labels, texts and counts that the other
//! modules share.

use allot_bus_schemas::{
    DEFAULT, EntityType, Finding, Refusal, Word,
    limits::{NAME_CHARACTERS, USER_NAME_CHARACTERS},
    units::format_duration,
};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

/// This is Kubernetes' limit: a DNS name of 253 characters, a slash, and a name of 63.
const MAX_LABEL_KEY_CHARACTERS: usize = 317;
const MAX_LABEL_VALUE_CHARACTERS: usize = 253;
const MAX_TEXT_CHARACTERS: usize = 256;

/// The id of each object, by its type, its parent and its name.
///
/// The parent is the id of a workload's project, an access key's user, an asset's scope or owner,
/// or the object's cluster. It is 0 for account-wide objects.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Names(OrdMap<(i32, u64, String), u64>);

impl Names {
    pub fn get(&self, kind: EntityType, parent: u64, name: &str) -> Option<u64> {
        self.0.get(&(kind.into(), parent, name.to_owned())).copied()
    }

    /// Like `get`, but an empty name may stand for `default`, and a missing object is a refusal.
    pub fn find(&self, kind: EntityType, parent: u64, name: &str) -> Result<u64, Refusal> {
        self.get(kind, parent, or_default(kind, name)).ok_or_else(|| missing(kind, name))
    }

    /// Returns the ids of the objects of one type in one parent, in order of name.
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

/// Returns the refusal for an object that does not exist. An object that is hidden from the caller
/// gets the same one, so that its existence is not revealed.
pub fn missing(kind: EntityType, name: &str) -> Refusal {
    let noun = kind.word().replace('-', " ");
    let name = or_default(kind, name);
    let command = if kind == EntityType::NodePool { "nodepool" } else { kind.word() };
    let hint = if name == DEFAULT && kind != EntityType::NodePool {
        format!("name another with --{command}; ")
    } else {
        String::new()
    };
    Refusal::not_found(format!(
        "there is no {noun} {name:?}; {hint}`allot {command} list` shows those that you may see"
    ))
}

pub fn taken(name: &str) -> Refusal {
    Refusal::conflict(format!("the name {name} is taken; choose another"))
}

/// Finds an object that has no name and is referred to by its id, such as an access rule.
pub fn id_in<T>(
    kind: EntityType,
    name: &str,
    get: impl FnOnce(u64) -> Option<T>,
) -> Result<T, Refusal> {
    name.parse().ok().and_then(get).ok_or_else(|| missing(kind, name))
}

/// Names become part of host names, paths and NATS subjects, so they must be DNS labels.
pub fn check_name(name: &str) -> Result<(), Refusal> {
    check_characters(name, "-", " and hyphens", NAME_CHARACTERS)
}

/// Nodes are often named after their hosts, so their names may have dots and underscores too.
pub fn check_node_name(name: &str) -> Result<(), Refusal> {
    check_characters(name, "-._", ", hyphens, dots and underscores", NAME_CHARACTERS)
}

/// Users are mostly named by their e-mail addresses, so their names may have those marks too.
pub fn check_user_name(name: &str) -> Result<(), Refusal> {
    check_characters(name, "-._+'#@", " and the marks - . _ + ' # @", USER_NAME_CHARACTERS)
}

/// Checks a line of free text, such as a description or a person's name.
pub fn check_text(text: &str) -> Result<(), Refusal> {
    if text.chars().count() > MAX_TEXT_CHARACTERS || text.chars().any(char::is_control) {
        return Err(Refusal::invalid(format!(
            "use at most {MAX_TEXT_CHARACTERS} characters, on one line"
        )));
    }
    Ok(())
}

/// Cuts free text from an agent to one short line. Refusing the text would lose the rest of the
/// agent's report.
pub fn shorten_to_line(text: &mut String) {
    const MAX_BYTES: usize = 400;
    text.truncate(text.floor_char_boundary(MAX_BYTES));
    *text = text.replace(char::is_control, " ");
}

pub fn tidy_finding(finding: &mut Finding) {
    shorten_to_line(&mut finding.code);
    shorten_to_line(&mut finding.message);
    shorten_to_line(&mut finding.remedy);
}

/// Checks that a duration is from 1 second to `max_ms`, and returns it in milliseconds.
pub fn check_seconds(field: &str, seconds: u32, max_ms: i64) -> Result<i64, Refusal> {
    let duration_ms = i64::from(seconds) * 1000;
    if !(1..=max_ms).contains(&duration_ms) {
        let remedy = format!("give a time from 1s to {}", format_duration(max_ms));
        return Err(Refusal::invalid(remedy).within(field));
    }
    Ok(duration_ms)
}

/// Checks that a name has only lower-case letters, digits and `marks`, with no mark at either end.
/// `marks_in_words` describes the marks in the refusal.
fn check_characters(
    name: &str,
    marks: &str,
    marks_in_words: &str,
    max_characters: usize,
) -> Result<(), Refusal> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_well_formed = name.starts_with(is_plain)
        && name.ends_with(is_plain)
        && name.chars().all(|c| is_plain(c) || marks.contains(c));
    let characters = name.chars().count();
    let problem = if name.is_empty() {
        "it is missing; give one".to_owned()
    } else if characters > max_characters {
        format!("it has {characters} characters; use at most {max_characters}")
    } else if !is_well_formed {
        format!(
            "{name:?} is not a valid name; use lower-case letters, digits{marks_in_words}, \
             and start and end with a letter or digit"
        )
    } else {
        return Ok(());
    };
    Err(Refusal::invalid(problem).within("name"))
}

pub fn check_label_key(key: &str) -> Result<(), Refusal> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    if key.is_empty() || key.len() > MAX_LABEL_KEY_CHARACTERS || !key.chars().all(allowed) {
        return Err(Refusal::invalid(format!(
            "{key:?} is not a valid key; use 1 to {MAX_LABEL_KEY_CHARACTERS} letters, digits and \
             the marks - _ . /"
        )));
    }
    Ok(())
}

pub fn check_label(key: &str, value: &str) -> Result<(), Refusal> {
    check_label_key(key)?;
    if value.chars().count() > MAX_LABEL_VALUE_CHARACTERS || value.chars().any(char::is_control) {
        return Err(Refusal::invalid(format!(
            "the value of {key} is not valid; use at most {MAX_LABEL_VALUE_CHARACTERS} \
             characters, on one line"
        )));
    }
    Ok(())
}

/// Converts an enum field to its type. Protobuf lets a sender put any number in such a field.
pub fn check_word<E: Word>(number: i32, field: &str) -> Result<E, Refusal> {
    E::try_from(number).map_err(|_| {
        Refusal::invalid(format!("{number} is not a value that this version knows")).within(field)
    })
}

/// Refuses a count above `max`. `what` is a plural noun for the things that are counted.
pub fn check_count(count: usize, max: usize, what: &str) -> Result<(), Refusal> {
    if count > max {
        return Err(Refusal::too_large(format!(
            "that makes {count} {what}; keep to {max} or fewer"
        )));
    }
    Ok(())
}

/// Lists the first three names for a message, and says how many more there are. Returns `None` if
/// there are no names.
pub fn list_first_names<T: AsRef<str>>(mut names: impl Iterator<Item = T>) -> Option<String> {
    let first: Vec<_> = names.by_ref().take(3).map(|name| name.as_ref().to_owned()).collect();
    if first.is_empty() {
        return None;
    }
    let listed = first.join(", ");
    Some(match names.count() {
        0 => listed,
        more => format!("{listed} and {more} more"),
    })
}
