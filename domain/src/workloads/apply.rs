//! Folds the events of workloads into the state.

use std::sync::{Arc, LazyLock};

use allot_bus_schemas::{
    Actor, EntityType, Eviction, EvictionRule, MemberAdded, Placement, PodEnd, PodRun,
    WorkloadSubmitted, change::Kind,
};

use super::{
    EARLIER_PODS_KEPT, INTERRUPTIONS_KEPT, Membership, PastEviction, Pod, Stage, Workload,
    relatives,
};
use crate::{
    Amounts, ClusterId, Corrupt, DepartmentId, NodeId, PoolId, ProjectId, State, Time, Touched,
    WorkloadId, entity_of,
};

pub(crate) fn apply(
    state: &mut State,
    kind: &Kind,
    (actor, trace_parent): (Actor, &str),
    time: Time,
    touched: &mut Touched,
) -> Result<(), Corrupt> {
    let id = WorkloadId(entity_of(kind).1);
    touched.workloads.insert(id);
    state.inputs += u64::from(is_input(kind));
    match kind {
        Kind::WorkloadSubmitted(submitted) => add(state, submitted, actor, time)?,
        Kind::MemberAdded(added) => add_member(state, *added, time)?,
        Kind::WorkloadDeleted(_) | Kind::WorkloadRetired(_) => return remove(state, id, touched),
        _ => {
            // Taken out for the time being, so that it and the rest of the state can both be changed.
            let slot = state.workloads.get_mut(&id).ok_or(Corrupt::Missing("workload", id.0))?;
            let mut workload = std::mem::replace(slot, EMPTY.clone());
            if let Some(old) = workload.deadline() {
                state.deadlines.remove(&(old, id));
            }
            let outcome =
                Change { state, workload: Arc::make_mut(&mut workload), time, touched }.apply(kind);
            state.deadlines.extend(workload.deadline().map(|new| (new, id)));
            state.workloads.insert(id, workload);
            outcome?
        }
    }
    if matches!(
        kind,
        Kind::WorkloadSubmitted(_) | Kind::WorkloadResumed(_) | Kind::WorkloadUpdated(_)
    ) {
        let trace_parent = (!trace_parent.is_empty()).then(|| trace_parent.into());
        state
            .workloads
            .get_mut(&id)
            .into_iter()
            .for_each(|own| Arc::make_mut(own).trace_parent = trace_parent.clone());
    }
    relatives::tell(state, id, touched)
}

static EMPTY: LazyLock<Arc<Workload>> = LazyLock::new(Arc::default);

fn is_input(kind: &Kind) -> bool {
    matches!(
        kind,
        Kind::WorkloadSubmitted(_)
            | Kind::MemberAdded(_)
            | Kind::WorkloadReleased(_)
            | Kind::WorkloadCompleted(_)
            | Kind::WorkloadFailed(_)
            | Kind::WorkloadRetried(_)
            | Kind::WorkloadSuspended(_)
            | Kind::LimitReached(_)
            | Kind::WorkloadResumed(_)
            | Kind::WorkloadDeleting(_)
            | Kind::WorkloadDeleted(_)
    )
}

fn add(
    state: &mut State,
    submitted: &WorkloadSubmitted,
    creator: Actor,
    time: Time,
) -> Result<(), Corrupt> {
    let project = state.projects.get(&ProjectId(submitted.project_id));
    let mut workload = Workload {
        id: WorkloadId(submitted.id),
        project: ProjectId(submitted.project_id),
        cluster: ClusterId(
            project.ok_or(Corrupt::Missing("project", submitted.project_id))?.cluster_id,
        ),
        submitted: Arc::new(submitted.clone()),
        creator,
        creator_name: state.name_of(creator),
        submitted_at: time,
        waiting_since: time,
        set: submitted.is_set.then(Box::default),
        awaited: submitted.awaited.values().copied().map(WorkloadId).collect(),
        ..Workload::clone(&EMPTY)
    };
    workload.stage = workload.stage_to_go_on_in();
    relatives::enlist(state, &workload);
    state.claim_name(EntityType::Workload, submitted.project_id, &submitted.name, submitted.id);
    state.workloads.insert(workload.id(), Arc::new(workload));
    Ok(())
}

fn add_member(state: &mut State, added: MemberAdded, time: Time) -> Result<(), Corrupt> {
    let set = state.workload(WorkloadId(added.set_id))?;
    let member = Workload {
        id: WorkloadId(added.id),
        project: set.project,
        cluster: set.cluster,
        submitted: Arc::new(WorkloadSubmitted {
            id: added.id,
            is_set: false,
            ..WorkloadSubmitted::clone(&set.submitted)
        }),
        creator: set.creator,
        creator_name: set.creator_name.clone(),
        member_of: Some(Membership { set: set.id, number: added.number }),
        submitted_at: time,
        waiting_since: time,
        ..Workload::clone(&EMPTY)
    };
    state.claim_id(added.id);
    state.workloads.insert(member.id(), Arc::new(member));
    Ok(())
}

