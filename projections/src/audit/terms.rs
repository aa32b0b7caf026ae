//! The terms by which the audit index finds entries.
//!
//! An entry that matches a filter has all of the filter's terms. The reverse need not hold.

use allot_bus_schemas::{AuditResult, History, HistoryEntry};
use smallvec::SmallVec;

/// A longer value is cut, so it shares its term with the others that begin the same way.
const MAX_VALUE_BYTES: usize = 63;

/// A letter that stands for a field, followed by the field's value.
pub type Term = SmallVec<[u8; 32]>;

/// An entry or a filter has at most a term for each field of [`Searchable`], and the empty term.
pub type Terms = SmallVec<[Term; 8]>;

/// The fields that entries and filters have in common.
struct Searchable<'a> {
    entity_name: &'a str,
    project: &'a str,
    subject: &'a str,
    cluster: &'a str,
    result: AuditResult,
    entity_type: i32,
    action: i32,
}

pub fn of_entry(entry: &HistoryEntry) -> Terms {
    terms(&Searchable {
        entity_name: &entry.entity_name,
        project: entry.project(),
        subject: &entry.subject,
        cluster: entry.cluster(),
        result: entry.result(),
        entity_type: entry.entity_type,
        action: entry.action,
    })
}

pub fn of_filter(filter: &History) -> Terms {
    terms(&Searchable {
        entity_name: &filter.entity_name,
        project: &filter.project,
        subject: &filter.subject,
        cluster: &filter.cluster,
        result: filter.result(),
        entity_type: filter.entity_type,
        action: filter.action,
    })
}

/// Returns a term for each field that is set, with the most selective first.
fn terms(fields: &Searchable<'_>) -> Terms {
    let terms = [
        text_term(b'n', fields.entity_name),
        number_term(b'f', i32::from(fields.result == AuditResult::Failed)),
        text_term(b'p', fields.project),
        text_term(b's', fields.subject),
        number_term(b'a', fields.action),
        number_term(b't', fields.entity_type),
        text_term(b'c', fields.cluster),
        // Every entry has the empty term, so that an empty filter finds every block.
        Some(Term::new()),
    ];
    terms.into_iter().flatten().collect()
}

fn text_term(letter: u8, value: &str) -> Option<Term> {
    if value.is_empty() { None } else { Some(term(letter, value.as_bytes())) }
}

fn number_term(letter: u8, value: i32) -> Option<Term> {
    if value == 0 { None } else { Some(term(letter, &value.to_be_bytes())) }
}

fn term(letter: u8, value: &[u8]) -> Term {
    let mut term = Term::from_slice(&[letter]);
    term.extend_from_slice(&value[..value.len().min(MAX_VALUE_BYTES)]);
    term
}
