//! Versions of objects, by which a command that was made from an old reading is refused.
//!
//! A client reads an object, changes it and sends all of it back. If someone else has changed it meanwhile, that would
//! undo their change. So views have a version, and a command can say which it expects. The version is the id of the
//! event that last changed the object. No two objects ever have the same one, so a command that names another object
//! than the one that was read, or one that was deleted and created again, is refused too.
//!
//! Workloads and nodes have none. Their commands say only what is to change.

use allot_bus_schemas::{ActionResult, Command, Outcome, Refusal};

use crate::{State, names::taken};

impl State {
    /// Zero if there is no such object, or if its kind has no versions.
    pub fn version_of(&self, id: u64) -> u64 {
        self.versions.get(&id).copied().unwrap_or(0)
    }

    /// Records that the event which was just applied changed or deleted the object.
    pub(crate) fn note_version(&mut self, id: u64) {
        if self.guard_of(id).is_some() {
            self.versions.insert(id, self.last_event_id);
        } else {
            self.versions.remove(&id);
        }
    }
}

pub(crate) fn check_places(command: &Command) -> Result<(), Refusal> {
    match command.expected_versions.keys().find(|place| **place as usize >= command.actions.len()) {
        Some(place) => {
            Err(Refusal::invalid(format!("there is no action {place}; count them from 0"))
                .within("expectedVersions"))
        }
        None => Ok(()),
    }
}

/// `before` is the state before the command. The action has been decided, so its sender may know of the object.
pub(crate) fn check(
    before: &State,
    result: Option<&ActionResult>,
    expected: u64,
) -> Result<(), Refusal> {
    let unversioned = || Refusal::invalid("the object of this action has no version; leave it out");
    let result = result.ok_or_else(unversioned)?;
    let (kind, name) = (&result.kind, &result.name);
    match (result.result(), expected, before.version_of(result.id)) {
        (Outcome::Created, 0, _) => Ok(()),
        (Outcome::Created, ..) => Err(Refusal::stale(format!(
            "{kind} {name} has been deleted since it was read; create it again if you need it"
        ))),
        (_, 0, _) => Err(Refusal::stale(taken(name).message)),
        (_, _, 0) => Err(unversioned().within("expectedVersions")),
        (_, expected, actual) if expected == actual => Ok(()),
        _ => Err(Refusal::stale(format!(
            "{kind} {name} has been changed since it was read; read it again, and repeat your change"
        ))),
    }
}
