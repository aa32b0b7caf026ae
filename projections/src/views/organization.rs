//! The views of clusters, departments and projects.

use std::collections::BTreeMap;

use allot_bus_schemas::{ClusterView, DepartmentView, ProjectView, QueueView, Quota, Standing, units::to_decimal};
use allot_domain::{ClusterId, DepartmentId, PoolId, ProjectId, RESOURCES, State, UNLIMITED, per_unit};

use super::Objects;

impl Objects<'_> {
    pub fn clusters(&self) -> impl Iterator<Item = (u64, ClusterView)> {
        let clusters = self.explainer.state().clusters.range(self.range(ClusterId));
        clusters.map(|(id, cluster)| {
            (id.0, ClusterView { id: id.0, name: cluster.name.clone(), settings: cluster.settings.clone() })
        })
    }

    pub fn departments(&self) -> impl Iterator<Item = (u64, DepartmentView)> {
        let state = self.explainer.state();
        let own = state.departments.range(self.range(DepartmentId)).filter(|(_, own)| own.cluster_id == self.cluster.0);
        own.map(|(id, department)| {
            let projects = state.projects.values().filter(|project| project.department_id == id.0);
            let view = DepartmentView {
                id: id.0,
                name: department.name.clone(),
                cluster_id: department.cluster_id,
                projects: projects.map(|project| project.name.clone()).collect(),
                quota: by_pool_name(state, &department.quota),
                queues: self.queues(id.0),
            };
            (id.0, view)
        })
    }

    pub fn projects(&self) -> impl Iterator<Item = (u64, ProjectView)> {
        let state = self.explainer.state();
        let own =
            state.projects.range(self.range(ProjectId)).filter(|(_, project)| project.cluster_id == self.cluster.0);
        own.map(|(id, project)| {
            let view = ProjectView {
                id: id.0,
                name: project.name.clone(),
                department: department_name(state, project.department_id),
                cluster_id: project.cluster_id,
                default_node_pools: pool_names(state, &project.default_pool_ids),
                quota: by_pool_name(state, &project.quota),
                queues: self.queues(id.0),
            };
            (id.0, view)
        })
    }

    fn queues(&self, id: u64) -> Vec<QueueView> {
        let state = self.explainer.state();
        let queue = |pool: &PoolId| {
            let queue = self.explainer.standing(*pool, id)?;
            let [gpu, cpu, memory] = RESOURCES.map(|resource| {
                let number = |amount: u128| to_decimal(amount, per_unit(resource));
                let bound = |amount: u128| (amount != UNLIMITED).then(|| number(amount));
                Some(Standing {
                    quota: bound(queue.terms.quota[resource]),
                    limit: bound(queue.terms.limit[resource]),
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

pub fn department_name(state: &State, id: u64) -> String {
    state.departments.get(&DepartmentId(id)).map(|department| department.name.clone()).unwrap_or_default()
}

pub fn pool_names(state: &State, ids: &[u64]) -> Vec<String> {
    ids.iter().map(|id| state.pool_name(PoolId(*id)).to_owned()).collect()
}

pub fn by_pool_name(state: &State, quotas: &BTreeMap<u64, Quota>) -> BTreeMap<String, Quota> {
    quotas.iter().map(|(pool, quota)| (state.pool_name(PoolId(*pool)).to_owned(), quota.clone())).collect()
}
