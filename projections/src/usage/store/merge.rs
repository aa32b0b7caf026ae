//! Exports the usage store's records for a backup, and merges a backup's records into the store.
//! The store has three tiers, which divide time into spans of a minute, an hour and a day.

use allot_domain::Time;
use anyhow::ensure;
use prost::Message;

use super::{Group, RECORDS, Record, SPAN_SIZE, Store, TIERS, group_key, key, trailing_u64};

/// One group of objects in one span. Backups store this, so its fields must never change.
#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(uint32, tag = 1)]
    pub tier: u32,
    #[prost(int64, tag = 2)]
    pub start: Time,
    #[prost(uint64, tag = 3)]
    pub group: u64,
    /// An encoded [`Group`].
    #[prost(bytes, tag = 4)]
    pub records: Vec<u8>,
}

impl Entry {
    /// Whether this entry covers more measured time than `records`, which are of the same group and
    /// span.
    pub fn covers_more_than(&self, records: &[u8]) -> anyhow::Result<bool> {
        Ok(measured_ms(&self.records)? > measured_ms(records)?)
    }
}

/// Adds up, over all of a group's metrics, the time for which each was measured.
fn measured_ms(records: &[u8]) -> anyhow::Result<u64> {
    let mut total = 0;
    for record in Group::decode(records)?.records.values() {
        let parts = Record::decode(record.as_slice())?.parts;
        total += parts.iter().flat_map(|part| &part.ms).map(|ms| u64::from(*ms)).sum::<u64>();
    }
    Ok(total)
}

impl Store {
    /// Returns the entries that may have changed at `since` or later, in order of tier and time.
    pub fn entries_since(
        &self,
        since: Time,
    ) -> impl Iterator<Item = anyhow::Result<Entry>> + use<> {
        let db = self.db.clone();
        (0..TIERS.len()).flat_map(move |tier| {
            let first_span = TIERS[tier].span_start(since);
            let pairs = db.range(key(RECORDS, tier, first_span)..key(RECORDS, tier, Time::MAX));
            pairs.map(move |pair| {
                let (key, records) = pair?;
                let key_without_group = &key[..key.len() - size_of::<u64>()];
                Ok(Entry {
                    tier: tier as u32,
                    start: trailing_u64(key_without_group).cast_signed(),
                    group: trailing_u64(&key),
                    records: records.to_vec(),
                })
            })
        })
    }

    /// Stores each entry that covers more time than the one that it would replace.
    ///
    /// Call [`Self::finish_merging`] after the last call.
    pub fn merge(&self, entries: Vec<Entry>) -> anyhow::Result<()> {
        for entry in entries {
            let tier = entry.tier as usize;
            ensure!(tier < TIERS.len(), "there is no tier {tier}; upgrade Allot");
            let stored =
                self.db.get(group_key(tier, entry.start, entry.group))?.unwrap_or_default();
            if entry.covers_more_than(&stored)? {
                self.put_group(tier, entry.start, entry.group, entry.records)?;
            }
        }
        Ok(())
    }

    /// Marks a tier's missing spans as dropped if the next wider tier goes further back. Reads of
    /// that time then use the wider spans, rather than finding nothing.
    pub fn finish_merging(&self) -> anyhow::Result<()> {
        for tier in 0..TIERS.len() - 1 {
            if let Some(oldest) = self.oldest_span(tier)?
                && let Some(oldest_wider) = self.oldest_span(tier + 1)?
                && oldest_wider + TIERS[tier + 1].span_ms <= oldest
            {
                self.mark_dropped(tier, oldest)?;
            }
        }
        Ok(self.db.flush()?)
    }

    fn oldest_span(&self, tier: usize) -> sled::Result<Option<Time>> {
        let key = self.db.scan_prefix([SPAN_SIZE, tier as u8]).keys().next().transpose()?;
        Ok(key.map(|key| trailing_u64(&key).cast_signed()))
    }
}
