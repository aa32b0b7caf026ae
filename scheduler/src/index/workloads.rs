//! Keeps the scheduler index's totals right as workloads change.
//!
//! Each waiting or placed workload has an [`Entry`] that records what it has added to the totals.
//! When the workload changes, that entry is removed from them and a new one is added, so nothing
//! here needs to know which event changed the workload.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{Placement, Reservation};
use allot_domain::{
    Amounts, NodeId, PoolId, ProjectId, State, Time, WorkloadId,
    workloads::{Pod, Stage, Workload},
};
use smallvec::SmallVec;

use super::{GroupId, HeldPod, Index, Update, VictimKey, VictimScope};

#[derive(Clone, Default)]
pub struct Entry {
    pub project: ProjectId,
    /// Set while the workload waits and no capacity is held for it.
    pub group: Option<GroupId>,
    waiting_since: Time,
    /// Set while the workload is placed, or capacity is held for it.
    pub allocation: Option<Box<Allocation>>,
    held_placement: Option<Arc<Placement>>,
    reservation: Option<Arc<Reservation>>,
}

/// What a workload counts for in the totals of its project and its department.
#[derive(Clone, PartialEq)]
pub struct Allocation {
    pub pool: PoolId,
    pub held: Amounts,
    /// The node of each of its pods.
    pub nodes: SmallVec<[NodeId; 2]>,
    pub is_preemptible: bool,
    /// What an elastic workload needs in addition to reach its maximum.
    growth_demand: Amounts,
    /// How many replicas it has beyond its minimum. These can be evicted one at a time.
    pub extra_replicas: u32,
    /// The key for evicting the whole workload, if it can be evicted.
    pub victim_key: Option<VictimKey>,
}

impl Index {
    /// Replaces a workload's entry. The nodes where it holds capacity or a reservation, before or
    /// after, are added to `nodes_to_recount`.
    pub(super) fn refresh_workload(
        &mut self,
        state: &State,
        id: WorkloadId,
        nodes_to_recount: &mut BTreeSet<NodeId>,
    ) {
        if state.workloads.get(&id).is_some_and(|workload| self.runs_as_before(workload)) {
            return;
        }
        self.needs_pass = true;
        let old_entry = self.entries.remove(&id);
        if let Some(old_entry) = &old_entry {
            self.update_totals(Update::Remove, id, old_entry, nodes_to_recount);
            if let Some(group) = old_entry.group {
                self.groups.leave(&mut self.pools, group, id, old_entry.waiting_since);
            }
        }
        if let Some(workload) = state.workloads.get(&id) {
            if old_entry.is_none() {
                self.record_request(workload);
            }
            if matches!(workload.stage, Stage::Waiting | Stage::Placed) {
                self.add_entry(workload, nodes_to_recount);
            }
        }

        // A workload that holds less than before lets others in under its queues' quotas and
        // limits, even if its capacity on the nodes has gone straight to another workload.
        let Some(old_allocation) = old_entry.and_then(|entry| entry.allocation) else { return };
        let held = self.allocation_of(id).map_or(Amounts::ZERO, |allocation| allocation.held);
        if old_allocation.held.above(&held).is_some()
            && let Some(pool) = self.pools.get_mut(&old_allocation.pool)
        {
            pool.capacity_version += 1;
        }
    }

    /// Whether a placed workload has changed only in ways that no decision depends on, as when one
    /// of its pods reports that it has started.
    fn runs_as_before(&self, workload: &Workload) -> bool {
        let Some(entry) = self.entries.get(&workload.id()) else { return false };
        workload.stage == Stage::Placed
            && entry.held_placement.is_none()
            && entry.allocation.is_some()
            && entry.allocation.as_deref() == self.compute_allocation(workload).as_ref()
    }

    fn add_entry(&mut self, workload: &Workload, nodes_to_recount: &mut BTreeSet<NodeId>) {
        let mut entry = Entry {
            project: workload.project(),
            group: None,
            waiting_since: workload.waiting_since,
            allocation: None,
            held_placement: workload.held_placement.clone(),
            reservation: workload.reservation.clone(),
        };
        if workload.stage == Stage::Waiting && workload.held_placement.is_none() {
            entry.group = Some(self.groups.join(&mut self.pools, workload));
        } else {
            entry.allocation = self.compute_allocation(workload).map(Box::new);
        }
        self.update_totals(Update::Add, workload.id(), &entry, nodes_to_recount);
        self.entries.insert(workload.id(), entry);
    }

