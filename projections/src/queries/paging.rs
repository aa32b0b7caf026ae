//! Cutting long answers into pages that the bus can carry.

use allot_bus_schemas::{Refusal, limits::PAGE_BYTES, subjects::Format};
use prost::Message;

/// JSON takes about this many times the bytes of protobuf, at worst.
const JSON_GROWTH: usize = 6;

/// Where a page starts. Clients treat its text as opaque.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    /// The commit that every page is true of.
    pub position: u64,
    pub id: u64,
    /// Within the object `id`.
    pub part: u64,
}

impl Cursor {
    pub fn token(self) -> String {
        format!("{}.{}.{}", self.position, self.id, self.part)
    }
}

#[derive(Clone, Copy)]
pub struct Page {
    /// `None` for the first page.
    pub cursor: Option<Cursor>,
    bytes_left: usize,
}

impl Page {
    pub fn new(token: &str, format: Format) -> Result<Self, Refusal> {
        let numbers: Result<Vec<u64>, _> = token.split('.').map(str::parse).collect();
        let cursor = match numbers.as_deref() {
            _ if token.is_empty() => None,
            Ok(&[position, id, part]) => Some(Cursor { position, id, part }),
            _ => {
                return Err(Refusal::invalid("give the previous answer's nextPage, unchanged")
                    .within("page"));
            }
        };
        Ok(Self {
            cursor,
            bytes_left: if format == Format::Json { PAGE_BYTES / JSON_GROWTH } else { PAGE_BYTES },
        })
    }

    pub fn start(&self) -> Cursor {
        self.cursor.unwrap_or_default()
    }

    pub fn is_full(&self) -> bool {
        self.bytes_left == 0
    }

    /// Counts the item as part of this page.
    pub fn take<T: Message>(&mut self, item: T) -> T {
        self.bytes_left = self.bytes_left.saturating_sub(item.encoded_len() + 4);
        item
    }

    /// Takes items, which come with their ids, until the page is full. Returns the id that the next page starts at.
    pub fn fill<T: Message>(
        &mut self,
        into: &mut Vec<T>,
        items: impl Iterator<Item = (u64, T)>,
    ) -> Option<u64> {
        for (id, item) in items {
            if self.is_full() {
                return Some(id);
            }
            into.push(self.take(item));
        }
        None
    }
}
