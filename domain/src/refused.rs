//! What the audit history records about a command that was refused.

use allot_bus_schemas::{
    CommandRefused, DEFAULT, EntityType, Refusal, Word, action::Kind as Action,
    limits::USER_NAME_CHARACTERS,
};

use crate::{State, access::Scope};

/// Describes what an action attempted, and on which object. [`refusal_record`] completes the event.
pub fn attempted(action: &Action) -> CommandRefused {
    let (entity_type, entity_name) = target_of(action);
    let project = match action {
        Action::SubmitWorkload(workload) => workload.project.as_str(),
        Action::UpdateWorkload(workload) => &workload.project,
        Action::SuspendWorkload(workload)
        | Action::ResumeWorkload(workload)
        | Action::DeleteWorkload(workload) => &workload.project,
        _ => "",
    };
    let scope = match action {
        Action::ApplyAccessRule(rule) => rule.scope.as_str(),
        Action::ApplyAsset(asset) => &asset.scope,
        Action::SetCredential(credential) => &credential.scope,
        Action::SetChannel(channel) => &channel.scope,
        Action::ApplyPolicy(policy) => &policy.scope,
        Action::DeleteAsset(asset) => &asset.scope,
        _ => "",
    };
    let role = match action {
        Action::ApplyAccessRule(rule) => rule.role.as_str(),
        _ => "",
    };
    CommandRefused {
        action: action.word().to_owned(),
        entity_type: entity_type.into(),
        entity_name,
        project: truncate(project),
        scope: truncate(scope),
        role: truncate(role),
        ..CommandRefused::default()
    }
}

/// Completes the event for a refused request. It is filed under the narrowest existing scope that
/// the request named, so that the administrators of that scope see it in the history.
pub fn refusal_record(
    state: &State,
    cluster: &str,
    mut attempt: CommandRefused,
    refusal: Refusal,
) -> CommandRefused {
    use EntityType::{Cluster, Department, JoinToken, Node, NodePool, Project, Topology, Workload};
    attempt.refusal = Some(refusal);
    if let Ok(scope) = Scope::read(&attempt.scope) {
        let (cluster, scope_id) = scope.locate(state, cluster);
        return CommandRefused { cluster: truncate(cluster), scope_id, ..attempt };
    }
    let kind = attempt.entity_type();
    let cluster = match kind {
        Cluster => attempt.entity_name.as_str(),
        Department | Project | Workload | Node | NodePool | Topology | JoinToken => cluster,
        // Everything else belongs to the account as a whole.
        _ => return CommandRefused { entity_name: truncate(&attempt.entity_name), ..attempt },
    };
    // If there is no such cluster, the event is filed under the account, whose id is 0.
    let cluster_id = state.find_cluster(cluster).map_or(0, |id| id.0);
    let narrower_id = match kind {
        Workload => state.find(Project, cluster_id, &attempt.project).ok(),
        Department | Project => state.find(kind, cluster_id, &attempt.entity_name).ok(),
        _ => None,
    };
    CommandRefused {
        cluster: truncate(if cluster.is_empty() { DEFAULT } else { cluster }),
        scope_id: narrower_id.unwrap_or(cluster_id),
        entity_name: truncate(&attempt.entity_name),
        project: truncate(&attempt.project),
        ..attempt
    }
}

/// The names in a refused request have not been checked, and may be of any length.
fn truncate(text: &str) -> String {
    text.chars().take(USER_NAME_CHARACTERS).collect()
}

