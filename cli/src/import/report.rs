//! Prints the report of an import.

use std::collections::BTreeMap;

use allot_bus_schemas::text::printable;
use allot_compat_runai::import::{Note, ObjectName, Report, Status};

use crate::output::{self, Cell, Rows};

/// Describes a report for people: its notes, its totals, and the next step if a file was written.
pub fn summary(report: &Report) -> String {
    let mut lines = note_lines(&report.notes);
    lines.push(totals(report));
    if let Some(file) = &report.file {
        lines.push(printable(&format!("Read {file}, then: allot apply -f {file}")));
    }
    lines.join("\n").trim_start().into()
}

/// Like [`summary`], but starts with a table of the objects that would be written.
pub fn dry_run_summary(report: &Report) -> String {
    let mut lines = vec![output::table(&report.objects) + "\n"];
    lines.extend(note_lines(&report.notes));
    lines.push(totals(report));
    lines.push("Nothing was written.".into());
    lines.join("\n").trim_start().into()
}

/// Prints each message once, with the objects that it concerns beneath it.
fn note_lines(notes: &[Note]) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<&Note>>::new();
    for note in notes {
        groups.entry((note.status, &note.reason, &note.remedy)).or_default().push(note);
    }
    let mut lines = Vec::new();
    for ((status, reason, remedy), notes) in groups {
        lines.push(printable(&format!("{}: {reason}; {remedy}", heading(status))));
        for Note { object, field, .. } in notes {
            let mut line = format!("  {} {}", object.kind, object.name);
            if !object.scope.is_empty() {
                line += &format!(" in {}", object.scope);
            }
            if !field.is_empty() {
                line += &format!(": {field}");
            }
            lines.push(printable(&line));
        }
    }
    lines
}

fn heading(status: Status) -> &'static str {
    match status {
        Status::Skipped => "Skipped",
        Status::LeftOut => "Left out",
        Status::Changed => "Changed",
        Status::ToDo => "To do",
    }
}

fn totals(report: &Report) -> String {
    let count = |status| report.notes.iter().filter(|note| note.status == status).count();
    format!(
        "\nManifests: {}. Skipped: {}. Fields left out: {}.",
        report.objects.len(),
        count(Status::Skipped),
        count(Status::LeftOut)
    )
}

impl Rows for ObjectName {
    const COLUMNS: &[&str] = &["kind", "name", "scope"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![[&self.kind, &self.name, &self.scope].map(Cell::from).into()]
    }
}

impl Rows for Report {
    const COLUMNS: &[&str] = &["status", "kind", "name", "scope", "field", "reason", "remedy"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let mut rows = Vec::new();
        for Note { status, object, field, reason, remedy } in &self.notes {
            let status = output::in_brief(status);
            let texts = [&status, &object.kind, &object.name, &object.scope, field, reason, remedy];
            rows.push(texts.map(Cell::from).into());
        }
        rows
    }
}
