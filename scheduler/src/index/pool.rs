//! One node pool: its nodes, and the queues (projects and departments) that share them.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::{Arc, OnceLock},
};

use allot_bus_schemas::{NodePool, PodNeeds, Strategy};
use allot_domain::{
    Amounts, DepartmentId, NodeId, PoolId, ProjectId, State, Time, UNLIMITED, WorkloadId,
    organization::{PoolRules, Terms},
    workloads::{Shape, gpu_charge},
};
use smallvec::SmallVec;

use super::{
    Cap, CapUsage, Horizon, Host, Queue, Update,
    domains::Domains,
    emptiest::{EmptiestDomain, emptiest_domains},
    free_capacity::FreeCapacityIndex,
    gains::{Gain, Gains},
    gaps::GapIndex,
    search_allowance::SearchAllowance,
};
use crate::placement::RequestMix;

#[derive(Clone, Default)]
pub struct Pool {
    pub id: PoolId,
    /// The state's record of the pool when this was built, kept to detect a change.
    record: Arc<NodePool>,
    pub rules: PoolRules,

    pub hosts: BTreeMap<NodeId, Host>,
    pub domains: Domains,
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
    pub(super) gap_index: GapIndex,
    /// The answers of [`Self::emptiest_domains`] for each depth, until a node's capacity changes.
    emptiest: Vec<OnceLock<Arc<[EmptiestDomain]>>>,

    pub projects: BTreeMap<ProjectId, Queue>,
    pub departments: BTreeMap<DepartmentId, Queue>,
    /// Whether every share must be computed again.
    pub shares_are_stale: bool,
    /// The projects whose demand may have changed since the shares were computed.
    pub projects_with_new_demand: BTreeSet<ProjectId>,
    pub past_use_read_at: Option<Time>,
    /// The elastic workloads that run below their maximum.
    pub growable: BTreeSet<WorkloadId>,
    /// The workloads whose reserved nodes take no more backfill, that is, pods of other workloads.
    pub closed_to_backfill: BTreeSet<WorkloadId>,
    /// The requests seen so far. They are counted only under the least-waste strategy.
    pub request_mix: Option<RequestMix>,

