//! Turns a cluster's history into the steps of a scenario.
//!
//! The recorder keeps what people and machines did: submissions, quota changes, node failures. It
//! drops what the scheduler decided, since a rerun decides that again. It replays the log from the
//! first event, so that it knows the state when the recorded period begins. It recreates that state
//! as the first steps, and then translates each further event. A workload's run time is the total
//! time for which it was placed. A workload that had not ended when the history ends runs forever.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ApplyCluster, ApplyDepartment, ApplyProject, ApplyTopology, DEFAULT, EntityType, EvictionRule,
    HistoryEntry, LabelNode, Limit, Moment, Named, Refusal, SubmitWorkload, TaintNode,
    WorkloadKind, WorkloadName, WorkloadSpec, action::Kind as Action, change::Kind, moment,
};
use allot_domain::{
    ClusterId, Corrupt, DepartmentId, NodeId, PoolId, ProjectId, State, Time, TopologyId, Touched,
    WorkloadId, entity_of,
    nodes::Node,
    workloads::{Stage, Workload},
};
use allot_projections::views::{by_pool_name, department_name, pool_names};

use crate::step::{Change, Step};

pub struct Recording {
    /// When the recorded period began, in milliseconds since the Unix epoch.
    pub start: Time,
    pub length: Time,
    pub steps: Vec<Step>,
}

/// A workload whose run time is not yet known.
struct UnfinishedRun {
    /// The index of the step that submits it.
    step: usize,
    /// How long it has been placed during the period, not counting its current attempt.
    time_placed: Time,
}

pub struct Recorder {
    /// The name of the cluster to record. The scenario calls it `default`.
    cluster: String,
    since: Option<moment::Kind>,
    state: State,
    /// This is `None` until the recorded period begins.
    start: Option<Time>,
    now: Time,
    steps: Vec<Step>,
    unfinished: BTreeMap<WorkloadId, UnfinishedRun>,
}

impl Recorder {
    pub fn new(cluster: &str, since: Option<Moment>) -> Self {
        Self {
            cluster: if cluster.is_empty() { DEFAULT } else { cluster }.to_owned(),
            since: since.and_then(|since| since.kind),
            state: State::default(),
            start: None,
            now: 0,
            steps: Vec::new(),
            unfinished: BTreeMap::new(),
        }
    }

