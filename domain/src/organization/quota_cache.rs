//! What checking a quota needs to know about a whole pool, kept for the length of one command.
//!
//! Reading it takes a look at every node and every project. A command that applies hundreds of
//! projects would otherwise do that for each of them, and hold up all other commands meanwhile.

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

    /// Moves on to the state after a change to one project, or else to a department.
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
