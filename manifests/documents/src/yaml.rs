//! Builds a document's tree of [`Node`]s from the YAML parser's events, and writes YAML.
//!
//! The library could deserialize straight into typed values. Nodes come in between because a
//! refusal may arrive long after parsing, from the control service, and still needs its line.

use std::collections::{BTreeSet, HashMap};

use allot_bus_schemas::Refusal;
use serde::Serialize;
use serde_saphyr::granit_parser::{ErrorKind, Event, Parser, ScalarStyle, ScanError};

use crate::{
    Node, Problem,
    node::{Content, Entry, check_depth, too_deep},
};

/// How many entries the merge keys (`<<`) of one file may copy. An alias only shares its target,
/// but a merge copies entries, so without a limit a small file could use much memory.
const MAX_MERGED_ENTRIES: usize = 4_000_000;

/// The parser's anchor id for a node that has no anchor.
const NO_ANCHOR: usize = 0;

/// Writes a value as one YAML document. Long strings stay on one line, so that `grep` finds them.
pub fn to_yaml(value: &impl Serialize) -> Result<String, Refusal> {
    let options = serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX };
    serde_saphyr::to_string_with_options(value, options)
        .map_err(|error| Refusal::invalid(format!("this cannot be written as YAML: {error}")))
}

pub(crate) fn parse(text: &str) -> Result<Vec<Node>, Problem> {
    let mut builder = Builder::default();
    let mut rest = Some(text);
    while let Some(text) = rest {
        rest = builder.parse_stream(text)?;
    }
    Ok(builder.documents)
}

#[derive(Default)]
struct Builder {
    documents: Vec<Node>,
    /// The lists and mappings that have begun and not yet ended, outermost first.
    open: Vec<OpenCollection>,
    anchors: HashMap<usize, Node>,
    merged_entries: usize,
    /// How many lines of the file come before the text that the parser is working on.
    lines_before: u32,
}

struct OpenCollection {
    line: u32,
    anchor_id: usize,
    /// A list's items, or a mapping's keys and values in turn.
    children: Vec<Node>,
}

impl Builder {
    /// Parses `text` as far as YAML allows, and returns what remains, if anything.
    ///
    /// YAML wants `---` between documents, but `jq` prints one JSON value after another with
    /// nothing in between. So the text after such a value is returned, to be parsed by itself.
    fn parse_stream<'a>(&mut self, text: &'a str) -> Result<Option<&'a str>, Problem> {
        for result in Parser::new_from_str(text) {
            let (event, span) = result.map_err(|error| self.syntax_problem(&error))?;
            let line = self.lines_before + span.start.line() as u32;
            let ends_collection =
                matches!(event, Event::SequenceEnd { .. } | Event::MappingEnd { .. });
            self.add_event(event, line)?;

            if ends_collection
                && self.open.is_empty()
                && let Some(end) = span.start.byte_offset()
                && let Some(rest) = text[end..].strip_prefix(['}', ']'])
                && rest.trim_start().starts_with(['{', '['])
            {
                self.lines_before = line - 1;
                return Ok(Some(rest));
            }
        }
        Ok(None)
    }

    fn syntax_problem(&self, error: &ScanError) -> Problem {
        let line = self.lines_before + error.marker().line() as u32;
        // The parser looks ahead, so it can reach its own, higher depth limit before `check_depth`
        // fails.
        if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) {
            return too_deep(line);
        }
        let cause = error.info();
        let message =
            format!("this is not valid YAML or JSON: {cause}; check indentation and quotes");
        Problem::invalid(line, message)
    }

    fn add_event(&mut self, event: Event, line: u32) -> Result<(), Problem> {
        if let Some(tag) = event.tag()
            && !tag.is_yaml_core_schema()
        {
            let message =
                format!("the tag {tag} means nothing here; remove it, or quote the value");
            return Err(Problem::invalid(line, message));
        }
        match event {
            Event::Scalar { value, style, anchor_id, .. } => {
                let is_null = matches!(style, ScalarStyle::Plain { .. })
                    && matches!(&*value, "" | "~" | "null" | "Null" | "NULL");
                let node =
                    if is_null { Node::null(line, &value) } else { Node::scalar(line, &value) };
                self.add_node(node, anchor_id);
            }
            Event::Alias { anchor_id, .. } => {
                let Some(target) = self.anchors.get(&anchor_id) else {
                    let message = "an alias is inside its own anchor; move it out";
                    return Err(Problem::invalid(line, message));
                };
                self.add_node(target.clone(), NO_ANCHOR);
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                // Ids start afresh with each parser, so an earlier document may have used this one.
                self.anchors.remove(&anchor_id);
                self.open.push(OpenCollection { line, anchor_id, children: Vec::new() });
                check_depth(line, self.open.len())?;
            }
            Event::SequenceEnd { .. } => {
                if let Some(list) = self.open.pop() {
                    self.add_node(Node::list(list.line, list.children)?, list.anchor_id);
                }
            }
            Event::MappingEnd { .. } => {
                if let Some(mapping) = self.open.pop() {
                    let node = self.build_mapping(mapping.line, mapping.children)?;
                    self.add_node(node, mapping.anchor_id);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn add_node(&mut self, node: Node, anchor_id: usize) {
        if anchor_id != NO_ANCHOR {
            self.anchors.insert(anchor_id, node.clone());
        }
        match self.open.last_mut() {
            Some(parent) => parent.children.push(node),
            None => self.documents.push(node),
        }
    }

    fn build_mapping(&mut self, line: u32, children: Vec<Node>) -> Result<Node, Problem> {
        let mut entries = Vec::with_capacity(children.len() / 2);
        let mut merge_sources = Vec::new();
        let mut children = children.into_iter();
        while let (Some(key), Some(value)) = (children.next(), children.next()) {
            if key.text() == Some("<<") {
                merge_sources.extend(value.items().cloned());
            } else {
                entries.push(Entry { key, value });
            }
        }
        if !merge_sources.is_empty() {
            self.merge(line, &mut entries, &merge_sources)?;
        }
        Node::map(line, entries)
    }

    /// Adds the entries of the mappings `sources` whose keys are not in `entries` yet.
    fn merge(
        &mut self,
        line: u32,
        entries: &mut Vec<Entry>,
        sources: &[Node],
    ) -> Result<(), Problem> {
        let mut names: BTreeSet<_> = entries.iter().map(|entry| entry.name().to_owned()).collect();
        for source in sources {
            let Content::Map(source_entries) = &source.content else {
                let message = "<< merges mappings only; give it an alias of one";
                return Err(Problem::invalid(line, message));
            };
            self.merged_entries += source_entries.len();
            if self.merged_entries > MAX_MERGED_ENTRIES {
                let message = format!("it merges over {MAX_MERGED_ENTRIES} entries; split it");
                return Err(Problem::too_large(line, message));
            }
            for entry in source_entries.iter() {
                if names.insert(entry.name().to_owned()) {
                    entries.push(entry.clone());
                }
            }
        }
        Ok(())
    }
}
