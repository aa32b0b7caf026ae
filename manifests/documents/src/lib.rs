//! Reading YAML and JSON as people and their editors write it, with a line in every error.
//!
//! A file is parsed into [`Node`]s that keep every scalar as text. What a scalar means is decided by the field that it
//! is read into, so `"2"` is a number where one is wanted, and `true` is a command where one is.

mod json;
mod read;
mod yaml;

use std::{fmt, io::Read, sync::Arc};

use allot_bus_schemas::{ErrorCode, Refusal, limits::MIB};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

const DEEPEST: u8 = 32;

#[derive(Clone, Debug)]
pub struct Node {
    pub line: u32,
    /// About how many bytes it comes to with its aliases expanded. Aliases share their target, and are never copied.
    size: u32,
    depth: u8,
    value: Value,
}

#[derive(Clone, Debug)]
enum Value {
    /// With the text that it was written as.
    Null(Arc<str>),
    Scalar(Arc<str>),
    List(Arc<[Node]>),
    Map(Arc<[(Node, Node)]>),
}

/// What is wrong with a file, and where.
#[derive(Debug)]
pub struct Problem {
    pub line: Option<u32>,
    pub refusal: Refusal,
}

impl Problem {
    pub fn invalid(line: u32, message: impl Into<String>) -> Self {
        Self { line: Some(line), refusal: Refusal::invalid(message) }
    }

    fn too_large(line: Option<u32>, message: String) -> Self {
        Self { line, refusal: Refusal::too_large(message) }
    }

    /// Puts the file, the line and the field into the message.
    pub fn in_file(self, file: &str) -> Refusal {
        let line = self.line.map(|line| format!(", line {line}")).unwrap_or_default();
        let located = Refusal::new(self.refusal.code(), format!("{file}{line}: {}", self.refusal));
        Refusal { violations: self.refusal.violations, ..located }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.refusal.fmt(f)
    }
}

impl std::error::Error for Problem {}

fn over(what: &str, most_bytes: usize) -> Problem {
    Problem::too_large(None, format!("{what} over {} MiB; split it", most_bytes / MIB))
}

/// A file's text, from UTF-8 or UTF-16.
pub fn read_text(source: impl Read, most_bytes: usize) -> Result<String, Problem> {
    let mut bytes = Vec::new();
    let read = source.take(most_bytes as u64 + 1).read_to_end(&mut bytes);
    read.map_err(|error| Problem {
        line: None,
        refusal: Refusal::invalid(format!("it cannot be read: {error}")),
    })?;
    if bytes.len() > most_bytes {
        return Err(over("it is", most_bytes));
    }
    decode(&bytes).map(Into::into)
}

/// The documents of a YAML or JSON file, without the empty ones.
pub fn parse(source: impl Read, most_bytes: usize) -> Result<Vec<Node>, Problem> {
    let text = read_text(source, most_bytes)?;
    // JSON has a parser of its own, which is far quicker, and knows the escapes that YAML does not.
    let mut documents = match text.trim_start().starts_with(['{', '[']).then(|| json::parse(&text))
    {
        Some(Ok(documents)) => documents,
        Some(Err(problem)) if problem.refusal.code() == ErrorCode::TooLarge => return Err(problem),
        Some(Err(problem)) => yaml::parse(&text)
            .map_err(|other| if other.line > problem.line { other } else { problem })?,
        None => yaml::parse(&text)?,
    };
    if documents.iter().map(Node::size).sum::<usize>() > most_bytes {
        return Err(over("with its aliases expanded it is", most_bytes));
    }
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

fn decode(bytes: &[u8]) -> Result<std::borrow::Cow<'_, str>, Problem> {
    // Without a byte-order mark, UTF-16 shows by the zero byte in its first character.
    let unmarked = match bytes {
        [0, 1..=255, ..] => UTF_16BE,
        [1..=255, 0, ..] => UTF_16LE,
        _ => UTF_8,
    };
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or((unmarked, 0));
    let (text, malformed) = encoding.decode_without_bom_handling(&bytes[mark..]);
    // YAML's parser would take a NUL for the end of the file.
    match text.find(|c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER)) {
        Some(place) => {
            let line = text[..place].matches('\n').count() as u32 + 1;
            Err(Problem::invalid(line, "this is not UTF-8 or UTF-16 text; save the file as UTF-8"))
        }
        None => Ok(text),
    }
}

