//! From YAML's events to nodes.

use std::collections::{BTreeSet, HashMap};

use saphyr_parser::{Event, Parser, ScalarStyle};

use super::{Node, Problem, Value, check_depth};

/// A merge key copies entries, where an alias only shares them, so the copies in one file are counted.
const MAX_MERGED: usize = 4_000_000;

/// A list or a mapping whose end has not come yet. A mapping's parts are its keys and values in turn.
struct Open {
    line: u32,
    anchor: usize,
    parts: Vec<Node>,
}

pub(super) fn parse(text: &str) -> Result<Vec<Node>, Problem> {
    let mut documents = Vec::new();
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, Node> = HashMap::new();
    let mut merged = 0;
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| {
            Problem::invalid(
                error.marker().line() as u32,
                format!("this is not valid YAML: {}; check indentation and quotes", error.info()),
            )
        })?;
        let line = span.start.line() as u32;
        let (node, anchor) = match event {
            Event::Scalar(.., Some(tag))
            | Event::SequenceStart(_, Some(tag))
            | Event::MappingStart(_, Some(tag))
                if !tag.is_yaml_core_schema() =>
            {
                return Err(Problem::invalid(
                    line,
                    format!("the tag {tag} means nothing here; remove it, or quote the value"),
                ));
            }
            Event::Scalar(text, style, anchor, _) => {
                let null = style == ScalarStyle::Plain
                    && matches!(&*text, "" | "~" | "null" | "Null" | "NULL");
                (Node::scalar(line, &text, null), anchor)
            }
            Event::Alias(anchor) => {
                let target = anchors.get(&anchor).ok_or_else(|| {
                    Problem::invalid(line, "an alias is inside its own anchor; move it out")
                })?;
                (target.clone(), 0)
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push(Open { line, anchor, parts: Vec::new() });
                check_depth(line, open.len())?;
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(Open { line, anchor, parts }) = open.pop() else { continue };
                (
                    if event == Event::SequenceEnd {
                        Node::list(line, parts)?
                    } else {
                        mapping(line, parts, &mut merged)?
                    },
                    anchor,
                )
            }
            _ => continue,
        };
        if anchor != 0 {
            anchors.insert(anchor, node.clone());
        }
        open.last_mut().map_or(&mut documents, |parent| &mut parent.parts).push(node);
    }
    Ok(documents)
}

/// Under `<<`, a mapping takes in the entries of others that it does not have itself.
fn mapping(line: u32, parts: Vec<Node>, merged: &mut usize) -> Result<Node, Problem> {
    let mut parts = parts.into_iter();
    let entries = std::iter::from_fn(|| parts.next().zip(parts.next()));
    let (sources, mut entries): (Vec<_>, Vec<_>) =
        entries.partition(|(key, _)| key.text() == Some("<<"));
    if !sources.is_empty() {
        let mut keys: BTreeSet<_> =
            entries.iter().filter_map(|(key, _)| key.text().map(str::to_owned)).collect();
        for source in sources.iter().flat_map(|(_, value)| value.items()) {
            let Value::Map(others) = &source.value else {
                return Err(Problem::invalid(
                    line,
                    "<< merges mappings only; give it an alias of one",
                ));
            };
            *merged += others.len();
            if *merged > MAX_MERGED {
                return Err(Problem::too_large(
                    Some(line),
                    format!("it merges over {MAX_MERGED} entries; split it"),
                ));
            }
            entries.extend(
                others
                    .iter()
                    .filter(|(key, _)| keys.insert(key.text().unwrap_or_default().to_owned()))
                    .cloned(),
            );
        }
    }
    Node::map(line, entries)
}
