//! The events about the log itself: its start, its restores, its writers and its format version.
//!
//! The log's head is its newest commit, and a position is the number of a commit. An incarnation is
//! the log's life since its start or its last restore.

use std::{collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{
    ActionResult, DEFAULT, LOG_VERSION, LogRestored, LogStarted, LogVersion, Outcome, Recovery,
    Refusal, WriterElected, change::Kind,
};

use crate::{
    Corrupt, State, Time, Touched, Transaction, access, names::list_first_names, nodes,
    organization, outcome::result,
};

/// The name of each service that reads the log, with the newest log version that it understands.
#[derive(Clone, Default)]
pub struct KnownVersions(Arc<BTreeSet<(String, u32)>>);

impl KnownVersions {
    pub fn of(services: impl IntoIterator<Item = (String, u32)>) -> Self {
        Self(Arc::new(services.into_iter().collect()))
    }

    fn services_behind(&self, version: u32) -> impl Iterator<Item = &String> {
        self.0.iter().filter(move |(_, newest)| *newest < version).map(|(name, _)| name)
    }
}

/// Emits the first events of every log. They create the user `admin` with the given login (a NATS
/// public key), and the `default` cluster, pool and department.
pub fn begin_log(tx: &mut Transaction, admin_login: &str) -> Result<(), Refusal> {
    let started = LogStarted { incarnation: next_incarnation(tx), version: LOG_VERSION };
    tx.emit(Kind::LogStarted(started))?;
    access::install_administrator(tx, admin_login)?;
    organization::add_cluster(tx, DEFAULT, None)?;
    Ok(())
}

/// Records that the log was restored from a backup whose last commit is at `backup_position`.
pub fn record_restore(tx: &mut Transaction, backup_position: u64) -> Result<(), Corrupt> {
    tx.emit(Kind::LogRestored(LogRestored { backup_position, ..restored_at_head(tx) }))
}

/// Records that the log continues from its head, although a service has seen a later position,
/// `lost_position`, in the incarnation `lost_incarnation`.
pub fn record_accepted_loss(
    tx: &mut Transaction,
    lost_position: u64,
    lost_incarnation: u64,
) -> Result<(), Corrupt> {
    let mut restored = restored_at_head(tx);
    restored.lost_position = Some(lost_position);
    restored.incarnation = restored.incarnation.max(lost_incarnation + 1);
    tx.emit(Kind::LogRestored(restored))
}

fn restored_at_head(tx: &Transaction) -> LogRestored {
    let head = tx.state.head;
    LogRestored {
        incarnation: next_incarnation(tx),
        position: head.position,
        time: head.time,
        backup_position: head.position,
        lost_position: None,
    }
}

/// An incarnation is the current time, not a count, because agents may have seen incarnations that
/// this copy of the log knows nothing about.
fn next_incarnation(tx: &Transaction) -> u64 {
    let now = tx.time.max(0).unsigned_abs();
    now.max(tx.state.incarnation + 1)
}

pub(crate) fn raise_version(
    tx: &mut Transaction,
    known: &KnownVersions,
    version: u32,
) -> Result<ActionResult, Refusal> {
    let current = tx.state.log_version;
    if version == current {
        return Ok(result("LogVersion", &version.to_string(), 0, Outcome::Unchanged));
    }
    if version < current {
        return Err(Refusal::conflict(format!(
            "the log has version {current}, which cannot be lowered; only a backup from before it \
             was raised has an older one"
        )));
    }
    let mut behind = list_first_names(known.services_behind(version));
    if behind.is_none() && version > LOG_VERSION {
        behind = Some("this service".to_owned());
    }
    if let Some(names) = behind {
        return Err(Refusal::conflict(format!(
            "log version {version} is not known to {names}; upgrade first, and see in \
             `allot status` what each service knows"
        )));
    }
    tx.emit(Kind::LogVersionRaised(LogVersion { version }))?;
    Ok(result("LogVersion", &version.to_string(), 0, Outcome::Updated))
}

pub(crate) fn apply_start(state: &mut State, started: &LogStarted) -> Result<(), Corrupt> {
    state.incarnation = started.incarnation;
    // A log that does not say which version it has is of version 1.
    state.log_version = started.version.max(1);
    Ok(())
}

pub(crate) fn apply_version(state: &mut State, raised: &LogVersion) -> Result<(), Corrupt> {
    state.log_version = raised.version;
    Ok(())
}

pub(crate) fn apply_election(state: &mut State, writer: &WriterElected) -> Result<(), Corrupt> {
    // The previous writer may have recorded only part of a large eviction. Counting the election in
    // `inputs`, the changes from outside the scheduler, lets the scheduler plan that eviction
    // again.
    state.inputs += 1;
    state.access.sealing_key = writer.sealing_key.as_str().into();
    Ok(())
}

pub(crate) fn apply_restore(
    state: &mut State,
    restored: &LogRestored,
    time: Time,
    touched: &mut Touched,
) -> Result<(), Corrupt> {
    state.incarnation = restored.incarnation;
    state.last_recovery =
        Some(Recovery { time, position: restored.position, lost_position: restored.lost_position });
    // A backup cannot know which nodes are up now, so none is ready until its agent is heard from.
    let ready: Vec<_> =
        state.nodes.values().filter(|node| node.ready).map(|node| node.id).collect();
    for id in ready {
        nodes::apply::note_change(state, id, touched);
        nodes::apply::mark_not_ready(state, id, time)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use allot_bus_schemas::{ActorType, Export};

    use super::*;

    /// Starts a transaction on a log that is one version behind this code.
    fn older_log() -> Transaction {
        let state = State { log_version: LOG_VERSION - 1, ..State::default() };
        Transaction::by(ActorType::Control, state, 5)
    }

    fn services(versions: [u32; 2]) -> KnownVersions {
        let names = ["control-1", "projections-1"].map(String::from);
        KnownVersions::of(names.into_iter().zip(versions))
    }

    #[test]
    fn a_kind_of_event_is_written_only_once_the_log_has_its_version() {
        let export = || Kind::Exported(Export::default());
        let mut tx = older_log();
        tx.state.log_version = export().since_log_version() - 1;
        let refusal = Refusal::from(tx.emit(export()).unwrap_err());
        assert!(refusal.message.contains("`allot log-version raise 1`"), "{refusal}");
        assert!(tx.events.is_empty());
        tx.state.log_version += 1;
        assert_eq!(tx.emit(export()), Ok(()));
    }

    #[test]
    fn the_version_rises_only_as_far_as_every_service_knows_and_never_falls() {
        let mut tx = older_log();
        let one_behind = services([LOG_VERSION, LOG_VERSION - 1]);
        let refusal = raise_version(&mut tx, &one_behind, LOG_VERSION).unwrap_err();
        assert!(refusal.message.contains("not known to projections-1;"), "{refusal}");
        let all_ahead = services([LOG_VERSION + 1; 2]);
        let refusal = raise_version(&mut tx, &all_ahead, LOG_VERSION + 1).unwrap_err();
        assert!(refusal.message.contains("not known to this service;"), "{refusal}");

        let current = services([LOG_VERSION; 2]);
        let mut raise =
            |version| raise_version(&mut tx, &current, version).map(|raised| raised.result());
        assert_eq!(raise(LOG_VERSION), Ok(Outcome::Updated));
        assert_eq!(raise(LOG_VERSION), Ok(Outcome::Unchanged));
        assert!(raise(LOG_VERSION - 1).unwrap_err().message.contains("cannot be lowered"));
        assert_eq!(tx.state.log_version, LOG_VERSION);
        assert_eq!(tx.events.len(), 1);
    }

    #[test]
    fn a_restore_starts_a_later_incarnation_even_if_the_clock_is_behind() {
        let state = State { incarnation: 9, log_version: 1, ..State::default() };
        let mut tx = Transaction::by(ActorType::Control, state, 5);
        record_restore(&mut tx, 0).unwrap();
        assert_eq!(tx.state.incarnation, 10);
    }
}
