//! The views of clusters, departments and projects.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ClusterView, Connection, DepartmentView, ProjectView, QueueView, Quota, Standing,
    units::to_decimal,
};
use allot_domain::{
    ClusterId, DepartmentId, PoolId, ProjectId, RESOURCES, State, UNLIMITED, access::Noun,
    organization::ClusterRules, per_unit,
};

use super::Objects;

impl Objects<'_> {
    pub fn clusters(&self) -> impl Iterator<Item = (u64, ClusterView)> {
        let state = self.state();
        let known = state
            .clusters
            .range(self.range(ClusterId))
            .filter(|(id, _)| self.grants.reads(Noun::ClustersMinimal, state, id.0));
        known.map(|(id, cluster)| {
            let nodes = || state.nodes.values().filter(|node| node.cluster == *id);
            let (ready, in_full) =
                (nodes().filter(|node| node.ready).count() as u64, self.sees(id.0));
            let last_connected_at = state.last_contact.get(id).copied().filter(|_| ready == 0);
            let status = match last_connected_at {
                _ if ready > 0 => Connection::Connected,
                Some(_) => Connection::Disconnected,
                None => Connection::WaitingToConnect,
            };
            let view = ClusterView {
                id: id.0,
                name: cluster.name.clone(),
                settings: in_full.then(|| {
                    ClusterRules::of(state, *id)
                        .settings(cluster.settings.clone().unwrap_or_default())
                }),
                status: status.into(),
                last_connected_at,
                nodes: in_full.then(|| nodes().count() as u64),
                ready_nodes: in_full.then_some(ready),
                created_at: state.stamps.get(&id.0).map_or(0, |stamp| stamp.created_at),
                version: state.version_of(id.0),
            };
            (id.0, view)
        })
    }

    pub fn departments(&self) -> impl Iterator<Item = (u64, DepartmentView)> {
        let state = self.explainer.state();
        let own = state
            .departments
            .range(self.range(DepartmentId))
            .filter(|(id, own)| own.cluster_id == self.cluster.0 && self.sees(id.0));
        own.map(|(id, department)| {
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
                queues: self.queues(id.0),
                version: state.version_of(id.0),
            };
            (id.0, view)
        })
    }

    pub fn projects(&self) -> impl Iterator<Item = (u64, ProjectView)> {
        let state = self.explainer.state();
        let own = state
            .projects
            .range(self.range(ProjectId))
            .filter(|(id, project)| project.cluster_id == self.cluster.0 && self.sees(id.0));
        own.map(|(id, project)| {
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
                queues: self.queues(id.0),
                version: state.version_of(id.0),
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
