//! The current state of the cluster.
//!
//! One task, [`Live::follow`], applies each commit, publishes the new state, sends agents their
//! placement changes, and now and then saves a snapshot. A query takes a cheap clone of the state,
//! so it sees whole commits only and never holds up that task. A state is published before its
//! position (the number of its last commit) is, so a query that has waited for a position finds a
//! state at least that new.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use allot_bus_schemas::{Refusal, subjects};
use allot_domain::{State, Touched};
use allot_event_log::{Damage, Log, LossGuard, SeenHead, advance, snapshots::Snapshots};
use allot_scheduler::Engine;
use async_nats::Client;
use prost::Message;
use tokio::{
    sync::watch,
    task::{JoinHandle, spawn_blocking},
};

use crate::{feed, lock};

/// A snapshot is taken after this many events, or, if that is more, after `EVENTS_PER_WORKLOAD` for
/// each workload plus `EVENTS_PER_NODE` for each node. Snapshots then cost less than half as much
/// as the events between them.
const MIN_EVENTS_PER_SNAPSHOT: usize = 20_000;
const EVENTS_PER_WORKLOAD: usize = 2;
const EVENTS_PER_NODE: usize = 8;

/// If more workloads than this have changed since the last query, building a new scheduler engine
/// is no slower than updating the old one.
const MAX_TOUCHED_WORKLOADS: usize = 200_000;

/// How long a query waits for a projection to catch up before it says how far behind it is.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(3);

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

    /// Whether a query is waiting for the projection to advance.
    pub fn is_awaited(&self) -> bool {
        self.reached.receiver_count() > 0
    }

    /// Waits until the projection has reached the position, or refuses if that takes too long.
    pub async fn reach(&self, position: u64) -> Result<(), Refusal> {
        let reached = self.wait(position, CATCH_UP_TIMEOUT).await?;
        if reached >= position {
            return Ok(());
        }
        Err(Refusal::unavailable(format!(
            "the {} is at position {reached}, {} behind the log; try again when it has caught up",
            self.name,
            position - reached
        )))
    }

    /// Returns the position reached, which is short of the one wanted if the time ran out.
    pub async fn wait(&self, position: u64, timeout: Duration) -> Result<u64, Damage> {
        let mut receiver = self.reached.subscribe();
        let reached_or_stopped = receiver.wait_for(|reached| match reached {
            Ok(reached) => *reached >= position,
            Err(_) => true,
        });
        tokio::time::timeout(timeout, reached_or_stopped).await.ok();
        self.reached.borrow().clone()
    }
}

pub struct Live {
    pub progress: Progress,
    current: Mutex<Current>,
    engine: Mutex<Option<Engine>>,
}

struct Current {
    state: State,
    /// What has changed since the engine was last updated. `None` means that it must be rebuilt.
    touched: Option<Touched>,
}

impl Live {
    pub fn new(state: State) -> Self {
        Self {
            progress: Progress::new("cluster state", state.head.position),
            current: Mutex::new(Current { state, touched: None }),
            engine: Mutex::new(None),
        }
    }

    pub fn state(&self) -> State {
        lock(&self.current).state.clone()
    }

    /// Calls `read` with a scheduler engine for the current state.
    ///
    /// The engine is updated only here, so that following the log never waits for it.
    pub fn with_engine<T>(&self, read: impl FnOnce(&mut Engine) -> T) -> T {
        let mut slot = lock(&self.engine);
        let Current { state, touched } = self.take_changes();
        // The engine is out of its slot while in use, so a panic cannot leave a broken one there.
        let mut engine = match (slot.take(), touched) {
            (Some(mut engine), Some(touched)) => {
                engine.observe(state, touched);
                engine
            }
            _ => Engine::new(state),
        };
        let answer = read(&mut engine);
        *slot = Some(engine);
        answer
    }

    fn take_changes(&self) -> Current {
        let mut current = lock(&self.current);
        let touched = current.touched.replace(Touched::default());
        Current { state: current.state.clone(), touched }
    }

    /// Follows the log until it turns out to be damaged.
    ///
    /// Agents are told only of the commits after `head_at_start`, the log's newest position when
    /// the service started.
    pub async fn follow(
        self: Arc<Self>,
        log: Log,
        public: Client,
        snapshots: Snapshots,
        guard: Arc<LossGuard>,
        head_at_start: u64,
    ) {
        let mut state = self.state();
        let mut reader = log.read_after(state.head.position);
        let mut unsaved_events = 0;
        let mut saving: Option<JoinHandle<()>> = None;
        loop {
            let before = state.clone();
            let mut touched = Touched::default();
            let stored = reader.next().await;
            match stored.and_then(|stored| advance(&mut state, &stored, &mut touched)) {
                Ok(events) => unsaved_events += events,
                Err(damage) => return self.progress.set(Err(damage)),
            }
            guard.remember(SeenHead::of(&state));

            let is_new = state.head.position > head_at_start;
            let nodes_to_tell = if is_new { touched.occupied.clone() } else { BTreeSet::new() };
            self.set_current(&state, touched);
            self.progress.set(Ok(state.head.position));
            for node in nodes_to_tell {
                if let Some((login, placements)) = feed::change(&before, &state, node) {
                    let payload = placements.encode_to_vec().into();
                    // An agent that misses a message finds out from the next, or from its
                    // heartbeat.
                    public.publish(subjects::placements(login), payload).await.ok();
                }
            }

            let is_saving = saving.as_ref().is_some_and(|task| !task.is_finished());
            if unsaved_events >= events_per_snapshot(&state) && !is_saving {
                unsaved_events = 0;
                let snapshots = snapshots.clone();
                let state = state.clone();
                saving = Some(spawn_blocking(move || save_snapshot(&snapshots, &state)));
            }
        }
    }

    fn set_current(&self, state: &State, touched: Touched) {
        let mut current = lock(&self.current);
        current.state = state.clone();
        if let Some(all_touched) = &mut current.touched {
            all_touched.absorb(touched);
            if all_touched.workloads.len() > MAX_TOUCHED_WORKLOADS {
                current.touched = None;
            }
        }
    }
}

fn events_per_snapshot(state: &State) -> usize {
    let for_size =
        EVENTS_PER_WORKLOAD * state.workloads.len() + EVENTS_PER_NODE * state.nodes.len();
    for_size.max(MIN_EVENTS_PER_SNAPSHOT)
}

pub fn save_snapshot(snapshots: &Snapshots, state: &State) {
    if let Err(error) = snapshots.save(state) {
        tracing::warn!("cannot save a snapshot, so starting and `--at` will take longer: {error}");
    }
}
