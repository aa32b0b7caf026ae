//! Writes a support bundle: a compressed tar file with one JSON file for each part, and a manifest
//! that says which parts are incomplete.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Write},
};

use allot_bus_schemas::{limits::MIB, units::format_time};
use flate2::{Compression, write::GzEncoder};
use serde::Serialize;
use serde_json::Value;

use crate::output::{self, Cell, Rows};

/// The largest size of one part before compression. A bundle has eleven parts.
const MAX_PART_BYTES: usize = 16 * MIB;

const FOLDER: &str = "allot-diagnostics";

/// One file of the bundle. It is a JSON list with one entry on each line.
pub struct Part {
    name: &'static str,
    lines: VecDeque<String>,
    bytes: usize,
    left_out: u64,
    /// Why the part is missing or incomplete.
    pub problem: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    /// The bundle's path. It is printed but not stored in the archive, since a path can reveal
    /// details about the caller.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    collected_at: String,
    parts: Vec<ManifestEntry>,
}

#[derive(Serialize)]
struct ManifestEntry {
    file: String,
    entries: u64,
    problem: Option<String>,
}

pub struct Bundle {
    time_ms: i64,
    pub parts: Vec<Part>,
}

impl Part {
    pub fn new(name: &'static str) -> Self {
        Self { name, lines: VecDeque::new(), bytes: 0, left_out: 0, problem: None }
    }

    /// Adds an entry. When the part is full, its earliest entries are dropped, so the history keeps
    /// its most recent events.
    pub fn push(&mut self, entry: &Value) {
        self.bytes += self.lines.push_back_mut(entry.to_string()).len();
        while self.bytes > MAX_PART_BYTES {
            self.bytes -= self.lines.pop_front().map_or(0, |line| line.len());
            self.left_out += 1;
        }
    }
}

impl Bundle {
    pub fn new(time_ms: i64) -> Self {
        Self { time_ms, parts: Vec::new() }
    }

    pub fn write(self, file: File) -> io::Result<Manifest> {
        let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
        let mut add = |name: &str, text: String| {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o600);
            header.set_mtime(self.time_ms.unsigned_abs() / 1000);
            archive.append_data(&mut header, format!("{FOLDER}/{name}"), text.as_bytes())
        };
        let mut manifest =
            Manifest { file: None, collected_at: format_time(self.time_ms), parts: Vec::new() };
        for Part { name, lines, left_out, mut problem, .. } in self.parts {
            if left_out > 0 {
                let overflow = format!(
                    "its first {left_out} entries did not fit in {} MiB",
                    MAX_PART_BYTES / MIB
                );
                problem = Some(match problem {
                    Some(earlier) => format!("{earlier}. And {overflow}"),
                    None => overflow,
                });
            }
            let listed = ManifestEntry {
                file: format!("{name}.json"),
                entries: lines.len() as u64,
                problem,
            };
            if listed.problem.is_none() || !lines.is_empty() {
                add(&listed.file, format!("[\n{}\n]\n", Vec::from(lines).join(",\n")))?;
            }
            manifest.parts.push(listed);
        }
        add("manifest.json", serde_json::to_string_pretty(&manifest)? + "\n")?;
        archive.into_inner()?.finish()?.flush()?;
        Ok(manifest)
    }
}

impl Manifest {
    pub fn to_text(&self) -> String {
        let file = output::printable(self.file.as_deref().unwrap_or_default());
        format!("{}\n\nWrote {file}", output::table(std::slice::from_ref(self)))
    }
}

impl Rows for Manifest {
    const COLUMNS: &[&str] = &["file", "entries", "problem"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        self.parts
            .iter()
            .map(|part| {
                vec![(&part.file).into(), part.entries.into(), part.problem.as_ref().into()]
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_full_part_keeps_its_latest_entries_and_says_so() {
        let mut bundle = Bundle::new(0);
        let mut part = Part::new("history");
        for number in 0..20 {
            part.push(&json!([number, "x".repeat(MIB)]));
        }
        assert!(part.lines[0].starts_with("[5,") && part.bytes <= MAX_PART_BYTES);
        bundle.parts.push(part);
        let listed =
            &bundle.write(tempfile::tempfile().expect("a file")).expect("a bundle").parts[0];
        assert_eq!(
            (listed.entries, listed.problem.as_deref()),
            (15, Some("its first 5 entries did not fit in 16 MiB"))
        );
    }
}
