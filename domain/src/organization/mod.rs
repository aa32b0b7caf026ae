//! The tree of clusters, departments and projects, with their quotas, and the node pools and
//! network topologies of each cluster.

pub(crate) mod apply;
mod cluster;
mod cluster_rules;
mod defaults;
mod pool_rules;
mod pools;
mod queues;
mod quota_cache;
mod quota_checks;
mod scheduling_rules;
mod terms;
mod topologies;

use allot_bus_schemas::{ActionResult, DEFAULT, EntityType, Outcome, Refusal, units};
pub(crate) use cluster::{add_cluster, apply_cluster, check_cluster, delete_cluster};
pub use cluster_rules::ClusterRules;
pub(crate) use defaults::{Ratios, kind_defaults, ratios};
pub use pool_rules::{PoolRules, TimeFairness};
pub use pools::pool_for;
pub(crate) use pools::{apply_pool, delete_pool, find_pools};
pub(crate) use queues::{
    allow_in_project, apply_department, apply_project, delete_department, delete_project,
    update_quota,
};
pub use quota_cache::QuotaCache;
pub(crate) use scheduling_rules::{Restrictions, check_rules};
pub use terms::{Terms, priority_value};
pub(crate) use topologies::{apply_topology, check_levels, delete_topology};

use crate::{ClusterId, PoolId, ProjectId, State, outcome::result};

impl State {
    /// Returns the cluster's pool `default`. Every cluster has one, so the id is 0 only if the
    /// cluster does not exist.
    pub fn default_pool(&self, cluster: ClusterId) -> PoolId {
        PoolId(self.names.get(EntityType::NodePool, cluster.0, DEFAULT).unwrap_or_default())
    }

    /// Returns the pool's name, or an empty string if it has been deleted.
    pub fn pool_name(&self, pool: PoolId) -> &str {
        self.pools
            .get(&pool)
            .and_then(|pool| pool.settings.as_ref())
            .map_or("", |settings| &settings.name)
    }

    /// Returns the project's name, or an empty string if it has been deleted.
    pub fn project_name(&self, project: ProjectId) -> &str {
        self.projects.get(&project).map_or("", |project| &project.name)
    }
}

/// Parses an optional duration into milliseconds. `field` names the setting in a refusal.
fn duration_or(text: &Option<String>, field: &str, default_ms: i64) -> Result<i64, Refusal> {
    match text {
        Some(text) => units::parse_duration(text).map_err(|refusal| refusal.within(field)),
        None => Ok(default_ms),
    }
}

fn deleted(kind: &str, name: &str, id: u64, notes: Vec<String>) -> ActionResult {
    ActionResult { notes, ..result(kind, name, id, Outcome::Deleted) }
}
