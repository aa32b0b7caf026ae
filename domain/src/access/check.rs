//! Answers `allot access check` and `allot access who-can`: who may do something to an object,
//! according to the rules of the current state or of a past one.

use std::{collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{AccessRule, Actor, ActorType, EntityType, Refusal, Word, WorkloadName};

use super::{
    Grants, Holder, Member, Noun, Permission, Place, Scope, Sender, Verb,
    authorize::{non_creator_permission, noun_for},
    catalog::EVERYTHING,
};
use crate::{ClusterId, State, SubjectId, WorkloadId, names::missing, workloads::Workload};

const ACTIONS: &str = "read, create, update, delete, submit, suspend, resume, output, exec, join, \
                       cordon, drain, label, grant or backup, or a permission such as \
                       trainings:create";

/// An action on an object, resolved to the permission that it requires and the scope in which it
/// requires that permission.
pub struct Attempt<'a> {
    state: &'a State,
    pub permission: Permission,
    pub place: Place,
    /// The workload, if the action is one that `restrictToCreator` reserves for its creator.
    restricted_workload: Option<&'a Arc<Workload>>,
    /// The user or service account, if the action changes or deletes one.
    managed_member: Option<&'a Arc<Member>>,
}

/// Whether one user, service account or group may carry out an [`Attempt`].
pub struct Finding {
    pub actor: Actor,
    pub name: String,
    /// The rules that allow the action. It is empty if the action is not allowed.
    pub rules: Vec<Arc<AccessRule>>,
    /// Why the action is not allowed even though a rule gives the permission.
    pub obstacle: Option<String>,
}

impl<'a> Attempt<'a> {
    /// Parses an action and an object. `state` may be a past state, but `asker` has the current
    /// rules, and an object that those rules hide from the asker is reported as not found.
    pub fn read(
        state: &'a State,
        asker: &Grants,
        cluster: ClusterId,
        action: &str,
        object: &str,
    ) -> Result<Self, Refusal> {
        let id = find_object(state, asker, cluster, object)
            .map_err(|refusal| refusal.within("object"))?;
        // `permission_scope_of` gives the type of permission that protects an object, and the scope
        // in which it is checked. Only the account itself has none.
        let (noun, scope) = state.permission_scope_of(id).unwrap_or((Noun::Tenant, 0));
        let workload = state.workloads.get(&WorkloadId(id));
        let action = action.trim().to_ascii_lowercase();
        let workload_noun = workload.map(|workload| noun_for(workload.submitted.kind()));
        let permission = permission_for(&action, noun, workload_noun);
        let Some(permission) = permission.filter(|permission| EVERYTHING.has(*permission)) else {
            let problem = format!("{action:?} is not something to do to {object}; use {ACTIONS}");
            return Err(Refusal::invalid(problem).within("action"));
        };

        let mut place = state.place_or_account(scope);
        // Creating a cluster, a department or a project takes the permission in its parent.
        if id == scope && permission == Permission(noun, Verb::Create) {
            place = place.parent();
        }
        let mut attempt =
            Self { state, permission, place, restricted_workload: None, managed_member: None };
        let Permission(required_noun, verb) = permission;
        if matches!(verb, Verb::Delete | Verb::Update | Verb::Exec) {
            attempt.restricted_workload = workload;
        }
        if required_noun == noun && matches!(verb, Verb::Update | Verb::Delete) {
            attempt.managed_member = state.access.members.get(&SubjectId(id));
        }
        Ok(attempt)
    }

    /// Decides whether a user, service account or group may carry out the action, or returns `None`
    /// if there is no such user or service account. A user is judged with the groups that the
    /// identity provider last listed for them.
    pub fn judge(&self, holder: &Holder) -> Option<Finding> {
        match holder {
            Holder::Group(name) => {
                let actor = Sender::new(ActorType::Group, 0).actor;
                let grants = Grants::of_holders(self.state, actor, [holder.clone()]);
                Some(self.finding(&grants, name))
            }
            Holder::Member(id) => {
                let member = self.state.access.members.get(id)?;
                let grants = Grants::of_holders(self.state, member.actor(), member.holders(true));
                Some(self.finding(&grants, &member.name))
            }
        }
    }

    fn finding(&self, grants: &Grants, name: &str) -> Finding {
        let mut rules: Vec<_> =
            grants.rules_allowing(self.permission, self.place).cloned().collect();
        let obstacle = if rules.is_empty() { None } else { self.obstacle(grants, name) };
        if obstacle.is_some() {
            rules.clear();
        }
        Finding { actor: grants.actor, name: name.to_owned(), rules, obstacle }
    }

