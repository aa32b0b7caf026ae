//! Which permission each action of a command requires.
//!
//! An `Apply…` action creates its object or updates it. It counts as an update only if the caller
//! may know that the object exists, so the permission named in a refusal reveals nothing.
//!
//! A [`Place`] is where a scope stands in the tree of account, clusters, departments and projects.
//! A member is a user or a service account, and their home scope is the one that they belong to.

use std::sync::Arc;

use allot_bus_schemas::{
    AccountSettings, ActorType, ApplyPolicy, ApplyProject, ApplySubject, AssetName, EntityType,
    ErrorCode, Refusal, SetCredential, SubmitWorkload, UpdateSubject, WorkloadKind, WorkloadName,
    action::Kind, privileges::first_lacking,
};

use super::{Gate, MEMBERS, asset_noun, noun_for, require_actor};
use crate::{
    ClusterId, ProjectId, State,
    access::{
        Grants, Member, Noun, Permission, Permissions, Place, RoleOf,
        Verb::{self, Cordon, Create, Delete, Drain, Join, Label, Read, Update},
        find_scope, settings,
        subjects::{find_member, home_for, member_noun},
    },
    assets,
    names::{id_in, taken},
    policies,
    workloads::read_allowed,
};

pub fn authorize_action(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    action: &Kind,
) -> Result<(), Refusal> {
    use EntityType as Type;
    let gate = Gate { state, grants, cluster };
    let only_for = |actors: &[ActorType]| require_actor(grants, actors, action.word());
    match action {
        Kind::ApplyCluster(apply) => match grants.find_cluster(state, &apply.name) {
            Ok(id) => grants.require(Permission(Noun::Cluster, Update), Place::of_cluster(id.0)),
            Err(_) => gate.in_account(Noun::Cluster, Create),
        },
        Kind::DeleteCluster(named) => {
            let permission = Permission(Noun::Cluster, Delete);
            let id =
                gate.found_or_forbidden(permission, grants.find_cluster(state, &named.name))?;
            grants.require(permission, Place::of_cluster(id.0))
        }
        Kind::ApplyDepartment(apply) => match gate.known_place(Type::Department, &apply.name) {
            Some(place) => grants.require(Permission(Noun::Department, Update), place),
            None => gate.in_cluster(Noun::Department, Create),
        },
        Kind::DeleteDepartment(named) => {
            gate.in_department(Noun::Department, Delete, &named.name).map(drop)
        }
        Kind::ApplyProject(apply) => {
            gate.apply_project(apply)?;
            gate.add_privileges(apply)
        }
        Kind::AllowInProject(_) => gate.in_cluster(Noun::Cluster, Update),
        Kind::DeleteProject(named) => gate.in_project(Noun::Project, Delete, &named.name).map(drop),
        Kind::UpdateQuota(update) if update.r#type() == Type::Department => {
            gate.in_department(Noun::Department, Update, &update.name).map(drop)
        }
        Kind::UpdateQuota(update) => gate.in_project(Noun::Project, Update, &update.name).map(drop),
        Kind::ApplyNodePool(pool) => {
            gate.apply_in_cluster(Noun::NodePools, Type::NodePool, &pool.name)
        }
        Kind::DeleteNodePool(_) => gate.in_cluster(Noun::NodePools, Delete),
        Kind::ApplyTopology(topology) => {
            gate.apply_in_cluster(Noun::Topologies, Type::Topology, &topology.name)
        }
        Kind::DeleteTopology(_) => gate.in_cluster(Noun::Topologies, Delete),
        Kind::ApplySettings(given) => gate.change_settings(given),
        Kind::UpdateSettings(given) => gate.change_settings(&settings::merged(state, given)),
        Kind::RaiseLogVersion(_) => gate.in_account(Noun::Settings, Update),

        Kind::EnrollNode(enroll) => {
            gate.in_cluster(Noun::Nodes, Join)?;
            // Enrolling an existing node shuts out its current agent, as deleting the node would.
            if state.names.get(Type::Node, cluster.0, &enroll.name).is_some() {
                gate.in_cluster(Noun::Nodes, Delete)?;
            }
            Ok(())
        }
        Kind::CreateJoinToken(token) => {
            gate.in_cluster(Noun::Nodes, Join)?;
            if !token.labels.is_empty() {
                gate.in_cluster(Noun::Nodes, Label)?;
            }
            Ok(())
        }
        Kind::DeleteJoinToken(_) => gate.in_cluster(Noun::Nodes, Join),
        Kind::DeleteNode(_) => gate.in_cluster(Noun::Nodes, Delete),
        Kind::CordonNode(_) | Kind::UncordonNode(_) => gate.in_cluster(Noun::Nodes, Cordon),
        Kind::DrainNode(_) => gate.in_cluster(Noun::Nodes, Drain),
        Kind::LabelNode(_) | Kind::TaintNode(_) => gate.in_cluster(Noun::Nodes, Label),

        Kind::SubmitWorkload(submit) => gate.submit_workload(submit),
        Kind::UpdateWorkload(update) => {
            gate.on_named_workload(&update.project, &update.name, Update)
        }
        Kind::SuspendWorkload(named) | Kind::ResumeWorkload(named) => {
            gate.on_named_workload(&named.project, &named.name, Update)
        }
        Kind::DeleteWorkload(named) => gate.on_named_workload(&named.project, &named.name, Delete),

        Kind::ApplyAsset(apply) => {
            assets::check_form(apply)?;
            gate.apply_asset(apply.r#type(), &apply.scope, &apply.name).map(drop)
        }
        // A personal credential needs no permission, because a personal name can only refer to the
        // caller's own credential.
        Kind::SetCredential(set) if assets::is_personal(&set.name) => only_for(MEMBERS),
        Kind::DeleteAsset(named) if assets::is_personal(&named.name) => only_for(MEMBERS),
        Kind::SetCredential(set) => gate.set_shared_credential(set),
        Kind::SetChannel(set) => gate.apply_asset(Type::Channel, &set.scope, &set.name).map(drop),
        Kind::ApplyPolicy(apply) => gate.apply_policy(apply),
        Kind::DeleteAsset(named) => gate.on_asset(named, Delete),

        Kind::ApplyUser(apply) => gate.apply_subject(Type::User, apply),
        Kind::UpdateUser(update) => gate.update_subject(Type::User, update),
        Kind::ResetPassword(set) => gate.manage(Type::User, &set.name, Update),
        Kind::DeleteUser(named) => gate.manage(Type::User, &named.name, Delete),
        Kind::ApplyServiceAccount(apply) => gate.apply_subject(Type::ServiceAccount, apply),
        Kind::UpdateServiceAccount(update) => gate.update_subject(Type::ServiceAccount, update),
        Kind::RotateSecret(set) => gate.manage(Type::ServiceAccount, &set.name, Update),
        Kind::DeleteServiceAccount(named) => gate.manage(Type::ServiceAccount, &named.name, Delete),
        Kind::CreateAccessKey(_) => grants.require_somewhere(Permission(Noun::AccessKeys, Create)),
        Kind::DeleteAccessKey(key) => {
            if key.user.is_empty() || *key.user == *state.name_of(grants.actor) {
                only_for(&[ActorType::User])
            } else {
                gate.manage(Type::User, &key.user, Update)
            }
        }

        Kind::ApplyRole(role) => {
            let is_known = grants.holds_somewhere(Permission(Noun::Roles, Read))
                && state.names.get(Type::Role, 0, &role.name).is_some();
            gate.in_account(Noun::Roles, if is_known { Update } else { Create })
        }
        Kind::UpdateRole(_) => gate.in_account(Noun::Roles, Update),
        Kind::DeleteRole(_) => gate.in_account(Noun::Roles, Delete),
        Kind::ApplyAccessRule(rule) => {
            gate.in_scope(Noun::AccessRules, Create, &rule.scope).map(drop)
        }
        Kind::DeleteAccessRule(named) => gate.delete_access_rule(&named.name),
        Kind::ApplyIdentityProvider(_) | Kind::SetProviderSecret(_) => {
            gate.in_account(Noun::SecuritySettings, Update)
        }
        Kind::DeleteIdentityProvider(_) => gate.in_account(Noun::SecuritySettings, Delete),

        Kind::CreateLogin(_) | Kind::SignOut(_) | Kind::RecordExport(_) => only_for(MEMBERS),
        Kind::ReportNode(_) | Kind::ReportPod(_) | Kind::ReportDeletion(_) => {
            only_for(&[ActorType::Node])
        }
        Kind::MarkNode(_) | Kind::Expire(_) | Kind::ScaleWorkload(_) => {
            only_for(&[ActorType::Control])
        }
    }
}

