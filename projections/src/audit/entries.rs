//! From an event to its entry in the history.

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
use crate::facts::{self, Namer};

/// Without its position and time. `None` if the event is of an unknown kind.
pub fn record(event: &Event, names: &mut Names) -> Option<Record> {
    let kind = event.change.as_ref()?.kind.as_ref()?;
    let (entity_type, entity_id) = entity_of(kind);
    learn_name(kind, entity_id, names);
    let actor = match kind {
        // Nobody knows who sent these, so they are filed under whom the sender claimed to be.
        Kind::SignInFailed(failed) => failed.target.unwrap_or_default(),
        Kind::CommandRefused(refused) if !refused.login.is_empty() => {
            names.owner_of_login(&refused.login)
        }
        _ => event.actor.unwrap_or_default(),
    };
    let entity = names.get(entity_id).without_fields();
    let stated = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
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
        subject_id: Some(actor.id).filter(|id| *id != 0),
        source_ip: origin.and_then(|origin| stated(&origin.address)),
        http_method: origin.and_then(|origin| stated(&origin.http_method)),
        url: origin.and_then(|origin| stated(&origin.url)),
        entity_type: entity_type.into(),
        entity_id: Some(entity_id).filter(|id| *id != 0),
        entity_name: entity.name,
        cluster: (place.cluster != 0).then(|| names.name(place.cluster)),
        project: (place.project != 0).then(|| names.name(place.project)),
        result: AuditResult::Succeeded.into(),
        command_id: stated(&event.command_id),
        message: sentence(kind, names),
        changes: changes(kind, entity_id, names),
        ..HistoryEntry::default()
    };
    let mut record = Record { owner: entity.owner, ..Record::default() };
    match kind {
        Kind::CommandRefused(refused) => {
            (entry.entity_type, entry.entity_name) =
                (refused.entity_type, refused.entity_name.clone());
            (entry.cluster, entry.project) = (stated(&refused.cluster), stated(&refused.project));
            entry.set_result(AuditResult::Failed);
            (place, record.owner) = (names.place(refused.scope_id), actor.id);
        }
        Kind::RefusalsSummarised(_) | Kind::SignInFailed(_) | Kind::SignInFailuresSummarised(_) => {
            entry.set_result(AuditResult::Failed);
            record.owner = actor.id;
        }
        Kind::Exported(export) => {
            (entry.entity_name, record.owner) = (export.what.clone(), actor.id)
        }
        Kind::LoginCreated(login) if entity_id == 0 => entry.entity_name.clone_from(&login.login),
        Kind::LoginEnded(login) if entity_id == 0 => entry.entity_name.clone_from(&login.login),
        Kind::WorkloadEvicted(eviction) | Kind::WorkloadShrunk(eviction)
            if eviction.for_workload_id != 0 =>
        {
            record.other_project = names.get(eviction.for_workload_id).scope;
            record.discreet_message = eviction_in_history(eviction, HIDDEN_WORKLOAD, names);
        }
        _ => {}
    }
    if let Some(number) = entity.member {
        for message in [&mut entry.message, &mut record.discreet_message]
            .into_iter()
            .filter(|own| !own.is_empty())
        {
            message.insert_str(0, &format!("member {number}: "));
        }
    }
    Some(Record { entry: Some(entry), ..record }.at(place))
}

fn action_of(kind: &Kind) -> AuditAction {
    let word = kind.word();
    match kind {
        Kind::CommandRefused(refused) => match refused.action.split('-').next().unwrap_or_default()
        {
            "apply" | "command" => AuditAction::Unspecified,
            "create" | "submit" | "enroll" => AuditAction::Create,
            "delete" => AuditAction::Delete,
            "reset" | "rotate" => AuditAction::PasswordReset,
            "read" => AuditAction::Read,
            "connect" | "visit" => AuditAction::Connect,
            _ => AuditAction::Update,
        },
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

fn learn_name(kind: &Kind, id: u64, names: &mut Names) {
    let named = |name: &str, scope| Name { name: name.to_owned(), scope, ..Name::default() };
    let scope =
        |name: &str, level, parent| Name { above: Some((level, parent)), ..named(name, id) };
    let name = match kind {
        Kind::ClusterCreated(cluster) => scope(&cluster.name, Level::Cluster, 0),
        Kind::DepartmentCreated(department) => {
            scope(&department.name, Level::Department, department.cluster_id)
        }
        Kind::ProjectCreated(own) | Kind::ProjectUpdated(own) => {
            scope(&own.name, Level::Project, own.department_id)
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
        Kind::UserCreated(own)
        | Kind::UserUpdated(own)
        | Kind::ServiceAccountCreated(own)
        | Kind::ServiceAccountUpdated(own) => Name { owner: id, ..named(&own.name, own.scope_id) },
        Kind::AccessKeyCreated(key) => {
            Name { owner: key.user_id, ..named(&key.name, names.get(key.user_id).scope) }
        }
        Kind::SignedIn(login) | Kind::LoginCreated(login) => {
            return names.learn_login(&login.login, login.actor.unwrap_or_default());
        }
        Kind::AssetCreated(own) => Name { owner: own.owner_id, ..named(&own.name, own.scope_id) },
        Kind::RoleCreated(role) => named(&role.name, 0),
        Kind::AccessRuleCreated(rule) => {
            Name { owner: rule.subject_id, ..named(&facts::holder_of(rule, names), rule.scope_id) }
        }
        Kind::IdentityProviderCreated(own) => {
            named(own.settings.as_ref().map_or("", |settings| &settings.name), 0)
        }
        _ => return,
    };
    let fields = names.get(id).fields.clone();
    names.learn(id, Name { fields, ..name });
}
