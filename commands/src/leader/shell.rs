//! Running a [`Leader`] on the real bus, with the tasks that serve callers beside it.

use std::{
    future::pending,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use allot_bus::{
    clock::{self, monotonic_ms},
    presence::Roster,
    service::Bus,
};
use allot_domain::{KnownVersions, State};
use allot_event_log::{
    Log, LossGuard,
    append::{Provenance, StreamAnswer, StreamRequest},
    lease::{Lease, LeaseStatus, RENEW_EVERY},
    past::Past,
};
use anyhow::Context;
use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep},
};

use super::{Leader, Now, Output};
use crate::{
    auth::Authenticator,
    credentials::Keys,
    liveness::SharedWatch,
    notify::Notifier,
    queue::{Queue, Recipient, Waiting},
    readings::Meters,
    subscriptions,
    writer::Term,
};

/// The parts of the control service that a leader uses.
pub struct Shell<'a> {
    pub bus: &'a Bus,
    pub log: &'a Log,
    pub guard: &'a LossGuard,
    pub keys: Arc<Keys>,
    pub meters: &'a Arc<Meters>,
    pub past: Arc<Past>,
    pub roster: &'a Roster,
    /// Becomes true when the service is asked to stop.
    pub stopping: watch::Receiver<bool>,
}

impl Shell<'_> {
    /// Leads for one term, starting from `state`, and returns when this service stops leading.
    ///
    /// `on_elected` is called when the term's first commit has been stored.
    pub async fn lead(
        mut self,
        state: State,
        term: Term<'_>,
        lease: Lease,
        on_elected: impl FnMut(),
    ) -> anyhow::Result<()> {
        let watch = SharedWatch::new(monotonic_ms());
        // The lease is renewed on the runtime's workers, and the leader runs on the main thread.
        // So no scheduling pass holds up a renewal. Losing the lease during a slow pass would not
        // help, since the next leader would have to run the same pass.
        let mut renewal = JoinSet::new();
        renewal.spawn(keep_lease(lease, watch.clone()));
        let leader = Leader::take_over(state, term, watch.clone(), now())?;
        tokio::select! {
            _ = renewal.join_next() => Ok(()),
            ended = self.run(leader, &watch, on_elected) => ended,
        }
    }

    async fn run(
        &mut self,
        mut leader: Leader<Recipient>,
        watch: &SharedWatch,
        mut on_elected: impl FnMut(),
    ) -> anyhow::Result<()> {
        let committed = watch::Sender::new(leader.committed().clone());
        let (queue, mut requests) = Queue::new();
        let mut tasks = JoinSet::new();
        let mut answer: BoxFuture<'static, StreamAnswer> = pending().boxed();
        let mut decided_at = None;
        loop {
            while let Ok(Waiting { request, recipient }) = requests.try_recv() {
                leader.submit(request, recipient);
            }
            if *self.stopping.borrow() {
                leader.stop();
            }
            if leader.is_idle() {
                leader.set_known_versions(KnownVersions::of(self.roster.log_versions()));
            }

            let polled_at = Instant::now();
            if let Some(output) = leader.poll(now()) {
                match output {
                    Output::Ask { request, delay } => {
                        answer = ask(self.log.clone(), request, delay).boxed();
                    }
                    Output::Reply(recipient, reply) => recipient.tell(reply).await,
                    Output::Decided => {
                        self.meters.passes.add(polled_at.elapsed());
                        decided_at = Some(Instant::now());
                    }
                    Output::Stored => {
                        self.guard.remember(leader.writer().head());
                        committed.send_replace(leader.committed().clone());
                        self.meters.waiting_commands.store(leader.waiting_requests(), Relaxed);
                        if let Some(decided_at) = decided_at.take() {
                            self.meters.commits.add(decided_at.elapsed());
                        }
                    }
                    Output::Listen => self.listen(&mut tasks, &committed, &queue, watch),
                    Output::Elected => on_elected(),
                    Output::BusFull(reason) => {
                        tracing::error!("commands are refused for now: {reason}");
                        self.meters.is_log_full.store(true, Relaxed);
                        decided_at = None;
                    }
                    Output::BusHasSpace => {
                        tracing::warn!("the bus stores commits again");
                        self.meters.is_log_full.store(false, Relaxed);
                    }
                    Output::End => return Ok(()),
                }
                continue;
            }

            let due_in_ms = leader.due_in_ms(now());
            if due_in_ms == Some(0) {
                continue;
            }
            tokio::select! {
                heard = &mut answer => {
                    answer = pending().boxed();
                    leader.handle_answer(heard, now())?;
                }
                waiting = requests.recv() => {
                    let waiting = waiting.context("the command queue was closed")?;
                    leader.submit(waiting.request, waiting.recipient);
                }
                () = sleep_for(due_in_ms) => {}
                Some(ended) = tasks.join_next() => return ended?,
                Ok(()) = self.stopping.changed() => {}
            }
        }
    }

    /// Starts the tasks that take requests off the bus, and those that follow the committed state.
    fn listen(
        &self,
        tasks: &mut JoinSet<anyhow::Result<()>>,
        committed: &watch::Sender<State>,
        queue: &Queue,
        watch: &SharedWatch,
    ) {
        let public = || self.bus.public.clone();
        let state = || committed.subscribe();
        tasks.spawn(subscriptions::take_commands(public(), queue.clone()));
        tasks.spawn(subscriptions::take_audit_reports(self.bus.internal.clone(), queue.clone()));
        tasks.spawn(subscriptions::autoscale(public(), state(), queue.clone()));
        tasks.spawn(subscriptions::answer_heartbeats(public(), state(), watch.clone()));
        tasks.spawn(Authenticator::new(self.keys.clone(), state(), queue.clone()).serve(public()));
        let notifier = Notifier {
            log: self.log.clone(),
            past: self.past.clone(),
            sealer: self.keys.sealing.clone(),
            meters: self.meters.clone(),
            state: state(),
        };
        tasks.spawn(notifier.run());
    }
}

fn now() -> Now {
    Now {
        monotonic_ms: monotonic_ms(),
        date: clock::wall_clock(),
        system_date: clock::system_time(),
    }
}

async fn ask(log: Log, request: StreamRequest, delay: Duration) -> StreamAnswer {
    // Even a sleep of no length waits for the timer's next tick, which would slow every commit.
    if !delay.is_zero() {
        sleep(delay).await;
    }
    log.ask(request, Provenance::Writer).await
}

/// Never returns if there is no duration.
async fn sleep_for(duration_ms: Option<u64>) {
    match duration_ms {
        Some(duration_ms) => sleep(Duration::from_millis(duration_ms)).await,
        None => pending().await,
    }
}

/// Renews the leader's lease, and returns when another service holds it. While the bus is down,
/// nobody else can write either, so the term goes on.
async fn keep_lease(mut lease: Lease, watch: SharedWatch) {
    loop {
        sleep(RENEW_EVERY).await;
        match lease.claim().await {
            LeaseStatus::Held => watch.lock().lease_renewed(monotonic_ms()),
            LeaseStatus::Unknown => {}
            LeaseStatus::HeldByAnother => return,
        }
    }
}
