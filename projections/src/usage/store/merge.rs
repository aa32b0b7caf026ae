//! The store's records as a backup has them, and merging those into a store.

use allot_domain::Time;
use anyhow::ensure;
use prost::Message;

use super::{Group, Record, Store, TIERS, group_key, key, number};

/// One group of objects in one span. Backups store this, so its fields are for good.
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
    /// Whether it was measured for longer than these records of the same group and span.
    pub fn covers_more_than(&self, records: &[u8]) -> anyhow::Result<bool> {
        Ok(measured_ms(&self.records)? > measured_ms(records)?)
    }
}

/// Summed over all the group's metrics.
fn measured_ms(records: &[u8]) -> anyhow::Result<u64> {
    let mut total = 0;
    for record in Group::decode(records)?.records.values() {
        let parts = Record::decode(record.as_slice())?.parts;
        total += parts.iter().flat_map(|part| &part.ms).map(|ms| u64::from(*ms)).sum::<u64>();
    }
    Ok(total)
}

impl Store {
    /// Those of every span that may have been written at this time or later, in order of tier and time.
    pub fn entries_since(
        &self,
        since: Time,
    ) -> impl Iterator<Item = anyhow::Result<Entry>> + use<> {
        let db = self.db.clone();
        TIERS.into_iter().enumerate().flat_map(move |(tier, (width, _))| {
            let pairs =
                db.range(key(b'r', tier, since - since % width)..key(b'r', tier, Time::MAX));
            pairs.map(move |pair| {
                let (key, records) = pair?;
                let span_key = &key[..key.len() - size_of::<u64>()];
                let start = number(span_key).cast_signed();
                Ok(Entry {
                    tier: tier as u32,
                    start,
                    group: number(&key),
                    records: records.to_vec(),
                })
            })
        })
    }

    /// Takes each entry that covers more time than the store's own. Call [`Self::finish_merging`] after the last.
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

    /// Where the wider spans go further back than the finer ones, the finer ones count as dropped.
    pub fn finish_merging(&self) -> anyhow::Result<()> {
        for tier in 0..TIERS.len() - 1 {
            if let Some(oldest) = self.oldest_span(tier)?
                && let Some(oldest_wider) = self.oldest_span(tier + 1)?
                && oldest_wider + TIERS[tier + 1].0 <= oldest
            {
                self.mark_dropped(tier, oldest)?;
            }
        }
        Ok(self.db.flush()?)
    }

    fn oldest_span(&self, tier: usize) -> sled::Result<Option<Time>> {
        let key = self.db.scan_prefix([b's', tier as u8]).keys().next().transpose()?;
        Ok(key.map(|key| number(&key).cast_signed()))
    }
}