/// Returns the type and the truncated name of the object that an action is aimed at.
fn target_of(action: &Action) -> (EntityType, String) {
    use EntityType as Type;
    let (entity_type, name): (Type, &str) = match action {
        Action::ApplyCluster(cluster) => (Type::Cluster, &cluster.name),
        Action::ApplyDepartment(department) => (Type::Department, &department.name),
        Action::DeleteDepartment(named) => (Type::Department, &named.name),
        Action::ApplyProject(project) => (Type::Project, &project.name),
        Action::AllowInProject(project) => (Type::Project, &project.name),
        Action::DeleteProject(named) => (Type::Project, &named.name),
        Action::UpdateQuota(update) => (update.r#type(), &update.name),
        Action::ApplyNodePool(pool) => (Type::NodePool, &pool.name),
        Action::DeleteNodePool(named) => (Type::NodePool, &named.name),
        Action::ApplyTopology(topology) => (Type::Topology, &topology.name),
        Action::DeleteTopology(named) => (Type::Topology, &named.name),
        Action::EnrollNode(node) => (Type::Node, &node.name),
        Action::LabelNode(node) => (Type::Node, &node.name),
        Action::TaintNode(node) => (Type::Node, &node.name),
        Action::DeleteNode(node)
        | Action::CordonNode(node)
        | Action::UncordonNode(node)
        | Action::DrainNode(node) => (Type::Node, &node.name),
        Action::SubmitWorkload(workload) => (Type::Workload, &workload.name),
        Action::UpdateWorkload(workload) => (Type::Workload, &workload.name),
        Action::ScaleWorkload(_) => (Type::Workload, ""),
        Action::SuspendWorkload(workload)
        | Action::ResumeWorkload(workload)
        | Action::DeleteWorkload(workload) => (Type::Workload, &workload.name),
        Action::DeleteCluster(named) => (Type::Cluster, &named.name),
        Action::CreateJoinToken(_) => (Type::JoinToken, ""),
        Action::DeleteJoinToken(named) => (Type::JoinToken, &named.name),
        Action::ApplyUser(user) => (Type::User, &user.name),
        Action::UpdateUser(user) => (Type::User, &user.name),
        Action::DeleteUser(user) => (Type::User, &user.name),
        Action::ResetPassword(user) => (Type::User, &user.name),
        Action::ApplyServiceAccount(account) => (Type::ServiceAccount, &account.name),
        Action::UpdateServiceAccount(account) => (Type::ServiceAccount, &account.name),
        Action::DeleteServiceAccount(account) => (Type::ServiceAccount, &account.name),
        Action::RotateSecret(account) => (Type::ServiceAccount, &account.name),
        Action::CreateAccessKey(key) => (Type::AccessKey, &key.name),
        Action::DeleteAccessKey(key) => (Type::AccessKey, &key.name),
        Action::ApplyRole(role) => (Type::Role, &role.name),
        Action::UpdateRole(role) => (Type::Role, &role.name),
        Action::DeleteRole(role) => (Type::Role, &role.name),
        Action::ApplyAccessRule(rule) => {
            let holder =
                [&rule.user, &rule.service_account].into_iter().find(|name| !name.is_empty());
            (Type::AccessRule, holder.unwrap_or(&rule.group).as_str())
        }
        Action::DeleteAccessRule(rule) => (Type::AccessRule, &rule.name),
        Action::ApplyIdentityProvider(provider) => (Type::IdentityProvider, &provider.name),
        Action::SetProviderSecret(provider) => (Type::IdentityProvider, &provider.name),
        Action::DeleteIdentityProvider(provider) => (Type::IdentityProvider, &provider.name),
        Action::ApplyAsset(asset) => (asset.r#type(), &asset.name),
        Action::SetCredential(credential) => (Type::Credential, &credential.name),
        Action::SetChannel(channel) => (Type::Channel, &channel.name),
        // A policy is named after the kind of workload that it is for.
        Action::ApplyPolicy(policy) => {
            return (Type::Policy, policy.workload_kind().word().to_lowercase());
        }
        Action::DeleteAsset(asset) => (asset.r#type(), &asset.name),
        Action::CreateLogin(_) | Action::SignOut(_) => (Type::Login, ""),
        Action::ReportNode(_)
        | Action::ReportPod(_)
        | Action::ReportDeletion(_)
        | Action::MarkNode(_) => (Type::Node, ""),
        Action::Expire(_)
        | Action::RaiseLogVersion(_)
        | Action::ApplySettings(_)
        | Action::UpdateSettings(_)
        | Action::RecordExport(_) => (Type::Account, ""),
    };
    (entity_type, truncate(name))
}
