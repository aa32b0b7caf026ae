//! Verifying the hash chain.
//!
//! Each commit holds the hash of the commit before it, and its NATS message has a header with the
//! commit's own hash. A reader that cannot verify a commit stops, and never skips it.

use allot_bus_schemas::{Commit, LOG_VERSION, Refusal};
use allot_domain::{Corrupt, Head, State, Touched};
use bytes::Bytes;
use prost::Message;
use sha2::{Digest, Sha256};

/// A commit as the log's stream stores it, not yet verified. `position` is its number in the log.
pub struct Stored {
    pub position: u64,
    pub bytes: Bytes,
    /// The hash that the writer put in the header, in hexadecimal.
    pub stated_hash: Option<String>,
}

impl Stored {
    /// Whether the commit's bytes match the hash in its header.
    pub(crate) fn is_intact(&self) -> bool {
        self.stated_hash.as_ref() == Some(&hex::encode(hash(&self.bytes)))
    }
}

const REMEDY: &str =
    "`allot backup` saves all that is still sound, and `allot restore` makes a new log of a backup";

#[derive(Clone, Debug, thiserror::Error, PartialEq, Eq)]
pub enum Damage {
    #[error("{}; {REMEDY}", self.cause())]
    Missing(u64),
    #[error("{}; {REMEDY}", self.cause())]
    Altered(u64),
    #[error(
        "{}; {REMEDY}, with `--to {}` if that has this commit too",
        self.cause(),
        self.last_sound_position()
    )]
    BrokenChain(u64),
    #[error("{}; upgrade Allot", self.cause())]
    TooNew { position: u64, needed: u32 },
    #[error("{}; use the version of Allot that wrote it. Failing that, {REMEDY}", self.cause())]
    Inconsistent { position: u64, problem: String },
}

impl From<Damage> for Refusal {
    fn from(damage: Damage) -> Self {
        Self::conflict(damage.to_string())
    }
}

impl Damage {
    pub fn inconsistent(position: u64, problem: &Corrupt) -> Self {
        Self::Inconsistent { position, problem: problem.to_string() }
    }

    /// Describes the damage without the remedy, which differs between a backup and the log.
    pub fn cause(&self) -> String {
        let (position, problem) = match self {
            Self::Missing(position) => (position, "is missing".into()),
            Self::Altered(position) => (position, "has been altered or damaged".into()),
            Self::BrokenChain(position) => (
                position,
                "is not the one that its successor vouches for, so one of them has been altered"
                    .into(),
            ),
            Self::TooNew { position, needed } => {
                (position, format!("needs log version {needed}, and this is {LOG_VERSION}"))
            }
            Self::Inconsistent { position, problem } => {
                (position, format!("cannot be applied: {problem}"))
            }
        };
        format!("the commit at position {position} {problem}")
    }

    pub fn last_sound_position(&self) -> u64 {
        let (Self::Missing(position)
        | Self::Altered(position)
        | Self::BrokenChain(position)
        | Self::TooNew { position, .. }
        | Self::Inconsistent { position, .. }) = self;
        position.saturating_sub(1)
    }
}

pub fn hash(bytes: &[u8]) -> [u8; 32] {
    Sha256::digest(bytes).into()
}

/// Returns the decoded commit and its hash, if it is the true successor of `head`, the last commit
/// that was applied.
pub fn verify(head: &Head, stored: &Stored) -> Result<(Commit, [u8; 32]), Damage> {
    let position = head.position + 1;
    if stored.position != position {
        return Err(Damage::Missing(position));
    }
    let actual_hash = hash(&stored.bytes);
    if stored.stated_hash.as_ref() != Some(&hex::encode(actual_hash)) {
        return Err(Damage::Altered(position));
    }
    let commit = Commit::decode(stored.bytes.clone()).map_err(|_| Damage::Altered(position))?;
    if commit.min_version > LOG_VERSION {
        return Err(Damage::TooNew { position, needed: commit.min_version });
    }
    if head.position > 0 && commit.previous_hash != head.hash {
        return Err(Damage::BrokenChain(head.position));
    }
    if commit.position != position || commit.time < head.time || commit.epoch < head.epoch {
        return Err(Damage::Altered(position));
    }
    Ok((commit, actual_hash))
}

/// Verifies and applies one commit, and returns how many events it had. After an error the state
/// must be discarded.
pub fn advance(state: &mut State, stored: &Stored, touched: &mut Touched) -> Result<usize, Damage> {
    let (commit, hash) = verify(&state.head, stored)?;
    state
        .apply_commit(&commit, hash, touched)
        .map_err(|problem| Damage::inconsistent(commit.position, &problem))?;
    Ok(commit.events.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(commit: &Commit) -> Stored {
        let bytes = Bytes::from(commit.encode_to_vec());
        Stored { position: commit.position, stated_hash: Some(hex::encode(hash(&bytes))), bytes }
    }

    fn second() -> (Head, Commit) {
        let head = Head { position: 1, epoch: 1, time: 5, hash: [7; 32] };
        (
            head,
            Commit {
                min_version: 1,
                position: 2,
                epoch: 1,
                time: 5,
                previous_hash: vec![7; 32],
                ..Commit::default()
            },
        )
    }

    #[test]
    fn a_gap_names_the_missing_position() {
        let (head, commit) = second();
        assert!(verify(&head, &stored(&commit)).is_ok());
        assert_eq!(
            verify(&head, &stored(&Commit { position: 3, ..commit })).err(),
            Some(Damage::Missing(2))
        );
    }

    #[test]
    fn a_commit_from_a_newer_version_stops_the_reader() {
        let (head, commit) = second();
        let needed = LOG_VERSION + 1;
        let newer = stored(&Commit { min_version: needed, ..commit });
        assert_eq!(verify(&head, &newer).err(), Some(Damage::TooNew { position: 2, needed }));
    }

    #[test]
    fn an_event_of_an_unknown_kind_is_not_skipped() {
        let (head, commit) = second();
        let mut state = State::default();
        state.head = head;
        let unknown = stored(&Commit {
            events: vec![allot_bus_schemas::Event { id: 1, ..Default::default() }],
            ..commit
        });
        assert_eq!(
            advance(&mut state, &unknown, &mut Touched::default()),
            Err(Damage::inconsistent(2, &Corrupt::UnknownKind))
        );
    }
}
