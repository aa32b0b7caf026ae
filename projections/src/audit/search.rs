//! Finding the entries that match a filter.

use std::cmp::Ordering;

use allot_bus_schemas::{History, HistoryEntry, Moment, moment};

use super::{
    index::{BLOCKS_PER_VOLUME, ENTRIES_PER_BLOCK, Index, block_of},
    record::Record,
    terms,
};

/// These bound one query's work. A page may therefore be short, or empty, and still have another after it.
const VOLUMES_PER_SEARCH: usize = 256;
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

impl Index {
    /// `shown` gives what the caller may see of a record. `searched_to` is that of the page before, if there was one.
    pub fn search(
        &self,
        filter: &History,
        shown: impl Fn(Record) -> Option<HistoryEntry>,
        searched_to: Option<u64>,
        limit: usize,
    ) -> anyhow::Result<Found> {
        let newest = self.newest_id()?;
        let (after, before) = match filter.newest_first {
            true => (filter.after, searched_to.unwrap_or(u64::MAX)),
            false => (filter.after.max(searched_to.unwrap_or(0)), u64::MAX),
        };
        let ids = after.saturating_add(1)..=before.saturating_sub(1).min(newest);
        let since =
            filter.since.map_or(Ok(0), |since| self.first_block(since, Ordering::is_ge, newest))?;
        let until = filter.until.filter(|own| own.kind.is_some());
        let until =
            until.map_or(Ok(u64::MAX), |until| self.first_block(until, Ordering::is_gt, newest))?;
        let blocks = since.max(block_of(*ids.start()))..=until.min(block_of(*ids.end()));
        let volumes = blocks.start() / BLOCKS_PER_VOLUME..=blocks.end() / BLOCKS_PER_VOLUME;

        let (terms, mut entries, mut read) = (terms::of_filter(filter), Vec::new(), 0);
        let up_to =
            |id, entries| Ok(Found { entries, searched_to: just_before(filter, id), more: true });
        for (searched, volume) in in_order(filter, volumes).enumerate() {
            if searched == VOLUMES_PER_SEARCH {
                let start_of = |volume| volume * BLOCKS_PER_VOLUME * ENTRIES_PER_BLOCK;
                return up_to(
                    if filter.newest_first { start_of(volume + 1) - 1 } else { start_of(volume) },
                    entries,
                );
            }
            let candidates = self
                .blocks_with(volume, &terms)?
                .into_iter()
                .filter(|block| blocks.contains(block));
            for block in in_order(filter, candidates) {
                for record in in_order(filter, self.block(block)?.into_iter())
                    .filter(|own| ids.contains(&own.id()))
                {
                    let (id, is_match) = (
                        record.id(),
                        record.entry.as_ref().is_some_and(|own| matches(filter, own)),
                    );
                    let wanted = is_match.then(|| shown(record)).flatten();
                    if read == ENTRIES_PER_SEARCH || (wanted.is_some() && entries.len() == limit) {
                        return up_to(id, entries);
                    }
                    entries.extend(wanted);
                    read += 1;
                }
            }
        }
        Ok(Found { entries, searched_to: newest.max(after), more: false })
    }

    /// The first block whose last entry stands so to the moment. Times and positions only grow, so it can bisect.
    fn first_block(
        &self,
        moment: Moment,
        stands: fn(Ordering) -> bool,
        newest: u64,
    ) -> anyhow::Result<u64> {
        let (mut low, mut high) = (0, block_of(newest) + 1);
        while low < high {
            let middle = low.midpoint(high);
            match self.records(middle)?.pop().and_then(|record| record.entry) {
                Some(last) if !compare(&last, Some(moment)).is_none_or(stands) => low = middle + 1,
                _ => high = middle,
            }
        }
        Ok(self.records(low)?.first().map_or(low, |record| block_of(record.id())))
    }
}

fn in_order<T>(
    filter: &History,
    mut items: impl DoubleEndedIterator<Item = T>,
) -> impl Iterator<Item = T> {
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

#[cfg(test)]
mod tests {
    use allot_bus_schemas::AuditResult;
    use fastrand::Rng;

    use super::*;
    use crate::checked_db::{Batch, CheckedDb};

    /// Names that differ only beyond a term's length are among them.
    fn name(rng: &mut Rng) -> String {
        format!("{}{}", "x".repeat(70 * rng.usize(..2)), rng.u32(..300))
    }

    /// The ids leap now and then, so that few entries make more volumes than one search reads.
    fn entries(rng: &mut Rng) -> Vec<HistoryEntry> {
        let (mut id, mut position) = (0, 1);
        let mut next = || {
            id += if rng.u32(..400) == 0 { rng.u64(1..8_000_000) } else { 1 };
            position += u64::from(rng.u32(..5) == 0);
            let result =
                if rng.u32(..50) == 0 { AuditResult::Failed } else { AuditResult::Succeeded };
            let (entity_name, project, action) =
                (name(rng), Some(rng.u32(..3).to_string()), rng.i32(0..4));
            HistoryEntry {
                id,
                position,
                entity_name,
                project,
                action,
                result: result.into(),
                ..Default::default()
            }
        };
        (0..4_000).map(|_| next()).collect()
    }

    fn filter(rng: &mut Rng, all: &[HistoryEntry]) -> History {
        let moment = |rng: &mut Rng| {
            (rng.u32(..3) == 0).then(|| moment::Kind::Position(rng.u64(..900)).into())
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
        let (folder, rng) = (tempfile::tempdir().unwrap(), &mut Rng::with_seed(1));
        let (db, all) = (CheckedDb::open(folder.path()).unwrap(), entries(rng));
        let (mut index, mut added, mut cut_short) = (Index::open(db.clone()).unwrap(), 0, 0);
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
                let (filter, limit) = (filter(rng, &all), rng.usize(50..500));
                let (mut found, mut searched_to) = (Vec::new(), None);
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
