//! Compatibility with stored data. The logs that earlier versions wrote must still replay to the
//! same state, and the `.proto` files may only grow.
//!
//! `version-N.log` is a log that was recorded at log version N. It holds the stored bytes of each
//! commit, with the commit's length in front as a protobuf varint.

mod contract;
mod rare_events;
mod recording;
mod story;

use std::{collections::BTreeSet, fs, path::PathBuf};

use allot_bus_schemas::{Change, Commit, DESCRIPTORS, LOG_VERSION, change::Kind};
use allot_domain::{State, Touched};
use allot_event_log::{Stored, advance, hash};
use prost::Message;
use prost_reflect::DescriptorPool;

fn path(version: u32) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/stored/version-{version}.log"))
}

fn commits(version: u32) -> Vec<Vec<u8>> {
    let file = fs::read(path(version))
        .expect("each version needs a log, which `record_the_current_version` writes");
    let mut rest = file.as_slice();
    let mut commits = Vec::new();
    while !rest.is_empty() {
        let length = prost::decode_length_delimiter(&mut rest).unwrap();
        commits.push(rest.split_off(..length).unwrap().to_vec());
    }
    commits
}

/// Applies a commit as the next one of the log, as a reader of the log would.
fn apply(state: &mut State, commit: &[u8]) {
    let stored = Stored {
        position: state.head.position + 1,
        bytes: commit.to_vec().into(),
        stated_hash: Some(hex::encode(hash(commit))),
    };
    advance(state, &stored, &mut Touched::default()).unwrap();
}

/// Returns an empty event of each kind that the `.proto` files define.
fn all_event_kinds() -> Vec<Kind> {
    let pool = DescriptorPool::decode(DESCRIPTORS).unwrap();
    let change = pool.get_message_by_name("allot.v1.Change").unwrap();
    let mut kinds = Vec::new();
    for field in change.fields() {
        let mut bytes = Vec::new();
        prost::encoding::bytes::encode(field.number(), &Vec::<u8>::new(), &mut bytes);
        kinds.push(Change::decode(bytes.as_slice()).unwrap().kind.unwrap());
    }
    kinds
}

#[test]
fn the_log_of_each_version_replays_to_the_same_story() {
    for version in 1..=LOG_VERSION {
        insta::assert_snapshot!(format!("version-{version}"), story::tell(&commits(version)));
    }
}

/// A stored log is never replaced. A new kind of event therefore needs a new log version, and its
/// `since_log_version` annotation must name that version.
#[test]
fn every_kind_of_event_occurs_in_the_log_of_the_version_that_brought_it() {
    // A recorded log starts at the newest version, so it never raises its version.
    let kinds =
        all_event_kinds().into_iter().filter(|kind| !matches!(kind, Kind::LogVersionRaised(_)));
    let mut missing: BTreeSet<_> =
        kinds.map(|kind| (kind.since_log_version(), kind.word())).collect();

    for version in 1..=LOG_VERSION {
        for commit in commits(version) {
            for event in Commit::decode(commit.as_slice()).unwrap().events {
                let kind = event.change.unwrap().kind.unwrap();
                let word = kind.word();
                assert!(
                    kind.since_log_version() <= version,
                    "{word} is in the log of version {version}"
                );
                missing.remove(&(version, word));
            }
        }
    }
    assert!(
        missing.is_empty(),
        "these are not in their version's log: {missing:?}; see CONTRIBUTING.md"
    );
}
