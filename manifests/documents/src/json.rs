//! Builds a document's tree of [`Node`]s from strict JSON, for interfaces that are defined to take
//! nothing else.
//!
//! The JSON parser tells the line of an error but not that of a value, so all these nodes are on
//! line 1.

use std::{cell::Cell, collections::BTreeSet, fmt};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use crate::{
    Node, Problem,
    node::{Entry, check_depth, duplicate_key},
};

const LINE: u32 = 1;

/// Parses exactly one JSON value, in UTF-8. The caller limits the number of bytes.
pub fn parse_json(bytes: &[u8]) -> Result<Node, Problem> {
    // RFC 8259 lets a parser ignore a byte-order mark, and some Windows tools write one.
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut parser = serde_json::Deserializer::from_slice(bytes);
    let problem = Cell::new(None);
    let parsed = NodeSeed { depth: 1, problem: &problem }.deserialize(&mut parser);
    parsed.and_then(|node| parser.end().map(|()| node)).map_err(|error| {
        let line = error.line() as u32;
        match problem.take() {
            Some(problem) => Problem { line: Some(line), ..problem },
            None => Problem::invalid(line, format!("this is not valid JSON: {error}")),
        }
    })
}

impl Node {
    /// Converts JSON that is already parsed, so that it can be read as leniently as a file.
    pub fn from_json(value: &serde_json::Value) -> Result<Self, Problem> {
        let problem = Cell::new(None);
        let converted = NodeSeed { depth: 1, problem: &problem }.deserialize(value);
        converted.map_err(|error| problem.take().unwrap_or_else(|| de::Error::custom(error)))
    }
}

#[derive(Clone, Copy)]
struct NodeSeed<'a> {
    depth: usize,
    /// Holds the reason when this module stops the parser, whose error type cannot carry it.
    problem: &'a Cell<Option<Problem>>,
}

impl NodeSeed<'_> {
    fn stop<E: de::Error>(self, problem: Problem) -> E {
        self.problem.set(Some(problem));
        E::custom("")
    }

    /// Returns the seed for the contents of an array or an object.
    fn enter<E: de::Error>(self) -> Result<Self, E> {
        check_depth(LINE, self.depth).map_err(|problem| self.stop(problem))?;
        Ok(Self { depth: self.depth + 1, ..self })
    }
}

impl<'de> DeserializeSeed<'de> for NodeSeed<'_> {
    type Value = Node;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for NodeSeed<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::null(LINE, "null"))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        Ok(Node::scalar(LINE, &value.to_string()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        Ok(Node::scalar(LINE, &value.to_string()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        Ok(Node::scalar(LINE, &value.to_string()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        Ok(Node::scalar(LINE, &value.to_string()))
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        Ok(Node::scalar(LINE, value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let inner = self.enter()?;
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(inner)? {
            items.push(item);
        }
        Node::list(LINE, items).map_err(|problem| self.stop(problem))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let inner = self.enter()?;
        let mut entries = Vec::new();
        // `Node::map` refuses duplicates too, but by then the parser has left the key's line.
        let mut names = BTreeSet::new();
        while let Some(name) = access.next_key::<String>()? {
            if names.contains(&name) {
                return Err(self.stop(duplicate_key(LINE, &name)));
            }
            let value = access.next_value_seed(inner)?;
            entries.push(Entry { key: Node::scalar(LINE, &name), value });
            names.insert(name);
        }
        Node::map(LINE, entries).map_err(|problem| self.stop(problem))
    }
}
