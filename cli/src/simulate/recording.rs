//! From a cluster's events to the steps of a scenario: what the world asked of the scheduler, without its answers.

use std::{collections::BTreeMap, sync::Arc};

use allot_bus_schemas::{
    ApplyCluster, ApplyDepartment, ApplyProject, ApplyTopology, DEFAULT, EntityType, EvictionRule,
    HistoryEntry, LabelNode, Limit, Moment, Named, Refusal, SubmitWorkload, TaintNode,
    WorkloadKind, WorkloadName, action::Kind as Action, change::Kind, moment,
};
use allot_domain::{
    ClusterId, Corrupt, DepartmentId, NodeId, PoolId, ProjectId, State, Time, TopologyId, Touched,
    WorkloadId, entity_of,
    nodes::Node,
    workloads::{Stage, Workload},
};
use allot_projections::views::{by_pool_name, department_name, pool_names};

use super::{Change, Step};

pub struct Recording {
    pub start: Time,
    pub length: Time,
    pub steps: Vec<Step>,
}

pub struct Recorder {
    /// The one that is recorded. In the scenario it is `default`.
    cluster: String,
    since: Option<moment::Kind>,
    state: State,
    /// Set once the period has begun.
    start: Option<Time>,
    now: Time,
    steps: Vec<Step>,
    /// For each unfinished workload: the step that submits it, and how long it has run in the period so far.
    runs: BTreeMap<WorkloadId, (usize, Time)>,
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
            runs: BTreeMap::new(),
        }
    }

    pub fn record(&mut self, entry: &HistoryEntry) -> Result<(), Refusal> {
        let event = entry.event.as_ref().ok_or(Corrupt::UnknownKind)?;
        let kind = event
            .change
            .as_ref()
            .and_then(|change| change.kind.as_ref())
            .ok_or(Corrupt::UnknownKind)?;
        match self.since {
            _ if self.start.is_some() => {}
            Some(moment::Kind::Position(position)) if entry.position < position => {}
            Some(moment::Kind::Time(time)) if entry.time < time => {}
            Some(moment::Kind::Time(time)) if entry.position > 1 => self.begin(time),
            _ => self.begin(entry.time),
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
        let start = self.start.ok_or_else(|| {
            Refusal::invalid("nothing has happened since then; give an earlier --since")
        })?;
        Ok(Recording { start, length: self.now - start, steps: self.steps })
    }

    /// Recreates the cluster as it stands. What runs is submitted a moment before what waits, so that it runs again.
    fn begin(&mut self, start: Time) {
        (self.start, self.now) = (Some(start), start);
        let state = self.state.clone();
        let ids = (state.clusters.keys().map(|id| id.0))
            .chain(state.topologies.keys().map(|id| id.0))
            .chain(state.pools.keys().map(|id| id.0))
            .chain(state.departments.keys().map(|id| id.0))
            .chain(state.projects.keys().map(|id| id.0));
        let cluster = state.find_cluster(&self.cluster).unwrap_or_default();
        let is_own = |id: &u64| {
            state
                .guard_of(*id)
                .is_some_and(|(_, scope)| state.place_or_account(scope).cluster == cluster.0)
        };
        ids.filter(is_own)
            .filter_map(|id| definition(&state, id))
            .for_each(|action| self.act(action));
        for node in state.nodes.values().filter(|node| node.cluster == cluster) {
            self.change_node(&Node::default(), node);
        }
        for stage in [Stage::Placed, Stage::Waiting, Stage::Suspended] {
            for workload in state.workloads.values().filter(|workload| {
                workload.stage == stage && workload.cluster == cluster && workload.set.is_none()
            }) {
                self.submit(workload);
                if stage == Stage::Suspended {
                    self.act(Action::SuspendWorkload(self.name_of(workload)));
                }
            }
            self.now = start + 1;
        }
    }

    fn translate(&mut self, before: &State, kind: &Kind) {
        let (entity, id) = entity_of(kind);
        let named = |name: &str| Named { name: name.to_owned() };
        match (entity, kind) {
            (
                _,
                Kind::Resealed(_)
                | Kind::AssetCreated(_)
                | Kind::AssetUpdated(_)
                | Kind::AssetDeleted(_),
            ) => {}
            (EntityType::Workload, _) => self.translate_workload(before, WorkloadId(id), kind),
            (EntityType::Node, _) => {
                match (before.nodes.get(&NodeId(id)), self.state.nodes.get(&NodeId(id)).cloned()) {
                    (Some(old), Some(new)) => self.change_node(old, &new),
                    (Some(old), None) => {
                        self.push(Change::NodeDown(old.name.to_string()));
                        self.act(Action::DeleteNode(named(&old.name)));
                    }
                    (None, _) => {}
                }
            }
            (_, Kind::NodePoolDeleted(_)) => {
                self.act(Action::DeleteNodePool(named(before.pool_name(PoolId(id)))))
            }
            // It stays, so that its figures are reported, but its quota goes.
            (_, Kind::ProjectDeleted(_)) => {
                if let Some(Action::ApplyProject(project)) = definition(before, id) {
                    self.act(Action::ApplyProject(ApplyProject {
                        quota: BTreeMap::new(),
                        ..project
                    }));
                }
            }
            _ => definition(&self.state, id).into_iter().for_each(|action| self.act(action)),
        }
    }

    fn change_node(&mut self, old: &Node, new: &Node) {
        let name = || new.name.to_string();
        let joins = old.inventory != new.inventory;
        if joins {
            self.push(Change::NodeJoins(name(), (*new.inventory).clone()));
        } else if new.inventory.cpu_millicores == 0 {
            // Its agent has yet to report, so the scenario does not know it.
            return;
        }
        if old.ready != new.ready || (joins && !new.ready) {
            self.push(if new.ready { Change::NodeUp(name()) } else { Change::NodeSilent(name()) });
        }
        if old.cordoned != new.cordoned || (joins && new.cordoned) {
            self.act(if new.cordoned { Action::CordonNode } else { Action::UncordonNode }(Named {
                name: name(),
            }));
        }
        if old.set_labels != new.set_labels || (joins && !new.set_labels.is_empty()) {
            let remove = old
                .set_labels
                .keys()
                .filter(|key| !new.set_labels.contains_key(*key))
                .cloned()
                .collect();
            self.act(Action::LabelNode(LabelNode {
                name: name(),
                set: (*new.set_labels).clone(),
                remove,
            }));
        }
        if old.taints != new.taints || (joins && !new.taints.is_empty()) {
            let remove = old.taints.iter().map(|taint| taint.key.clone()).collect();
            self.act(Action::TaintNode(TaintNode {
                name: name(),
                set: (*new.taints).clone(),
                remove,
            }));
        }
    }

    /// A workload's run time is all the time that it held its place. One that never got to its end runs for ever.
    fn translate_workload(&mut self, before: &State, id: WorkloadId, kind: &Kind) {
        // What asks anything of the scheduler is a set's members, and a workload only once it is no longer held.
        let asks = |own: &&Arc<Workload>| {
            own.set.is_none()
                && own.awaited.is_empty()
                && (own.stage != Stage::Held || own.retries > 0)
        };
        let Some(old) = before.workloads.get(&id).filter(asks) else {
            let (state, gone) = (
                self.state.clone(),
                before.workloads.get(&id).filter(|_| matches!(kind, Kind::WorkloadDeleted(_))),
            );
            for member in gone.into_iter().flat_map(|set| before.members(set)) {
                self.translate_workload(before, member.id(), kind);
            }
            return state
                .workloads
                .get(&id)
                .filter(|own| asks(own) && own.stage == Stage::Waiting)
                .into_iter()
                .for_each(|own| self.submit(own));
        };
        let was_placed = old.stage == Stage::Placed;
        let is_placed =
            self.state.workloads.get(&id).is_some_and(|workload| workload.stage == Stage::Placed);
        if let Some((_, ran)) = self.runs.get_mut(&id).filter(|_| was_placed && !is_placed) {
            *ran += self.now - old.placed_at.max(self.start.unwrap_or_default());
        }
        let node = |id: u64| {
            before.nodes.get(&NodeId(id)).map(|node| node.name.to_string()).unwrap_or_default()
        };
        match kind {
            Kind::WorkloadEvicted(eviction) | Kind::WorkloadShrunk(eviction) => {
                match eviction.rule() {
                    EvictionRule::NodeLost => self.push(Change::NodeDown(node(eviction.node_id))),
                    EvictionRule::NodeDrained => {
                        self.act(Action::DrainNode(Named { name: node(eviction.node_id) }))
                    }
                    _ => {}
                }
            }
            Kind::LimitReached(reached) if reached.limit() == Limit::IdleGpu => {
                self.act(Action::SuspendWorkload(self.name_of(old)))
            }
            Kind::WorkloadSuspended(_) => self.act(Action::SuspendWorkload(self.name_of(old))),
            Kind::WorkloadResumed(_) => self.act(Action::ResumeWorkload(self.name_of(old))),
            Kind::WorkloadCompleted(_)
            | Kind::WorkloadFailed(_)
            | Kind::WorkloadDeleting(_)
            | Kind::WorkloadDeleted(_) => {
                let Some((step, ran)) = self.runs.remove(&id) else { return };
                let withdrawn = !was_placed
                    && matches!(kind, Kind::WorkloadDeleting(_) | Kind::WorkloadDeleted(_));
                if withdrawn {
                    self.act(Action::DeleteWorkload(self.name_of(old)));
                } else if let Change::Act(_, runs) = &mut self.steps[step].change {
                    runs.push(ran);
                }
            }
            _ => {}
        }
    }

    fn submit(&mut self, workload: &Workload) {
        let (submitted, WorkloadName { project, name }) =
            (&workload.submitted, self.name_of(workload));
        let mut spec = submitted.spec.clone();
        // Pools that it got from its project are left for the project to decide again, under the changes.
        let defaults = self
            .state
            .projects
            .get(&workload.project())
            .map(|project| project.default_pool_ids.clone())
            .unwrap_or_default();
        let defaults = if defaults.is_empty() {
            vec![self.state.default_pool(workload.cluster).0]
        } else {
            defaults
        };
        if let Some(spec) = spec.as_mut().filter(|_| workload.shape().0.pool_ids == defaults) {
            spec.node_pools.clear();
        }
        let (mut master_spec, mut leader_spec) =
            (submitted.master_spec.clone(), submitted.leader_spec.clone());
        // The rerun has no policy, asset or secret, and one submitter. So it does not keep a pod to the
        // nodes that have its volumes or allow its privileges.
        for spec in [&mut spec, &mut master_spec, &mut leader_spec].into_iter().flatten() {
            (spec.environment_variables, spec.image_pull_secrets, spec.storage, spec.security) =
                Default::default();
            spec.termination_grace_period_seconds = None;
            // Nor has it anything that would start, repeat or delete a workload: the recording says when those happened.
            (spec.after, spec.completions, spec.parallelism, spec.restart_policy) =
                Default::default();
            (spec.autoscaling, spec.serving_port, spec.serving_configuration) = Default::default();
            (spec.auto_deletion_time_after_completion_seconds, spec.exposed_urls) =
                Default::default();
        }
        let submit = SubmitWorkload {
            kind: if leader_spec.is_some() {
                WorkloadKind::Distributed.into()
            } else {
                submitted.kind
            },
            name,
            project,
            spec,
            master_spec,
            leader_spec,
            source_kind: submitted.source_kind.clone(),
            ..SubmitWorkload::default()
        };
        self.runs.insert(workload.id(), (self.steps.len(), 0));
        self.act(Action::SubmitWorkload(Box::new(submit)));
    }

    /// By its id, since a name may have been used again while the first to have it is still running in the rerun.
    fn name_of(&self, workload: &Workload) -> WorkloadName {
        WorkloadName {
            project: self.state.project_name(workload.project()).to_owned(),
            name: format!("workload-{}", workload.id().0),
        }
    }

    fn act(&mut self, action: Action) {
        self.push(Change::Act(action.into(), Vec::new()));
    }

    fn push(&mut self, change: Change) {
        self.steps.push(Step { at: self.now - self.start.unwrap_or_default(), change, line: None });
    }
}

