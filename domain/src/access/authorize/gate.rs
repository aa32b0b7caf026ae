//! The permission checks that commands and queries share. A permission is a verb on a noun (a type
//! of object). It is checked at a [`Place`], which locates a scope in the tree of account,
//! clusters, departments and projects.

use allot_bus_schemas::{EntityType, Refusal, WorkloadName};

use super::{non_creator_permission, noun_for};
use crate::{
    ClusterId, State,
    access::{Grants, Noun, Permission, Place, Verb, find_scope},
    assets,
    workloads::{Workload, trust},
};

/// Looks up the objects that one request names, and checks the caller's permissions on them.
pub(super) struct Gate<'a> {
    pub state: &'a State,
    pub grants: &'a Grants,
    /// The cluster that the request is addressed to.
    pub cluster: ClusterId,
}

impl Gate<'_> {
    /// Passes on the result of a lookup. If it failed, a caller who holds the permission nowhere
    /// gets `forbidden` instead, so that they get the same answer whether or not the object exists.
    pub fn found_or_forbidden<T>(
        &self,
        permission: Permission,
        lookup: Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        if lookup.is_err() {
            self.grants.require_somewhere(permission)?;
        }
        lookup
    }

    /// Finds an object of the request's cluster, unless it is hidden from the caller.
    pub fn find(&self, kind: EntityType, name: &str) -> Result<u64, Refusal> {
        self.grants.find(self.state, kind, self.cluster.0, name)
    }

    pub fn in_account(&self, noun: Noun, verb: Verb) -> Result<(), Refusal> {
        self.grants.require(Permission(noun, verb), Place::ACCOUNT)
    }

    pub fn in_cluster(&self, noun: Noun, verb: Verb) -> Result<(), Refusal> {
        self.grants.require(Permission(noun, verb), Place::of_cluster(self.cluster.0))
    }

    /// Requires the permission in the named department, and returns that department's place.
    pub fn in_department(&self, noun: Noun, verb: Verb, name: &str) -> Result<Place, Refusal> {
        self.in_department_or_project(Permission(noun, verb), EntityType::Department, name)
    }

    /// Requires the permission in the named project, and returns that project's place.
    pub fn in_project(&self, noun: Noun, verb: Verb, name: &str) -> Result<Place, Refusal> {
        self.in_department_or_project(Permission(noun, verb), EntityType::Project, name)
    }

    fn in_department_or_project(
        &self,
        permission: Permission,
        kind: EntityType,
        name: &str,
    ) -> Result<Place, Refusal> {
        let id = self.found_or_forbidden(permission, self.find(kind, name))?;
        let place = self.state.place_or_account(id);
        self.grants.require(permission, place)?;
        Ok(place)
    }

    /// Requires the permission in a scope such as `project/vision`, and returns the scope's place.
    pub fn in_scope(&self, noun: Noun, verb: Verb, scope: &str) -> Result<Place, Refusal> {
        let permission = Permission(noun, verb);
        let lookup = find_scope(self.state, self.grants, self.cluster, scope);
        let place = self.found_or_forbidden(permission, lookup)?;
        self.grants.require(permission, place)?;
        Ok(place)
    }

    /// Requires the permission to submit at least one kind of workload to the project.
    pub fn submit_any_kind(&self, project: &str) -> Result<Place, Refusal> {
        let submit = |noun| self.in_project(noun, Verb::Create, project);
        submit(Noun::Workspaces)
            .or_else(|_| submit(Noun::Inferences))
            .or_else(|_| submit(Noun::Trainings))
    }

    /// Like [`Self::on_workload`], for a workload that has yet to be looked up.
    pub fn on_named_workload(&self, project: &str, name: &str, verb: Verb) -> Result<(), Refusal> {
        self.in_project(Noun::Workloads, Verb::Read, project)?;
        let name = WorkloadName { project: project.to_owned(), name: name.to_owned() };
        let workload = self.state.find_workload(self.cluster, &name)?;
        self.on_workload(&workload, verb)
    }

    /// Checks that the caller may update, delete or exec into the workload.
    pub fn on_workload(&self, workload: &Workload, verb: Verb) -> Result<(), Refusal> {
        let actor = self.grants.actor;
        let creator = &workload.creator_name;
        let place = self.state.place_or_account(workload.project().0);
        let is_exec = verb == Verb::Exec;
        let noun = if is_exec { Noun::Workloads } else { noun_for(workload.submitted.kind()) };
        self.grants.require(Permission(noun, verb), place)?;

        if is_exec && workload.creator != actor && has_personal_credential(workload) {
            return Err(Refusal::forbidden(format!(
                "it has a personal credential of {creator}, so only they can enter it"
            )));
        }
        if let Some(permission) = non_creator_permission(self.state, workload, actor.id)
            && !self.grants.allows(permission, place)
        {
            return Err(Refusal::forbidden(format!(
                "this account keeps that to a workload's creator, {creator}, and to those with the \
                 permission {permission}; ask them"
            )));
        }
        if is_exec {
            trust::check_entry(self.state, workload, actor)?;
        }
        Ok(())
    }
}

fn has_personal_credential(workload: &Workload) -> bool {
    workload.submitted.references.iter().any(|reference| assets::is_personal(&reference.name))
}
