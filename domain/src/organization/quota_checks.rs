//! Checks a change to a department's or a project's quotas, in each pool that it concerns.
//!
//! A quota is a promise that the queue (the department or the project) can have that much, so three
//! things can go wrong:
//!
//! - The quota falls below what the queue's non-preemptible workloads hold. That is refused,
//!   because the scheduler could not take the difference back.
//! - The projects' quotas add up to more than their department's, or the departments' to more than
//!   the pool has. That is a warning, or a refusal if the cluster sets `overPromise: refuse`.
//! - A limit falls below what the queue holds. That is a warning, because a limit evicts nothing.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{Refusal, Resource};

use super::{
    ClusterRules, Terms,
    quota_cache::{PoolQuotas, QuotaCache},
};
use crate::{
    Amounts, ClusterId, DepartmentId, PoolId, ProjectId, RESOURCES, State, Transaction, UNLIMITED,
    format_amount,
};

/// The amount that an unlimited GPU quota counts as promising. It exceeds any sum of finite quotas,
/// and is small enough that many such quotas can be added up without overflow.
const UNLIMITED_PROMISE: u128 = 1 << 100;

/// Checks a change to a department, or to one of its projects, and returns the warnings.
pub(super) fn check(
    before: &State,
    tx: &mut Transaction,
    department_id: DepartmentId,
    project_id: Option<ProjectId>,
) -> Result<Vec<String>, Refusal> {
    let Transaction { state: after, quota_cache: cache, .. } = tx;
    let after = &*after;
    let Some(department) = after.departments.get(&department_id) else { return Ok(Vec::new()) };
    let project = project_id.and_then(|id| after.projects.get(&id));
    let mut pools = pools_with_quota(before, department_id, project_id);
    pools.extend(pools_with_quota(after, department_id, project_id));

    cache.keep_if_current(before);
    let totals_of = |cache: &mut QuotaCache, state, pool| {
        Totals::of(state, cache.of_pool(state, pool), pool, department_id)
    };
    let old_totals: Vec<_> = pools.iter().map(|pool| totals_of(cache, before, *pool)).collect();
    cache.advance(after, project.map(|project| &**project));

    let mut over_promises = Vec::new();
    let mut over_limits = Vec::new();
    for (pool, old) in pools.into_iter().zip(old_totals) {
        let new = totals_of(cache, after, pool);
        let pool_name = after.pool_name(pool);

        if let Some(project) = project {
            let queue = format!("project {}", project.name);
            let terms = Terms::of_project(project, pool);
            let holdings = Holdings::of(after, pool, ProjectId(project.id));
            holdings.check_quota(&queue, pool_name, terms.quota)?;
            over_limits.extend(holdings.limit_warning(&queue, pool_name, terms.limit));
        }
        let queue = format!("department {}", department.name);
        let limit = Terms::of_department(department, pool, Amounts::ZERO).limit;
        new.holdings.check_quota(&queue, pool_name, new.department.available)?;
        over_limits.extend(new.holdings.limit_warning(&queue, pool_name, limit));

        let projects =
            format!("the projects of department {} in pool {pool_name}", department.name);
        over_promises.extend(new.department.warning(&old.department, &projects, "the department"));
        let departments = format!("the departments in pool {pool_name}");
        over_promises.extend(new.pool.warning(&old.pool, &departments, "the pool"));
    }
    if let Some(warning) = over_promises.first()
        && ClusterRules::of(after, ClusterId(department.cluster_id)).refuse_over_promise
    {
        return Err(Refusal::conflict(format!(
            "{warning}; lower a quota, or set the cluster's overPromise to warn"
        )));
    }
    Ok([over_promises, over_limits].concat())
}

/// Returns the pools in which the department or the project specifies a quota.
fn pools_with_quota(
    state: &State,
    department: DepartmentId,
    project: Option<ProjectId>,
) -> BTreeSet<PoolId> {
    let mut pools = BTreeSet::new();
    if let Some(department) = state.departments.get(&department) {
        pools.extend(department.quota.keys().copied().map(PoolId));
    }
    if let Some(project) = project.and_then(|id| state.projects.get(&id)) {
        pools.extend(project.quota.keys().copied().map(PoolId));
    }
    pools
}

/// What a queue's workloads hold in one pool.
#[derive(Default)]
struct Holdings {
    total: Amounts,
    non_preemptible: Amounts,
}