    fn obstacle(&self, grants: &Grants, name: &str) -> Option<String> {
        let access = &self.state.access;
        let member = access.members.get(&SubjectId(grants.actor.id));
        if member.is_some_and(|member| member.subject.disabled) {
            return Some(format!("{name} is disabled"));
        }
        if let Some(workload) = self.restricted_workload
            && let Some(permission) = non_creator_permission(self.state, workload, grants.actor.id)
            && !grants.allows(permission, self.place)
        {
            return Some(format!(
                "the account keeps that to the workload's creator, and to those with {permission}"
            ));
        }
        if let Some(managed) = self.managed_member
            && !grants.cover(access.rules_of_member(managed))
        {
            return Some(format!("{} holds permissions that {name} does not", managed.name));
        }
        None
    }

    /// Returns everyone who may carry out the action: users and service accounts in order of id,
    /// and then groups in order of name.
    pub fn all_who_may(&self) -> impl Iterator<Item = Finding> {
        let access = &self.state.access;
        let members = access.members.keys().map(|id| Holder::Member(*id));
        let group_rules = access.rules.values().filter(|rule| rule.subject_id == 0);
        let groups: BTreeSet<_> = group_rules.map(|rule| Holder::of(rule)).collect();
        members
            .chain(groups)
            .filter_map(|holder| self.judge(&holder))
            .filter(|finding| !finding.rules.is_empty())
    }
}

/// Returns the permission for an action on an object that `noun` guards. If the object is a
/// workload, `workload_noun` is the noun for its kind, which guards changing it.
fn permission_for(action: &str, noun: Noun, workload_noun: Option<Noun>) -> Option<Permission> {
    let noun_to_change = workload_noun.unwrap_or(noun);
    // Asked about a project, `submit`, `suspend` and `resume` refer to training workloads.
    let noun_to_run = workload_noun.unwrap_or(Noun::Trainings);
    Some(match action {
        "view" | "list" | "describe" | "read" => Permission(noun, Verb::Read),
        "edit" => Permission(noun_to_change, Verb::Update),
        "submit" => Permission(noun_to_run, Verb::Create),
        "suspend" | "resume" => Permission(noun_to_run, Verb::Update),
        "logs" => Permission(Noun::Workloads, Verb::Output),
        "uncordon" => Permission(Noun::Nodes, Verb::Cordon),
        "taint" => Permission(Noun::Nodes, Verb::Label),
        "grant" => Permission(Noun::AccessRules, Verb::Create),
        "backup" => Permission(Noun::Backups, Verb::Create),
        word => match Verb::from_word(word) {
            Some(verb @ (Verb::Output | Verb::Exec | Verb::Administer)) => {
                Permission(Noun::Workloads, verb)
            }
            Some(verb @ (Verb::Join | Verb::Cordon | Verb::Drain | Verb::Label)) => {
                Permission(Noun::Nodes, verb)
            }
            Some(verb) => Permission(noun_to_change, verb),
            None => EVERYTHING.iter().find(|permission| permission.to_string() == word)?,
        },
    })
}

/// Returns the id of an object that is written like `project/vision` or `node/gpu-1`.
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
    match (EntityType::from_word(parts[0]), &parts[1..]) {
        (Ok(EntityType::Workload), &[project, name]) => {
            let project_id = asker.find(state, EntityType::Project, cluster.0, project)?;
            asker
                .require(Permission(Noun::Workloads, Verb::Read), asker.place(state, project_id))?;
            let name = WorkloadName { project: project.into(), name: name.into() };
            Ok(state.find_workload(cluster, &name)?.id().0)
        }
        (Ok(kind @ (EntityType::Node | EntityType::NodePool | EntityType::Topology)), [name]) => {
            asker.find(state, kind, cluster.0, name)
        }
        (Ok(kind @ (EntityType::User | EntityType::ServiceAccount | EntityType::Role)), [name]) => {
            asker.find(state, kind, 0, &name.to_lowercase())
        }
        _ => Err(Refusal::invalid(format!(
            "{text:?} names no object; write a scope such as project/NAME, or \
             workload/PROJECT/NAME, node/NAME, nodepool/NAME, topology/NAME, user/NAME, \
             service-account/NAME or role/NAME, with --cluster if need be"
        ))),
    }
}

/// Finds whom a check is about. As in an access rule, any user may be named, but a service account
/// must be one that the asker may see.
pub fn find_holder(state: &State, asker: &Grants, text: &str) -> Result<Holder, Refusal> {
    let (prefix, name) = text.split_once('/').unwrap_or(("", text));
    let lower_name = name.to_lowercase();
    let user = state.find(EntityType::User, 0, &lower_name);
    let service_account = asker.find(state, EntityType::ServiceAccount, 0, &lower_name);
    let found = match ActorType::from_word(prefix) {
        Ok(ActorType::Group) => return Ok(Holder::Group(name.to_owned())),
        Ok(ActorType::User) => user,
        Ok(ActorType::ServiceAccount) => service_account,
        _ if prefix.is_empty() => {
            user.or(service_account).map_err(|_| missing(EntityType::User, &lower_name))
        }
        _ => Err(Refusal::invalid("write NAME, user/NAME, service-account/NAME or group/NAME")),
    };
    let id = found.map_err(|refusal| refusal.within("subject"))?;
    Ok(Holder::Member(SubjectId(id)))
}
