//! Stands in for the nodes' agents. Pods start and stop instantly, and exit successfully once they
//! have run for as long as the scenario says.
//!
//! A workload keeps its progress when it is interrupted, as if it had saved a checkpoint, minus the
//! scenario's restart cost.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{EndCause, Event, PodEnd, PodReport, PodRun, RestartPolicy, change::Kind};
use allot_domain::{
    NodeId, State, Time, WorkloadId, entity_of,
    workloads::{Stage, Workload},
};

/// A workload that has made no net progress after this many restarts is assumed never to finish.
const MAX_RESTARTS_WITHOUT_PROGRESS: u32 = 200;

pub type Reports = BTreeMap<NodeId, Vec<PodReport>>;

/// The progress of a workload that has a finite run time.
#[derive(Default)]
struct Progress {
    /// How long each pod needs to run. The last value also applies to any further pods.
    run_times: Vec<Time>,
    /// How long the workload ran in earlier attempts, minus what its restarts have cost.
    done: Time,
    restarts: u32,
    /// When the current attempt began, if the workload is running.
    running_since: Option<Time>,
    /// When each running pod will exit, by the pod's index.
    exits: BTreeMap<u32, Exit>,
}

/// A pod's future exit. Exits are ordered by time first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Exit {
    time: Time,
    run: PodRun,
    node: NodeId,
}

#[derive(Default)]
pub struct Agents {
    restart_cost: Time,
    /// A workload whose restarts cost as much as it achieves between them.
    pub never_finishes: Option<WorkloadId>,
    progress: BTreeMap<WorkloadId, Progress>,
    /// The exits of all workloads.
    exits: BTreeSet<Exit>,
}

impl Agents {
    pub fn new(restart_cost: Time) -> Self {
        Self { restart_cost, ..Self::default() }
    }

    /// Sets how long a workload's pods need to run, unless that is already known.
    pub fn set_run_times(&mut self, workload: WorkloadId, run_times: Vec<Time>) {
        self.progress.entry(workload).or_insert(Progress { run_times, ..Progress::default() });
    }

    pub fn next_exit(&self) -> Option<Time> {
        self.exits.first().map(|exit| exit.time)
    }

    /// Returns the reports of the pods that have exited by `now`.
    pub fn take_exits(&mut self, now: Time) -> Reports {
        let mut reports = Reports::new();
        while let Some(&exit) = self.exits.first()
            && exit.time <= now
        {
            self.exits.pop_first();
            let end =
                PodEnd { cause: EndCause::Exited.into(), exit_code: Some(0), ..PodEnd::default() };
            reports.entry(exit.node).or_default().push(PodReport {
                run: Some(exit.run),
                started: true,
                end: Some(end),
                ..PodReport::default()
            });
        }
        reports
    }

    /// Starts and stops the pods that `events` ask for, and returns what the agents would report.
    pub fn react(&mut self, state: &State, events: &[Event], now: Time) -> Reports {
        // `PodStarted` and `PodEnded` only record the agents' own reports. Ids are unique across
        // all entities, so the id of anything else simply matches no workload.
        let changed: BTreeSet<_> = events
            .iter()
            .filter_map(|event| event.change.as_ref()?.kind.as_ref())
            .filter(|kind| !matches!(kind, Kind::PodStarted(_) | Kind::PodEnded(_)))
            .map(|kind| WorkloadId(entity_of(kind).1))
            .collect();
        let mut reports = Reports::new();
        for id in changed {
            let workload = state.workloads.get(&id).map(|workload| &**workload);
            self.update_progress(id, workload, now);
            let Some(workload) = workload else { continue };
            for pod in workload.pods.iter().filter(|pod| pod.is_live()) {
                let mut report =
                    PodReport { run: Some(workload.run_of(pod)), ..PodReport::default() };
                if pod.stopping {
                    report.end =
                        Some(PodEnd { cause: EndCause::Interrupted.into(), ..PodEnd::default() });
                } else if !pod.started {
                    report.started = true;
                } else {
                    continue;
                }
                reports.entry(pod.node).or_default().push(report);
            }
        }
        reports
    }

    /// Recomputes when a workload's pods will exit. `workload` is `None` if it has been deleted.
    fn update_progress(&mut self, id: WorkloadId, workload: Option<&Workload>, now: Time) {
        if let Some(workload) = workload {
            // Its pods would exit and restart forever, which is the same as never exiting.
            if workload.spec().restart_policy() == RestartPolicy::Always {
                return;
            }
            // A job of a sweep, or a replica of a served model, has the run times of the workload
            // that it belongs to.
            if let Some(membership) = workload.member_of
                && let Some(set) = self.progress.get(&membership.set)
            {
                self.set_run_times(id, set.run_times.clone());
            }
        }
        let Some(progress) = self.progress.get_mut(&id) else { return };
        for exit in std::mem::take(&mut progress.exits).into_values() {
            self.exits.remove(&exit);
        }
        let Some(workload) = workload.filter(|workload| workload.stage == Stage::Placed) else {
            if let Some(since) = progress.running_since.take() {
                progress.done += now - since - self.restart_cost;
                progress.restarts += 1;
                if progress.restarts > MAX_RESTARTS_WITHOUT_PROGRESS && progress.done <= 0 {
                    self.never_finishes = Some(id);
                }
            }
            return;
        };
        let since = *progress.running_since.get_or_insert(now);
        for pod in workload.pods.iter().filter(|pod| pod.is_charged()) {
            let run_times = &progress.run_times;
            let run_time = run_times.get(pod.index as usize).or(run_times.last()).unwrap_or(&0);
            let time = (since + run_time - progress.done).max(now);
            let exit = Exit { time, run: workload.run_of(pod), node: pod.node };
            progress.exits.insert(pod.index, exit);
            self.exits.insert(exit);
        }
    }
}
