//! The life of the log itself: its beginning, its restores, and its version.

use std::{collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{
    ActionResult, DEFAULT, LOG_VERSION, LogRestored, LogStarted, LogVersion, Outcome, Recovery,
    Refusal, change::Kind,
};

use crate::{
    Corrupt, State, Time, Touched, Transaction, access, names::name_some, nodes, organization,
    outcome::result,
};

/// The services that read the log, by name, each with the newest version of it that it knows.
#[derive(Clone, Default)]
pub struct KnownVersions(Arc<BTreeSet<(String, u32)>>);

impl KnownVersions {
    pub fn of(services: impl IntoIterator<Item = (String, u32)>) -> Self {
        Self(Arc::new(services.into_iter().collect()))
    }
}

/// The first events of every log: the user `admin` with this login, and the `default` cluster, pool and department.
pub fn begin_log(tx: &mut Transaction, admin_login: &str) -> Result<(), Refusal> {
    tx.emit(Kind::LogStarted(LogStarted {
        incarnation: next_incarnation(tx),
        version: LOG_VERSION,
    }))?;
    access::install_administrator(tx, admin_login)?;
    Ok(organization::add_cluster(tx, DEFAULT, None).map(drop)?)
}

/// `backup_position` is the last of the backup that the state was read from.
pub fn record_restore(tx: &mut Transaction, backup_position: u64) -> Result<(), Corrupt> {
    tx.emit(Kind::LogRestored(LogRestored { backup_position, ..restored_here(tx) }))
}

/// Records that the log goes on from its head, although a service has seen this position in this incarnation.
pub fn record_accepted_loss(
    tx: &mut Transaction,
    lost_position: u64,
    lost_incarnation: u64,
) -> Result<(), Corrupt> {
    let mut restored = restored_here(tx);
    restored.lost_position = Some(lost_position);
    restored.incarnation = restored.incarnation.max(lost_incarnation + 1);
    tx.emit(Kind::LogRestored(restored))
}

fn restored_here(tx: &Transaction) -> LogRestored {
    let head = tx.state.head;
    LogRestored {
        incarnation: next_incarnation(tx),
        position: head.position,
        time: head.time,
        backup_position: head.position,
        lost_position: None,
    }
}

/// The backup says nothing of which nodes there are now, so each is ready again only when its agent is heard.
pub(crate) fn apply_restore(
    state: &mut State,
    restored: &LogRestored,
    time: Time,
    touched: &mut Touched,
) -> Result<(), Corrupt> {
    state.incarnation = restored.incarnation;
    state.last_recovery =
        Some(Recovery { time, position: restored.position, lost_position: restored.lost_position });
    let ready: Vec<_> =
        state.nodes.values().filter(|node| node.ready).map(|node| node.id).collect();
    ready
        .into_iter()
        .try_for_each(|id| nodes::apply(state, &Kind::NodeNotReady(id.into()), time, touched))
}

/// The time, since agents may have seen incarnations that this copy of the log knows nothing of.
fn next_incarnation(tx: &Transaction) -> u64 {
    tx.time.max(0).unsigned_abs().max(tx.state.incarnation + 1)
}

pub(crate) fn raise_version(
    tx: &mut Transaction,
    known: &KnownVersions,
    version: u32,
) -> Result<ActionResult, Refusal> {
    let (current, done) =
        (tx.state.log_version, |outcome| result("LogVersion", &version.to_string(), 0, outcome));
    if version == current {
        return Ok(done(Outcome::Unchanged));
    }
    if version < current {
        return Err(Refusal::conflict(format!(
            "the log has version {current}, which cannot be lowered; only a backup from before it was raised has an older one"
        )));
    }
    let behind = known.0.iter().filter(|(_, newest)| *newest < version).map(|(name, _)| name);
    let this_one = (version > LOG_VERSION).then(|| "this service".to_owned());
    if let Some(names) = name_some(behind).or(this_one) {
        return Err(Refusal::conflict(format!(
            "log version {version} is not known to {names}; upgrade first, and see in `allot status` what each service knows"
        )));
    }
    tx.emit(Kind::LogVersionRaised(LogVersion { version }))?;
    Ok(done(Outcome::Updated))
}

#[cfg(test)]
mod tests {
    use allot_bus_schemas::{ActorType, Export};

    use super::*;

    /// One version behind this code, and so without what the newest has brought.
    fn older_log() -> Transaction {
        Transaction::by(
            ActorType::Control,
            State { log_version: LOG_VERSION - 1, ..State::default() },
            5,
        )
    }

    fn services(versions: [u32; 2]) -> KnownVersions {
        KnownVersions::of(
            ["control-1", "projections-1"].map(String::from).into_iter().zip(versions),
        )
    }

    #[test]
    fn a_kind_of_event_is_written_only_once_the_log_has_its_version() {
        let (mut tx, export) = (older_log(), || Kind::Exported(Export::default()));
        tx.state.log_version = export().since_log_version() - 1;
        let refusal = Refusal::from(tx.emit(export()).unwrap_err());
        assert!(
            refusal.message.contains("`allot log-version raise 1`") && tx.events.is_empty(),
            "{refusal}"
        );
        tx.state.log_version += 1;
        assert_eq!(tx.emit(export()), Ok(()));
    }

    #[test]
    fn the_version_rises_only_as_far_as_every_service_knows_and_never_falls() {
        let mut tx = older_log();
        let refusal =
            raise_version(&mut tx, &services([LOG_VERSION, LOG_VERSION - 1]), LOG_VERSION)
                .unwrap_err();
        assert!(refusal.message.contains("not known to projections-1;"), "{refusal}");
        let refusal =
            raise_version(&mut tx, &services([LOG_VERSION + 1; 2]), LOG_VERSION + 1).unwrap_err();
        assert!(refusal.message.contains("not known to this service;"), "{refusal}");

        let mut raise = |version| {
            raise_version(&mut tx, &services([LOG_VERSION; 2]), version).map(|own| own.result())
        };
        assert_eq!(
            [raise(LOG_VERSION), raise(LOG_VERSION)],
            [Ok(Outcome::Updated), Ok(Outcome::Unchanged)]
        );
        assert!(raise(LOG_VERSION - 1).unwrap_err().message.contains("cannot be lowered"));
        assert_eq!((tx.state.log_version, tx.events.len()), (LOG_VERSION, 1));
    }

    #[test]
    fn a_restore_starts_a_later_incarnation_even_if_the_clock_is_behind() {
        let mut tx = Transaction::by(
            ActorType::Control,
            State { incarnation: 9, log_version: 1, ..State::default() },
            5,
        );
        record_restore(&mut tx, 0).unwrap();
        assert_eq!(tx.state.incarnation, 10);
    }
}
