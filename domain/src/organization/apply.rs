//! Applies the events about clusters, departments, projects, pools and topologies to the state.

use std::sync::Arc;

use allot_bus_schemas::{Cluster, Department, EntityType, NodePool, Project, Topology};

use crate::{
    ClusterId, Corrupt, DepartmentId, PoolId, ProjectId, State, TopologyId, Touched, WorkloadId,
    workloads,
};

/// Does the bookkeeping that every change to the organization needs.
pub(crate) fn note_change(state: &mut State, touched: &mut Touched) {
    touched.organization = true;
    state.inputs += 1;
    // A project that moves to another department comes under other access rules.
    state.access.version += 1;
}

pub(crate) fn set_cluster(state: &mut State, cluster: &Cluster) -> Result<(), Corrupt> {
    state.claim_name(EntityType::Cluster, 0, &cluster.name, cluster.id);
    state.clusters.insert(ClusterId(cluster.id), Arc::new(cluster.clone()));
    Ok(())
}

pub(crate) fn remove_cluster(state: &mut State, id: u64) -> Result<(), Corrupt> {
    let cluster = state.clusters.remove(&ClusterId(id)).ok_or(Corrupt::Missing("cluster", id))?;
    state.names.remove(EntityType::Cluster, 0, &cluster.name);
    state.last_contact.remove(&ClusterId(id));
    state.finished.remove(&ClusterId(id));
    Ok(())
}

pub(crate) fn set_department(state: &mut State, department: &Department) -> Result<(), Corrupt> {
    let id = department.id;
    state.claim_name(EntityType::Department, department.cluster_id, &department.name, id);
    state.departments.insert(DepartmentId(id), Arc::new(department.clone()));
    Ok(())
}

pub(crate) fn remove_department(state: &mut State, id: u64) -> Result<(), Corrupt> {
    let department =
        state.departments.remove(&DepartmentId(id)).ok_or(Corrupt::Missing("department", id))?;
    state.names.remove(EntityType::Department, department.cluster_id, &department.name);
    Ok(())
}

pub(crate) fn set_project(state: &mut State, project: &Project) -> Result<(), Corrupt> {
    state.claim_name(EntityType::Project, project.cluster_id, &project.name, project.id);
    state.projects.insert(ProjectId(project.id), Arc::new(project.clone()));
    Ok(())
}

/// Removes a project, with its remaining workloads and its usage.
pub(crate) fn remove_project(
    state: &mut State,
    id: u64,
    touched: &mut Touched,
) -> Result<(), Corrupt> {
    for workload_id in state.names.clone().children(EntityType::Workload, id) {
        workloads::apply::remove(state, WorkloadId(workload_id), touched)?;
    }
    let project = state.projects.remove(&ProjectId(id)).ok_or(Corrupt::Missing("project", id))?;
    state.names.remove(EntityType::Project, project.cluster_id, &project.name);
    for pool_id in state.pools.keys() {
        state.usage.remove(&(*pool_id, ProjectId(id)));
    }
    Ok(())
}

pub(crate) fn set_pool(state: &mut State, pool: &NodePool) -> Result<(), Corrupt> {
    let settings =
        pool.settings.as_ref().ok_or(Corrupt::Missing("the settings of pool", pool.id))?;
    state.claim_name(EntityType::NodePool, pool.cluster_id, &settings.name, pool.id);
    state.pools.insert(PoolId(pool.id), Arc::new(pool.clone()));
    Ok(())
}

/// Removes a pool, with the quotas and the usage in it, and takes it off projects' default pools.
pub(crate) fn remove_pool(state: &mut State, id: u64) -> Result<(), Corrupt> {
    let name = state.pool_name(PoolId(id)).to_owned();
    let pool = state.pools.remove(&PoolId(id)).ok_or(Corrupt::Missing("pool", id))?;
    state.names.remove(EntityType::NodePool, pool.cluster_id, &name);
    for (department_id, mut department) in state.departments.clone() {
        Arc::make_mut(&mut department).quota.remove(&id);
        state.departments.insert(department_id, department);
    }
    for (project_id, mut project) in state.projects.clone() {
        let edited = Arc::make_mut(&mut project);
        edited.quota.remove(&id);
        edited.default_pool_ids.retain(|pool_id| *pool_id != id);
        state.projects.insert(project_id, project);
        state.usage.remove(&(PoolId(id), project_id));
    }
    Ok(())
}

pub(crate) fn set_topology(state: &mut State, topology: &Topology) -> Result<(), Corrupt> {
    state.claim_name(EntityType::Topology, topology.cluster_id, &topology.name, topology.id);
    state.topologies.insert(TopologyId(topology.id), Arc::new(topology.clone()));
    Ok(())
}

pub(crate) fn remove_topology(state: &mut State, id: u64) -> Result<(), Corrupt> {
    let topology =
        state.topologies.remove(&TopologyId(id)).ok_or(Corrupt::Missing("topology", id))?;
    state.names.remove(EntityType::Topology, topology.cluster_id, &topology.name);
    Ok(())
}
