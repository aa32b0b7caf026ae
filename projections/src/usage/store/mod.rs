//! Stores metrics over time in sled.
//!
//! There are three *tiers*, whose *spans* are a minute, an hour and a day long. Every write goes
//! to all three, so nothing is rolled up later. A tier drops its oldest spans when it exceeds its
//! age or its size. A read covers its period with the widest spans that fit, and finer ones at the
//! edges. Where the finer ones have been dropped, it takes a proportional share of a wider one.
//!
//! | Key | Value |
//! |---|---|
//! | `v` | [`LAYOUT`] |
//! | `i` | The hash of the log's first commit, since ids mean nothing in another log |
//! | `p` tier | The time before which the tier's spans have been dropped |
//! | `s` tier, start | The bytes that the span takes |
//! | `r` tier, start, number | A [`Group`] of objects with consecutive ids, in that span |

mod merge;

use std::{collections::BTreeMap, ops::Range};

use allot_bus_schemas::{Measure, UsageLevel, limits::MIB};
use allot_domain::Time;
use anyhow::ensure;
pub use merge::Entry;
use prost::Message;

use super::survey::{Key, Survey};
use crate::checked_db::{Batch, CheckedDb};

/// The version of the keys and values. Samples cannot be rebuilt from the log, so a change of
/// layout needs a migration.
const LAYOUT: &[u8] = b"2";

const LAYOUT_KEY: &[u8] = b"v";
const LOG_KEY: &[u8] = b"i";

// The other keys begin with these letters.
const DROPPED_UNTIL: u8 = b'p';
const RECORDS: u8 = b'r';
const SPAN_SIZE: u8 = b's';

/// Sled's memory grows with its number of keys, so objects with consecutive ids share a key.
const IDS_PER_GROUP: u64 = 16;

pub const MINUTE: Time = 60_000;
const DAY: Time = 24 * 60 * MINUTE;

#[derive(Clone, Copy)]
struct Tier {
    span_ms: Time,
    retention_ms: Time,
}

impl Tier {
    fn span_start(self, time: Time) -> Time {
        time - time % self.span_ms
    }
}

const TIERS: [Tier; 3] = [
    Tier { span_ms: MINUTE, retention_ms: 2 * DAY },
    Tier { span_ms: 60 * MINUTE, retention_ms: 90 * DAY },
    Tier { span_ms: DAY, retention_ms: 1_100 * DAY },
];

/// Returns how many spans a tier has once it has been written for its whole retention.
pub fn spans_kept(tier: usize) -> usize {
    TIERS.get(tier).map_or(0, |tier| (tier.retention_ms / tier.span_ms) as usize)
}

/// A tier that grows beyond this drops its oldest spans early.
pub const MAX_TIER_BYTES: u64 = 1024 * MIB as u64;

/// A metric integrated over time. Its mean is `sum / ms`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Integral {
    /// The metric's value multiplied by milliseconds.
    pub sum: f64,
    /// For how long the value was known.
    pub ms: f64,
}

/// The integrals under each key, by the number of their [`Measure`].
#[derive(Clone, Default)]
pub struct Integrals(pub BTreeMap<Key, BTreeMap<i32, Integral>>);

impl Integrals {
    /// Adds the survey's values as if they had held for `ms`.
    pub fn add_survey(&mut self, survey: &Survey, ms: f64) {
        for (key, values) in &survey.0 {
            let integrals = values
                .iter()
                .map(|(metric, value)| (metric.into(), Integral { sum: value * ms, ms }));
            self.add(*key, integrals, 1.0);
        }
    }

    fn add(&mut self, key: Key, integrals: impl IntoIterator<Item = (i32, Integral)>, share: f64) {
        let totals = self.0.entry(key).or_default();
        for (metric, integral) in integrals {
            let total = totals.entry(metric).or_default();
            total.sum += integral.sum * share;
            total.ms += integral.ms * share;
        }
    }

    /// Returns the integrals of the object and its parts, in the form in which they are stored.
    pub fn record_of(&self, id: u64) -> Record {
        let first_key = Key::whole(UsageLevel::Unspecified, id);
        let of_object = self.0.range(first_key..).take_while(|(key, _)| key.id == id);
        let parts = of_object.map(|(key, integrals)| Part {
            level: key.level.into(),
            numbers: key.part.into(),
            metrics: integrals.keys().copied().collect(),
            sums: integrals.values().map(|integral| integral.sum).collect(),
            ms: integrals.values().map(|integral| integral.ms as u32).collect(),
        });
        Record { parts: parts.collect() }
    }

    /// Adds a share, from 0 to 1, of the record's wanted parts.
    pub fn add_record(
        &mut self,
        id: u64,
        record: Record,
        share: f64,
        is_wanted: &impl Fn(&Key) -> bool,
    ) {
        for Part { level, numbers, metrics, sums, ms } in record.parts {
            let (Ok(level), Ok(part)) = (level.try_into(), numbers.try_into()) else { continue };
            let key = Key { id, level, part };
            if is_wanted(&key) {
                let integrals =
                    sums.into_iter().zip(ms).map(|(sum, ms)| Integral { sum, ms: ms.into() });
                self.add(key, metrics.into_iter().zip(integrals), share);
            }
        }
    }

