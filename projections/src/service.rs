//! The `allot projections` process.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use allot_bus_schemas::{
    Answer, ComponentKind, Refusal, Word,
    subjects::{self, Verb},
};
use allot_client::trace;
use anyhow::Context;
use futures_util::StreamExt;
use tokio::{
    sync::{Semaphore, watch},
    task::JoinHandle,
};
use tracing::{Instrument, field::Empty};

use crate::{
    audit::Audit,
    bus::{Bus, BusConfig},
    live::{self, Live},
    log::Log,
    no_space,
    past::Past,
    presence::{self, Roster},
    queries::Sources,
    readings,
    requests::Incoming,
    snapshots::Snapshots,
    traffic,
    uploads::Uploads,
    usage::Usage,
    wall_clock,
};

/// Counting those that wait for new history or output.
const QUERIES_AT_ONCE: usize = 2_048;

pub struct Options {
    pub config: BusConfig,
    pub name: String,
    /// Holds `snapshots`, `audit` and `usage`.
    pub folder: PathBuf,
}

/// Serves until `stop` completes.
pub async fn run(options: Options, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let folder = &options.folder;
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let lock = File::create(folder.join("lock"))?;
    lock.try_lock().with_context(|| format!("another service uses {}; give each its own folder", folder.display()))?;

    let bus = Bus::connect(&options.config, &options.name).await?;
    let log = Log::open(&bus).await?;
    log.ensure().await?;
    log.refuse_if_half_restored().await?;
    let snapshots = Snapshots::new(&folder.join("snapshots"));
    let live = Arc::new(Live::new(snapshots.nearest(&log, |_| true).await?));
    let started_at = live.state().head.position;
    let audit = Arc::new(Audit::default());
    let roster = Arc::new(Roster::default());

    tokio::spawn(live.clone().follow(log.clone(), bus.public.clone(), snapshots.clone(), log.head().await?));
    let (_alive, component) = watch::channel(presence::this_process(ComponentKind::Projections, &options.name));
    tokio::spawn(presence::announce(bus.internal.clone(), component));

    let past = Past::new(log.clone(), snapshots.clone());
    let uploads = Uploads::new(&bus);
    tokio::spawn(uploads.clone().keep_tidy(live.clone(), log.clone()));
    let sources = Arc::new(Sources {
        uploads,
        usage: Usage::default(),
        traffic: Default::default(),
        readings: Default::default(),
        query_timings: Default::default(),
        bus: bus.clone(),
        log: log.clone(),
        live: live.clone(),
        past,
        audit: audit.clone(),
        roster: roster.clone(),
    });
    let (own, internal) = (sources.clone(), bus.internal.clone());
    tokio::select! {
        ended = own.readings.listen(internal.clone()) => return ended,
        () = readings::publish(internal, ComponentKind::Projections, options.name, || own.own_readings()) => {}
        failed = with_room(folder, "the audit index", tokio::spawn(audit.follow(folder.join("audit"), log))) => return failed,
        ended = tokio::spawn(roster.listen(bus, live.clone())) => return ended?,
        ended = tokio::spawn(own.clone().hear_samples()) => return ended?,
        failed = with_room(folder, "the usage history", tokio::spawn(own.clone().record_usage(folder.join("usage")))) => return failed,
        ended = serve(sources) => return ended,
        () = stop => {}
    }
    own.usage.flush();
    own.audit.flush();
    let state = live.state();
    if state.head.position > started_at {
        live::save(&snapshots, &state);
    }
    Ok(())
}

/// After one failed write sled takes no more, so the service ends and is started again. On a full disk it would only
/// fail again, so until there is room it goes on answering from the state.
async fn with_room(folder: &Path, name: &str, writer: JoinHandle<anyhow::Result<()>>) -> anyhow::Result<()> {
    let ended = writer.await?.with_context(|| format!("{name} failed"));
    if let Err(error) = &ended {
        tracing::error!("{error:#}; this service will end once {} has room", folder.display());
    }
    no_space::wait_for_room(folder).await;
    ended
}

async fn serve(sources: Arc<Sources>) -> anyhow::Result<()> {
    let public = sources.bus.public.clone();
    let mut queries = public.queue_subscribe(subjects::requests("*", Verb::Query), "projections".into()).await?;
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
        let (sources, public, permit) = (sources.clone(), public.clone(), permits.clone().try_acquire_owned());
        if permit.is_err() {
            let busy = Refusal::busy("too many queries are in progress; try again shortly");
            request.reply.send(&public, &refused(busy), refused).await;
            continue;
        }
        tokio::spawn(async move {
            let began = Instant::now();
            let span = tracing::info_span!("query", otel.kind = "server", question = Empty, refusal = Empty);
            trace::adopt(&span, request.trace_parent.as_deref());
            let answer = sources.answer(&request).instrument(span.clone()).await;
            let answer =
                answer.inspect_err(|own| _ = span.record("refusal", own.code().word())).unwrap_or_else(refused);
            sources.query_timings.add(began.elapsed());
            request.reply.send(&public, &answer, refused).await;
            drop(permit);
        });
    }
}
