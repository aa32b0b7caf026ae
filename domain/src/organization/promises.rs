//! Whether quotas, once changed, still cover what they protect and can still be kept.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::Refusal;

use super::{ClusterRules, Terms};
use crate::{Amounts, ClusterId, DepartmentId, PoolId, ProjectId, RESOURCES, State, UNLIMITED, format_amount};

/// Checks a change to a department, or to one of its projects, and returns the warnings.
pub(super) fn check(
    before: &State,
    after: &State,
    department: DepartmentId,
    project: Option<ProjectId>,
) -> Result<Vec<String>, Refusal> {
    let Some(record) = after.departments.get(&department) else { return Ok(Vec::new()) };
    let project = project.and_then(|id| after.projects.get(&id));
    let mut pools: BTreeSet<u64> = record.quota.keys().copied().collect();
    for state in [before, after] {
        pools.extend(state.departments.get(&department).iter().flat_map(|department| department.quota.keys()));
        pools.extend(project.and_then(|p| state.projects.get(&ProjectId(p.id))).iter().flat_map(|p| p.quota.keys()));
    }

    let mut warnings = Vec::new();
    for pool in pools.into_iter().map(PoolId) {
        let (was, now) = (Promises::of(before, pool, department), Promises::of(after, pool, department));
        let name = after.pool_name(pool);
        if let Some(project) = project {
            let protected = after.usage.get(&(pool, ProjectId(project.id))).map_or(Amounts::ZERO, |u| u.protected);
            check_cover(&format!("project {}", project.name), name, protected, Terms::of_project(project, pool).quota)?;
        }
        check_cover(&format!("department {}", record.name), name, now.protected, now.department.has)?;

        let department = format!("the projects of department {} in pool {name}", record.name);
        warnings.extend(now.department.newly_exceeded(&was.department, &department, "the department"));
        warnings.extend(now.pool.newly_exceeded(&was.pool, &format!("the departments in pool {name}"), "the pool"));
    }
    match warnings.first() {
        Some(warning) if ClusterRules::of(after, ClusterId(record.cluster_id)).refuse_over_promise => {
            Err(Refusal::conflict(format!("{warning}; lower a quota, or set the cluster's overPromise to warn")))
        }
        _ => Ok(warnings),
    }
}

fn check_cover(queue: &str, pool: &str, protected: Amounts, quota: Amounts) -> Result<(), Refusal> {
    protected.above(&quota).map_or(Ok(()), |resource| {
        Err(Refusal::conflict(format!(
            "non-preemptible work of {queue} holds {} in pool {pool}, more than a quota of {}; \
             stop some of it first, or keep the quota at least that high",
            format_amount(resource, protected[resource]),
            format_amount(resource, quota[resource]),
        )))
    })
}

/// One department's and one pool's promises.
struct Promises {
    department: Balance,
    pool: Balance,
    /// Held by the department's non-preemptible work.
    protected: Amounts,
}

#[derive(Default)]
struct Balance {
    promised: Amounts,
    has: Amounts,
}

impl Promises {
    fn of(state: &State, pool: PoolId, department: DepartmentId) -> Self {
        let mut promised: BTreeMap<u64, Amounts> = BTreeMap::new();
        let mut protected = Amounts::ZERO;
        for (id, project) in &state.projects {
            *promised.entry(project.department_id).or_default() += Terms::of_project(project, pool).quota;
            if project.department_id == department.0 {
                protected += state.usage.get(&(pool, *id)).map_or(Amounts::ZERO, |usage| usage.protected);
            }
        }
        let has = state.nodes.values().filter(|node| node.pool == pool).map(|node| node.capacity()).sum();
        let mut promises =
            Self { department: Balance::default(), pool: Balance { has, ..Balance::default() }, protected };
        for (id, record) in &state.departments {
            let promised = promised.get(&id.0).copied().unwrap_or_default();
            let has = Terms::of_department(record, pool, promised).quota;
            promises.pool.promised += has;
            if *id == department {
                promises.department = Balance { promised, has };
            }
        }
        promises
    }
}

impl Balance {
    /// A change that lessens an excess passes, so that there is always a way back. An unlimited quota promises no
    /// amount.
    fn newly_exceeded(&self, was: &Self, who: &str, owner: &str) -> Option<String> {
        let excess =
            |balance: &Self, r| if balance.promised[r] == UNLIMITED { 0 } else { (balance.promised - balance.has)[r] };
        let resource = RESOURCES.into_iter().find(|&resource| excess(self, resource) > excess(was, resource))?;
        Some(format!(
            "the quotas of {who} add up to {}, but {owner} has {}",
            format_amount(resource, self.promised[resource]),
            format_amount(resource, self.has[resource]),
        ))
    }
}
