//! The tree that a document is parsed into.

use std::sync::Arc;

use crate::Problem;

/// How deeply lists and mappings may nest. Code that walks a document recurses, so this limit
/// also bounds its stack.
const MAX_DEPTH: u8 = 32;

/// A scalar, a list or a mapping, with the line on which it starts.
///
/// Cloning a node shares its contents. An alias is such a clone, so a small file cannot make the
/// parser use much memory.
#[derive(Clone, Debug)]
pub struct Node {
    pub line: u32,
    /// Roughly how many bytes the node would take with its aliases expanded.
    size: u32,
    /// How many levels of lists and mappings the node has. A scalar has none.
    depth: u8,
    pub(crate) content: Content,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    /// A null keeps its spelling, because `null` can also be a word in a command.
    Null(Arc<str>),
    Scalar(Arc<str>),
    List(Arc<[Node]>),
    Map(Arc<[Entry]>),
}

/// A mapping's key, which is always a scalar, and its value.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub key: Node,
    pub value: Node,
}

impl Entry {
    pub fn name(&self) -> &str {
        self.key.text().unwrap_or_default()
    }
}

impl Node {
    pub fn scalar(line: u32, text: &str) -> Self {
        let size = (text.len() as u32).saturating_add(1);
        Self { line, size, depth: 0, content: Content::Scalar(text.into()) }
    }

    pub(crate) fn null(line: u32, spelling: &str) -> Self {
        let size = spelling.len() as u32 + 1;
        Self { line, size, depth: 0, content: Content::Null(spelling.into()) }
    }

    pub(crate) fn list(line: u32, items: Vec<Self>) -> Result<Self, Problem> {
        let Extent { size, depth } = Extent::around(line, items.iter())?;
        Ok(Self { line, size, depth, content: Content::List(items.into()) })
    }

    pub(crate) fn map(line: u32, entries: Vec<Entry>) -> Result<Self, Problem> {
        check_keys(&entries)?;
        let children = entries.iter().flat_map(|entry| [&entry.key, &entry.value]);
        let Extent { size, depth } = Extent::around(line, children)?;
        Ok(Self { line, size, depth, content: Content::Map(entries.into()) })
    }

    /// Returns roughly how many bytes the node would take with its aliases expanded.
    pub fn size(&self) -> usize {
        self.size as usize
    }

    pub fn is_null(&self) -> bool {
        matches!(self.content, Content::Null(_))
    }

    /// Returns the text of a scalar, or the spelling of a null.
    pub fn text(&self) -> Option<&str> {
        match &self.content {
            Content::Null(text) | Content::Scalar(text) => Some(text),
            Content::List(_) | Content::Map(_) => None,
        }
    }

    /// Returns a list's items, without any nulls. Any other node counts as a list of itself.
    pub fn items(&self) -> impl Iterator<Item = &Self> {
        let items = match &self.content {
            Content::List(items) => items,
            _ => std::slice::from_ref(self),
        };
        items.iter().filter(|item| !item.is_null())
    }

    /// Returns a mapping's entries. Any other node has none.
    pub(crate) fn entries(&self) -> &[Entry] {
        match &self.content {
            Content::Map(entries) => entries,
            _ => &[],
        }
    }

    fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries().iter().find(|entry| entry.name() == key)
    }

    /// Returns the value of a mapping's key, unless that value is null.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let value = &self.entry(key)?.value;
        if value.is_null() { None } else { Some(value) }
    }

    /// Returns the line of a field such as `spec.compute`. If the field is not there, returns the
    /// line of the nearest field above it that is.
    pub fn line_of(&self, field: &str) -> u32 {
        let mut node = self;
        let mut line = self.line;
        for name in field.split('.') {
            let Some(entry) = node.entry(name) else { break };
            line = entry.key.line;
            node = &entry.value;
        }
        line
    }

    /// Returns a copy without the fields, at any depth, for whose name and value `is_unwanted`
    /// holds. Nothing is removed from inside a field that `kept_whole` names.
    #[must_use]
    pub fn pruned(&self, is_unwanted: &impl Fn(&str, &Self) -> bool, kept_whole: &[&str]) -> Self {
        let content = match &self.content {
            Content::List(items) => Content::List(
                items.iter().map(|item| item.pruned(is_unwanted, kept_whole)).collect(),
            ),
            Content::Map(entries) => {
                let mut kept = Vec::new();
                for entry in entries.iter() {
                    if is_unwanted(entry.name(), &entry.value) {
                        continue;
                    }
                    let value = if kept_whole.contains(&entry.name()) {
                        entry.value.clone()
                    } else {
                        entry.value.pruned(is_unwanted, kept_whole)
                    };
                    kept.push(Entry { key: entry.key.clone(), value });
                }
                Content::Map(kept.into())
            }
            scalar => scalar.clone(),
        };
        Self { content, ..*self }
    }
}

/// The size and the depth of a list or a mapping.
struct Extent {
    size: u32,
    depth: u8,
}

impl Extent {
    fn around<'a>(line: u32, children: impl Iterator<Item = &'a Node>) -> Result<Self, Problem> {
        let mut extent = Self { size: 1, depth: 1 };
        for child in children {
            extent.size = extent.size.saturating_add(child.size);
            extent.depth = extent.depth.max(child.depth + 1);
        }
        check_depth(line, extent.depth.into())?;
        Ok(extent)
    }
}

/// Refuses a key that is not a scalar, or that is there twice.
fn check_keys(entries: &[Entry]) -> Result<(), Problem> {
    let mut keys = Vec::with_capacity(entries.len());
    for Entry { key, .. } in entries {
        let Some(name) = key.text() else {
            return Err(Problem::invalid(key.line, "a key is a list or a mapping; make it a word"));
        };
        keys.push((name, key.line));
    }
    keys.sort_unstable();
    for [(previous_name, _), (name, line)] in keys.array_windows() {
        if name == previous_name {
            return Err(duplicate_key(*line, name));
        }
    }
    Ok(())
}

pub(crate) fn duplicate_key(line: u32, name: &str) -> Problem {
    let message = format!("{name:?} is given twice; keep one, or put --- between documents");
    Problem::invalid(line, message)
}

pub(crate) fn check_depth(line: u32, depth: usize) -> Result<(), Problem> {
    if depth > MAX_DEPTH.into() {
        return Err(too_deep(line));
    }
    Ok(())
}

pub(crate) fn too_deep(line: u32) -> Problem {
    Problem::too_large(line, format!("it nests more than {MAX_DEPTH} deep; flatten it"))
}
