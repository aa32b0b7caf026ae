//! Carries out the reconciler's effects. Each run (one attempt of a pod) gets a task, which reports
//! the run's progress to the agent's main loop.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use allot_bus_schemas::{Assignment, EndCause, Gang, Inventory, PodEnd, PodStatus};
use allot_client::{Client, trace};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};
use tracing::Span;

use super::{
    Input,
    hollow::{HOLLOW_EXIT, HollowNode},
};
use crate::{
    Node, lock,
    node::Supplies,
    pods::watch::Progress,
    reconcile::{RunEffect, RunKey},
};

/// What becomes of the pods that are placed on the node.
#[derive(Clone)]
pub enum Runtime {
    /// Pods run on this machine.
    Host(Arc<Node>),
    /// Every pod is reported as running, and nothing is started. This is for load tests.
    Hollow(Arc<HollowNode>),
}

impl Runtime {
    pub(super) fn inventory(&self) -> watch::Receiver<Inventory> {
        match self {
            Self::Host(node) => node.inventory(),
            Self::Hollow(node) => watch::channel(node.inventory.clone()).1,
        }
    }
}

/// The loop's handle on a run that has neither ended nor been told to stop.
struct ActiveRun {
    stop: oneshot::Sender<()>,
    /// Each of the gateway's tunnels to the run holds a receiver of this. A run that is draining
    /// is stopped as soon as the last receiver is gone.
    in_use: watch::Sender<()>,
}

pub(super) struct Runs {
    client: Client,
    runtime: Runtime,
    inputs: mpsc::UnboundedSender<Input>,
    active: BTreeMap<RunKey, ActiveRun>,
}

impl Runs {
    pub fn new(client: Client, runtime: Runtime, inputs: mpsc::UnboundedSender<Input>) -> Self {
        Self { client, runtime, inputs, active: BTreeMap::new() }
    }

    /// Follows the runs that an earlier agent left on the node, and returns their keys.
    pub fn adopt_existing(&mut self) -> Vec<RunKey> {
        let Runtime::Host(node) = &self.runtime else { return Vec::new() };
        let keys = node.adopted();
        for key in &keys {
            self.follow(*key, None);
        }
        keys
    }

    pub fn carry_out(&mut self, effect: RunEffect) {
        match effect {
            RunEffect::Start(key, assignment) => self.follow(key, Some(*assignment)),
            RunEffect::Stop { key, drain_seconds } => self.stop(key, drain_seconds),
            RunEffect::UpdatePeers(key, gang) => self.update_peers(key, *gang),
        }
    }

    /// Drops the handle on a run that has ended.
    pub fn forget(&mut self, key: RunKey) {
        self.active.remove(&key);
    }

    /// Returns a guard that delays the stop of a draining run while it is held, or `None` if the
    /// run is already stopping.
    pub fn mark_in_use(&self, key: RunKey) -> Option<watch::Receiver<()>> {
        self.active.get(&key).map(|run| run.in_use.subscribe())
    }

    /// Starts the task that follows a run to its end. An adopted run has no assignment.
    fn follow(&mut self, key: RunKey, assignment: Option<Assignment>) {
        let (stop, stop_requested) = oneshot::channel();
        self.active.insert(key, ActiveRun { stop, in_use: watch::Sender::default() });
        let progress = ProgressSender {
            key,
            inputs: self.inputs.clone(),
            start_span: Mutex::new(assignment.as_ref().and_then(start_span)),
        };
        match &self.runtime {
            Runtime::Host(node) => {
                let client = self.client.clone();
                tokio::spawn(run_on_host(
                    node.clone(),
                    client,
                    assignment,
                    stop_requested,
                    progress,
                ));
            }
            Runtime::Hollow(node) => run_hollow(node.clone(), assignment, stop_requested, progress),
        }
    }

