//! The entries in blocks of consecutive ids, and which blocks have which terms.
//!
//! Sled's memory and its time to open grow with its keys, so no entry and no term has a key of its own. Blocks make up
//! volumes. The terms of the last volume are in memory, and are written once, in sorted pages, when the next begins.

use std::{
    collections::HashMap,
    sync::{PoisonError, RwLock},
};

use anyhow::{Context, ensure};
use prost::Message;
use smallvec::SmallVec;

use super::{
    key,
    record::{Block, Record},
    terms::{self, Term},
};
use crate::checked_db::{Batch, CheckedDb};

pub const ENTRIES_PER_BLOCK: u64 = 64;

/// A search reads a page of each volume, and a start reads all of the last.
pub const BLOCKS_PER_VOLUME: u64 = 1_024;
const TERMS_PER_PAGE: usize = 64;

const FAILED: &str = "a write to it has failed";

#[derive(Message)]
struct Page {
    #[prost(message, repeated, tag = 1)]
    postings: Vec<Posting>,
}

#[derive(Message)]
struct Posting {
    #[prost(bytes, tag = 1)]
    term: Vec<u8>,
    /// Counted from the volume's first, in order.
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
    /// `None` after a failed write, which it would be ahead of.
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
        let mut last = LastVolume::default();
        let newest = db.scan_prefix(b"b").values().next_back().transpose()?;
        let volume = volume_of(records_in(newest)?.last().map_or(0, Record::id));
        for bytes in db.range(key(b"b", volume * BLOCKS_PER_VOLUME)..=key(b"b", u64::MAX)).values()
        {
            records_in(Some(bytes?))?.iter().for_each(|record| last.add(record));
        }
        Ok(Self { db, last: RwLock::new(Some(last)) })
    }

    /// The records follow those that it has. They are stored together with the batch, or not at all.
    pub fn add(&self, records: Vec<Record>, mut batch: Batch) -> anyhow::Result<()> {
        let mut slot = self.last.write().unwrap_or_else(PoisonError::into_inner);
        let mut last = slot.take().context(FAILED)?;
        let mut records = records.into_iter().peekable();
        while let Some(first_id) = records.peek().map(Record::id) {
            let number = block_of(first_id);
            let mut bytes = Vec::new();
            if number == block_of(last.newest_id) {
                // Two encoded blocks in a row decode as one.
                bytes.extend_from_slice(&self.db.get(key(b"b", number))?.unwrap_or_default());
            } else if volume_of(first_id) != volume_of(last.newest_id) {
                std::mem::take(&mut last).write(&mut batch);
            }
            let block = Block {
                records: std::iter::from_fn(|| records.next_if(|own| block_of(own.id()) == number))
                    .collect(),
            };
            block.records.iter().for_each(|record| last.add(record));
            bytes.extend(block.encode_to_vec());
            batch.insert(key(b"b", number), bytes);
        }
        self.db.apply(batch)?;
        *slot = Some(last);
        Ok(())
    }

    pub fn newest_id(&self) -> anyhow::Result<u64> {
        Ok(self
            .last
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .as_ref()
            .context(FAILED)?
            .newest_id)
    }

    /// Of a block that the index says it has.
    pub fn block(&self, number: u64) -> anyhow::Result<Vec<Record>> {
        let records = records_in(self.db.get(key(b"b", number))?)?;
        ensure!(!records.is_empty(), "block {number} is missing");
        Ok(records)
    }

    /// Of the block with this number, or else of the next.
    pub fn records(&self, block: u64) -> anyhow::Result<Vec<Record>> {
        records_in(
            self.db.range(key(b"b", block)..=key(b"b", u64::MAX)).values().next().transpose()?,
        )
    }

    /// The numbers of the volume's blocks that have each of the terms, in order.
    pub fn blocks_with(&self, volume: u64, terms: &[Term]) -> anyhow::Result<Vec<u64>> {
        let mut common: Option<Vec<u32>> = None;
        for term in terms {
            let mut blocks = self.posting(volume, term)?;
            blocks.retain(|block| {
                common.as_ref().is_none_or(|others| others.binary_search(block).is_ok())
            });
            if common.insert(blocks).is_empty() {
                break;
            }
        }
        Ok(common
            .into_iter()
            .flatten()
            .map(|block| volume * BLOCKS_PER_VOLUME + u64::from(block))
            .collect())
    }

    fn posting(&self, volume: u64, term: &Term) -> anyhow::Result<Vec<u32>> {
        let slot = self.last.read().unwrap_or_else(PoisonError::into_inner);
        let last = slot.as_ref().context(FAILED)?;
        if volume == volume_of(last.newest_id) {
            return Ok(last.postings.get(term).map_or_else(Vec::new, |blocks| blocks.to_vec()));
        }
        let bytes = self
            .db
            .range(page_key(volume, term)..key(b"p", volume + 1))
            .values()
            .next()
            .transpose()?;
        let page = Page::decode(&*bytes.unwrap_or_default())?;
        Ok(page.postings.into_iter().find(|own| own.term == **term).unwrap_or_default().blocks)
    }
}

impl LastVolume {
    fn add(&mut self, record: &Record) {
        self.newest_id = record.id();
        let block = (block_of(self.newest_id) % BLOCKS_PER_VOLUME) as u32;
        for term in record.entry.iter().flat_map(terms::of_entry) {
            let blocks = self.postings.entry(term).or_default();
            if blocks.last() != Some(&block) {
                blocks.push(block);
            }
        }
    }

    fn write(self, batch: &mut Batch) {
        let posting = |(term, blocks): (Term, SmallVec<_>)| Posting {
            term: term.to_vec(),
            blocks: blocks.into_vec(),
        };
        let mut all: Vec<_> = self.postings.into_iter().map(posting).collect();
        all.sort_unstable_by(|one, other| one.term.cmp(&other.term));
        while let Some(last) = all.last() {
            let key = page_key(volume_of(self.newest_id), &last.term);
            let page = Page { postings: all.split_off(all.len().saturating_sub(TERMS_PER_PAGE)) };
            batch.insert(key, page.encode_to_vec());
        }
    }
}

fn page_key(volume: u64, last_term: &[u8]) -> Vec<u8> {
    [&key(b"p", volume), last_term].concat()
}

fn records_in(block: Option<sled::IVec>) -> anyhow::Result<Vec<Record>> {
    Ok(Block::decode(&*block.unwrap_or_default())?.records)
}
