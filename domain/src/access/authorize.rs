//! The one place that says which permission each command and query takes.
//!
//! What a change would let someone gain is checked where the change is worked out, by [`Grants::cover`].

use std::sync::Arc;

use allot_bus_schemas::{
    ActorType, ApplyProject, ApplySubject, Asset, AssetName, Connect, EntityType, ErrorCode, List,
    Purpose, Refusal, UpdateSubject, UsageLevel, Word, WorkloadKind, WorkloadName, action,
    privileges::first_lacking, question,
};

use super::{
    Grants, Member, Noun, Permission, Permissions, Place, RoleOf,
    Verb::{self, *},
    find_scope, settings,
    subjects::{find_member, home_for},
};
use crate::{
    ClusterId, ProjectId, State, assets,
    names::{id_in, taken},
    policies,
    workloads::{Workload, read_allowed, trust},
};

pub fn noun_for(kind: WorkloadKind) -> Noun {
    match kind {
        WorkloadKind::Unspecified | WorkloadKind::Training | WorkloadKind::Distributed => {
            Noun::Trainings
        }
        WorkloadKind::Workspace => Noun::Workspaces,
        WorkloadKind::Inference => Noun::Inferences,
    }
}

/// What entering, changing or ending a workload takes on top, while the account keeps those to a workload's creator.
pub(super) fn beyond_creator(state: &State, workload: &Workload, actor: u64) -> Option<Permission> {
    let restricted =
        settings::restricts_to_creator(&state.access.settings) && workload.creator.id != actor;
    restricted.then_some(Permission(Noun::Workloads, Administer))
}

struct Gate<'a> {
    state: &'a State,
    grants: &'a Grants,
    cluster: ClusterId,
}

