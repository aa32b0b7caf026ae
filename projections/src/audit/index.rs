//! Stores the history's entries, with an inverted index to search them.
//!
//! Sled's memory and its time to open grow with its number of keys, so neither an entry nor a term
//! has a key of its own. Entries with consecutive ids are stored in a *block*, and consecutive
//! blocks make up a *volume*. For each volume, a *posting* lists the blocks that have a *term*,
//! which is one value of a searchable field, such as a project's name.
//!
//! The postings of the last volume are only in memory, and are rebuilt from its blocks at start-up.
//! When the next volume begins they are written once, sorted by term and cut into *pages*. A page's
//! key ends with its last term, so one range scan finds the only page that can have a given term.

use std::{
    collections::HashMap,
    sync::{PoisonError, RwLock},
};

use anyhow::{Context, ensure};
use prost::Message;
use smallvec::SmallVec;

use super::{
    BLOCK_PREFIX, PAGE_PREFIX, key,
    record::{Block, Record},
    terms::{self, Term},
};
use crate::checked_db::{Batch, CheckedDb};

pub const ENTRIES_PER_BLOCK: u64 = 64;

/// A search reads a page of each volume, which favours large volumes. Start-up reads all of the
/// last volume, which favours small ones.
pub const BLOCKS_PER_VOLUME: u64 = 1_024;
const TERMS_PER_PAGE: usize = 64;

const AFTER_FAILED_WRITE: &str = "a write to it has failed";

#[derive(Message)]
struct Page {
    #[prost(message, repeated, tag = 1)]
    postings: Vec<Posting>,
}

#[derive(Message)]
struct Posting {
    #[prost(bytes, tag = 1)]
    term: Vec<u8>,
    /// The blocks' numbers, counted from the start of the volume, in ascending order.
    #[prost(uint32, repeated, tag = 2)]
    blocks: Vec<u32>,
}

#[derive(Default)]
struct LastVolume {
    newest_id: u64,
    postings: HashMap<Term, SmallVec<[u32; 4]>>,
}

pub struct Index {
    pub(super) db: CheckedDb,
    /// `None` after a failed write, when the postings would cover entries that the database lacks.
    last: RwLock<Option<LastVolume>>,
}

pub fn block_of(id: u64) -> u64 {
    id / ENTRIES_PER_BLOCK
}

fn volume_of(id: u64) -> u64 {
    block_of(id) / BLOCKS_PER_VOLUME
}

impl Index {
    pub fn open(db: CheckedDb) -> anyhow::Result<Self> {
        let newest_block = db.scan_prefix(BLOCK_PREFIX).values().next_back().transpose()?;
        let newest_id = decode_block(newest_block)?.last().map_or(0, Record::id);
        let mut last = LastVolume::default();
        for bytes in blocks_from(&db, volume_of(newest_id) * BLOCKS_PER_VOLUME).values() {
            for record in decode_block(Some(bytes?))? {
                last.add(&record);
            }
        }
        Ok(Self { db, last: RwLock::new(Some(last)) })
    }

    /// Appends the records, whose ids must be ascending. They are stored atomically with `batch`.
    pub fn add(&self, records: Vec<Record>, mut batch: Batch) -> anyhow::Result<()> {
        let mut slot = self.last.write().unwrap_or_else(PoisonError::into_inner);
        let mut last = slot.take().context(AFTER_FAILED_WRITE)?;
        let mut records = records.into_iter().peekable();
        while let Some(first_id) = records.peek().map(Record::id) {
            let number = block_of(first_id);
            let block_key = key(BLOCK_PREFIX, number);
            let mut bytes = Vec::new();
            if number == block_of(last.newest_id) {
                // Two encoded blocks in a row decode as one, so the stored part is not decoded.
                if let Some(stored) = self.db.get(&block_key)? {
                    bytes.extend_from_slice(&stored);
                }
            } else if volume_of(first_id) != volume_of(last.newest_id) {
                std::mem::take(&mut last).write_pages(&mut batch);
            }
            let mut block = Block::default();
            while let Some(record) = records.next_if(|record| block_of(record.id()) == number) {
                last.add(&record);
                block.records.push(record);
            }
            bytes.extend(block.encode_to_vec());
            batch.insert(block_key, bytes);
        }
        self.db.apply(batch)?;
        *slot = Some(last);
        Ok(())
    }

