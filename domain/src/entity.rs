//! Which object an event or an action is about.

use allot_bus_schemas::{CommandRefused, EntityType, action, change::Kind};

/// The type and id of the object that an event is about. The id is 0 for the account and for logins.
pub fn entity_of(kind: &Kind) -> (EntityType, u64) {
    use EntityType as Type;
    match kind {
        Kind::LogStarted(_)
        | Kind::WriterElected(_)
        | Kind::CommandRefused(_)
        | Kind::RefusalsSummarised(_)
        | Kind::UserCreated(_) => (Type::Account, 0),
        Kind::LoginCreated(_) | Kind::LoginEnded(_) => (Type::Login, 0),

        Kind::ClusterCreated(cluster) | Kind::ClusterUpdated(cluster) => (Type::Cluster, cluster.id),
        Kind::DepartmentCreated(department) | Kind::DepartmentUpdated(department) => (Type::Department, department.id),
        Kind::DepartmentDeleted(id) => (Type::Department, id.id),
        Kind::ProjectCreated(project) | Kind::ProjectUpdated(project) => (Type::Project, project.id),
        Kind::ProjectDeleted(id) => (Type::Project, id.id),
        Kind::NodePoolCreated(pool) | Kind::NodePoolUpdated(pool) => (Type::NodePool, pool.id),
        Kind::NodePoolDeleted(id) => (Type::NodePool, id.id),
        Kind::TopologyCreated(topology) | Kind::TopologyUpdated(topology) => (Type::Topology, topology.id),
        Kind::TopologyDeleted(id) => (Type::Topology, id.id),

        Kind::NodeEnrolled(node) => (Type::Node, node.id),
        Kind::NodeInventoried(change) => (Type::Node, change.node_id),
        Kind::NodeLabelled(change) => (Type::Node, change.node_id),
        Kind::NodeTainted(change) => (Type::Node, change.node_id),
        Kind::NodeMoved(change) => (Type::Node, change.node_id),
        Kind::NodeReady(id)
        | Kind::NodeNotReady(id)
        | Kind::NodeCordoned(id)
        | Kind::NodeUncordoned(id)
        | Kind::NodeDeleted(id) => (Type::Node, id.id),

        Kind::WorkloadSubmitted(workload) => (Type::Workload, workload.id),
        Kind::WorkloadPlaced(placement) | Kind::WorkloadGrown(placement) => (Type::Workload, placement.workload_id),
        Kind::PodStarted(run) => (Type::Workload, run.workload_id),
        Kind::PodEnded(ended) => (Type::Workload, ended.run.unwrap_or_default().workload_id),
        Kind::WorkloadEvicted(eviction) | Kind::WorkloadShrunk(eviction) => (Type::Workload, eviction.workload_id),
        Kind::WorkloadRetried(failure) | Kind::WorkloadFailed(failure) => (Type::Workload, failure.workload_id),
        Kind::RoomHeld(held) => (Type::Workload, held.placement.as_ref().map_or(0, |room| room.workload_id)),
        Kind::NodesReserved(reservation) => (Type::Workload, reservation.workload_id),
        Kind::WorkloadCompleted(id)
        | Kind::WorkloadSuspended(id)
        | Kind::WorkloadResumed(id)
        | Kind::WorkloadDeleting(id)
        | Kind::WorkloadDeleted(id)
        | Kind::WorkloadRetired(id)
        | Kind::RoomReleased(id)
        | Kind::ReservationEnded(id) => (Type::Workload, id.id),
    }
}

/// What a refusal's event keeps of the action: what was attempted, and on what.
pub fn attempted(action: &action::Kind) -> CommandRefused {
    use EntityType as Type;
    use action::Kind as Action;
    let (entity_type, name, project) = match action {
        Action::ApplyCluster(cluster) => (Type::Cluster, cluster.name.as_str(), ""),
        Action::ApplyDepartment(department) => (Type::Department, department.name.as_str(), ""),
        Action::DeleteDepartment(named) => (Type::Department, named.name.as_str(), ""),
        Action::ApplyProject(project) => (Type::Project, project.name.as_str(), ""),
        Action::DeleteProject(named) => (Type::Project, named.name.as_str(), ""),
        Action::UpdateQuota(update) => (update.r#type(), update.name.as_str(), ""),
        Action::ApplyNodePool(pool) => (Type::NodePool, pool.name.as_str(), ""),
        Action::DeleteNodePool(named) => (Type::NodePool, named.name.as_str(), ""),
        Action::ApplyTopology(topology) => (Type::Topology, topology.name.as_str(), ""),
        Action::DeleteTopology(named) => (Type::Topology, named.name.as_str(), ""),
        Action::EnrollNode(node) => (Type::Node, node.name.as_str(), ""),
        Action::LabelNode(node) => (Type::Node, node.name.as_str(), ""),
        Action::TaintNode(node) => (Type::Node, node.name.as_str(), ""),
        Action::DeleteNode(node) | Action::CordonNode(node) | Action::UncordonNode(node) | Action::DrainNode(node) => {
            (Type::Node, node.name.as_str(), "")
        }
        Action::SubmitWorkload(workload) => (Type::Workload, workload.name.as_str(), workload.project.as_str()),
        Action::SuspendWorkload(workload) | Action::ResumeWorkload(workload) | Action::DeleteWorkload(workload) => {
            (Type::Workload, workload.name.as_str(), workload.project.as_str())
        }
        Action::CreateLogin(_) => (Type::Login, "", ""),
        Action::ReportNode(_) | Action::ReportPod(_) | Action::MarkNode(_) => (Type::Node, "", ""),
        Action::Expire(_) => (Type::Account, "", ""),
    };
    // These names have not been checked, and may be of any length.
    let cut = |text: &str| text.chars().take(allot_bus_schemas::limits::NAME_CHARACTERS).collect();
    CommandRefused {
        action: action.word().to_owned(),
        entity_type: entity_type.into(),
        entity_name: cut(name),
        project: cut(project),
        refusal: None,
    }
}
