//! Sets: sweeps (many runs of one command), and inference workloads that have replicas.
//!
//! A set has no pods. Each of its runs or replicas is a *member*, which the scheduler treats as a
//! workload of its own. So each member queues, preempts, is preempted and is retried by itself.
//! Members share their set's name, and users see their pods as the pods of the set.

use std::sync::Arc;

use allot_bus_schemas::{MemberAdded, Phase, WorkloadKind, change::Kind};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{Pod, Stage, Workload};
use crate::{Corrupt, State, Transaction, WorkloadId};

/// The set that a workload is a member of, and its number there. Numbers count from 0.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Membership {
    pub set: WorkloadId,
    pub number: u32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Set {
    /// The members by number.
    pub(super) members: OrdMap<u32, WorkloadId>,
    /// For each member that is unfinished or still has live pods, by number: its [`Phase`], and
    /// whether it has live pods.
    active: OrdMap<u32, (i32, bool)>,
    pub(super) next_number: u32,
    /// The number of replicas that the set was last scaled to.
    pub(super) scaled_to: Option<u32>,
}

impl Set {
    /// Records the current condition of a member, which may be new.
    pub(super) fn update_member(&mut self, number: u32, member: &Workload) {
        self.members.insert(number, member.id());
        if member.is_over() {
            self.active.remove(&number);
        } else {
            self.active.insert(number, (member.phase().into(), member.has_live_pods()));
        }
        self.next_number = self.next_number.max(number + 1);
    }

    pub(super) fn remove_member(&mut self, number: u32) {
        self.members.remove(&number);
        self.active.remove(&number);
    }

    pub(super) fn has_live_pods(&self) -> bool {
        self.active.values().any(|(_, has_live_pods)| *has_live_pods)
    }

    /// Returns the phase of the member that has come furthest. A set without active members, such
    /// as one that is scaled to zero, waits for nothing and so counts as running.
    pub(super) fn phase(&self) -> Phase {
        let has_member_in =
            |wanted: &Phase| self.active.values().any(|(phase, _)| *phase == i32::from(*wanted));
        let furthest_first = [Phase::Degraded, Phase::Running, Phase::Initializing, Phase::Pending];
        furthest_first.into_iter().find(has_member_in).unwrap_or(Phase::Running)
    }
}

impl Workload {
    /// Returns the number by which users know the pod with this index. A member's pods continue the
    /// numbering of the previous member's pods.
    pub fn pod_number(&self, index: u32) -> u32 {
        let Some(membership) = self.member_of else { return index };
        let pods_per_member = self.shape().minimum().end;
        membership.number.saturating_mul(pods_per_member).saturating_add(index)
    }

    /// Returns the id that the workload's name refers to: its set's if it is a member.
    pub fn named_id(&self) -> WorkloadId {
        self.member_of.map_or(self.id(), |membership| membership.set)
    }

    /// Returns what messages call the members of this set, or of the set that this is a member of.
    pub fn member_noun(&self) -> &'static str {
        if self.submitted.kind() == WorkloadKind::Inference { "replica" } else { "run" }
    }

    pub fn is_ready(&self) -> bool {
        self.stage == Stage::Placed && self.phase() == Phase::Running
    }
}

impl State {
    /// Returns a set's members in order of number. A workload that is not a set has none.
    pub fn members<'a>(
        &'a self,
        workload: &'a Workload,
    ) -> impl DoubleEndedIterator<Item = &'a Arc<Workload>> {
        let ids = workload.set.iter().flat_map(|set| set.members.values());
        ids.filter_map(|id| self.workloads.get(id))
    }

    /// Returns the members of a set that have not finished, or still have live pods.
    pub fn active_members<'a>(
        &'a self,
        workload: &'a Workload,
    ) -> impl Iterator<Item = &'a Arc<Workload>> {
        let active_ids = |set: &'a Set| set.active.keys().filter_map(|key| set.members.get(key));
        let ids = workload.set.as_deref().into_iter().flat_map(active_ids);
        ids.filter_map(|id| self.workloads.get(id))
    }

    /// Returns the workloads that hold this one's pods: its members if it is a set, or else itself.
    pub fn parts<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = &'a Workload> {
        let itself = if workload.set.is_none() { Some(workload) } else { None };
        self.members(workload).map(|member| &**member).chain(itself)
    }

    /// Reverses [`Workload::pod_number`]: returns the member that has the pod (or the workload
    /// itself, if it is not a set), and the pod's index there.
    pub fn part_with<'a>(
        &'a self,
        workload: &'a Workload,
        number: u32,
    ) -> Option<(&'a Workload, u32)> {
        let Some(set) = &workload.set else { return Some((workload, number)) };
        let pods_per_member = workload.shape().minimum().end.max(1);
        let member_id = set.members.get(&(number / pods_per_member))?;
        Some((self.workloads.get(member_id)?, number % pods_per_member))
    }

    pub fn first_running_pod<'a>(
        &'a self,
        workload: &'a Workload,
    ) -> Option<(&'a Workload, &'a Pod)> {
        self.parts(workload).find_map(|part| {
            let pod = part.pods.iter().find(|pod| pod.is_charged() && pod.started)?;
            Some((part, pod))
        })
    }
}

pub(super) fn add_members(
    tx: &mut Transaction,
    set: &Workload,
    count: usize,
) -> Result<(), Corrupt> {
    for number in (set.members_ever_added()..).take(count) {
        let added = MemberAdded { id: tx.state.next_id(), set_id: set.id().0, number };
        tx.emit(Kind::MemberAdded(added))?;
    }
    Ok(())
}
