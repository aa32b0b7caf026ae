//! One term as the writer: take commands, commit, reply, until another writer takes over.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use allot_bus::{
    clock::{self, wall_clock},
    presence::Roster,
    service::Bus,
};
use allot_bus_schemas::{Action, Command, Expire, Refusal, action};
use allot_domain::{KnownVersions, State};
use allot_event_log::{
    Log, LossGuard,
    append::{Append, Halt},
    lease::{Lease, RENEW_EVERY, Standing},
    past::Past,
};
use anyhow::Context;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    callers::{self, Queue, Recipient, SharedWatch, Waiting},
    credentials::Keys,
    door::Door,
    notify::Notifier,
    readings::Meters,
    writer::{Request, Step, Writer, refused},
};

/// How often silent nodes, and workloads and logins whose time is up, are looked for.
const HOUSEKEEPING_EVERY: Duration = Duration::from_secs(1);

/// A longer gap between two renewals of the lease means that the leader or the bus was out.
const OUTAGE: Duration = Duration::from_secs(3);

pub struct Leader<'a> {
    pub bus: &'a Bus,
    pub log: &'a Log,
    pub guard: &'a LossGuard,
    pub keys: Arc<Keys>,
    pub meters: &'a Arc<Meters>,
    pub past: Arc<Past>,
    pub roster: &'a Roster,
    pub writer: Writer,
    /// Becomes true when the service is asked to stop.
    pub stopping: watch::Receiver<bool>,
}

/// Renews the lease until it is dropped.
///
/// It runs on the runtime's workers, and the writer on the main thread. So no scheduling pass holds up a renewal, however
/// long it takes. A standby would only meet the same pass.
pub struct LeaseKeeper {
    agents: SharedWatch,
    last_renewed: watch::Receiver<Instant>,
    task: JoinSet<()>,
}

impl LeaseKeeper {
    pub fn start(lease: Lease) -> Self {
        let agents = SharedWatch::new();
        let (renewed, last_renewed) = watch::channel(Instant::now());
        let mut task = JoinSet::new();
        task.spawn(keep_lease(lease, renewed, agents.clone()));
        Self { agents, last_renewed, task }
    }
}