    /// Takes the next entry. The recorder must be given every entry of the history, in order, with
    /// its event.
    pub fn record(&mut self, entry: &HistoryEntry) -> Result<(), Refusal> {
        let event = entry.event.as_ref().ok_or(Corrupt::UnknownKind)?;
        let kind = event.change.as_ref().and_then(|change| change.kind.as_ref());
        let kind = kind.ok_or(Corrupt::UnknownKind)?;
        if self.start.is_none()
            && let Some(start) = self.period_start(entry)
        {
            self.begin(start);
        }
        self.now = entry.time;
        let before = self.state.clone();
        self.state.apply(event, entry.time, &mut Touched::default())?;
        if self.start.is_some() && entry.cluster() == self.cluster {
            self.translate(&before, kind);
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Recording, Refusal> {
        let Some(start) = self.start else {
            return Err(Refusal::invalid(
                "nothing has happened since then; give an earlier --since",
            ));
        };
        Ok(Recording { start, length: self.now - start, steps: self.steps })
    }

    /// Returns when the period begins, or `None` if `entry` is still before it. The period never
    /// begins before the log does.
    fn period_start(&self, entry: &HistoryEntry) -> Option<Time> {
        match self.since {
            Some(moment::Kind::Position(position)) if entry.position < position => None,
            Some(moment::Kind::Time(time)) if entry.time < time => None,
            Some(moment::Kind::Time(time)) if entry.position > 1 => Some(time),
            _ => Some(entry.time),
        }
    }

    /// Adds the steps that recreate the cluster as it is at the start of the period.
    fn begin(&mut self, start: Time) {
        self.start = Some(start);
        self.now = start;
        let state = self.state.clone();
        // If the cluster does not exist yet, the default id matches nothing.
        let cluster = state.find_cluster(&self.cluster).unwrap_or_default();
        let ids = (state.clusters.keys().map(|id| id.0))
            .chain(state.topologies.keys().map(|id| id.0))
            .chain(state.pools.keys().map(|id| id.0))
            .chain(state.departments.keys().map(|id| id.0))
            .chain(state.projects.keys().map(|id| id.0));
        for id in ids {
            if let Some((_, scope)) = state.permission_scope_of(id)
                && state.place_or_account(scope).cluster == cluster.0
                && let Some(action) = definition(&state, id)
            {
                self.act(action);
            }
        }
        for node in state.nodes.values().filter(|node| node.cluster == cluster) {
            self.translate_node_change(&Node::default(), node);
        }

        let workloads_in = |stage| {
            state.workloads.values().filter(move |workload| {
                workload.stage == stage && workload.cluster == cluster && workload.set.is_none()
            })
        };
        for workload in workloads_in(Stage::Placed) {
            self.submit(workload);
        }
        // The others arrive a millisecond later, so that the running workloads are placed first.
        self.now = start + 1;
        for workload in workloads_in(Stage::Waiting) {
            self.submit(workload);
        }
        for workload in workloads_in(Stage::Suspended) {
            self.submit(workload);
            self.act(Action::SuspendWorkload(self.name_of(workload)));
        }
    }

    /// Adds the steps for one event, which has already been applied to `self.state`.
    fn translate(&mut self, before: &State, kind: &Kind) {
        let (entity_type, id) = entity_of(kind);
        match kind {
            Kind::Resealed(_)
            | Kind::AssetCreated(_)
            | Kind::AssetUpdated(_)
            | Kind::AssetDeleted(_) => {}
            _ if entity_type == EntityType::Workload => {
                self.translate_workload(before, WorkloadId(id), kind)
            }
            _ if entity_type == EntityType::Node => self.translate_node(before, NodeId(id)),
            Kind::NodePoolDeleted(_) => {
                let name = before.pool_name(PoolId(id)).to_owned();
                self.act(Action::DeleteNodePool(Named { name }));
            }
            // The project is kept so that the results include it, but it loses its quota.
            Kind::ProjectDeleted(_) => {
                if let Some(Action::ApplyProject(project)) = definition(before, id) {
                    self.act(Action::ApplyProject(ApplyProject {
                        quota: BTreeMap::new(),
                        ..project
                    }));
                }
            }
            _ => {
                if let Some(action) = definition(&self.state, id) {
                    self.act(action);
                }
            }
        }
    }

    fn translate_node(&mut self, before: &State, id: NodeId) {
        // A node that has just been enrolled has no hardware yet. It joins when its agent reports.
        let Some(old) = before.nodes.get(&id) else { return };
        match self.state.nodes.get(&id).cloned() {
            Some(new) => self.translate_node_change(old, &new),
            None => {
                self.push(Change::NodeDown(old.name.to_string()));
                self.act(Action::DeleteNode(Named { name: old.name.to_string() }));
            }
        }
    }

    fn translate_node_change(&mut self, old: &Node, new: &Node) {
        let name = || new.name.to_string();
        let joins = old.inventory != new.inventory;
        if joins {
            self.push(Change::NodeJoins(name(), (*new.inventory).clone()));
        } else if new.inventory.cpu_millicores == 0 {
            // The node's agent has not reported yet, so the scenario does not have the node.
            return;
        }
        // A node joins ready, uncordoned, and without labels or taints. So on joining, each of
        // those that differs is set again.
        if old.ready != new.ready || (joins && !new.ready) {
            self.push(if new.ready { Change::NodeUp(name()) } else { Change::NodeSilent(name()) });
        }
        if old.cordoned != new.cordoned || (joins && new.cordoned) {
            let node = Named { name: name() };
            self.act(if new.cordoned {
                Action::CordonNode(node)
            } else {
                Action::UncordonNode(node)
            });
        }
        if old.set_labels != new.set_labels || (joins && !new.set_labels.is_empty()) {
            let set = (*new.set_labels).clone();
            let remove =
                old.set_labels.keys().filter(|key| !set.contains_key(*key)).cloned().collect();
            self.act(Action::LabelNode(LabelNode { name: name(), set, remove }));
        }
        if old.taints != new.taints || (joins && !new.taints.is_empty()) {
            let set = (*new.taints).clone();
            let remove = old.taints.iter().map(|taint| taint.key.clone()).collect();
            self.act(Action::TaintNode(TaintNode { name: name(), set, remove }));
        }
    }

    fn translate_workload(&mut self, before: &State, id: WorkloadId, kind: &Kind) {
        let old = before.workloads.get(&id);
        if let Some(old) = old
            && is_schedulable(old)
        {
            return self.translate_submitted_workload(before, old, kind);
        }
        // Deleting a set (a sweep or an inference workload) deletes its members, which have no
        // events of their own for that.
        if let (Some(set), Kind::WorkloadDeleted(_)) = (old, kind) {
            for member in before.members(set) {
                self.translate_workload(before, member.id(), kind);
            }
        }
        if let Some(new) = self.state.workloads.get(&id).cloned()
            && is_schedulable(&new)
            && new.stage == Stage::Waiting
        {
            self.submit(&new);
        }
    }

    /// Translates an event about a workload that the scenario has already submitted.
    fn translate_submitted_workload(&mut self, before: &State, old: &Workload, kind: &Kind) {
        let id = old.id();
        let was_placed = old.stage == Stage::Placed;
        let is_placed = self.state.workloads.get(&id).is_some_and(|new| new.stage == Stage::Placed);
        if was_placed
            && !is_placed
            && let Some(run) = self.unfinished.get_mut(&id)
        {
            run.time_placed += self.now - old.placed_at.max(self.start.unwrap_or_default());
        }
        match kind {
            Kind::WorkloadEvicted(eviction) | Kind::WorkloadShrunk(eviction) => {
                let node = before.nodes.get(&NodeId(eviction.node_id));
                let name = || node.map(|node| node.name.to_string()).unwrap_or_default();
                match eviction.rule() {
                    EvictionRule::NodeLost => self.push(Change::NodeDown(name())),
                    EvictionRule::NodeDrained => {
                        self.act(Action::DrainNode(Named { name: name() }))
                    }
                    // All other evictions were the scheduler's decisions.
                    _ => {}
                }
            }
            // A simulated GPU is never idle, so the rerun would not reach this limit by itself.
            Kind::LimitReached(reached) if reached.limit() == Limit::IdleGpu => {
                self.act(Action::SuspendWorkload(self.name_of(old)))
            }
            Kind::WorkloadSuspended(_) => self.act(Action::SuspendWorkload(self.name_of(old))),
            Kind::WorkloadResumed(_) => self.act(Action::ResumeWorkload(self.name_of(old))),
            Kind::WorkloadDeleting(_) | Kind::WorkloadDeleted(_) if !was_placed => {
                // The user withdrew it while it was waiting, so its run time is unknown.
                let was_unfinished = self.unfinished.remove(&id).is_some();
                if was_unfinished {
                    self.act(Action::DeleteWorkload(self.name_of(old)));
                }
            }
            Kind::WorkloadCompleted(_)
            | Kind::WorkloadFailed(_)
            | Kind::WorkloadDeleting(_)
            | Kind::WorkloadDeleted(_) => {
                if let Some(run) = self.unfinished.remove(&id)
                    && let Change::Act { run_times, .. } = &mut self.steps[run.step].change
                {
                    run_times.push(run.time_placed);
                }
            }
            _ => {}
        }
    }

    fn submit(&mut self, workload: &Workload) {
        let submitted = &workload.submitted;
        let WorkloadName { project, name } = self.name_of(workload);
        let mut submit = SubmitWorkload {
            kind: submitted.kind,
            name,
            project,
            spec: submitted.spec.clone(),
            master_spec: submitted.master_spec.clone(),
            leader_spec: submitted.leader_spec.clone(),
            source_kind: submitted.source_kind.clone(),
            ..SubmitWorkload::default()
        };
        // One replica of a model that spans nodes is scheduled as a gang.
        if submit.leader_spec.is_some() {
            submit.set_kind(WorkloadKind::Distributed);
        }
        // If the pools came from the project, the rerun takes them from the project again, since
        // the user's changes may give it different ones.
        if let Some(spec) = &mut submit.spec
            && workload.shape().0.pool_ids == self.default_pool_ids(workload)
        {
            spec.node_pools.clear();
        }
        let specs = [&mut submit.spec, &mut submit.master_spec, &mut submit.leader_spec];
        for spec in specs.into_iter().flatten() {
            strip_for_rerun(spec);
        }
        self.unfinished
            .insert(workload.id(), UnfinishedRun { step: self.steps.len(), time_placed: 0 });
        self.act(Action::SubmitWorkload(Box::new(submit)));
    }

    /// Returns the pools that the workload would have if it had named none.
    fn default_pool_ids(&self, workload: &Workload) -> Vec<u64> {
        match self.state.projects.get(&workload.project()) {
            Some(project) if !project.default_pool_ids.is_empty() => {
                project.default_pool_ids.clone()
            }
            _ => vec![self.state.default_pool(workload.cluster).0],
        }
    }

    /// Names a workload after its id. Its real name may have been reused, and in the rerun the two
    /// workloads may overlap.
    fn name_of(&self, workload: &Workload) -> WorkloadName {
        WorkloadName {
            project: self.state.project_name(workload.project()).to_owned(),
            name: format!("workload-{}", workload.id().0),
        }
    }

    fn act(&mut self, action: Action) {
        self.push(Change::act(action));
    }

    fn push(&mut self, change: Change) {
        self.steps.push(Step { at: self.now - self.start.unwrap_or_default(), change, line: None });
    }
}

/// Returns whether a workload has reached the scheduler. A set (a sweep or an inference workload)
/// never does, although its jobs or replicas do. Neither does a workload that is still held back
/// before its first attempt, or that waits for other workloads.
fn is_schedulable(workload: &Workload) -> bool {
    workload.set.is_none()
        && workload.awaited.is_empty()
        && (workload.stage != Stage::Held || workload.retries > 0)
}

/// Removes the parts of a spec that a rerun cannot honor, or must not repeat.
fn strip_for_rerun(spec: &mut WorkloadSpec) {
    // A rerun has no policies, assets or secrets, and only one user. As a result, it does not keep
    // a pod to the nodes that have its volumes or allow its privileges.
    spec.environment_variables.clear();
    spec.image_pull_secrets.clear();
    spec.storage = None;
    spec.security = None;
    spec.termination_grace_period_seconds = None;

    // These would start, repeat or delete workloads, and the recording already has those steps.
    spec.after.clear();
    spec.completions = None;
    spec.parallelism = None;
    spec.set_restart_policy(Default::default());
    spec.autoscaling = None;
    spec.serving_port = None;
    spec.serving_configuration = None;
    spec.auto_deletion_time_after_completion_seconds = None;
    spec.exposed_urls.clear();
}

/// Returns the action that would create the cluster, topology, pool, department or project with
/// this id as it is in `state`. For any other id it returns `None`.
fn definition(state: &State, id: u64) -> Option<Action> {
    if let Some(project) = state.projects.get(&ProjectId(id)) {
        return Some(Action::ApplyProject(ApplyProject {
            name: project.name.clone(),
            department: department_name(state, project.department_id),
            quota: by_pool_name(state, &project.quota),
            default_node_pools: pool_names(state, &project.default_pool_ids),
            allow: project.allow.clone(),
            scheduling_rules: project.scheduling_rules.clone(),
            create_only: false,
        }));
    }
    if let Some(department) = state.departments.get(&DepartmentId(id)) {
        return Some(Action::ApplyDepartment(ApplyDepartment {
            name: department.name.clone(),
            quota: by_pool_name(state, &department.quota),
            scheduling_rules: department.scheduling_rules.clone(),
            create_only: false,
        }));
    }
    if let Some(pool) = state.pools.get(&PoolId(id)) {
        return pool.settings.clone().map(Action::ApplyNodePool);
    }
    if let Some(topology) = state.topologies.get(&TopologyId(id)) {
        return Some(Action::ApplyTopology(ApplyTopology {
            name: topology.name.clone(),
            levels: topology.levels.clone(),
        }));
    }
    let cluster = state.clusters.get(&ClusterId(id))?;
    Some(Action::ApplyCluster(ApplyCluster {
        name: DEFAULT.into(),
        settings: cluster.settings.clone(),
        create_only: false,
    }))
}
