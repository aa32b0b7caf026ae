//! Finding the entries that match a filter.

use allot_bus_schemas::{AuditResult, History, HistoryEntry, Moment, moment};
use allot_domain::access::Grants;
use prost::Message;

use super::{Audit, Block, Record, key};

/// Bounds one query's work. A page may therefore be short, or empty, and still have another after it.
const BLOCKS_PER_SEARCH: usize = 4_000;

pub struct Found {
    pub entries: Vec<HistoryEntry>,
    /// No other entry up to this id matches.
    pub searched_to: u64,
    pub more: bool,
}

/// The key prefixes under which an entry is found, the most selective first. Empty values have none.
fn prefixes(name: &str, failed: bool, project: &str, subject: &str, entity_type: i32) -> Vec<Vec<u8>> {
    let entity_type = if entity_type == 0 { String::new() } else { entity_type.to_string() };
    let values =
        [(b'n', name), (b'f', if failed { "1" } else { "" }), (b'p', project), (b's', subject), (b't', &entity_type)];
    let stated = values.into_iter().filter(|(_, value)| !value.is_empty());
    stated.map(|(filter, value)| [&[b'p', filter], value.replace('\0', "").as_bytes(), &[0]].concat()).collect()
}

pub(super) fn postings(entry: &HistoryEntry) -> Vec<Vec<u8>> {
    prefixes(
        &entry.entity_name,
        entry.result() == AuditResult::Failed,
        entry.project(),
        &entry.subject,
        entry.entity_type,
    )
}

impl Audit {
    pub fn search(&self, filter: &History, grants: &Grants, after: u64, limit: usize) -> anyhow::Result<Found> {
        let newest = self.db.range(key(b"b", 0)..=key(b"b", u64::MAX)).keys().next_back().transpose()?;
        let newest = newest.map_or(0, |key| id_in(&key));
        let first = self.first_block_since(filter.since, newest)?.max(after.saturating_add(1));
        let mut found = Found { entries: Vec::new(), searched_to: newest.max(after), more: false };
        if first > newest {
            return Ok(found);
        }

        let failed = filter.result() == AuditResult::Failed;
        let prefixes = prefixes(&filter.entity_name, failed, &filter.project, &filter.subject, filter.entity_type);
        let prefix = prefixes.first().map_or(b"b".as_slice(), Vec::as_slice);
        for (searched, block) in self.db.range(key(prefix, first)..=key(prefix, newest)).keys().enumerate() {
            for record in self.block(id_in(&block?))? {
                let Some(entry) = record.entry.as_ref().filter(|entry| entry.id > after) else { continue };
                if compare(entry, filter.until).is_some_and(std::cmp::Ordering::is_gt) {
                    return Ok(found);
                }
                let searched_to = entry.id - 1;
                let wanted = matches(filter, entry).then(|| record.seen_by(grants)).flatten();
                if searched == BLOCKS_PER_SEARCH || (wanted.is_some() && found.entries.len() == limit) {
                    return Ok(Found { searched_to, more: true, ..found });
                }
                found.entries.extend(wanted);
            }
        }
        Ok(found)
    }

    /// Times and positions only grow, so the blocks can be bisected.
    fn first_block_since(&self, since: Option<Moment>, newest: u64) -> anyhow::Result<u64> {
        let (mut low, mut high) = (0, if since.is_some() { newest + 1 } else { 0 });
        while low < high {
            let middle = low.midpoint(high);
            let last = self.block(middle)?.pop().and_then(|record| record.entry);
            if last.and_then(|last| compare(&last, since)).is_some_and(std::cmp::Ordering::is_lt) {
                low = middle + 1;
            } else {
                high = middle;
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
        && compare(entry, filter.since).is_none_or(std::cmp::Ordering::is_ge)
}

fn compare(entry: &HistoryEntry, moment: Option<Moment>) -> Option<std::cmp::Ordering> {
    Some(match moment?.kind? {
        moment::Kind::Position(position) => entry.position.cmp(&position),
        moment::Kind::Time(time) => entry.time.cmp(&time),
    })
}

fn id_in(key: &[u8]) -> u64 {
    key.last_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}
