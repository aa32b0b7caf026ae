//! Who may send requests to a workload's ports through the gateway.

use allot_bus_schemas::{Audience, Refusal, ServingPort, WorkloadSpec};

use super::Workload;
use crate::{
    State, SubjectId,
    access::{Grants, Holder, Noun, Permission, Sender, Verb},
};

/// Who may reach one port.
struct PortAccess<'a> {
    audience: Audience,
    users: &'a [String],
    groups: &'a [String],
}

impl<'a> PortAccess<'a> {
    fn of(spec: &'a WorkloadSpec, port: u32) -> Option<Self> {
        // No access role gives access to an exposed port. Whoever reaches a notebook has a shell in
        // it, and only its owner knows who should have that.
        if let Some(exposed) = spec.exposed_urls.iter().find(|exposed| exposed.container == port) {
            return Some(Self {
                audience: Audience::AuthorizedUsersOrGroups,
                users: &exposed.authorized_users,
                groups: &exposed.authorized_groups,
            });
        }
        match &spec.serving_port {
            Some(serving) if serving.container == port => Some(Self {
                audience: serving.authorization_type(),
                users: &serving.authorized_users,
                groups: &serving.authorized_groups,
            }),
            _ => None,
        }
    }
}

/// Returns whether a serving port is open to people who are neither in its project nor listed by
/// name.
pub(crate) fn is_open_to_outsiders(port: &ServingPort) -> bool {
    matches!(port.authorization_type(), Audience::Public | Audience::AuthenticatedUsers)
}

/// Checks that a caller may reach a port of the workload. `caller` is `None` for a request without
/// credentials.
pub fn check_caller(
    state: &State,
    workload: &Workload,
    port: u32,
    caller: Option<&Sender>,
) -> Result<(), Refusal> {
    let Some(access) = PortAccess::of(workload.spec(), port) else {
        return Err(Refusal::not_found(
            "the workload does not serve that port; `allot workload describe` shows its URLs",
        ));
    };
    if access.audience == Audience::Public {
        return Ok(());
    }
    let caller = caller.ok_or_else(Refusal::token_required)?;
    let member = state
        .access
        .members
        .get(&SubjectId(caller.actor.id))
        .ok_or_else(Refusal::token_required)?;
    let is_named = |holder| match holder {
        Holder::Member(_) => access.users.iter().any(|name| *name == *member.name),
        Holder::Group(name) => access.groups.contains(&name),
    };
    if access.audience == Audience::AuthenticatedUsers
        || workload.creator == caller.actor
        || member.holders(caller.has_groups()).any(is_named)
    {
        return Ok(());
    }
    if access.audience == Audience::AuthorizedUsersOrGroups {
        return Err(Refusal::forbidden(
            "this workload is open only to its creator and to those whom they have named; ask them",
        ));
    }
    let project = state.place_or_account(workload.project().0);
    if Grants::of(state, caller).allows(Permission(Noun::Workloads, Verb::Output), project) {
        return Ok(());
    }
    Err(Refusal::forbidden(
        "this model is open only to the members of its project; ask for a role there, or ask its \
         creator to open it",
    ))
}