pub fn authorize_action(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    action: &action::Kind,
) -> Result<(), Refusal> {
    use EntityType as Type;
    use action::Kind;
    let gate = Gate { state, grants, cluster };
    let in_account = |noun, verb| grants.require(Permission(noun, verb), Place::ACCOUNT);
    let verb_for = |kind, parent, name| {
        if state.names.get(kind, parent, name).is_some() { Update } else { Create }
    };
    match action {
        Kind::ApplyCluster(apply) => match grants.find_cluster(state, &apply.name) {
            Ok(id) => grants.require(Permission(Noun::Cluster, Update), Place::of_cluster(id.0)),
            Err(_) => in_account(Noun::Cluster, Create),
        },
        Kind::DeleteCluster(named) => {
            let permission = Permission(Noun::Cluster, Delete);
            let id = gate.or_lacking(permission, grants.find_cluster(state, &named.name))?;
            grants.require(permission, Place::of_cluster(id.0))
        }
        Kind::ApplyDepartment(apply) => match gate.known(Type::Department, &apply.name) {
            Some(place) => grants.require(Permission(Noun::Department, Update), place),
            None => gate.in_cluster(Noun::Department, Create),
        },
        Kind::DeleteDepartment(named) => {
            gate.in_scope(Noun::Department, Delete, Type::Department, &named.name).map(drop)
        }
        Kind::ApplyProject(apply) => {
            gate.apply_project(apply).and_then(|()| gate.keep_allowing(apply))
        }
        Kind::AllowInProject(_) => gate.in_cluster(Noun::Cluster, Update),
        Kind::DeleteProject(named) => {
            gate.in_scope(Noun::Project, Delete, Type::Project, &named.name).map(drop)
        }
        Kind::UpdateQuota(update) => match update.r#type() {
            Type::Department => {
                gate.in_scope(Noun::Department, Update, Type::Department, &update.name).map(drop)
            }
            _ => gate.in_scope(Noun::Project, Update, Type::Project, &update.name).map(drop),
        },
        Kind::ApplyNodePool(pool) => {
            gate.apply_in_cluster(Noun::NodePools, Type::NodePool, &pool.name)
        }
        Kind::DeleteNodePool(_) => gate.in_cluster(Noun::NodePools, Delete),
        Kind::ApplyTopology(topology) => {
            gate.apply_in_cluster(Noun::Topologies, Type::Topology, &topology.name)
        }
        Kind::DeleteTopology(_) => gate.in_cluster(Noun::Topologies, Delete),
        Kind::ApplySettings(given) | Kind::UpdateSettings(given) => {
            let new = settings::after(state, given, matches!(action, Kind::UpdateSettings(_)));
            in_account(Noun::Settings, Update)?;
            if settings::changes_lifetimes(state, &new) {
                in_account(Noun::SecuritySettings, Update)
            } else {
                Ok(())
            }
        }
        Kind::RaiseLogVersion(_) => in_account(Noun::Settings, Update),

        Kind::EnrollNode(enroll) => {
            gate.in_cluster(Noun::Nodes, Join)?;
            // Enrolling a node again shuts out its agent, as deleting it would.
            let replaces = state.names.get(Type::Node, cluster.0, &enroll.name).is_some();
            if replaces { gate.in_cluster(Noun::Nodes, Delete) } else { Ok(()) }
        }
        Kind::CreateJoinToken(token) => {
            gate.in_cluster(Noun::Nodes, Join)?;
            if token.labels.is_empty() { Ok(()) } else { gate.in_cluster(Noun::Nodes, Label) }
        }
        Kind::DeleteJoinToken(_) => gate.in_cluster(Noun::Nodes, Join),
        Kind::DeleteNode(_) => gate.in_cluster(Noun::Nodes, Delete),
        Kind::CordonNode(_) | Kind::UncordonNode(_) => gate.in_cluster(Noun::Nodes, Cordon),
        Kind::DrainNode(_) => gate.in_cluster(Noun::Nodes, Drain),
        Kind::LabelNode(_) | Kind::TaintNode(_) => gate.in_cluster(Noun::Nodes, Label),

        Kind::SubmitWorkload(submit) => {
            let place =
                gate.in_scope(noun_for(submit.kind()), Create, Type::Project, &submit.project);
            place.map_err(|refusal| about("project", refusal))?;
            let name = WorkloadName { project: submit.project.clone(), name: submit.name.clone() };
            let may_update = submit.if_absent && submit.kind() == WorkloadKind::Inference;
            let updates = may_update
                && state.find_workload(cluster, &name).is_ok_and(|old| old.can_be_updated());
            if updates { gate.steer(&name, Update) } else { Ok(()) }
        }
        Kind::UpdateWorkload(update) => gate.steer(
            &WorkloadName { project: update.project.clone(), name: update.name.clone() },
            Update,
        ),
        Kind::SuspendWorkload(name) | Kind::ResumeWorkload(name) => gate.steer(name, Update),
        Kind::DeleteWorkload(name) => gate.steer(name, Delete),

        Kind::ApplyAsset(apply) => {
            assets::check_form(apply)?;
            gate.apply_asset(apply.r#type(), &apply.scope, &apply.name).map(drop)
        }
        Kind::SetCredential(set) if assets::is_personal(&set.name) => {
            only(grants, MEMBERS, action.word())
        }
        Kind::SetCredential(set) if set.update => {
            let named = AssetName {
                r#type: Type::Credential.into(),
                name: set.name.clone(),
                scope: set.scope.clone(),
            };
            gate.change_asset(&named, Update)
        }
        Kind::SetCredential(set) => {
            gate.in_stated_scope(Permission(Noun::Credentials, Create), &set.scope).map(drop)
        }
        Kind::SetChannel(set) => gate.apply_asset(Type::Channel, &set.scope, &set.name).map(drop),
        Kind::ApplyPolicy(apply) => {
            let place = gate.apply_asset(
                Type::Policy,
                &apply.scope,
                &apply.workload_kind().word().to_lowercase(),
            )?;
            // A privileged container owns its node.
            match policies::changes_privileged(state, place, apply)? {
                true => grants
                    .require(Permission(Noun::Cluster, Update), Place::of_cluster(place.cluster)),
                false => Ok(()),
            }
        }
        Kind::DeleteAsset(named) if assets::is_personal(&named.name) => {
            only(grants, MEMBERS, action.word())
        }
        Kind::DeleteAsset(named) => gate.change_asset(named, Delete),

        Kind::ApplyUser(apply) => gate.apply_subject(Type::User, apply),
        Kind::UpdateUser(update) => gate.update_subject(Type::User, update),
        Kind::ResetPassword(set) => gate.manage(Type::User, &set.name, Update),
        Kind::DeleteUser(named) => gate.manage(Type::User, &named.name, Delete),
        Kind::ApplyServiceAccount(apply) => gate.apply_subject(Type::ServiceAccount, apply),
        Kind::UpdateServiceAccount(update) => gate.update_subject(Type::ServiceAccount, update),
        Kind::RotateSecret(set) => gate.manage(Type::ServiceAccount, &set.name, Update),
        Kind::DeleteServiceAccount(named) => gate.manage(Type::ServiceAccount, &named.name, Delete),
        Kind::CreateAccessKey(_) => grants.require_somewhere(Permission(Noun::AccessKeys, Create)),
        Kind::DeleteAccessKey(key)
            if key.user.is_empty() || *key.user == *state.name_of(grants.actor) =>
        {
            only(grants, &[ActorType::User], action.word())
        }
        Kind::DeleteAccessKey(key) => gate.manage(Type::User, &key.user, Update),

        Kind::ApplyRole(role)
            if grants.places_with(Permission(Noun::Roles, Read)).next().is_some() =>
        {
            in_account(Noun::Roles, verb_for(Type::Role, 0, &role.name))
        }
        Kind::ApplyRole(_) => in_account(Noun::Roles, Create),
        Kind::UpdateRole(_) => in_account(Noun::Roles, Update),
        Kind::DeleteRole(_) => in_account(Noun::Roles, Delete),
        Kind::ApplyAccessRule(rule) => {
            gate.in_stated_scope(Permission(Noun::AccessRules, Create), &rule.scope).map(drop)
        }
        Kind::DeleteAccessRule(named) => {
            let permission = Permission(Noun::AccessRules, Delete);
            let rule = id_in(Type::AccessRule, &named.name, |id| {
                state.access.rules.get(&id).filter(|_| grants.sees(state, id))
            });
            grants.require(
                permission,
                state.place_or_account(gate.or_lacking(permission, rule)?.scope_id),
            )
        }
        Kind::ApplyIdentityProvider(_) | Kind::SetProviderSecret(_) => {
            in_account(Noun::SecuritySettings, Update)
        }
        Kind::DeleteIdentityProvider(_) => in_account(Noun::SecuritySettings, Delete),

        Kind::CreateLogin(_) | Kind::SignOut(_) | Kind::RecordExport(_) => {
            only(grants, MEMBERS, action.word())
        }
        Kind::ReportNode(_) | Kind::ReportPod(_) | Kind::ReportDeletion(_) => {
            only(grants, &[ActorType::Node], action.word())
        }
        Kind::MarkNode(_) | Kind::Expire(_) | Kind::ScaleWorkload(_) => {
            only(grants, &[ActorType::Control], action.word())
        }
    }
}

