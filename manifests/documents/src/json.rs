//! From JSON to nodes. The parser tells no positions, so lines are counted as it reads.

use std::{
    cell::{Cell, RefCell},
    fmt, io,
};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::{Node, Problem, check_depth};

#[derive(Default)]
struct Progress {
    /// Of the last character that was not white space, since the parser reads one past a number.
    line: Cell<u32>,
    /// An error of ours, which the parser's own type cannot carry.
    problem: RefCell<Option<Problem>>,
}

struct Counting<'a> {
    rest: &'a [u8],
    newlines: u32,
    progress: &'a Progress,
}

impl io::Read for Counting<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Some((slot, (&byte, rest))) = into.first_mut().zip(self.rest.split_first()) else {
            return Ok(0);
        };
        (*slot, self.rest) = (byte, rest);
        self.newlines += u32::from(byte == b'\n');
        if !byte.is_ascii_whitespace() {
            self.progress.line.set(self.newlines + 1);
        }
        Ok(1)
    }
}

/// Several values in a row, as `jq` prints them, are several documents.
pub(super) fn parse(text: &str) -> Result<Vec<Node>, Problem> {
    let progress = Progress::default();
    let mut parser = serde_json::Deserializer::from_reader(Counting {
        rest: text.as_bytes(),
        newlines: 0,
        progress: &progress,
    });
    let mut documents = Vec::new();
    while parser.end().is_err() {
        documents.push(Seed { progress: &progress, depth: 1 }.deserialize(&mut parser).map_err(
            |error| {
                progress.problem.take().unwrap_or_else(|| {
                    Problem::invalid(
                        error.line() as u32,
                        format!("this is not valid JSON: {error}"),
                    )
                })
            },
        )?);
    }
    Ok(documents)
}

#[derive(Clone, Copy)]
struct Seed<'a> {
    progress: &'a Progress,
    depth: usize,
}

impl Seed<'_> {
    fn scalar<E>(self, text: &str) -> Result<Node, E> {
        Ok(Node::scalar(self.progress.line.get(), text, false))
    }

    fn check<T, E: de::Error>(self, outcome: Result<T, Problem>) -> Result<T, E> {
        outcome.map_err(|problem| {
            self.progress.problem.replace(Some(problem));
            E::custom("")
        })
    }

    /// The line where a list or an object starts, and the seed for its parts.
    fn enter<E: de::Error>(self) -> Result<(u32, Self), E> {
        let line = self.progress.line.get();
        self.check(check_depth(line, self.depth))
            .map(|()| (line, Self { depth: self.depth + 1, ..self }))
    }
}

impl<'de> DeserializeSeed<'de> for Seed<'_> {
    type Value = Node;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seed<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::scalar(self.progress.line.get(), "null", true))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        self.scalar(&value.to_string())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        self.scalar(&value.to_string())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        self.scalar(&value.to_string())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        self.scalar(&value.to_string())
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        self.scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let ((line, inner), mut items) = (self.enter()?, Vec::new());
        while let Some(item) = access.next_element_seed(inner)? {
            items.push(item);
        }
        self.check(Node::list(line, items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let ((line, inner), mut entries) = (self.enter()?, Vec::new());
        while let Some(entry) = access.next_entry_seed(inner, inner)? {
            entries.push(entry);
        }
        self.check(Node::map(line, entries))
    }
}
