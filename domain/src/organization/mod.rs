//! The tree of clusters, departments and projects, their quotas, and node pools with their topologies.

pub(crate) mod apply;
mod cluster;
mod defaults;
mod pool_rules;
mod pools;
mod promises;
mod queues;
mod scheduling_rules;
mod terms;
mod topologies;

use allot_bus_schemas::{ActionResult, DEFAULT, EntityType, Outcome};
pub use cluster::ClusterRules;
pub(crate) use cluster::{add_cluster, apply_cluster, check_cluster, delete_cluster};
pub(crate) use defaults::{Ratios, kind_defaults, ratios};
pub use pool_rules::{PoolRules, TimeFairness};
pub use pools::pool_for;
pub(crate) use pools::{apply_pool, delete_pool, find_pools};
pub(crate) use queues::{
    allow_in_project, apply_department, apply_project, delete_department, delete_project,
    update_quota,
};
pub(crate) use scheduling_rules::{Restrictions, check_rules};
pub use terms::{Terms, priority_value};
pub(crate) use topologies::{apply_topology, check_levels, delete_topology};

use crate::{
    ClusterId, PoolId, ProjectId, State, name_some,
    outcome::{result, save},
};

impl State {
    pub fn default_pool(&self, cluster: ClusterId) -> PoolId {
        PoolId(self.names.get(EntityType::NodePool, cluster.0, DEFAULT).unwrap_or_default())
    }

    pub fn pool_name(&self, pool: PoolId) -> &str {
        self.pools
            .get(&pool)
            .and_then(|pool| pool.settings.as_ref())
            .map_or("", |settings| &settings.name)
    }

    pub fn project_name(&self, project: ProjectId) -> &str {
        self.projects.get(&project).map_or("", |project| &project.name)
    }
}

fn deleted(kind: &str, name: &str, id: u64, notes: Vec<String>) -> ActionResult {
    ActionResult { notes, ..result(kind, name, id, Outcome::Deleted) }
}
