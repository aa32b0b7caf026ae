//! Finds a workload's runs, so that their output and files can be read while nodes keep them.
//!
//! A run is one attempt of one pod. The current state has only the workloads that have not been
//! removed, and only their last few attempts. Anything else is found through the audit index, which
//! is a searchable index of the event log. For a removed workload or replica, the index gives the
//! log position of the removal, and the workload is read from the state just before that position.
//! An older attempt is read from the event that placed it on a node.

use std::sync::Arc;

use allot_bus_schemas::{
    Commit, EntityType, History, HistoryEntry, Refusal, WorkloadName, change::Kind, moment,
};
use allot_domain::{
    ClusterId, NodeId, State, WorkloadId,
    workloads::{PastRun, Pod, Workload},
};
use allot_event_log::past::Cutoff;
use tokio::task::block_in_place;

use super::Sources;

/// How many entries one search of the index returns.
const ENTRIES_PER_SEARCH: usize = 256;

/// A workload, with the last state that has it.
#[derive(Clone)]
pub struct Found {
    pub workload: Arc<Workload>,
    state: State,
    is_gone: bool,
}

pub struct FoundRun {
    pub past: PastRun,
    pub is_live: bool,
    /// This is false only if the run is known never to have started.
    pub may_have_started: bool,
}

impl Found {
    /// Returns the run that `pod` describes.
    ///
    /// A removed workload is read from the state just before the commit that removed it, and that
    /// same commit may also have started and ended the pod. A pod that is still live in that state
    /// has therefore ended since, and may have started.
    fn run_of(&self, pod: &Pod) -> FoundRun {
        FoundRun {
            past: pod.as_past_run(),
            is_live: pod.is_live() && !self.is_gone,
            may_have_started: pod.started || (pod.is_live() && self.is_gone),
        }
    }

    /// Returns the runs of one pod that the state still has, oldest first.
    pub fn recent_runs(&self, index: u32) -> impl DoubleEndedIterator<Item = FoundRun> {
        let earlier = self.workload.earlier_pods.iter().filter(move |pod| pod.index == index);
        earlier.chain(self.workload.pod(index)).map(|pod| self.run_of(pod))
    }
}

impl Sources {
    /// Finds the workload with this name and id, even if it has been removed.
    ///
    /// The id 0 stands for the latest workload that has had the name.
    pub(super) async fn find_workload_ever(
        &self,
        present: &State,
        cluster: ClusterId,
        name: &WorkloadName,
        id: u64,
    ) -> Result<Found, Refusal> {
        let missing = match present.find_workload(cluster, name) {
            Ok(workload) if id == 0 || id == workload.id().0 => {
                return Ok(Found { workload, state: present.clone(), is_gone: false });
            }
            Ok(_) => {
                Refusal::not_found(format!("no workload called {} has had the id {id}", name.name))
            }
            Err(missing) => missing,
        };
        let project = present.find(EntityType::Project, cluster.0, &name.project)?;
        let filter = entries_about(present, cluster, &name.project, &name.name);
        let found = self.find_removed(present, filter, id).await?;
        // A deleted project of the same name may have been someone else's, so the ids must match.
        found
            .filter(|found| {
                found.workload.project().0 == project && found.workload.member_of.is_none()
            })
            .ok_or(missing)
    }

    /// Finds the part of a workload that has the pod with this number, and the pod's index there.
    /// The parts of a sweep or a served model are its members (jobs or replicas). Any other
    /// workload is its own only part.
    ///
    /// If `pod` is `None`, it finds the first pod of the first remaining part. If all members have
    /// been removed, it finds the first pod of the member that was added last.
    pub(super) async fn find_part(
        &self,
        present: &State,
        named: &Found,
        pod: Option<u32>,
    ) -> Result<(Found, u32), Refusal> {
        let Found { workload, state, .. } = named;
        let listed = match pod {
            Some(number) => state.part_with(workload, number),
            None => state.parts(workload).next().map(|part| (part, 0)),
        };
        if let Some((part, index)) = listed {
            let workload = state.workload(part.id())?.clone();
            return Ok((Found { workload, ..named.clone() }, index));
        }
        let missing = || {
            let name = workload.name();
            Refusal::not_found(format!(
                "workload {name} has had no such pod; `allot workload describe` shows its pods"
            ))
        };
        let pods_per_member = workload.shape().minimum().end.max(1);
        let last_member = workload.members_ever_added().checked_sub(1).ok_or_else(missing)?;
        let member = pod.map_or(last_member, |number| number / pods_per_member);
        if member > last_member {
            return Err(missing());
        }
        let filter = entries_since_submission(present, workload);
        // Members are numbered in the order in which they were added.
        let is_added = |entry: &HistoryEntry| {
            entry.r#type == "member-added" && entry.entity_id() > workload.id().0
        };
        let added = self
            .nth_entry(present, &filter, member as usize, is_added)
            .await?
            .ok_or_else(missing)?;
        let found =
            self.find_removed(present, filter, added.entity_id()).await?.ok_or_else(missing)?;
        Ok((found, pod.unwrap_or(0) % pods_per_member))
    }

