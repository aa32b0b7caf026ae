//! Folds the organization's events into the state.

use std::sync::Arc;

use allot_bus_schemas::{EntityType, change::Kind};

use crate::{
    ClusterId, Corrupt, DepartmentId, PoolId, ProjectId, State, TopologyId, Touched, WorkloadId,
    workloads,
};

pub(crate) fn apply(state: &mut State, kind: &Kind, touched: &mut Touched) -> Result<(), Corrupt> {
    touched.organization = true;
    state.inputs += 1;
    // A project that moves comes under other rules.
    state.access.version += 1;
    match kind {
        Kind::ClusterCreated(cluster) | Kind::ClusterUpdated(cluster) => {
            state.claim_name(EntityType::Cluster, 0, &cluster.name, cluster.id);
            state.clusters.insert(ClusterId(cluster.id), Arc::new(cluster.clone()));
        }
        Kind::DepartmentCreated(department) | Kind::DepartmentUpdated(department) => {
            state.claim_name(
                EntityType::Department,
                department.cluster_id,
                &department.name,
                department.id,
            );
            state.departments.insert(DepartmentId(department.id), Arc::new(department.clone()));
        }
        Kind::ProjectCreated(project) | Kind::ProjectUpdated(project) => {
            state.claim_name(EntityType::Project, project.cluster_id, &project.name, project.id);
            state.projects.insert(ProjectId(project.id), Arc::new(project.clone()));
        }
        Kind::NodePoolCreated(pool) | Kind::NodePoolUpdated(pool) => {
            let settings =
                pool.settings.as_ref().ok_or(Corrupt::Missing("the settings of pool", pool.id))?;
            state.claim_name(EntityType::NodePool, pool.cluster_id, &settings.name, pool.id);
            state.pools.insert(PoolId(pool.id), Arc::new(pool.clone()));
        }
        Kind::TopologyCreated(topology) | Kind::TopologyUpdated(topology) => {
            state.claim_name(
                EntityType::Topology,
                topology.cluster_id,
                &topology.name,
                topology.id,
            );
            state.topologies.insert(TopologyId(topology.id), Arc::new(topology.clone()));
        }
        Kind::DepartmentDeleted(id) => {
            let gone = state
                .departments
                .remove(&DepartmentId(id.id))
                .ok_or(Corrupt::Missing("department", id.id))?;
            state.names.remove(EntityType::Department, gone.cluster_id, &gone.name);
        }
        Kind::ClusterDeleted(id) => {
            let gone = state
                .clusters
                .remove(&ClusterId(id.id))
                .ok_or(Corrupt::Missing("cluster", id.id))?;
            state.names.remove(EntityType::Cluster, 0, &gone.name);
            state.last_contact.remove(&ClusterId(id.id));
            state.finished.remove(&ClusterId(id.id));
        }
        Kind::TopologyDeleted(id) => {
            let gone = state
                .topologies
                .remove(&TopologyId(id.id))
                .ok_or(Corrupt::Missing("topology", id.id))?;
            state.names.remove(EntityType::Topology, gone.cluster_id, &gone.name);
        }
        Kind::ProjectDeleted(id) => remove_project(state, ProjectId(id.id), touched)?,
        Kind::NodePoolDeleted(id) => remove_pool(state, PoolId(id.id))?,
        _ => return Err(Corrupt::UnknownKind),
    }
    Ok(())
}

fn remove_project(state: &mut State, id: ProjectId, touched: &mut Touched) -> Result<(), Corrupt> {
    for workload in state.names.clone().children(EntityType::Workload, id.0) {
        workloads::remove(state, WorkloadId(workload), touched)?;
    }
    let gone = state.projects.remove(&id).ok_or(Corrupt::Missing("project", id.0))?;
    state.names.remove(EntityType::Project, gone.cluster_id, &gone.name);
    for pool in state.pools.clone().keys() {
        state.usage.remove(&(*pool, id));
    }
    Ok(())
}

fn remove_pool(state: &mut State, id: PoolId) -> Result<(), Corrupt> {
    let name = state.pool_name(id).to_owned();
    let gone = state.pools.remove(&id).ok_or(Corrupt::Missing("pool", id.0))?;
    state.names.remove(EntityType::NodePool, gone.cluster_id, &name);
    for (key, mut department) in state.departments.clone() {
        Arc::make_mut(&mut department).quota.remove(&id.0);
        state.departments.insert(key, department);
    }
    for (key, mut project) in state.projects.clone() {
        let edited = Arc::make_mut(&mut project);
        edited.quota.remove(&id.0);
        edited.default_pool_ids.retain(|pool| *pool != id.0);
        state.projects.insert(key, project);
        state.usage.remove(&(id, key));
    }
    Ok(())
}
