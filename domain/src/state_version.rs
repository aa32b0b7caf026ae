//! The version of the state, which decides whether a snapshot can be used after an upgrade.
//!
//! A snapshot is a serialized [`State`](crate::State). A service loads only snapshots that were
//! saved under its own state version, and otherwise replays the log from its start. That is slow
//! but always correct, so raise the version when in doubt.

/// The version of the state. Raise it by one in either of these cases:
///
/// - The serialized shape of [`State`](crate::State) changes: a field of any type inside it is
///   added, removed, renamed or retyped. The JSON adapters of `allot-bus-schemas` count too.
/// - What [`State::apply`](crate::State::apply) does with an existing kind of event changes, even
///   if the shape does not. An old snapshot would then differ from a replay of the same log.
///
/// The test below catches both kinds of change, but only if the logs in `tests/stored` exercise the
/// change.
pub const STATE_VERSION: &str = "1";

#[cfg(test)]
mod tests {
    use allot_bus_schemas::Commit;
    use prost::Message;
    use sha2::{Digest, Sha256};

    use super::STATE_VERSION;
    use crate::{State, Touched};

    /// Between them, these logs hold every kind of event.
    const STORED_LOGS: [&[u8]; 2] = [
        include_bytes!("../../tests/stored/version-1.log"),
        include_bytes!("../../tests/stored/version-2.log"),
    ];

    /// The state version for which `RECORDED_DIGEST` was recorded.
    const RECORDED_VERSION: &str = "1";
    const RECORDED_DIGEST: &str =
        "47c56e39b671fcef3bb781349e1bef31c1fd4e5c9dc77d24e2dc2ee793160cae";

    /// Hashes the state after every commit, so that objects which a log later deletes count too.
    fn digest_of_replayed_states() -> String {
        let mut hasher = Sha256::new();
        for mut log in STORED_LOGS {
            let mut state = State::default();
            while !log.is_empty() {
                let commit = Commit::decode_length_delimited(&mut log).unwrap();
                state.apply_commit(&commit, [0; 32], &mut Touched::default()).unwrap();
                hasher.update(rmp_serde::to_vec_named(&state).unwrap());
            }
        }
        hex::encode(hasher.finalize())
    }

    #[test]
    fn the_state_version_changes_whenever_the_serialized_state_does() {
        let digest = digest_of_replayed_states();
        assert!(
            digest == RECORDED_DIGEST,
            "The stored logs replay to a different state, so existing snapshots are no longer \
             valid. If you meant to change the state's shape or what `apply` does, raise the \
             state version in {}, set RECORDED_VERSION to match, and set RECORDED_DIGEST to \
             {digest}.",
            file!()
        );
        assert_eq!(
            STATE_VERSION, RECORDED_VERSION,
            "set RECORDED_VERSION to the new state version"
        );
    }
}
