//! The `allot projections` process.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use allot_bus::{
    clock::wall_clock,
    presence::{self, Roster},
    readings,
    requests::Incoming,
    service::{Bus, BusConfig},
    trace, traffic,
};
use allot_bus_schemas::{
    Answer, ComponentKind, Refusal, Word,
    subjects::{self, Verb},
};
use allot_event_log::{
    Log, LossGuard, SeenHead, health, past::Past, snapshots::Snapshots, uploads::Uploads,
};
use anyhow::Context;
use async_nats::{Client, SubscribeError, Subscriber};
use futures_util::StreamExt;
use tokio::{
    sync::{Semaphore, watch},
    task::JoinHandle,
};
use tracing::{Instrument, field::Empty};

use crate::{
    audit::Audit,
    halted,
    live::{self, Live},
    no_space,
    queries::Sources,
    storage_gauges::StorageGauges,
    upload_sweeper,
    usage::{self, Usage},
};

/// Counting those that wait for new history or output.
const QUERIES_AT_ONCE: usize = 2_048;

/// Damage comes slowly, and each scrub reads the whole log. The first waits until the service has had time to start.
const SCRUB_EVERY: Duration = Duration::from_secs(24 * 3_600);
const FIRST_SCRUB_AFTER: Duration = Duration::from_secs(5);

const USAGE_FOLDER: &str = "usage";

pub struct Options {
    pub config: BusConfig,
    pub name: String,
    /// Holds `head`, `snapshots`, `audit` and `usage`.
    pub folder: PathBuf,
}

/// Serves until `stop` completes.
pub async fn run(options: Options, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let folder = &options.folder;
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let lock = File::create(folder.join("lock"))?;
    lock.try_lock().with_context(|| {
        format!("another service uses {}; give each its own folder", folder.display())
    })?;

    let bus = Bus::connect(&options.config, &options.name).await?;
    let log = Log::open(&bus).await?;
    let snapshots = Snapshots::new(&folder.join("snapshots"));
    let guard = Arc::new(LossGuard::new(&bus, &log, &snapshots, folder));
    let mut stop = std::pin::pin!(stop);
    tokio::select! {
        resumed = guard.halt_while_lost(async |loss| halted::refuse_queries(&bus.public, loss).await) => resumed?,
        () = &mut stop => return Ok(()),
    }
    log.ensure().await?;
    log.refuse_if_half_restored().await?;
    bus.survey_servers().await;
    let live = Arc::new(Live::new(snapshots.nearest(&log, |_| true).await?));
    guard.remember(SeenHead::of(&live.state()));
    let started_at = live.state().head.position;
    let audit = Arc::new(Audit::default());
    let roster = Arc::new(Roster::default());

    let head = log.head().await?;
    tokio::spawn(live.clone().follow(
        log.clone(),
        bus.public.clone(),
        snapshots.clone(),
        guard.clone(),
        head,
    ));
    let gauges = StorageGauges {
        log: log.clone(),
        folder: folder.clone(),
        max_store_bytes: options.config.max_store_bytes,
    };
    let storage_readings = watch::Sender::default();
    tokio::spawn(gauges.clone().keep_reading(storage_readings.clone()));
    tokio::spawn(scrub_now_and_then(bus.clone(), log.clone()));
    announce(&bus, &options.name, guard.clone(), gauges);

    let past = Past::new(log.clone(), snapshots.clone());
    let uploads = Uploads::new(&bus).within(options.config.max_store_bytes);
    tokio::spawn(upload_sweeper::run(uploads.clone(), live.clone(), log.clone()));
    let sources = Arc::new(Sources {
        uploads,
        usage: Usage::default(),
        traffic: Default::default(),
        readings: Default::default(),
        query_timings: Default::default(),
        network_maps: Default::default(),
        bus: bus.clone(),
        log: log.clone(),
        live: live.clone(),
        past,
        audit: audit.clone(),
        roster: roster.clone(),
    });
    let read =
        || async { [sources.own_readings().await, storage_readings.borrow().clone()].concat() };
    let indexing = tokio::spawn(audit.follow(folder.join("audit"), log));
    let recording =
        tokio::spawn(sources.clone().record_usage(folder.join(USAGE_FOLDER), options.name.clone()));
    tokio::select! {
        ended = sources.readings.listen(bus.internal.clone()) => return ended,
        () = readings::publish(bus.internal.clone(), ComponentKind::Projections, options.name, read) => {}
        failed = with_room(folder, "the audit index", indexing) => return failed,
        failed = with_room(folder, "the usage history", recording) => return failed,
        lost = tokio::spawn(guard.watch()) => return lost?,
        ended = tokio::spawn(crate::presence::listen(roster, bus.clone(), live.clone())) => return ended?,
        ended = tokio::spawn(sources.clone().hear_samples()) => return ended?,
        ended = serve(sources.clone()) => return ended,
        () = stop => {}
    }
    sources.usage.flush();
    sources.audit.flush();
    let state = live.state();
    if state.head.position > started_at {
        live::save(&snapshots, &state);
    }
    Ok(())
}

