//! What is known about why a group of waiting workloads cannot start in one pool.
//!
//! Forgetting any of this only costs a search. Keeping it for too long would leave a workload
//! waiting that could start.

use allot_bus_schemas::Resource;
use allot_domain::{Amounts, Time, UNLIMITED};

use super::{Cap, Horizon, Pool, Queues};
use crate::placement::{Placer, Shortfall};

#[derive(Clone, Default)]
pub struct Failures {
    /// These five record that the nodes had too few slots (places for one pod) for the workload.
    /// There is one for each kind of [`Outlook`](crate::placement::Outlook).
    pub now: Option<Shortfall>,
    pub later: Option<Shortfall>,
    pub after_backfill: Option<Shortfall>,
    pub after_preemption: Option<Shortfall>,
    pub reservable: Option<Shortfall>,

    /// The pool's `capacity_version` when placement last failed although there were enough slots.
    pub placement_at: Option<u64>,
    /// The same, for the search for nodes to reserve.
    pub reservation_at: Option<u64>,

    /// The pool's `reserved_nodes_version` when the group's reserved nodes were last found to be
    /// large enough for their owner.
    pub reservation_checked_at: Option<u64>,

    pub consolidation: Option<FailedSearch>,
    pub eviction: Option<FailedSearch>,
}

/// A search for victims that found no plan.
#[derive(Clone, Copy)]
pub struct FailedSearch {
    pub reach: Reach,
    /// The pool's `version` at the time.
    pub version: u64,
    pub gains_seen: u64,
    /// When the passing of time alone could change the outcome.
    pub retry_at: Option<Time>,
    /// What the search cost, in the units of [`Effort`](crate::effort::Effort).
    pub effort: u64,
}

/// Whose work a search for victims depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// The workload would take its project beyond its fair share, so it can preempt only work of
    /// the same project.
    Project,
    /// The same, but its department's limit is in the way too.
    ProjectUnderDepartmentLimit,
    /// The workload fits in its project's fair share but not in its department's, so it can reclaim
    /// only from the department's other projects.
    Department,
    Pool,
}

impl Reach {
    pub fn of(queues: Queues<'_>, request: &Amounts) -> Self {
        let Queues { project, department } = queues;
        if !project.is_entitled_to(request) {
            if department.usage_of(Cap::Limit).allows(request) {
                return Self::Project;
            }
            return Self::ProjectUnderDepartmentLimit;
        }
        // A project with a finite quota of CPU or memory may reclaim that resource from queues with
        // an unlimited quota, but only while the pool is short of it. Its search therefore depends
        // on the whole pool.
        let has_finite_quota = [Resource::Cpu, Resource::Memory]
            .into_iter()
            .any(|resource| project.terms.quota[resource] != UNLIMITED);
        if has_finite_quota || department.is_entitled_to(request) {
            Self::Pool
        } else {
            Self::Department
        }
    }

    pub fn is_entitled(self) -> bool {
        matches!(self, Self::Department | Self::Pool)
    }

    fn changed_at(self, pool: &Pool, queues: Queues<'_>) -> u64 {
        match self {
            Self::Project => queues.project.changed_at,
            Self::ProjectUnderDepartmentLimit | Self::Department => queues.department.changed_at,
            Self::Pool => pool.version,
        }
    }
}

impl FailedSearch {
    /// Whether something has happened that could give the search another outcome. `reach` is the
    /// reach that it would have now.
    pub fn is_stale(
        &mut self,
        placer: Placer<'_>,
        queues: Queues<'_>,
        reach: Reach,
        now: Time,
    ) -> bool {
        let pool = placer.pool;
        if reach != self.reach
            || reach.changed_at(pool, queues) > self.version
            || self.retry_at.is_some_and(|time| time <= now)
        {
            return true;
        }
        // An eviction plan can also use free capacity on nodes that have no possible victims, so a
        // node that has gained capacity could change the outcome too.
        let Some(gained) = pool.gains.since(self.gains_seen) else { return true };
        let needed_gpu = placer.smallest_pod_gpu();
        let with_enough = gained.filter(|gain| gain.free_gpu >= needed_gpu).map(|gain| gain.node);
        for host in pool.hosts_of(with_enough) {
            if placer.roles().any(|role| placer.slots(host, role.needs, Horizon::Later) > 0) {
                return true;
            }
        }
        self.gains_seen = pool.gains.position();
        false
    }
}