/// Pass the current state, even for a question about the past. The answer must still leave out what is hidden.
pub fn authorize_question(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    question: &question::Kind,
) -> Result<(), Refusal> {
    use question::Kind;
    let gate = Gate { state, grants, cluster };
    let whole_history = || grants.require(Permission(Noun::EventsHistory, Read), Place::ACCOUNT);
    match question {
        Kind::List(list) => only(grants, MEMBERS, question.word()).and_then(|()| gate.list(list)),
        Kind::History(history) if history.complete => whole_history(),
        Kind::Replay(_) => whole_history(),
        Kind::Readings(_) => grants.require(Permission(Noun::Cluster, Read), Place::ACCOUNT),
        Kind::Usage(usage) => {
            let noun = match usage.level() {
                UsageLevel::Unspecified => {
                    return Err(Refusal::invalid("give one, such as node").within("level"));
                }
                UsageLevel::Cluster => Noun::Cluster,
                UsageLevel::Pool => Noun::NodePools,
                UsageLevel::Node | UsageLevel::Gpu => Noun::Nodes,
                UsageLevel::Department | UsageLevel::DepartmentPool => Noun::Department,
                UsageLevel::Project | UsageLevel::ProjectPool => Noun::Project,
                UsageLevel::Workload | UsageLevel::Pod | UsageLevel::PodGpu => Noun::Workloads,
            };
            grants.require_somewhere(Permission(noun, Read))
        }
        Kind::Consumption(_) => grants.require_somewhere(Permission(Noun::Workloads, Read)),
        Kind::Settings(_) => grants.require(Permission(Noun::Settings, Read), Place::ACCOUNT),
        Kind::ReadOutput(read) => {
            gate.in_scope(Noun::Workloads, Output, EntityType::Project, &read.project).map(drop)
        }
        Kind::Status(_)
        | Kind::History(_)
        | Kind::Diff(_)
        | Kind::DryRun(_)
        | Kind::Identity(_)
        | Kind::Permits(_)
        | Kind::Locate(_)
        | Kind::CheckAccess(_) => only(grants, MEMBERS, question.word()),
        Kind::Connect(connect) if !connect.volume.is_empty() => {
            authorize_volume_copy(state, grants, cluster, connect).map(drop)
        }
        // The workload may have left the state, so whoever finds it must also call `authorize_entry`.
        Kind::Connect(connect)
            if connect.passage.as_ref().is_some_and(|passage| passage.purpose().is_copy()) =>
        {
            gate.in_scope(Noun::Workloads, Exec, EntityType::Project, &connect.project).map(drop)
        }
        Kind::Connect(own) => {
            gate.steer(&WorkloadName { project: own.project.clone(), name: own.name.clone() }, Exec)
        }
        Kind::StoreUpload(part) => gate.submit_any_kind(&part.project).map(drop),
        Kind::Assignments(_)
        | Kind::PodSecrets(_)
        | Kind::CheckTunnel(_)
        | Kind::ReadUpload(_)
        | Kind::FetchFiles(_)
        | Kind::NetworkMap(_)
        | Kind::Retention(_) => only(grants, &[ActorType::Node], question.word()),
        Kind::Visit(_) | Kind::Route(_) => {
            Err(Refusal::forbidden(format!("`{}` is only for the gateway", question.word())))
        }
    }
}

