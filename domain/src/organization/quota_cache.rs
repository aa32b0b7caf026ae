//! Caches each pool's capacity and its projects' quotas for the quota checks of one command.
//!
//! Computing them means scanning every node and every project. Without the cache, a command that
//! applies hundreds of projects would repeat that scan for each, and hold up all other commands.

use std::collections::BTreeMap;

use allot_bus_schemas::Project;

use super::Terms;
use crate::{Amounts, DepartmentId, PoolId, ProjectId, State};

#[derive(Default)]
pub struct QuotaCache {
    /// The cache is right for the state whose last event has this id.
    last_event_id: u64,
    pools: BTreeMap<PoolId, PoolQuotas>,
}

pub(super) struct PoolQuotas {
    pub capacity: Amounts,
    /// Each project's department, and its quota in this pool.
    pub projects: BTreeMap<ProjectId, (DepartmentId, Amounts)>,
}

impl QuotaCache {
    /// Empties the cache if the state has had an event that [`Self::advance`] was not told of.
    pub(super) fn keep_if_current(&mut self, state: &State) {
        if self.last_event_id != state.last_event_id {
            self.pools.clear();
        }
    }

    /// Brings the cache up to date with `state`, in which one project or department has changed.
    /// `changed` is that project, or `None` for a department, whose quotas are not cached.
    pub(super) fn advance(&mut self, state: &State, changed: Option<&Project>) {
        self.last_event_id = state.last_event_id;
        let Some(project) = changed else { return };
        for (pool, quotas) in &mut self.pools {
            quotas.set(project, *pool);
        }
    }

    pub(super) fn of_pool(&mut self, state: &State, pool: PoolId) -> &PoolQuotas {
        self.pools.entry(pool).or_insert_with(|| {
            let nodes = state.nodes.values().filter(|node| node.pool == pool);
            let capacity = nodes.map(|node| node.capacity()).sum();
            let mut quotas = PoolQuotas { capacity, projects: BTreeMap::new() };
            for project in state.projects.values() {
                quotas.set(project, pool);
            }
            quotas
        })
    }
}

impl PoolQuotas {
    fn set(&mut self, project: &Project, pool: PoolId) {
        let quota = Terms::of_project(project, pool).quota;
        self.projects.insert(ProjectId(project.id), (DepartmentId(project.department_id), quota));
    }
}
