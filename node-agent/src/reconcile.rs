//! Bringing what runs on the node into line with what the log says should, whatever was lost or repeated on the way.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Assignment, Gang, GangNetwork, Generation, HeartbeatReply, Placements, PodEnd, PodReport,
    PodRun, PodStatus,
};

/// A run, and when it was placed. A log that is restored from a backup gives the same ids to other work.
pub type RunKey = (i64, PodRun);

#[derive(Debug, PartialEq)]
pub enum Effect {
    /// Take up this run: adopt it if the node has a record of it, and otherwise start it.
    Run(RunKey, Box<Assignment>),
    Stop(RunKey),
    /// Its gang has other pods than it was told of, or may have.
    Regroup(RunKey, Box<Gang>),
}

#[derive(Default)]
struct Local {
    started: bool,
    status: PodStatus,
    end: Option<PodEnd>,
    told_to_stop: bool,
    /// The nodes of its gang, as it was last told.
    peers: BTreeMap<u32, String>,
    /// What the control service has acknowledged.
    start_reported: bool,
    status_reported: Option<PodStatus>,
    end_reported: bool,
}

#[derive(Default)]
pub struct Reconciler {
    /// Of `desired`. Until the first whole set has come, nothing is started or stopped.
    generation: Option<Generation>,
    newest_heard_of: Option<Generation>,
    desired: BTreeMap<RunKey, Assignment>,
    local: BTreeMap<RunKey, Local>,
    report_revision: Option<u64>,
    /// The last revision that was heard of before everything was reported again.
    restated_revision: Option<u64>,
}

impl Reconciler {
    /// A run that was found on the node when the agent started.
    pub fn adopt(&mut self, key: RunKey) {
        self.local.entry(key).or_default();
    }

    pub fn needs_whole_set(&self) -> bool {
        self.generation.is_none() || self.generation < self.newest_heard_of
    }

    pub fn take_heartbeat(&mut self, reply: &HeartbeatReply) {
        if let Some(generation) = reply.generation {
            self.hear_of(generation);
            self.report_revision = Some(reply.report_revision);
        }
    }

    fn hear_of(&mut self, generation: Generation) {
        self.newest_heard_of = self.newest_heard_of.max(Some(generation));
    }

    pub fn take_whole_set(&mut self, generation: Generation, assignments: Vec<Assignment>) {
        if Some(generation) > self.generation {
            self.desired.clear();
            self.assign(generation, assignments);
        }
    }

    /// A change that does not follow on from the set in hand only shows that the whole set is needed.
    pub fn take_change(&mut self, change: Placements) {
        let Some(generation) = change.generation else { return };
        self.hear_of(generation);
        if self.generation.is_some()
            && self.generation
                == change.previous_number.map(|number| Generation { number, ..generation })
        {
            self.desired.retain(|(_, run), _| !change.removed.contains(run));
            self.assign(generation, change.changed);
        }
    }

    fn assign(&mut self, generation: Generation, assignments: Vec<Assignment>) {
        let keyed = assignments.into_iter().map(|assignment| {
            ((assignment.placed_at, assignment.run.unwrap_or_default()), assignment)
        });
        self.desired.extend(keyed);
        self.generation = Some(generation);
    }

    pub fn progressed(&mut self, key: RunKey, started: bool, status: PodStatus) {
        let local = self.local.entry(key).or_default();
        (local.started, local.status) = (local.started || started, status);
    }

    pub fn ended(&mut self, key: RunKey, end: PodEnd) {
        self.local.entry(key).or_default().end = Some(end);
    }

    pub fn effects(&mut self) -> Vec<Effect> {
        let mut effects = Vec::new();
        if self.generation.is_none() {
            return effects;
        }
        self.local.retain(|key, local| local.end.is_none() || self.desired.contains_key(key));

        // The log has given up on these and counts their GPUs as free, so nothing may start until they are gone.
        let stale = self.local.keys().any(|key| !self.desired.contains_key(key));
        for (key, assignment) in &self.desired {
            if !self.local.contains_key(key) && (!stale || assignment.stop || assignment.started) {
                let peers =
                    assignment.gang.as_ref().map(|gang| gang.nodes.clone()).unwrap_or_default();
                self.local.insert(
                    *key,
                    Local { start_reported: assignment.started, peers, ..Local::default() },
                );
                effects.push(Effect::Run(*key, Box::new(assignment.clone())));
            }
        }
        for (key, local) in
            self.local.iter_mut().filter(|(_, local)| local.end.is_none() && !local.told_to_stop)
        {
            if self.desired.get(key).is_none_or(|assignment| assignment.stop) {
                local.told_to_stop = true;
                effects.push(Effect::Stop(*key));
            } else if let Some(gang) =
                self.desired.get(key).and_then(|assignment| assignment.gang.as_ref())
                && gang.network() == GangNetwork::Overlay
                && gang.most_pods > gang.least_pods
                && gang.nodes != local.peers
            {
                local.peers.clone_from(&gang.nodes);
                effects.push(Effect::Regroup(*key, Box::new(gang.clone())));
            }
        }
        effects
    }

    pub fn drain_seconds(&self, key: RunKey) -> u32 {
        self.desired.get(&key).map_or(0, |assignment| assignment.drain_seconds)
    }

