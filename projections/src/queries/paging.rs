//! Cuts long answers into pages that the bus can carry.
//!
//! The service keeps nothing for a client between pages. The token that ends a page has the commit
//! that the page reflects and where to go on, so any service can answer the next page consistently.

use allot_bus_schemas::{Refusal, limits::PAGE_BYTES, subjects::Format};
use prost::Message;

/// JSON takes about this many times the bytes of protobuf, at worst.
const JSON_GROWTH: usize = 6;

/// This allows for the tag and the length that precede each item of a list.
const ITEM_OVERHEAD_BYTES: usize = 4;

/// Where a page starts. Clients treat its text as opaque.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    /// The number of the commit that every page reflects.
    pub position: u64,
    /// The id of the page's first object, or its index in a list of items that have no ids.
    pub id: u64,
    /// A second number for the queries that need one: a pod's index, a time or another position.
    pub part: u64,
}

impl Cursor {
    pub fn token(self) -> String {
        format!("{}.{}.{}", self.position, self.id, self.part)
    }
}

/// Returns the token of the page that starts at `next_id`, or an empty one after the last page.
pub fn next_page_token(position: u64, next_id: Option<u64>) -> String {
    match next_id {
        Some(id) => Cursor { position, id, part: 0 }.token(),
        None => String::new(),
    }
}

/// The page that is being filled. Its last item may take it over its size.
#[derive(Clone, Copy)]
pub struct Page {
    /// This is `None` for the first page.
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
        self.bytes_left = self.bytes_left.saturating_sub(item.encoded_len() + ITEM_OVERHEAD_BYTES);
        item
    }

    /// Like [`Self::fill`], for items without ids. It skips those that earlier pages had.
    pub fn fill_by_index<T: Message>(
        &mut self,
        into: &mut Vec<T>,
        items: impl IntoIterator<Item = T>,
    ) -> Option<u64> {
        let remaining = (0..).zip(items).skip(self.start().id as usize);
        self.fill(into, remaining)
    }

    /// Takes items until the page is full, and returns the id of the first that did not fit.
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