    pub fn newest_id(&self) -> anyhow::Result<u64> {
        let slot = self.last.read().unwrap_or_else(PoisonError::into_inner);
        Ok(slot.as_ref().context(AFTER_FAILED_WRITE)?.newest_id)
    }

    /// Reads a block that a posting names, so a missing one means damage.
    pub fn block(&self, number: u64) -> anyhow::Result<Vec<Record>> {
        let records = decode_block(self.db.get(key(BLOCK_PREFIX, number))?)?;
        ensure!(!records.is_empty(), "block {number} is missing");
        Ok(records)
    }

    /// Reads the first block whose number is at least `number`. The result is empty if there is
    /// none.
    pub fn block_at_or_after(&self, number: u64) -> anyhow::Result<Vec<Record>> {
        decode_block(blocks_from(&self.db, number).values().next().transpose()?)
    }

    /// Returns the numbers of the volume's blocks that have all of the terms, in ascending order.
    pub fn blocks_with(&self, volume: u64, terms: &[Term]) -> anyhow::Result<Vec<u64>> {
        let Some((first_term, other_terms)) = terms.split_first() else { return Ok(Vec::new()) };
        let mut common = self.posting(volume, first_term)?;
        for term in other_terms {
            if common.is_empty() {
                break;
            }
            let blocks = self.posting(volume, term)?;
            common.retain(|block| blocks.binary_search(block).is_ok());
        }
        let first_block = volume * BLOCKS_PER_VOLUME;
        Ok(common.into_iter().map(|block| first_block + u64::from(block)).collect())
    }

    fn posting(&self, volume: u64, term: &Term) -> anyhow::Result<Vec<u32>> {
        let slot = self.last.read().unwrap_or_else(PoisonError::into_inner);
        let last = slot.as_ref().context(AFTER_FAILED_WRITE)?;
        if volume == volume_of(last.newest_id) {
            return Ok(last.postings.get(term).map_or_else(Vec::new, |blocks| blocks.to_vec()));
        }
        let pages = self.db.range(page_key(volume, term)..key(PAGE_PREFIX, volume + 1));
        let Some(bytes) = pages.values().next().transpose()? else { return Ok(Vec::new()) };
        let postings = Page::decode(&*bytes)?.postings;
        let posting = postings.into_iter().find(|posting| posting.term == **term);
        Ok(posting.map_or_else(Vec::new, |posting| posting.blocks))
    }
}

impl LastVolume {
    fn add(&mut self, record: &Record) {
        self.newest_id = record.id();
        let Some(entry) = &record.entry else { return };
        let block = (block_of(self.newest_id) % BLOCKS_PER_VOLUME) as u32;
        for term in terms::of_entry(entry) {
            let blocks = self.postings.entry(term).or_default();
            if blocks.last() != Some(&block) {
                blocks.push(block);
            }
        }
    }

    fn write_pages(self, batch: &mut Batch) {
        let mut postings: Vec<_> = self
            .postings
            .into_iter()
            .map(|(term, blocks)| Posting { term: term.to_vec(), blocks: blocks.into_vec() })
            .collect();
        postings.sort_unstable_by(|one, other| one.term.cmp(&other.term));
        while let Some(last) = postings.last() {
            let key = page_key(volume_of(self.newest_id), &last.term);
            let page_start = postings.len().saturating_sub(TERMS_PER_PAGE);
            let page = Page { postings: postings.split_off(page_start) };
            batch.insert(key, page.encode_to_vec());
        }
    }
}

fn page_key(volume: u64, last_term: &[u8]) -> Vec<u8> {
    [&key(PAGE_PREFIX, volume), last_term].concat()
}

fn blocks_from(db: &CheckedDb, first_number: u64) -> sled::Iter {
    db.range(key(BLOCK_PREFIX, first_number)..=key(BLOCK_PREFIX, u64::MAX))
}

fn decode_block(bytes: Option<sled::IVec>) -> anyhow::Result<Vec<Record>> {
    match bytes {
        Some(bytes) => Ok(Block::decode(&*bytes)?.records),
        None => Ok(Vec::new()),
    }
}