    pub fn sum(&self, key: &Key, metric: Measure) -> f64 {
        let integral = self.0.get(key).and_then(|integrals| integrals.get(&metric.into()));
        integral.map_or(0.0, |integral| integral.sum)
    }
}

#[derive(Message)]
struct Group {
    /// The encoded [`Record`] of each object, by its id.
    #[prost(btree_map = "uint64, bytes", tag = 1)]
    records: BTreeMap<u64, Vec<u8>>,
}

/// The integrals of one object and its parts in one span.
#[derive(Message)]
pub struct Record {
    #[prost(message, repeated, tag = 1)]
    parts: Vec<Part>,
}

#[derive(Message)]
struct Part {
    #[prost(int32, tag = 1)]
    level: i32,
    #[prost(uint64, repeated, tag = 2)]
    numbers: Vec<u64>,
    /// This and the next two lists are parallel, with one item for each metric.
    #[prost(int32, repeated, tag = 3)]
    metrics: Vec<i32>,
    #[prost(double, repeated, tag = 4)]
    sums: Vec<f64>,
    #[prost(uint32, repeated, tag = 5)]
    ms: Vec<u32>,
}

/// A span of a tier, and the share of it that lies in a period.
pub struct Piece {
    tier: usize,
    start: Time,
    share: f64,
}

#[derive(Clone)]
pub struct Store {
    db: CheckedDb,
    max_tier_bytes: u64,
}

impl Store {
    pub fn open(db: CheckedDb, max_tier_bytes: u64) -> anyhow::Result<Self> {
        match db.get(LAYOUT_KEY)? {
            Some(layout) => ensure!(
                layout == LAYOUT,
                "another version has written it; use that, or move it away"
            ),
            None => db.insert(LAYOUT_KEY, LAYOUT)?,
        }
        Ok(Self { db, max_tier_bytes })
    }

    /// Records which log the history belongs to, and erases any history of another log.
    pub fn bind_to_log(&self, first_commit_hash: &[u8]) -> sled::Result<()> {
        let mut batch = Batch::default();
        if self.db.get(LOG_KEY)?.is_some_and(|stored| stored != first_commit_hash) {
            for letter in [DROPPED_UNTIL, RECORDS, SPAN_SIZE] {
                for key in self.db.scan_prefix([letter]).keys() {
                    batch.remove(key?.as_ref());
                }
            }
        }
        batch.insert(LOG_KEY, first_commit_hash);
        self.db.apply(batch)
    }

    /// Adds what was measured in the minute that starts at this time to every tier.
    pub fn write(&self, minute: Time, measured: &Integrals) -> anyhow::Result<()> {
        let mut ids: Vec<_> = measured.0.keys().map(|key| key.id).collect();
        ids.dedup();
        for (tier, limits) in TIERS.into_iter().enumerate() {
            let start = limits.span_start(minute);
            // A span in which nothing was measured still counts as recorded.
            let span_bytes = self.span_bytes(tier, start)?;
            self.db.insert(&key(SPAN_SIZE, tier, start), &span_bytes.to_be_bytes())?;
            for ids in ids.chunk_by(|one, other| one / IDS_PER_GROUP == other / IDS_PER_GROUP) {
                let number = ids[0] / IDS_PER_GROUP;
                let mut group = self.group(tier, start, number)?;
                for &id in ids {
                    let stored = group.records.entry(id).or_default();
                    let mut total = Integrals::default();
                    total.add_record(id, measured.record_of(id), 1.0, &|_| true);
                    total.add_record(id, Record::decode(stored.as_slice())?, 1.0, &|_| true);
                    *stored = total.record_of(id).encode_to_vec();
                }
                self.put_group(tier, start, number, group.encode_to_vec())?;
            }
            self.prune(tier, minute - limits.retention_ms)?;
        }
        Ok(self.db.flush()?)
    }

    fn span_bytes(&self, tier: usize, start: Time) -> sled::Result<u64> {
        Ok(self.db.get(key(SPAN_SIZE, tier, start))?.map_or(0, |bytes| trailing_u64(&bytes)))
    }

    fn group(&self, tier: usize, start: Time, number: u64) -> anyhow::Result<Group> {
        match self.db.get(group_key(tier, start, number))? {
            Some(bytes) => Ok(Group::decode(&*bytes)?),
            None => Ok(Group::default()),
        }
    }

    /// Stores a group, and updates the size of its span in the same batch.
    fn put_group(
        &self,
        tier: usize,
        start: Time,
        number: u64,
        encoded: Vec<u8>,
    ) -> sled::Result<()> {
        let group_key = group_key(tier, start, number);
        let old_bytes = self.db.get(&group_key)?.map_or(0, |old| group_key.len() + old.len());
        let new_bytes = group_key.len() + encoded.len();
        let span_bytes =
            self.span_bytes(tier, start)?.saturating_sub(old_bytes as u64) + new_bytes as u64;
        let mut batch = Batch::default();
        batch.insert(key(SPAN_SIZE, tier, start), span_bytes.to_be_bytes());
        batch.insert(group_key, encoded);
        self.db.apply(batch)
    }

