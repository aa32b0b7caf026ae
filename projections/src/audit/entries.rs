//! Turns an event into its entry in the history, and remembers the names of the objects that the
//! event creates.

use allot_bus_schemas::{
    ActorType, AuditAction, AuditResult, Event, HistoryEntry, Word, change::Kind,
};
use allot_domain::{access::Level, entity_of, outcomes::HIDDEN_WORKLOAD};

use super::{
    changes::changes,
    names::{Name, Names},
    record::Record,
    sentences::{eviction_in_history, sentence},
};
use crate::{
    facts::{self, Namer},
    views::{non_empty, non_zero},
};

/// Returns the event's record, or `None` if this version does not know the event's kind.
///
/// The entry's log position and time come from the event's commit, so the caller fills those in.
pub fn record(event: &Event, names: &mut Names) -> Option<Record> {
    let kind = event.change.as_ref()?.kind.as_ref()?;
    let (entity_type, entity_id) = entity_of(kind);
    learn_name(kind, entity_id, names);
    let actor = match kind {
        // The sender is not authenticated, so the entry is filed under whom they claimed to be.
        Kind::SignInFailed(failed) => failed.target.unwrap_or_default(),
        Kind::CommandRefused(refused) if !refused.login.is_empty() => {
            names.owner_of_login(&refused.login)
        }
        _ => event.actor.unwrap_or_default(),
    };
    let entity = names.get(entity_id).without_fields();
    let origin = event.origin.as_deref();
    let mut place = names.place(entity.scope);
    let mut entry = HistoryEntry {
        id: event.id,
        r#type: kind.word().to_owned(),
        action: action_of(kind).into(),
        subject: match actor.r#type() {
            _ if actor.id != 0 => names.name(actor.id),
            ActorType::Unspecified => "unknown".to_owned(),
            service => service.word().to_owned(),
        },
        subject_type: actor.r#type,
        subject_id: non_zero(actor.id),
        source_ip: origin.and_then(|origin| non_empty(origin.address.clone())),
        http_method: origin.and_then(|origin| non_empty(origin.http_method.clone())),
        url: origin.and_then(|origin| non_empty(origin.url.clone())),
        entity_type: entity_type.into(),
        entity_id: non_zero(entity_id),
        entity_name: entity.name,
        cluster: non_zero(place.cluster).map(|id| names.name(id)),
        project: non_zero(place.project).map(|id| names.name(id)),
        result: AuditResult::Succeeded.into(),
        command_id: non_empty(event.command_id.clone()),
        // The sentence comes first: it may read the old values, which `changes` replaces.
        message: sentence(kind, names),
        changes: changes(kind, entity_id, names),
        ..HistoryEntry::default()
    };
    let mut record = Record { owner: entity.owner, ..Record::default() };
    match kind {
        Kind::CommandRefused(refused) => {
            entry.entity_type = refused.entity_type;
            entry.entity_name = refused.entity_name.clone();
            entry.cluster = non_empty(refused.cluster.clone());
            entry.project = non_empty(refused.project.clone());
            entry.set_result(AuditResult::Failed);
            place = names.place(refused.scope_id);
            record.owner = actor.id;
        }
        Kind::RefusalsSummarised(_) | Kind::SignInFailed(_) | Kind::SignInFailuresSummarised(_) => {
            entry.set_result(AuditResult::Failed);
            record.owner = actor.id;
        }
        Kind::Exported(export) => {
            entry.entity_name = export.what.clone();
            record.owner = actor.id;
        }
        Kind::LoginCreated(login) if entity_id == 0 => entry.entity_name.clone_from(&login.login),
        Kind::LoginEnded(login) if entity_id == 0 => entry.entity_name.clone_from(&login.login),
        Kind::WorkloadEvicted(eviction) | Kind::WorkloadShrunk(eviction)
            if eviction.for_workload_id != 0 =>
        {
            record.other_project = names.get(eviction.for_workload_id).scope;
            record.redacted_message = eviction_in_history(eviction, HIDDEN_WORKLOAD, names);
        }
        _ => {}
    }
    if let Some(number) = entity.member {
        let prefix = format!("member {number}: ");
        for message in [&mut entry.message, &mut record.redacted_message] {
            if !message.is_empty() {
                message.insert_str(0, &prefix);
            }
        }
    }
    Some(Record { entry: Some(entry), ..record }.at(place))
}

