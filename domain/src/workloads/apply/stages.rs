//! The events that change a workload as a whole: its stage, its spec, and what is set aside for it.
//!
//! An event that the scheduler did not cause, and that changes what the scheduler could place, adds
//! one to `State::inputs`. That allows each waiting workload to try preempting again.

use std::sync::Arc;

use allot_bus_schemas::{
    Eviction, EvictionRule, Failure, LimitReached, Reservation, RoomHeld, WorkloadSubmitted,
};

use super::{Change, append_keeping_last};
use crate::{
    Corrupt, DepartmentId, NodeId, ProjectId, State, WorkloadId,
    workloads::{MAX_INTERRUPTIONS, PastEviction, Stage},
};

impl Change<'_> {
    pub fn evict(&mut self, eviction: &Eviction) -> Result<(), Corrupt> {
        self.record_eviction(eviction);
        self.workload.unready_since = None;
        if eviction.rule() == EvictionRule::Consolidation {
            self.workload.consolidated_at = Some(self.time);
        }
        if eviction.rule().is_preemption() {
            self.workload.preemptions += 1;
            let history = &mut self.workload.preemption_history;
            if history.for_this_attempt {
                history.losses += 1;
                history.last_loss_at = self.time;
            }
        }
        self.enter(Stage::Waiting)
    }

    pub fn retry(&mut self, failure: &Failure) -> Result<(), Corrupt> {
        self.state.inputs += 1;
        self.workload.retries += 1;
        self.workload.quick_retries = self.workload.quick_retries_at(self.time) + 1;
        self.workload.last_failure = Some(Arc::new(failure.clone()));
        if failure.pause_ms == 0 {
            return self.enter(Stage::Waiting);
        }
        self.enter(Stage::Held)?;
        self.workload.held_until = Some(self.time + i64::from(failure.pause_ms));
        Ok(())
    }

    pub fn fail(&mut self, failure: &Failure) -> Result<(), Corrupt> {
        self.workload.last_failure = Some(Arc::new(failure.clone()));
        self.finish(Stage::Failed)
    }

    pub fn complete(&mut self) -> Result<(), Corrupt> {
        self.finish(Stage::Completed)
    }

    pub fn suspend(&mut self) -> Result<(), Corrupt> {
        self.state.inputs += 1;
        self.enter(Stage::Suspended)
    }

    /// Suspends the workload, and resets its running time so that it can be resumed.
    pub fn stop_at_limit(&mut self, reached: &LimitReached) -> Result<(), Corrupt> {
        self.suspend()?;
        self.workload.stopped_by = reached.limit;
        self.workload.ran_ms = 0;
        Ok(())
    }

    pub fn resume(&mut self, trace_parent: &str) -> Result<(), Corrupt> {
        self.workload.set_trace_parent(trace_parent);
        self.release()
    }

    /// Lets the workload go on, because its dependencies have completed or its pause is over.
    pub fn release(&mut self) -> Result<(), Corrupt> {
        self.state.inputs += 1;
        self.enter(self.workload.starting_stage())
    }

    pub fn begin_deleting(&mut self) -> Result<(), Corrupt> {
        self.state.inputs += 1;
        self.enter(Stage::Deleting)
    }

    pub fn update(&mut self, new: &WorkloadSubmitted, trace_parent: &str) -> Result<(), Corrupt> {
        // The current number of replicas is kept, and does not fall back to the initial number.
        self.scale(self.workload.wanted_replicas())?;
        self.workload.submitted = Arc::new(new.clone());
        self.workload.set_trace_parent(trace_parent);
        Ok(())
    }

    pub fn scale(&mut self, replicas: u32) -> Result<(), Corrupt> {
        if let Some(set) = &mut self.workload.set {
            set.scaled_to = Some(replicas);
        }
        Ok(())
    }

    /// Sets aside the capacity on which the workload will start once the pods that use it now have
    /// stopped.
    pub fn hold_capacity(&mut self, held: &RoomHeld) -> Result<(), Corrupt> {
        self.workload.held_placement = held.placement.clone().map(Arc::new);
        if held.evicts {
            self.workload.preemption_history.last = Some((self.state.inputs, self.time));
            self.workload.preemption_history.for_this_attempt = true;
        }
        Ok(())
    }

    pub fn release_capacity(&mut self) -> Result<(), Corrupt> {
        self.workload.held_placement = None;
        Ok(())
    }

    pub fn reserve_nodes(&mut self, reservation: &Reservation) -> Result<(), Corrupt> {
        self.workload.reservation = Some(Arc::new(reservation.clone()));
        Ok(())
    }

    pub fn end_reservation(&mut self) -> Result<(), Corrupt> {
        self.workload.reservation = None;
        Ok(())
    }

    /// Moves the workload to a new stage. It gives up everything that it had in the old one: its
    /// pods are told to stop, and its held capacity and reserved nodes are released.
    pub(super) fn enter(&mut self, stage: Stage) -> Result<(), Corrupt> {
        self.stop_pods(|_| true)?;
        let workload = &mut *self.workload;
        workload.waited_ms = workload.waited_until(self.time);
        workload.waiting_since = self.time;
        if let Some(running_since) = workload.running_since.take() {
            workload.ran_ms += self.time - running_since;
        }
        workload.stage = stage;
        workload.stopped_by = 0;
        workload.held_until = None;
        // The initialization timeout keeps running across retries.
        if !matches!(stage, Stage::Waiting | Stage::Held | Stage::Placed) {
            workload.unready_since = None;
        }
        workload.held_placement = None;
        workload.reservation = None;
        if stage != Stage::Placed {
            workload.preemption_history.for_this_attempt = false;
        }
        Ok(())
    }

    fn finish(&mut self, stage: Stage) -> Result<(), Corrupt> {
        self.state.inputs += 1;
        self.workload.finished_at = Some(self.time);
        // A sweep's run or an inference replica leaves the state together with its parent workload,
        // so it is not listed by itself.
        if self.workload.member_of.is_none() {
            let finished = self.state.finished.entry(self.workload.cluster).or_default();
            finished.insert((self.time, self.workload.id()));
        }
        self.enter(stage)
    }

    /// Remembers an eviction, with the names that its ids stand for now.
    pub(super) fn record_eviction(&mut self, eviction: &Eviction) {
        if eviction.rule() == EvictionRule::Interrupted {
            append_keeping_last(&mut self.workload.interrupted_at, [self.time], MAX_INTERRUPTIONS);
        }
        let state = &*self.state;
        let preemptor = state.workloads.get(&WorkloadId(eviction.for_workload_id));
        let cause = if let Some(preemptor) = preemptor {
            state.full_name(preemptor)
        } else if let Some(node) = state.nodes.get(&NodeId(eviction.node_id)) {
            node.name.to_string()
        } else {
            String::new()
        };
        let queue = eviction.excess.and_then(|excess| describe_queue(state, excess.queue_id));
        self.workload.last_eviction = Some(Arc::new(PastEviction {
            time: self.time,
            eviction: eviction.clone(),
            cause,
            for_project: preemptor.map(|preemptor| preemptor.project()),
            queue: queue.unwrap_or_default(),
        }));
    }
}

fn describe_queue(state: &State, id: u64) -> Option<String> {
    if let Some(project) = state.projects.get(&ProjectId(id)) {
        return Some(format!("project {}", project.name));
    }
    let department = state.departments.get(&DepartmentId(id))?;
    Some(format!("department {}", department.name))
}
