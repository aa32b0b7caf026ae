//! One node pool: its nodes, and the queues (projects and departments) that share them.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use allot_bus_schemas::{NodePool, PodNeeds, Strategy};
use allot_domain::{
    Amounts, DepartmentId, NodeId, PoolId, ProjectId, State, Time, UNLIMITED, WorkloadId,
    organization::{PoolRules, Terms},
    workloads::{Shape, gpu_charge},
};

use super::{Cap, CapUsage, Horizon, Host, Queue, Update, free_capacity::FreeCapacityIndex};
use crate::placement::RequestMix;

#[derive(Clone, Default)]
pub struct Pool {
    pub id: PoolId,
    /// The state's record of the pool when this was built, kept to detect a change.
    record: Arc<NodePool>,
    pub rules: PoolRules,

    pub hosts: BTreeMap<NodeId, Host>,
    /// The total capacity of the ready nodes.
    pub capacity: Amounts,
    /// What is free on the schedulable nodes at [`Horizon::Later`].
    pub free: Amounts,
    pub hosts_with_stopping_pods: usize,
    /// The distinct values of `usable_bytes` among the pool's GPUs.
    pub gpu_sizes_bytes: BTreeSet<u64>,
    /// The schedulable nodes, by their free GPU at [`Horizon::Later`].
    pub by_free_gpu: FreeCapacityIndex,
    /// The schedulable nodes that have no GPUs, by their free CPU at [`Horizon::Later`].
    pub cpu_nodes_by_free_cpu: FreeCapacityIndex,
    /// The schedulable nodes that have GPUs, by their free CPU at [`Horizon::Later`].
    pub gpu_nodes_by_free_cpu: FreeCapacityIndex,

    pub projects: BTreeMap<ProjectId, Queue>,
    pub departments: BTreeMap<DepartmentId, Queue>,
    pub shares_are_stale: bool,
    pub past_use_read_at: Option<Time>,
    /// The elastic workloads that run below their maximum.
    pub growable: BTreeSet<WorkloadId>,
    /// The workloads whose reserved nodes take no more backfill, that is, pods of other workloads.
    pub closed_to_backfill: BTreeSet<WorkloadId>,
    /// The requests seen so far. They are counted only under the least-waste strategy.
    pub request_mix: Option<RequestMix>,

    /// Grows whenever a placement that has failed might succeed.
    pub capacity_version: u64,
    /// Grows whenever a search for victims that has failed might succeed.
    pub preemption_version: u64,
}

/// The two queues that a workload is charged to.
#[derive(Clone, Copy)]
pub struct Queues<'a> {
    pub project: &'a Queue,
    pub department: &'a Queue,
}

impl<'a> Queues<'a> {
    pub fn both(self) -> [&'a Queue; 2] {
        [self.project, self.department]
    }
}

impl Pool {
    /// Returns the pool without nodes or queues. [`Index::refresh`](super::Index) adds those.
    pub fn new(state: &State, id: PoolId) -> Self {
        let rules = PoolRules::of(state, id);
        Self {
            id,
            record: state.pools.get(&id).cloned().unwrap_or_default(),
            by_free_gpu: FreeCapacityIndex::new(rules.gpu),
            cpu_nodes_by_free_cpu: FreeCapacityIndex::new(rules.cpu),
            gpu_nodes_by_free_cpu: FreeCapacityIndex::new(rules.cpu),
            request_mix: match rules.gpu {
                Strategy::LeastWaste => Some(RequestMix::default()),
                _ => None,
            },
            rules,
            ..Self::default()
        }
    }

    /// Whether the pool's settings and topology are still those that this was built from.
    pub(super) fn is_current(&self, state: &State) -> bool {
        state.pools.get(&self.id) == Some(&self.record)
            && PoolRules::of(state, self.id) == self.rules
    }

    /// Invalidates every cached failure, and the fair shares.
    pub fn invalidate_caches(&mut self) {
        self.capacity_version += 1;
        self.preemption_version += 1;
        self.shares_are_stale = true;
    }

