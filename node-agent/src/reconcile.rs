//! Makes what runs on the node match what the cluster's log says should run, and tracks which
//! changes have yet to be reported. A run is one attempt of a pod. The reconciler does no I/O and
//! keeps no time; [`crate::agent`] drives it.
//!
//! It compares two sets. The *desired* set holds the node's assignments as of one generation (a
//! version number). It is replaced by a newer whole set, or advanced by a change that follows
//! directly on that generation. A change that is repeated or late is ignored, and one that comes
//! after a gap only shows that the whole set must be fetched. The *local* set holds the runs that
//! the agent has started or adopted. A run stays in it until it has ended and is no longer desired,
//! so no run is started twice.
//!
//! Reports are computed from the difference between a run's state and what the control service has
//! acknowledged. A report that is lost therefore stays due.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Assignment, Gang, GangNetwork, Generation, HeartbeatReply, Placements, PodEnd, PodReport,
    PodRun, PodStatus,
};

/// The time at which a run was placed, and the run. The time is part of the key because a log that
/// is restored from a backup gives the same ids to other work.
pub type RunKey = (i64, PodRun);

#[derive(Debug, PartialEq)]
pub enum RunEffect {
    /// Start this run. If the node has a record of it, follow that record instead. If there is no
    /// record, and the assignment says that it has started or must stop, report it as interrupted.
    Start(RunKey, Box<Assignment>),
    /// Stop this run, after at most `drain_seconds` for the requests that it is serving.
    Stop { key: RunKey, drain_seconds: u32 },
    /// Tell this run which nodes its gang is on, because they may have changed.
    UpdatePeers(RunKey, Box<Gang>),
}

#[derive(Default)]
struct LocalRun {
    started: bool,
    status: PodStatus,
    end: Option<PodEnd>,
    told_to_stop: bool,
    /// The nodes of the run's gang, as the run was last told them.
    peers: BTreeMap<u32, String>,
    acknowledged: Acknowledged,
}

/// What the control service has acknowledged about a run.
#[derive(Default)]
struct Acknowledged {
    start: bool,
    /// This is `None` if no status has been acknowledged, or if the log may have another by now.
    status: Option<PodStatus>,
    end: bool,
}