/// Classifies a refused request, such as `create-project`, by its first word.
fn refused_action(request: &str) -> AuditAction {
    match request.split('-').next().unwrap_or(request) {
        "apply" | "command" => AuditAction::Unspecified,
        "create" | "submit" | "enroll" => AuditAction::Create,
        "delete" => AuditAction::Delete,
        "reset" | "rotate" => AuditAction::PasswordReset,
        "read" => AuditAction::Read,
        "connect" | "visit" => AuditAction::Connect,
        _ => AuditAction::Update,
    }
}

fn action_of(kind: &Kind) -> AuditAction {
    let word = kind.word();
    match kind {
        Kind::CommandRefused(refused) => refused_action(&refused.action),
        Kind::RefusalsSummarised(_) => AuditAction::Unspecified,
        Kind::SignedIn(_) | Kind::LoginCreated(_) | Kind::SessionRenewed(_) => AuditAction::Login,
        Kind::SignInFailed(_) | Kind::SignInFailuresSummarised(_) => AuditAction::Login,
        Kind::SignedOut(_) | Kind::LoginEnded(_) => AuditAction::Logout,
        Kind::PasswordReset(_) | Kind::SecretRotated(_) => AuditAction::PasswordReset,
        Kind::PasswordSet(_) => AuditAction::PasswordSet,
        Kind::Exported(_) => AuditAction::Export,
        Kind::PodEntered(_) | Kind::VolumeOpened(_) => AuditAction::Connect,
        Kind::LogStarted(_) | Kind::NodeEnrolled(_) | Kind::WorkloadSubmitted(_) => {
            AuditAction::Create
        }
        Kind::WorkloadDeleting(_) => AuditAction::Delete,
        _ if word.ends_with("-created") => AuditAction::Create,
        _ if word.ends_with("-deleted") => AuditAction::Delete,
        _ => AuditAction::Update,
    }
}

/// Records the name and scope of the object with this id, if the event creates or moves it.
fn learn_name(kind: &Kind, id: u64, names: &mut Names) {
    let named = |name: &str, scope| Name { name: name.to_owned(), scope, ..Name::default() };
    let scope =
        |name: &str, level, parent| Name { above: Some((level, parent)), ..named(name, id) };
    let name = match kind {
        Kind::ClusterCreated(cluster) => scope(&cluster.name, Level::Cluster, 0),
        Kind::DepartmentCreated(department) => {
            scope(&department.name, Level::Department, department.cluster_id)
        }
        Kind::ProjectCreated(project) | Kind::ProjectUpdated(project) => {
            scope(&project.name, Level::Project, project.department_id)
        }
        Kind::NodePoolCreated(pool) => {
            named(pool.settings.as_ref().map_or("", |settings| &settings.name), pool.cluster_id)
        }
        Kind::TopologyCreated(topology) => named(&topology.name, topology.cluster_id),
        Kind::NodeEnrolled(node) => named(&node.name, node.cluster_id),
        Kind::JoinTokenCreated(token) => named(&id.to_string(), token.cluster_id),
        Kind::WorkloadSubmitted(workload) => {
            return names.learn(id, named(&workload.name, workload.project_id));
        }
        Kind::MemberAdded(added) => {
            let member =
                Name { member: Some(added.number), ..names.get(added.set_id).without_fields() };
            return names.learn(id, member);
        }
        Kind::UserCreated(subject)
        | Kind::UserUpdated(subject)
        | Kind::ServiceAccountCreated(subject)
        | Kind::ServiceAccountUpdated(subject) => {
            Name { owner: id, ..named(&subject.name, subject.scope_id) }
        }
        Kind::AccessKeyCreated(key) => {
            Name { owner: key.user_id, ..named(&key.name, names.get(key.user_id).scope) }
        }
        Kind::SignedIn(login) | Kind::LoginCreated(login) => {
            return names.learn_login(&login.login, login.actor.unwrap_or_default());
        }
        Kind::AssetCreated(asset) => {
            Name { owner: asset.owner_id, ..named(&asset.name, asset.scope_id) }
        }
        Kind::RoleCreated(role) => named(&role.name, 0),
        Kind::AccessRuleCreated(rule) => {
            Name { owner: rule.subject_id, ..named(&facts::holder_of(rule, names), rule.scope_id) }
        }
        Kind::IdentityProviderCreated(provider) => {
            named(provider.settings.as_ref().map_or("", |settings| &settings.name), 0)
        }
        _ => return,
    };
    let fields = names.get(id).fields.clone();
    names.learn(id, Name { fields, ..name });
}