/// Attributes a not-found refusal to `field`, which holds the name. A missing permission is not the
/// field's fault.
fn blame_if_not_found(field: &str, refusal: Refusal) -> Refusal {
    if refusal.code() == ErrorCode::NotFound { refusal.within(field) } else { refusal }
}

impl Gate<'_> {
    /// Returns the place of a department or a project, if the caller may know that it exists.
    fn known_place(&self, kind: EntityType, name: &str) -> Option<Place> {
        self.state.place(self.find(kind, name).ok()?)
    }

    /// Refuses a name that belongs to a hidden object. The caller learns only that it is taken.
    fn check_name_is_free(&self, kind: EntityType, parent: u64, name: &str) -> Result<(), Refusal> {
        match self.state.names.get(kind, parent, name) {
            Some(_) => Err(taken(name)),
            None => Ok(()),
        }
    }

    fn apply_in_cluster(&self, noun: Noun, kind: EntityType, name: &str) -> Result<(), Refusal> {
        let is_known = self.find(kind, name).is_ok();
        self.in_cluster(noun, if is_known { Update } else { Create })
    }

    fn change_settings(&self, new: &AccountSettings) -> Result<(), Refusal> {
        self.in_account(Noun::Settings, Update)?;
        if settings::changes_lifetimes(self.state, new) {
            self.in_account(Noun::SecuritySettings, Update)?;
        }
        Ok(())
    }

    fn apply_project(&self, apply: &ApplyProject) -> Result<(), Refusal> {
        let Some(project) = self.known_place(EntityType::Project, &apply.name) else {
            self.create_project_in(&apply.department)?;
            return self.check_name_is_free(EntityType::Project, self.cluster.0, &apply.name);
        };
        self.grants.require(Permission(Noun::Project, Update), project)?;
        let department = self.state.find(EntityType::Department, self.cluster.0, &apply.department);
        if apply.create_only || department == Ok(project.department) {
            return Ok(());
        }
        self.move_project(project, &apply.department)
    }

    fn create_project_in(&self, department: &str) -> Result<Place, Refusal> {
        self.in_department(Noun::Project, Create, department)
            .map_err(|refusal| blame_if_not_found("department", refusal))
    }

    /// A move counts as creating the project in one department and deleting it from the other. It
    /// also extends the new department's access rules to the project, so the caller must already
    /// hold there everything that those rules give.
    fn move_project(&self, project: Place, new_department: &str) -> Result<(), Refusal> {
        let new_department = self.create_project_in(new_department)?;
        self.grants.require(Permission(Noun::Project, Delete), project.parent())?;
        let rules = self.state.access.rules_in(new_department.id());
        let roles = rules.filter_map(|rule| RoleOf::rule(self.state, rule));
        let given: Permissions = roles.map(RoleOf::permissions).collect();
        if let Some(missing) = self.grants.shortfall(given, project) {
            return Err(self.grants.lacking(&format!(
                "{missing} in the project, which moving it would give to those with rules in its \
                 new department"
            )));
        }
        Ok(())
    }

    /// A privilege gives a project's pods power over the nodes, so only someone who administers the
    /// cluster may add one. Keeping or removing a privilege needs nothing extra.
    fn add_privileges(&self, apply: &ApplyProject) -> Result<(), Refusal> {
        let place = self.known_place(EntityType::Project, &apply.name);
        let project = place.and_then(|place| self.state.projects.get(&ProjectId(place.project)));
        let allowed: &[String] = project.map_or(&[], |project| &project.allow);
        if first_lacking(allowed, &read_allowed(&apply.allow)?).is_some() {
            self.in_cluster(Noun::Cluster, Update)?;
        }
        Ok(())
    }

    fn submit_workload(&self, submit: &SubmitWorkload) -> Result<(), Refusal> {
        self.in_project(noun_for(submit.kind()), Create, &submit.project)
            .map_err(|refusal| blame_if_not_found("project", refusal))?;
        // Applying the manifest of an inference workload that exists updates that workload.
        if submit.if_absent && submit.kind() == WorkloadKind::Inference {
            let name = WorkloadName { project: submit.project.clone(), name: submit.name.clone() };
            if self.state.find_workload(self.cluster, &name).is_ok_and(|old| old.can_be_updated()) {
                self.on_named_workload(&submit.project, &submit.name, Update)?;
            }
        }
        Ok(())
    }

    /// Requires the permission to create or to update the asset, and returns its scope's place.
    fn apply_asset(&self, kind: EntityType, scope: &str, name: &str) -> Result<Place, Refusal> {
        // If the scope cannot be found, `in_scope` reports that.
        let place = find_scope(self.state, self.grants, self.cluster, scope).ok();
        let old = place.and_then(|place| self.state.asset_in(kind, place.id(), name));
        let is_known = old.is_some_and(|old| self.grants.sees(self.state, old.id));
        self.in_scope(asset_noun(kind)?, if is_known { Update } else { Create }, scope)
    }

    fn on_asset(&self, named: &AssetName, verb: Verb) -> Result<(), Refusal> {
        let permission = Permission(asset_noun(named.r#type())?, verb);
        let lookup = assets::find(self.state, self.grants, self.cluster, named);
        let asset = self.found_or_forbidden(permission, lookup)?;
        self.grants.require(permission, self.state.place_or_account(asset.scope_id))
    }

    fn set_shared_credential(&self, set: &SetCredential) -> Result<(), Refusal> {
        if !set.update {
            return self.in_scope(Noun::Credentials, Create, &set.scope).map(drop);
        }
        let named = AssetName {
            r#type: EntityType::Credential.into(),
            name: set.name.clone(),
            scope: set.scope.clone(),
        };
        self.on_asset(&named, Update)
    }

    fn apply_policy(&self, apply: &ApplyPolicy) -> Result<(), Refusal> {
        let name = policies::name_for(apply.workload_kind());
        let place = self.apply_asset(EntityType::Policy, &apply.scope, &name)?;
        // A privileged container controls its node, so allowing one is a change to the cluster.
        if policies::newly_allows_privileged(self.state, place, apply)? {
            let cluster = Place::of_cluster(place.cluster);
            self.grants.require(Permission(Noun::Cluster, Update), cluster)?;
        }
        Ok(())
    }

    fn delete_access_rule(&self, id: &str) -> Result<(), Refusal> {
        let permission = Permission(Noun::AccessRules, Delete);
        let lookup = id_in(EntityType::AccessRule, id, |id| {
            if self.grants.sees(self.state, id) { self.state.access.rules.get(&id) } else { None }
        });
        let rule = self.found_or_forbidden(permission, lookup)?;
        self.grants.require(permission, self.state.place_or_account(rule.scope_id))
    }

    fn apply_subject(&self, kind: EntityType, apply: &ApplySubject) -> Result<(), Refusal> {
        if !apply.create_only && find_member(self.state, self.grants, kind, &apply.name).is_ok() {
            return self.manage(kind, &apply.name, Update);
        }
        home_for(self.state, self.grants, self.cluster, kind, &apply.scope)?;
        self.check_name_is_free(kind, 0, &apply.name.to_lowercase())
    }

    /// Disabling a member gives the caller no new power, so it requires less than other updates:
    /// only the member's rules in their home scope and above it count, not rules given elsewhere.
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
        let member = self.on_member(kind, &update.name, Update)?;
        let home = self.state.place_or_account(member.subject.scope_id);
        self.require_permissions_of(&member, |place| place.contains(home))
    }

    /// Whoever can set a member's secret can act as that member. Changing a member therefore
    /// requires holding every permission that the member holds.
    fn manage(&self, kind: EntityType, name: &str, verb: Verb) -> Result<(), Refusal> {
        let member = self.on_member(kind, name, verb)?;
        self.require_permissions_of(&member, |_| true)
    }

    /// Finds a user or a service account, and requires the permission in their home scope.
    fn on_member(&self, kind: EntityType, name: &str, verb: Verb) -> Result<Arc<Member>, Refusal> {
        let permission = Permission(member_noun(kind), verb);
        let lookup = find_member(self.state, self.grants, kind, name);
        let member = self.found_or_forbidden(permission, lookup)?;
        self.grants.require(permission, self.state.place_or_account(member.subject.scope_id))?;
        Ok(member)
    }

    /// Requires everything that the member's rules give, for the rules whose place passes the test
    /// `counts`.
    fn require_permissions_of(
        &self,
        member: &Member,
        counts: impl Fn(Place) -> bool,
    ) -> Result<(), Refusal> {
        let rules = self.state.access.rules_of_member(member);
        let counted = rules.filter(|rule| counts(self.state.place_or_account(rule.scope_id)));
        if self.grants.cover(counted) {
            return Ok(());
        }
        Err(Refusal::forbidden(format!(
            "{} holds permissions that you do not, so only someone who holds those too may do \
             that; ask a system administrator",
            member.name
        )))
    }
}
