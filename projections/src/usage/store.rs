//! Metrics over time, in sled: by the minute, the hour and the day, each for a bounded time and in bounded room.
//!
//! | Key | Value |
//! |---|---|
//! | `v` | [`LAYOUT`] |
//! | `i` | The hash of the log's first commit, since ids mean nothing in another log |
//! | `p` tier | The time before which its spans have been dropped |
//! | `s` tier, start | The bytes that the span takes |
//! | `r` tier, start, number | A [`Group`] of objects with consecutive ids, in that span |

use std::{collections::BTreeMap, ops::Range, path::Path};

use allot_bus_schemas::{Measure, UsageLevel, limits::MIB};
use allot_domain::Time;
use anyhow::ensure;
use prost::Message;

use super::survey::{Key, Survey};

/// Samples cannot be rebuilt from the log, so another layout needs a migration.
const LAYOUT: &[u8] = b"2";

/// Sled's memory grows with its keys, so neighbours share one.
const IDS_PER_GROUP: u64 = 16;
const CACHE_BYTES: u64 = 16 * MIB as u64;

pub const MINUTE: Time = 60_000;
const DAY: Time = 24 * 60 * MINUTE;

/// The width of its spans, and for how long they are kept. Each gets all that is written.
const TIERS: [(Time, Time); 3] = [(MINUTE, 2 * DAY), (60 * MINUTE, 90 * DAY), (DAY, 1_100 * DAY)];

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
            self.add(*key, values.iter().map(|(metric, value)| (metric.into(), Integral { sum: value * ms, ms })), 1.0);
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
        let own = self.0.range(Key::whole(UsageLevel::Unspecified, id)..).take_while(|(key, _)| key.id == id);
        let part = |(key, all): (&Key, &BTreeMap<i32, Integral>)| Part {
            level: key.level.into(),
            numbers: key.part.into(),
            metrics: all.keys().copied().collect(),
            sums: all.values().map(|own| own.sum).collect(),
            ms: all.values().map(|own| own.ms as u32).collect(),
        };
        Record { parts: own.map(part).collect() }
    }

    pub fn add_record(&mut self, id: u64, record: Record, share: f64, is_wanted: &impl Fn(&Key) -> bool) {
        for Part { level, numbers, metrics, sums, ms } in record.parts {
            let (Ok(level), Ok(part)) = (level.try_into(), numbers.try_into()) else { continue };
            let integrals = sums.into_iter().zip(ms).map(|(sum, ms)| Integral { sum, ms: ms.into() });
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

pub struct Store {
    db: sled::Db,
    tier_bytes: u64,
}

impl Store {
    pub fn open(folder: &Path, tier_bytes: u64) -> anyhow::Result<Self> {
        let db = sled::Config::new().path(folder).cache_capacity(CACHE_BYTES).open()?;
        let layout = db.fetch_and_update(b"v", |old| Some(old.unwrap_or(LAYOUT).to_vec()))?;
        ensure!(layout.is_none_or(|own| own == LAYOUT), "another version has written it");
        Ok(Self { db, tier_bytes })
    }

    /// What was kept for another log goes.
    pub fn keep_for(&self, first_commit: &[u8]) -> sled::Result<()> {
        if self.db.get(b"i")?.is_some_and(|own| own != first_commit) {
            self.db
                .range(b"p".as_slice()..b"t".as_slice())
                .keys()
                .try_for_each(|key| self.db.remove(key?).map(drop))?;
        }
        self.db.insert(b"i", first_commit).map(drop)
    }

    /// Adds what was measured in the minute that starts at this time.
    pub fn write(&self, minute: Time, measured: &Integrals) -> anyhow::Result<()> {
        let mut ids: Vec<_> = measured.0.keys().map(|key| key.id).collect();
        ids.dedup();
        for (tier, (width, kept_for)) in TIERS.into_iter().enumerate() {
            let start = minute - minute % width;
            let mut bytes = self.db.get(key(b's', tier, start))?.map_or(0, |own| number(&own));
            for ids in ids.chunk_by(|one, other| one / IDS_PER_GROUP == other / IDS_PER_GROUP) {
                let (key, mut group) = (group_key(tier, start, ids[0]), Group::default());
                if let Some(old) = self.db.get(&key)? {
                    group = Group::decode(&*old)?;
                    bytes = bytes.saturating_sub((key.len() + old.len()) as u64);
                }
                for id in ids {
                    let (record, mut total) = (group.records.entry(*id).or_default(), Integrals::default());
                    total.add_record(*id, measured.of(*id), 1.0, &|_| true);
                    total.add_record(*id, Record::decode(record.as_slice())?, 1.0, &|_| true);
                    *record = total.of(*id).encode_to_vec();
                }
                let new = group.encode_to_vec();
                bytes += (key.len() + new.len()) as u64;
                self.db.insert(key, new)?;
            }
            self.db.insert(key(b's', tier, start), &bytes.to_be_bytes())?;
            self.prune(tier, minute - kept_for)?;
        }
        Ok(self.db.flush().map(drop)?)
    }

    /// The newest span stays, however large it is.
    fn prune(&self, tier: usize, too_old: Time) -> sled::Result<()> {
        let mut total = 0;
        for (place, span) in self.db.scan_prefix([b's', tier as u8]).rev().enumerate() {
            let (span, bytes) = span?;
            let start = number(&span).cast_signed();
            total += number(&bytes);
            if place > 0 && (total > self.tier_bytes || start < too_old) {
                self.db
                    .scan_prefix(key(b'r', tier, start))
                    .keys()
                    .try_for_each(|key| self.db.remove(key?).map(drop))?;
                let end = (start + TIERS[tier].0).cast_unsigned();
                let latest = |old: Option<&[u8]>| Some(old.map_or(0, number).max(end).to_be_bytes().to_vec());
                self.db.update_and_fetch([b'p', tier as u8], latest)?;
                self.db.remove(span)?;
            }
        }
        Ok(())
    }

    /// The fewest spans that make up the period, up to `written_until`. Where the finer ones are gone, a share of a wider
    /// one stands in.
    pub fn pieces(&self, period: Range<Time>, written_until: Time) -> sled::Result<Vec<Piece>> {
        let mut gone_until = [0; TIERS.len()];
        for (tier, time) in gone_until.iter_mut().enumerate() {
            *time = self.db.get([b'p', tier as u8])?.map_or(0, |own| number(&own).cast_signed());
        }
        let (top, mut pieces) = (TIERS.len() - 1, Vec::new());
        let earliest = (written_until - TIERS[top].1).max(0);
        let mut open = vec![(top, period.start.max(earliest)..period.end.min(written_until))];
        while let Some((tier, period)) = open.pop() {
            let width = TIERS[tier].0;
            for start in
                (period.start - period.start % width..period.end).step_by(width as usize).filter(|_| !period.is_empty())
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
            let group = Group::decode(&*self.db.get(group_key(piece.tier, piece.start, id))?.unwrap_or_default())?;
            if let Some(bytes) = group.records.get(&id) {
                into.add_record(id, Record::decode(bytes.as_slice())?, piece.share, is_wanted);
            }
        }
        Ok(())
    }
}

/// How much of `span` lies in `period`.
pub fn share_of(period: &Range<Time>, span: &Range<Time>) -> f64 {
    (period.end.min(span.end) - period.start.max(span.start)).max(0) as f64 / (span.end - span.start).max(1) as f64
}

fn key(letter: u8, tier: usize, start: Time) -> Vec<u8> {
    [[letter, tier as u8].as_slice(), &start.to_be_bytes()].concat()
}

fn group_key(tier: usize, start: Time, id: u64) -> Vec<u8> {
    [key(b'r', tier, start).as_slice(), &(id / IDS_PER_GROUP).to_be_bytes()].concat()
}

/// The last eight bytes.
fn number(bytes: &[u8]) -> u64 {
    bytes.last_chunk().map_or(0, |own| u64::from_be_bytes(*own))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Time = 60 * MINUTE;
    const NODE: Key = Key { id: 7, level: UsageLevel::Node, part: [0; 3] };

    fn write(store: &Store, minute: Time, cores: f64) {
        let (mut survey, mut measured) = (Survey::default(), Integrals::default());
        survey.0.entry(NODE).or_default().put(Measure::CpuUsedCores, cores);
        measured.add_survey(&survey, MINUTE as f64);
        store.write(minute, &measured).unwrap();
    }

    fn core_minutes(store: &Store, period: Range<Time>, now: Time) -> f64 {
        let mut found = Integrals::default();
        store.read(NODE.id, &store.pieces(period, now).unwrap(), &|_| true, &mut found).unwrap();
        found.sum(&NODE, Measure::CpuUsedCores) / MINUTE as f64
    }

    #[test]
    fn recent_periods_are_exact_to_the_minute_and_older_ones_to_the_hour_and_the_day() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), TIER_BYTES).unwrap();
        for (minute, cores) in [(DAY + HOUR, 1.0), (DAY + HOUR + MINUTE, 2.0), (DAY + 2 * HOUR, 4.0), (2 * DAY, 8.0)] {
            write(&store, minute, cores);
        }
        let periods = [0..3 * DAY, DAY + HOUR + MINUTE..DAY + HOUR + 31 * MINUTE, DAY + 2 * HOUR..DAY + 14 * HOUR];
        let read = |now| periods.clone().map(|period| core_minutes(&store, period, now));
        assert_eq!(read(2 * DAY + MINUTE), [15.0, 2.0, 4.0]);
        write(&store, 10 * DAY, 0.0);
        assert_eq!(read(11 * DAY), [15.0, 3.0 / 2.0, 4.0]);
        write(&store, 200 * DAY, 0.0);
        assert_eq!((read(201 * DAY)[0], read(201 * DAY)[2]), (15.0, 7.0 / 2.0));
        write(&store, 2_000 * DAY, 0.0);
        assert_eq!(read(2_001 * DAY), [0.0; 3]);
    }

    #[test]
    fn a_full_tier_drops_its_oldest_spans_and_the_wider_ones_still_have_them() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), 500).unwrap();
        (0..60).for_each(|minute| write(&store, minute * MINUTE, minute as f64));
        let bytes: usize = store.db.scan_prefix(b"r\0").flatten().map(|(key, value)| key.len() + value.len()).sum();
        assert!((400..=500).contains(&bytes), "{bytes}");
        assert_eq!([0..HOUR, 59 * MINUTE..HOUR].map(|period| core_minutes(&store, period, HOUR)), [1770.0, 59.0]);
    }

    #[test]
    fn neighbours_share_a_key_and_keep_their_own_sums() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), TIER_BYTES).unwrap();
        let node = |id| Key { id, ..NODE };
        for (minute, ids) in [(0, 0..30), (MINUTE, 20..2 * IDS_PER_GROUP)] {
            let (mut survey, mut measured) = (Survey::default(), Integrals::default());
            ids.for_each(|id| survey.0.entry(node(id)).or_default().put(Measure::CpuUsedCores, id as f64));
            measured.add_survey(&survey, 1.0);
            store.write(minute, &measured).unwrap();
        }
        let sum = |id| {
            let mut found = Integrals::default();
            store.read(id, &store.pieces(0..HOUR, HOUR).unwrap(), &|_| true, &mut found).unwrap();
            found.sum(&node(id), Measure::CpuUsedCores)
        };
        assert_eq!([3, 19, 20, 31, 32].map(sum), [3.0, 19.0, 40.0, 31.0, 0.0]);
        assert_eq!(store.db.scan_prefix(b"r\x01").count(), 2);
    }

    #[test]
    fn what_was_kept_for_another_log_goes() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), TIER_BYTES).unwrap();
        store.keep_for(b"one").unwrap();
        write(&store, 0, 1.0);
        let after = |log: &[u8]| store.keep_for(log).map(|()| core_minutes(&store, 0..DAY, DAY)).unwrap();
        assert_eq!([after(b"one"), after(b"two")], [1.0, 0.0]);
    }
}