    /// Grows whenever a placement that has failed might succeed.
    pub capacity_version: u64,
    /// Grows with every change to a node, to what a queue holds, or to a share.
    pub version: u64,
    pub gains: Gains,
    /// No waiting workload can use the gains before this position.
    pub gains_passed_over: u64,
    /// The projects whose `changed_at` or share has changed since the last round.
    pub changed_projects: BTreeSet<ProjectId>,
    /// Grows whenever a node that is reserved may have stopped being of use to its owner.
    pub reserved_nodes_version: u64,
    pub search_allowance: SearchAllowance,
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
            emptiest: vec![OnceLock::new(); rules.levels.len() + 1],
            rules,
            ..Self::default()
        }
    }

    /// Whether the pool's settings and topology are still those that this was built from.
    pub(super) fn is_current(&self, state: &State) -> bool {
        state.pools.get(&self.id) == Some(&self.record)
            && PoolRules::of(state, self.id) == self.rules
    }

    /// Makes every failed search worth repeating, and every share stale.
    fn invalidate_searches(&mut self) {
        self.capacity_version += 1;
        self.version += 1;
        self.shares_are_stale = true;
        self.changed_projects = self.projects.keys().copied().collect();
        for queue in self.projects.values_mut().chain(self.departments.values_mut()) {
            queue.changed_at = self.version;
        }
    }

    /// Notes that a pod might fit on the node that did not fit before.
    pub fn record_gain(&mut self, node: NodeId) {
        self.update_host(node, |_| true);
    }

    pub fn hosts_of(&self, nodes: impl IntoIterator<Item = NodeId>) -> impl Iterator<Item = &Host> {
        nodes.into_iter().filter_map(|id| self.hosts.get(&id))
    }

    pub fn hosts_in_domain(&self, depth: usize, number: u32) -> Vec<&Host> {
        if depth == 0 {
            return self.hosts.values().collect();
        }
        self.hosts_of(self.domains.members(depth, number).iter().copied()).collect()
    }

    /// Returns the topology's domains at this depth, the one with the most GPU free first.
    pub fn emptiest_domains(&self, depth: usize) -> &[EmptiestDomain] {
        self.emptiest[depth].get_or_init(|| emptiest_domains(self, depth).into())
    }

    pub fn queues(&self, project: ProjectId) -> Option<Queues<'_>> {
        let project = self.projects.get(&project)?;
        let department = self.departments.get(&project.department)?;
        Some(Queues { project, department })
    }

    /// Applies a change to the project's queue and to its department's.
    pub fn update_queues(&mut self, project: ProjectId, update: impl Fn(&mut Queue)) {
        self.projects_with_new_demand.insert(project);
        let Some(project) = self.projects.get_mut(&project) else { return };
        update(project);
        if let Some(department) = self.departments.get_mut(&project.department) {
            update(department);
        }
    }

    /// Notes that the project's work has changed, or a node that has some of it.
    pub(super) fn mark_changed(&mut self, project: ProjectId) {
        self.version += 1;
        self.changed_projects.insert(project);
        let Some(project) = self.projects.get_mut(&project) else { return };
        project.changed_at = self.version;
        if let Some(department) = self.departments.get_mut(&project.department) {
            department.changed_at = self.version;
        }
    }

    /// Returns the caps (quotas and limits) that apply to such a workload in this project. Quotas
    /// are listed first, so that a caller finds an exceeded quota before an exceeded limit. No
    /// eviction can help with a quota, because it caps only non-preemptible work.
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

        self.emptiest.fill_with(OnceLock::new);
        self.hosts.insert(host.id(), host);
    }

    pub(super) fn remove_host(&mut self, id: NodeId) -> Option<Host> {
        let host = self.hosts.remove(&id)?;
        self.reserved_nodes_version += 1;
        self.update_totals(Update::Remove, &host);
        self.emptiest.fill_with(OnceLock::new);
        Some(host)
    }

    /// Changes a host, and keeps the totals and versions right. `change` returns whether the host
    /// has gained capacity.
    pub(super) fn update_host(&mut self, id: NodeId, change: impl FnOnce(&mut Host) -> bool) {
        // The map is moved out so that the host and the totals can be borrowed at the same time.
        let mut hosts = mem::take(&mut self.hosts);
        if let Some(host) = hosts.get_mut(&id) {
            let free_before = host.free(Horizon::Later).clone();
            let reservable_before = host.free(Horizon::AllPreempted).clone();
            self.update_totals(Update::Remove, host);
            let has_gained_capacity = change(host);
            self.update_totals(Update::Add, host);
            if has_gained_capacity {
                self.capacity_version += 1;
                self.gains.record(Gain::on(host));
            }
            if host.reserved_by.is_some() && *host.free(Horizon::AllPreempted) != reservable_before
            {
                self.reserved_nodes_version += 1;
            }
            if *host.free(Horizon::Later) != free_before {
                self.emptiest.fill_with(OnceLock::new);
            }
        }
        self.hosts = hosts;
    }

    fn update_totals(&mut self, update: Update, host: &Host) {
        self.version += 1;
        // A node may have hundreds of fractions, so each project and priority is counted only once.
        let mut owners: SmallVec<[_; 16]> =
            host.residents.iter().map(|resident| (resident.project, resident.priority)).collect();
        owners.sort_unstable();
        owners.dedup();
        for (id, priority) in owners {
            self.mark_changed(id);
            if let Some(project) = self.projects.get_mut(&id) {
                project.victim_nodes.update(update, host, id, priority);
            }
        }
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
            self.gap_index.update(update, host);
            let by_free_cpu = if host.devices.is_empty() {
                &mut self.cpu_nodes_by_free_cpu
            } else {
                &mut self.gpu_nodes_by_free_cpu
            };
            by_free_cpu.update(update, host.id(), free.usable_millicores());
        }
    }

    /// Recomputes what depends on all machines, after one was added, removed or changed.
    pub(super) fn survey_machines(&mut self) {
        self.gpu_sizes_bytes.clear();
        for host in self.hosts.values() {
            self.gpu_sizes_bytes.extend(host.devices.iter().map(|device| device.usable_bytes));
        }
        self.domains = Domains::assign(&mut self.hosts, self.rules.levels.len());
        if let Some(mix) = &mut self.request_mix {
            mix.invalidate_forecast();
        }
    }

    /// Recomputes what depends on the pool's capacity or on its queues' settings.
    pub(super) fn finish_reconfiguration(&mut self) {
        self.cap_unlimited_quotas();
        self.invalidate_searches();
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
                department.projects.push(*id);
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
