//! One node pool: its nodes, and the queues that share them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use allot_bus_schemas::{NodePool, PodNeeds, Strategy};
use allot_domain::{
    Amounts, DepartmentId, NodeId, PoolId, ProjectId, State, Time, UNLIMITED, WorkloadId,
    organization::{PoolRules, Terms},
    workloads::{Shape, gpu_charge},
};

use super::{Cap, Capped, Horizon, Host, Queue, ladder::Ladder};
use crate::placement::Mix;

#[derive(Clone, Default)]
pub struct Pool {
    pub id: PoolId,
    record: Arc<NodePool>,
    pub rules: PoolRules,

    pub hosts: BTreeMap<NodeId, Host>,
    /// Of the ready nodes.
    pub capacity: Amounts,
    /// On the open nodes, once stopping pods have gone.
    pub free: Amounts,
    pub hosts_with_stopping_pods: usize,
    /// The bytes that its GPUs offer, each size once.
    pub gpu_sizes: BTreeSet<u64>,
    /// The open nodes by free GPU, and by free CPU without and with GPUs.
    pub by_gpu: Ladder,
    pub by_cpu: [Ladder; 2],

    pub projects: BTreeMap<ProjectId, Queue>,
    pub departments: BTreeMap<DepartmentId, Queue>,
    pub shares_are_stale: bool,
    /// When the queues' past use was last read.
    pub past_use_at: Option<Time>,
    /// Elastic workloads that run below their maximum.
    pub growing: BTreeSet<WorkloadId>,
    /// Those whose reserved nodes take no more guests.
    pub closed_to_guests: BTreeSet<WorkloadId>,
    /// Kept only under least-waste.
    pub mix: Option<Mix>,

    /// Grows when a request that found no room might now find some. A failure is remembered with this number.
    pub freed: u64,
    /// Grows when a request that could make no room might now.
    pub version: u64,
}

impl Pool {
    pub fn new(state: &State, id: PoolId) -> Self {
        let rules = PoolRules::of(state, id);
        Self {
            id,
            record: state.pools.get(&id).cloned().unwrap_or_default(),
            by_gpu: Ladder::new(rules.gpu),
            by_cpu: [Ladder::new(rules.cpu), Ladder::new(rules.cpu)],
            mix: (rules.gpu == Strategy::LeastWaste).then(Mix::default),
            rules,
            ..Self::default()
        }
    }

    pub(super) fn is_current(&self, state: &State) -> bool {
        state.pools.get(&self.id) == Some(&self.record)
            && PoolRules::of(state, self.id) == self.rules
    }

    /// Forgets every remembered failure.
    pub fn retry_everything(&mut self) {
        self.freed += 1;
        self.version += 1;
        self.shares_are_stale = true;
    }

    /// The project's queue and its department's.
    pub fn queues(&self, project: ProjectId) -> Option<[&Queue; 2]> {
        let queue = self.projects.get(&project)?;
        Some([queue, self.departments.get(&queue.department)?])
    }

    pub fn change_queues(&mut self, project: ProjectId, change: impl Fn(&mut Queue)) {
        let Some(queue) = self.projects.get_mut(&project) else { return };
        change(queue);
        if let Some(department) = self.departments.get_mut(&queue.department) {
            change(department);
        }
    }

    /// The caps that bind such work, the one that no eviction can lift first.
    pub fn caps(
        &self,
        project: ProjectId,
        preemptible: bool,
    ) -> impl Iterator<Item = (Cap, &Queue)> {
        let caps: &[Cap] = if preemptible { &[Cap::Limit] } else { &[Cap::Quota, Cap::Limit] };
        let queues = self.queues(project);
        caps.iter().flat_map(move |cap| queues.into_iter().flatten().map(|queue| (*cap, queue)))
    }

    /// The first cap that the request would break, beside what is held now or all by itself.
    pub fn capped(
        &self,
        project: ProjectId,
        request: &Amounts,
        preemptible: bool,
        alone: bool,
    ) -> Option<Capped> {
        self.caps(project, preemptible).find_map(|(cap, queue)| {
            let (held, bound) = queue.against(cap);
            let held = if alone { Amounts::ZERO } else { held };
            let resource = held.exceeded_with(request, &bound)?;
            Some(Capped {
                cap,
                queue: queue.id,
                resource,
                held: held[resource],
                bound: bound[resource],
            })
        })
    }

    /// What this many replicas would be charged. A slice in bytes is reckoned on the pool's largest GPU.
    pub fn estimate(&self, shape: Shape<'_>, replicas: u32) -> Amounts {
        shape.counts(replicas).map(|(pod, count)| self.estimate_pod(pod).times(count)).sum()
    }

    pub fn largest_gpu(&self) -> u64 {
        self.gpu_sizes.last().copied().unwrap_or(0)
    }

    pub fn estimate_pod(&self, pod: &PodNeeds) -> Amounts {
        let gpu = u64::from(pod.gpu_devices) * gpu_charge(pod, self.largest_gpu());
        Amounts::new(gpu, pod.cpu_millicores, pod.memory_bytes)
    }