impl Leader<'_> {
    /// Returns when the term is over. The writer has taken over from `state`, and `on_elected` is called once its first commit is stored.
    pub async fn lead(
        mut self,
        state: State,
        keeper: LeaseKeeper,
        on_elected: impl FnOnce(),
    ) -> anyhow::Result<()> {
        let LeaseKeeper { agents, last_renewed, mut task } = keeper;
        tokio::select! {
            _ = task.join_next() => Ok(()),
            ended = self.serve(state, &agents, last_renewed, on_elected) => ended,
        }
    }

    async fn serve(
        &mut self,
        state: State,
        agents: &SharedWatch,
        last_renewed: watch::Receiver<Instant>,
        on_elected: impl FnOnce(),
    ) -> anyhow::Result<()> {
        let mut first = self.writer.step(wall_clock(), || None);
        let committed = watch::Sender::new(state);
        let full = match self.store(&mut first).await {
            Ok(()) => {
                committed.send_replace(
                    self.writer
                        .committed_state()
                        .cloned()
                        .context("the first commit is incomplete")?,
                );
                None
            }
            // Heartbeats and renewals need no commit, and callers must be told why their commands are not taken.
            Err(Halt::Full(full)) => Some(full),
            Err(Halt::Fenced) => return Ok(()),
        };
        let (enqueue, mut queue) = Queue::new();
        let public = &self.bus.public;
        let mut subscriptions = JoinSet::new();
        subscriptions.spawn(callers::take_commands(public.clone(), enqueue.clone()));
        subscriptions.spawn(callers::take_witnessed(self.bus.internal.clone(), enqueue.clone()));
        subscriptions.spawn(callers::autoscale(
            public.clone(),
            committed.subscribe(),
            enqueue.clone(),
        ));
        let bus_is_up = move || last_renewed.borrow().elapsed() < OUTAGE;
        // Taking over may have been slow, and nobody has listened to the agents so far.
        agents.with(|watch, now| watch.restart_clocks(now));
        subscriptions.spawn(callers::hear_heartbeats(
            public.clone(),
            committed.subscribe(),
            agents.clone(),
            bus_is_up.clone(),
        ));
        let (log, past, sealer, meters) =
            (self.log.clone(), self.past.clone(), self.keys.sealing.clone(), self.meters.clone());
        subscriptions
            .spawn(Notifier { log, past, sealer, meters, state: committed.subscribe() }.run());
        subscriptions.spawn(
            Door::new(self.keys.clone(), committed.subscribe(), enqueue).serve(public.clone()),
        );
        if let Some(full) = full
            && self
                .ride_out(full, (first, Vec::new()), &committed, (None, &mut queue))
                .await?
                .is_err()
        {
            return Ok(());
        }
        on_elected();

        let mut housekeeping_at = Instant::now();
        let mut own: VecDeque<Action> = VecDeque::new();
        let mut first_waiting: Option<Waiting> = None;
        loop {
            let due = self
                .writer
                .due_at()
                .map(|due| Duration::from_millis((due - wall_clock()).max(0).unsigned_abs()));
            if own.is_empty() && first_waiting.is_none() && due != Some(Duration::ZERO) {
                tokio::select! {
                    waiting = queue.recv() => first_waiting = Some(waiting.context("the bus closed the subscription")?),
                    () = sleep_until(housekeeping_at) => {}
                    () = sleep(due.unwrap_or(HOUSEKEEPING_EVERY)) => {}
                    Some(ended) = subscriptions.join_next() => return ended?,
                    _ = self.stopping.changed() => {}
                }
            }
            if *self.stopping.borrow() {
                self.writer.retire();
                let mut last = self.writer.step(wall_clock(), || None);
                self.store(&mut last).await.ok();
                return Ok(());
            }

            if own.is_empty() && Instant::now() >= housekeeping_at {
                housekeeping_at = Instant::now() + HOUSEKEEPING_EVERY;
                own = chores(&committed.borrow(), agents, bus_is_up());
            }

            self.writer.known_versions = KnownVersions::of(self.roster.log_versions());
            self.writer.system_time = clock::system_time();
            let (mut recipients, began) = (Vec::<Option<Recipient>>::new(), Instant::now());
            let mut step = self.writer.step(wall_clock(), || {
                if let Some(action) = own.pop_front() {
                    recipients.push(None);
                    return Some(Request::Own(Command {
                        actions: vec![action],
                        ..Command::default()
                    }));
                }
                let waiting = first_waiting.take().or_else(|| queue.try_recv().ok())?;
                recipients.push(Some(waiting.recipient));
                Some(waiting.request)
            });
            if step.commit.is_none() && recipients.iter().all(Option::is_none) {
                continue;
            }
            let decided = Instant::now();
            match self.store(&mut step).await {
                Ok(()) => {}
                Err(Halt::Fenced) => return Ok(()),
                Err(Halt::Full(full)) => {
                    let waiting = (first_waiting.take(), &mut queue);
                    if self.ride_out(full, (step, recipients), &committed, waiting).await?.is_err()
                    {
                        return Ok(());
                    }
                    // An agent that started meanwhile could not report its node, and so has sent no heartbeat.
                    agents.with(|watch, now| watch.restart_clocks(now));
                    own.clear();
                    continue;
                }
            }
            drop(step.placements);
            self.meters.waiting_commands.store(queue.len(), Relaxed);
            if step.commit.is_some() {
                self.meters.passes.add(decided - began);
                self.meters.commits.add(decided.elapsed());
            }
            if let Some(state) = self.writer.committed_state() {
                committed.send_replace(state.clone());
                if step.commit.is_some() && allot_domain::workloads::is_behind_in_retiring(state) {
                    housekeeping_at = Instant::now();
                }
            }
            for (recipient, reply) in recipients.into_iter().zip(step.replies) {
                match (recipient, &reply.refusal) {
                    (Some(recipient), _) => recipient.tell(reply).await,
                    (None, Some(refusal)) => {
                        tracing::error!("the leader's own command was refused: {refusal}")
                    }
                    (None, None) => {}
                }
            }
        }
    }

    /// Without a commit, the replies rest on a state that a newer writer may have overtaken, so that is ruled out.
    async fn store(&self, step: &mut Step) -> Result<(), Halt> {
        let position = self.writer.position();
        match &step.commit {
            Some(commit) => {
                Append { log: self.log, position, commit, is_copy: false }.run(true).await?;
                self.guard.remember(self.writer.head());
                Ok(())
            }
            None => match self.log.head().await {
                Ok(head) if head == position => Ok(()),
                Ok(_) => Err(Halt::Fenced),
                Err(refusal) => {
                    step.replies.fill(refused(Refusal::unavailable(refusal.message)));
                    Ok(())
                }
            },
        }
    }
}

fn chores(state: &State, agents: &SharedWatch, bus_is_up: bool) -> VecDeque<Action> {
    let marks = if bus_is_up {
        agents.with(|watch, now| watch.transitions(state, now))
    } else {
        Vec::new()
    };
    marks.into_iter().chain([action::Kind::Expire(Expire {}).into()]).collect()
}

/// Returns when another holds the lease. While the bus is out, nobody else can write either, so the term goes on.
async fn keep_lease(mut lease: Lease, last_renewed: watch::Sender<Instant>, agents: SharedWatch) {
    loop {
        sleep(RENEW_EVERY).await;
        match lease.claim().await {
            Standing::Held if last_renewed.send_replace(Instant::now()).elapsed() >= OUTAGE => {
                agents.with(|watch, now| watch.restart_clocks(now));
            }
            Standing::Held | Standing::Unknown => {}
            Standing::HeldByAnother => return,
        }
    }
}
