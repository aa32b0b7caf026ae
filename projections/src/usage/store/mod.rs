//! Metrics over time, in sled: by the minute, the hour and the day, each for a bounded time and in bounded room.
//!
//! | Key | Value |
//! |---|---|
//! | `v` | [`LAYOUT`] |
//! | `i` | The hash of the log's first commit, since ids mean nothing in another log |
//! | `p` tier | The time before which its spans have been dropped |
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

/// Samples cannot be rebuilt from the log, so another layout needs a migration.
const LAYOUT: &[u8] = b"2";

/// Sled's memory grows with its keys, so neighbours share one.
const IDS_PER_GROUP: u64 = 16;

pub const MINUTE: Time = 60_000;
const DAY: Time = 24 * 60 * MINUTE;

/// The width of its spans, and for how long they are kept. Each gets all that is written.
const TIERS: [(Time, Time); 3] = [(MINUTE, 2 * DAY), (60 * MINUTE, 90 * DAY), (DAY, 1_100 * DAY)];

/// How many spans a tier has when it has been written for as long as it keeps them.
pub fn spans_kept(tier: usize) -> usize {
    TIERS.get(tier).map_or(0, |(width, kept_for)| (kept_for / width) as usize)
}

/// Beyond this a tier's oldest spans go early.
pub const TIER_BYTES: u64 = 1024 * MIB as u64;

/// A metric's value times milliseconds, and the milliseconds in which it was known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Integral {
    pub sum: f64,
    pub ms: f64,
}

#[derive(Clone, Default)]
pub struct Integrals(pub BTreeMap<Key, BTreeMap<i32, Integral>>);

impl Integrals {
    pub fn add_survey(&mut self, survey: &Survey, ms: f64) {
        for (key, values) in &survey.0 {
            self.add(
                *key,
                values
                    .iter()
                    .map(|(metric, value)| (metric.into(), Integral { sum: value * ms, ms })),
                1.0,
            );
        }
    }

    fn add(&mut self, key: Key, more: impl IntoIterator<Item = (i32, Integral)>, share: f64) {
        let own = self.0.entry(key).or_default();
        for (metric, more) in more {
            let total = own.entry(metric).or_default();
            (total.sum, total.ms) = (total.sum + more.sum * share, total.ms + more.ms * share);
        }
    }

    /// The object and its parts.
    pub fn of(&self, id: u64) -> Record {
        let own = self
            .0
            .range(Key::whole(UsageLevel::Unspecified, id)..)
            .take_while(|(key, _)| key.id == id);
        let part = |(key, all): (&Key, &BTreeMap<i32, Integral>)| Part {
            level: key.level.into(),
            numbers: key.part.into(),
            metrics: all.keys().copied().collect(),
            sums: all.values().map(|own| own.sum).collect(),
            ms: all.values().map(|own| own.ms as u32).collect(),
        };
        Record { parts: own.map(part).collect() }
    }

    pub fn add_record(
        &mut self,
        id: u64,
        record: Record,
        share: f64,
        is_wanted: &impl Fn(&Key) -> bool,
    ) {
        for Part { level, numbers, metrics, sums, ms } in record.parts {
            let (Ok(level), Ok(part)) = (level.try_into(), numbers.try_into()) else { continue };
            let integrals =
                sums.into_iter().zip(ms).map(|(sum, ms)| Integral { sum, ms: ms.into() });
            if is_wanted(&Key { id, level, part }) {
                self.add(Key { id, level, part }, metrics.into_iter().zip(integrals), share);
            }
        }
    }

    pub fn sum(&self, key: &Key, metric: Measure) -> f64 {
        self.0.get(key).and_then(|own| own.get(&metric.into())).map_or(0.0, |own| own.sum)
    }
}

#[derive(Message)]
struct Group {
    /// Each an encoded [`Record`], by id.
    #[prost(btree_map = "uint64, bytes", tag = 1)]
    records: BTreeMap<u64, Vec<u8>>,
}

/// Of an object and its parts.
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
    /// These three are of one length.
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
    tier_bytes: u64,
}

impl Store {
    pub fn open(db: CheckedDb, tier_bytes: u64) -> anyhow::Result<Self> {
        match db.get(b"v")? {
            Some(layout) => ensure!(
                layout == LAYOUT,
                "another version has written it; use that, or move it away"
            ),
            None => db.insert(b"v", LAYOUT)?,
        }
        Ok(Self { db, tier_bytes })
    }

    /// What was kept for another log goes.
    pub fn keep_for(&self, first_commit: &[u8]) -> sled::Result<()> {
        let mut batch = Batch::default();
        if self.db.get(b"i")?.is_some_and(|kept_for| kept_for != first_commit) {
            for key in self.db.range(b"p".as_slice()..b"t".as_slice()).keys() {
                batch.remove(key?.as_ref());
            }
        }
        batch.insert(b"i", first_commit);
        self.db.apply(batch)
    }

