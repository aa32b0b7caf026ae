//! The agent's main loop, as a state machine with no I/O, clock or randomness of its own.
//!
//! [`Agent`] decides every message that the loop sends, and when. Its driver passes it each event
//! with [`Agent::handle`], then calls [`Agent::poll`] and carries out the effects. If nothing
//! happens before [`Agent::wake_at_ms`], the driver polls again at that time. There are two
//! drivers: the async shell in `shell.rs`, and the fault simulator in `tests/faults/`.
//!
//! An agent goes through three stages:
//!
//! 1. It reports the node's inventory, and does nothing else until the cluster has accepted that.
//! 2. It fetches the whole set of pods that are assigned to the node.
//! 3. It sends heartbeats, follows the placement feed (the changes to that set), and reports what
//!    happens to its pods. It fetches the whole set again whenever the feed or a heartbeat shows
//!    that it missed a change.
//!
//! At most one fetch, one report and one heartbeat are in flight at a time, and the driver answers
//! each with exactly one [`Input`], even if that is a timeout. An outcome therefore always belongs
//! to the latest request of its kind. Any message may still be lost, repeated or late. That is safe
//! because placements carry a generation number that orders them, and because a report stays due
//! until it is acknowledged (see [`crate::reconcile`]).
//!
//! Times are milliseconds on a clock that never jumps, counted from any origin.

mod heartbeats;
mod hollow;
mod inbound;
mod reports;
mod retry;
mod runs;
mod shell;
#[cfg(test)]
mod tests;

use allot_bus_schemas::{
    Answer, HeartbeatReply, Inventory, Placements, PodEnd, PodStatus, Refusal, action,
};
use fastrand::Rng;
use heartbeats::Heartbeats;
pub use hollow::{HOLLOW_EXIT, HollowNode};
use reports::Reporter;
use retry::Pause;
pub(crate) use retry::persist;
pub use runs::Runtime;
pub use shell::run;

use crate::reconcile::{Reconciler, RunEffect, RunKey};

/// Something that happened on the node, or a message from the cluster.
#[derive(Debug)]
pub enum Input {
    /// The node's inventory has changed. The driver must pass this on before the end of any run
    /// (one attempt of a pod) that ended after the change, so that the cluster hears of a GPU's
    /// fault first.
    Inventory(Box<Inventory>),
    /// A run has started, or its status has changed.
    RunProgressed {
        key: RunKey,
        started: bool,
        status: PodStatus,
    },
    RunEnded {
        key: RunKey,
        end: PodEnd,
    },
    /// A message on the node's placement feed.
    Placements(Placements),
    /// The outcome of [`Effect::FetchAssignments`].
    FetchOutcome(Result<Box<Answer>, Refusal>),
    /// The outcome of [`Effect::Report`].
    ReportOutcome(Result<(), Refusal>),
    /// The outcome of [`Effect::Heartbeat`], which is `None` if no reply came in time.
    HeartbeatOutcome(Option<HeartbeatReply>),
}

/// Something that the driver must do.
#[derive(Debug, PartialEq)]
pub enum Effect {
    /// Start, stop or update a run on this node.
    Run(RunEffect),
    /// Ask for every pod that is assigned to this node.
    FetchAssignments,
    /// Send these actions as one command, with a new id.
    Report(Vec<action::Kind>),
    /// Send one heartbeat, and wait at most `timeout_ms` for its reply.
    Heartbeat { timeout_ms: u64 },
}

pub struct Agent {
    reconciler: Reconciler,
    reporter: Reporter,
    heartbeats: Heartbeats,
    is_fetching: bool,
    fetch_pause: Pause,
    jitter: Rng,
}

