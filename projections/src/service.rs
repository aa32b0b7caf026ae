//! The `allot projections` process.
//!
//! At its start the service locks its folder, checks that the log still has every commit that the
//! service has seen before, and loads the newest snapshot. It then follows the log and serves
//! queries. If a task that it depends on fails, the whole process ends and its supervisor restarts
//! it. On a clean stop it flushes its stores and saves a snapshot, so that the next start is quick.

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
use futures_util::{
    StreamExt,
    future::{BoxFuture, LocalBoxFuture},
};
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

/// The limit also counts the queries that are only waiting for new history or output.
const MAX_CONCURRENT_QUERIES: usize = 2_048;

/// A scrub checks the log for damage. It runs seldom, because it reads the whole log.
const SCRUB_INTERVAL: Duration = Duration::from_secs(24 * 3_600);

/// The first scrub waits until the service has had time to start.
const FIRST_SCRUB_DELAY: Duration = Duration::from_secs(5);

/// How often past states that no query has used lately are freed.
const CACHE_EXPIRY_INTERVAL: Duration = Duration::from_secs(30);

const USAGE_FOLDER: &str = "usage";

pub struct Options {
    pub config: BusConfig,
    pub name: String,
    /// The service's data folder, which holds `head`, `snapshots`, `audit` and `usage`.
    pub folder: PathBuf,
}

/// Serves until `stop` completes.
///
/// The future is boxed so that it is compiled with this crate, and not with the command line.
pub fn run(
    options: Options,
    stop: BoxFuture<'static, ()>,
) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(run_until(options, stop))
}

async fn run_until(options: Options, stop: BoxFuture<'static, ()>) -> anyhow::Result<()> {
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
    let refuse_queries = async |loss: &Refusal| halted::refuse_queries(&bus.public, loss).await;
    tokio::select! {
        resumed = guard.halt_while_lost(refuse_queries) => resumed?,
        () = &mut stop => return Ok(()),
    }
    log.ensure().await?;
    log.refuse_if_half_restored().await?;
    bus.survey_servers().await;
    let live = Arc::new(Live::new(snapshots.nearest(&log, |_| true).await?));
    guard.remember(SeenHead::of(&live.state()));
    let snapshot_position = live.state().head.position;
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
    tokio::spawn(scrub_periodically(bus.clone(), log.clone()));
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
    let read_metrics =
        || async { [sources.service_readings().await, storage_readings.borrow().clone()].concat() };
    let indexing = tokio::spawn(audit.follow(folder.join("audit"), log));
    let recording =
        tokio::spawn(sources.clone().record_usage(folder.join(USAGE_FOLDER), options.name.clone()));
    let publish_metrics = readings::publish(
        bus.internal.clone(),
        ComponentKind::Projections,
        options.name,
        read_metrics,
    );
    let keep_roster = crate::presence::listen(roster, bus.clone(), live.clone());
    tokio::select! {
        ended = sources.readings.listen(bus.internal.clone()) => return ended,
        () = publish_metrics => {}
        failed = supervise_store(folder, "the audit index", indexing) => return failed,
        failed = supervise_store(folder, "the usage history", recording) => return failed,
        lost = tokio::spawn(guard.watch()) => return lost?,
        ended = tokio::spawn(keep_roster) => return ended?,
        ended = tokio::spawn(sources.clone().receive_samples()) => return ended?,
        ended = serve(sources.clone()) => return ended,
        () = stop => {}
    }
    sources.usage.flush();
    sources.audit.flush();
    let state = live.state();
    if state.head.position > snapshot_position {
        live::save_snapshot(&snapshots, &state);
    }
    Ok(())
}

/// Starts the tasks that tell the other services that this one is up, and what it has found wrong.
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

/// Checks the log for damage. The services are spread over the bus's servers, so each checks only
/// the copy of the log on the server that it is connected to.
async fn scrub_periodically(bus: Bus, log: Log) {
    let mut delay = FIRST_SCRUB_DELAY;
    loop {
        tokio::time::sleep(delay).await;
        let connected = bus.internal.server_info().server_name;
        delay = match log.scrub(|server| server == connected).await {
            Ok(_) => SCRUB_INTERVAL,
            Err(_) => SCRUB_INTERVAL.min(2 * delay),
        };
    }
}

/// Returns once the task that writes a store has ended and the disk has free space.
///
/// When sled fails, the service ends, and inspects its stores when it is restarted. On a full disk
/// it would only fail again, so until there is space it goes on answering the queries that need
/// only the state.
async fn supervise_store(
    folder: &Path,
    name: &str,
    writer: JoinHandle<anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let ended = writer.await?.with_context(|| format!("{name} failed"));
    if let Err(error) = &ended {
        tracing::error!("{error:#}; this service will end once {} has room", folder.display());
    }
    no_space::wait_for_free_space(folder).await;
    ended
}

/// Subscribes in a queue group, so that each query goes to only one of the projections services.
pub(crate) async fn subscribe_to_queries(public: &Client) -> Result<Subscriber, SubscribeError> {
    public.queue_subscribe(subjects::requests("*", Verb::Query), "projections".into()).await
}

async fn serve(sources: Arc<Sources>) -> anyhow::Result<()> {
    let public = sources.bus.public.clone();
    let mut queries = subscribe_to_queries(&public).await?;
    let mut traffic_reports = traffic::reports(&public).await?;
    let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_QUERIES));
    let mut cache_expiry = tokio::time::interval(CACHE_EXPIRY_INTERVAL);
    loop {
        let message = tokio::select! {
            message = queries.next() => message.context("the bus closed the subscription")?,
            Some(report) = traffic_reports.next() => {
                sources.traffic().take(report, wall_clock());
                continue;
            }
            _ = cache_expiry.tick() => {
                // Listing the cached states drops those that have expired.
                sources.past.kept();
                continue;
            }
        };
        let Some(request) = Incoming::from(message) else { continue };
        let Ok(permit) = permits.clone().try_acquire_owned() else {
            let busy = Refusal::busy("too many queries are in progress; try again shortly");
            request.reply.send(&public, &refused(busy), refused).await;
            continue;
        };
        let sources = sources.clone();
        tokio::spawn(async move {
            answer_and_reply(&sources, request).await;
            drop(permit);
        });
    }
}

async fn answer_and_reply(sources: &Sources, request: Incoming) {
    let began = Instant::now();
    let span =
        tracing::info_span!("query", otel.kind = "server", question = Empty, refusal = Empty);
    trace::adopt(&span, request.trace_parent.as_deref());
    let answer = match sources.answer(&request).instrument(span.clone()).await {
        Ok(answer) => answer,
        Err(refusal) => {
            span.record("refusal", refusal.code().word());
            refused(refusal)
        }
    };
    sources.query_timings.add(began.elapsed());
    request.reply.send(&sources.bus.public, &answer, refused).await;
}

pub(crate) fn refused(refusal: Refusal) -> Answer {
    Answer { refusal: Some(refusal), ..Answer::default() }
}