    pub fn queues(&self, project: ProjectId) -> Option<Queues<'_>> {
        let project = self.projects.get(&project)?;
        let department = self.departments.get(&project.department)?;
        Some(Queues { project, department })
    }

    /// Applies a change to the project's queue and to its department's.
    pub fn update_queues(&mut self, project: ProjectId, update: impl Fn(&mut Queue)) {
        let Some(project) = self.projects.get_mut(&project) else { return };
        update(project);
        if let Some(department) = self.departments.get_mut(&project.department) {
            update(department);
        }
    }

    /// Returns the caps (quotas and limits) that apply to such a workload in this project. The
    /// quotas come before the limits, because they cap only non-preemptible work, so no eviction
    /// can help with them.
    pub fn caps(
        &self,
        project: ProjectId,
        shape: Shape<'_>,
    ) -> impl Iterator<Item = CapUsage> + use<'_> {
        let queues = self.queues(project);
        let caps: &[Cap] =
            if shape.0.preemptible { &[Cap::Limit] } else { &[Cap::Quota, Cap::Limit] };
        caps.iter()
            .filter_map(move |cap| Some(queues?.both().map(|queue| queue.usage_of(*cap))))
            .flatten()
    }

    /// Estimates the charge for this many replicas. A request for GPU memory is charged as a
    /// fraction of the GPU that it lands on, and the estimate assumes the pool's largest.
    pub fn estimate(&self, shape: Shape<'_>, replicas: u32) -> Amounts {
        shape.counts(replicas).map(|(pod, count)| self.estimate_pod(pod).times(count)).sum()
    }

    pub fn estimate_pod(&self, pod: &PodNeeds) -> Amounts {
        let gpu = u64::from(pod.gpu_devices) * gpu_charge(pod, self.largest_gpu_bytes());
        Amounts::new(gpu, pod.cpu_millicores, pod.memory_bytes)
    }

    pub fn largest_gpu_bytes(&self) -> u64 {
        self.gpu_sizes_bytes.last().copied().unwrap_or(0)
    }

    pub(super) fn add_host(&mut self, host: Host) {
        self.update_totals(Update::Add, &host);
        self.hosts.insert(host.id(), host);
    }

    pub(super) fn remove_host(&mut self, id: NodeId) {
        if let Some(host) = self.hosts.remove(&id) {
            self.update_totals(Update::Remove, &host);
        }
    }

    /// Changes a host, and keeps the totals and versions right. `change` returns whether the host
    /// has gained capacity.
    pub(super) fn update_host(&mut self, id: NodeId, change: impl FnOnce(&mut Host) -> bool) {
        // The map is moved out so that the host and the totals can be borrowed at the same time.
        let mut hosts = mem::take(&mut self.hosts);
        if let Some(host) = hosts.get_mut(&id) {
            self.update_totals(Update::Remove, host);
            let has_gained_capacity = change(host);
            self.update_totals(Update::Add, host);
            if has_gained_capacity {
                self.capacity_version += 1;
            }
            self.preemption_version += 1;
        }
        self.hosts = hosts;
    }

    fn update_totals(&mut self, update: Update, host: &Host) {
        if host.node.ready {
            update.apply(&mut self.capacity, host.amounts(host.free(Horizon::Empty)));
        }
        if host.has_stopping_pods {
            match update {
                Update::Add => self.hosts_with_stopping_pods += 1,
                Update::Remove => self.hosts_with_stopping_pods -= 1,
            }
        }
        if host.is_schedulable {
            let free = host.free(Horizon::Later);
            let amounts = host.amounts(free);
            update.apply(&mut self.free, amounts);
            self.by_free_gpu.update(update, host.id(), amounts.gpu() as u64);
            let by_free_cpu = if host.devices.is_empty() {
                &mut self.cpu_nodes_by_free_cpu
            } else {
                &mut self.gpu_nodes_by_free_cpu
            };
            by_free_cpu.update(update, host.id(), free.usable_millicores());
        }
    }

    /// Recomputes what depends on all nodes or all queues, after some of them were reloaded.
    pub(super) fn finish_reconfiguration(&mut self) {
        let devices = self.hosts.values().flat_map(|host| &host.devices);
        self.gpu_sizes_bytes = devices.map(|device| device.usable_bytes).collect();
        if let Some(mix) = &mut self.request_mix {
            mix.invalidate_forecast();
        }
        self.cap_unlimited_quotas();
        self.invalidate_caches();
    }

    /// Sets `max_non_preemptible_gpu` in the queues whose GPU quota is unlimited. Non-preemptible
    /// work is never reclaimed, so it must not fill the GPUs that finite quotas guarantee.
    fn cap_unlimited_quotas(&mut self) {
        let has_unlimited_quota = |department: &Queue| {
            department.has_unlimited_gpus() || department.project_quotas.gpu() == UNLIMITED
        };
        if !self.departments.values().any(has_unlimited_quota) {
            return;
        }

        let mut finite_quotas: BTreeMap<DepartmentId, u128> = BTreeMap::new();
        for project in self.projects.values().filter(|project| !project.has_unlimited_gpus()) {
            *finite_quotas.entry(project.department).or_default() += project.terms.quota.gpu();
        }
        let finite_quotas_in = |id: &DepartmentId| finite_quotas.get(id).copied().unwrap_or(0);
        let mut guaranteed = 0;
        for (id, department) in &self.departments {
            guaranteed += if department.has_unlimited_gpus() {
                finite_quotas_in(id)
            } else {
                department.terms.quota.gpu()
            };
        }
        let unguaranteed = self.capacity.gpu().saturating_sub(guaranteed);

        // Where nothing is guaranteed to anyone else, there is no cap.
        for (id, department) in &mut self.departments {
            if department.has_unlimited_gpus() {
                let inside = finite_quotas_in(id);
                department.max_non_preemptible_gpu =
                    if guaranteed > inside { Some(inside + unguaranteed) } else { None };
            }
        }
        for project in self.projects.values_mut().filter(|project| project.has_unlimited_gpus()) {
            project.max_non_preemptible_gpu = match self.departments.get(&project.department) {
                Some(department) if !department.has_unlimited_gpus() => {
                    let siblings = finite_quotas_in(&project.department);
                    Some(department.terms.quota.gpu().saturating_sub(siblings))
                }
                Some(_) if guaranteed > 0 => Some(unguaranteed),
                _ => None,
            };
        }
    }

    /// Reads the departments and projects again. A project keeps its totals. The departments'
    /// totals are added up afresh, because a project may have moved.
    pub(super) fn reload_queues(&mut self, state: &State) {
        let cluster_id = self.record.cluster_id;
        self.past_use_read_at = None;
        self.projects.retain(|id, _| state.projects.contains_key(id));
        self.departments = state
            .departments
            .iter()
            .filter(|(_, department)| department.cluster_id == cluster_id)
            .map(|(id, _)| (*id, Queue { id: id.0, ..Queue::default() }))
            .collect();

        for (id, project) in state.projects.iter() {
            if project.cluster_id != cluster_id {
                continue;
            }
            let queue = self.projects.entry(*id).or_default();
            queue.id = id.0;
            queue.department = DepartmentId(project.department_id);
            queue.terms = Terms::of_project(project, self.id);
            queue.max_non_preemptible_gpu = None;
            if let Some(department) = self.departments.get_mut(&queue.department) {
                department.project_quotas += queue.terms.quota;
                department.held += queue.held;
                department.non_preemptible += queue.non_preemptible;
                department.waiting += queue.waiting;
            }
        }
        for (id, queue) in &mut self.departments {
            if let Some(department) = state.departments.get(id) {
                queue.terms = Terms::of_department(department, self.id, queue.project_quotas);
            }
        }
    }
}