impl Node {
    fn scalar(line: u32, text: &str, null: bool) -> Self {
        let value = if null { Value::Null(text.into()) } else { Value::Scalar(text.into()) };
        Self { line, size: (text.len() as u32).saturating_add(1), depth: 0, value }
    }

    fn list(line: u32, items: Vec<Self>) -> Result<Self, Problem> {
        let (size, depth) = measure(line, items.iter())?;
        Ok(Self { line, size, depth, value: Value::List(items.into()) })
    }

    fn map(line: u32, entries: Vec<(Self, Self)>) -> Result<Self, Problem> {
        let mut keys = Vec::with_capacity(entries.len());
        for (key, _) in &entries {
            keys.push((
                key.text().ok_or_else(|| {
                    Problem::invalid(key.line, "a key is a list or a mapping; make it a word")
                })?,
                key.line,
            ));
        }
        keys.sort_unstable();
        if let Some([_, (key, line)]) = keys.array_windows().find(|[a, b]| a.0 == b.0) {
            return Err(Problem::invalid(
                *line,
                format!("{key:?} is given twice; keep one, or put --- between documents"),
            ));
        }
        let (size, depth) = measure(line, entries.iter().flat_map(|(key, value)| [key, value]))?;
        Ok(Self { line, size, depth, value: Value::Map(entries.into()) })
    }

    pub fn size(&self) -> usize {
        self.size as usize
    }

    /// Without the fields, at any depth, that `is_unwanted` picks by name and value. Those named in `whole` stay as they are.
    #[must_use]
    pub fn pruned(&self, is_unwanted: &impl Fn(&str, &Self) -> bool, whole: &[&str]) -> Self {
        let entry = |(key, own): &(Self, Self)| match key.text().unwrap_or_default() {
            name if is_unwanted(name, own) => None,
            name if whole.contains(&name) => Some((key.clone(), own.clone())),
            _ => Some((key.clone(), own.pruned(is_unwanted, whole))),
        };
        let value = match &self.value {
            Value::List(items) => {
                Value::List(items.iter().map(|own| own.pruned(is_unwanted, whole)).collect())
            }
            Value::Map(entries) => Value::Map(entries.iter().filter_map(entry).collect()),
            plain => plain.clone(),
        };
        Self { value, ..self.clone() }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null(_))
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Null(text) | Value::Scalar(text) => Some(text),
            Value::List(_) | Value::Map(_) => None,
        }
    }

    /// A list's items. Anything else is a list of itself, and nothing is an empty list.
    pub fn items(&self) -> impl Iterator<Item = &Self> {
        let items =
            if let Value::List(items) = &self.value { items } else { std::slice::from_ref(self) };
        items.iter().filter(|item| !item.is_null())
    }

    fn entries(&self) -> &[(Self, Self)] {
        if let Value::Map(entries) = &self.value { entries } else { &[] }
    }

    fn entry(&self, key: &str) -> Option<&(Self, Self)> {
        self.entries().iter().find(|(own, _)| own.text() == Some(key))
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entry(key).map(|(_, value)| value).filter(|value| !value.is_null())
    }

    /// The line of a field such as `spec.compute`, or of as much of its path as is there.
    pub fn line_of(&self, field: &str) -> u32 {
        let mut node = self;
        let keys = field.split('.').map_while(|name| {
            let (key, value) = node.entry(name)?;
            node = value;
            Some(key.line)
        });
        keys.last().unwrap_or(self.line)
    }
}

fn measure<'a>(line: u32, parts: impl Iterator<Item = &'a Node>) -> Result<(u32, u8), Problem> {
    let (size, depth) = parts.fold((1_u32, 0), |(size, depth), part| {
        (size.saturating_add(part.size), part.depth.max(depth))
    });
    check_depth(line, usize::from(depth) + 1).map(|()| (size, depth + 1))
}

fn check_depth(line: u32, depth: usize) -> Result<(), Problem> {
    if depth > DEEPEST.into() {
        return Err(Problem::too_large(
            Some(line),
            format!("it nests more than {DEEPEST} deep; flatten it"),
        ));
    }
    Ok(())
}
