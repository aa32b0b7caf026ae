//! Finding the entries that match a filter.

use std::cmp::Ordering;

use allot_bus_schemas::{AuditResult, History, HistoryEntry, Moment, moment};
use allot_domain::access::Grants;
use prost::Message;

use super::{Audit, Block, Record, key};

/// These bound one query's work. A page may therefore be short, or empty, and still have another after it.
const BLOCKS_PER_SEARCH: usize = 4_000;
const ENTRIES_PER_SEARCH: usize = 20_000;

pub struct Found {
    pub entries: Vec<HistoryEntry>,
    /// No other entry up to this id matches, or when going back, down to it.
    pub searched_to: u64,
    pub more: bool,
}

/// The id that comes just before this one in the filter's order.
pub fn just_before(filter: &History, id: u64) -> u64 {
    if filter.newest_first { id + 1 } else { id - 1 }
}

/// The key prefixes under which an entry is found, the most selective first. Empty values have none.
fn prefixes(
    [name, project, subject, cluster]: [&str; 4],
    result: AuditResult,
    entity_type: i32,
    action: i32,
) -> Vec<Vec<u8>> {
    let [entity_type, action] =
        [entity_type, action].map(|word| if word == 0 { String::new() } else { word.to_string() });
    let failed = if result == AuditResult::Failed { "1" } else { "" };
    let values = [
        (b'n', name),
        (b'f', failed),
        (b'p', project),
        (b's', subject),
        (b'a', &action),
        (b't', &entity_type),
        (b'c', cluster),
    ];
    let stated = values.into_iter().filter(|(_, value)| !value.is_empty());
    stated.map(|(filter, value)| [&[b'p', filter], value.replace('\0', "").as_bytes(), &[0]].concat()).collect()
}

pub(super) fn postings(entry: &HistoryEntry) -> Vec<Vec<u8>> {
    prefixes(
        [&entry.entity_name, entry.project(), &entry.subject, entry.cluster()],
        entry.result(),
        entry.entity_type,
        entry.action,
    )
}

impl Audit {
    /// `searched_to` is that of the page before, if there was one.
    pub fn search(
        &self,
        filter: &History,
        grants: &Grants,
        searched_to: Option<u64>,
        limit: usize,
    ) -> anyhow::Result<Found> {
        let newest = self.db.range(key(b"b", 0)..=key(b"b", u64::MAX)).keys().next_back().transpose()?;
        let newest = newest.map_or(0, |key| id_in(&key));
        let (after, before) = match filter.newest_first {
            true => (filter.after, searched_to.unwrap_or(u64::MAX)),
            false => (filter.after.max(searched_to.unwrap_or(0)), u64::MAX),
        };
        let first = filter
            .since
            .map_or(Ok(0), |since| self.first_block(since, Ordering::is_ge, newest))?
            .max(after.saturating_add(1));
        let end = filter
            .until
            .filter(|own| own.kind.is_some())
            .map_or(Ok(newest), |until| self.first_block(until, Ordering::is_gt, newest))?
            .min(before);
        let last = self
            .db
            .range(key(b"b", end)..=key(b"b", u64::MAX))
            .keys()
            .next()
            .transpose()?
            .map_or(newest, |key| id_in(&key));
        let mut found = Found { entries: Vec::new(), searched_to: newest.max(after), more: false };
        if first > last {
            return Ok(found);
        }

        let names = [&filter.entity_name, &filter.project, &filter.subject, &filter.cluster].map(String::as_str);
        let prefixes = prefixes(names, filter.result(), filter.entity_type, filter.action);
        let (prefix, others) =
            prefixes.split_first().map_or((b"b".as_slice(), [].as_slice()), |(own, others)| (own, others));
        let (blocks, mut read) = (self.db.range(key(prefix, first)..=key(prefix, last)).keys(), 0);
        for (searched, block) in in_order(filter, blocks).enumerate() {
            let (block, is_enough) = (id_in(&block?), searched >= BLOCKS_PER_SEARCH || read >= ENTRIES_PER_SEARCH);
            let lacks = |other: &Vec<u8>| self.db.contains_key(key(other, block)) == Ok(false);
            if !is_enough && others.iter().any(lacks) {
                continue;
            }
            for record in in_order(filter, self.block(block)?.into_iter()) {
                read += 1;
                let Some(entry) = record.entry.as_ref().filter(|entry| after < entry.id && entry.id < before) else {
                    continue;
                };
                let searched_to = just_before(filter, entry.id);
                let wanted = matches(filter, entry).then(|| record.seen_by(grants)).flatten();
                if is_enough || (wanted.is_some() && found.entries.len() == limit) {
                    return Ok(Found { searched_to, more: true, ..found });
                }
                found.entries.extend(wanted);
            }
        }
        Ok(found)
    }

    /// An id in the first block whose last entry stands so to the moment. Times and positions only grow, so it can bisect.
    fn first_block(&self, moment: Moment, stands: fn(Ordering) -> bool, newest: u64) -> anyhow::Result<u64> {
        let (mut low, mut high) = (0, newest + 1);
        while low < high {
            let middle = low.midpoint(high);
            let last = self.block(middle)?.pop().and_then(|record| record.entry);
            if last.and_then(|last| compare(&last, Some(moment))).is_none_or(stands) {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        Ok(low)
    }

    /// The block that holds this id.
    fn block(&self, id: u64) -> anyhow::Result<Vec<Record>> {
        let block = self.db.range(key(b"b", id)..=key(b"b", u64::MAX)).values().next().transpose()?;
        Ok(block.map(|bytes| Block::decode(&*bytes)).transpose()?.map(|block| block.records).unwrap_or_default())
    }
}

fn in_order<T>(filter: &History, mut items: impl DoubleEndedIterator<Item = T>) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || if filter.newest_first { items.next_back() } else { items.next() })
}

fn matches(filter: &History, entry: &HistoryEntry) -> bool {
    let text = |wanted: &str, own: &str| wanted.is_empty() || wanted == own;
    let word = |wanted: i32, own: i32| wanted == 0 || wanted == own;
    text(&filter.entity_name, &entry.entity_name)
        && text(&filter.project, entry.project())
        && text(&filter.subject, &entry.subject)
        && word(filter.entity_type, entry.entity_type)
        && text(&filter.cluster, entry.cluster())
        && word(filter.action, entry.action)
        && word(filter.result, entry.result)
        && compare(entry, filter.since).is_none_or(Ordering::is_ge)
        && compare(entry, filter.until).is_none_or(Ordering::is_le)
}

fn compare(entry: &HistoryEntry, moment: Option<Moment>) -> Option<Ordering> {
    Some(match moment?.kind? {
        moment::Kind::Position(position) => entry.position.cmp(&position),
        moment::Kind::Time(time) => entry.time.cmp(&time),
    })
}

fn id_in(key: &[u8]) -> u64 {
    key.last_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}
