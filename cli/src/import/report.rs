//! What was carried over, and what was not.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::output::{self, Cell, Rows, printable};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    /// The whole object.
    Skipped,
    /// A field of an object that is there.
    LeftOut,
    Changed,
    /// Something that no manifest can do.
    ToDo,
}

#[derive(Clone, Default, Serialize)]
pub struct Object {
    pub kind: String,
    pub name: String,
    /// Empty if it has none, or it is not known.
    pub scope: String,
}

#[derive(Serialize)]
pub struct Note {
    pub status: Status,
    /// By its name in Run:ai.
    #[serde(flatten)]
    pub object: Object,
    pub field: String,
    pub reason: String,
    pub remedy: String,
}

#[derive(Default, Serialize)]
pub struct Report {
    /// Unset if nothing was written.
    pub file: Option<String>,
    pub objects: Vec<Object>,
    pub notes: Vec<Note>,
}

impl Note {
    /// `message` is as a refusal's: the cause, a semicolon and the remedy.
    pub fn new(status: Status, object: Object, field: &str, message: &str) -> Self {
        let (reason, remedy) =
            message.split_once("; ").unwrap_or((message, "correct it, and import again"));
        Self { status, object, field: field.into(), reason: reason.into(), remedy: remedy.into() }
    }
}

impl Status {
    fn heading(self) -> &'static str {
        match self {
            Self::Skipped => "Skipped",
            Self::LeftOut => "Left out",
            Self::Changed => "Changed",
            Self::ToDo => "To do",
        }
    }
}

impl Report {
    pub fn in_words(&self, is_dry_run: bool) -> String {
        let mut lines = Vec::new();
        if is_dry_run {
            lines.push(output::table(&self.objects) + "\n");
        }
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for note in &self.notes {
            groups.entry((note.status, &note.reason, &note.remedy)).or_default().push(note);
        }
        for ((status, reason, remedy), notes) in groups {
            lines.push(printable(&format!("{}: {reason}; {remedy}", status.heading())).to_string());
            for Note { object: Object { kind, name, scope }, field, .. } in notes {
                let after = |lead: &str, text: &str| {
                    if text.is_empty() { String::new() } else { [lead, text].concat() }
                };
                let line = format!("  {kind} {name}{}{}", after(" in ", scope), after(": ", field));
                lines.push(printable(&line).to_string());
            }
        }
        let count = |status| self.notes.iter().filter(|note| note.status == status).count();
        let (objects, skipped, left_out) =
            (self.objects.len(), count(Status::Skipped), count(Status::LeftOut));
        lines.push(format!(
            "\nManifests: {objects}. Skipped: {skipped}. Fields left out: {left_out}."
        ));
        match &self.file {
            Some(file) => lines
                .push(printable(&format!("Read {file}, then: allot apply -f {file}")).to_string()),
            None if is_dry_run => lines.push("Nothing was written.".into()),
            None => {}
        }
        lines.join("\n").trim_start().into()
    }
}

impl Rows for Object {
    const COLUMNS: &[&str] = &["kind", "name", "scope"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![[&self.kind, &self.name, &self.scope].map(Cell::from).into()]
    }
}

impl Rows for Report {
    const COLUMNS: &[&str] = &["status", "kind", "name", "scope", "field", "reason", "remedy"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let row = |Note { status, object, field, reason, remedy }: &Note| {
            [
                &output::in_brief(status),
                &object.kind,
                &object.name,
                &object.scope,
                field,
                reason,
                remedy,
            ]
            .map(Cell::from)
            .into()
        };
        self.notes.iter().map(row).collect()
    }
}
