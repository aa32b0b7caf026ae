//! Whether quotas and limits, once changed, still cover what is held and can still be kept.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{Refusal, Resource};

use super::{ClusterRules, Terms};
use crate::{
    Amounts, ClusterId, DepartmentId, PoolId, ProjectId, RESOURCES, State, UNLIMITED, format_amount,
};

/// What an unlimited GPU quota promises. It is beyond any sum of stated quotas, and many of it can still be added up.
const BOUNDLESS: u128 = 1 << 100;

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
        pools.extend(
            state
                .departments
                .get(&department)
                .iter()
                .flat_map(|department| department.quota.keys()),
        );
        pools.extend(
            project
                .and_then(|p| state.projects.get(&ProjectId(p.id)))
                .iter()
                .flat_map(|p| p.quota.keys()),
        );
    }

    let (mut warnings, mut over_limits) = (Vec::new(), Vec::new());
    for pool in pools.into_iter().map(PoolId) {
        let (was, now) =
            (Promises::of(before, pool, department), Promises::of(after, pool, department));
        let name = after.pool_name(pool);
        if let Some(project) = project {
            let queue = format!("project {}", project.name);
            let terms = Terms::of_project(project, pool);
            let (held, protected) = holdings(after, pool, ProjectId(project.id));
            check_cover(&queue, name, protected, terms.quota)?;
            over_limits.extend(over_limit(&queue, name, held, terms.limit));
        }
        let queue = format!("department {}", record.name);
        check_cover(&queue, name, now.protected, now.department.has)?;
        over_limits.extend(over_limit(
            &queue,
            name,
            now.held,
            Terms::of_department(record, pool, Amounts::ZERO).limit,
        ));

        let department = format!("the projects of department {} in pool {name}", record.name);
        warnings.extend(now.department.newly_exceeded(
            &was.department,
            &department,
            "the department",
        ));
        warnings.extend(now.pool.newly_exceeded(
            &was.pool,
            &format!("the departments in pool {name}"),
            "the pool",
        ));
    }
    match warnings.first() {
        Some(warning)
            if ClusterRules::of(after, ClusterId(record.cluster_id)).refuse_over_promise =>
        {
            Err(Refusal::conflict(format!(
                "{warning}; lower a quota, or set the cluster's overPromise to warn"
            )))
        }
        _ => Ok([warnings, over_limits].concat()),
    }
}

/// What the project holds, and the part of that which is not preemptible.
fn holdings(state: &State, pool: PoolId, project: ProjectId) -> (Amounts, Amounts) {
    state.usage.get(&(pool, project)).map(|usage| (usage.held, usage.protected)).unwrap_or_default()
}

/// A limit evicts nothing, so whoever sets one below what is held has to be told.
fn over_limit(queue: &str, pool: &str, held: Amounts, limit: Amounts) -> Option<String> {
    let resource = held.above(&limit)?;
    Some(format!(
        "{queue} holds {} in pool {pool}, above its limit of {}; what runs goes on, and nothing more starts until it is \
         below the limit. Suspend some of its work to get there sooner",
        format_amount(resource, held[resource]),
        format_amount(resource, limit[resource]),
    ))
}

/// What a quota promises. CPU and memory are unlimited unless they are stated, so for them that promises nothing.
fn promise_of(quota: Amounts) -> Amounts {
    Amounts::from_fn(|resource| match (quota[resource], resource) {
        (UNLIMITED, Resource::Gpu) => BOUNDLESS,
        (UNLIMITED, _) => 0,
        (amount, _) => amount,
    })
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
#[derive(Default)]
struct Promises {
    department: Balance,
    pool: Balance,
    /// By the department's work, and by the part of it that is not preemptible.
    held: Amounts,
    protected: Amounts,
}

#[derive(Default)]
struct Balance {
    promised: Amounts,
    has: Amounts,
}

impl Promises {
    fn of(state: &State, pool: PoolId, department: DepartmentId) -> Self {
        // By department: the sum of its projects' quotas, and what those promise.
        let mut sums: BTreeMap<u64, (Amounts, Amounts)> = BTreeMap::new();
        let mut promises = Self::default();
        for (id, project) in &state.projects {
            let quota = Terms::of_project(project, pool).quota;
            let (sum, promised) = sums.entry(project.department_id).or_default();
            *sum += quota;
            *promised += promise_of(quota);
            if project.department_id == department.0 {
                let (held, protected) = holdings(state, pool, *id);
                promises.held += held;
                promises.protected += protected;
            }
        }
        promises.pool.has =
            state.nodes.values().filter(|node| node.pool == pool).map(|node| node.capacity()).sum();
        for (id, record) in &state.departments {
            let (sum, promised) = sums.get(&id.0).copied().unwrap_or_default();
            let has = Terms::of_department(record, pool, sum).quota;
            // A department without a bound of its own passes on all that its projects promise.
            let passed_on =
                Amounts::from_fn(
                    |resource| if has[resource] == UNLIMITED { promised[resource] } else { 0 },
                );
            promises.pool.promised += promise_of(has).max(passed_on);
            if *id == department {
                promises.department = Balance { promised, has };
            }
        }
        promises
    }
}

impl Balance {
    /// A change that lessens an excess passes, so that there is always a way back.
    fn newly_exceeded(&self, was: &Self, who: &str, owner: &str) -> Option<String> {
        let (excess, earlier_excess) = (self.promised - self.has, was.promised - was.has);
        let resource =
            RESOURCES.into_iter().find(|&resource| excess[resource] > earlier_excess[resource])?;
        let has = format_amount(resource, self.has[resource]);
        if self.promised[resource] >= BOUNDLESS {
            return Some(format!(
                "the GPU quotas of {who} include an unlimited one, but {owner} has {has}"
            ));
        }
        let promised = format_amount(resource, self.promised[resource]);
        Some(format!("the quotas of {who} add up to {promised}, but {owner} has {has}"))
    }
}