/// A set's members go with it.
pub(crate) fn remove(
    state: &mut State,
    id: WorkloadId,
    touched: &mut Touched,
) -> Result<(), Corrupt> {
    touched.workloads.insert(id);
    let gone = state.workloads.remove(&id).ok_or(Corrupt::Missing("workload", id.0))?;
    if gone.member_of.is_none() {
        state.names.remove(EntityType::Workload, gone.project().0, gone.name());
    }
    if let Some(time) = gone.deadline() {
        state.deadlines.remove(&(time, id));
    }
    if let Some((time, finished)) = gone.finished_at.zip(state.finished.get_mut(&gone.cluster)) {
        finished.remove(&(time, id));
    }
    relatives::part_from(state, &gone, touched);
    gone.set
        .iter()
        .flat_map(|set| set.members.values())
        .try_for_each(|member| remove(state, *member, touched))
}

impl Workload {
    fn stage_to_go_on_in(&self) -> Stage {
        match self.set {
            _ if !self.awaited.is_empty() => Stage::Held,
            Some(_) => Stage::Supervising,
            None => Stage::Waiting,
        }
    }
}

fn keep_last<T>(kept: &mut Vec<T>, more: impl IntoIterator<Item = T>, most: usize) {
    kept.extend(more);
    kept.drain(..kept.len().saturating_sub(most));
}

struct Change<'a> {
    state: &'a mut State,
    workload: &'a mut Workload,
    time: Time,
    touched: &'a mut Touched,
}