/// Tells the other services from now on that this one is up, and what it has found wrong.
fn announce(bus: &Bus, name: &str, guard: Arc<LossGuard>, gauges: StorageGauges) {
    let component = watch::Sender::new(presence::this_process(ComponentKind::Projections, name));
    tokio::spawn(presence::announce(bus.internal.clone(), component.subscribe()));
    let name = name.to_owned();
    let log = gauges.log.clone();
    let warnings = move || {
        let mut warnings = usage::warnings(&name, &gauges.folder.join(USAGE_FOLDER));
        warnings.extend(guard.warning());
        warnings.extend(gauges.warning(&name));
        warnings
    };
    tokio::spawn(health::keep_warnings(bus.clone(), log, component, warnings));
}

/// The services are spread over the servers, so each checks only the replica that it is connected to.
async fn scrub_now_and_then(bus: Bus, log: Log) {
    let mut pause = FIRST_SCRUB_AFTER;
    loop {
        tokio::time::sleep(pause).await;
        let connected = bus.internal.server_info().server_name;
        pause = if log.scrub(|server| server == connected).await.is_ok() {
            SCRUB_EVERY
        } else {
            SCRUB_EVERY.min(2 * pause)
        };
    }
}

/// When sled fails, the service ends and is started again, which inspects its stores. On a full disk it would only
/// fail again, so until there is room it goes on answering from the state.
async fn with_room(
    folder: &Path,
    name: &str,
    writer: JoinHandle<anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let ended = writer.await?.with_context(|| format!("{name} failed"));
    if let Err(error) = &ended {
        tracing::error!("{error:#}; this service will end once {} has room", folder.display());
    }
    no_space::wait_for_room(folder).await;
    ended
}

/// Each query goes to one of the services.
pub(crate) async fn subscribe_to_queries(public: &Client) -> Result<Subscriber, SubscribeError> {
    public.queue_subscribe(subjects::requests("*", Verb::Query), "projections".into()).await
}

async fn serve(sources: Arc<Sources>) -> anyhow::Result<()> {
    let public = sources.bus.public.clone();
    let mut queries = subscribe_to_queries(&public).await?;
    let mut loads = traffic::reports(&public).await?;
    let permits = Arc::new(Semaphore::new(QUERIES_AT_ONCE));
    let refused = |refusal| Answer { refusal: Some(refusal), ..Answer::default() };
    let mut tidy = tokio::time::interval(Duration::from_secs(30));
    loop {
        let message = tokio::select! {
            message = queries.next() => message.context("the bus closed the subscription")?,
            Some(report) = loads.next() => {
                sources.traffic().take(report, wall_clock());
                continue;
            }
            _ = tidy.tick() => {
                sources.past.kept();
                continue;
            }
        };
        let Some(request) = Incoming::from(message) else { continue };
        let (sources, public, permit) =
            (sources.clone(), public.clone(), permits.clone().try_acquire_owned());
        if permit.is_err() {
            let busy = Refusal::busy("too many queries are in progress; try again shortly");
            request.reply.send(&public, &refused(busy), refused).await;
            continue;
        }
        tokio::spawn(async move {
            let began = Instant::now();
            let span = tracing::info_span!(
                "query",
                otel.kind = "server",
                question = Empty,
                refusal = Empty
            );
            trace::adopt(&span, request.trace_parent.as_deref());
            let answer = sources.answer(&request).instrument(span.clone()).await;
            let answer = answer
                .inspect_err(|own| _ = span.record("refusal", own.code().word()))
                .unwrap_or_else(refused);
            sources.query_timings.add(began.elapsed());
            request.reply.send(&public, &answer, refused).await;
            drop(permit);
        });
    }
}
