//! Finds an object's name, scope and cluster from its id.

use allot_bus_schemas::{EntityType, Locate, Location, Refusal, Word};
use allot_domain::{
    ClusterId, DepartmentId, NodeId, PoolId, ProjectId, State, SubjectId, TopologyId, WorkloadId,
    access::{Grants, Noun, Permission, Verb},
};

/// An object that is hidden from the caller gets the same answer as one that does not exist.
pub(super) fn locate(state: &State, grants: &Grants, locate: &Locate) -> Result<Location, Refusal> {
    let kind = locate.r#type();
    let id = locate.id;
    location(state, grants, kind, id).ok_or_else(|| {
        Refusal::not_found(format!(
            "there is no {} with the id {id}; list them for their ids",
            kind.word()
        ))
    })
}

fn location(state: &State, grants: &Grants, kind: EntityType, id: u64) -> Option<Location> {
    let (_, scope) = state.permission_scope_of(id)?;
    let name = name_of(state, kind, id)?;
    // Whoever may list a cluster's pools may see their names.
    let is_listable_pool = kind == EntityType::NodePool
        && grants
            .places_with(Permission(Noun::NodePoolsMinimal, Verb::Read))
            .any(|place| place.cluster == 0 || place.cluster == scope);
    if !grants.knows(state, id) && !is_listable_pool {
        return None;
    }
    let place = state.place_or_account(scope);
    let project =
        if kind == EntityType::Workload { state.project_name(ProjectId(scope)) } else { "" };
    Some(Location {
        name,
        lineage: place.lineage(),
        cluster: state.cluster_name(place.cluster).to_owned(),
        scope: state.write_scope(place, true),
        project: project.to_owned(),
    })
}

/// Returns `None` if no object of this kind has the id.
fn name_of(state: &State, kind: EntityType, id: u64) -> Option<String> {
    let member = state.access.members.get(&SubjectId(id));
    Some(match kind {
        EntityType::Cluster => state.clusters.get(&ClusterId(id))?.name.clone(),
        EntityType::Department => state.departments.get(&DepartmentId(id))?.name.clone(),
        EntityType::Project => state.projects.get(&ProjectId(id))?.name.clone(),
        EntityType::NodePool => {
            state.pools.get(&PoolId(id))?;
            state.pool_name(PoolId(id)).to_owned()
        }
        EntityType::Topology => state.topologies.get(&TopologyId(id))?.name.clone(),
        EntityType::Node => state.nodes.get(&NodeId(id))?.name.to_string(),
        EntityType::Workload => {
            let workload = state.workloads.get(&WorkloadId(id));
            workload.filter(|workload| workload.member_of.is_none())?.name().to_owned()
        }
        EntityType::User => member.filter(|member| member.is_user)?.name.to_string(),
        EntityType::ServiceAccount => member.filter(|member| !member.is_user)?.name.to_string(),
        EntityType::Role => state.access.roles.get(&id)?.name.clone(),
        EntityType::AccessRule => state.access.rules.get(&id)?.id.to_string(),
        _ => state.assets.get(&id).filter(|asset| asset.r#type() == kind)?.name.clone(),
    })
}
