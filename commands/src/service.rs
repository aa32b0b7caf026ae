//! The `allot control` process. It follows the log as a standby, and leads whenever it gets the
//! lease, which entitles one control service at a time to write the log.

use std::{
    cell::Cell,
    future::ready,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use allot_bus::{
    presence, readings,
    service::{Bus, BusConfig},
};
use allot_bus_schemas::ComponentKind;
use allot_domain::{State, Touched};
use allot_event_log::{
    Damage, Log, LossGuard, SeenHead, Stored, advance, health,
    lease::{Lease, LeaseStatus, POLL_EVERY},
    past::Past,
    snapshots::Snapshots,
};
use anyhow::Context;
use futures_util::future::{BoxFuture, LocalBoxFuture};
use nkeys::KeyPair;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    Sealer, credentials::Keys, halted, leader::shell::Shell, readings::Meters, writer::Term,
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ControlConfig {
    #[serde(flatten)]
    pub bus: BusConfig,
    /// The seed that signs the JWTs of users and agents.
    pub clients_account: String,
    /// The seed of the key that decrypts the sealed (encrypted) secrets in the log.
    pub sealing_key: String,
    /// Sealing keys that have been rotated out. The leader re-encrypts their values for
    /// `sealing_key`.
    #[serde(default)]
    pub earlier_sealing_keys: Vec<String>,
    /// The public key that becomes the first administrator's login, if the log is empty.
    pub admin_login: String,
}

pub struct Options {
    pub config: ControlConfig,
    pub name: String,
    /// Where the service records the newest commit that it has seen, to notice if the log loses
    /// commits.
    pub folder: PathBuf,
    /// The service may start from a projections service's snapshots. It only reads them.
    pub snapshots: Option<PathBuf>,
    /// If this is set, the first term makes the user `admin` an administrator again, with
    /// `admin_login`.
    pub restore_admin: bool,
}

/// Returns after `stop`, or with an error such as a damaged log.
///
/// The future is boxed so that it is compiled with this crate, and not with the command line.
pub fn run(
    options: Options,
    stop: BoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(run_until(options, stop))
}

async fn run_until(options: Options, stop: BoxFuture<'static, ()>) -> anyhow::Result<()> {
    /// A leader that is asked to stop has this long to store its last commit.
    const TIMEOUT: Duration = Duration::from_secs(2);

    let stopping = watch::Sender::new(false);
    let leading = Cell::new(false);
    let stopped = async {
        stop.await;
        stopping.send_replace(true);
        sleep(if leading.get() { TIMEOUT } else { Duration::ZERO }).await;
    };
    tokio::select! {
        ended = serve(options, stopping.subscribe(), &leading) => ended,
        () = stopped => Ok(()),
    }
}

async fn serve(
    options: Options,
    stopping: watch::Receiver<bool>,
    leading: &Cell<bool>,
) -> anyhow::Result<()> {
    let Options { config, name, folder, snapshots, mut restore_admin } = options;
    let keys = Arc::new(Keys {
        account: KeyPair::from_seed(&config.clients_account)
            .context("clientsAccount is not a NATS key")?,
        sealing: Arc::new(Sealer::new(&config.sealing_key, &config.earlier_sealing_keys)?),
    });
    let bus = Bus::connect(&config.bus, &name).await?;
    let log = Log::open(&bus).await?;
    let snapshots = snapshots.as_deref().map_or_else(Snapshots::none, Snapshots::new);
    let guard = Arc::new(LossGuard::new(&bus, &log, &snapshots, &folder));
    guard
        .halt_while_lost(async |loss| halted::refuse_commands_and_sign_ins(&bus.public, loss).await)
        .await?;
    log.ensure().await?;
    log.refuse_if_half_restored().await?;
    bus.survey_servers().await;

    let sealer = keys.sealing.clone();
    let internal = bus.internal.clone();
    tokio::spawn(async move { sealer.serve(internal).await });
    let component = watch::Sender::new(presence::this_process(ComponentKind::Control, &name));
    tokio::spawn(presence::announce(bus.internal.clone(), component.subscribe()));
    let watched = guard.clone();
    let warnings = move || Vec::from_iter(watched.warning());
    tokio::spawn(health::keep_warnings(bus.clone(), log.clone(), component.clone(), warnings));
    let roster = Arc::new(presence::Roster::default());
    tokio::spawn(roster.clone().listen_to_services(bus.internal.clone()));

    let meters = Arc::new(Meters::default());
    let read = meters.clone();
    tokio::spawn(readings::publish(
        bus.internal.clone(),
        ComponentKind::Control,
        name.clone(),
        move || ready(read.read()),
    ));

    let mut lease = Lease::new(log.clone(), &name);
    let terms = async {
        loop {
            let snapshot = snapshots.nearest(&log, |_| true).await?;
            let state = stand_by(snapshot, &log, &guard, &mut lease).await?;
            let term = Term {
                name: &name,
                admin_login: &config.admin_login,
                restore_admin,
                sealer: keys.sealing.clone(),
                salt: &config.clients_account,
            };
            let past = Arc::new(Past::new(log.clone(), snapshots.clone()));
            let shell = Shell {
                bus: &bus,
                log: &log,
                guard: &guard,
                keys: keys.clone(),
                meters: &meters,
                past,
                roster: &roster,
                stopping: stopping.clone(),
            };
            let on_elected = || {
                restore_admin = false;
                meters.is_leader.store(true, Relaxed);
                component.send_modify(|component| component.leader = true);
            };
            leading.set(true);
            shell.lead(state, term, lease.clone(), on_elected).await?;
            leading.set(false);
            meters.is_leader.store(false, Relaxed);
            meters.is_log_full.store(false, Relaxed);
            if *stopping.borrow() {
                return Ok(());
            }
            component.send_modify(|component| component.leader = false);
            tracing::warn!("another writer has taken over; standing by");
            sleep(POLL_EVERY).await;
            // The term may also have ended because the log has lost commits.
            guard.check().await?;
        }
    };
    tokio::select! {
        ended = terms => ended,
        lost = tokio::spawn(guard.clone().watch()) => lost?,
    }
}

/// Follows the log until this service has read all of it and holds the lease.
async fn stand_by(
    mut state: State,
    log: &Log,
    guard: &LossGuard,
    lease: &mut Lease,
) -> anyhow::Result<State> {
    let mut reader = log.read_after(state.head.position);
    let apply = |state: &mut State, stored: Stored| {
        advance(state, &stored, &mut Touched::default())?;
        guard.remember(SeenHead::of(state));
        Ok::<_, Damage>(())
    };
    loop {
        // The lease is claimed only when the whole log has been read. Otherwise this service could
        // hold the lease while it catches up, and block another standby that is ready to lead.
        if let Ok(head) = log.head().await {
            while state.head.position < head {
                apply(&mut state, reader.next().await?)?;
            }
            if !guard.is_ahead_of(&state)
                && lease.claim().await == LeaseStatus::Held
                && log.head().await == Ok(state.head.position)
            {
                // A restore may have begun after the check that this service made at its start.
                match log.refuse_if_half_restored().await {
                    Ok(()) => return Ok(state),
                    Err(refusal) if refusal.is_transient() => {}
                    Err(refusal) => return Err(refusal.into()),
                }
            }
        }
        let next_poll = Instant::now() + POLL_EVERY;
        while Instant::now() < next_poll {
            tokio::select! {
                stored = reader.next() => apply(&mut state, stored?)?,
                () = sleep_until(next_poll) => {}
            }
        }
    }
}
