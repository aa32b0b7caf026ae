//! Finds the entries that match a filter, a page at a time.
//!
//! The audit index stores consecutive entries in blocks, and consecutive blocks in volumes. The
//! filter's ids and period give a range of blocks. Its terms (the field values that it asks for)
//! pick candidates among those. Terms may be truncated and belong to whole blocks, so each entry is
//! then checked in full.

use std::{cmp::Ordering, ops::RangeInclusive};

use allot_bus_schemas::{History, HistoryEntry, Moment, moment};

use super::{
    index::{BLOCKS_PER_VOLUME, ENTRIES_PER_BLOCK, Index, block_of},
    record::Record,
    terms,
};

// These bound the work of one query. A page may therefore be short, or even empty, and still have
// another after it.
const MAX_VOLUMES_PER_SEARCH: usize = 256;
const MAX_ENTRIES_PER_SEARCH: usize = 20_000;

pub struct Found {
    pub entries: Vec<HistoryEntry>,
    /// The last id that the search has covered, in the filter's order.
    pub searched_to: u64,
    /// Whether the search stopped early, so that further entries may match.
    pub more: bool,
}

impl Found {
    fn stopped_before(id: u64, filter: &History, entries: Vec<HistoryEntry>) -> Self {
        Self { entries, searched_to: just_before(filter, id), more: true }
    }
}

/// Returns the id that comes just before this one in the filter's order.
pub fn just_before(filter: &History, id: u64) -> u64 {
    if filter.newest_first { id + 1 } else { id - 1 }
}

impl Index {
    /// Returns up to `limit` entries that match the filter.
    ///
    /// `visible_part` returns what the caller may see of a record. `searched_to` comes from the
    /// previous page, if there was one.
    pub fn search(
        &self,
        filter: &History,
        visible_part: impl Fn(Record) -> Option<HistoryEntry>,
        searched_to: Option<u64>,
        limit: usize,
    ) -> anyhow::Result<Found> {
        let newest_id = self.newest_id()?;
        let mut after = filter.after;
        let mut before = u64::MAX;
        match searched_to {
            Some(id) if filter.newest_first => before = id,
            Some(id) => after = after.max(id),
            None => {}
        }
        let ids = after.saturating_add(1)..=before.saturating_sub(1).min(newest_id);
        let blocks = self.blocks_to_search(filter, &ids, newest_id)?;
        let volumes = blocks.start() / BLOCKS_PER_VOLUME..=blocks.end() / BLOCKS_PER_VOLUME;

        let terms = terms::of_filter(filter);
        let mut entries = Vec::new();
        let mut entries_read = 0;
        for (volumes_searched, volume) in in_order(filter, volumes).enumerate() {
            if volumes_searched == MAX_VOLUMES_PER_SEARCH {
                return Ok(Found::stopped_before(first_id_in(volume, filter), filter, entries));
            }
            let mut candidates = self.blocks_with(volume, &terms)?;
            candidates.retain(|block| blocks.contains(block));
            for block in in_order(filter, candidates.into_iter()) {
                for record in in_order(filter, self.block(block)?.into_iter()) {
                    let id = record.id();
                    if !ids.contains(&id) {
                        continue;
                    }
                    if entries_read == MAX_ENTRIES_PER_SEARCH {
                        return Ok(Found::stopped_before(id, filter, entries));
                    }
                    entries_read += 1;
                    if record.entry.as_ref().is_some_and(|entry| matches(filter, entry))
                        && let Some(entry) = visible_part(record)
                    {
                        if entries.len() == limit {
                            return Ok(Found::stopped_before(id, filter, entries));
                        }
                        entries.push(entry);
                    }
                }
            }
        }
        Ok(Found { entries, searched_to: newest_id.max(after), more: false })
    }

    /// Returns the blocks that can have one of the ids within the filter's period.
    fn blocks_to_search(
        &self,
        filter: &History,
        ids: &RangeInclusive<u64>,
        newest_id: u64,
    ) -> anyhow::Result<RangeInclusive<u64>> {
        let mut first = block_of(*ids.start());
        let mut last = block_of(*ids.end());
        if let Some(since) = filter.since {
            first = first.max(self.first_block_reaching(since, Ordering::is_ge, newest_id)?);
        }
        if let Some(until) = filter.until
            && until.kind.is_some()
        {
            last = last.min(self.first_block_reaching(until, Ordering::is_gt, newest_id)?);
        }
        Ok(first..=last)
    }

    /// Finds the first block whose last entry, when compared with the moment, passes `has_reached`.
    ///
    /// Times and log positions only grow, so this is a binary search.
    fn first_block_reaching(
        &self,
        moment: Moment,
        has_reached: fn(Ordering) -> bool,
        newest_id: u64,
    ) -> anyhow::Result<u64> {
        let mut low = 0;
        let mut high = block_of(newest_id) + 1;
        while low < high {
            let middle = u64::midpoint(low, high);
            let last_entry = self.block_at_or_after(middle)?.pop().and_then(|record| record.entry);
            let ordering = last_entry.and_then(|entry| compare(&entry, Some(moment)));
            if ordering.is_none_or(has_reached) {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        // Ids have gaps, so the block with this very number may not exist.
        Ok(self.block_at_or_after(low)?.first().map_or(low, |record| block_of(record.id())))
    }
}

/// Returns the volume's first id in the filter's order.
fn first_id_in(volume: u64, filter: &History) -> u64 {
    let ids_per_volume = BLOCKS_PER_VOLUME * ENTRIES_PER_BLOCK;
    if filter.newest_first { (volume + 1) * ids_per_volume - 1 } else { volume * ids_per_volume }
}

/// Reverses the items if the filter asks for the newest first.
fn in_order<T>(
    filter: &History,
    mut items: impl DoubleEndedIterator<Item = T>,
) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || if filter.newest_first { items.next_back() } else { items.next() })
}

