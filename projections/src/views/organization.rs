//! The views of clusters, departments and projects.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ClusterView, Connection, DepartmentView, ProjectView, QueueView, Quota, Standing,
    units::to_decimal,
};
use allot_domain::{
    Amounts, ClusterId, DepartmentId, PoolId, ProjectId, RESOURCES, State, UNLIMITED, access::Noun,
    organization::ClusterRules, per_unit,
};

use super::Objects;

impl Objects<'_> {
    /// Lists the clusters that the caller knows of. Settings and node counts need full access.
    pub fn clusters(&self) -> impl Iterator<Item = (u64, ClusterView)> {
        let state = self.state();
        let known = state
            .clusters
            .range(self.range(ClusterId))
            .filter(|(id, _)| self.grants.reads(Noun::ClustersMinimal, state, id.0));
        known.map(|(id, cluster)| {
            let nodes = || state.nodes.values().filter(|node| node.cluster == *id);
            let ready_nodes = nodes().filter(|node| node.ready).count() as u64;
            let mut view = ClusterView {
                id: id.0,
                name: cluster.name.clone(),
                created_at: state.stamps.get(&id.0).map_or(0, |stamp| stamp.created_at),
                version: state.version_of(id.0),
                ..ClusterView::default()
            };
            if ready_nodes > 0 {
                view.set_status(Connection::Connected);
            } else if let Some(time) = state.last_contact.get(id) {
                view.set_status(Connection::Disconnected);
                view.last_connected_at = Some(*time);
            } else {
                view.set_status(Connection::WaitingToConnect);
            }
            if self.sees(id.0) {
                let specified = cluster.settings.clone().unwrap_or_default();
                view.settings = Some(ClusterRules::of(state, *id).settings(specified));
                view.nodes = Some(nodes().count() as u64);
                view.ready_nodes = Some(ready_nodes);
            }
            (id.0, view)
        })
    }

    pub fn departments(
        &self,
        skips_idle_queues: bool,
    ) -> impl Iterator<Item = (u64, DepartmentView)> {
        let state = self.state();
        let departments = state
            .departments
            .range(self.range(DepartmentId))
            .filter(|(id, department)| department.cluster_id == self.cluster.0 && self.sees(id.0));
        departments.map(move |(id, department)| {
            let projects = state
                .projects
                .values()
                .filter(|project| project.department_id == id.0 && self.sees(project.id));
            let view = DepartmentView {
                id: id.0,
                name: department.name.clone(),
                cluster_id: department.cluster_id,
                projects: projects.map(|project| project.name.clone()).collect(),
                quota: by_pool_name(state, &department.quota),
                scheduling_rules: department.scheduling_rules.clone(),
                queues: self.queues(id.0, skips_idle_queues),
                version: state.version_of(id.0),
            };
            (id.0, view)
        })
    }

    pub fn projects(&self, skips_idle_queues: bool) -> impl Iterator<Item = (u64, ProjectView)> {
        let state = self.state();
        let projects = state
            .projects
            .range(self.range(ProjectId))
            .filter(|(id, project)| project.cluster_id == self.cluster.0 && self.sees(id.0));
        projects.map(move |(id, project)| {
            let view = ProjectView {
                id: id.0,
                name: project.name.clone(),
                department: department_name(state, project.department_id),
                department_id: project.department_id,
                cluster_id: project.cluster_id,
                default_node_pools: pool_names(state, &project.default_pool_ids),
                quota: by_pool_name(state, &project.quota),
                allow: project.allow.clone(),
                scheduling_rules: project.scheduling_rules.clone(),
                uid: allot_bus_schemas::posix::assigned_id(id.0),
                queues: self.queues(id.0, skips_idle_queues),
                version: state.version_of(id.0),
            };
            (id.0, view)
        })
    }

    /// Returns the queues of the project or department with this id: its quota, fair share and use
    /// in each pool.
    fn queues(&self, id: u64, skips_idle: bool) -> Vec<QueueView> {
        let state = self.state();
        let default_pool = state.default_pool(self.cluster);
        let queue = |pool: &PoolId| {
            let queue = self.explainer.standing(*pool, id)?;
            let is_idle =
                queue.terms.quota.gpu() == 0 && queue.held + queue.waiting == Amounts::ZERO;
            if skips_idle && is_idle && *pool != default_pool {
                return None;
            }
            let [gpu, cpu, memory] = RESOURCES.map(|resource| {
                let number = |amount: u128| to_decimal(amount, per_unit(resource));
                let unless_unlimited =
                    |amount: u128| if amount == UNLIMITED { None } else { Some(number(amount)) };
                Some(Standing {
                    quota: unless_unlimited(queue.terms.quota[resource]),
                    limit: unless_unlimited(queue.terms.limit[resource]),
                    fair_share: number(queue.share[resource]),
                    held: number(queue.held[resource]),
                    waiting: number(queue.waiting[resource]),
                })
            });
            Some(QueueView {
                node_pool: state.pool_name(*pool).to_owned(),
                rank: queue.terms.rank.into(),
                gpu,
                cpu,
                memory,
            })
        };
        state.pools.keys().filter_map(queue).collect()
    }
}

/// Returns the department's name, or empty text if there is no such department.
pub fn department_name(state: &State, id: u64) -> String {
    state
        .departments
        .get(&DepartmentId(id))
        .map(|department| department.name.clone())
        .unwrap_or_default()
}

pub fn pool_names(state: &State, ids: &[u64]) -> Vec<String> {
    ids.iter().map(|id| state.pool_name(PoolId(*id)).to_owned()).collect()
}

pub fn by_pool_name(state: &State, quotas: &BTreeMap<u64, Quota>) -> BTreeMap<String, Quota> {
    quotas
        .iter()
        .map(|(pool, quota)| (state.pool_name(PoolId(*pool)).to_owned(), quota.clone()))
        .collect()
}