    /// Tells the least-waste strategy of each of the workload's pools about its request.
    fn record_request(&mut self, workload: &Workload) {
        for id in workload.pools() {
            if let Some(pool) = self.pools.get_mut(&id)
                && let Some(mix) = &mut pool.request_mix
            {
                mix.record(workload.shape());
            }
        }
    }

    fn compute_allocation(&self, workload: &Workload) -> Option<Allocation> {
        let shape = workload.shape();
        let needs = shape.0;
        let (pool, held) = match &workload.held_placement {
            Some(placement) => {
                let pods = placement.pods.iter();
                let held = pods.map(|pod| shape.charge(pod.index, pod.gpu_charge.into())).sum();
                (PoolId(placement.pool_id), held)
            }
            None => (workload.pool?, workload.held()),
        };
        let mut allocation = Allocation {
            pool,
            held,
            nodes: workload.pods.iter().map(|pod| pod.node).collect(),
            is_preemptible: needs.preemptible,
            growth_demand: Amounts::ZERO,
            extra_replicas: 0,
            victim_key: None,
        };

        let is_placed = workload.held_placement.is_none();
        if is_placed && needs.preemptible {
            allocation.victim_key = Some(VictimKey {
                scope: VictimScope::Whole,
                priority: needs.priority,
                gpu: held.gpu() as u64,
                placed_at: Reverse(workload.placed_at),
                workload: Reverse(workload.id()),
            });
        }
        // Once one pod has finished, the work is about to end, and neither grows nor shrinks.
        let is_ending = is_placed && workload.pods.iter().any(Pod::succeeded);
        if shape.is_elastic() && !is_ending {
            let pool = self.pools.get(&pool)?;
            let replicas = if is_placed { workload.replicas() } else { needs.min_replicas };
            allocation.growth_demand =
                pool.estimate(shape, needs.max_replicas) - pool.estimate(shape, replicas);
            allocation.extra_replicas = replicas.saturating_sub(needs.min_replicas);
        }
        Some(allocation)
    }

    fn update_totals(
        &mut self,
        update: Update,
        id: WorkloadId,
        entry: &Entry,
        nodes_to_recount: &mut BTreeSet<NodeId>,
    ) {
        self.update_queues(update, id, entry);
        if let Some(placement) = &entry.held_placement {
            update.apply_to_set(&mut self.with_held_capacity, id);
            for (position, pod) in placement.pods.iter().enumerate() {
                let node = NodeId(pod.node_id);
                update.apply_to_set(&mut self.held_pods, HeldPod { node, workload: id, position });
                nodes_to_recount.insert(node);
            }
        }
        if let Some(reservation) = &entry.reservation {
            update.apply_to_set(&mut self.with_reservation, id);
            for node in reservation.node_ids.iter().copied().map(NodeId) {
                if update == Update::Add {
                    self.reserved_nodes.insert(node, id);
                } else if self.reserved_nodes.get(&node) == Some(&id) {
                    // The check matters when the node's next owner was refreshed first.
                    self.reserved_nodes.remove(&node);
                }
                nodes_to_recount.insert(node);
            }
        }
    }

    fn update_queues(&mut self, update: Update, id: WorkloadId, entry: &Entry) {
        let Some(allocation) = &entry.allocation else { return };
        let Some(pool) = self.pools.get_mut(&allocation.pool) else { return };
        pool.update_queues(entry.project, |queue| {
            update.apply(&mut queue.held, allocation.held);
            update.apply(&mut queue.waiting, allocation.growth_demand);
            if !allocation.is_preemptible {
                update.apply(&mut queue.non_preemptible, allocation.held);
            }
        });
        pool.mark_changed(entry.project);

        if let Some(key) = allocation.victim_key
            && let Some(project) = pool.projects.get_mut(&entry.project)
        {
            update.apply_to_set(&mut project.victims, key);
            if allocation.extra_replicas > 0 {
                let key = VictimKey { scope: VictimScope::ExtraReplicas, ..key };
                update.apply_to_set(&mut project.victims, key);
            }
        }
        if allocation.growth_demand != Amounts::ZERO && entry.held_placement.is_none() {
            update.apply_to_set(&mut pool.growable, id);
        }
    }
}
