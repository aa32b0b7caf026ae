//! Who may do what to an object, by the rules of any state: `access check` and `access who-can`.

use std::{collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{AccessRule, Actor, ActorType, EntityType, Refusal, Word, WorkloadName};

use super::{
    Grants, Holder, Noun, Permission, Place, Scope, Sender, Verb,
    authorize::{beyond_creator, noun_for},
    catalog::EVERYTHING,
};
use crate::{ClusterId, State, SubjectId, names::missing, workloads::Workload};

const ACTIONS: &str = "read, create, update, delete, submit, suspend, resume, output, exec, join, cordon, drain, label, \
                       grant or backup, or a permission such as trainings:create";

/// An action on an object, looked up in one state.
pub struct Attempt<'a> {
    state: &'a State,
    pub permission: Permission,
    pub place: Place,
    /// If the action is one that may be kept to this workload's creator.
    restricted: Option<Arc<Workload>>,
    /// The user or service account that would be changed.
    managed: Option<SubjectId>,
}

pub struct Finding {
    pub actor: Actor,
    pub name: String,
    /// Those that allow it. None, if it is not allowed.
    pub rules: Vec<Arc<AccessRule>>,
    /// What stands in the way, if a rule gives the permission and that is not enough.
    pub obstacle: Option<String>,
}

impl<'a> Attempt<'a> {
    /// `asker` has today's rules. What is hidden from them is not found.
    pub fn read(
        state: &'a State,
        asker: &Grants,
        cluster: ClusterId,
        action: &str,
        object: &str,
    ) -> Result<Self, Refusal> {
        let id = find_object(state, asker, cluster, object)
            .map_err(|refusal| refusal.within("object"))?;
        let (noun, scope) = state.guard_of(id).unwrap_or((Noun::Tenant, 0));
        let workload = state.workloads.get(&crate::WorkloadId(id));
        let action = action.trim().to_ascii_lowercase();
        let own = workload.map_or(noun, |workload| noun_for(workload.submitted.kind()));
        let kind = if workload.is_some() { own } else { Noun::Trainings };
        let permission = match action.as_str() {
            "view" | "list" | "describe" | "read" => Some(Permission(noun, Verb::Read)),
            "edit" => Some(Permission(own, Verb::Update)),
            "submit" => Some(Permission(kind, Verb::Create)),
            "suspend" | "resume" => Some(Permission(kind, Verb::Update)),
            "logs" => Some(Permission(Noun::Workloads, Verb::Output)),
            "uncordon" => Some(Permission(Noun::Nodes, Verb::Cordon)),
            "taint" => Some(Permission(Noun::Nodes, Verb::Label)),
            "grant" => Some(Permission(Noun::AccessRules, Verb::Create)),
            "backup" => Some(Permission(Noun::Backups, Verb::Create)),
            word => match Verb::from_word(word) {
                Some(verb @ (Verb::Output | Verb::Exec | Verb::Administer)) => {
                    Some(Permission(Noun::Workloads, verb))
                }
                Some(verb @ (Verb::Join | Verb::Cordon | Verb::Drain | Verb::Label)) => {
                    Some(Permission(Noun::Nodes, verb))
                }
                Some(verb) => Some(Permission(own, verb)),
                None => EVERYTHING.iter().find(|permission| permission.to_string() == word),
            },
        };
        let permission =
            permission.filter(|permission| EVERYTHING.has(*permission)).ok_or_else(|| {
                Refusal::invalid(format!(
                    "{action:?} is not something to do to {object}; use {ACTIONS}"
                ))
                .within("action")
            })?;
        let is_restricted =
            matches!(permission.1, Verb::Delete | Verb::Update | Verb::Exec) && action != "resume";
        let is_managing =
            permission.0 == noun && matches!(permission.1, Verb::Update | Verb::Delete);
        let place = state.place_or_account(scope);
        let creates_scope = id == scope && permission == Permission(noun, Verb::Create);
        Ok(Self {
            state,
            permission,
            place: if creates_scope { place.parent() } else { place },
            restricted: workload.filter(|_| is_restricted).cloned(),
            managed: Some(SubjectId(id))
                .filter(|id| is_managing && state.access.members.contains_key(id)),
        })
    }