impl Holdings {
    fn of(state: &State, pool: PoolId, project: ProjectId) -> Self {
        match state.usage.get(&(pool, project)) {
            Some(usage) => Self { total: usage.held, non_preemptible: usage.protected },
            None => Self::default(),
        }
    }

    fn check_quota(&self, queue: &str, pool: &str, quota: Amounts) -> Result<(), Refusal> {
        let Some(resource) = self.non_preemptible.above(&quota) else { return Ok(()) };
        Err(Refusal::conflict(format!(
            "non-preemptible work of {queue} holds {} in pool {pool}, more than a quota of {}; \
             stop some of it first, or keep the quota at least that high",
            format_amount(resource, self.non_preemptible[resource]),
            format_amount(resource, quota[resource]),
        )))
    }

    fn limit_warning(&self, queue: &str, pool: &str, limit: Amounts) -> Option<String> {
        let resource = self.total.above(&limit)?;
        Some(format!(
            "{queue} holds {} in pool {pool}, above its limit of {}; what runs goes on, and \
             nothing more starts until it is below the limit. Suspend some of its work to get \
             there sooner",
            format_amount(resource, self.total[resource]),
            format_amount(resource, limit[resource]),
        ))
    }
}

/// Returns what a quota promises. CPU and memory are unlimited by default, so an unlimited CPU or
/// memory quota promises nothing.
fn promise_of(quota: Amounts) -> Amounts {
    Amounts::from_fn(|resource| match (quota[resource], resource) {
        (UNLIMITED, Resource::Gpu) => UNLIMITED_PROMISE,
        (UNLIMITED, _) => 0,
        (amount, _) => amount,
    })
}

/// The sums that matter for one department in one pool.
#[derive(Default)]
struct Totals {
    /// The projects' quotas against the department's quota.
    department: Balance,
    /// All departments' quotas against the pool's capacity.
    pool: Balance,
    /// What the department's workloads hold.
    holdings: Holdings,
}

/// The sums over one department's projects.
#[derive(Clone, Copy, Default)]
struct ProjectSums {
    quota: Amounts,
    promised: Amounts,
}

impl Totals {
    fn of(state: &State, quotas: &PoolQuotas, pool: PoolId, department_id: DepartmentId) -> Self {
        let mut totals = Self::default();
        let mut sums_by_department = BTreeMap::<DepartmentId, ProjectSums>::new();
        for (id, &(its_department, quota)) in &quotas.projects {
            let sums = sums_by_department.entry(its_department).or_default();
            sums.quota += quota;
            sums.promised += promise_of(quota);
            if its_department == department_id {
                let holdings = Holdings::of(state, pool, *id);
                totals.holdings.total += holdings.total;
                totals.holdings.non_preemptible += holdings.non_preemptible;
            }
        }
        totals.pool.available = quotas.capacity;
        for (id, department) in &state.departments {
            let sums = sums_by_department.get(id).copied().unwrap_or_default();
            let quota = Terms::of_department(department, pool, sums.quota).quota;
            // A department with an unlimited quota promises at least what its projects promise.
            let through_projects = Amounts::from_fn(|resource| match quota[resource] {
                UNLIMITED => sums.promised[resource],
                _ => 0,
            });
            totals.pool.promised += promise_of(quota).max(through_projects);
            if *id == department_id {
                totals.department = Balance { promised: sums.promised, available: quota };
            }
        }
        totals
    }
}

/// What a department or a pool has promised to the queues beneath it, and what it has to give.
#[derive(Default)]
struct Balance {
    promised: Amounts,
    available: Amounts,
}

impl Balance {
    /// Returns a warning if the promises exceed what is available by more than they did in `old`. A
    /// change that shrinks an existing excess passes, so that an administrator can always work back
    /// to a sound state.
    fn warning(&self, old: &Self, queues: &str, parent: &str) -> Option<String> {
        let excess = self.promised - self.available;
        let old_excess = old.promised - old.available;
        let resource =
            RESOURCES.into_iter().find(|&resource| excess[resource] > old_excess[resource])?;
        let available = format_amount(resource, self.available[resource]);
        if self.promised[resource] >= UNLIMITED_PROMISE {
            return Some(format!(
                "the GPU quotas of {queues} include an unlimited one, but {parent} has {available}"
            ));
        }
        let promised = format_amount(resource, self.promised[resource]);
        Some(format!("the quotas of {queues} add up to {promised}, but {parent} has {available}"))
    }
}
