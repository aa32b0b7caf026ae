//! The current state: following the log, sending placement events, and taking snapshots on the way.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use allot_bus_schemas::{Refusal, subjects};
use allot_domain::{State, Touched};
use allot_event_log::{Damage, Log, LossGuard, SeenHead, advance, snapshots::Snapshots};
use allot_scheduler::Engine;
use async_nats::Client;
use prost::Message;
use tokio::{sync::watch, task::JoinHandle};

use crate::feed;

/// A snapshot is taken after this many events, or after so many for each workload and node if that is more. Then
/// snapshots cost less than half as much as the events between them.
const EVENTS_PER_SNAPSHOT: usize = 20_000;
const EVENTS_PER_WORKLOAD: usize = 2;
const EVENTS_PER_NODE: usize = 8;

/// With more changes than this since the last query, building the index afresh is no slower than catching it up.
const MAX_TOUCHED: usize = 200_000;

/// How long a query waits for a projection to catch up before it says how far behind it is.
const CATCH_UP: Duration = Duration::from_secs(3);

/// How far a projection has read, or why it stopped.
pub struct Progress {
    name: &'static str,
    reached: watch::Sender<Result<u64, Damage>>,
}

impl Progress {
    pub fn new(name: &'static str, position: u64) -> Self {
        Self { name, reached: watch::Sender::new(Ok(position)) }
    }

    pub fn set(&self, reached: Result<u64, Damage>) {
        if let Err(damage) = &reached {
            tracing::error!("the {} has stopped: {damage}", self.name);
        }
        self.reached.send_modify(|old| *old = reached);
    }

    pub fn is_awaited(&self) -> bool {
        self.reached.receiver_count() > 0
    }

    pub async fn reach(&self, position: u64) -> Result<(), Refusal> {
        match self.wait(position, CATCH_UP).await? {
            reached if reached >= position => Ok(()),
            reached => Err(Refusal::unavailable(format!(
                "the {} is at position {reached}, {} behind the log; try again when it has caught up",
                self.name,
                position - reached
            ))),
        }
    }

    /// Returns the position reached, which is short of the one wanted if the time ran out.
    pub async fn wait(&self, position: u64, patience: Duration) -> Result<u64, Damage> {
        let mut receiver = self.reached.subscribe();
        let there =
            receiver.wait_for(|reached| !matches!(reached, Ok(reached) if *reached < position));
        tokio::time::timeout(patience, there).await.ok();
        self.reached.borrow().clone()
    }
}

pub struct Live {
    pub progress: Progress,
    /// With what has changed since `engine` last looked, unless that is too much to be worth keeping.
    current: Mutex<(State, Option<Touched>)>,
    engine: Mutex<Option<Engine>>,
}

impl Live {
    pub fn new(state: State) -> Self {
        let progress = Progress::new("cluster state", state.head.position);
        Self { progress, current: Mutex::new((state, None)), engine: Mutex::new(None) }
    }

    pub fn state(&self) -> State {
        self.current.lock().unwrap_or_else(PoisonError::into_inner).0.clone()
    }

    /// The scheduler's index is brought up to date only here, so following the log never waits for it.
    pub fn with_engine<T>(&self, read: impl FnOnce(&mut Engine) -> T) -> T {
        let mut slot = self.engine.lock().unwrap_or_else(PoisonError::into_inner);
        let (state, touched) = {
            let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
            (current.0.clone(), current.1.replace(Touched::default()))
        };
        let mut engine = match slot.take().zip(touched) {
            Some((mut engine, touched)) => {
                engine.observe(state, touched);
                engine
            }
            None => Engine::new(state),
        };
        let answer = read(&mut engine);
        *slot = Some(engine);
        answer
    }

    /// Runs until the log turns out to be damaged. Agents are told only of the commits after `quiet_until`.
    pub async fn follow(
        self: Arc<Self>,
        log: Log,
        public: Client,
        snapshots: Snapshots,
        guard: Arc<LossGuard>,
        quiet_until: u64,
    ) {
        let mut state = self.state();
        let mut reader = log.read_after(state.head.position);
        let mut unsaved_events = 0;
        let mut saving: Option<JoinHandle<()>> = None;
        loop {
            let (before, mut touched) = (state.clone(), Touched::default());
            match reader.next().await.and_then(|stored| advance(&mut state, &stored, &mut touched))
            {
                Ok(events) => unsaved_events += events,
                Err(damage) => return self.progress.set(Err(damage)),
            }
            guard.remember(SeenHead::of(&state));
            let nodes = if state.head.position > quiet_until {
                touched.occupied.clone()
            } else {
                Default::default()
            };
            self.publish(&state, touched);
            for (login, placements) in
                nodes.into_iter().filter_map(|node| feed::change(&before, &state, node))
            {
                // An agent that misses one finds out from the next, or from its heartbeat.
                public
                    .publish(subjects::placements(login), placements.encode_to_vec().into())
                    .await
                    .ok();
            }

            let size =
                EVENTS_PER_WORKLOAD * state.workloads.len() + EVENTS_PER_NODE * state.nodes.len();
            let due = unsaved_events >= EVENTS_PER_SNAPSHOT.max(size);
            if due && saving.as_ref().is_none_or(JoinHandle::is_finished) {
                unsaved_events = 0;
                let (snapshots, state) = (snapshots.clone(), state.clone());
                saving = Some(tokio::task::spawn_blocking(move || save(&snapshots, &state)));
            }
        }
    }

    fn publish(&self, state: &State, touched: Touched) {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        current.0 = state.clone();
        if let Some(so_far) = &mut current.1 {
            so_far.absorb(touched);
        }
        current.1.take_if(|so_far| so_far.workloads.len() > MAX_TOUCHED);
        drop(current);
        self.progress.set(Ok(state.head.position));
    }
}

pub fn save(snapshots: &Snapshots, state: &State) {
    if let Err(error) = snapshots.save(state) {
        tracing::warn!("cannot save a snapshot, so starting and `--at` will take longer: {error}");
    }
}