    /// Finds the pod's first run with this attempt or a later one.
    pub(super) async fn find_run(
        &self,
        present: &State,
        part: &Found,
        index: u32,
        attempt: u32,
    ) -> Result<Option<FoundRun>, Refusal> {
        let recent = |attempt| part.recent_runs(index).find(|run| run.past.attempt == attempt);
        let workload = &part.workload;
        for attempt in attempt.max(1)..=workload.last_attempt {
            if let Some(run) = recent(attempt) {
                return Ok(Some(run));
            }
            if let Some(past) = self.placed_run(present, workload, index, attempt).await? {
                return Ok(Some(FoundRun { past, is_live: false, may_have_started: true }));
            }
        }
        Ok(None)
    }

    /// Reads a run from the event that placed it.
    ///
    /// Returns `None` if that attempt did not place this pod, as when it only added other pods.
    async fn placed_run(
        &self,
        present: &State,
        workload: &Workload,
        index: u32,
        attempt: u32,
    ) -> Result<Option<PastRun>, Refusal> {
        let is_placement = |entry: &HistoryEntry| {
            ["workload-placed", "workload-grown"].contains(&entry.r#type.as_str())
                && entry.entity_id() == workload.id().0
        };
        let filter = entries_since_submission(present, workload);
        // Each placement starts the next attempt.
        let Some(entry) =
            self.nth_entry(present, &filter, attempt as usize - 1, is_placement).await?
        else {
            return Ok(None);
        };
        let event = self.event_of(&entry, &mut Commit::default()).await?;
        let Some(Kind::WorkloadPlaced(placement) | Kind::WorkloadGrown(placement)) =
            event.change.and_then(|change| change.kind)
        else {
            return Ok(None);
        };
        let Some(pod) = placement.pods.iter().find(|pod| pod.index == index) else {
            return Ok(None);
        };
        let node = NodeId(pod.node_id);
        let node_name =
            present.nodes.get(&node).map_or_else(|| "a node".into(), |node| node.name.clone());
        Ok(Some(PastRun { attempt, placed_at: entry.time, node, node_name, was_lost: false }))
    }

    /// Finds a workload as it was just before its removal. With the id 0, it finds the one that was
    /// removed last.
    async fn find_removed(
        &self,
        present: &State,
        filter: History,
        id: u64,
    ) -> Result<Option<Found>, Refusal> {
        let is_removal = |entry: &HistoryEntry| {
            ["workload-deleted", "workload-retired"].contains(&entry.r#type.as_str())
                && (id == 0 || entry.entity_id() == id)
        };
        let filter = History { newest_first: true, ..filter };
        let Some(removal) = self.nth_entry(present, &filter, 0, is_removal).await? else {
            return Ok(None);
        };
        let before =
            self.past.state_at(Cutoff::at(removal.position - 1, &present.head)?, present).await?;
        let workload = before.state.workloads.get(&WorkloadId(removal.entity_id())).cloned();
        Ok(workload.map(|workload| Found { workload, state: before.state.clone(), is_gone: true }))
    }

    /// Skips `skip` of the entries that match both the filter and `is_wanted`, and returns the
    /// next.
    async fn nth_entry(
        &self,
        present: &State,
        filter: &History,
        mut skip: usize,
        is_wanted: impl Fn(&HistoryEntry) -> bool,
    ) -> Result<Option<HistoryEntry>, Refusal> {
        let index = self.audit.index_at(present.head.position).await?;
        let mut searched_to = None;
        loop {
            let limit = (skip + 1).min(ENTRIES_PER_SEARCH);
            let search = || {
                index.search(filter, |record| record.entry.filter(&is_wanted), searched_to, limit)
            };
            let mut found =
                block_in_place(search).map_err(|error| self.audit.report_unreadable(&error))?;
            if skip < found.entries.len() {
                return Ok(Some(found.entries.swap_remove(skip)));
            }
            if !found.more {
                return Ok(None);
            }
            skip -= found.entries.len();
            searched_to = Some(found.searched_to);
        }
    }
}

fn entries_about(present: &State, cluster: ClusterId, project: &str, name: &str) -> History {
    History {
        entity_type: EntityType::Workload.into(),
        entity_name: name.to_owned(),
        project: project.to_owned(),
        cluster: present.cluster_name(cluster.0).to_owned(),
        ..History::default()
    }
}

fn entries_since_submission(present: &State, workload: &Workload) -> History {
    let project = present.project_name(workload.project());
    let about = entries_about(present, workload.cluster, project, workload.name());
    History { since: Some(moment::Kind::Time(workload.submitted_at).into()), ..about }
}
