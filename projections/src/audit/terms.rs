//! What entries are found by. An entry that matches a filter has all of the filter's terms.

use allot_bus_schemas::{AuditResult, History, HistoryEntry};
use smallvec::SmallVec;

/// Longer values share the term of their beginning.
const VALUE_BYTES: usize = 63;

/// A letter for the filter, and its value.
pub type Term = SmallVec<[u8; 32]>;

pub fn of_entry(entry: &HistoryEntry) -> impl Iterator<Item = Term> {
    let names = [&entry.entity_name, entry.project(), &entry.subject, entry.cluster()];
    terms(names, entry.result(), entry.entity_type, entry.action)
}

pub fn of_filter(filter: &History) -> Vec<Term> {
    let names = [&filter.entity_name, &filter.project, &filter.subject, &filter.cluster]
        .map(String::as_str);
    terms(names, filter.result(), filter.entity_type, filter.action).collect()
}

/// The most selective come first. Empty values have none, and the last is one that everything has.
fn terms(
    [name, project, subject, cluster]: [&str; 4],
    result: AuditResult,
    entity_type: i32,
    action: i32,
) -> impl Iterator<Item = Term> + use<> {
    let term = |letter: u8, value: &[u8]| {
        [letter].into_iter().chain(value.iter().copied().take(VALUE_BYTES)).collect()
    };
    let text = |letter, value: &str| (!value.is_empty()).then(|| term(letter, value.as_bytes()));
    let word = |letter, value: i32| (value != 0).then(|| term(letter, &value.to_be_bytes()));
    [
        text(b'n', name),
        word(b'f', (result == AuditResult::Failed).into()),
        text(b'p', project),
        text(b's', subject),
        word(b'a', action),
        word(b't', entity_type),
        text(b'c', cluster),
        Some(Term::new()),
    ]
    .into_iter()
    .flatten()
}
