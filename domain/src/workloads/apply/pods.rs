//! The events that add, start, stop and end a workload's pods.
//!
//! A pod counts against its project's quota from its placement until it is told to stop, and it
//! occupies its node until it has ended. Whenever a node's agent has something new to do, the
//! node's counter `generation` rises, which is how the agent learns of it.
//!
//! An *attempt* is one start of a workload, and a *run* is one pod in one attempt.

use std::sync::Arc;

use allot_bus_schemas::{Eviction, Placement, PodEnded, PodPlacement, PodRun, PodUpdated};

use super::{Change, append_keeping_last};
use crate::{
    Amounts, Corrupt, NodeId, PoolId, WorkloadId,
    workloads::{Pod, Stage, Workload, trust},
};

/// How many pods of earlier attempts a workload remembers, so that their output can be found.
const MAX_EARLIER_PODS: usize = 32;

impl Change<'_> {
    /// Starts a new attempt.
    pub fn place(&mut self, placement: &Placement) -> Result<(), Corrupt> {
        self.workload.remember_runs(|_| true);
        let Workload { pods, earlier_pods, .. } = &mut *self.workload;
        pods.edit(|pods| {
            let first_pods = pods.drain(..).take(MAX_EARLIER_PODS);
            append_keeping_last(earlier_pods, first_pods, MAX_EARLIER_PODS);
        });
        self.workload.placed_at = self.time;
        self.enter(Stage::Placed)?;
        self.workload.unready_since.get_or_insert(self.time);
        self.add_pods(placement)
    }

    /// Adds replicas to the running attempt.
    pub fn grow(&mut self, placement: &Placement) -> Result<(), Corrupt> {
        // On an overlay network, the agents of the existing pods must learn where the new ones are.
        if self.workload.has_overlay() {
            for pod in self.workload.pods.iter().filter(|pod| pod.is_live()) {
                self.state.node_mut(pod.node)?.generation += 1;
                self.touched.occupied.insert(pod.node);
            }
        }
        self.add_pods(placement)
    }

    /// Stops some pods while the others keep running, or marks a replica for replacement.
    pub fn shrink(&mut self, eviction: &Eviction) -> Result<(), Corrupt> {
        self.record_eviction(eviction);
        if eviction.replace_within_seconds > 0 {
            let timeout_ms = i64::from(eviction.replace_within_seconds) * 1000;
            self.workload.replace_by = Some(self.time + timeout_ms);
        }
        let is_evicted = |pod: &Pod| eviction.pods.binary_search(&pod.index).is_ok();
        self.stop_pods(is_evicted)?;
        for index in &eviction.pods {
            if let Some(position) = self.workload.pods.position_of(*index) {
                self.workload.pods[position].dropped = true;
            }
        }
        // A pod that the workload has dropped leaves the list once it has ended. Some of these pods
        // may have ended already.
        let is_gone = |pod: &Pod| pod.dropped && !pod.is_live();
        self.workload.remember_runs(is_gone);
        self.workload.pods.edit(|pods| pods.retain(|pod| !is_gone(pod)));
        Ok(())
    }

    pub fn start_pod(&mut self, run: &PodRun) -> Result<(), Corrupt> {
        let position = self.position_of(run)?;
        self.workload.pods[position].started = true;
        self.workload.first_started_at.get_or_insert(self.time);
        if self.workload.stage == Stage::Placed {
            self.workload.running_since.get_or_insert(self.time);
        }
        Ok(())
    }

    pub fn update_pod(&mut self, update: &PodUpdated) -> Result<(), Corrupt> {
        let run = update.run.unwrap_or_default();
        let position = self.position_of(&run)?;
        if let Some(status) = &update.status
            && !status.fresh_start.is_empty()
        {
            let number = self.workload.pod_number(run.index);
            let explanation = format!("pod {number}: {}", status.fresh_start);
            self.workload.fresh_start = Some((self.time, explanation.into()));
        }
        let pod = &mut self.workload.pods[position];
        pod.status = update.status.clone().map(Box::new);
        self.state.node_mut(pod.node)?.report_revision += 1;
        Ok(())
    }

    pub fn end_pod(&mut self, ended: &PodEnded) -> Result<(), Corrupt> {
        let run = ended.run.unwrap_or_default();
        let position = self.position_of(&run)?;
        let pod = &self.workload.pods[position];
        let node = self.state.node_mut(pod.node)?;
        node.pods.remove(&(self.workload.id(), pod.index));
        node.generation += 1;
        self.touched.occupied.insert(node.id);
        if pod.is_charged() {
            self.update_usage(Amounts::ZERO, self.workload.charge_of(pod));
        }

        let pod = &mut self.workload.pods[position];
        pod.end = Some(Box::new(ended.end.clone().unwrap_or_default()));
        if pod.dropped {
            self.workload.remember_runs(|pod| pod.index == run.index);
            self.workload.pods.edit(|pods| pods.retain(|pod| pod.index != run.index));
        }
        Ok(())
    }

    fn add_pods(&mut self, placement: &Placement) -> Result<(), Corrupt> {
        let mut taken = Amounts::ZERO;
        let mut new_pods = Vec::with_capacity(placement.pods.len());
        for placed in &placement.pods {
            let pod = self.put_on_node(placed, placement.attempt)?;
            taken += self.workload.charge_of(&pod);
            new_pods.push(pod);
        }
        self.workload.pods.edit(|pods| {
            pods.reserve_exact(new_pods.len());
            pods.append(&mut new_pods);
            pods.sort_by_key(|pod| pod.index);
        });
        self.workload.last_attempt = placement.attempt;
        self.workload.pool = Some(PoolId(placement.pool_id));
        self.workload.topology_level = match placement.topology_level.as_str() {
            "" => None,
            level => Some(level.into()),
        };
        self.update_usage(taken, Amounts::ZERO);
        Ok(())
    }

    /// Registers a new pod with its node, and returns the pod.
    fn put_on_node(&mut self, placed: &PodPlacement, attempt: u32) -> Result<Pod, Corrupt> {
        let node = self.state.node_mut(NodeId(placed.node_id))?;
        node.pods.insert((self.workload.id(), placed.index));
        node.generation += 1;
        self.touched.occupied.insert(node.id);

        let uuid_of = |&number: &u32| {
            let uuid = node.gpu_uuids.get(number as usize);
            uuid.cloned().ok_or(Corrupt::Missing("GPU", number.into()))
        };
        let is_host_process =
            self.workload.spec_of(placed.index).is_some_and(|spec| spec.image.is_empty());
        Ok(Pod {
            index: placed.index,
            attempt,
            node: node.id,
            node_name: node.name.clone(),
            gpu_uuids: placed.gpus.iter().map(uuid_of).collect::<Result<_, _>>()?,
            simulated: node.inventory.simulated,
            shares_user: is_host_process
                && trust::shares_user(&node.inventory, &self.workload.creator_name),
            gpus: placed.gpus.clone(),
            gpu_charge: placed.gpu_charge,
            guest_of: if placed.guest_of == 0 { None } else { Some(WorkloadId(placed.guest_of)) },
            placed_at: self.time,
            imex_channel: placed.imex_channel,
            started: false,
            status: None,
            stopping: false,
            dropped: false,
            end: None,
        })
    }

    /// Tells the chosen pods to stop, and stops counting them against the project's quota.
    pub(super) fn stop_pods(&mut self, is_chosen: impl Fn(&Pod) -> bool) -> Result<(), Corrupt> {
        let mut released = Amounts::ZERO;
        for position in 0..self.workload.pods.len() {
            let pod = &self.workload.pods[position];
            if pod.is_charged() && is_chosen(pod) {
                released += self.workload.charge_of(pod);
                self.state.node_mut(pod.node)?.generation += 1;
                self.touched.occupied.insert(pod.node);
                self.workload.pods[position].stopping = true;
            }
        }
        self.update_usage(Amounts::ZERO, released);
        Ok(())
    }

    /// Finds where a run is in the workload's list of pods.
    fn position_of(&self, run: &PodRun) -> Result<usize, Corrupt> {
        let pods = &self.workload.pods;
        match pods.position_of(run.index) {
            Some(position) if pods[position].attempt == run.attempt => Ok(position),
            _ => Err(Corrupt::Missing("a pod of workload", run.workload_id)),
        }
    }

    fn update_usage(&mut self, taken: Amounts, released: Amounts) {
        if let Some(pool) = self.workload.pool
            && taken != released
        {
            let is_protected = !self.workload.shape().0.preemptible;
            let usage = self.state.usage.entry((pool, self.workload.project())).or_default();
            Arc::make_mut(usage).change(self.time, taken, released, is_protected);
        }
    }
}