fn matches(filter: &History, entry: &HistoryEntry) -> bool {
    let text_matches = |wanted: &str, actual: &str| wanted.is_empty() || wanted == actual;
    let enum_matches = |wanted: i32, actual: i32| wanted == 0 || wanted == actual;
    text_matches(&filter.entity_name, &entry.entity_name)
        && text_matches(&filter.project, entry.project())
        && text_matches(&filter.subject, &entry.subject)
        && enum_matches(filter.entity_type, entry.entity_type)
        && text_matches(&filter.cluster, entry.cluster())
        && enum_matches(filter.action, entry.action)
        && enum_matches(filter.result, entry.result)
        && compare(entry, filter.since).is_none_or(Ordering::is_ge)
        && compare(entry, filter.until).is_none_or(Ordering::is_le)
}

/// Compares the entry with the moment, or returns `None` if no moment is specified.
fn compare(entry: &HistoryEntry, moment: Option<Moment>) -> Option<Ordering> {
    Some(match moment?.kind? {
        moment::Kind::Position(position) => entry.position.cmp(&position),
        moment::Kind::Time(time) => entry.time.cmp(&time),
    })
}

#[cfg(test)]
mod tests {
    use allot_bus_schemas::AuditResult;
    use fastrand::Rng;

    use super::*;
    use crate::checked_db::{Batch, CheckedDb};

    /// Returns a random name. Some names differ only after the length at which terms are cut.
    fn name(rng: &mut Rng) -> String {
        format!("{}{}", "x".repeat(70 * rng.usize(..2)), rng.u32(..300))
    }

    /// The ids jump now and then, so that few entries span more volumes than one search reads.
    fn entries(rng: &mut Rng) -> Vec<HistoryEntry> {
        let mut id = 0;
        let mut position = 1;
        let mut next = || {
            id += if rng.u32(..400) == 0 { rng.u64(1..8_000_000) } else { 1 };
            position += u64::from(rng.u32(..5) == 0);
            let result =
                if rng.u32(..50) == 0 { AuditResult::Failed } else { AuditResult::Succeeded };
            HistoryEntry {
                id,
                position,
                entity_name: name(rng),
                project: Some(rng.u32(..3).to_string()),
                action: rng.i32(0..4),
                result: result.into(),
                ..Default::default()
            }
        };
        (0..4_000).map(|_| next()).collect()
    }

    fn filter(rng: &mut Rng, all: &[HistoryEntry]) -> History {
        let moment = |rng: &mut Rng| {
            if rng.u32(..3) == 0 {
                Some(moment::Kind::Position(rng.u64(..900)).into())
            } else {
                None
            }
        };
        History {
            entity_name: if rng.bool() { name(rng) } else { String::new() },
            project: if rng.bool() { rng.u32(..3).to_string() } else { String::new() },
            action: rng.i32(0..3),
            result: rng.i32(0..3),
            since: moment(rng),
            until: moment(rng),
            after: if rng.bool() { all[rng.usize(..all.len())].id } else { 0 },
            newest_first: rng.bool(),
            ..History::default()
        }
    }

    #[test]
    fn the_pages_of_a_search_are_what_reading_every_entry_finds() {
        let folder = tempfile::tempdir().unwrap();
        let rng = &mut Rng::with_seed(1);
        let db = CheckedDb::open(folder.path()).unwrap();
        let all = entries(rng);
        let mut index = Index::open(db.clone()).unwrap();
        let mut added = 0;
        let mut cut_short = 0;
        while added < all.len() {
            let more = &all[added..all.len().min(added + rng.usize(1..200))];
            let records =
                more.iter().map(|entry| Record { entry: Some(entry.clone()), ..Record::default() });
            index.add(records.collect(), Batch::default()).unwrap();
            added += more.len();
            if rng.bool() {
                index = Index::open(db.clone()).unwrap();
            }
            for _ in 0..8 {
                let filter = filter(rng, &all);
                let limit = rng.usize(50..500);
                let mut found = Vec::new();
                let mut searched_to = None;
                loop {
                    let page =
                        index.search(&filter, |record| record.entry, searched_to, limit).unwrap();
                    cut_short += usize::from(page.more && page.entries.len() < limit);
                    found.extend(page.entries.iter().map(|entry| entry.id));
                    searched_to = Some(page.searched_to);
                    if !page.more {
                        break;
                    }
                }
                let wanted = all[..added]
                    .iter()
                    .filter(|entry| entry.id > filter.after && matches(&filter, entry));
                assert_eq!(
                    found,
                    in_order(&filter, wanted).map(|entry| entry.id).collect::<Vec<_>>(),
                    "{filter:?}"
                );
            }
        }
        assert!(cut_short > 0);
    }
}