    /// Adds what was measured in the minute that starts at this time.
    pub fn write(&self, minute: Time, measured: &Integrals) -> anyhow::Result<()> {
        let mut ids: Vec<_> = measured.0.keys().map(|key| key.id).collect();
        ids.dedup();
        for (tier, (width, kept_for)) in TIERS.into_iter().enumerate() {
            let start = minute - minute % width;
            // A span in which nothing was measured still counts as recorded.
            self.db
                .insert(&key(b's', tier, start), &self.span_bytes(tier, start)?.to_be_bytes())?;
            for ids in ids.chunk_by(|one, other| one / IDS_PER_GROUP == other / IDS_PER_GROUP) {
                let number = ids[0] / IDS_PER_GROUP;
                let mut group = self.group(tier, start, number)?;
                for id in ids {
                    let record = group.records.entry(*id).or_default();
                    let mut total = Integrals::default();
                    total.add_record(*id, measured.of(*id), 1.0, &|_| true);
                    total.add_record(*id, Record::decode(record.as_slice())?, 1.0, &|_| true);
                    *record = total.of(*id).encode_to_vec();
                }
                self.put_group(tier, start, number, group.encode_to_vec())?;
            }
            self.prune(tier, minute - kept_for)?;
        }
        Ok(self.db.flush()?)
    }

    fn span_bytes(&self, tier: usize, start: Time) -> sled::Result<u64> {
        Ok(self.db.get(key(b's', tier, start))?.map_or(0, |bytes| number(&bytes)))
    }

    fn group(&self, tier: usize, start: Time, number: u64) -> anyhow::Result<Group> {
        Ok(Group::decode(&*self.db.get(group_key(tier, start, number))?.unwrap_or_default())?)
    }

    /// Keeps the span's size up to date with it.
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
        batch.insert(key(b's', tier, start), span_bytes.to_be_bytes());
        batch.insert(group_key, encoded);
        self.db.apply(batch)
    }

    /// The newest span stays, however large it is.
    ///
    /// Age alone drops nothing, since the clock may have been wrong at the service's start. A span is too old only once
    /// the tier's full number of newer ones has been recorded.
    fn prune(&self, tier: usize, too_old: Time) -> sled::Result<()> {
        let mut total = 0;
        for (newer_spans, span) in self.db.scan_prefix([b's', tier as u8]).rev().enumerate() {
            let (span, bytes) = span?;
            let start = number(&span).cast_signed();
            total += number(&bytes);
            let is_over_size = newer_spans > 0 && total > self.tier_bytes;
            let is_over_age = newer_spans >= spans_kept(tier) && start < too_old;
            if is_over_size || is_over_age {
                self.mark_dropped(tier, start + TIERS[tier].0)?;
                let mut batch = Batch::default();
                for key in self.db.scan_prefix(key(b'r', tier, start)).keys() {
                    batch.remove(key?.as_ref());
                }
                batch.remove(span.as_ref());
                self.db.apply(batch)?;
            }
        }
        Ok(())
    }

    fn dropped_until(&self, tier: usize) -> sled::Result<Time> {
        Ok(self.db.get([b'p', tier as u8])?.map_or(0, |time| number(&time).cast_signed()))
    }

    fn mark_dropped(&self, tier: usize, until: Time) -> sled::Result<()> {
        self.db.insert(&[b'p', tier as u8], &until.max(self.dropped_until(tier)?).to_be_bytes())
    }

    /// The fewest spans that make up the period, up to `written_until`. Where the finer ones are gone, a share of a wider
    /// one stands in.
    pub fn pieces(&self, period: Range<Time>, written_until: Time) -> sled::Result<Vec<Piece>> {
        let mut gone_until = [0; TIERS.len()];
        for (tier, time) in gone_until.iter_mut().enumerate() {
            *time = self.dropped_until(tier)?;
        }
        let (top, mut pieces) = (TIERS.len() - 1, Vec::new());
        let earliest = (written_until - TIERS[top].1).max(0);
        let mut open = vec![(top, period.start.max(earliest)..period.end.min(written_until))];
        while let Some((tier, period)) = open.pop() {
            let width = TIERS[tier].0;
            for start in (period.start - period.start % width..period.end)
                .step_by(width as usize)
                .filter(|_| !period.is_empty())
            {
                let span = start..(start + width).min(written_until);
                let inside = period.start.max(span.start)..period.end.min(span.end);
                if inside != span && tier > 0 && gone_until[tier - 1] <= inside.start {
                    open.push((tier - 1, inside));
                } else {
                    pieces.push(Piece { tier, start, share: share_of(&inside, &span) });
                }
            }
        }
        Ok(pieces)
    }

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

/// How much of `span` lies in `period`.
pub fn share_of(period: &Range<Time>, span: &Range<Time>) -> f64 {
    (period.end.min(span.end) - period.start.max(span.start)).max(0) as f64
        / (span.end - span.start).max(1) as f64
}

fn key(letter: u8, tier: usize, start: Time) -> Vec<u8> {
    [[letter, tier as u8].as_slice(), &start.to_be_bytes()].concat()
}

fn group_key(tier: usize, start: Time, number: u64) -> Vec<u8> {
    [key(b'r', tier, start).as_slice(), &number.to_be_bytes()].concat()
}

/// The last eight bytes.
fn number(bytes: &[u8]) -> u64 {
    bytes.last_chunk().map_or(0, |own| u64::from_be_bytes(*own))
}

#[cfg(test)]
mod tests;
