use super::*;

const HOUR: Time = 60 * MINUTE;
const NODE: Key = Key { id: 7, level: UsageLevel::Node, part: [0; 3] };

fn open(folder: &std::path::Path, tier_bytes: u64) -> Store {
    Store::open(CheckedDb::open(folder).unwrap(), tier_bytes).unwrap()
}

/// Records empty spans (minutes, hours and days) from `since` to `now`, as if the service had had
/// nothing to measure.
fn idle_until(store: &Store, since: Time, now: Time) {
    let mut batch = Batch::default();
    for (tier, Tier { span_ms, retention_ms }) in TIERS.into_iter().enumerate() {
        for start in (since.max(now - retention_ms)..now).step_by(span_ms as usize) {
            batch.insert(key(SPAN_SIZE, tier, start), 0_u64.to_be_bytes());
        }
    }
    store.db.apply(batch).unwrap();
    write(store, now, 0.0);
}

fn write(store: &Store, minute: Time, cores: f64) {
    let mut survey = Survey::default();
    let mut measured = Integrals::default();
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
    let store = open(folder.path(), MAX_TIER_BYTES);
    for (minute, cores) in
        [(DAY + HOUR, 1.0), (DAY + HOUR + MINUTE, 2.0), (DAY + 2 * HOUR, 4.0), (2 * DAY, 8.0)]
    {
        write(&store, minute, cores);
    }
    let periods = [
        0..3 * DAY,
        DAY + HOUR + MINUTE..DAY + HOUR + 31 * MINUTE,
        DAY + 2 * HOUR..DAY + 14 * HOUR,
    ];
    let read = |now| periods.clone().map(|period| core_minutes(&store, period, now));
    assert_eq!(read(2 * DAY + MINUTE), [15.0, 2.0, 4.0]);
    idle_until(&store, 3 * DAY, 10 * DAY);
    assert_eq!(read(11 * DAY), [15.0, 3.0 / 2.0, 4.0]);
    idle_until(&store, 11 * DAY, 200 * DAY);
    assert_eq!((read(201 * DAY)[0], read(201 * DAY)[2]), (15.0, 7.0 / 2.0));
    idle_until(&store, 201 * DAY, 2_000 * DAY);
    assert_eq!(read(2_001 * DAY), [0.0; 3]);
}

#[test]
fn a_full_tier_drops_its_oldest_spans_and_the_wider_ones_still_have_them() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(folder.path(), 500);
    for minute in 0..60 {
        write(&store, minute * MINUTE, minute as f64);
    }
    let bytes: usize =
        store.db.scan_prefix(b"r\0").flatten().map(|(key, value)| key.len() + value.len()).sum();
    assert!((400..=500).contains(&bytes), "{bytes}");
    assert_eq!(
        [0..HOUR, 59 * MINUTE..HOUR].map(|period| core_minutes(&store, period, HOUR)),
        [1770.0, 59.0]
    );
}

#[test]
fn neighbours_share_a_key_and_keep_their_own_sums() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(folder.path(), MAX_TIER_BYTES);
    let node = |id| Key { id, ..NODE };
    for (minute, ids) in [(0, 0..30), (MINUTE, 20..2 * IDS_PER_GROUP)] {
        let mut survey = Survey::default();
        let mut measured = Integrals::default();
        for id in ids {
            survey.0.entry(node(id)).or_default().put(Measure::CpuUsedCores, id as f64);
        }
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
fn the_history_of_another_log_is_erased() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(folder.path(), MAX_TIER_BYTES);
    store.bind_to_log(b"one").unwrap();
    write(&store, 0, 1.0);
    let after =
        |log: &[u8]| store.bind_to_log(log).map(|()| core_minutes(&store, 0..DAY, DAY)).unwrap();
    assert_eq!([after(b"one"), after(b"two")], [1.0, 0.0]);
}

#[test]
fn a_minute_that_is_dated_years_ahead_drops_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(folder.path(), MAX_TIER_BYTES);
    write(&store, DAY, 1.0);
    write(&store, DAY + MINUTE, 2.0);
    write(&store, 5_000 * DAY, 4.0);
    assert_eq!(
        [DAY..DAY + MINUTE, 0..2 * DAY].map(|period| core_minutes(&store, period, 2 * DAY)),
        [1.0, 3.0]
    );
}

#[test]
fn a_merged_history_answers_as_the_original_does_however_often_it_is_merged() {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    // The original has room for only its newest minutes, so its hours stand in for the others.
    let original = open(folders[0].path(), 500);
    for minute in 0..120 {
        write(&original, minute * MINUTE, minute as f64);
    }
    let copy = open(folders[1].path(), MAX_TIER_BYTES);
    write(&copy, 119 * MINUTE, 119.0);
    for _ in 0..2 {
        copy.merge(original.entries_since(0).map(Result::unwrap).collect()).unwrap();
        copy.finish_merging().unwrap();
    }
    for period in [0..2 * HOUR, 10 * MINUTE..20 * MINUTE, 118 * MINUTE..119 * MINUTE] {
        let expected = core_minutes(&original, period.clone(), 2 * HOUR);
        assert!(expected > 0.0);
        assert_eq!(core_minutes(&copy, period, 2 * HOUR), expected);
    }
    assert_eq!(original.entries_since(119 * MINUTE).count(), TIERS.len());
}
