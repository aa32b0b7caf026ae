//! Stands in for the agents: pods start and stop at once, and end when their run time is used up.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{EndCause, Event, PodEnd, PodReport, PodRun, RestartPolicy, change::Kind};
use allot_domain::{
    NodeId, State, Time, WorkloadId, entity_of,
    workloads::{Stage, Workload},
};

const RESTARTS_WITHOUT_PROGRESS: u32 = 200;

pub type Reports = BTreeMap<NodeId, Vec<PodReport>>;

/// A workload whose run is finite.
struct Progress {
    /// For each pod.
    needed: Vec<Time>,
    /// In its earlier attempts, less what restarts have cost.
    done: Time,
    restarts: u32,
    /// When its running attempt began.
    since: Option<Time>,
    /// Of its running pods, by index.
    ends: BTreeMap<u32, Ending>,
}

type Ending = (Time, PodRun, NodeId);

#[derive(Default)]
pub struct Runs {
    pub restart_cost: Time,
    /// One whose restarts cost as much as it gets done between them.
    pub never_ends: Option<WorkloadId>,
    progress: BTreeMap<WorkloadId, Progress>,
    ends: BTreeSet<Ending>,
}

impl Runs {
    pub fn expect(&mut self, workload: WorkloadId, needed: Vec<Time>) {
        self.progress.entry(workload).or_insert(Progress {
            needed,
            done: 0,
            restarts: 0,
            since: None,
            ends: BTreeMap::new(),
        });
    }

    pub fn next_end(&self) -> Option<Time> {
        self.ends.first().map(|(time, ..)| *time)
    }

    pub fn end_due(&mut self, now: Time) -> Reports {
        let mut reports = Reports::new();
        for (_, run, node) in
            self.ends.extract_if(..(now + 1, PodRun::default(), NodeId(0)), |_| true)
        {
            let end =
                PodEnd { cause: EndCause::Exited.into(), exit_code: Some(0), ..PodEnd::default() };
            reports.entry(node).or_default().push(PodReport {
                run: Some(run),
                started: true,
                end: Some(end),
                ..PodReport::default()
            });
        }
        reports
    }

    /// What the agents would report after these events.
    pub fn react(&mut self, state: &State, events: &[Event], now: Time) -> Reports {
        let kinds = events.iter().filter_map(|event| event.change.as_ref()?.kind.as_ref());
        let telling = kinds.filter(|kind| !matches!(kind, Kind::PodStarted(_) | Kind::PodEnded(_)));
        let ids: BTreeSet<_> = telling.map(|kind| WorkloadId(entity_of(kind).1)).collect();
        let mut reports = Reports::new();
        for id in ids {
            let workload = state.workloads.get(&id);
            self.keep_time(id, workload.map(|workload| &**workload), now);
            for (workload, pod) in workload
                .into_iter()
                .flat_map(|workload| workload.pods.iter().map(move |pod| (workload, pod)))
            {
                if pod.is_live() && (pod.stopping || !pod.started) {
                    let end = pod.stopping.then(|| PodEnd {
                        cause: EndCause::Interrupted.into(),
                        ..PodEnd::default()
                    });
                    reports.entry(pod.node).or_default().push(PodReport {
                        run: Some(workload.run_of(pod)),
                        started: !pod.stopping,
                        end,
                        ..PodReport::default()
                    });
                }
            }
        }
        reports
    }

    fn keep_time(&mut self, id: WorkloadId, workload: Option<&Workload>, now: Time) {
        // It would end and start again for ever, so it simply runs.
        if workload.is_some_and(|own| own.spec().restart_policy() == RestartPolicy::Always) {
            return;
        }
        if let Some(needed) = workload
            .and_then(|own| self.progress.get(&own.member_of?.set))
            .map(|set| set.needed.clone())
        {
            self.expect(id, needed);
        }
        let Some(progress) = self.progress.get_mut(&id) else { return };
        for ending in std::mem::take(&mut progress.ends).into_values() {
            self.ends.remove(&ending);
        }
        let Some(workload) = workload.filter(|workload| workload.stage == Stage::Placed) else {
            if let Some(since) = progress.since.take() {
                progress.done += now - since - self.restart_cost;
                progress.restarts += 1;
                if progress.restarts > RESTARTS_WITHOUT_PROGRESS && progress.done <= 0 {
                    self.never_ends = Some(id);
                }
            }
            return;
        };
        let since = *progress.since.get_or_insert(now);
        for pod in workload.pods.iter().filter(|pod| pod.is_held()) {
            let needed = progress
                .needed
                .get(pod.index as usize)
                .or(progress.needed.last())
                .copied()
                .unwrap_or(0);
            let ending =
                ((since + needed - progress.done).max(now), workload.run_of(pod), pod.node);
            progress.ends.insert(pod.index, ending);
            self.ends.insert(ending);
        }
    }
}