    /// A report that came late, or whose answer was lost, can leave the log with something else than it last
    /// acknowledged. If that may be so, every status is due again, and this returns that the inventory is too.
    ///
    /// No report may be in flight, since its acknowledgement would be older than the doubt.
    pub fn restate_if_in_doubt(&mut self) -> bool {
        let is_in_doubt = std::mem::replace(&mut self.restated_revision, self.report_revision)
            != self.report_revision;
        if is_in_doubt {
            self.local.values_mut().for_each(|local| local.status_reported = None);
        }
        is_in_doubt
    }

    /// What the control service has yet to acknowledge.
    pub fn reports(&self) -> impl Iterator<Item = (RunKey, PodReport)> {
        let due = |local: &Local| match local.end {
            Some(_) => !local.end_reported,
            None if local.started => local.status_reported.as_ref() != Some(&local.status),
            None => local.status_reported.as_ref().unwrap_or(&PodStatus::default()) != &local.status,
        } || (local.started && !local.start_reported);
        let pods = self
            .local
            .iter()
            .filter(move |(key, local)| due(local) && self.desired.contains_key(key));
        pods.map(|(key, local)| {
            (
                *key,
                PodReport {
                    run: Some(key.1),
                    placed_at: key.0,
                    started: local.started,
                    end: local.end.clone(),
                    status: Some(local.status.clone()),
                },
            )
        })
    }

    pub fn acknowledge(&mut self, key: RunKey, report: &PodReport) {
        if let Some(local) = self.local.get_mut(&key) {
            local.start_reported |= report.started;
            local.status_reported.clone_from(&report.status);
            local.end_reported |= report.end.is_some();
        }
    }

    pub fn has_a_set(&self) -> bool {
        self.generation.is_some()
    }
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
        reconciler.take_whole_set(generation(1), vec![]);
        reconciler
    }

    #[test]
    fn a_repeated_placement_starts_its_pod_once() {
        let mut reconciler = synced();
        reconciler.take_change(change(1, 2, 7));
        assert_eq!(reconciler.effects(), [Effect::Run(key(7), assignment(7).into())]);
        reconciler.take_change(change(1, 2, 7));
        assert_eq!((reconciler.effects(), reconciler.needs_whole_set()), (vec![], false));
    }

    #[test]
    fn a_gap_starts_nothing_and_asks_for_the_whole_set() {
        let mut reconciler = synced();
        reconciler.take_change(change(2, 3, 7));
        assert_eq!((reconciler.effects(), reconciler.needs_whole_set()), (vec![], true));
    }

    #[test]
    fn a_late_whole_set_does_not_undo_a_newer_change() {
        let mut reconciler = synced();
        reconciler.take_change(change(1, 2, 7));
        reconciler.effects();
        reconciler.take_whole_set(generation(1), vec![]);
        assert_eq!(reconciler.effects(), []);
    }

    #[test]
    fn adopted_work_is_left_alone_until_the_log_has_spoken() {
        let mut reconciler = Reconciler::default();
        reconciler.adopt(key(7));
        assert_eq!(reconciler.effects(), []);
        reconciler.take_whole_set(generation(4), vec![assignment(7)]);
        assert_eq!(reconciler.effects(), []);
    }

    #[test]
    fn nothing_new_starts_until_a_stale_pod_has_gone() {
        let mut reconciler = Reconciler::default();
        reconciler.adopt(key(7));
        reconciler.take_whole_set(generation(4), vec![assignment(8)]);
        assert_eq!(reconciler.effects(), [Effect::Stop(key(7))]);
        reconciler.ended(key(7), PodEnd::default());
        assert_eq!(reconciler.effects(), [Effect::Run(key(8), assignment(8).into())]);
        assert_eq!(reconciler.reports().count(), 0);
    }

    #[test]
    fn a_new_incarnation_wins_over_a_higher_number_and_its_ids_are_other_work() {
        let mut reconciler = synced();
        reconciler.take_change(change(1, 50, 7));
        reconciler.effects();
        reconciler.take_whole_set(
            Generation { incarnation: 2, number: 3 },
            vec![Assignment { placed_at: 9, ..assignment(7) }],
        );
        assert_eq!(reconciler.effects(), [Effect::Stop(key(7))]);
    }

    #[test]
    fn statuses_are_reported_again_once_after_each_change_that_the_log_has_taken() {
        let mut reconciler = synced();
        reconciler.take_change(change(1, 2, 7));
        reconciler.effects();
        reconciler.progressed(key(7), true, PodStatus::default());
        let (_, report) = reconciler.reports().next().unwrap();
        let restated = [1, 1, 2].map(|report_revision| {
            reconciler.take_heartbeat(&HeartbeatReply {
                generation: Some(generation(2)),
                report_revision,
                ..HeartbeatReply::default()
            });
            // It was in flight while the heartbeat was answered.
            reconciler.acknowledge(key(7), &report);
            (reconciler.restate_if_in_doubt(), reconciler.reports().count())
        });
        assert_eq!(restated, [(true, 1), (false, 0), (true, 1)]);
    }

    #[test]
    fn an_end_during_a_report_of_the_start_is_reported_next() {
        let mut reconciler = synced();
        reconciler.take_change(change(1, 2, 7));
        reconciler.effects();
        reconciler.progressed(key(7), true, PodStatus::default());
        let (_, in_flight) = reconciler.reports().next().unwrap();
        reconciler.ended(key(7), PodEnd::default());
        reconciler.acknowledge(key(7), &in_flight);
        assert!(reconciler.reports().next().unwrap().1.end.is_some());
    }
}