/// The action that would make this cluster, topology, pool, department or project what it is.
fn definition(state: &State, id: u64) -> Option<Action> {
    Some(if let Some(project) = state.projects.get(&ProjectId(id)) {
        Action::ApplyProject(ApplyProject {
            name: project.name.clone(),
            department: department_name(state, project.department_id),
            quota: by_pool_name(state, &project.quota),
            default_node_pools: pool_names(state, &project.default_pool_ids),
            allow: project.allow.clone(),
            scheduling_rules: project.scheduling_rules.clone(),
            create_only: false,
        })
    } else if let Some(department) = state.departments.get(&DepartmentId(id)) {
        Action::ApplyDepartment(ApplyDepartment {
            name: department.name.clone(),
            quota: by_pool_name(state, &department.quota),
            scheduling_rules: department.scheduling_rules.clone(),
            create_only: false,
        })
    } else if let Some(pool) = state.pools.get(&PoolId(id)) {
        Action::ApplyNodePool(pool.settings.clone()?)
    } else if let Some(topology) = state.topologies.get(&TopologyId(id)) {
        Action::ApplyTopology(ApplyTopology {
            name: topology.name.clone(),
            levels: topology.levels.clone(),
        })
    } else {
        let cluster = state.clusters.get(&ClusterId(id))?;
        Action::ApplyCluster(ApplyCluster {
            name: DEFAULT.into(),
            settings: cluster.settings.clone(),
            create_only: false,
        })
    })
}
