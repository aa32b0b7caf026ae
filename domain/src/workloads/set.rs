//! A sweep or an inference workload is a set. It has no pods: each run or replica is a member, which is a workload of its
//! own to the scheduler. So each queues, makes room, is preempted and is retried by itself.

use std::sync::Arc;

use allot_bus_schemas::{MemberAdded, Phase, WorkloadKind, change::Kind};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{Pod, Stage, Workload};
use crate::{Corrupt, State, Transaction, WorkloadId};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Membership {
    pub set: WorkloadId,
    pub number: u32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Set {
    pub(super) members: OrdMap<u32, WorkloadId>,
    /// Of those that are not over: each one's phase, and whether it has live pods.
    active: OrdMap<u32, (i32, bool)>,
    pub(super) next_number: u32,
    /// The replicas that it was last scaled to.
    pub(super) scaled_to: Option<u32>,
}

impl Set {
    pub(super) fn note(&mut self, number: u32, member: Option<&Workload>) {
        match member {
            Some(member) => self.members.insert(number, member.id()),
            None => self.members.remove(&number),
        };
        match member.filter(|member| !member.is_over()) {
            Some(member) => {
                self.active.insert(number, (member.phase().into(), member.has_live_pods()))
            }
            None => self.active.remove(&number),
        };
        self.next_number = self.next_number.max(number + 1);
    }

    pub(super) fn has_live_pods(&self) -> bool {
        self.active.values().any(|(_, is_live)| *is_live)
    }

    /// That of its furthest member. With none, as when it is scaled to zero, nothing holds it up.
    pub(super) fn phase(&self) -> Phase {
        let has = |phase: &Phase| self.active.values().any(|(own, _)| *own == i32::from(*phase));
        let order = [Phase::Degraded, Phase::Running, Phase::Initializing, Phase::Pending];
        order.into_iter().find(has).unwrap_or(Phase::Running)
    }
}

impl Workload {
    /// Its pods' numbers go on from those of the member before it.
    pub fn pod_number(&self, index: u32) -> u32 {
        let before =
            self.member_of.map_or(0, |own| own.number.saturating_mul(self.shape().minimum().end));
        before.saturating_add(index)
    }

    /// The id that its name stands for.
    pub fn named_id(&self) -> WorkloadId {
        self.member_of.map_or(self.id(), |own| own.set)
    }

    /// What its members, or those of its set, are called.
    pub fn member_noun(&self) -> &'static str {
        if self.submitted.kind() == WorkloadKind::Inference { "replica" } else { "run" }
    }

    pub fn is_ready(&self) -> bool {
        self.stage == Stage::Placed && self.phase() == Phase::Running
    }
}

impl State {
    /// In order. Of any other workload there are none.
    pub fn members<'a>(
        &'a self,
        set: &'a Workload,
    ) -> impl DoubleEndedIterator<Item = &'a Arc<Workload>> {
        set.set.iter().flat_map(|set| set.members.values()).filter_map(|id| self.workloads.get(id))
    }

    /// Those that are not over.
    pub fn active_members<'a>(
        &'a self,
        set: &'a Workload,
    ) -> impl Iterator<Item = &'a Arc<Workload>> {
        let ids = set
            .set
            .iter()
            .flat_map(|set| set.active.keys().filter_map(|number| set.members.get(number)));
        ids.filter_map(|id| self.workloads.get(id))
    }

    /// Those that have its pods: its members, or else itself.
    pub fn parts<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = &'a Workload> {
        let members = self.members(workload).map(|member| &**member);
        workload.set.is_none().then_some(workload).into_iter().chain(members)
    }

    /// The part that has the pod with this number, and the pod's index there.
    pub fn part_with<'a>(
        &'a self,
        workload: &'a Workload,
        number: u32,
    ) -> Option<(&'a Workload, u32)> {
        let Some(set) = &workload.set else { return Some((workload, number)) };
        let size = workload.shape().minimum().end.max(1);
        Some((self.workloads.get(set.members.get(&(number / size))?)?, number % size))
    }

    pub fn first_running_pod<'a>(
        &'a self,
        workload: &'a Workload,
    ) -> Option<(&'a Workload, &'a Pod)> {
        self.parts(workload).find_map(|part| {
            Some((part, part.pods.iter().find(|pod| pod.is_held() && pod.started)?))
        })
    }
}

pub(super) fn add_members(
    tx: &mut Transaction,
    set: &Workload,
    count: usize,
) -> Result<(), Corrupt> {
    let first = set.set.as_ref().map_or(0, |set| set.next_number);
    (first..).take(count).try_for_each(|number| {
        tx.emit(Kind::MemberAdded(MemberAdded {
            id: tx.state.next_id(),
            set_id: set.id().0,
            number,
        }))
    })
}
