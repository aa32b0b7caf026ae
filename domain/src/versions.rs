//! Versions of objects, by which a command that is based on stale data is refused.
//!
//! A client reads an object, changes it and sends all of it back. If somebody else has changed the
//! object in between, that would undo their change. So each object that a query returns has a
//! version, and a command can say which version it expects. The version is the id of the event that
//! last changed the object. No two objects ever have the same version, so a command is also refused
//! if its object was deleted and created again, or is not the one that was read.
//!
//! Workloads and nodes have no versions, because their commands say only what is to change.

use allot_bus_schemas::{ActionResult, Command, Outcome, Refusal};

use crate::{State, names::taken};

impl State {
    /// Returns 0 if there is no such object, or if its type has no versions.
    pub fn version_of(&self, id: u64) -> u64 {
        self.versions.get(&id).copied().unwrap_or(0)
    }

    /// Records that the event which was just applied changed or deleted the object.
    pub(crate) fn note_version(&mut self, id: u64) {
        let still_exists = self.permission_scope_of(id).is_some();
        if still_exists {
            self.versions.insert(id, self.last_event_id);
        } else {
            self.versions.remove(&id);
        }
    }
}

/// Checks that each of the command's expected versions is for one of its actions.
pub(crate) fn check_action_indexes(command: &Command) -> Result<(), Refusal> {
    for &index in command.expected_versions.keys() {
        if index as usize >= command.actions.len() {
            let problem = format!("there is no action {index}; count them from 0");
            return Err(Refusal::invalid(problem).within("expectedVersions"));
        }
    }
    Ok(())
}

/// Checks that an action's object had the expected version in `before`, the state before the
/// command. An expected version of 0 means that the object must not have existed.
///
/// This runs after the action has been authorized and decided, so its refusals reveal nothing to a
/// sender who may not see the object.
pub(crate) fn check(
    before: &State,
    result: Option<&ActionResult>,
    expected: u64,
) -> Result<(), Refusal> {
    let unversioned = || Refusal::invalid("the object of this action has no version; leave it out");
    let result = result.ok_or_else(unversioned)?;
    let ActionResult { kind, name, .. } = result;
    if result.result() == Outcome::Created {
        if expected == 0 {
            return Ok(());
        }
        return Err(Refusal::stale(format!(
            "{kind} {name} has been deleted since it was read; create it again if you need it"
        )));
    }
    if expected == 0 {
        return Err(Refusal::stale(taken(name).message));
    }
    match before.version_of(result.id) {
        0 => Err(unversioned().within("expectedVersions")),
        actual if actual == expected => Ok(()),
        _ => Err(Refusal::stale(format!(
            "{kind} {name} has been changed since it was read; read it again, and repeat your \
             change"
        ))),
    }
}