impl LocalRun {
    fn needs_report(&self) -> bool {
        if self.started && !self.acknowledged.start {
            return true;
        }
        if self.end.is_some() {
            return !self.acknowledged.end;
        }
        match &self.acknowledged.status {
            Some(status) => *status != self.status,
            // An empty status says nothing about a run that has not started.
            None => self.started || self.status != PodStatus::default(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Reconciler {
    /// The generation of `desired`. Nothing is started or stopped until the first whole set comes.
    generation: Option<Generation>,
    /// The newest generation that any change or heartbeat has mentioned.
    newest_generation: Option<Generation>,
    desired: BTreeMap<RunKey, Assignment>,
    local: BTreeMap<RunKey, LocalRun>,
    /// The report revision in the latest heartbeat reply. It changes whenever a report changes the
    /// log.
    report_revision: Option<u64>,
    /// The report revision for which every status was last made due again.
    resent_revision: Option<u64>,
}

impl Reconciler {
    /// Records a run that was found on the node when the agent started.
    pub fn adopt(&mut self, key: RunKey) {
        self.local.entry(key).or_default();
    }

    /// Whether the first whole set has come.
    pub fn has_assignments(&self) -> bool {
        self.generation.is_some()
    }

    pub fn needs_whole_set(&self) -> bool {
        self.generation.is_none() || self.generation < self.newest_generation
    }

    pub fn apply_heartbeat(&mut self, reply: &HeartbeatReply) {
        if let Some(generation) = reply.generation {
            self.note_generation(generation);
            self.report_revision = Some(reply.report_revision);
        }
    }

    pub fn apply_whole_set(&mut self, generation: Generation, assignments: Vec<Assignment>) {
        if Some(generation) > self.generation {
            self.desired.clear();
            self.add_assignments(generation, assignments);
        }
    }

    pub fn apply_change(&mut self, change: Placements) {
        let Some(generation) = change.generation else { return };
        self.note_generation(generation);
        let Some(previous_number) = change.previous_number else { return };
        if self.generation == Some(Generation { number: previous_number, ..generation }) {
            self.desired.retain(|(_, run), _| !change.removed.contains(run));
            self.add_assignments(generation, change.changed);
        }
    }

    fn note_generation(&mut self, generation: Generation) {
        self.newest_generation = self.newest_generation.max(Some(generation));
    }

    fn add_assignments(&mut self, generation: Generation, assignments: Vec<Assignment>) {
        for assignment in assignments {
            let key = (assignment.placed_at, assignment.run.unwrap_or_default());
            self.desired.insert(key, assignment);
        }
        self.generation = Some(generation);
    }

    pub fn run_progressed(&mut self, key: RunKey, started: bool, status: PodStatus) {
        let run = self.local.entry(key).or_default();
        run.started |= started;
        run.status = status;
    }

    pub fn run_ended(&mut self, key: RunKey, end: PodEnd) {
        self.local.entry(key).or_default().end = Some(end);
    }

    /// Returns what must be done to the node's runs, and records it as done.
    pub fn take_effects(&mut self) -> Vec<RunEffect> {
        let mut effects = Vec::new();
        if self.has_assignments() {
            self.local.retain(|key, run| run.end.is_none() || self.desired.contains_key(key));
            self.start_new_runs(&mut effects);
            self.stop_or_update_runs(&mut effects);
        }
        effects
    }

    fn start_new_runs(&mut self, effects: &mut Vec<RunEffect>) {
        // Stale runs are those that are no longer desired. The cluster counts their GPUs as free,
        // so no process may start until they are gone.
        let has_stale_runs = self.local.keys().any(|key| !self.desired.contains_key(key));
        for (key, assignment) in &self.desired {
            let starts_process = !assignment.stop && !assignment.started;
            if self.local.contains_key(key) || (has_stale_runs && starts_process) {
                continue;
            }
            let mut run = LocalRun::default();
            run.acknowledged.start = assignment.started;
            if let Some(gang) = &assignment.gang {
                run.peers.clone_from(&gang.nodes);
            }
            self.local.insert(*key, run);
            effects.push(RunEffect::Start(*key, Box::new(assignment.clone())));
        }
    }

    fn stop_or_update_runs(&mut self, effects: &mut Vec<RunEffect>) {
        for (key, run) in &mut self.local {
            if run.end.is_some() || run.told_to_stop {
                continue;
            }
            match self.desired.get(key) {
                Some(assignment) if !assignment.stop => {
                    if let Some(gang) = &assignment.gang
                        && is_elastic_overlay(gang)
                        && gang.nodes != run.peers
                    {
                        run.peers.clone_from(&gang.nodes);
                        effects.push(RunEffect::UpdatePeers(*key, Box::new(gang.clone())));
                    }
                }
                assignment => {
                    run.told_to_stop = true;
                    let drain_seconds = assignment.map_or(0, |stopping| stopping.drain_seconds);
                    effects.push(RunEffect::Stop { key: *key, drain_seconds });
                }
            }
        }
    }

    /// Makes every status due again if the report revision has changed, and returns whether it has.
    /// The caller must then report the inventory again too.
    ///
    /// The revision changes whenever a report changes the log. That report may have been an old one
    /// which came late, so the log may hold something other than what it last acknowledged.
    ///
    /// No report may be in flight during this call, because its acknowledgement could predate the
    /// revision and would wrongly mark the status as current.
    pub fn invalidate_reports_if_revised(&mut self) -> bool {
        if self.resent_revision == self.report_revision {
            return false;
        }
        self.resent_revision = self.report_revision;
        for run in self.local.values_mut() {
            run.acknowledged.status = None;
        }
        true
    }

    /// Returns a report for each desired run whose state the control service has not acknowledged.
    pub fn due_reports(&self) -> impl Iterator<Item = PodReport> {
        self.local
            .iter()
            .filter(|(key, run)| run.needs_report() && self.desired.contains_key(key))
            .map(|(&(placed_at, id), run)| PodReport {
                run: Some(id),
                placed_at,
                started: run.started,
                end: run.end.clone(),
                status: Some(run.status.clone()),
            })
    }

    pub fn acknowledge(&mut self, report: &PodReport) {
        let key = (report.placed_at, report.run.unwrap_or_default());
        if let Some(run) = self.local.get_mut(&key) {
            run.acknowledged.start |= report.started;
            run.acknowledged.status.clone_from(&report.status);
            run.acknowledged.end |= report.end.is_some();
        }
    }
}

/// Whether pods can join and leave the gang's overlay network while the others keep running.
fn is_elastic_overlay(gang: &Gang) -> bool {
    gang.network() == GangNetwork::Overlay && gang.most_pods > gang.least_pods
}

#[cfg(test)]
mod tests {
    use super::*;

    fn generation(number: u64) -> Generation {
        Generation { incarnation: 1, number }
    }

    fn key(workload_id: u64) -> RunKey {
        (1, PodRun { workload_id, index: 0, attempt: 1 })
    }

    fn assignment(workload: u64) -> Assignment {
        Assignment {
            run: Some(key(workload).1),
            placed_at: key(workload).0,
            ..Assignment::default()
        }
    }

    fn change(from: u64, to: u64, workload: u64) -> Placements {
        Placements {
            generation: Some(generation(to)),
            previous_number: Some(from),
            changed: vec![assignment(workload)],
            removed: vec![],
        }
    }

    fn synced() -> Reconciler {
        let mut reconciler = Reconciler::default();
        reconciler.apply_whole_set(generation(1), vec![]);
        reconciler
    }

    #[test]
    fn a_repeated_placement_starts_its_pod_once() {
        let mut reconciler = synced();
        reconciler.apply_change(change(1, 2, 7));
        assert_eq!(reconciler.take_effects(), [RunEffect::Start(key(7), assignment(7).into())]);
        reconciler.apply_change(change(1, 2, 7));
        assert_eq!((reconciler.take_effects(), reconciler.needs_whole_set()), (vec![], false));
    }

    #[test]
    fn a_gap_starts_nothing_and_asks_for_the_whole_set() {
        let mut reconciler = synced();
        reconciler.apply_change(change(2, 3, 7));
        assert_eq!((reconciler.take_effects(), reconciler.needs_whole_set()), (vec![], true));
    }

    #[test]
    fn a_late_whole_set_does_not_undo_a_newer_change() {
        let mut reconciler = synced();
        reconciler.apply_change(change(1, 2, 7));
        reconciler.take_effects();
        reconciler.apply_whole_set(generation(1), vec![]);
        assert_eq!(reconciler.take_effects(), []);
    }

    #[test]
    fn adopted_work_is_left_alone_until_the_first_whole_set() {
        let mut reconciler = Reconciler::default();
        reconciler.adopt(key(7));
        assert_eq!(reconciler.take_effects(), []);
        reconciler.apply_whole_set(generation(4), vec![assignment(7)]);
        assert_eq!(reconciler.take_effects(), []);
    }

    #[test]
    fn nothing_new_starts_until_a_stale_pod_has_gone() {
        let mut reconciler = Reconciler::default();
        reconciler.adopt(key(7));
        reconciler.apply_whole_set(generation(4), vec![assignment(8)]);
        assert_eq!(reconciler.take_effects(), [RunEffect::Stop { key: key(7), drain_seconds: 0 }]);
        reconciler.run_ended(key(7), PodEnd::default());
        assert_eq!(reconciler.take_effects(), [RunEffect::Start(key(8), assignment(8).into())]);
        assert_eq!(reconciler.due_reports().count(), 0);
    }

    #[test]
    fn a_new_incarnation_wins_over_a_higher_number_and_its_ids_are_other_work() {
        let mut reconciler = synced();
        reconciler.apply_change(change(1, 50, 7));
        reconciler.take_effects();
        reconciler.apply_whole_set(
            Generation { incarnation: 2, number: 3 },
            vec![Assignment { placed_at: 9, ..assignment(7) }],
        );
        assert_eq!(reconciler.take_effects(), [RunEffect::Stop { key: key(7), drain_seconds: 0 }]);
    }

    #[test]
    fn statuses_are_reported_again_once_after_each_change_that_the_log_has_taken() {
        let mut reconciler = synced();
        reconciler.apply_change(change(1, 2, 7));
        reconciler.take_effects();
        reconciler.run_progressed(key(7), true, PodStatus::default());
        let report = reconciler.due_reports().next().unwrap();
        let resent = [1, 1, 2].map(|report_revision| {
            reconciler.apply_heartbeat(&HeartbeatReply {
                generation: Some(generation(2)),
                report_revision,
                ..HeartbeatReply::default()
            });
            // This report was in flight while the heartbeat was answered.
            reconciler.acknowledge(&report);
            (reconciler.invalidate_reports_if_revised(), reconciler.due_reports().count())
        });
        assert_eq!(resent, [(true, 1), (false, 0), (true, 1)]);
    }

    #[test]
    fn an_end_during_a_report_of_the_start_is_reported_next() {
        let mut reconciler = synced();
        reconciler.apply_change(change(1, 2, 7));
        reconciler.take_effects();
        reconciler.run_progressed(key(7), true, PodStatus::default());
        let in_flight = reconciler.due_reports().next().unwrap();
        reconciler.run_ended(key(7), PodEnd::default());
        reconciler.acknowledge(&in_flight);
        assert!(reconciler.due_reports().next().unwrap().end.is_some());
    }
}