/// Whether the caller may enter this workload's pods, or copy its files. The workload need not be in the state.
pub fn authorize_entry(state: &State, grants: &Grants, workload: &Workload) -> Result<(), Refusal> {
    Gate { state, grants, cluster: workload.cluster }.steer_workload(workload, Exec)
}

pub(super) fn may_suspend(state: &State, grants: &Grants, workload: &Workload) -> bool {
    Gate { state, grants, cluster: workload.cluster }.steer_workload(workload, Update).is_ok()
}

/// Copying from a volume is for those who could mount it. Copying to one beyond their project takes the right to change it.
///
/// Returns the project that the copy acts in, and the volume.
pub fn authorize_volume_copy(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    connect: &Connect,
) -> Result<(ProjectId, Arc<Asset>), Refusal> {
    let place = Gate { state, grants, cluster }.submit_any_kind(&connect.project)?;
    let volume = state.asset_for(EntityType::Volume, place, 0, &connect.volume)?;
    if connect.passage.as_ref().is_some_and(|passage| passage.purpose() == Purpose::CopyIn)
        && volume.scope_id != place.id()
    {
        grants.require(
            Permission(asset_noun(EntityType::Volume)?, Update),
            state.place_or_account(volume.scope_id),
        )?;
    }
    Ok((ProjectId(place.project), volume.clone()))
}

