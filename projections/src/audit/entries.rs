//! From an event to its entry in the history.

use allot_bus_schemas::{ActorType, AuditResult, EntityType, Event, HistoryEntry, Word, change::Kind};
use allot_domain::entity_of;

use super::{
    names::{Name, Names},
    sentences::sentence,
};

/// Without its position and time. `None` if the event is of an unknown kind.
pub fn entry(event: &Event, names: &mut Names) -> Option<HistoryEntry> {
    let kind = event.change.as_ref()?.kind.as_ref()?;
    let (entity_type, entity_id) = entity_of(kind);
    learn_name(kind, entity_id, names);
    let actor = event.actor.unwrap_or_default();
    let entity = names.get(entity_id).clone();
    let mut entry = HistoryEntry {
        id: event.id,
        r#type: kind.word().to_owned(),
        subject: match actor.r#type() {
            ActorType::User | ActorType::Node => names.name(actor.id),
            ActorType::Unspecified => "unknown".to_owned(),
            service => service.word().to_owned(),
        },
        subject_type: actor.r#type,
        entity_type: entity_type.into(),
        entity_id: Some(entity_id).filter(|id| *id != 0),
        project: if entity_type == EntityType::Project { Some(entity.name.clone()) } else { entity.project },
        entity_name: entity.name,
        result: AuditResult::Succeeded.into(),
        command_id: Some(event.command_id.clone()).filter(|id| !id.is_empty()),
        message: sentence(kind, names),
        ..HistoryEntry::default()
    };
    match kind {
        Kind::CommandRefused(refused) => {
            entry.set_result(AuditResult::Failed);
            entry.entity_type = refused.entity_type;
            entry.entity_name.clone_from(&refused.entity_name);
            entry.project = Some(refused.project.clone()).filter(|project| !project.is_empty());
        }
        Kind::RefusalsSummarised(_) => entry.set_result(AuditResult::Failed),
        Kind::LoginCreated(login) => entry.entity_name.clone_from(&login.login),
        Kind::LoginEnded(login) => entry.entity_name.clone_from(&login.login),
        _ => {}
    }
    Some(entry)
}

fn learn_name(kind: &Kind, id: u64, names: &mut Names) {
    let plain = |name: &String| Name { name: name.clone(), ..Name::default() };
    let (id, name) = match kind {
        Kind::UserCreated(user) => (user.id, plain(&user.name)),
        Kind::ClusterCreated(cluster) => (id, plain(&cluster.name)),
        Kind::DepartmentCreated(department) => (id, Name { is_department: true, ..plain(&department.name) }),
        Kind::ProjectCreated(project) => (id, plain(&project.name)),
        Kind::NodePoolCreated(pool) => {
            (id, pool.settings.as_ref().map(|settings| plain(&settings.name)).unwrap_or_default())
        }
        Kind::TopologyCreated(topology) => (id, plain(&topology.name)),
        Kind::NodeEnrolled(node) => (id, plain(&node.name)),
        Kind::WorkloadSubmitted(workload) => {
            (id, Name { project: Some(names.name(workload.project_id)), ..plain(&workload.name) })
        }
        _ => return,
    };
    names.learn(id, name);
}