    /// Drops the spans that exceed the tier's size or age. The newest stays, however large it is.
    ///
    /// A span's date alone is no reason to drop it, since the clock may have been wrong at
    /// start-up. A span is too old only once the tier's full number of newer ones has been
    /// recorded.
    fn prune(&self, tier: usize, expired_before: Time) -> sled::Result<()> {
        let mut total_bytes = 0;
        for (newer_spans, pair) in self.db.scan_prefix([SPAN_SIZE, tier as u8]).rev().enumerate() {
            let (span_key, span_bytes) = pair?;
            let start = trailing_u64(&span_key).cast_signed();
            total_bytes += trailing_u64(&span_bytes);
            let is_over_size = newer_spans > 0 && total_bytes > self.max_tier_bytes;
            let is_over_age = newer_spans >= spans_kept(tier) && start < expired_before;
            if is_over_size || is_over_age {
                self.mark_dropped(tier, start + TIERS[tier].span_ms)?;
                let mut batch = Batch::default();
                for key in self.db.scan_prefix(key(RECORDS, tier, start)).keys() {
                    batch.remove(key?.as_ref());
                }
                batch.remove(span_key.as_ref());
                self.db.apply(batch)?;
            }
        }
        Ok(())
    }

    fn dropped_until(&self, tier: usize) -> sled::Result<Time> {
        let stored = self.db.get([DROPPED_UNTIL, tier as u8])?;
        Ok(stored.map_or(0, |time| trailing_u64(&time).cast_signed()))
    }

    fn mark_dropped(&self, tier: usize, until: Time) -> sled::Result<()> {
        let until = until.max(self.dropped_until(tier)?);
        self.db.insert(&[DROPPED_UNTIL, tier as u8], &until.to_be_bytes())
    }

    /// Returns the fewest spans that make up the period, as far as `written_until`.
    pub fn pieces(&self, period: Range<Time>, written_until: Time) -> sled::Result<Vec<Piece>> {
        let mut dropped_until = [0; TIERS.len()];
        for (tier, time) in dropped_until.iter_mut().enumerate() {
            *time = self.dropped_until(tier)?;
        }
        let widest = TIERS.len() - 1;
        let earliest = (written_until - TIERS[widest].retention_ms).max(0);
        let recorded = period.start.max(earliest)..period.end.min(written_until);

        let mut pieces = Vec::new();
        let mut uncovered = vec![(widest, recorded)];
        while let Some((tier, period)) = uncovered.pop() {
            if period.is_empty() {
                continue;
            }
            let span_ms = TIERS[tier].span_ms;
            let first_start = TIERS[tier].span_start(period.start);
            for start in (first_start..period.end).step_by(span_ms as usize) {
                let span = start..(start + span_ms).min(written_until);
                let overlap = period.start.max(span.start)..period.end.min(span.end);
                let has_finer_spans = tier > 0 && dropped_until[tier - 1] <= overlap.start;
                if overlap != span && has_finer_spans {
                    uncovered.push((tier - 1, overlap));
                } else {
                    pieces.push(Piece { tier, start, share: share_of(&overlap, &span) });
                }
            }
        }
        Ok(pieces)
    }

    /// Adds the object's wanted integrals in these pieces to `into`.
    pub fn read(
        &self,
        id: u64,
        pieces: &[Piece],
        is_wanted: &impl Fn(&Key) -> bool,
        into: &mut Integrals,
    ) -> anyhow::Result<()> {
        for piece in pieces {
            let group = self.group(piece.tier, piece.start, id / IDS_PER_GROUP)?;
            if let Some(bytes) = group.records.get(&id) {
                into.add_record(id, Record::decode(bytes.as_slice())?, piece.share, is_wanted);
            }
        }
        Ok(())
    }
}

/// Returns the share of `span`, from 0 to 1, that lies in `period`.
pub fn share_of(period: &Range<Time>, span: &Range<Time>) -> f64 {
    let overlap_ms = (period.end.min(span.end) - period.start.max(span.start)).max(0);
    let span_ms = (span.end - span.start).max(1);
    overlap_ms as f64 / span_ms as f64
}

fn key(letter: u8, tier: usize, start: Time) -> Vec<u8> {
    [[letter, tier as u8].as_slice(), &start.to_be_bytes()].concat()
}

fn group_key(tier: usize, start: Time, number: u64) -> Vec<u8> {
    [key(RECORDS, tier, start).as_slice(), &number.to_be_bytes()].concat()
}

/// Reads the last eight bytes as a big-endian number.
fn trailing_u64(bytes: &[u8]) -> u64 {
    bytes.last_chunk().map_or(0, |last| u64::from_be_bytes(*last))
}

#[cfg(test)]
mod tests;
