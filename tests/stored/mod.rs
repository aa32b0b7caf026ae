//! Logs that earlier versions wrote must go on replaying to the same state, and the contract may only grow.
//!
//! A file holds the stored bytes of each commit, with its length in front as a protobuf varint.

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
    let (mut rest, mut commits) = (file.as_slice(), Vec::new());
    while !rest.is_empty() {
        let length = prost::decode_length_delimiter(&mut rest).unwrap();
        commits.push(rest.split_off(..length).unwrap().to_vec());
    }
    commits
}

fn apply(state: &mut State, commit: &[u8]) -> Touched {
    let (position, stated_hash) = (state.head.position + 1, Some(hex::encode(hash(commit))));
    let mut touched = Touched::default();
    advance(state, &Stored { position, bytes: commit.to_vec().into(), stated_hash }, &mut touched)
        .unwrap();
    touched
}

#[test]
fn the_log_of_each_version_replays_to_the_same_story() {
    for version in 1..=LOG_VERSION {
        insta::assert_snapshot!(format!("version-{version}"), story::tell(&commits(version)));
    }
}

/// A stored log is never replaced, so a new kind of event takes a new version, and `since_log_version` must say so.
#[test]
fn every_kind_of_event_occurs_in_the_log_of_the_version_that_brought_it() {
    let change = DescriptorPool::decode(DESCRIPTORS)
        .unwrap()
        .get_message_by_name("allot.v1.Change")
        .unwrap();
    let empty = |number: u32| {
        let mut bytes = Vec::new();
        prost::encoding::bytes::encode(number, &Vec::<u8>::new(), &mut bytes);
        Change::decode(bytes.as_slice()).unwrap().kind.unwrap()
    };
    // A log that is recorded from its beginning has the newest version already.
    let kinds = change
        .fields()
        .map(|field| empty(field.number()))
        .filter(|own| !matches!(own, Kind::LogVersionRaised(_)));
    let mut lacking: BTreeSet<_> =
        kinds.map(|kind| (kind.since_log_version(), kind.word())).collect();
    for version in 1..=LOG_VERSION {
        for event in
            commits(version).iter().flat_map(|own| Commit::decode(own.as_slice()).unwrap().events)
        {
            let kind = event.change.unwrap().kind.unwrap();
            assert!(
                kind.since_log_version() <= version,
                "{} is in the log of version {version}",
                kind.word()
            );
            lacking.remove(&(version, kind.word()));
        }
    }
    assert!(
        lacking.is_empty(),
        "these are not in their version's log: {lacking:?}; see CONTRIBUTING.md"
    );
}
