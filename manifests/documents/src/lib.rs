//! Reads YAML and JSON documents, with a line number in every error.
//!
//! Reading has two steps. [`parse`] turns a file into [`Node`]s, which keep every scalar as text.
//! [`Node::read`] then turns a node into a typed value, and the type of each field decides what
//! its scalar means. So `"2"` is a number where a number is wanted, and `true` is a command where
//! a command is wanted.
//!
//! Files come from users, so their size, their depth and the expansion of their aliases are all
//! limited.

mod deserializer;
mod json;
mod node;
mod problem;
mod yaml;

use std::io::Read;

use allot_bus_schemas::{Refusal, limits::MIB};
pub use json::parse_json;
pub use node::Node;
pub use problem::Problem;
pub use yaml::to_yaml;

/// Parses a YAML or JSON file, and returns the documents in it that are not empty.
///
/// JSON is a subset of YAML, so one parser reads both.
pub fn parse(source: impl Read, max_bytes: usize) -> Result<Vec<Node>, Problem> {
    let text = read_text(source, max_bytes)?;
    let mut documents = yaml::parse(&text)?;
    let expanded_bytes: usize = documents.iter().map(Node::size).sum();
    if expanded_bytes > max_bytes {
        let message =
            format!("with its aliases expanded it is over {} MiB; split it", max_bytes / MIB);
        return Err(Refusal::too_large(message).into());
    }
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

/// Reads a file as text. It must be UTF-8, unless a byte-order mark says that it is UTF-16.
pub fn read_text(source: impl Read, max_bytes: usize) -> Result<String, Problem> {
    let mut bytes = Vec::new();
    if let Err(error) = source.take(max_bytes as u64 + 1).read_to_end(&mut bytes) {
        return Err(Refusal::invalid(format!("it cannot be read: {error}")).into());
    }
    if bytes.len() > max_bytes {
        let message = format!("it is over {} MiB; split it", max_bytes / MIB);
        return Err(Refusal::too_large(message).into());
    }

    let (text, _encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);

    // NUL is valid UTF-8, but no document may hold one. UTF-16 without a mark is full of them.
    let is_bad = |c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER);
    if let Some(offset) = text.find(is_bad) {
        let line = text[..offset].matches('\n').count() as u32 + 1;
        return Err(Problem::invalid(
            line,
            "this is not UTF-8 text, nor UTF-16 with a byte-order mark; save the file as UTF-8",
        ));
    }
    Ok(text.into_owned())
}
