//! Functions with which the other modules report what an action did.

use allot_bus_schemas::{ActionResult, Outcome, Refusal, change};

use crate::Transaction;

/// Builds the result of an action. `kind` is the object's kind as a manifest spells it.
pub(crate) fn result(kind: &str, name: &str, id: u64, outcome: Outcome) -> ActionResult {
    ActionResult {
        kind: kind.into(),
        name: name.into(),
        id,
        result: outcome.into(),
        ..ActionResult::default()
    }
}

/// Emits whichever event takes an object from `old` to `new`, or none if they are equal.
pub(crate) fn save<T: PartialEq>(
    tx: &mut Transaction,
    old: Option<&T>,
    new: T,
    created: fn(T) -> change::Kind,
    updated: fn(T) -> change::Kind,
) -> Result<Outcome, Refusal> {
    let (event, outcome) = match old {
        Some(old) if *old == new => return Ok(Outcome::Unchanged),
        Some(_) => (updated, Outcome::Updated),
        None => (created, Outcome::Created),
    };
    tx.emit(event(new))?;
    Ok(outcome)
}
