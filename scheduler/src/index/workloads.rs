//! Keeps the totals true as workloads change: a touched workload is taken out of them, and put in again as it now is.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{Placement, Reservation};
use allot_domain::{
    Amounts, NodeId, PoolId, ProjectId, State, Time, WorkloadId,
    workloads::{Pod, Stage, Workload},
};
use smallvec::SmallVec;

use super::{GroupId, Index, VictimKey};

#[derive(Clone, Default)]
pub struct Entry {
    pub project: ProjectId,
    /// While it waits, unless room is held for it.
    pub group: Option<GroupId>,
    waiting_since: Time,
    /// While it runs, or room is held for it.
    pub running: Option<Box<Running>>,
    room: Option<Arc<Placement>>,
    reservation: Option<Arc<Reservation>>,
}

#[derive(Clone)]
pub struct Running {
    pub pool: PoolId,
    pub held: Amounts,
    /// Of each of its pods.
    pub nodes: SmallVec<[NodeId; 2]>,
    protected: bool,
    /// What it would take to reach its maximum.
    wanted: Amounts,
    /// Replicas beyond its minimum, which can be evicted one at a time.
    pub extras: u32,
    /// Set if it can be evicted.
    pub key: Option<VictimKey>,
}

impl Running {
    fn victim_keys(&self) -> impl Iterator<Item = VictimKey> {
        let extras =
            self.key.filter(|_| self.extras > 0).map(|key| VictimKey { whole: false, ..key });
        self.key.into_iter().chain(extras)
    }
}

impl Index {
    pub(super) fn refresh_workload(
        &mut self,
        state: &State,
        id: WorkloadId,
        occupied: &mut BTreeSet<NodeId>,
    ) {
        let old = self.entries.remove(&id);
        if let Some(old) = &old {
            self.count_entry(id, old, false, occupied);
            if let Some(group) = old.group {
                self.groups.leave(&mut self.pools, group, id, old.waiting_since);
            }
        }
        if let Some(workload) = state.workloads.get(&id) {
            if old.is_none() {
                self.learn_from(workload);
            }
            if matches!(workload.stage, Stage::Waiting | Stage::Placed) {
                self.enter(workload, occupied);
            }
        }
        // That leaves room under its caps, even if its place on the nodes goes straight to another.
        let holds = self
            .entries
            .get(&id)
            .and_then(|entry| entry.running.as_ref())
            .map_or(Amounts::ZERO, |running| running.held);
        let shrunk = old.and_then(|old| old.running).filter(|old| old.held.above(&holds).is_some());
        if let Some(pool) = shrunk.and_then(|old| self.pools.get_mut(&old.pool)) {
            pool.freed += 1;
        }
    }

    fn enter(&mut self, workload: &Workload, occupied: &mut BTreeSet<NodeId>) {
        let id = workload.id();
        let waits = workload.stage == Stage::Waiting && workload.room.is_none();
        let entry = Entry {
            project: workload.project(),
            group: waits.then(|| self.groups.join(&mut self.pools, workload)),
            waiting_since: workload.waiting_since,
            running: if waits { None } else { self.running(workload).map(Box::new) },
            room: workload.room.clone(),
            reservation: workload.reservation.clone(),
        };
        self.count_entry(id, &entry, true, occupied);
        self.entries.insert(id, entry);
    }

    fn learn_from(&mut self, workload: &Workload) {
        for pool in workload.pools() {
            if let Some(mix) = self.pools.get_mut(&pool).and_then(|pool| pool.mix.as_mut()) {
                mix.see(workload.shape());
            }
        }
    }

    fn running(&self, workload: &Workload) -> Option<Running> {
        let shape = workload.shape();
        let needs = shape.0;
        let (pool, held, replicas, ending) = match &workload.room {
            Some(room) => {
                let held = room
                    .pods
                    .iter()
                    .map(|pod| shape.charge(pod.index, pod.gpu_charge.into()))
                    .sum();
                (PoolId(room.pool_id), held, needs.min_replicas, false)
            }
            // Once a pod has finished, the work is drawing to its close and neither grows nor shrinks.
            None => (
                workload.pool?,
                workload.held(),
                workload.replicas(),
                workload.pods.iter().any(Pod::succeeded),
            ),
        };
        let estimate = |replicas| Some(self.pools.get(&pool)?.estimate(shape, replicas));
        let key = VictimKey {
            whole: true,
            priority: needs.priority,
            gpu: held.gpu() as u64,
            started: Reverse(workload.placed_at),
            workload: Reverse(workload.id()),
        };
        let elastic = shape.is_elastic() && !ending;
        Some(Running {
            pool,
            held,
            nodes: workload.pods.iter().map(|pod| pod.node).collect(),
            protected: !needs.preemptible,
            wanted: if elastic {
                estimate(needs.max_replicas)? - estimate(replicas)?
            } else {
                Amounts::ZERO
            },
            extras: if elastic { replicas.saturating_sub(needs.min_replicas) } else { 0 },
            key: (needs.preemptible && workload.room.is_none()).then_some(key),
        })
    }

    fn count_entry(
        &mut self,
        id: WorkloadId,
        entry: &Entry,
        present: bool,
        occupied: &mut BTreeSet<NodeId>,
    ) {
        if let Some(running) = &entry.running
            && let Some(pool) = self.pools.get_mut(&running.pool)
        {
            let count =
                |total: &mut Amounts, part| if present { *total += part } else { *total -= part };
            pool.change_queues(entry.project, |queue| {
                count(&mut queue.held, running.held);
                count(
                    &mut queue.protected,
                    if running.protected { running.held } else { Amounts::ZERO },
                );
                count(&mut queue.waiting, running.wanted);
            });
            pool.shares_are_stale = true;
            if let Some(queue) = pool.projects.get_mut(&entry.project) {
                running.victim_keys().for_each(|key| set(&mut queue.victims, key, present));
            }
            if running.wanted != Amounts::ZERO && entry.room.is_none() {
                set(&mut pool.growing, id, present);
            }
        }
        if let Some(room) = &entry.room {
            set(&mut self.holders, id, present);
            for (place, pod) in room.pods.iter().enumerate() {
                set(&mut self.held_room, (NodeId(pod.node_id), id, place), present);
                occupied.insert(NodeId(pod.node_id));
            }
        }
        if let Some(reservation) = &entry.reservation {
            set(&mut self.reservers, id, present);
            for node in reservation.node_ids.iter().copied().map(NodeId) {
                if present {
                    self.reserved.insert(node, id);
                } else if self.reserved.get(&node) == Some(&id) {
                    self.reserved.remove(&node);
                }
                occupied.insert(node);
            }
        }
    }
}

fn set<T: Ord>(set: &mut BTreeSet<T>, member: T, present: bool) {
    if present {
        set.insert(member);
    } else {
        set.remove(&member);
    }
}