impl Agent {
    /// `adopted` are the runs that an earlier agent left on the node. `seed` decides the jitter of
    /// retries, and should differ between nodes.
    pub fn new(inventory: Inventory, adopted: impl IntoIterator<Item = RunKey>, seed: u64) -> Self {
        let mut reconciler = Reconciler::default();
        for key in adopted {
            reconciler.adopt(key);
        }
        Self {
            reconciler,
            reporter: Reporter::new(inventory),
            heartbeats: Heartbeats::default(),
            is_fetching: false,
            fetch_pause: Pause::default(),
            jitter: Rng::with_seed(seed),
        }
    }

    /// Takes note of one event. The driver may pass several before it polls.
    ///
    /// This fails only if the cluster refuses the first inventory for a reason that waiting cannot
    /// fix, such as a login (the node's public key) that it does not know. The agent must then
    /// exit.
    pub fn handle(&mut self, now_ms: u64, input: Input) -> Result<(), Refusal> {
        match input {
            Input::Inventory(inventory) => self.reporter.set_inventory(*inventory),
            Input::RunProgressed { key, started, status } => {
                self.reconciler.run_progressed(key, started, status);
            }
            Input::RunEnded { key, end } => self.reconciler.run_ended(key, end),
            Input::Placements(change) => self.reconciler.apply_change(change),
            Input::FetchOutcome(outcome) => self.finish_fetch(now_ms, outcome),
            Input::ReportOutcome(Ok(())) => self.reporter.accepted(&mut self.reconciler),
            Input::ReportOutcome(Err(refusal)) => {
                self.reporter.refused(now_ms, refusal, &mut self.jitter)?;
            }
            Input::HeartbeatOutcome(Some(reply)) => {
                self.reconciler.apply_heartbeat(&reply);
                self.heartbeats.answered(reply, &mut self.jitter);
            }
            Input::HeartbeatOutcome(None) => self.heartbeats.unanswered(),
        }
        Ok(())
    }

    /// Returns what must be done now. Each effect is returned once.
    pub fn poll(&mut self, now_ms: u64) -> Vec<Effect> {
        let mut effects = Vec::new();
        if self.reporter.is_registered() {
            effects.extend(self.reconciler.take_effects().into_iter().map(Effect::Run));
            if let Some(fetch) = self.poll_fetch(now_ms) {
                effects.push(fetch);
            }
        }
        if self.reconciler.has_assignments()
            && let Some(heartbeat) = self.heartbeats.poll(now_ms)
        {
            effects.push(heartbeat);
        }
        if let Some(actions) = self.reporter.poll(now_ms, &mut self.reconciler) {
            effects.push(Effect::Report(actions));
        }
        effects
    }

    /// When to poll next if no input comes first. This holds from one poll until the next input.
    pub fn wake_at_ms(&self) -> Option<u64> {
        let timers = [
            self.fetch_pause.ends_at_ms(),
            self.reporter.wake_at_ms(),
            self.heartbeats.wake_at_ms(),
        ];
        timers.into_iter().flatten().min()
    }

    /// Whether the last poll left nothing to fetch or to report. Heartbeats go on regardless.
    pub fn is_idle(&self) -> bool {
        !self.is_fetching && self.fetch_pause.ends_at_ms().is_none() && self.reporter.is_idle()
    }

    fn poll_fetch(&mut self, now_ms: u64) -> Option<Effect> {
        let is_paused = self.fetch_pause.poll(now_ms);
        if is_paused || self.is_fetching || !self.reconciler.needs_whole_set() {
            return None;
        }
        self.is_fetching = true;
        Some(Effect::FetchAssignments)
    }

    fn finish_fetch(&mut self, now_ms: u64, outcome: Result<Box<Answer>, Refusal>) {
        self.is_fetching = false;
        match outcome {
            Ok(answer) => {
                let generation = answer.generation.unwrap_or_default();
                self.reconciler.apply_whole_set(generation, answer.assignments);
            }
            Err(refusal) => {
                tracing::warn!("the agent cannot fetch its pods: {refusal}");
                self.fetch_pause.start(now_ms, &mut self.jitter);
            }
        }
    }
}