    /// Stops a run once the gateway's tunnels to it have closed, or after `drain_seconds`. The
    /// gateway learns of the stop from the log. It then sends no more requests, and closes its
    /// tunnel after the last response.
    fn stop(&mut self, key: RunKey, drain_seconds: u32) {
        let Some(ActiveRun { stop, in_use }) = self.active.remove(&key) else { return };
        if drain_seconds == 0 {
            stop.send(()).ok();
            return;
        }
        tokio::spawn(async move {
            timeout(Duration::from_secs(drain_seconds.into()), in_use.closed()).await.ok();
            stop.send(()).ok();
        });
    }

    fn update_peers(&self, key: RunKey, gang: Gang) {
        let Runtime::Host(node) = self.runtime.clone() else { return };
        let Some(guard) = self.mark_in_use(key) else { return };
        tokio::spawn(async move {
            let is_over = || guard.has_changed().is_err();
            node.update_peers(key, gang, is_over).await;
        });
    }
}

/// Tells the loop what happens to one run.
struct ProgressSender {
    key: RunKey,
    inputs: mpsc::UnboundedSender<Input>,
    /// This span lasts until the pod's program has started, or the pod has ended.
    start_span: Mutex<Option<Span>>,
}

impl ProgressSender {
    fn send(&self, progress: Progress) {
        let key = self.key;
        let input = match progress {
            Progress::Status { started, status } => Input::RunProgressed { key, started, status },
            Progress::Ended(end) => Input::RunEnded { key, end },
        };
        let is_still_starting = matches!(input, Input::RunProgressed { started: false, .. });
        if !is_still_starting {
            *lock(&self.start_span) = None;
        }
        self.inputs.send(input).ok();
    }

    fn send_end(&self, cause: EndCause, exit_code: Option<i32>) {
        self.send(Progress::Ended(PodEnd { cause: cause.into(), exit_code, ..PodEnd::default() }));
    }
}

async fn run_on_host(
    node: Arc<Node>,
    client: Client,
    assignment: Option<Assignment>,
    mut stop_requested: oneshot::Receiver<()>,
    progress: ProgressSender,
) {
    let key = progress.key;
    let show_notice = |notice| {
        let status = PodStatus { notice: Some(notice), ..PodStatus::default() };
        progress.send(Progress::Status { started: false, status });
    };
    let gather_supplies = async {
        match &assignment {
            Some(assignment) => node.gather_supplies(&client, key, assignment, &show_notice).await,
            None => Ok(Supplies::default()),
        }
    };
    // The order matters. A run that already has processes needs no supplies (such as its files and
    // secrets), so it always takes the first branch, where a stop reaches those processes.
    tokio::select! {
        biased;
        supplies = gather_supplies => {
            let on_progress = |update| progress.send(update);
            node.run(key, assignment, supplies, stop_requested, on_progress).await;
        }
        _ = &mut stop_requested => progress.send_end(EndCause::Interrupted, None),
    }
}

fn run_hollow(
    node: Arc<HollowNode>,
    assignment: Option<Assignment>,
    stop_requested: oneshot::Receiver<()>,
    progress: ProgressSender,
) {
    progress.send(Progress::Status { started: true, status: PodStatus::default() });
    let Assignment { spec, gpus, .. } = assignment.unwrap_or_default();
    if spec.is_some_and(|spec| spec.command == [HOLLOW_EXIT]) {
        progress.send_end(EndCause::Exited, Some(0));
        return;
    }
    node.add_run(progress.key, gpus.into_iter().map(|gpu| gpu.uuid).collect());
    tokio::spawn(async move {
        stop_requested.await.ok();
        node.remove_run(progress.key);
        progress.send_end(EndCause::Interrupted, None);
    });
}

/// Opens a span for the start of a pod whose submission was traced.
fn start_span(pod: &Assignment) -> Option<Span> {
    if pod.trace_parent.is_empty() || pod.started || pod.stop {
        return None;
    }
    let span = tracing::info_span!(
        "start pod",
        workload = pod.workload,
        pod = pod.pod_number,
        node = pod.node
    );
    trace::adopt(&span, Some(&pod.trace_parent))?;
    Some(span)
}
