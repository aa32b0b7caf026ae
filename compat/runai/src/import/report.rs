//! The report of what an import has carried over, and what it has not.

use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Report {
    /// The file that the manifests were written to, if they were.
    pub file: Option<String>,
    /// The objects that have a manifest, by their names in Allot.
    pub objects: Vec<ObjectName>,
    pub notes: Vec<Note>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ObjectName {
    pub kind: String,
    pub name: String,
    /// Empty if the object has no scope, or if its scope is not known.
    pub scope: String,
}

#[derive(Serialize)]
pub struct Note {
    pub status: Status,
    /// The object that the note is about, by its name in Run:ai.
    #[serde(flatten)]
    pub object: ObjectName,
    pub field: String,
    pub reason: String,
    pub remedy: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    /// The whole object was not imported.
    Skipped,
    /// The object was imported without one of its fields.
    LeftOut,
    /// The object was imported, but differs from the original.
    Changed,
    /// The operator must do something that no manifest can do.
    ToDo,
}

impl Note {
    /// `message` has the form of a refusal's: the reason, a semicolon, and the remedy.
    pub(super) fn new(status: Status, object: ObjectName, field: &str, message: &str) -> Self {
        let (reason, remedy) =
            message.split_once("; ").unwrap_or((message, "correct it, and import again"));
        Self { status, object, field: field.into(), reason: reason.into(), remedy: remedy.into() }
    }
}
