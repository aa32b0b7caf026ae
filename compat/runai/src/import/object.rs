//! One of Run:ai's objects, while it is being converted.

use std::{collections::BTreeSet, mem};

use allot_bus_schemas::runai_fields::is_ignored;
use serde_json::Value;

use super::{
    json::{child_path, fields, first_text, into_object, prune, take, text},
    report::{Note, ObjectName, Status},
};

/// The top-level fields that identify an object, or that Run:ai records or computes by itself.
/// They are not settings, so they are not reported as left out.
const BOOKKEEPING_FIELDS: &str = "children clientId clusterId clusterInfo clusterName compliance \
    complianceIssues createdAt createdBy custom departmentId domain effective effectiveEnabled id \
    isDefault kind lastLiveness lastLogin name overtimeData parent phase phaseMessage projectId \
    projectName runnable scopeName source status tenantId totalResources updateCount updatedAt \
    updatedBy usageTimes usedBy uuid version";

const NO_SUCH_FIELD: &str = "Allot has no such field; check that you can do without it";

/// Each variant's name is also the `kind` of its manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectKind {
    Cluster,
    Topology,
    NodePool,
    Department,
    Project,
    Role,
    User,
    ServiceAccount,
    AccessRule,
    Credential,
    ComputeResource,
    Environment,
    DataSource,
    Template,
    Policy,
}

pub struct RunaiObject {
    pub kind: ObjectKind,
    pub id: String,
    /// Further ids or names by which other objects may refer to this one.
    pub aliases: Vec<String>,
    /// What the report calls the object.
    pub reported_as: ObjectName,
    /// The fields that the conversion has not yet taken out, and that are reported as left out if
    /// they remain. The fields of Run:ai's `meta` have been moved to the top level.
    pub body: Value,
    remarks: BTreeSet<Remark>,
}

/// A note that does not name its object yet, since the object's scope becomes known only during the
/// conversion.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Remark {
    status: Status,
    field: String,
    message: String,
}

/// Returns Run:ai's id of an object, or an empty text if it has none.
pub fn id_of(object: &Value) -> String {
    let id = text(&object["meta"]["id"]);
    if id.is_empty() { first_text(object, &["uuid", "id"]) } else { id }
}

impl RunaiObject {
    pub fn new(kind: ObjectKind, body: Value) -> Self {
        let id = id_of(&body);
        let mut body = into_object(body);
        let meta = take(&mut body, "meta");
        for (field, value) in fields(&meta) {
            body[field] = value.clone();
        }
        let mut name = first_text(&body, &["name", "username", "subjectId"]);
        if name.is_empty() {
            name.clone_from(&id);
        }
        let reported_as = ObjectName { kind: format!("{kind:?}"), name, scope: String::new() };
        Self { kind, id, aliases: Vec::new(), reported_as, body, remarks: BTreeSet::new() }
    }

    pub fn take(&mut self, field: &str) -> Value {
        take(&mut self.body, field)
    }

    pub fn take_text(&mut self, field: &str) -> String {
        text(&self.take(field))
    }

    /// Adds a note to the report, unless the whole object ends up being skipped.
    pub fn note(&mut self, status: Status, field: &str, message: &str) {
        self.remarks.insert(Remark { status, field: field.into(), message: message.into() });
    }

    /// Returns the name that the object gets in Allot, and notes it if that is a different one.
    pub fn allot_name(&mut self) -> String {
        let original = text(&self.body["name"]);
        let name = normalize_name(&original);
        if name != original {
            let message =
                "names here are lower-case letters, digits and hyphens; use the new one in scripts";
            self.note(Status::Changed, &format!("now {name}"), message);
        }
        name
    }

    /// Reports each field of `remaining`, which is the part of the object at `path`, as left out.
    pub fn report_left_out(&mut self, path: &str, remaining: &Value) {
        for (field, value) in fields(remaining) {
            if !is_ignored(field, &text(value)) {
                self.note(Status::LeftOut, &child_path(path, field), NO_SUCH_FIELD);
            }
        }
    }

    /// Removes from `value`, at any depth, the fields that a JSON Schema lacks, and reports them.
    pub fn remove_unknown(&mut self, path: &str, value: &mut Value, schema: &Value) {
        if let Value::Array(items) = value {
            for item in items {
                self.remove_unknown(path, item, &schema["items"]);
            }
        } else if let Value::Object(fields) = value
            && let Some(properties) = schema["properties"].as_object()
        {
            let (known, unknown) =
                mem::take(fields).into_iter().partition(|(name, _)| properties.contains_key(name));
            *fields = known;
            self.report_left_out(path, &Value::Object(unknown));
            for (name, value) in fields {
                self.remove_unknown(&child_path(path, name), value, &properties[name]);
            }
        }
    }

    /// Takes the top-level fields that a JSON Schema has, and returns them as one object.
    pub fn take_known(&mut self, schema: &Value) -> Value {
        let mut known: Value = fields(&schema["properties"])
            .map(|(name, _)| (name.clone(), self.take(name)))
            .collect();
        prune(&mut known);
        self.remove_unknown("", &mut known, schema);
        known
    }

    /// Returns the notes on an object that has been imported, with one for each field not taken.
    pub fn into_notes(mut self) -> Vec<Note> {
        let mut remaining = self.body.take();
        for field in BOOKKEEPING_FIELDS.split(' ') {
            take(&mut remaining, field);
        }
        self.report_left_out("", &remaining);

        let mut notes = Vec::new();
        for Remark { status, field, message } in self.remarks {
            notes.push(Note::new(status, self.reported_as.clone(), &field, &message));
        }
        notes
    }
}

/// Puts a name in lower case, with one hyphen for each run of spaces and punctuation.
///
/// Characters outside ASCII stay, so that such a name is refused later rather than garbled.
pub fn normalize_name(name: &str) -> String {
    let name = name.to_lowercase();
    let is_separator = |c: char| c.is_whitespace() || c.is_ascii_punctuation();
    if name.chars().all(|c| c == '-' || !is_separator(c)) {
        return name;
    }
    let words: Vec<_> = name.split(is_separator).filter(|word| !word.is_empty()).collect();
    words.join("-")
}
