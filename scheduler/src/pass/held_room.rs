//! Room that was made for a workload is kept for it while the victims use their grace period.

use std::collections::BTreeMap;

use allot_bus_schemas::{Placement, change::Kind};
use allot_domain::{Corrupt, NodeId, PoolId, workloads::Workload};

use super::Pass;
use crate::{
    index::{Horizon, Room},
    placement::Placer,
};

enum Readiness {
    Vacant,
    Vacating,
    /// Waiting would not help: a node or a cap has changed, or a writer fell before it had recorded every eviction.
    Lost,
}

impl Pass<'_> {
    pub(super) fn start_in_held_room(&mut self) -> Result<(), Corrupt> {
        for id in self.index.holders.clone() {
            let workload = self.tx.state.workload(id)?;
            let Some(room) = workload.room.clone().filter(|_| self.has_budget()) else { continue };
            match self.readiness(workload, &room).unwrap_or(Readiness::Lost) {
                Readiness::Vacant => self.start(Kind::WorkloadPlaced, Placement::clone(&room))?,
                Readiness::Vacating => {}
                Readiness::Lost => self.decide([Kind::RoomReleased(id.into())])?,
            }
        }
        Ok(())
    }

    fn readiness(&self, workload: &Workload, room: &Placement) -> Option<Readiness> {
        let pool = self.index.pools.get(&PoolId(room.pool_id))?;
        let shape = workload.shape();
        let placer = Placer::new(pool, shape, workload.project(), workload.id());
        let own = self.index.entries.get(&workload.id())?.running.as_ref()?.held;
        let within_caps = pool.caps(workload.project(), shape.0.preemptible).all(|(cap, queue)| {
            let (held, bound) = queue.against(cap);
            (held - own).stays_within(&own, &bound)
        });

        let mut vacant: BTreeMap<NodeId, Room> = BTreeMap::new();
        let mut readiness =
            if workload.has_live_pods() { Readiness::Vacating } else { Readiness::Vacant };
        for pod in &room.pods {
            let host = pool.hosts.get(&NodeId(pod.node_id))?;
            let needs = shape.pod(pod.index);
            let present = pod.gpus.iter().all(|number| host.place_of(*number).is_some());
            if !(within_caps && present && host.open && placer.admits(host, needs, Horizon::Empty))
            {
                return None;
            }
            let left = vacant.entry(host.id()).or_insert_with(|| host.vacant.clone());
            host.take(left, needs, &pod.gpus);
            match left.is_overdrawn() {
                true if host.has_stopping_pods && !host.room(Horizon::Later).is_overdrawn() => {
                    readiness = Readiness::Vacating
                }
                true => return None,
                false => {}
            }
        }
        Some(readiness)
    }
}