    pub(super) fn add_host(&mut self, host: Host) {
        self.count(&host, true);
        self.hosts.insert(host.id(), host);
    }

    pub(super) fn remove_host(&mut self, id: NodeId) {
        if let Some(host) = self.hosts.remove(&id) {
            self.count(&host, false);
        }
    }

    /// `change` says whether it freed anything.
    pub(super) fn change_host(&mut self, id: NodeId, change: impl FnOnce(&mut Host) -> bool) {
        let mut hosts = std::mem::take(&mut self.hosts);
        if let Some(host) = hosts.get_mut(&id) {
            self.count(host, false);
            self.freed += u64::from(change(host));
            self.count(host, true);
            self.version += 1;
        }
        self.hosts = hosts;
    }

    fn count(&mut self, host: &Host, present: bool) {
        let count =
            |total: &mut Amounts, part| if present { *total += part } else { *total -= part };
        if host.node.ready {
            count(&mut self.capacity, host.amounts(host.room(Horizon::Empty)));
        }
        if host.has_stopping_pods {
            self.hosts_with_stopping_pods =
                self.hosts_with_stopping_pods.wrapping_add_signed(if present { 1 } else { -1 });
        }
        if host.open {
            let room = host.room(Horizon::Later);
            let free = host.amounts(room);
            count(&mut self.free, free);
            self.by_gpu.set(host.id(), free.gpu() as u64, present);
            self.by_cpu[usize::from(!host.devices.is_empty())].set(
                host.id(),
                room.cpu.max(0) as u64,
                present,
            );
        }
    }

    /// After nodes, or the organization too, have changed.
    pub(super) fn reshape(&mut self, state: &State, organization: bool) {
        let devices = self.hosts.values().flat_map(|host| &host.devices);
        self.gpu_sizes = devices.map(|device| device.offered).collect();
        if let Some(mix) = &mut self.mix {
            mix.nodes_changed();
        }
        if organization {
            self.read_queues(state);
        }
        self.limit_unlimited_quotas();
        self.retry_everything();
    }

    /// Non-preemptible work is never taken back, so an unlimited quota must not let it fill what others are owed.
    fn limit_unlimited_quotas(&mut self) {
        if !self
            .departments
            .values()
            .any(|queue| queue.has_unlimited_gpus() || queue.promised.gpu() == UNLIMITED)
        {
            return;
        }
        let mut stated: BTreeMap<DepartmentId, u128> = BTreeMap::new();
        for project in self.projects.values().filter(|project| !project.has_unlimited_gpus()) {
            *stated.entry(project.department).or_default() += project.terms.quota.gpu();
        }
        let stated_in = |id: &DepartmentId| stated.get(id).copied().unwrap_or(0);
        let owed_to = |id, queue: &Queue| {
            if queue.has_unlimited_gpus() { stated_in(id) } else { queue.terms.quota.gpu() }
        };
        let owed: u128 = self.departments.iter().map(|(id, queue)| owed_to(id, queue)).sum();
        let unpromised = self.capacity.gpu().saturating_sub(owed);
        for (id, department) in
            self.departments.iter_mut().filter(|(_, queue)| queue.has_unlimited_gpus())
        {
            department.protected_gpu_limit =
                (owed > stated_in(id)).then_some(stated_in(id) + unpromised);
        }
        for project in self.projects.values_mut().filter(|project| project.has_unlimited_gpus()) {
            project.protected_gpu_limit = match self.departments.get(&project.department) {
                Some(department) if department.has_unlimited_gpus() => {
                    (owed > 0).then_some(unpromised)
                }
                Some(department) => Some(
                    department.terms.quota.gpu().saturating_sub(stated_in(&project.department)),
                ),
                None => None,
            };
        }
    }

    fn read_queues(&mut self, state: &State) {
        let cluster = self.record.cluster_id;
        self.past_use_at = None;
        self.projects.retain(|id, _| state.projects.contains_key(id));
        self.departments = (state.departments.iter())
            .filter(|(_, department)| department.cluster_id == cluster)
            .map(|(id, _)| (*id, Queue { id: id.0, ..Queue::default() }))
            .collect();
        for (id, project) in
            state.projects.iter().filter(|(_, project)| project.cluster_id == cluster)
        {
            let queue = self.projects.entry(*id).or_default();
            queue.id = id.0;
            queue.department = DepartmentId(project.department_id);
            queue.terms = Terms::of_project(project, self.id);
            queue.protected_gpu_limit = None;
            if let Some(department) = self.departments.get_mut(&queue.department) {
                department.promised += queue.terms.quota;
                department.held += queue.held;
                department.protected += queue.protected;
                department.waiting += queue.waiting;
            }
        }
        for (id, queue) in &mut self.departments {
            if let Some(department) = state.departments.get(id) {
                queue.terms = Terms::of_department(department, self.id, queue.promised);
            }
        }
    }
}