    /// A user is judged with their groups, as the identity provider had last given them.
    pub fn judge(&self, holder: &Holder) -> Option<Finding> {
        let (state, access) = (self.state, &self.state.access);
        let (actor, name, holders, disabled) = match holder {
            Holder::Group(name) => {
                (Sender::new(ActorType::Group, 0).actor, name.clone(), vec![holder.clone()], false)
            }
            Holder::Member(id) => {
                let member = access.members.get(id)?;
                (
                    member.actor(),
                    member.name.to_string(),
                    member.holders(true).collect(),
                    member.subject.disabled,
                )
            }
        };
        let grants = Grants::of_holders(state, actor, holders);
        let mut rules: Vec<_> =
            grants.rules_allowing(self.permission, self.place).cloned().collect();
        let on_top =
            self.restricted.as_ref().and_then(|workload| beyond_creator(state, workload, actor.id));
        let managed = self.managed.and_then(|id| access.members.get(&id));
        let obstacle = if rules.is_empty() {
            None
        } else if disabled {
            Some(format!("{name} is disabled"))
        } else if let Some(permission) =
            on_top.filter(|permission| !grants.allows(*permission, self.place))
        {
            Some(format!(
                "the account keeps that to the workload's creator, and to those with {permission}"
            ))
        } else {
            let beyond = managed.filter(|other| {
                !grants.cover(other.holders(true).flat_map(|own| access.rules_of(own)))
            });
            beyond.map(|other| format!("{} holds permissions that {name} does not", other.name))
        };
        if obstacle.is_some() {
            rules.clear();
        }
        Some(Finding { actor, name, rules, obstacle })
    }

    /// Users and service accounts by id, then groups by name.
    pub fn all_who_may(&self) -> impl Iterator<Item = Finding> {
        let access = &self.state.access;
        let members = access.members.keys().map(|id| Holder::Member(*id));
        let groups: BTreeSet<_> = access
            .rules
            .values()
            .filter(|rule| rule.subject_id == 0)
            .map(|rule| Holder::of(rule))
            .collect();
        members
            .chain(groups)
            .filter_map(|holder| self.judge(&holder))
            .filter(|finding| !finding.rules.is_empty())
    }
}

fn find_object(
    state: &State,
    asker: &Grants,
    cluster: ClusterId,
    text: &str,
) -> Result<u64, Refusal> {
    if let Ok(scope) = Scope::read(text) {
        return Ok(scope.find(state, asker, cluster)?.id());
    }
    let parts: Vec<_> = text.split('/').collect();
    let kind = EntityType::from_word(parts[0]).unwrap_or_default();
    match (kind, &parts[1..]) {
        (EntityType::Workload, [project, name]) => {
            let id = asker.find(state, EntityType::Project, cluster.0, project)?;
            asker.require(Permission(Noun::Workloads, Verb::Read), asker.place(state, id))?;
            Ok(state
                .find_workload(
                    cluster,
                    &WorkloadName { project: (*project).into(), name: (*name).into() },
                )?
                .id()
                .0)
        }
        (EntityType::Node | EntityType::NodePool | EntityType::Topology, [name]) => {
            asker.find(state, kind, cluster.0, name)
        }
        (EntityType::User | EntityType::ServiceAccount | EntityType::Role, [name]) => {
            asker.find(state, kind, 0, &name.to_lowercase())
        }
        _ => Err(Refusal::invalid(format!(
            "{text:?} names no object; write a scope such as project/NAME, or workload/PROJECT/NAME, node/NAME, \
             nodepool/NAME, topology/NAME, user/NAME, service-account/NAME or role/NAME, with --cluster if need be"
        ))),
    }
}

/// Any user may be named, as in an access rule. A service account must be one that the asker may see.
pub fn find_holder(state: &State, asker: &Grants, text: &str) -> Result<Holder, Refusal> {
    let (word, name) = text.split_once('/').unwrap_or(("", text));
    let lower = name.to_lowercase();
    let user = state.find(EntityType::User, 0, &lower);
    let service_account = asker.find(state, EntityType::ServiceAccount, 0, &lower);
    let found = match ActorType::from_word(word) {
        Ok(ActorType::Group) => return Ok(Holder::Group(name.to_owned())),
        Ok(ActorType::User) => user,
        Ok(ActorType::ServiceAccount) => service_account,
        _ if !word.is_empty() => {
            Err(Refusal::invalid("write NAME, user/NAME, service-account/NAME or group/NAME"))
        }
        _ => user.or(service_account).map_err(|_| missing(EntityType::User, &lower)),
    };
    found.map(|id| Holder::Member(SubjectId(id))).map_err(|refusal| refusal.within("subject"))
}
