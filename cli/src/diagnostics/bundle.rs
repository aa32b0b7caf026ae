//! The archive, and its manifest.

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

/// Of one part, before compression. There are eleven.
const PART_BYTES: usize = 16 * MIB;

const FOLDER: &str = "allot-diagnostics";

/// One file: a JSON list, with an entry on each line.
pub struct Part {
    name: &'static str,
    lines: VecDeque<String>,
    bytes: usize,
    left_out: u64,
    /// Why it is missing, or ends early.
    pub problem: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    /// Not in the archive, since a path says more about the caller than is needed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    collected_at: String,
    parts: Vec<Listed>,
}

#[derive(Serialize)]
struct Listed {
    file: String,
    entries: u64,
    problem: Option<String>,
}

pub struct Bundle {
    time: i64,
    pub parts: Vec<Part>,
}

impl Part {
    pub fn new(name: &'static str) -> Self {
        Self { name, lines: VecDeque::new(), bytes: 0, left_out: 0, problem: None }
    }

    /// When it is full the earliest entries go, which in the history are the oldest.
    pub fn push(&mut self, entry: &Value) {
        self.bytes += self.lines.push_back_mut(entry.to_string()).len();
        while self.bytes > PART_BYTES {
            self.bytes -= self.lines.pop_front().map_or(0, |line| line.len());
            self.left_out += 1;
        }
    }
}

impl Bundle {
    pub fn new(time: i64) -> Self {
        Self { time, parts: Vec::new() }
    }

    pub fn write(self, file: File) -> io::Result<Manifest> {
        let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
        let mut add = |name: &str, text: String| {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o600);
            header.set_mtime(self.time.unsigned_abs() / 1000);
            archive.append_data(&mut header, format!("{FOLDER}/{name}"), text.as_bytes())
        };
        let mut manifest =
            Manifest { file: None, collected_at: format_time(self.time), parts: Vec::new() };
        for Part { name, lines, left_out, problem, .. } in self.parts {
            let cut = (left_out > 0).then(|| {
                format!("its first {left_out} entries did not fit in {} MiB", PART_BYTES / MIB)
            });
            let problem = [problem, cut]
                .into_iter()
                .flatten()
                .reduce(|one, other| format!("{one}. And {other}"));
            let listed =
                Listed { file: format!("{name}.json"), entries: lines.len() as u64, problem };
            if listed.problem.is_none() || !lines.is_empty() {
                add(&listed.file, format!("[\n{}\n]\n", Vec::from(lines).join(",\n")))?;
            }
            manifest.parts.push(listed);
        }
        add("manifest.json", serde_json::to_string_pretty(&manifest)? + "\n")?;
        archive.into_inner()?.finish()?.flush().map(|()| manifest)
    }
}

impl Manifest {
    pub fn in_words(&self) -> String {
        let file = output::printable(self.file.as_deref().unwrap_or_default());
        format!("{}\n\nWrote {file}", output::table(std::slice::from_ref(self)))
    }
}

impl Rows for Manifest {
    const COLUMNS: &[&str] = &["file", "entries", "problem"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        self.parts
            .iter()
            .map(|own| vec![(&own.file).into(), own.entries.into(), own.problem.as_ref().into()])
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_full_part_keeps_its_latest_entries_and_says_so() {
        let (mut bundle, mut part) = (Bundle::new(0), Part::new("history"));
        (0..20).for_each(|number| part.push(&json!([number, "x".repeat(MIB)])));
        assert!(part.lines[0].starts_with("[5,") && part.bytes <= PART_BYTES);
        bundle.parts.push(part);
        let listed =
            &bundle.write(tempfile::tempfile().expect("a file")).expect("a bundle").parts[0];
        assert_eq!(
            (listed.entries, listed.problem.as_deref()),
            (15, Some("its first 5 entries did not fit in 16 MiB"))
        );
    }
}