const MEMBERS: &[ActorType] = &[ActorType::User, ActorType::ServiceAccount];

fn only(grants: &Grants, kinds: &[ActorType], attempt: &str) -> Result<(), Refusal> {
    if kinds.contains(&grants.actor.r#type()) {
        return Ok(());
    }
    let kinds: Vec<_> = kinds.iter().map(|kind| kind.word()).collect();
    Err(Refusal::forbidden(format!(
        "`{attempt}` is only for a {} login, and this is none",
        kinds.join(" or ")
    )))
}

fn asset_noun(kind: EntityType) -> Result<Noun, Refusal> {
    assets::noun_of(kind)
        .ok_or_else(|| Refusal::invalid("give a type of asset, such as template").within("type"))
}

/// A missing name is its field's fault, and a missing permission is not.
fn about(field: &str, refusal: Refusal) -> Refusal {
    if refusal.code() == ErrorCode::NotFound { refusal.within(field) } else { refusal }
}

impl Gate<'_> {
    /// Whoever holds the permission nowhere is told so, whether or not the object exists.
    fn or_lacking<T>(
        &self,
        permission: Permission,
        found: Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        found.or_else(|refusal| self.grants.require_somewhere(permission).and(Err(refusal)))
    }

    fn known(&self, kind: EntityType, name: &str) -> Option<Place> {
        self.state.place(self.grants.find(self.state, kind, self.cluster.0, name).ok()?)
    }

    fn in_cluster(&self, noun: Noun, verb: Verb) -> Result<(), Refusal> {
        self.grants.require(Permission(noun, verb), Place::of_cluster(self.cluster.0))
    }

    fn apply_in_cluster(&self, noun: Noun, kind: EntityType, name: &str) -> Result<(), Refusal> {
        let exists = self.grants.find(self.state, kind, self.cluster.0, name).is_ok();
        self.in_cluster(noun, if exists { Update } else { Create })
    }

    fn in_scope(
        &self,
        noun: Noun,
        verb: Verb,
        kind: EntityType,
        name: &str,
    ) -> Result<Place, Refusal> {
        let permission = Permission(noun, verb);
        let id =
            self.or_lacking(permission, self.grants.find(self.state, kind, self.cluster.0, name))?;
        let place = self.state.place_or_account(id);
        self.grants.require(permission, place).map(|()| place)
    }

    fn in_stated_scope(&self, permission: Permission, scope: &str) -> Result<Place, Refusal> {
        let place =
            self.or_lacking(permission, find_scope(self.state, self.grants, self.cluster, scope))?;
        self.grants.require(permission, place).map(|()| place)
    }

    fn apply_asset(&self, kind: EntityType, scope: &str, name: &str) -> Result<Place, Refusal> {
        let place = find_scope(self.state, self.grants, self.cluster, scope).ok();
        let old = place.and_then(|place| self.state.asset_in(kind, place.id(), name));
        let verb = if old.is_some_and(|old| self.grants.sees(self.state, old.id)) {
            Update
        } else {
            Create
        };
        self.in_stated_scope(Permission(asset_noun(kind)?, verb), scope)
    }

    fn change_asset(&self, named: &AssetName, verb: Verb) -> Result<(), Refusal> {
        let permission = Permission(asset_noun(named.r#type())?, verb);
        let asset = self
            .or_lacking(permission, assets::find(self.state, self.grants, self.cluster, named))?;
        self.grants.require(permission, self.state.place_or_account(asset.scope_id))
    }

    fn apply_project(&self, apply: &ApplyProject) -> Result<(), Refusal> {
        let create = || {
            let department =
                self.in_scope(Noun::Project, Create, EntityType::Department, &apply.department);
            department.map_err(|refusal| about("department", refusal))
        };
        let Some(old) = self.known(EntityType::Project, &apply.name) else {
            return create()
                .and_then(|_| self.free(EntityType::Project, self.cluster.0, &apply.name));
        };
        self.grants.require(Permission(Noun::Project, Update), old)?;
        if apply.create_only
            || self.state.find(EntityType::Department, self.cluster.0, &apply.department)
                == Ok(old.department)
        {
            return Ok(());
        }
        let new = create()?;
        self.grants.require(Permission(Noun::Project, Delete), old.parent())?;
        let roles =
            self.state.access.rules_in(new.id()).filter_map(|rule| RoleOf::rule(self.state, rule));
        let gain = self
            .grants
            .shortfall(roles.fold(Permissions::NONE, |all, role| all | role.permissions()), old);
        gain.map_or(Ok(()), |gain| {
            Err(self.grants.lacking(&format!(
                "{gain} in the project, which moving it would give to those with rules in its new department"
            )))
        })
    }

    /// A privilege reaches the cluster's nodes, so only its administrators add one.
    fn keep_allowing(&self, apply: &ApplyProject) -> Result<(), Refusal> {
        let old = self
            .known(EntityType::Project, &apply.name)
            .and_then(|old| self.state.projects.get(&ProjectId(old.project)));
        match first_lacking(old.map_or(&[], |old| &old.allow), &read_allowed(&apply.allow)?) {
            Some(_) => self.in_cluster(Noun::Cluster, Update),
            None => Ok(()),
        }
    }

    /// For a name that the caller knows nothing by. That it is taken is all that they learn.
    fn free(&self, kind: EntityType, parent: u64, name: &str) -> Result<(), Refusal> {
        match self.state.names.get(kind, parent, name) {
            Some(_) => Err(taken(name)),
            None => Ok(()),
        }
    }

    fn steer(&self, name: &WorkloadName, verb: Verb) -> Result<(), Refusal> {
        self.in_scope(Noun::Workloads, Read, EntityType::Project, &name.project)?;
        self.steer_workload(&*self.state.find_workload(self.cluster, name)?, verb)
    }

    fn submit_any_kind(&self, project: &str) -> Result<Place, Refusal> {
        let in_project = |noun| self.in_scope(noun, Create, EntityType::Project, project);
        in_project(Noun::Workspaces)
            .or_else(|_| in_project(Noun::Inferences))
            .or_else(|_| in_project(Noun::Trainings))
    }

    fn steer_workload(&self, workload: &Workload, verb: Verb) -> Result<(), Refusal> {
        let place = self.state.place_or_account(workload.project().0);
        let noun = if verb == Exec { Noun::Workloads } else { noun_for(workload.submitted.kind()) };
        self.grants.require(Permission(noun, verb), place)?;
        let is_personal =
            |own: &allot_bus_schemas::Reference| own.name.starts_with(allot_bus_schemas::PERSONAL);
        if verb == Exec
            && workload.creator != self.grants.actor
            && workload.submitted.references.iter().any(is_personal)
        {
            let owner = &workload.creator_name;
            return Err(Refusal::forbidden(format!(
                "it has a personal credential of {owner}, so only they can enter it"
            )));
        }
        match beyond_creator(self.state, workload, self.grants.actor.id) {
            Some(permission) if !self.grants.allows(permission, place) => {
                Err(Refusal::forbidden(format!(
                    "this account keeps that to a workload's creator, {}, and to those with the permission {permission}; ask them",
                    workload.creator_name
                )))
            }
            _ if verb == Exec => trust::check_entry(self.state, workload, self.grants.actor),
            _ => Ok(()),
        }
    }

    fn apply_subject(&self, kind: EntityType, apply: &ApplySubject) -> Result<(), Refusal> {
        if !apply.create_only && find_member(self.state, self.grants, kind, &apply.name).is_ok() {
            return self.manage(kind, &apply.name, Update);
        }
        home_for(self.state, self.grants, self.cluster, kind, &apply.scope)?;
        self.free(kind, 0, &apply.name.to_lowercase())
    }

    /// Disabling gains nobody anything, so a rule that others have given elsewhere does not stand in its way.
    fn update_subject(&self, kind: EntityType, update: &UpdateSubject) -> Result<(), Refusal> {
        let only_disabling = UpdateSubject {
            name: update.name.clone(),
            disabled: Some(true),
            stop_workloads: update.stop_workloads,
            keep_endpoints: update.keep_endpoints,
            ..UpdateSubject::default()
        };
        if *update != only_disabling {
            return self.manage(kind, &update.name, Update);
        }
        let (member, home) = self.find_managed(kind, &update.name, Update)?;
        self.outrank(&member, |place| place.contains(home))
    }

    /// Whoever can set another's secret can act as them, so it takes holding all that they hold.
    fn manage(&self, kind: EntityType, name: &str, verb: Verb) -> Result<(), Refusal> {
        self.outrank(&self.find_managed(kind, name, verb)?.0, |_| true)
    }

    /// With the scope that it belongs to.
    fn find_managed(
        &self,
        kind: EntityType,
        name: &str,
        verb: Verb,
    ) -> Result<(Arc<Member>, Place), Refusal> {
        let permission = Permission(
            if kind == EntityType::User { Noun::Users } else { Noun::ServiceAccount },
            verb,
        );
        let member =
            self.or_lacking(permission, find_member(self.state, self.grants, kind, name))?;
        let home = self.state.place_or_account(member.subject.scope_id);
        self.grants.require(permission, home).map(|()| (member, home))
    }

    /// Requires all that the member's rules in the places that count give.
    fn outrank(&self, member: &Member, counts: impl Fn(Place) -> bool) -> Result<(), Refusal> {
        let rules = member.holders(true).flat_map(|holder| self.state.access.rules_of(holder));
        if self
            .grants
            .cover(rules.filter(|rule| counts(self.state.place_or_account(rule.scope_id))))
        {
            return Ok(());
        }
        Err(Refusal::forbidden(format!(
            "{} holds permissions that you do not, so only someone who holds those too may do that; ask a system administrator",
            member.name
        )))
    }

    /// A list is refused only if it could hold nothing.
    fn list(&self, list: &List) -> Result<(), Refusal> {
        let somewhere = |noun| self.grants.require_somewhere(Permission(noun, Read));
        match list.r#type() {
            EntityType::Workload => somewhere(Noun::Workloads),
            EntityType::Project => somewhere(Noun::Project),
            EntityType::Department => somewhere(Noun::Department),
            EntityType::Cluster => somewhere(Noun::ClustersMinimal),
            EntityType::Node => self.in_cluster(Noun::Nodes, Read),
            EntityType::NodePool => self.in_cluster(Noun::NodePoolsMinimal, Read),
            EntityType::Topology => self.in_cluster(Noun::Topologies, Read),
            EntityType::JoinToken => self.in_cluster(Noun::Nodes, Join),
            EntityType::User => somewhere(Noun::Users),
            EntityType::ServiceAccount => somewhere(Noun::ServiceAccount),
            EntityType::Role => somewhere(Noun::Roles),
            EntityType::AccessRule => somewhere(Noun::AccessRules),
            EntityType::IdentityProvider => somewhere(Noun::SecuritySettings),
            EntityType::AccessKey | EntityType::Credential => Ok(()),
            kind @ (EntityType::Policy
            | EntityType::Environment
            | EntityType::ComputeResource
            | EntityType::Template
            | EntityType::DataSource
            | EntityType::ConfigMap
            | EntityType::Channel
            | EntityType::Volume) => somewhere(asset_noun(kind)?),
            EntityType::Account | EntityType::Login | EntityType::Unspecified => {
                let problem =
                    format!("{:?} cannot be listed; ask for another type", list.r#type().word());
                Err(Refusal::invalid(problem).within("type"))
            }
        }
    }
}