impl Change<'_> {
    fn apply(mut self, kind: &Kind) -> Result<(), Corrupt> {
        match kind {
            Kind::WorkloadPlaced(placement) => {
                self.workload.remember_runs(|_| true);
                let Workload { pods, earlier_pods, .. } = &mut *self.workload;
                keep_last(earlier_pods, pods.drain(..).take(EARLIER_PODS_KEPT), EARLIER_PODS_KEPT);
                self.workload.placed_at = self.time;
                self.enter(Stage::Placed)?;
                self.workload.unready_since.get_or_insert(self.time);
                self.add_pods(placement)?;
            }
            Kind::WorkloadGrown(placement) => {
                if self.workload.has_overlay() {
                    for pod in self.workload.pods.iter().filter(|pod| pod.is_live()) {
                        self.state.node_mut(pod.node)?.generation += 1;
                        self.touched.occupied.insert(pod.node);
                    }
                }
                self.add_pods(placement)?
            }
            Kind::PodStarted(run) => {
                let place = self.place_of(run)?;
                self.workload.pods[place].started = true;
                self.workload.first_started_at.get_or_insert(self.time);
                if self.workload.stage == Stage::Placed {
                    self.workload.running_since.get_or_insert(self.time);
                }
            }
            Kind::PodUpdated(update) => {
                let place = self.place_of(&update.run.unwrap_or_default())?;
                if let Some(status) =
                    update.status.as_ref().filter(|status| !status.fresh_start.is_empty())
                {
                    let number = self.workload.pod_number(self.workload.pods[place].index);
                    self.workload.fresh_start =
                        Some((self.time, format!("pod {number}: {}", status.fresh_start).into()));
                }
                self.workload.pods[place].status = update.status.clone().map(Box::new);
                self.state.node_mut(self.workload.pods[place].node)?.report_revision += 1;
            }
            Kind::PodEnded(ended) => {
                self.end_pod(&ended.run.unwrap_or_default(), ended.end.clone().unwrap_or_default())?
            }
            Kind::WorkloadEvicted(eviction) => self.evict(eviction)?,
            Kind::WorkloadShrunk(eviction) => {
                self.note(eviction);
                if eviction.replace_within_seconds > 0 {
                    self.workload.replace_by =
                        Some(self.time + i64::from(eviction.replace_within_seconds) * 1000);
                }
                let leaves = |pod: &Pod| eviction.pods.binary_search(&pod.index).is_ok();
                self.stop_pods(leaves)?;
                self.workload
                    .pods
                    .iter_mut()
                    .filter(|pod| leaves(pod))
                    .for_each(|pod| pod.dropped = true);
                self.workload.remember_runs(|pod| pod.dropped && !pod.is_live());
                self.workload.pods.retain(|pod| pod.is_live() || !pod.dropped);
            }
            Kind::WorkloadRetried(failure) => {
                self.workload.retries += 1;
                self.workload.quick_retries = self.workload.quick_retries_at(self.time) + 1;
                self.workload.last_failure = Some(Arc::new(failure.clone()));
                self.enter(if failure.pause_ms > 0 { Stage::Held } else { Stage::Waiting })?;
                self.workload.held_until =
                    (failure.pause_ms > 0).then(|| self.time + i64::from(failure.pause_ms));
            }
            Kind::WorkloadFailed(failure) => {
                self.workload.last_failure = Some(Arc::new(failure.clone()));
                self.finish(Stage::Failed)?;
            }
            Kind::WorkloadCompleted(_) => self.finish(Stage::Completed)?,
            Kind::WorkloadSuspended(_) => self.enter(Stage::Suspended)?,
            Kind::LimitReached(reached) => {
                self.enter(Stage::Suspended)?;
                (self.workload.stopped_by, self.workload.ran) = (reached.limit, 0);
            }
            Kind::WorkloadResumed(_) | Kind::WorkloadReleased(_) => {
                self.enter(self.workload.stage_to_go_on_in())?
            }
            Kind::WorkloadUpdated(submitted) => {
                let replicas = self.workload.wanted_replicas();
                self.workload.set.iter_mut().for_each(|set| set.scaled_to = Some(replicas));
                self.workload.submitted = Arc::new(WorkloadSubmitted::clone(submitted));
            }
            Kind::WorkloadScaled(scale) => {
                self.workload.set.iter_mut().for_each(|set| set.scaled_to = Some(scale.replicas))
            }
            Kind::WorkloadDeleting(_) => self.enter(Stage::Deleting)?,
            Kind::RoomHeld(held) => {
                self.workload.room = held.placement.clone().map(Arc::new);
                if held.evicts {
                    self.workload.room_making.last = Some((self.state.inputs, self.time));
                    self.workload.room_making.for_this_attempt = true;
                }
            }
            Kind::RoomReleased(_) => self.workload.room = None,
            Kind::NodesReserved(reservation) => {
                self.workload.reservation = Some(Arc::new(reservation.clone()))
            }
            Kind::ReservationEnded(_) => self.workload.reservation = None,
            _ => return Err(Corrupt::UnknownKind),
        }
        // Only a replica has a deadline for it, and finding a large gang's phase takes long.
        if self.workload.member_of.is_none() || self.workload.is_ready() {
            self.workload.unready_since = None;
        }
        Ok(())
    }

    /// Whatever the workload held in its old stage, it lets go of.
    fn enter(&mut self, stage: Stage) -> Result<(), Corrupt> {
        self.stop_pods(|_| true)?;
        let workload = &mut *self.workload;
        workload.waited = workload.waited_until(self.time);
        workload.waiting_since = self.time;
        workload.ran += workload.running_since.take().map_or(0, |since| self.time - since);
        (workload.stage, workload.stopped_by, workload.held_until) = (stage, 0, None);
        workload
            .unready_since
            .take_if(|_| !matches!(stage, Stage::Waiting | Stage::Held | Stage::Placed));
        workload.room = None;
        workload.reservation = None;
        workload.room_making.for_this_attempt &= stage == Stage::Placed;
        Ok(())
    }

    fn finish(&mut self, stage: Stage) -> Result<(), Corrupt> {
        self.workload.finished_at = Some(self.time);
        if self.workload.member_of.is_none() {
            self.state
                .finished
                .entry(self.workload.cluster)
                .or_default()
                .insert((self.time, self.workload.id()));
        }
        self.enter(stage)
    }

    fn evict(&mut self, eviction: &Eviction) -> Result<(), Corrupt> {
        self.note(eviction);
        self.workload.unready_since = None;
        if eviction.rule() == EvictionRule::Consolidation {
            self.workload.consolidated_at = Some(self.time);
        }
        if eviction.rule().is_preemption() {
            self.workload.preemptions += 1;
            let making = &mut self.workload.room_making;
            if making.for_this_attempt {
                making.losses += 1;
                making.last_loss_at = self.time;
            }
        }
        self.enter(Stage::Waiting)
    }

    fn note(&mut self, eviction: &Eviction) {
        if eviction.rule() == EvictionRule::Interrupted {
            keep_last(&mut self.workload.interrupted_at, [self.time], INTERRUPTIONS_KEPT);
        }
        let state = &*self.state;
        let taker = state
            .workloads
            .get(&WorkloadId(eviction.for_workload_id))
            .map(|taker| state.full_name(taker));
        let node = || state.nodes.get(&NodeId(eviction.node_id)).map(|node| node.name.to_string());
        let queue = eviction.excess.and_then(|excess| {
            let project = state
                .projects
                .get(&ProjectId(excess.queue_id))
                .map(|project| format!("project {}", project.name));
            project.or_else(|| {
                Some(format!(
                    "department {}",
                    state.departments.get(&DepartmentId(excess.queue_id))?.name
                ))
            })
        });
        self.workload.last_eviction = Some(Arc::new(PastEviction {
            time: self.time,
            eviction: eviction.clone(),
            cause: taker.or_else(node).unwrap_or_default(),
            for_project: state
                .workloads
                .get(&WorkloadId(eviction.for_workload_id))
                .map(|taker| taker.project()),
            queue: queue.unwrap_or_default(),
        }));
    }

    fn add_pods(&mut self, placement: &Placement) -> Result<(), Corrupt> {
        let mut taken = Amounts::ZERO;
        self.workload.pods.reserve_exact(placement.pods.len());
        for placed in &placement.pods {
            let node = self.state.node_mut(NodeId(placed.node_id))?;
            node.pods.insert((self.workload.id(), placed.index));
            node.generation += 1;
            self.touched.occupied.insert(node.id);
            let uuid = |gpu: &u32| {
                node.gpu_uuids
                    .get(*gpu as usize)
                    .cloned()
                    .ok_or(Corrupt::Missing("GPU", (*gpu).into()))
            };
            let pod = Pod {
                index: placed.index,
                attempt: placement.attempt,
                node: node.id,
                node_name: node.name.clone(),
                gpu_uuids: placed.gpus.iter().map(uuid).collect::<Result<_, _>>()?,
                simulated: node.inventory.simulated,
                shares_user: super::trust::shares_user(
                    &node.inventory,
                    &self.workload.creator_name,
                ) && self
                    .workload
                    .spec_of(placed.index)
                    .is_some_and(|spec| spec.image.is_empty()),
                gpus: placed.gpus.clone(),
                gpu_charge: placed.gpu_charge,
                guest_of: (placed.guest_of != 0).then_some(WorkloadId(placed.guest_of)),
                placed_at: self.time,
                imex_channel: placed.imex_channel,
                started: false,
                status: None,
                stopping: false,
                dropped: false,
                end: None,
            };
            taken += self.workload.charge_of(&pod);
            self.workload.pods.push(pod);
        }
        self.workload.pods.sort_by_key(|pod| pod.index);
        self.workload.last_attempt = placement.attempt;
        self.workload.pool = Some(PoolId(placement.pool_id));
        self.workload.topology_level = Some(placement.topology_level.as_str())
            .filter(|level| !level.is_empty())
            .map(Arc::from);
        self.account(taken, Amounts::ZERO);
        Ok(())
    }

    fn stop_pods(&mut self, chosen: impl Fn(&Pod) -> bool) -> Result<(), Corrupt> {
        let mut released = Amounts::ZERO;
        for place in 0..self.workload.pods.len() {
            let pod = &self.workload.pods[place];
            if pod.is_held() && chosen(pod) {
                released += self.workload.charge_of(pod);
                self.state.node_mut(pod.node)?.generation += 1;
                self.touched.occupied.insert(pod.node);
                self.workload.pods[place].stopping = true;
            }
        }
        self.account(Amounts::ZERO, released);
        Ok(())
    }

    fn end_pod(&mut self, run: &PodRun, end: PodEnd) -> Result<(), Corrupt> {
        let place = self.place_of(run)?;
        let pod = &self.workload.pods[place];
        let node = self.state.node_mut(pod.node)?;
        node.pods.remove(&(self.workload.id(), pod.index));
        node.generation += 1;
        self.touched.occupied.insert(node.id);
        if pod.is_held() {
            self.account(Amounts::ZERO, self.workload.charge_of(pod));
        }
        self.workload.pods[place].end = Some(Box::new(end));
        if self.workload.pods[place].dropped {
            self.workload.remember_runs(|pod| pod.index == run.index);
            self.workload.pods.remove(place);
        }
        Ok(())
    }

    fn place_of(&self, run: &PodRun) -> Result<usize, Corrupt> {
        let found = self
            .workload
            .pods
            .binary_search_by_key(&(run.index, run.attempt), |pod| (pod.index, pod.attempt));
        found.map_err(|_| Corrupt::Missing("a pod of workload", run.workload_id))
    }

    fn account(&mut self, taken: Amounts, released: Amounts) {
        if let Some(pool) = self.workload.pool.filter(|_| taken != released) {
            let usage = self.state.usage.entry((pool, self.workload.project())).or_default();
            Arc::make_mut(usage).change(
                self.time,
                taken,
                released,
                !self.workload.shape().0.preemptible,
            );
        }
    }
}
