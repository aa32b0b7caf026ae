//! From an object's id to its names.

use allot_bus_schemas::{EntityType, Locate, Location, Refusal, Word};
use allot_domain::{
    ClusterId, DepartmentId, NodeId, PoolId, ProjectId, State, SubjectId, TopologyId, WorkloadId,
    access::{Grants, Noun, Permission, Verb},
};

/// What is hidden from the caller gets the same answer as what does not exist.
pub(super) fn locate(state: &State, grants: &Grants, locate: &Locate) -> Result<Location, Refusal> {
    let (kind, id) = (locate.r#type(), locate.id);
    let found = || {
        let ((_, scope), name) = (state.guard_of(id)?, name_of(state, kind, id)?);
        let may_name = kind == EntityType::NodePool
            && grants
                .places_with(Permission(Noun::NodePoolsMinimal, Verb::Read))
                .any(|place| [0, scope].contains(&place.cluster));
        let place = (grants.knows(state, id) || may_name).then(|| state.place_or_account(scope))?;
        Some(Location {
            name,
            lineage: place.lineage(),
            cluster: state.cluster_name(place.cluster).to_owned(),
            scope: state.write_scope(place, true),
            project: if kind == EntityType::Workload {
                state.project_name(ProjectId(scope))
            } else {
                ""
            }
            .to_owned(),
        })
    };
    found().ok_or_else(|| {
        Refusal::not_found(format!(
            "there is no {} with the id {id}; list them for their ids",
            kind.word()
        ))
    })
}

fn name_of(state: &State, kind: EntityType, id: u64) -> Option<String> {
    let member =
        |is_user| state.access.members.get(&SubjectId(id)).filter(|own| own.is_user == is_user);
    Some(match kind {
        EntityType::Cluster => state.clusters.get(&ClusterId(id))?.name.clone(),
        EntityType::Department => state.departments.get(&DepartmentId(id))?.name.clone(),
        EntityType::Project => state.projects.get(&ProjectId(id))?.name.clone(),
        EntityType::NodePool => {
            state.pools.contains_key(&PoolId(id)).then(|| state.pool_name(PoolId(id)))?.to_owned()
        }
        EntityType::Topology => state.topologies.get(&TopologyId(id))?.name.clone(),
        EntityType::Node => state.nodes.get(&NodeId(id))?.name.to_string(),
        EntityType::Workload => state
            .workloads
            .get(&WorkloadId(id))
            .filter(|own| own.member_of.is_none())?
            .name()
            .to_owned(),
        EntityType::User => member(true)?.name.to_string(),
        EntityType::ServiceAccount => member(false)?.name.to_string(),
        EntityType::Role => state.access.roles.get(&id)?.name.clone(),
        EntityType::AccessRule => state.access.rules.get(&id)?.id.to_string(),
        _ => state.assets.get(&id).filter(|own| own.r#type() == kind)?.name.clone(),
    })
}
